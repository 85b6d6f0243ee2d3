"""A rank's side of the shard that its node's agent holds for it. Loads without torch."""

import contextlib
import hashlib
import os
import socket
from collections.abc import Sequence
from typing import Literal

import msgspec

from muster.protocol.agent_link import in_memory, read_file

Verb = Literal["take", "put", "drop"]
_ANSWER_S = 60  # a hung agent is replaced within this
_TRIES = 3


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """What a whole shard is. It is also the `Index` by which the same tensors are laid out again."""

    version: int  # of its `WeightSet`
    files: dict[str, str]  # those that it was read from, as in its `WeightSet`
    layout: str  # its loader's, which an upgrade of muster may change
    token_modules: tuple[str, str]
    unquantized: frozenset[str]
    on_host: bool = False  # its GPU's rank sleeps
    sums: tuple[int, ...] = ()  # of its bytes, a piece at a time

    def is_quantized(self, name: str) -> bool:
        return name not in self.unquantized

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        pass


def shards_address(agent_key: bytes) -> str:
    return f"\0muster-shards-{hashlib.sha256(agent_key).hexdigest()[:32]}"


class ShardClient:
    """Failures are OSErrors."""

    def __init__(self, agent_key: bytes, shard: str) -> None:
        self._address, self._shard = shards_address(agent_key), shard

    def take(self) -> tuple[Manifest, int] | None:
        """With a descriptor of its memory. The agent keeps its own."""
        if not (descriptors := self._ask("take")):
            return None
        described, memory = descriptors
        with os.fdopen(described, "rb"):
            return read_file(described, Manifest), memory

    def put(self, manifest: Manifest, memory: int) -> None:
        with os.fdopen(in_memory(msgspec.msgpack.encode(manifest)), "rb") as described:
            self._ask("put", [described.fileno(), memory])

    def drop(self) -> None:
        self._ask("drop")

    def _ask(self, verb: Verb, descriptors: Sequence[int] = ()) -> list[int]:
        for _ in range(_TRIES):  # an agent may die over a request
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as agent, contextlib.suppress(ConnectionError):
                agent.settimeout(_ANSWER_S)
                agent.connect(self._address)
                socket.send_fds(agent, [msgspec.msgpack.encode((verb, self._shard))], descriptors)
                answer, given, _, _ = socket.recv_fds(agent, 1, 2)
                if answer:
                    for descriptor in given:
                        os.set_inheritable(descriptor, False)
                    return given
        raise OSError("its node's agent does not answer")
