"""The part of the Compare tab that shows a run."""

from typing import Any

import gradio as gr

from kvlens.report import figures
from kvlens.runs import CompareRun

from . import charts, downloads
from . import compare_views as views
from .streaming import Frame, live_panel
from .theme import panel, static_text

_CHARTS = (
    ("Memory above the weights", "━ cache held   ▲ peak allocated   ╌ a 16-bit cache"),
    ("Throughput", f"each lane's own steps, over its last {figures.SPEED_WINDOW}"),
    ("Divergence from the reference", "given the same text   ● picks another token"),
)


class CompareResults:
    def __init__(self, run: CompareRun, origin: str) -> None:
        self.panels: dict[str, Any] = {}
        first = whole_frame(run, origin)

        def place(name: str, script: str = "") -> None:
            self.panels[name] = live_panel(name, first[name], script and static_text(script))

        place("caption")
        with gr.Tabs(elem_classes="views"):
            with gr.Tab("Side by side"):
                place("columns")
            with gr.Tab("Token by token", render_children=True), gr.Row(elem_classes="inspector"):
                place("detail")
                place("shaded", "tokens.js")
        place("verdicts")
        self.panels["charts"] = charts.chart_row(_CHARTS, first["charts"])
        with gr.Row():
            self.save_json = gr.Button("Download JSON", size="md", min_width=130)
            self.save_csv = gr.Button("Download CSV", size="md", min_width=130)
            self.open = gr.UploadButton("Open a saved run", size="md", min_width=130)
        self.file_notice = panel(elem_id="file-notice")
        place("stats")
        place("snippets", "copy.js")
        self.saver = downloads.saver()


def text_frame(run: CompareRun, origin: str = "") -> Frame:
    """Cheap enough to draw at every frame."""
    return {"caption": views.caption(run, origin), "columns": views.columns(run)}


def whole_frame(run: CompareRun, origin: str = "") -> Frame:
    plots = [figures.memory_figure(run), figures.throughput_figure(run), figures.divergence_figure(run)]
    return text_frame(run, origin) | {
        "verdicts": views.verdict_row(run),
        "charts": charts.payload(plots),
        "shaded": views.shaded(run),
        "detail": views.token_hint(),
        "stats": views.stats(run),
        "snippets": views.snippets(run),
    }
