"""The Learn tab: lessons, and a look inside the cache."""

import gradio as gr

from ..shell.services import Services
from .inside import InsideView
from .lessons import LessonView


def lay_out(services: Services) -> None:
    with gr.Tabs(elem_classes="views"):
        with gr.Tab("Lessons"):
            LessonView(services)
        with gr.Tab("Inside the cache"):
            InsideView(services)
