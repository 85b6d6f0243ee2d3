"""Clients' connections: how many there may be, how long one may say or read nothing, and a short cut for streams."""

import asyncio
import logging
import resource
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

WRITE_CHUNK = "muster.write_chunk"  # in a request's scope["state"]
MAX_CONNECTIONS = 16_384
REQUEST_TIMEOUT_S = 30  # for a request's head, from the connection's start or from its first byte
STALL_TIMEOUT_S = 300  # for a client to read on
_SPARE_DESCRIPTORS = 256
_COMPLAINT_S = 600
_PARSE_BYTES = 16 << 10  # in one turn of the loop, since a body may come in chunks of one byte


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
    _unparsed = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {WRITE_CHUNK: self._write_chunk}
        self._allow(REQUEST_TIMEOUT_S)
        self.guard.admit(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.guard.forget(self.transport)
        self._allow(None)
        self.app_state = {}  # which would keep this object until a full collection
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        parsing, self._unparsed = bool(self._unparsed), self._unparsed + data
        if parsing:
            self.transport.pause_reading()
        else:
            self._parse()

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

    def _unsupported_upgrade_warning(self) -> None:
        """Java's client offers HTTP/2 with each request, and is rightly answered in HTTP/1.1."""

    def _write_chunk(self, data: bytes) -> bool:
        """Adds to a response that has begun with no stated length, or returns False if it has to go through `send`.

        That passes each token through the middleware and h11, for a quarter of all that the token costs.
        """
        if self.flow.write_paused or self.scope["http_version"] != "1.1" or self.transport.is_closing():
            return False
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def _parse(self, resume: bool = False) -> None:
        if self.transport.is_closing():
            return
        data, self._unparsed = self._unparsed[:_PARSE_BYTES], self._unparsed[_PARSE_BYTES:]
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            if self._deadline is None:
                self._allow(REQUEST_TIMEOUT_S)
        elif not self.flow.write_paused:
            self._allow(None)
            if not self.cycle.more_body:
                self.guard.work(self.transport)
        if self._unparsed:
            self.transport.pause_reading()
            self.loop.call_soon(self._parse, True)
        elif resume and not self.flow.read_paused:
            self.transport.resume_reading()

    def _allow(self, seconds: float | None) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = None if seconds is None else self.loop.call_later(seconds, self.transport.abort)
