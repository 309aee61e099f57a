"""Reads, repeats and makes up the requests and replies of an ASGI app."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

_JSON = (b"content-type", b"application/json")


def fields_of(body: bytes) -> dict[str, Any]:
    """Return the JSON object in a body, or an empty one if it has none."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(body), dict):
            return found
    return {}


def _sized(headers: Headers, body: bytes) -> Headers:
    """Return the headers with the length of this body."""
    kept = [pair for pair in headers if pair[0] not in (b"content-length", b"transfer-encoding")]
    return [*kept, (b"content-length", b"%d" % len(body))]


@dataclass
class Reply:
    """A whole reply that has not been sent yet."""

    status: int
    body: bytes = b""
    headers: Headers = field(default_factory=lambda: [_JSON])

    async def send(self, send: Send) -> None:
        """Send the reply to the client."""
        headers = _sized(self.headers, self.body)
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})


@dataclass
class Request:
    """A request whose body has been read, and which can be put to the app more than once."""

    app: App
    scope: Message
    receive: Receive  # tells of a client that has gone
    body: bytes = b""

    async def read(self) -> dict[str, Any]:
        """Read the body, and return its fields."""
        more = True
        while more:
            message = await self.receive()
            self.body += message.get("body", b"")
            more = message.get("more_body", False)
        return fields_of(self.body)

    async def pass_on(self, send: Send) -> None:
        """Have the app answer straight to ``send``."""
        unread = [{"type": "http.request", "body": self.body}]

        async def receive() -> Message:
            return unread.pop() if unread else await self.receive()

        self.scope["headers"] = _sized(self.scope["headers"], self.body)
        await self.app(self.scope, receive, send)

    async def answer(self) -> Reply:
        """Return the app's whole reply."""
        reply = Reply(500)

        async def collect(message: Message) -> None:
            if "status" in message:
                reply.status, reply.headers = message["status"], list(message.get("headers", ()))
            reply.body += message.get("body", b"")

        try:
            await self.pass_on(collect)
        except Exception as error:  # the app has answered 500, and raises for the server's log
            asyncio.get_running_loop().call_exception_handler(
                {"message": f"{self.scope['path']} failed", "exception": error}
            )
            return Reply(500, json.dumps({"message": repr(error)}).encode())
        return reply

    async def ask(self, method: str, path: str) -> Reply:
        """Call another route of the app, with no arguments and with this client's credentials."""
        headers = [pair for pair in self.scope["headers"] if pair[0] != _JSON[0]]
        route = {"method": method, "path": path, "raw_path": path.encode()}
        scope = {**self.scope, **route, "headers": [*headers, _JSON]}
        return await Request(self.app, scope, asyncio.Future, b"{}").answer()
