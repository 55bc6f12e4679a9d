"""The Decide tab: the views that help to choose a cache for a deployment."""

import gradio as gr

from ..shell.services import Services
from . import bench, recall, sweep, tune
from .plan.view import PlanView

_VIEWS = {
    "Plan": PlanView,
    "Sweep": sweep.lay_out,
    "Bench": bench.lay_out,
    "Recall": recall.lay_out,
    "Pick for me": tune.lay_out,
}


def lay_out(services: Services) -> None:
    with gr.Tabs(elem_classes="views"):
        for title, lay_out_view in _VIEWS.items():
            with gr.Tab(title):
                lay_out_view(services)
