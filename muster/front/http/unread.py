"""Refusing a request whose body is still on its way, on a connection that closes after the answer.

Closing at once would reset the connection, and a client that reads only when it has sent all, as urllib does, would
get a broken pipe in place of the 413 or 401. On a connection that is kept, uvicorn discards the rest itself.
"""

import asyncio
import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from muster.front.http.connections import REQUEST_TIMEOUT_S


class DiscardUnreadBody:
    """Middleware. The answer goes out at once, and only its end waits for the end of the body."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["http_version"] == "1.1" and b"close" not in dict(scope["headers"]).get(b"connection", b"").lower():
            await self._app(scope, receive, send)
            return
        unread, held = True, False

        async def receive_part() -> Message:
            nonlocal unread
            message = await receive()
            unread = unread and message.get("more_body", False)
            return message

        async def send_part(message: Message) -> None:
            nonlocal held
            held = unread and message["type"] == "http.response.body" and not message.get("more_body")
            await send({**message, "more_body": True} if held else message)

        await self._app(scope, receive_part, send_part)
        if held:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REQUEST_TIMEOUT_S):
                    while unread:
                        await receive_part()
            await send({"type": "http.response.body"})
