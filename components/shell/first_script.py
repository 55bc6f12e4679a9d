"""Runs a script of ours before Gradio's own. Its `head` option adds scripts only after those have loaded."""

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class FirstScript:
    def __init__(self, app: ASGIApp, script: str) -> None:
        self._app, self._head = app, f"<head><script>{script}</script>".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_script(message: Message) -> None:
            if message["type"] == "http.response.start":
                del MutableHeaders(scope=message)["content-length"]
            elif "body" in message:
                message = {**message, "body": message["body"].replace(b"<head>", self._head, 1)}
            await send(message)

        is_page = scope["type"] == "http" and scope["path"] == "/"
        await self._app(scope, receive, send_with_script if is_page else send)
