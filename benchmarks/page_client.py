"""A visitor who makes the requests that the page makes, without a browser's cost on this machine."""

import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import httpx


class PageClient:
    def __init__(self, address: str, config: dict[str, Any]) -> None:
        self._http = httpx.Client(base_url=address, timeout=1800)
        self._session = secrets.token_hex(6)
        self._events = config["dependencies"]
        self._parts = {part["id"]: part["props"] for part in config["components"]}
        self._values = {number: props.get("value") for number, props in self._parts.items()}
        self._open = ExitStack()
        self._open.enter_context(self._http.stream("GET", f"gradio_api/heartbeat/{self._session}"))

    def fill(self, label: str, value: Any) -> None:
        self._values[next(number for number, props in self._parts.items() if props.get("label") == label)] = (
            value
        )

    def click(self, text: str) -> list[Any]:
        """Presses the first button with this text, and returns the values of its outputs."""
        button = next(number for number, props in self._parts.items() if props.get("value") == text)
        event = next(event for event in self._events if [button, "click"] in event["targets"])
        data = [self._values[number] for number in event["inputs"]]
        request = {"data": data, "fn_index": event["id"], "trigger_id": button, "session_hash": self._session}
        self._http.post("gradio_api/queue/join", json=request).raise_for_status()
        for message in self._messages(f"gradio_api/queue/data?session_hash={self._session}"):
            if message["msg"] == "process_completed":
                assert message["success"], message
                return [
                    each.get("value") if isinstance(each, dict) else each
                    for each in message["output"]["data"]
                ]
        raise ConnectionError("The server did not answer.")

    def start(self, text: str) -> Iterator[dict[str, str]]:
        """Presses a button that starts a run, and returns the run's frames."""
        outputs = self.click(text)
        feeds = [value for value in outputs if str(value).startswith("kvlens/feed/")]
        assert feeds, outputs
        return (message["panels"] for message in self._messages(feeds[0]))

    def close(self) -> None:
        """As a tab closes: its connections drop, and it says nothing."""
        self._open.close()
        self._http.close()

    def _messages(self, path: str) -> Iterator[Any]:
        with self._http.stream("GET", path) as response:
            for line in response.iter_lines():
                if line.startswith("data: "):
                    yield json.loads(line.removeprefix("data: "))
