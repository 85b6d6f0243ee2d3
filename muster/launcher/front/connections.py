"""Clients' connections: how many there may be, and how long one may say nothing or read nothing."""

import asyncio
import logging
import resource
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 16_384
REQUEST_TIMEOUT_S = 30  # for a request's head, from the connection's start or from its first byte
STALL_TIMEOUT_S = 300  # for a client to read on
_SPARE_DESCRIPTORS = 256
_COMPLAINT_S = 600


class Connections:
    """At the limit, a new connection takes the place of the one that has been without a request for longest."""

    def __init__(self) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(MAX_CONNECTIONS, max(descriptors // 2, descriptors - _SPARE_DESCRIPTORS))
        self._open: set[asyncio.BaseTransport] = set()
        self._idle: dict[asyncio.Transport, None] = {}  # an ordered set
        self._complained_at = -_COMPLAINT_S

    def protocol(self) -> type[H11Protocol]:
        return type("Connection", (_Connection,), {"guard": self})

    def admit(self, transport: asyncio.Transport) -> None:
        self._open.add(transport)
        self.rest(transport)
        if len(self._open) > self._most:
            self.forget(oldest := next(iter(self._idle)))
            oldest.abort()
            if (now := time.monotonic()) > self._complained_at + _COMPLAINT_S:
                self._complained_at = int(now)
                log.warning("A front has its limit of %d connections, and drops those that are idle", self._most)

    def rest(self, transport: asyncio.Transport) -> None:
        if transport in self._open:
            self._idle[transport] = None

    def work(self, transport: asyncio.Transport) -> None:
        self._idle.pop(transport, None)

    def forget(self, transport: asyncio.Transport) -> None:
        self._open.discard(transport)
        self._idle.pop(transport, None)


class _Connection(H11Protocol):
    guard: Connections
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(REQUEST_TIMEOUT_S)
        self.guard.admit(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.guard.forget(self.transport)
        self._allow(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            if self._deadline is None:
                self._allow(REQUEST_TIMEOUT_S)
        elif not self.flow.write_paused:
            self._allow(None)
            if not self.cycle.more_body:
                self.guard.work(self.transport)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self.flow.write_paused:  # or a pipelined request has begun
            self.guard.rest(self.transport)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._allow(STALL_TIMEOUT_S)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._allow(None)

    def _allow(self, seconds: float | None) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = None if seconds is None else self.loop.call_later(seconds, self.transport.abort)
