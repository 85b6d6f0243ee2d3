"""Serves a node's host tier to its ranks and to other nodes', on a thread for each connection."""

import contextlib
import hmac
import os
import socket
import threading
import weakref
from collections.abc import Callable

from muster.launcher.agent import store
from muster.launcher.agent.blocks import Blocks, Reserved
from muster.protocol.blocks import (
    Channel,
    Check,
    Commit,
    Enter,
    Find,
    HostCache,
    Leave,
    Read,
    Reserve,
    ToTier,
    peer_key,
    tier_address,
)

_GREETING_S = 3
_REQUEST_S = 120  # a rank may wait for a step between two of them
_MOST_CONNECTIONS = 256  # at each door


class Door:
    """One listening socket."""

    def __init__(self, listener: socket.socket, serve: Callable[[Channel], None]) -> None:
        self.socket, self._serve = listener, serve
        self._room = threading.Semaphore(_MOST_CONNECTIONS)
        listener.setblocking(False)

    def answer(self) -> None:
        with contextlib.suppress(OSError):
            caller = self.socket.accept()[0]
            if self._room.acquire(blocking=False):
                threading.Thread(target=self._attend, args=(caller,), name="cache", daemon=True).start()
            else:
                caller.close()

    def _attend(self, caller: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError), caller:
                self._serve(Channel(caller, _GREETING_S))
        finally:
            self._room.release()


class HostTier:
    """The watchdog holds its file, so that the blocks outlive the agent too."""

    def __init__(self, watchdog: socket.socket, held: store.Store, key: bytes) -> None:
        self._watchdog, self._key = watchdog, key
        self._held = {int(name): kept[0] for (kind, name), kept in held.items() if kind == "cache"}  # by generation
        self._open: tuple[int, Blocks] | None = None  # with its generation
        self._own: Door | None = None
        self._others: Door | None = None

    @property
    def doors(self) -> list[Door]:
        return [door for door in (self._own, self._others) if door]

    def keep(self, wanted: HostCache | None, port: socket.socket | None) -> None:
        """`port` stays the caller's."""
        for generation in self._held.keys() - ({wanted.generation} if wanted else set()):
            self._open = None
            os.close(self._held.pop(generation))
            store.ask(self._watchdog, store.Request("drop", "cache", str(generation)))
        if wanted is None or port is None:
            self._others = None
        elif self._others is None or self._others.socket is not port:
            self._others = Door(port, self._serve_node)
        if wanted is None:
            return
        if not self._held:
            self._held[wanted.generation] = descriptor = os.memfd_create("muster-cache")
            store.ask(self._watchdog, store.Request("keep", "cache", str(wanted.generation), 1), [descriptor])
        if self._open is None:
            file = os.fdopen(os.dup(self._held[wanted.generation]), "r+b", buffering=0)
            self._open = wanted.generation, Blocks(file, hmac.digest(self._key, b"mark", "sha256"), wanted.limit_bytes)
            weakref.finalize(self._open[1], file.close)  # once its last connection has ended
        blocks = self._open[1]
        blocks.limit_bytes = wanted.limit_bytes
        if blocks.used_bytes > blocks.limit_bytes:
            threading.Thread(target=blocks.shrink, name="cache", daemon=True).start()
        if self._own is None:
            with contextlib.suppress(OSError):  # the next assignment tries again
                listener = socket.create_server(tier_address(self._key), family=socket.AF_UNIX)
                self._own = Door(listener, self._serve_rank)

    def _serve_rank(self, channel: Channel) -> None:
        """Between visits a connection holds nothing, so an emptied tier's memory is free at once."""
        channel.greet(self._key, serves=True)
        while True:
            channel.allow(_REQUEST_S)
            channel.receive(Enter)
            self._admit_rank(channel)

    def _admit_rank(self, channel: Channel) -> None:
        blocks = self._opened()[1]
        socket.send_fds(channel.timed(), [b"."], [blocks.file.fileno()])
        _visit(channel, blocks, ToTier | Leave)

    def _serve_node(self, channel: Channel) -> None:
        generation, blocks = self._opened()
        channel.greet(peer_key(self._key, generation), serves=True)
        _visit(channel, blocks, Find | Read | Check)

    def _opened(self) -> tuple[int, Blocks]:
        if (opened := self._open) is None:
            raise ConnectionRefusedError
        return opened


def _visit(channel: Channel, blocks: Blocks, accepts: object) -> None:
    blocks.recover()
    reserved: Reserved = {}
    try:
        while True:
            channel.allow(_REQUEST_S)
            if isinstance(request := channel.receive(accepts), Leave):
                return
            _answer(channel, request, blocks, reserved)
    finally:
        blocks.commit((), reserved)


def _answer(channel: Channel, request: ToTier, blocks: Blocks, reserved: Reserved) -> None:
    match request:
        case Find():
            channel.send(blocks.find(request.names, waits=request.waits))
        case Reserve():
            channel.send(blocks.reserve(request.names, request.share, request.size, reserved))
        case Commit():
            blocks.commit(set(request.offsets), reserved)
            channel.send(None)
        case Check():
            channel.send(blocks.has(request.offsets))
        case Read():
            for offset in request.offsets:
                channel.timed().sendfile(blocks.file, offset, request.size)
