"""ZeroMQ sockets that an event loop drives."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import zmq

from muster.protocol.wire import Connection, Listener

S = TypeVar("S", bound=Connection[Any] | Listener[Any])

_SLICE_S = 0.02


class Driven(Generic[S]):
    """Calls `deliver` with each thing that `socket.receive` gives. Send through this, and not through the socket."""

    def __init__(self, socket: S, deliver: Callable[[Any], None]) -> None:
        self.socket, self._deliver = socket, deliver
        self._loop = asyncio.get_running_loop()
        self._descriptor = int(socket.socket.getsockopt(zmq.FD))
        self._loop.add_reader(self._descriptor, self.drain)
        self._drain_due = self._draining = False
        self._drain_soon()

    def send(self, *arguments: Any) -> None:
        self.socket.send(*arguments)
        if not self._draining:
            self._drain_soon()  # ZeroMQ's descriptor signals edges, and a send can swallow one

    def drain(self) -> None:
        """Leaves the rest of a flood for the loop's next turn."""
        self._drain_due, self._draining = False, True
        socket, until = self.socket, time.monotonic() + _SLICE_S
        try:
            while not socket.socket.closed and (messages := socket.receive(most=1)):
                self._deliver(messages[0])
                if time.monotonic() > until:
                    break
        finally:
            self._draining = False
            if not socket.socket.closed and socket.pending:
                self._drain_soon()

    def close(self, *, flush: bool = False) -> None:
        if not self.socket.socket.closed:
            self._loop.remove_reader(self._descriptor)
            self.socket.close(flush=flush)

    def _drain_soon(self) -> None:
        if not self._drain_due:
            self._drain_due = True
            self._loop.call_soon(self.drain)
