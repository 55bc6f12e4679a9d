"""Live Plotly charts. `gr.Plot` rebuilds a chart at each update; these are redrawn in place."""

import json
from collections.abc import Sequence
from importlib.resources import files

import gradio as gr
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import Route

from kvlens.report import markup
from kvlens.report.document import Figure

from .streaming import live_panel
from .theme import HTML, static_text


async def _plotly_js(request: Request) -> FileResponse:
    path = files("plotly") / "package_data" / "plotly.min.js"
    return FileResponse(str(path), media_type="text/javascript", headers={"Cache-Control": "max-age=86400"})


PLOTLY_ROUTE = Route("/kvlens/plotly.min.js", _plotly_js)
PLOTLY_SCRIPT = f'<script src="{PLOTLY_ROUTE.path.lstrip("/")}"></script>'


def chart_row(headings: Sequence[tuple[str, str]], value: str, name: str = "charts") -> gr.HTML:
    """One chart for each (title, key). Its values come from `payload`."""
    return live_panel(
        name,
        value,
        markup.static_text("report.js") + static_text("charts.js"),
        html_template=HTML.charts(headings),
        head=PLOTLY_SCRIPT,
    )


def payload(figures: Sequence[Figure]) -> str:
    # One string, which Gradio passes on whole; it would walk every number of a dict, several times.
    return json.dumps(figures, separators=(",", ":"))
