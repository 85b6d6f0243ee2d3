"""Finding the deployments that share this one's port, and telling them of this one. Both go through the records."""

import asyncio
import contextlib
from collections.abc import Iterable

from msgspec.structs import replace

from muster.errors import ClusterError
from muster.launcher.controller.fronts import Fronts
from muster.launcher.controller.recorder import Recorder
from muster.launcher.controller.work import Work
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.fronts import RoutingTable
from muster.protocol.records import Record, Sibling
from muster.protocol.spec import Revision
from muster.system.clock import Clock

_LOOK_S = 1


class Siblings:
    """It does nothing for a deployment that has its port to itself."""

    def __init__(self, recorder: Recorder, fronts: Fronts, work: Work, clock: Clock, *, on_a_cluster: bool) -> None:
        self._recorder, self._fronts, self._work, self._on_a_cluster = recorder, fronts, work, on_a_cluster
        self._clock = clock
        self._leaving_since: float | None = None

    async def follow(self) -> None:
        """While the registry cannot be read, those that were last known stay."""
        recorder = self._recorder
        while recorder.record.as_sibling is not None:
            if registry := recorder.cluster if self._on_a_cluster else LocalRegistry():
                with contextlib.suppress(ClusterError):
                    found = siblings_of(recorder.record, await self._work.call(registry.running))
                    if found != recorder.record.siblings:
                        recorder.update(siblings=found)
            await asyncio.sleep(_LOOK_S)

    def added_to(self, table: RoutingTable, wanted: Revision) -> RoutingTable:
        record = self._recorder.record
        if record.as_sibling is None:
            return table
        if table.refusal is not None:
            self._leaving_since = self._leaving_since or self._clock.monotonic()
        models = tuple(dict.fromkeys(name for model in table.models for name in model.names))
        own = replace(
            record.as_sibling,
            max_body_bytes=wanted.settings.server.max_body_bytes,
            models=models,
            former=tuple(name for name in models if name not in wanted.own_names),
            serves=table.has_served and table.refusal is None,
            fronts=self._fronts.private_urls(record.as_sibling.fronts),
        )
        if own != record.as_sibling:
            self._recorder.update(as_sibling=own)
        return table if record.siblings is None else replace(table, on_port=(own, *record.siblings))

    def need_the_fronts(self, patience_s: float) -> bool:
        """Whether a deployment that is ending must stay for requests of theirs that its fronts carry."""
        if self._leaving_since is None or self._clock.monotonic() > self._leaving_since + patience_s:
            return False
        return bool(self._recorder.record.siblings) and (self._fronts.are_passing_on() or not self._fronts.all_have())


def siblings_of(record: Record, running: Iterable[Record]) -> tuple[Sibling, ...]:
    assert record.as_sibling is not None
    others = [each for each in running if each.name != record.name]
    return tuple(
        each.as_sibling
        for each in others
        if each.applied_to == record.applied_to and each.as_sibling and each.as_sibling.port == record.as_sibling.port
    )
