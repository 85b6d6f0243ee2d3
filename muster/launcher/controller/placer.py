"""What hardware to seek for replicas that are new or must move, and when to ask the autoscaler for it."""

import asyncio
import contextlib
import math

from msgspec.structs import replace

from muster.cluster.placement import GpuKey, Placement
from muster.configs.layout import Layout
from muster.configs.settings import Settings
from muster.configs.wording import listed
from muster.errors import ClusterError, MusterError, PlanError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.gpu_queue import Hopeless, quota_error
from muster.launcher.controller.hosting import Hosting, PlacementRequest
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.reserver import NoRoom, Reserver, shrunk
from muster.launcher.controller.state import ReplicaState, Shortfall, State
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Workload
from muster.protocol.spec import PREFILL, Pool
from muster.protocol.status import StoredError
from muster.system.clock import Clock
from muster.topology.pools import for_main, for_prefill

_NOW_S = 5  # for a deployment that serves: requests may be waiting, so it takes what is free now
_AGAIN_S = 0.5


class Placer:
    def __init__(
        self,
        state: State,
        hosting: Hosting,
        connection: RayConnection,
        agents: Agents,
        reserver: Reserver,
        work: Work,
        clock: Clock,
        journal: Journal,
    ) -> None:
        self._state, self._hosting, self._connection, self._agents = state, hosting, connection, agents
        self._work, self._clock, self._journal = work, clock, journal
        self.reserver, self.fleet, self.queue = reserver, reserver.fleet, reserver.queue

    @property
    def retired(self) -> set[GpuKey]:
        return self.fleet.retired

    @property
    def usable_nodes(self) -> set[str]:
        return set(self._connection.view.nodes.values()) - self.reserver.avoided

    async def grow(
        self, workload: Workload, role: str, pool: Pool, revision: int, count: int | None
    ) -> list[Placement]:
        """Raises NoRoom if they do not all fit, and MusterError for any other cause."""
        settings = workload.settings
        await self._connection.ready()
        if count is None:
            layout, placement = settings.layout, await self._place_first(workload, pool)
        else:
            layout = self._layout(role, revision, settings)
            if pool.kind == "replicated":
                layout = self._for_more(layout, count)
            try:
                placement = await self.reserver.place(workload, pool, layout, _NOW_S, self.retired, None, pool.min_dp)
            except NoRoom:
                if not (self._connection.may_grow and await self._await_gpus(settings, shrunk(layout, pool.min_dp))):
                    raise
                placement = await self.reserver.place(workload, pool, layout, _NOW_S, self.retired, None, pool.min_dp)
        plan = placement.plan
        parts = [placement]
        dp = plan.dp if layout.dp == "auto" else layout.dp  # a gang may begin with fewer
        one = replace(layout, tp=plan.tp, pp=plan.pp, dp=dp, device=plan.device, attn_dp_size=plan.attn_dp_size)
        if pool.kind == "replicated":
            parts = placement.split()
            one = replace(one, dp=1, nnodes=len(parts[0].sites) if plan.device == "cpu" else None)
        if role != PREFILL:
            self._state.layouts.setdefault(revision, one)
        return parts

    async def rehearse(self, workload: Workload, count: int) -> None:
        """Raises MusterError unless that many would fit if all GPUs were free. Also fetches their weights."""
        settings = replace(workload.settings, layout=self._for_more(for_main(workload.settings), count))
        request = PlacementRequest(settings, _NOW_S, self.reserver.avoided, self.retired, spreads=True, dry_run=True)
        await self.reserver.prepare(workload, await self.reserver.reserve(workload, request), check=False)

    async def move(self, replica: ReplicaState, workload: Workload, pool: Pool) -> None:
        """To its `next_placement`, or off lost nodes and retired GPUs. Without room, it gets a `shortfall`."""
        if (placement := replica.next_placement) is not None:
            replica.next_placement = None
            if self.reserver.avoided.isdisjoint(placement.sites):
                replica.placement, replica.avoided = placement, self.avoided_by(placement)
            return
        places, retired, policy = replica.placement.plan.ranks, self.retired, workload.policy
        who, layout = workload.called(replica.id), self._layout(replica.pool, replica.revision, workload.settings)
        lost = [f"node {node}" for node in replica.placement.sites if self._agents.lost(node)]
        bad = dict.fromkeys(
            f"GPU {each.gpu_id} of {each.node}" for each in places if (each.node, each.gpu_device) in retired
        )
        tries = [([*lost, *bad], retired)]
        if retired and (lost or not policy.can_be_replaced):  # a doubtful GPU is better than none
            tries.append((lost, set()))
        if lost and not policy.can_be_replaced:  # otherwise its replacement asks
            await self._ask_for_more(replica, workload, shrunk(layout, pool.min_dp))
        for names, gpus in tries:
            without = f" without {', '.join(names)}" if names else ""
            try:
                replica.placement = await self.reserver.place(
                    workload, pool, layout, policy.search_s, gpus, replica, pool.min_dp
                )
            except (MusterError, NoRoom) as error:
                reason = f"The cluster does not suffice{without}: {error}"
            else:
                replica.shortfall, replica.avoided = None, self.avoided_by(replica.placement)
                self._journal.note(f"{who} is planned again{without}", "warning")
                return
        if replica.shortfall is None and not lost:
            self._journal.note(f"{who} stays where it is. {reason}", "warning")
        elif replica.shortfall is None and policy.node_patience_s:
            limit = f" up to {policy.node_patience_s:g} s" if policy.node_patience_s < math.inf else ""
            self._journal.note(f"Waiting{limit} for {listed(lost)} to answer. {reason}", "warning")
        replica.shortfall = Shortfall(self._clock.time(), StoredError.of(ClusterError(reason)))

    async def search(self, replica: ReplicaState, workload: Workload, pool: Pool) -> None:
        """For a gang that runs: room off its drained nodes and retired GPUs, or else for more ranks.

        It gets a `next_placement` or a `shortfall`.
        """
        layout = self._state.layouts[replica.revision]
        fewest, asked = pool.min_dp, shrunk(layout, pool.min_dp)
        if self._connection.view.drained.isdisjoint(replica.placement.sites) and not self.fleet.causes(replica):
            fewest, asked = replica.placement.plan.dp + 1, layout
        await self._ask_for_more(replica, workload, asked)
        try:
            replica.next_placement = await self.reserver.place(workload, pool, layout, 0, self.retired, replica, fewest)
        except (MusterError, NoRoom) as error:
            replica.shortfall = Shortfall(self._clock.time(), StoredError.of(ClusterError(str(error))))
        else:
            replica.shortfall = None

    def avoided_by(self, placement: Placement) -> list[str]:
        """Replicas on GPUs each have their own, so only those on CPUs can be crowded."""
        return sorted(self.reserver.avoided) if placement.plan.device == "cpu" else []

    def _layout(self, role: str, revision: int, settings: Settings) -> Layout:
        layout = self._state.layouts.get(revision) or for_main(settings)
        return for_prefill(layout, settings) if role == PREFILL else layout

    def _for_more(self, layout: Layout, count: int) -> Layout:
        """--nnodes counts the nodes of all --dp replicas. On GPUs, those that are added go wherever there is room."""
        device = layout.device
        if device == "auto":
            device = next((each.device for each in self._state.layouts.values()), device)
        nnodes = layout.nnodes and -(-layout.nnodes // (layout.dp if isinstance(layout.dp, int) else layout.nnodes))
        return replace(layout, dp=count, device=device, nnodes=nnodes if device == "cpu" else None)

    async def _place_first(self, workload: Workload, pool: Pool) -> Placement:
        """The autoscaler is asked before any GPU is taken from others. With --queue, the two are tried in turn."""
        settings, cluster = workload.settings, workload.settings.cluster
        is_announced = False
        while True:
            unsupplied = None
            try:
                await self._await_gpus(settings, shrunk(settings.layout, pool.min_dp))
            except NoRoom as lack:
                unsupplied = lack
            while cluster.queue and not self._connection.is_up:
                await asyncio.sleep(1)
            if not is_announced:
                self._journal.announce("planning and reserving")
            is_announced, timeout_s = True, _NOW_S if unsupplied else cluster.cluster_timeout
            try:
                return await self.reserver.place(
                    workload, pool, for_main(settings), timeout_s, self.retired, None, pool.min_dp
                )
            except NoRoom as lack:
                is_too_small = isinstance(lack.cause, PlanError) and not unsupplied
                is_hopeless = any(each and isinstance(each.cause, Hopeless) for each in (lack, unsupplied))
                if not cluster.queue or is_too_small or is_hopeless:
                    raise unsupplied or lack from None
                if unsupplied:
                    self.queue.tell(str(unsupplied))
            await asyncio.sleep(_AGAIN_S)

    async def _await_gpus(self, settings: Settings, layout: Layout, moving: ReplicaState | None = None) -> bool:
        """Asks the autoscaler for nothing that the quota forbids, or that `moving` has and can keep."""
        try:
            standing = await self.queue.look(needs_gpus=self._connection.view.is_autoscaled and layout.device == "cuda")
            if error := quota_error(standing, self.reserver.count(moving), layout.fewest_gpus):
                raise error
            if moving is not None:
                plan, avoided = moving.placement.plan, self.reserver.avoided
                kept = sum(place.node not in avoided for place in plan.ranks) // plan.mesh.replica_size
                layout = replace(layout, dp=max(1, int(layout.dp) - kept))
            return await self._work.call(
                self._hosting.await_gpus, replace(settings, layout=layout), self._connection.announcer()
            )
        except MusterError as error:
            raise NoRoom(error) from None

    async def _ask_for_more(self, replica: ReplicaState, workload: Workload, layout: Layout) -> None:
        """Once a search has failed, it waits for the autoscaler to add what a gang lacks for this layout."""
        if replica.shortfall is not None and self._connection.may_grow and self._connection.is_up:
            with contextlib.suppress(NoRoom):
                await self._await_gpus(workload.settings, layout, replica)
