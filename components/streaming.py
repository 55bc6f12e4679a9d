"""Streams a job to its page, at a cost that leaves the processor to the model.

Frames go as server-sent events on a route of our own. As the yields of a Gradio event, each would make
the browser go over the whole page's state, which slows the decoding that shares its machine.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import gradio as gr
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from kvlens.runner import Job, JobState

from .theme import panel, static_text

Frame = dict[str, str]  # the values of live panels, by name
FRAME_SECONDS = 1 / 8
HEARTBEAT_FRAMES = 40  # a proxy closes a connection that stays silent


@dataclass(eq=False)
class Feed:
    job: Job
    draw: Callable[[JobState], Frame]
    key: str = field(default_factory=secrets.token_urlsafe)  # known only to the page that started the job

    async def events(self) -> AsyncGenerator[str, None]:
        """What has changed, a few times a second, up to the job's last state. Leaving stops the job."""
        seen, silent = None, 0
        sent: Frame = {}
        try:
            while True:
                state, changes = self.job.state, {}
                if state is not seen:
                    changes = {
                        name: value for name, value in self.draw(state).items() if sent.get(name) != value
                    }
                    seen, sent = state, sent | changes
                silent += 1
                if changes or state.finished or silent >= HEARTBEAT_FRAMES:
                    silent = 0
                    yield f"data: {json.dumps({'panels': changes, 'finished': state.finished})}\n\n"
                if state.finished:
                    return
                await asyncio.sleep(FRAME_SECONDS)
        finally:
            self.job.cancel()


class Feeds:
    """The feeds that no page has come for yet. One lasts only as long as its maker holds it."""

    def __init__(self) -> None:
        self._waiting: WeakValueDictionary[str, Feed] = WeakValueDictionary()
        self.route = Route("/kvlens/feed/{key}", self._serve)

    def offer(self, feed: Feed) -> str:
        """The value for a `receiver`."""
        self._waiting[feed.key] = feed
        return f"kvlens/feed/{feed.key}"

    async def _serve(self, request: Request) -> Response:
        feed = self._waiting.pop(request.path_params["key"], None)
        if feed is None:
            return Response(status_code=404)
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(feed.events(), media_type="text/event-stream", headers=headers)


def receiver() -> gr.HTML:
    """Follows the feed that it is updated with, and raises its `stop` event at the end."""
    return panel("", static_text("feed.js"), html_template="", elem_classes="unseen")


def live_panel(name: str, value: str = "", script: str = "", **options: Any) -> gr.HTML:
    """A panel that frames update, as well as Gradio's events."""
    listen = (
        f"const frameEvent = 'kvlens-frame-{name}';\n"
        "addEventListener(frameEvent, (event) => (props.value = event.detail));\n"
    )
    return panel(value, listen + script, elem_id=name, **options)
