"""A supervised process's side of its node's agent: the spec that it is started with, and messages to its controller."""

import sys
from typing import Any, TypeVar

import msgspec

from muster.workers.messages import Message
from muster.workers.wire import Connection, Endpoint

T = TypeVar("T")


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
