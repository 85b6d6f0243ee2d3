"""For each shard, a process that has done its slow imports and waits to become the shard's next rank."""

import contextlib
import os
import socket
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from muster.launcher.agent import store
from muster.launcher.agent.supervised import Supervised
from muster.protocol.agent_link import in_memory
from muster.protocol.agents import Process


class _Spare(NamedTuple):
    supervised: Supervised
    line: socket.socket  # for its spec; it ends when this closes, so an agent's spares end with that agent


class Spares:
    def __init__(self, watchdog: socket.socket) -> None:
        self._watchdog = watchdog
        self._spares: dict[str, _Spare] = {}

    def pid(self, shard: str | None) -> int | None:
        if (spare := self._spares.get(shard or "")) is None:
            return None
        spare.supervised.listen()
        life = spare.supervised.life
        return life.process.pid if life.process and not life.exit else None

    def provide(self, like: Process) -> None:
        """One that has died is not replaced before the shard's next start."""
        assert like.shard is not None
        if like.shard not in self._spares:
            ours, theirs = store.pair()
            with theirs:
                started = Supervised.start(self._watchdog, _as_spare(like), theirs.fileno())
            self._spares[like.shard] = _Spare(started, ours)

    def claim(self, process: Process) -> Supervised | None:
        """Gives a spare the process's spec and name, if one was started just as that would be."""
        if process.shard is None or process.shard not in self._spares:
            return None
        spare, line = self._spares[process.shard]
        if self.pid(process.shard) is not None and spare.process == _as_spare(process):
            with contextlib.suppress(OSError), os.fdopen(in_memory(process.spec), "rb") as spec:
                socket.send_fds(line, [b"."], [spec.fileno()])
                self._spares.pop(process.shard).line.close()
                return spare.become(self._watchdog, process)
        self._end(process.shard)
        return None

    def keep_only(self, shards: Collection[str]) -> None:
        for shard in self._spares.keys() - shards:
            self._end(shard)

    def _end(self, shard: str) -> None:
        spare, line = self._spares.pop(shard)
        line.close()
        spare.drop(self._watchdog)


def _as_spare(process: Process) -> Process:
    return replace(process, name=f"spare for {process.shard}", spec=b"")
