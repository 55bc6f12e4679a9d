"""Builds the page and serves it."""

import ipaddress
import os

import gradio as gr

from kvlens.engines.memory import prepare_profiler

from . import charts, compare, decide, theme
from .services import Services

MAX_UPLOAD = "16mb"
QUEUE_POLL_SECONDS = 0.05
UPLOAD_SECONDS = 3600  # an upload is read at once; nothing needs it afterwards
_MASTHEAD = """
<header class="masthead">
  <h1>KV Lens</h1>
  <p>A language model keeps a <b>key</b> and a <b>value</b> for every token it has read, so that it need
  not compute them again; this <b>KV cache</b> grows with the text, and storing it in fewer bits saves
  memory at a price that you can watch here.</p>
</header>
"""


def build(services: Services) -> gr.Blocks:
    with gr.Blocks(
        title="KV Lens",
        analytics_enabled=False,
        fill_width=True,
        delete_cache=(UPLOAD_SECONDS, UPLOAD_SECONDS),
    ) as page:
        theme.panel(_MASTHEAD)
        with gr.Tabs(elem_id="pages"):
            with gr.Tab("Compare"):
                compare.CompareTab(services)
            with gr.Tab("Decide"):
                decide.lay_out(services)
    # Gradio polls its queue every millisecond, and each poll takes a core and the GIL from the decoding.
    page._queue.sleep_when_free = page._queue.progress_update_sleep_when_free = QUEUE_POLL_SECONDS
    return page


def launch(
    host: str | None = None, port: int | None = None, device: str = "auto", engine: str = "auto"
) -> None:
    """Serves until interrupted. Without a host or a port, Gradio's own environment variables decide."""
    host = host or os.environ.get("GRADIO_SERVER_NAME") or ("0.0.0.0" if _on_space() else "127.0.0.1")
    prepare_profiler()
    services = Services(local=is_local(host), device=device, engine=engine)
    page = build(services)
    page.launch(
        server_name=host,
        server_port=port,
        share=False,  # GRADIO_SHARE would open to the world a page that was built for its owner
        theme=theme.THEME,
        css=theme.static_text("app.css") + theme.static_text("plan.css"),
        app_kwargs={"routes": [charts.PLOTLY_ROUTE, services.feeds.route]},
        max_file_size=MAX_UPLOAD,
        run_history=False,
        enable_monitoring=False,
        footer_links=[],
        ssr_mode=False,
    )


def is_local(host: str) -> bool:
    """Whether only this machine's own user can reach the page."""
    if _on_space():
        return False
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _on_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))
