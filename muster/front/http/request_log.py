"""A line for each HTTP request: its id, status, tokens and times, and never its text."""

import re
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Sequence
from contextvars import ContextVar
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from muster.front.router.work import Work, by_prompt

_HEADER = b"x-request-id"
_SAFE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_MOST_LINES = 5000  # between two beats
_PATH_CHARS = 100
_LEFT = 499  # nginx's status for a client that has left

_current: ContextVar[tuple[float, list[Work]]] = ContextVar("current")  # when it arrived, and what it has opened


class RequestLog:
    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_MOST_LINES)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def logged(scope: Scope, receive: Receive, send: Send) -> None:
            began, status, opened = time.monotonic(), _LEFT, list[Work]()
            given = dict(scope["headers"]).get(_HEADER, b"")
            name = given if _SAFE_ID.fullmatch(given) else secrets.token_hex(16).encode()
            scope["headers"] = _named(scope["headers"], name)  # for whatever it is relayed to

            def watch(message: Message) -> Awaitable[None]:
                nonlocal status
                if message["type"] == "http.response.start":
                    status, message["headers"] = message["status"], _named(message.get("headers", ()), name)
                return send(message)

            undo = _current.set((began, opened))
            try:
                await app(scope, receive, watch)
            finally:
                _current.reset(undo)
                if scope["method"] not in ("GET", "HEAD"):  # probes and scrapes would crowd the rest out
                    self._lines.append(_line(name.decode(), scope, status, opened, began))

        return logged

    def admitted(self, requests: Sequence[Work]) -> None:
        """They count for the HTTP request whose task this is called in, and so does its wait for a first replica."""
        if current := _current.get(None):
            current[1].extend(requests)
            for request in requests:
                request.opened_at = current[0]

    def take(self) -> list[str]:
        lines = list(self._lines)
        self._lines.clear()
        return lines


def _named(headers: Sequence[tuple[bytes, bytes]], name: bytes) -> list[tuple[bytes, bytes]]:
    return [*(header for header in headers if header[0].lower() != _HEADER), (_HEADER, name)]


def _line(name: str, scope: Scope, status: int, opened: Sequence[Work], began: float) -> str:
    """A stream that has failed, or lost its client, gets the status that it would have had."""
    if status == 200 and (failures := [request.error.status for request in opened if request.error]):
        status = next((each for each in failures if each != _LEFT), _LEFT)
    fields: dict[str, object] = {"id": name, "status": status}
    if prompt := sum(request.prompt_tokens or 0 for request in by_prompt(opened)):
        fields |= {"prompt": prompt, "cached": sum(request.cached for request in by_prompt(opened))}
    if opened:
        fields["generated"] = sum(request.made for request in opened)
    if sent := [request for request in opened if request.replica >= 0]:
        fields["replica"] = ",".join(map(str, sorted({request.replica for request in sent})))
        fields["queue_ms"] = round(1000 * min(request.queued_s for request in sent))
    if firsts := [request.first_token_at for request in opened if request.first_token_at is not None]:
        fields["first_ms"] = round(1000 * (min(firsts) - began))
    fields["total_ms"] = round(1000 * (time.monotonic() - began))
    path = quote(scope["path"][:_PATH_CHARS], errors="replace")
    return f"{scope['method']} {path} " + " ".join(f"{key}={value}" for key, value in fields.items())
