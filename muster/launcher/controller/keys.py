"""The named keys, on their way from the registry to the fronts. The record keeps a copy, which refills the registry."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from muster.configs.wording import asked_by, listed
from muster.errors import ClusterError
from muster.launcher.controller.fronts import Fronts
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.recorder import Recorder
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal
from muster.launcher.registry.tables import Table, merged, open_table
from muster.protocol.keys import Key

_LOOK_S = 5  # a command that changes a key does not wait for this, and tells the controller
_FRONTS_S = 10

OpenKeys = Callable[[bool], Table[Key]]


def open_keys(on_a_cluster: bool) -> Table[Key]:
    return open_table("keys", Key, on_a_cluster=on_a_cluster)


class Keys:
    """Without `open_keys`, it knows only those of the record."""

    def __init__(
        self,
        open_keys: OpenKeys | None,
        recorder: Recorder,
        connection: RayConnection,
        fronts: Fronts,
        work: Work,
        journal: Journal,
    ) -> None:
        self._open_keys, self._recorder, self._connection = open_keys, recorder, connection
        self._fronts, self._work, self._journal = fronts, work, journal
        self._reading = asyncio.Lock()
        self._keys = msgspec.json.decode(recorder.record.keys, type=dict[str, Key] | None) or {}
        self._tell_fronts()

    @property
    def cluster(self) -> str | None:
        """The address of the one whose keys count, or None for this machine's. A Ray that muster starts has none."""
        joined = self._connection.joined
        return joined.head if joined is not None and self._connection.may_grow else None

    async def follow(self) -> None:
        """While the registry cannot be read, those that were last known stay."""
        while self._open_keys is not None:
            with contextlib.suppress(ClusterError):
                await self._read()
            await asyncio.sleep(_LOOK_S)

    async def take_up(self) -> None:
        """Returns once the fronts and the stored record have the registry's keys. Raises MusterError."""
        await self._read()
        try:
            async with asyncio.timeout(_FRONTS_S):
                await self._fronts.refresh()
                while not self._fronts.all_have():
                    await asyncio.sleep(_FRONTS_S / 200)
        except TimeoutError:
            raise ClusterError(f"a front has not answered for {_FRONTS_S} s") from None
        await self._recorder.flush()

    async def _read(self) -> None:
        if self._open_keys is None:
            return
        if self._connection.may_grow:
            await self._connection.ready()
        async with self._reading:
            table, known = self._open_keys(self.cluster is not None), self._keys
            if (keys := await self._work.call(table.update, lambda stored: merged(stored, known))) != known:
                self._keys = keys
                self._note(known)
                self._tell_fronts()
                if self._recorder.record.detached:
                    self._recorder.update(keys=msgspec.Raw(msgspec.json.encode(keys)))

    def _own(self, keys: dict[str, Key]) -> dict[str, Key]:
        deployment = self._recorder.record.name
        return {name: key for name, key in keys.items() if key.digest and deployment in key.deployments}

    def _tell_fronts(self) -> None:
        own = list(self._own(self._keys).values())
        self._fronts.keys = msgspec.msgpack.encode(own) if own else b""

    def _note(self, known: dict[str, Key]) -> None:
        before, after = self._own(known), self._own(self._keys)
        news = {
            "added": [name for name in after if name not in before],
            "changed": [name for name in after if before.get(name, after[name]) != after[name]],
            "withdrawn": [name for name in before if name not in after],
        }
        for verb, names in news.items():
            if names:
                by = asked_by(self._keys[names[0]].changed_by if len(names) == 1 else None)
                self._journal.note(f"Keys {verb}: {listed(names, 20)}{by}", aloud=False)
