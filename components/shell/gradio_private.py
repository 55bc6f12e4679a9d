"""Every use of Gradio's private parts. Check each when the pinned version of Gradio changes."""

import os
import sys
from typing import Any

import gradio as gr
from gradio.context import Context, LocalContext

QUEUE_POLL_SECONDS = 0.05


def spare_the_processor(page: gr.Blocks) -> None:
    """Gradio polls its queue every millisecond, and sums up its last 10,000 events with pandas after each
    one. Both take a core and the interpreter from a lane that is being timed."""
    os.environ.setdefault("GRADIO_ANALYTICS_CACHE_FREQUENCY", str(sys.maxsize))
    page._queue.sleep_when_free = page._queue.progress_update_sleep_when_free = QUEUE_POLL_SECONDS


def shrink_closed_page(request: gr.Request) -> None:
    """Gradio keeps a megabyte of layout for each page, for deep links, which the app does not use. The
    page's runs stay, since a closed connection may be a laptop that will wake again."""
    if (page := LocalContext.blocks.get()) and request.session_hash:
        page.state_holder[request.session_hash].config_values.clear()


def current_session() -> str | None:
    """Whose request is being handled. A handler that takes a set of inputs is not told."""
    request = LocalContext.request.get(None)
    return request.session_hash if request else None


def page_being_built() -> gr.Blocks:
    """Only the page has a `load` event."""
    assert Context.root_block is not None
    return Context.root_block


def place_on_page(control: Any) -> int:
    """Gradio numbers its components as they are made."""
    return control._id
