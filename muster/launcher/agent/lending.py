"""Deployments that share a port hold one listening socket, which their agents lend to each other.

With SO_REUSEPORT, each would have a queue of its own, and lose the connections in it when it is stopped or frozen.
"""

import contextlib
import hashlib
import os
import socket
import struct
import time

from muster.errors import ConfigError
from muster.protocol.agents import Port
from muster.system.network import bind

_MOST_LENDERS = 256
_ANSWER_S = 2
_AGAIN_S = 0.05
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class Lender:
    """Raises OSError if there are enough already."""

    def __init__(self, port: Port, listener: socket.socket) -> None:
        self._listener, self.socket = listener, socket.socket(socket.AF_UNIX)
        self.socket.setblocking(False)
        for name in _names(port):
            with contextlib.suppress(OSError):
                self.socket.bind(name)
                break
        self.socket.listen()

    def answer(self) -> None:
        with contextlib.suppress(OSError), self.socket.accept()[0] as borrower:
            if is_this_user(borrower):
                socket.send_fds(borrower, [b"."], [self._listener.fileno()])


def borrow_or_bind(port: Port, patience_s: float) -> socket.socket:
    """Whoever has just bound it takes a moment to lend it. Raises ConfigError if a stranger has it."""
    deadline = time.monotonic() + patience_s
    while True:
        try:
            return bind(port.host, port.number)
        except ConfigError:
            if port.shared_in is None:
                raise
            if borrowed := next(filter(None, map(_borrow, _names(port))), None):
                return borrowed
            if time.monotonic() >= deadline:
                raise
        time.sleep(_AGAIN_S)


def _borrow(name: str) -> socket.socket | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as lender:
        lender.settimeout(_ANSWER_S)
        lender.connect(name)
        if is_this_user(lender) and (descriptors := socket.recv_fds(lender, 1, 1)[1]):
            os.set_inheritable(descriptors[0], False)
            return socket.socket(fileno=descriptors[0])
    return None


def _names(port: Port) -> list[str]:
    """Abstract ones: like a port, they belong to a network namespace and go with their holder."""
    digest = hashlib.sha256(repr((os.geteuid(), port.shared_in, port.host, port.number)).encode()).hexdigest()[:32]
    return [f"\0muster-port-{digest}-{number}" for number in range(_MOST_LENDERS)]


def is_this_user(peer: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())
