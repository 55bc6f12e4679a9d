"""Streams a job to its page, at a cost that leaves the processor to the model.

Frames go as server-sent events on a route of our own. As the yields of a Gradio event, each would make
the browser go over the whole page's state, which slows the decoding that shares its machine.
"""

import asyncio
import json
import math
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import gradio as gr
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from kvlens.runner import Job, JobState

from .theme import panel, static_text

Frame = dict[str, str]  # the values of live panels, by name
FRAME_SECONDS = 0.3  # each frame costs a browser on the same machine about as much as a step
LATE_FRAME_SECONDS = 0.75  # a job that yields seldom still shows its progress
POLL_SECONDS, QUEUED_POLL_SECONDS = 0.15, 0.6
HEARTBEAT_SECONDS = 5  # a proxy closes a connection that stays silent


async def until_next_poll(state: JobState) -> None:
    """Each waking takes the interpreter from the compute thread. So those who are far back in the queue
    look seldom, and all wake together."""
    period = QUEUED_POLL_SECONDS if state.place > 1 else POLL_SECONDS
    await asyncio.sleep(period - time.monotonic() % period)


class Feed:
    """A job's frames. While it runs they are drawn on the compute thread, between two steps: on any other
    thread the drawing would hold the interpreter while a lane is being timed."""

    def __init__(self, job: Job, draw: Callable[[JobState], Frame]) -> None:
        self.job, self._draw = job, draw
        self.key = secrets.token_urlsafe()  # known only to the page that started the job
        self._lock = threading.Lock()
        self._drawn: JobState | None = None
        self._drawn_at = -math.inf
        self._shown: Frame = {}
        self._unsent: Frame = {}

    def _refresh(self, after_seconds: float) -> None:
        with self._lock:
            state = self.job.state
            is_due = state.finished or time.monotonic() >= self._drawn_at + after_seconds
            if state is self._drawn or not is_due:
                return
            changes = {
                name: value for name, value in self._draw(state).items() if self._shown.get(name) != value
            }
            self._drawn, self._drawn_at = state, time.monotonic() if state.run else -math.inf
            self._shown |= changes
            self._unsent |= changes

    async def events(self) -> AsyncGenerator[str, None]:
        """What has changed, a few times a second, up to the job's last state. Leaving stops the job."""
        self.job.between_steps = partial(self._refresh, FRAME_SECONDS)
        sent_at = time.monotonic()
        try:
            while True:
                self._refresh(LATE_FRAME_SECONDS)
                with self._lock:
                    changes, self._unsent = self._unsent, {}
                    finished = self._drawn is not None and self._drawn.finished
                if changes or finished or time.monotonic() >= sent_at + HEARTBEAT_SECONDS:
                    sent_at = time.monotonic()
                    yield f"data: {json.dumps({'panels': changes, 'finished': finished})}\n\n"
                if finished:
                    return
                await until_next_poll(self.job.state)
        finally:
            self.job.cancel()
            self.job.between_steps, self._shown = None, {}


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


def receiver(notice: str = "notice") -> gr.HTML:
    """Follows the feed that it is updated with, and raises its `stop` event at the end."""
    return panel(
        "",
        f"const noticeName = '{notice}';\n" + static_text("feed.js"),
        html_template="",
        elem_classes="unseen",
    )


def live_panel(name: str, value: str = "", script: str = "", **options: Any) -> gr.HTML:
    """A panel that frames update, as well as Gradio's events."""
    listen = (
        f"const frameEvent = 'kvlens-frame-{name}';\n"
        "addEventListener(frameEvent, (event) => (props.value = event.detail));\n"
    )
    return panel(value, listen + script, elem_id=name, **options)
