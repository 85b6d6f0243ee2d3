"""A supervised process's side of its node's agent: the spec that it is started with, and messages to its controller."""

import os
import socket
import sys
from typing import Any, TypeVar

import msgspec

from muster.protocol.requests import Message
from muster.protocol.wire import Connection, Endpoint

T = TypeVar("T")

LISTENER_VARIABLE = "MUSTER_LISTEN_FD"


class Post(Message, frozen=True):
    """For the agent to pass on unread."""

    payload: bytes


class AgentLink(Connection[T]):
    """Either direction loses messages while the agent or the controller is away, so each says all that matters."""

    def __init__(self, agent: Endpoint, name: str, accepts: Any) -> None:
        super().__init__(agent, name.encode(), accepts)

    def send(self, message: msgspec.Struct) -> None:
        super().send(Post(msgspec.msgpack.encode(message)))


def read_spec(kind: type[T]) -> T:
    """Standard input holds it, since a command line and a file would show its secrets."""
    return msgspec.msgpack.decode(sys.stdin.buffer.read(), type=kind)


def await_spec(kind: type[T]) -> T:
    """For a spare process, which ends here if its agent does."""
    with socket.socket(fileno=int(os.environ.pop(LISTENER_VARIABLE))) as agent:
        if not (descriptors := socket.recv_fds(agent, 1, 1)[1]):
            os._exit(0)
    with os.fdopen(descriptors[0], "rb"):
        return read_file(descriptors[0], kind)


def in_memory(data: bytes) -> int:
    """A file with no name, which needs no disk."""
    with open(descriptor := os.memfd_create("muster"), "wb", closefd=False) as file:
        file.write(data)
        file.seek(0)
    return descriptor


def read_file(descriptor: int, kind: type[T]) -> T:
    """Leaves its position alone, which other processes share."""
    return msgspec.msgpack.decode(os.pread(descriptor, os.fstat(descriptor).st_size, 0), type=kind)
