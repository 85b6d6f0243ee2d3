"""A line for each HTTP request: its id, status, key's name, tokens and times, and never its text."""

import re
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from muster.front.keys.call import CALL, HttpCall
from muster.front.router.work import by_prompt

_HEADER = b"x-request-id"
_SAFE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_MOST_LINES = 5000  # between two beats
_PATH_CHARS = 100
_LEFT = 499  # nginx's status for a client that has left


class RequestLog:
    """`on_end` is called with each request and its status."""

    def __init__(self, on_end: Callable[[HttpCall, int], None]) -> None:
        self._on_end = on_end
        self._lines: deque[str] = deque(maxlen=_MOST_LINES)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def logged(scope: Scope, receive: Receive, send: Send) -> None:
            call, status = HttpCall(), _LEFT
            given = dict(scope["headers"]).get(_HEADER, b"")
            name = given if _SAFE_ID.fullmatch(given) else secrets.token_hex(16).encode()
            scope["headers"] = _named(scope["headers"], name)  # for whatever it is relayed to

            def watch(message: Message) -> Awaitable[None]:
                nonlocal status
                if message["type"] == "http.response.start":
                    status, message["headers"] = message["status"], _named(message.get("headers", ()), name)
                return send(message)

            undo = CALL.set(call)
            try:
                await app(scope, receive, watch)
            finally:
                CALL.reset(undo)
                self._on_end(call, status)
                if scope["method"] not in ("GET", "HEAD"):  # probes and scrapes would crowd the rest out
                    self._lines.append(_line(name.decode(), scope, status, call))

        return logged

    def take(self) -> list[str]:
        lines = list(self._lines)
        self._lines.clear()
        return lines


def _named(headers: Sequence[tuple[bytes, bytes]], name: bytes) -> list[tuple[bytes, bytes]]:
    return [*(header for header in headers if header[0].lower() != _HEADER), (_HEADER, name)]


def _line(name: str, scope: Scope, status: int, call: HttpCall) -> str:
    """A stream that has failed, or lost its client, gets the status that it would have had."""
    opened, began = call.works, call.began
    if status == 200 and (failures := [request.error.status for request in opened if request.error]):
        status = next((each for each in failures if each != _LEFT), _LEFT)
    fields: dict[str, object] = {"id": name, "status": status}
    if call.key is not None and not call.is_anonymous:
        fields["key"] = call.key.name
    if prompt := sum(request.prompt_tokens or 0 for request in by_prompt(opened)):
        fields |= {"prompt": prompt, "cached": sum(request.cached for request in by_prompt(opened))}
    if opened:
        fields["generated"] = sum(request.generated_tokens for request in opened)
    if sent := [request for request in opened if request.replica >= 0]:
        fields["replica"] = ",".join(map(str, sorted({request.replica for request in sent})))
        fields["queue_ms"] = round(1000 * min(request.queued_s for request in sent))
    if firsts := [request.first_token_at for request in opened if request.first_token_at is not None]:
        fields["first_ms"] = round(1000 * (min(firsts) - began))
    fields["total_ms"] = round(1000 * (time.monotonic() - began))
    path = quote(scope["path"][:_PATH_CHARS], errors="replace")
    return f"{scope['method']} {path} " + " ".join(f"{key}={value}" for key, value in fields.items())
