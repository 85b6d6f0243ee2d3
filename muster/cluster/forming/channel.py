"""The connection that a follower holds to node 0 for as long as the cluster stands, and what passes over it.

Both ends first prove that they have the token, without sending it.
"""

import contextlib
import hmac
import socket
import time
from typing import TypeVar

import msgspec

_MAX_MESSAGE_BYTES = 1 << 16
_MOST_SILENCE_S = 30


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Challenge(Message, frozen=True):
    nonce: str


class Hello(Message, frozen=True):
    proof: str
    nonce: str
    node_rank: int
    nnodes: int
    hostname: str
    version: str


class Welcome(Message, frozen=True):
    proof: str
    detached: str | None = None  # the name of a deployment that goes on without node 0


class Join(Message, frozen=True):
    head: str


class Joined(Message, frozen=True):
    failure: str | None = None


class Dismiss(Message, frozen=True):
    status: int
    reason: str


M = TypeVar("M", bound=Message)
_DECODER = msgspec.json.Decoder(Challenge | Hello | Welcome | Join | Joined | Dismiss)


class Dismissed(Exception):
    def __init__(self, message: Dismiss) -> None:
        self.status, self.reason = message.status, message.reason


def proof(token: str, role: str, nonce: str) -> str:
    return hmac.new(token.encode(), f"muster {role} {nonce}".encode(), "sha256").hexdigest()


def proves(given: str, token: str, role: str, nonce: str) -> bool:
    return hmac.compare_digest(given.encode(), proof(token, role, nonce).encode())


class Channel:
    """Every failure is an OSError. The kernel watches the other end, so a busy process is not taken for a lost one."""

    def __init__(self, connection: socket.socket, silence_s: float) -> None:
        self._socket = connection
        interval_s = max(1, round(min(silence_s, _MOST_SILENCE_S) / 5))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (
            ("TCP_KEEPIDLE", interval_s),
            ("TCP_KEEPINTVL", interval_s),
            ("TCP_KEEPCNT", 4),
            ("TCP_USER_TIMEOUT", 5_000 * interval_s),
        ):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.own_host: str = connection.getsockname()[0].removeprefix("::ffff:")
        self.peer_host: str = connection.getpeername()[0].removeprefix("::ffff:")

    def send(self, message: Message) -> None:
        body = msgspec.json.encode(message)
        self._socket.sendall(len(body).to_bytes(4) + body)

    def receive(self, kind: type[M], timeout_s: float | None) -> M:
        """Raises Dismissed if that is what comes. Reads no further than one message, so `select` stays truthful."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        if (size := int.from_bytes(self._read(4, deadline))) <= _MAX_MESSAGE_BYTES:
            with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
                if isinstance(message := _DECODER.decode(self._read(size, deadline)), Dismiss):
                    raise Dismissed(message)
                if isinstance(message, kind):
                    return message
        raise ConnectionError("the other end is not muster")

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
        self._socket.close()

    def _read(self, size: int, deadline: float | None) -> bytes:
        data = b""
        while len(data) < size:
            self._socket.settimeout(None if deadline is None else max(0.001, deadline - time.monotonic()))
            if not (more := self._socket.recv(size - len(data))):
                raise ConnectionError("the connection was closed")
            data += more
        return data
