"""Reserving GPUs in the deployment's turn, and holding exactly those that are in use or retired."""

import asyncio
import contextlib
import math
import threading
from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from muster.cluster.placement import Busy, GpuKey, Placement, gpu_keys
from muster.configs.layout import Layout
from muster.configs.wording import listed
from muster.errors import ClusterError, MusterError, PlanError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.fleet import Fleet
from muster.launcher.controller.gpu_queue import GpuQueue
from muster.launcher.controller.hosting import Hosting, PlacementRequest
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.replica import Replica
from muster.launcher.controller.sharing import Standing
from muster.launcher.controller.state import ReplicaState, State
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Workload
from muster.protocol.spec import Pool, Spec
from muster.system.clock import Clock

_RESERVE_S = 180  # beyond the request's own time


class NoRoom(Exception):
    """No plan was found or granted, as opposed to one whose nodes could not be readied."""

    def __init__(self, cause: MusterError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class Reserver:
    def __init__(
        self,
        state: State,
        hosting: Hosting,
        connection: RayConnection,
        agents: Agents,
        fleet: Fleet,
        queue: GpuQueue,
        work: Work,
        clock: Clock,
        journal: Journal,
    ) -> None:
        self._state, self._hosting, self._connection, self._agents = state, hosting, connection, agents
        self.fleet, self._work, self._clock, self._journal = fleet, work, clock, journal
        self.queue, self._reserving = queue, asyncio.Lock()
        self.pending: list[Placement] = []  # reserved, and being checked and filled
        self.vacated: list[Replica] = []  # whose shards are kept, in case their successors have the same
        self._held: object = None  # what the last `hold` was about
        self._holding: asyncio.Task[None] | None = None

    @property
    def avoided(self) -> set[str]:
        return self._agents.lost_nodes | self._connection.view.drained

    def vacate(self, replica: Replica, spec: Spec) -> None:
        """For one that is removed."""
        revision = spec.revision(replica.state.revision)
        if (
            spec.fallback is not None
            and revision.number != spec.target.revision
            and revision.origin == spec.wanted.origin
        ):
            self.vacated.append(replica)

    def count(self, but_for: ReplicaState | None) -> int:
        """Of the GPUs in use."""
        return len(gpu_keys(place for each in self._in_use(but_for) for place in each.plan.ranks))

    def describe(self) -> None:
        self.queue.describe(self._in_use())

    def declare(self, spec: Spec) -> None:
        for placement in self.pending:  # so that their agents start while the nodes are checked
            for node in placement.sites:
                self._agents.need(node)
        if spec.fallback is None or self.queue.takers:
            self.vacated.clear()
        for replica in self.vacated:
            for node, shard in replica.shards:
                self._agents.keep(node, shard)

    def tidy(self) -> None:
        """Gives back what is not in use, and reserves again what Ray has forgotten."""
        about = self._wanted(), self._connection.view.nodes
        if about != self._held and self._holding is None and self._connection.is_up:
            self._holding = self._work.start(self._hold(*about))

    async def place(
        self,
        workload: Workload,
        pool: Pool,
        layout: Layout,
        timeout_s: float,
        bad: Collection[GpuKey],
        moving: ReplicaState | None,
        min_dp: int | None = None,
    ) -> Placement:
        """Waits that long, or until those that it takes from have left. Raises NoRoom or another MusterError."""
        await self._connection.ready()
        began = self._clock.monotonic()
        try:
            while True:
                async with self._reserving:  # which a wait must not hold, or nothing would be given back meanwhile
                    standing = await self.queue.look(needs_gpus=layout.device != "cpu")
                    request = self._request(workload, pool, layout, timeout_s, bad, moving, standing)
                    try:
                        if placement := await self._take(workload, request, min_dp, moving, standing):
                            break
                        lack = None
                    except Busy as busy:
                        lack = busy
                await self.queue.wait(standing, lack, self.count(moving), began, timeout_s)
        except MusterError as error:
            raise NoRoom(error) from None
        try:
            if not self._state.has_served:
                for warning in placement.plan.warnings:
                    self._journal.note(warning, "warning")
            # The preflight would take a resident shard for somebody else's memory.
            is_new = moving is None and gpu_keys(placement.plan.ranks).isdisjoint(request.vacated)
            is_idle = pool.kind == "gang" and moving is not None and moving.phase is ReplicaPhase.MOVING  # it has none
            return await self.prepare(workload, placement, check=is_new or is_idle)
        finally:
            self.pending.remove(placement)

    async def reserve(self, workload: Workload, request: PlacementRequest) -> Placement:
        try:
            async with asyncio.timeout(request.timeout_s + _RESERVE_S):
                return await self._work.call(self._hosting.reserve, workload, request)
        except TimeoutError:
            raise ClusterError(f"Ray has not answered for {request.timeout_s + _RESERVE_S:g} s") from None
        except (PlanError, ClusterError) as error:
            retired = [each.incident.name for each in self.fleet.unwell if each.state == "retired"]
            causes = {"drained": sorted(self._connection.view.drained), "retired": retired}
            if said := "; ".join(f"{cause}: {listed(names)}" for cause, names in causes.items() if names):
                error.args = (f"{error} ({said})",)
            raise

    async def prepare(self, workload: Workload, placement: Placement, *, check: bool) -> Placement:
        announce, given_up = self._connection.announcer(), threading.Event()

        def progress(activity: str) -> None:
            if given_up.is_set():
                raise ClusterError("it is no longer wanted")
            announce(activity)

        try:
            return await self._work.call(self._hosting.prepare, workload, placement, progress, check=check)
        finally:
            given_up.set()

    def _in_use(self, but_for: ReplicaState | None = None) -> list[Placement]:
        replicas = [
            each for each in self._state.replicas if each is not but_for and each.phase is not ReplicaPhase.GIVEN_UP
        ]
        placements = (placement for each in replicas for placement in (each.placement, each.next_placement))
        return [*filter(None, placements), *self.pending]

    def _wanted(self) -> set[GpuKey]:
        """A retired GPU stays reserved, since Ray would hand it to the next that asks."""
        return self.fleet.held.union(*(gpu_keys(each.plan.ranks) for each in self._in_use()))

    async def _hold(self, recorded: set[GpuKey], nodes: dict[str, str]) -> None:
        """What the stored record has in use stays reserved, since the next controller would start ranks there."""
        try:
            async with self._reserving:
                lacking = await self._work.call(self._hosting.hold, recorded | self._wanted())
        except MusterError:
            await asyncio.sleep(1)
        else:
            self._held = recorded, nodes
            if here := sorted(f"{node}:{gpu}" for node, gpu in lacking if node in self._connection.view.nodes.values()):
                self._journal.note(f"Ray has not reserved these GPUs for us again: {listed(here)}", "warning")
        finally:
            self._holding = None

    def _request(
        self,
        workload: Workload,
        pool: Pool,
        layout: Layout,
        timeout_s: float,
        bad: Collection[GpuKey],
        moving: ReplicaState | None,
        standing: Standing,
    ) -> PlacementRequest:
        others = [place for each in self._in_use(moving) for place in each.plan.ranks]
        left = [*(each.state for each in self.vacated), *filter(None, [moving])]
        return PlacementRequest(
            replace(workload.settings, layout=layout),
            timeout_s,
            without_nodes=self.avoided,
            without_gpus={*bad, *gpu_keys(others)},
            crowding=Counter(place.node for place in others),
            vacated=gpu_keys(place for each in left for place in each.placement.plan.ranks),
            promised=standing.promised,
            free=standing.free if standing.ahead else None,
            most_gpus=None if standing.allowance is None else standing.allowance - self.count(moving),
            spreads=pool.kind == "replicated",
        )

    async def _take(
        self,
        workload: Workload,
        request: PlacementRequest,
        min_dp: int | None,
        moving: ReplicaState | None,
        standing: Standing,
    ) -> Placement | None:
        """What it returns is `pending`. None if it is another deployment's turn."""
        if standing.first is not None:
            return None
        self._held = None
        is_first = request.without_gpus and moving is None and not self._in_use()
        placement = await (self._reserve_first if is_first else self._reserve_most)(workload, request, min_dp)
        self.pending.append(placement)
        with contextlib.ExitStack() as unless_confirmed:
            unless_confirmed.callback(self.pending.remove, placement)
            if not await self.queue.confirm(standing, self._in_use(), self.count(moving)):
                return None
            unless_confirmed.pop_all()
        return placement

    async def _reserve_first(self, workload: Workload, request: PlacementRequest, min_dp: int | None) -> Placement:
        """With no replica at all, a retired GPU is better than none. The preflight refuses one that cannot work."""
        with contextlib.suppress(PlanError):
            return await self._reserve_most(workload, request, min_dp)
        placement = await self._reserve_most(workload, request._replace(without_gpus=()), min_dp)
        self._journal.note("It does not fit without the retired GPUs, so it uses them; see `muster health`", "warning")
        return placement

    async def _reserve_most(self, workload: Workload, request: PlacementRequest, min_dp: int | None) -> Placement:
        """The largest --dp that fits, from `min_dp` up to the request's own. Only the smallest is waited for."""
        layout = request.settings.layout

        def sized(dp: int | None) -> PlacementRequest:
            return request._replace(settings=replace(request.settings, layout=shrunk(layout, dp)))

        best = await self.reserve(workload, sized(min_dp))
        most = dp = best.plan.dp if min_dp is None or layout.dp == "auto" else layout.dp
        while best.plan.dp < most:
            try:
                best = await self.reserve(workload, sized(dp)._replace(timeout_s=0))
            except (PlanError, ClusterError):
                most = dp - 1
            dp = (best.plan.dp + most + 1) // 2
        return best


def shrunk(layout: Layout, dp: int | None) -> Layout:
    """A gang with fewer ranks has no more of them on a node."""
    if dp is None or layout.dp == "auto":
        return layout
    return replace(layout, dp=dp, nnodes=layout.nnodes and math.ceil(layout.nnodes * dp / layout.dp))
