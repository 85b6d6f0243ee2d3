"""How a rank talks to the host tier of its own node, or of another. Loads without torch.

A block is one rank's share of a page or of a snapshot. Blocks are too many bytes for ZeroMQ's encryption, so this is a
plain socket, as NCCL's are, on which each side first proves that it has the tier's key.
"""

import functools
import hashlib
import hmac
import secrets
import socket
import struct
import time
from typing import Any, NamedTuple

import msgspec

from muster.protocol.requests import Message

PORT = "cache"  # the key of the port at which other nodes reach a tier
NAME_BYTES = 32
PENDING_S = 3  # that a `Find` waits for other writers

_LENGTH = struct.Struct("<I")
_NONCE_BYTES = 32


class HostCache(msgspec.Struct, frozen=True):
    """What a controller wants of a node's tier."""

    limit_bytes: int
    generation: int = 0  # a new one empties the tier


class Share(NamedTuple):
    """Half-open. Layers are counted among those that keep this kind of cache."""

    layers: tuple[int, int]
    heads: tuple[int, int]


class Series(NamedTuple):
    """The blocks with one share, for each of some names."""

    share: Share
    size: int  # of each
    offsets: list[int]  # in their tier's file. No other block ever has the same.


class Found(NamedTuple):
    """Consecutive names that have the same shares. So a rank, whose steps wait meanwhile, need not look at each."""

    length: int
    series: list[Series]


class Enter(Message, frozen=True):
    """Begins a rank's visit to its own node's tier. Answered with the descriptor of the tier's file."""


class Leave(Message, frozen=True):
    """Ends it, unanswered. The connection may serve another."""


class Find(Message, frozen=True):
    """Answered with a list of `Found`. The names now count as the latest used, the first most so."""

    names: list[bytes]
    waits: bool = False  # for those that are being written


class Reserve(Message, frozen=True):
    """Answered with an offset to write each at, or with 0 if that block is there, is being written, or does not fit."""

    names: list[bytes]
    share: Share
    size: int


class Commit(Message, frozen=True):
    """These reservations are written, and can be found from now on. The connection's others are given up."""

    offsets: list[int]


class Read(Message, frozen=True):
    """Answered with their bytes alone."""

    offsets: list[int]
    size: int  # of each


class Check(Message, frozen=True):
    """Answered with whether all are still there. Only then was what has been read of them sound."""

    offsets: list[int]


ToTier = Find | Reserve | Commit | Read | Check


def tier_address(agent_key: bytes) -> str:
    return f"\0muster-cache-{hashlib.sha256(agent_key).hexdigest()[:32]}"


@functools.lru_cache(maxsize=4096)  # a controller asks at each step, for each node
def peer_key(agent_key: bytes, generation: int) -> bytes:
    """For other nodes. A tier that has missed the order to empty itself does not know the new one."""
    return hmac.digest(agent_key, b"cache %d" % generation, "sha256")


class Channel:
    """Every failure is an OSError, and so is passing the deadline."""

    def __init__(self, connected: socket.socket, patience_s: float) -> None:
        self.socket = connected
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.allow(patience_s)

    def allow(self, patience_s: float) -> None:
        self._deadline = time.monotonic() + patience_s

    def timed(self) -> socket.socket:
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self.socket.settimeout(left_s)
        return self.socket

    def greet(self, key: bytes, *, serves: bool) -> None:
        ours, theirs, proof = secrets.token_bytes(_NONCE_BYTES), bytearray(_NONCE_BYTES), bytearray(_NONCE_BYTES)
        self.timed().sendall(ours)
        self.fill(theirs)
        self.timed().sendall(hmac.digest(key, bytes([serves]) + theirs + ours, "sha256"))
        self.fill(proof)
        if not hmac.compare_digest(proof, hmac.digest(key, bytes([not serves]) + ours + theirs, "sha256")):
            raise PermissionError("it has another key")

    def send(self, message: object) -> None:
        payload = msgspec.msgpack.encode(message)
        self.timed().sendall(_LENGTH.pack(len(payload)) + payload)

    def receive(self, kind: Any) -> Any:
        self.fill(length := bytearray(_LENGTH.size))
        self.fill(payload := bytearray(_LENGTH.unpack(length)[0]))
        try:
            return msgspec.msgpack.decode(payload, type=kind)
        except msgspec.DecodeError as error:
            raise OSError(f"it has another version of muster: {error}") from None

    def fill(self, target: bytearray | memoryview) -> None:
        left = memoryview(target)
        while left:
            if not (count := self.timed().recv_into(left)):
                raise ConnectionResetError("the connection has closed")
            left = left[count:]
