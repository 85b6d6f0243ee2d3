"""Typed messages over ZeroMQ, between the processes of one deployment.

A listener makes a CURVE key pair, and its public half is the deployment's secret: a peer that was not handed the
`Endpoint` cannot finish the handshake, and all traffic is encrypted. Nothing is pickled. A socket has one thread.
"""

import contextlib
import logging
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from muster.errors import ClusterError

T = TypeVar("T")

MAX_MESSAGE_BYTES = 256 << 20
_LINGER_MS = 500
_BACKLOG = 4096  # every rank connects at about the same time
_POLLIN = int(zmq.POLLIN)  # arithmetic on the enum costs more than the call that it tests
_MAX_SOCKETS = 1 << 16  # a controller has one for each node, and a front three for each replica
_BURST = 1024  # messages taken in one call, so that a flood cannot starve the caller's other work

log = logging.getLogger(__name__)


class Endpoint(msgspec.Struct, frozen=True):
    url: str
    key: bytes

    def __repr__(self) -> str:
        return f"Endpoint({self.url})"


class Keys(msgspec.Struct, frozen=True):
    public: bytes
    secret: bytes

    @classmethod
    def new(cls) -> "Keys":
        return cls(*zmq.curve_keypair())

    def __repr__(self) -> str:
        return "Keys()"


class Socket(Generic[T]):
    """With `silence_s`, ZeroMQ's own thread tests each connection, and drops one whose peer is silent for that long."""

    def __init__(self, kind: int, accepts: Any, silence_s: float | None) -> None:
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS - 1)
        self.socket = context.socket(kind)
        self.socket.set(zmq.LINGER, _LINGER_MS)
        for limit in (zmq.SNDHWM, zmq.RCVHWM):  # the request queue bounds what is in flight; never drop or block
            self.socket.set(limit, 0)
        self.socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        if silence_s is not None:
            self.socket.set(zmq.HEARTBEAT_IVL, round(silence_s * 250))
            self.socket.set(zmq.HEARTBEAT_TIMEOUT, round(silence_s * 1000))
        self._encode = msgspec.msgpack.Encoder().encode
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(accepts)

    def close(self, *, flush: bool = True) -> None:
        self.socket.close(None if flush else 0)

    def _read(self, timeout_s: float, envelope: int, most: int) -> list[tuple[bytes, T]]:
        messages: list[tuple[bytes, T]] = []
        if timeout_s and not self.socket.poll(max(1, round(timeout_s * 1000))):
            return messages
        for _ in range(most):
            if not self.pending:
                break
            frames = self.socket.recv_multipart()
            try:
                (payload,) = frames[envelope:]
                messages.append((frames[0], self._decoder.decode(payload)))
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                log.warning("Dropped a malformed message: %s", error)
        return messages

    @property
    def pending(self) -> bool:
        return bool(int(self.socket.getsockopt(zmq.EVENTS)) & _POLLIN)


class Listener(Socket[T]):
    """Talks to any number of named peers. `place` is as for `bind`."""

    def __init__(
        self, place: str | Path, accepts: Any, *, keys: Keys | None = None, silence_s: float | None = None
    ) -> None:
        super().__init__(zmq.ROUTER, accepts, silence_s)
        self._keys = keys or Keys.new()
        self.socket.curve_secretkey = self._keys.secret
        self.socket.curve_server = True
        self.socket.router_handover = self.socket.router_mandatory = True
        self.socket.backlog = _BACKLOG
        try:
            self.endpoint = self.bind(place)
        except ClusterError:
            self.close()
            raise

    def bind(self, place: str | Path, port: int = 0) -> Endpoint:
        """Also listens on a host, by default at a free port, or at a Unix socket's path; @NAME is one with no file."""
        address = url_of(place, port)
        self.socket.set(zmq.IPV6, address.startswith("tcp://["))
        try:
            self.socket.bind(address)
        except zmq.ZMQError as error:
            raise ClusterError(f"this process cannot listen at {place}: {error.strerror}") from None
        return Endpoint(self.socket.getsockopt_string(zmq.LAST_ENDPOINT), self._keys.public)

    def send(self, peer: bytes, message: msgspec.Struct | msgspec.Raw) -> bool:
        """False, and dropped, unless `peer` is connected, which its first message proves."""
        payload = self._encode(message)
        try:
            self.socket.send(peer, zmq.SNDMORE | zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        self.socket.send(payload)
        return True

    def receive(self, timeout_s: float = 0, most: int = _BURST) -> list[tuple[bytes, T]]:
        """What has arrived, each with its sender. Waits up to `timeout_s` for the first."""
        return self._read(timeout_s, 1, most)


class Connection(Socket[T]):
    """A named peer of one listener. It connects again by itself, and what was under way may then be lost."""

    def __init__(self, endpoint: Endpoint, name: bytes, accepts: Any, *, silence_s: float | None = None) -> None:
        super().__init__(zmq.DEALER, accepts, silence_s)
        self.socket.set(zmq.IPV6, endpoint.url.startswith("tcp://["))
        self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()
        self.socket.curve_serverkey = endpoint.key
        self.socket.routing_id = name
        self._prepare()
        self.socket.connect(endpoint.url)

    def _prepare(self) -> None:
        """For options that must be set before connecting."""

    def send(self, message: msgspec.Struct) -> None:
        self.socket.send(self._encode(message))

    def receive(self, timeout_s: float = 0, most: int = _BURST) -> list[T]:
        """What has arrived. Waits up to `timeout_s` for the first."""
        return [message for _, message in self._read(timeout_s, 0, most)]


class Session(Connection[T]):
    """A connection that is made once, so that no message is lost without `broken` saying so."""

    def _prepare(self) -> None:
        self.socket.set(zmq.RECONNECT_IVL, -1)
        self._breaks = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)

    @property
    def broken(self) -> bool:
        return bool(self._breaks.poll(0))

    def send(self, message: msgspec.Struct) -> None:
        with contextlib.suppress(zmq.Again):  # it is broken
            self.socket.send(self._encode(message), zmq.NOBLOCK)

    def close(self, *, flush: bool = True) -> None:
        self.socket.disable_monitor()
        self._breaks.close(0)
        super().close(flush=flush)


def url_of(place: str | Path, port: int = 0) -> str:
    if isinstance(place, Path):
        return f"ipc://{place}"
    return f"tcp://{f'[{place}]' if ':' in place else place}:{port or '*'}"
