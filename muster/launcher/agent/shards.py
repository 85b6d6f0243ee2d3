"""Holds the memory of each rank's weights, so that it outlives the rank. Neither this nor the watchdog maps it."""

import contextlib
import os
import socket
from collections.abc import Collection

import msgspec

from muster.launcher.agent import store
from muster.launcher.agent.lending import is_this_user
from muster.protocol.shards import Verb, shards_address

_REQUEST_S = 1


class Shards:
    """The watchdog holds the listening socket too, so that a rank's request waits for an agent that is restarted."""

    def __init__(self, watchdog: socket.socket, held: store.Store, key: bytes) -> None:
        self._watchdog = watchdog
        self._held = {name: kept for (kind, name), kept in held.items() if kind == "shard"}
        if kept := held.get(("shard_listener", "")):
            self.socket = socket.socket(fileno=kept[0])
        else:
            self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self.socket.bind(shards_address(key))
            self.socket.listen(socket.SOMAXCONN)
            store.ask(watchdog, store.Request("keep", "shard_listener", "", 1), [self.socket.fileno()])
        self.socket.setblocking(False)

    def answer(self) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError), self.socket.accept()[0] as rank:
            if not is_this_user(rank):
                return
            rank.settimeout(_REQUEST_S)
            request, descriptors, _, _ = socket.recv_fds(rank, 4096, 2)
            verb, name = msgspec.msgpack.decode(request, type=tuple[Verb, str])
            if verb != "take":
                self._replace(name, descriptors)
            socket.send_fds(rank, [b"."], self._held.get(name, []) if verb == "take" else [])

    def keep_only(self, names: Collection[str]) -> None:
        for name in self._held.keys() - names:
            self._replace(name, [])

    def _replace(self, name: str, descriptors: list[int]) -> None:
        request = store.Request("keep" if descriptors else "drop", "shard", name, len(descriptors))
        store.ask(self._watchdog, request, descriptors)
        for descriptor in self._held.pop(name, ()):
            os.close(descriptor)
        if descriptors:
            self._held[name] = descriptors
