"""The look of the page. Its fonts come with Gradio, so nothing is fetched from another host."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.themes.utils.fonts import LocalFont

from kvlens.report import markup

ROUTES = "/gradio_api/kvlens"  # a proxy's prefix may well be /kvlens, but not this
_STATIC = Path(__file__).parents[1] / "static"

# The controls have no colour of their own: on this page, a colour always means a lane.
# The fonts are regular and bold only, since Gradio's semibold files lack the Latin letters.
THEME = gr.themes.Base(
    primary_hue="slate",
    secondary_hue="slate",
    neutral_hue="slate",
    spacing_size="sm",
    font=[LocalFont("IBM Plex Sans", (400, 700)), "system-ui", "sans-serif"],
    font_mono=[LocalFont("IBM Plex Mono", (400, 700)), "ui-monospace", "monospace"],
).set(
    body_background_fill="#f3f5f8",
    body_background_fill_dark="#0c111b",
    body_text_color_subdued="#566175",
    body_text_color_subdued_dark="#9daabd",
    block_background_fill="#ffffff",
    block_background_fill_dark="#161d2b",
    block_border_width="0px",
    block_border_width_dark="0px",
    block_padding="0px",
    block_title_text_color="*body_text_color",
    block_title_text_color_dark="*body_text_color",
    block_title_text_weight="600",
    border_color_primary="#d9dfe8",
    border_color_primary_dark="#2b3548",
    input_background_fill="#f8fafc",
    input_background_fill_dark="#0f1522",
    input_border_width="1px",
    input_border_width_dark="1px",
    input_padding="7px 10px",
    layout_gap="10px",
    button_primary_background_fill="#172033",
    button_primary_background_fill_hover="#334155",
    button_primary_background_fill_dark="#e8edf5",
    button_primary_background_fill_hover_dark="#ffffff",
    button_primary_text_color="#ffffff",
    button_primary_text_color_dark="#0c111b",
    button_secondary_background_fill="#e6eaf0",
    button_secondary_background_fill_dark="#273145",
    slider_color="#64748b",
    slider_color_dark="#94a3b8",
)


def static_text(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def template(name: str, **names: Any) -> Any:
    """The macros of templates/NAME.html."""
    return markup.macros(_STATIC.with_name("templates") / f"{name}.html", **names)


HTML = template("shell")


def stylesheet() -> str:
    own = (static_text(path.name) for path in sorted(_STATIC.glob("*.css")))
    return "\n".join([*own, markup.static_text("report.css")])


def panel(value: str = "", script: str | None = None, **options: Any) -> gr.HTML:
    """Markup of ours. Gradio does not sanitize it, so it comes from a template."""
    return gr.HTML(value, js_on_load=script, apply_default_css=False, **options)


def live_panel(name: str, first: str = "", script: str = "", **options: Any) -> gr.HTML:
    """Markup that `Page.show` replaces. It asks page.js for the latest, since a hidden tab is made late."""
    follow = f"kvlens.watch('{name}', (content) => (props.shown = content));\n"
    shown = "${typeof shown === 'string' ? shown : value}"
    return panel(first, follow + script, html_template=shown, elem_id=name, **options)


def drawn_panel(name: str, first: str, script: str, html: str) -> gr.HTML:
    """JSON that `Page.show` replaces, and that `script` draws into `html` by calling `keepDrawn`."""
    prelude = f"const panelName = '{name}';\n" + static_text("drawn_panel.js")
    return panel(first, prelude + script, html_template=html, elem_id=name)


def in_browser(
    event: Callable[..., Any], script: str, inputs: Sequence[Any] = (), outputs: Sequence[Any] = ()
) -> Any:
    """Handles one of Gradio's events without asking the server."""
    return event(None, [*inputs], [*outputs], js=script, show_progress="hidden", api_visibility="private")
