"""The descriptors that the watchdog holds, which are all of an agent's state, and the agent's requests about them."""

import socket
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

Kind = Literal["process", "port", "shard", "shard_listener", "cache", "term", "record"]
Store = dict[tuple[Kind, str], list[int]]


class Request(NamedTuple):
    verb: Literal["keep", "drop", "alive", "renew"]
    kind: Kind = "port"
    name: str = ""
    kept: int = 0  # so many of the descriptors sent along are kept; any others go to a new reaper


def ask(watchdog: socket.socket, request: Request, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(watchdog, [msgspec.msgpack.encode(request)], descriptors)


def take(agent: socket.socket) -> tuple[Request, list[int]] | None:
    """None once the agent is gone."""
    data, descriptors, _, _ = socket.recv_fds(agent, 4096, 8)
    return (msgspec.msgpack.decode(data, type=Request), descriptors) if data else None


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)
