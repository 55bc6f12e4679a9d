"""Builds the page and serves it."""

import gc
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import gradio as gr
import torch
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.routing import Route

from kvlens import presets
from kvlens.engines import EngineStore, hub
from kvlens.engines.devices import available_bytes, choose_device
from kvlens.engines.memory import prepare_profiler
from kvlens.engines.prefetch import folder as prefetched
from kvlens.engines.store import check_engine_name

from .compare import api
from .compare import tab as compare
from .decide import tab as decide
from .learn import tab as learn
from .shell import charts, gradio_private, limits, theme, zerogpu
from .shell.first_script import FirstScript
from .shell.host import addresses_to_join, is_local, on_space
from .shell.services import Services

UPLOAD_SECONDS = 3600
HANDLERS_AT_ONCE = 8  # they only start work, or draw
# Gradio would serve any upload to whoever names it. The page needs no file from there.
_NO_FILES = Route("/gradio_api/file{name:path}", Response(status_code=403))


def build(services: Services) -> gr.Blocks:
    with gr.Blocks(
        title="KV Lens",
        analytics_enabled=False,
        fill_width=True,
        delete_cache=(UPLOAD_SECONDS, UPLOAD_SECONDS),
    ) as page:
        theme.panel(theme.HTML.masthead())
        with gr.Tabs(elem_id="pages") as pages:
            with gr.Tab("Compare", id="compare"):
                compare.CompareTab(services)
            with gr.Tab("Learn", id="learn"):
                learn.lay_out(services)
            with gr.Tab("Decide", id="decide"):
                decide.lay_out(services)
        services.links.listen()
        api.lay_out(services)
        page.load(_first_tab, None, pages, **theme.QUIET)
        page.unload(services.leave)
        page.unload(gradio_private.shrink_closed_page)
    page.queue(default_concurrency_limit=HANDLERS_AT_ONCE)
    gradio_private.spare_the_processor(page)
    return page


def _first_tab(request: gr.Request) -> object:
    return gr.update(selected="learn") if "lesson" in request.query_params else gr.skip()


def launch(
    host: str | None = None,
    port: int | None = None,
    device: str = "auto",
    engine: str = "auto",
    *,
    public: bool = False,
    password: str | None = None,
    models: Sequence[str] = (),
    memory_budget: int | None = None,
) -> None:
    """Serves until interrupted. Without a host or a port, Gradio's own environment variables decide."""
    host = host or os.environ.get("GRADIO_SERVER_NAME") or ("0.0.0.0" if on_space() else "127.0.0.1")
    password = password or os.environ.get("KVLENS_PASSWORD")
    local = is_local(host) and not public
    if zerogpu.is_active():
        zerogpu.gpu_function()
        torch.set_num_threads(1)  # OpenMP's threads would not survive the fork
    else:
        prepare_profiler()
        if memory_budget is None and not local:
            memory_budget = available_bytes(choose_device(device)) // 2
    services = Services(
        local, device, check_engine_name(engine), store=EngineStore(memory_budget), models=_menu(models)
    )
    with _one_torch_thread():
        page = build(services)
    gc.freeze()  # or each full collection would go over the libraries, and halt the app for most of a second
    page.launch(
        server_name=host,
        server_port=port,
        share=False,  # GRADIO_SHARE would open to the world a page that was built for its owner
        auth=_asking_for(password) if password else None,
        auth_message="Type any name, and the password that your host gave you.",
        theme=theme.THEME,
        css=theme.stylesheet(),
        app_kwargs={
            "routes": [charts.PLOTLY_ROUTE, services.feeds.route, _NO_FILES],
            "middleware": [Middleware(FirstScript, theme.static_text("calm.js"))],
        },
        max_file_size=limits.MAX_UPLOAD if local else limits.PUBLIC_UPLOAD,
        state_session_capacity=limits.MOST_PAGES,
        run_history=False,
        enable_monitoring=False,
        footer_links=["api"],
        ssr_mode=False,
        prevent_thread_lock=True,
    )
    if not local:
        print("* Public mode: visitors get the listed models only, within limits.", flush=True)
        for address in [] if on_space() else addresses_to_join(host, page.server_port):
            print(f"* Others on this network join at {address}", flush=True)
    with suppress(KeyboardInterrupt):
        page.block_thread()


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Each thread that does parallel work keeps a team of its own. Once there are more of those threads than
    cores, GNU OpenMP lets them all sleep at every barrier, which slows the decoding for good."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _menu(models: Sequence[str]) -> list[presets.ModelPreset]:
    known = {preset.id: preset for preset in presets.models()}
    listed = dict.fromkeys(models or prefetched.model_ids() or known)
    return [known.get(model) or _look_up(model) for model in listed]


def _look_up(model: str) -> presets.ModelPreset:
    name = model.replace("\\", "/").rstrip("/").rpartition("/")[2]
    return presets.ModelPreset(id=model, name=name, parameters=hub.parameter_count(hub.load_config(model)))


def _asking_for(password: str) -> Callable[[str, str], bool]:
    return lambda name, typed: secrets.compare_digest(typed.encode(errors="replace"), password.encode())
