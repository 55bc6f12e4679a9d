"""The part of the Compare tab that shows a run."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from kvlens.experiments.compare import figures
from kvlens.runs import CompareRun

from ..shell import charts
from ..shell.streaming import Frame, live_panel
from ..shell.theme import static_text
from . import views


def lay_out_results(run: CompareRun, origin: str, lay_out_files: Callable[[], None]) -> dict[str, Any]:
    """Returns the panels by name."""
    panels: dict[str, Any] = {}
    first = whole_frame(run, origin)

    def place(name: str, script: str = "") -> None:
        panels[name] = live_panel(name, first[name], script and static_text(script))

    place("caption")
    with gr.Tabs(elem_classes="views"):
        with gr.Tab("Side by side"):
            place("columns")
        with gr.Tab("Token by token", render_children=True), gr.Row(elem_classes="inspector"):
            place("detail")
            place("shaded", "tokens.js")
    place("verdicts")
    panels["charts"] = charts.chart_row(figures.HEADINGS, first["charts"])
    lay_out_files()
    place("stats")
    place("snippets", "copy.js")
    return panels


def text_frame(run: CompareRun, origin: str = "") -> Frame:
    """Cheap enough to draw at every frame."""
    return {"caption": views.caption(run, origin), "columns": views.columns(run)}


def chart_frame(run: CompareRun, origin: str = "") -> Frame:
    return text_frame(run, origin) | {
        "verdicts": views.verdict_row(run),
        "charts": charts.payload(figures.all_figures(run)),
        "shaded": views.shaded(run),
        "stats": views.stats(run),
    }


def whole_frame(run: CompareRun, origin: str = "") -> Frame:
    return chart_frame(run, origin) | {"detail": views.token_hint(), "snippets": views.snippets(run)}
