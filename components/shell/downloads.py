"""Hands a file to the browser directly, so that no visitor's prompt is left on the server's disk."""

import json
import time

import gradio as gr

from kvlens.report.export import FORMATS
from kvlens.runs import Run

from .theme import panel, static_text


def saver() -> gr.HTML:
    """Saves whatever `file` it is updated with."""
    return panel("", static_text("download.js"), html_template="", elem_classes="unseen")


def file(name: str, text: str) -> str:
    # The time makes a second download of the same file a change that the browser sees.
    return json.dumps({"name": name, "text": text, "time": time.time()}).replace("<", "\\u003c")


def run_file(run: Run, suffix: str) -> str:
    mark = "\ufeff" * (suffix == ".csv")  # without it, Excel reads UTF-8 as its local code page
    return file(
        f"kvlens-{run.kind}-{run.created:%Y%m%d-%H%M%S}{suffix}", mark + FORMATS[suffix](run.stopped())
    )
