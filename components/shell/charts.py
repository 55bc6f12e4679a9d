"""Live Plotly charts. `gr.Plot` rebuilds a chart at each update; these are redrawn in place."""

import json
from collections.abc import Sequence
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import Route

from kvlens.report import markup
from kvlens.report.document import Figure

from .theme import HTML, ROUTES, drawn_panel, static_text


async def _plotly_js(request: Request) -> FileResponse:
    path = files("plotly") / "package_data" / "plotly.min.js"
    return FileResponse(str(path), media_type="text/javascript", headers={"Cache-Control": "max-age=86400"})


PLOTLY_ROUTE = Route(f"{ROUTES}/plotly.min.js", _plotly_js)


def chart_row(name: str, headings: Sequence[tuple[str, str]], first: str, script: str = "") -> None:
    """One chart for each (title, key). Its contents come from `payload`."""
    drawing = markup.static_text("report.js") + static_text("charts.js")
    drawn_panel(name, first, drawing + script, HTML.charts(headings))


def payload(figures: Sequence[Figure]) -> str:
    return json.dumps(figures, separators=(",", ":"))
