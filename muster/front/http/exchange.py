"""One HTTP exchange that generates: reading its body, answering with JSON or events, and noticing a client leave."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from muster.errors import RequestError
from muster.front.http.connections import WRITE_CHUNK
from muster.front.http.encoding import PART_BYTES, TooLarge, encode, in_parts
from muster.front.http.turns import Turn

logger = logging.getLogger(__name__)

Json = dict[str, Any]

BODY_TIMEOUT_S = 120
INTERNAL_ERROR = "the server failed on this request; its log has the cause"
ANTHROPIC_PATH = "/v1/messages"
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_JSON_HEADERS = [(b"content-type", b"application/json")]
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, media_type="application/json")


def error_response(error: RequestError, path: str, headers: Mapping[str, str] | None = None) -> Response:
    retry = {"Retry-After": str(error.retry_after_s)} if error.status in (429, 503) else {}
    return json_response(error_body(error, path), error.status, {**retry, **(headers or {})})


def error_body(error: RequestError, path: str) -> Json:
    """In the shape that the clients of `path` know."""
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    message = str(error).encode(errors="backslashreplace").decode()
    described = {"message": message, "type": kind, "param": error.param, "code": error.code}
    if path.startswith(ANTHROPIC_PATH):
        if error.code == "context_length_exceeded":  # on these words, Claude Code shortens its conversation
            described["message"] = f"prompt is too long: {message}"
        return {"type": "error", "error": described | {"type": _ANTHROPIC_TYPES.get(error.status, kind)}}
    return {"error": described}


def _named_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


class Exchange:
    def __init__(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        self.body, self.scope, self.send = body, scope, send
        self._asgi = scope, receive, send

    async def answer(self, value: Any) -> None:
        """`value` is as for `in_parts`. A large answer goes out as it is made, and so has no stated length."""
        unsent, begun, turn = bytearray(), False, Turn()
        for part in in_parts(value):
            unsent += part
            if len(unsent) > PART_BYTES:
                if not begun:
                    await self.send({"type": "http.response.start", "status": 200, "headers": list(_JSON_HEADERS)})
                await self._write(bytes(unsent))
                unsent, begun = bytearray(), True
            if turn.is_over:
                await turn.next()
        if begun:
            await self.send({"type": "http.response.body", "body": bytes(unsent)})
        else:
            await Response(bytes(unsent), media_type="application/json")(*self._asgi)

    async def stream(self, events: AsyncGenerator[Json], *, named: bool = False) -> None:
        """Server-sent events, either `named` after their types, or else followed by [DONE].

        The status has gone out by the time of a failure, so that is an event.
        """
        send, write_chunk = self.send, self.scope["state"][WRITE_CHUNK]
        await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
        failure = None
        try:
            async with aclosing(events):
                async for event in events:
                    try:
                        data = _named_event(event) if named else b"data: %b\n\n" % encode(event)
                    except TooLarge:  # only /generate's events grow so, and they are not named
                        for part in itertools.chain([b"data: "], in_parts(event), [b"\n\n"]):
                            await self._write(part)
                    else:
                        if len(data) > PART_BYTES or not write_chunk(data):
                            await self._write(data)
        except RequestError as error:
            failure = error_body(error, self.scope["path"])
        except Exception:
            logger.exception("a streamed response failed")
            failure = error_body(RequestError(INTERNAL_ERROR, status=500), self.scope["path"])
        if named:
            last = _named_event({"type": "error", **failure}) if failure else b""
        else:
            last = (b"data: %b\n\n" % encode(failure) if failure else b"") + b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": last})

    async def _write(self, data: bytes) -> None:
        """In pieces, each of which waits for a slow reader, and for the others' turn."""
        for start in range(0, len(data), PART_BYTES):
            await self.send({"type": "http.response.body", "body": data[start : start + PART_BYTES], "more_body": True})
            await asyncio.sleep(0)


class Attended(Response):
    """Runs `handle` on a request's body, and cancels it the moment that the client leaves."""

    def __init__(self, handle: Callable[[Exchange], Awaitable[None]], max_body_bytes: int) -> None:
        super().__init__()
        self._handle = handle
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await receive_body(Request(scope, receive), self._max_body_bytes)
        except ClientDisconnect:
            return
        work = asyncio.ensure_future(self._handle(Exchange(body, scope, receive, send)))
        # With the body read, all that is left to receive is the end of the connection or of the response.
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            work.cancel()
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()


async def receive_body(request: Request, max_bytes: int) -> bytes:
    def check(size: int) -> None:
        if size > max_bytes:
            message = f"the request body is over this server's limit of {max_bytes} bytes (--max-body-bytes)"
            raise RequestError(message, status=413, code="request_too_large")

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                check(len(body) + len(chunk))
                body += chunk
    except TimeoutError:
        raise RequestError(f"the request body did not arrive within {BODY_TIMEOUT_S} s", status=408) from None
    return bytes(body)
