"""The search for hardware for new replicas, one at a time, and why the last one failed."""

import asyncio
from collections.abc import Callable

from muster.cluster.placement import Placement
from muster.configs.wording import counted
from muster.errors import MusterError
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.placer import Placer
from muster.launcher.controller.reconcile import Grow
from muster.launcher.controller.reserver import NoRoom
from muster.launcher.controller.state import Shortfall, State
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Workload
from muster.protocol.spec import Spec
from muster.protocol.status import StoredError
from muster.system.clock import Clock


class Growth:
    def __init__(
        self,
        state: State,
        placer: Placer,
        work: Work,
        clock: Clock,
        journal: Journal,
        on_placed: Callable[[Grow, list[Placement]], None],
    ) -> None:
        self._state, self._placer, self._work, self._journal, self._on_placed = state, placer, work, journal, on_placed
        self._clock = clock
        self._search: asyncio.Task[None] | None = None
        self._revision = 0
        self._is_outdated = False  # the search began before something changed, so its failure says nothing
        self._told = ""
        self.shortfall: Shortfall | None = None

    @property
    def is_searching(self) -> bool:
        return self._search is not None and not self._search.done()

    def start(self, grow: Grow, workload: Workload, spec: Spec) -> None:
        self._revision, self._is_outdated = grow.revision, False
        self._search = self._work.start(self._grow(grow, workload, spec))

    def reconsider(self, revision: int) -> None:
        """For when the hardware or the spec has changed. `revision` is the one that is wanted."""
        self.shortfall, self._is_outdated = None, self._state.has_served
        if self._search is not None and self._revision != revision:
            self._search.cancel()

    async def _grow(self, grow: Grow, workload: Workload, spec: Spec) -> None:
        is_for_room = False
        try:
            try:
                pool = spec.target.pools[grow.pool]
                placements = await self._placer.grow(workload, grow.pool, pool, grow.revision, grow.count)
            except NoRoom as lack:
                if grow.revision not in self._state.layouts and self._state.has_served:
                    await self._placer.rehearse(workload, spec.target.replicas or 1)  # before one is taken down for it
                is_for_room = True
                raise lack.cause from None
        except MusterError as error:
            if not self._is_outdated:
                self._fall_short(error, grow.count or 1, is_for_room, is_watched=spec.fallback is not None)
        else:
            self.shortfall, self._told = None, ""
            self._on_placed(grow, placements)

    def _fall_short(self, error: MusterError, count: int, is_for_room: bool, *, is_watched: bool) -> None:
        stored = StoredError.of(error)
        if self._state.has_served and is_for_room:
            held = sum(each.phase is not ReplicaPhase.GIVEN_UP for each in self._state.replicas)
            lack = f"no room for {count:,} more beside its {counted(held, 'replica')}" if held else "no room"
            stored = StoredError(stored.kind, f"{lack}: {stored.message}")
        if self._state.has_served and not is_watched and stored.message != self._told:
            self._told = stored.message
            self._journal.note(f"Cannot add a replica now: {stored.message}", "warning", aloud=False)
        if self._state.has_served and not is_watched:
            self._state.waits_for = f"hardware: {stored.message}".partition("\n")[0]
        self.shortfall = Shortfall(self._clock.time(), stored, is_for_room)
