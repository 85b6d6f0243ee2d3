"""Finding hardware for replicas, and holding exactly the GPUs that are in use or retired."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from muster.cluster.placement import GpuKey, Placement, gpu_keys
from muster.configs.layout import Layout
from muster.configs.settings import Settings
from muster.configs.wording import listed
from muster.errors import ClusterError, MusterError, PlanError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.hosting import Hosting, PlacementRequest
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.replica import Replica
from muster.launcher.controller.state import ReplicaState, Shortfall, State
from muster.launcher.controller.threads import Work
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Verdict, Workload
from muster.protocol.spec import Spec
from muster.protocol.status import StoredError

_EVIDENCE_TO_RETIRE = 2
_NOW_S = 5  # for a deployment that serves: requests may be waiting, so it takes what is free now
_RESERVE_S = 180  # beyond the wish's own time


class NoRoom(Exception):
    """No plan was found or granted, as opposed to one whose nodes could not be readied."""

    def __init__(self, cause: MusterError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class Placer:
    def __init__(
        self, state: State, hosting: Hosting, connection: RayConnection, agents: Agents, work: Work, journal: Journal
    ) -> None:
        self._state, self._hosting, self._uplink, self._agents = state, hosting, connection, agents
        self._work, self._journal = work, journal
        self._reserving = asyncio.Lock()
        self.pending: list[Placement] = []  # reserved, and being checked and filled
        self.vacated: list[Replica] = []  # whose shards are kept, in case their successors have the same
        self._held: object = None  # what the last `hold` was about
        self._holding: asyncio.Task[None] | None = None

    @property
    def retired(self) -> set[GpuKey]:
        evidence = self._state.gpu_evidence
        return {
            (node, gpu) for node in evidence for gpu, count in evidence[node].items() if count >= _EVIDENCE_TO_RETIRE
        }

    @property
    def avoided(self) -> set[str]:
        return self._agents.lost_nodes | self._uplink.view.drained

    def count(self, replica: ReplicaState, verdict: Verdict) -> None:
        fault = verdict.fault
        for place in replica.placement.plan.ranks:
            if verdict.against_gpu and place.gpu_device and (place.node, place.gpu_id) == (fault.node, fault.gpu_id):
                counts = self._state.gpu_evidence.setdefault(place.node, {})
                counts[place.gpu_device] = counts.get(place.gpu_device, 0) + verdict.against_gpu
                return

    def vacate(self, replica: Replica, spec: Spec) -> None:
        """For one that is removed."""
        revision = spec.revision(replica.state.revision)
        if (
            spec.fallback is not None
            and revision.number != spec.target.revision
            and revision.origin == spec.wanted.origin
        ):
            self.vacated.append(replica)

    def declare(self, spec: Spec) -> None:
        for placement in self.pending:  # so that their agents start while the nodes are checked
            for node in placement.sites:
                self._agents.need(node)
        if spec.fallback is None:
            self.vacated.clear()
        for replica in self.vacated:
            for node, shard in replica.shards:
                self._agents.keep(node, shard)

    async def grow(self, workload: Workload, revision: int, count: int | None) -> list[Placement]:
        """Raises NoRoom if they do not all fit, and MusterError for any other cause."""
        settings = workload.settings
        await self._uplink.ready()
        if count is None:
            await self._await_gpus(settings, layout := settings.layout)
            self._journal.announce("planning and reserving")
            placement = await self._place(workload, layout, settings.cluster.cluster_timeout, self.retired, None)
        else:
            layout = self._for_more(self._state.layouts.get(revision, settings.layout), count)
            try:
                placement = await self._place(workload, layout, _NOW_S, self.retired, None)
            except NoRoom:
                if not (self._uplink.may_grow and await self._await_gpus(settings, layout)):
                    raise
                placement = await self._place(workload, layout, _NOW_S, self.retired, None)
        plan = placement.plan
        parts = placement.split() if workload.replicated else [placement]
        one = replace(layout, tp=plan.tp, pp=plan.pp, dp=parts[0].plan.dp, device=plan.device)
        one = replace(one, attn_dp_size=plan.attn_dp_size)
        if workload.replicated:
            one = replace(one, nnodes=len(parts[0].sites) if plan.device == "cpu" else None)
        self._state.layouts.setdefault(revision, one)
        return parts

    async def rehearse(self, workload: Workload, count: int) -> None:
        """Raises MusterError unless that many would fit if all GPUs were free. Also fetches their weights."""
        settings = replace(workload.settings, layout=self._for_more(workload.settings.layout, count))
        wish = PlacementRequest(settings, _NOW_S, self.avoided, self.retired, dry_run=True)
        await self._prepare(workload, await self._reserve(workload, wish), check=False)

    async def move(self, replica: ReplicaState, workload: Workload, dp_rank: int) -> None:
        """Off lost nodes and retired GPUs. Where the rest does not suffice, it gets a `shortfall`."""
        places, retired = replica.placement.plan.ranks, self.retired
        lost = [f"node {node}" for node in replica.placement.sites if self._agents.lost(node)]
        bad = dict.fromkeys(
            f"GPU {each.gpu_id} of {each.node}" for each in places if (each.node, each.gpu_device) in retired
        )
        timeout_s = _NOW_S if workload.replicated else workload.settings.cluster.cluster_timeout
        for names, gpus in [([*lost, *bad], retired), *([(lost, set())] if lost and retired else [])]:
            try:
                replica.placement = await self._place(
                    workload, self._state.layouts[replica.revision], timeout_s, gpus, replica
                )
            except (MusterError, NoRoom) as error:
                reason = f"The cluster does not suffice without {', '.join(names)}: {error}"
            else:
                replica.shortfall, replica.avoided = None, self.avoided_by(replica.placement)
                if workload.replicated:
                    self._journal.note(f"Replica {dp_rank} is planned again without {', '.join(names)}", "warning")
                return
        if replica.shortfall is None and workload.replicated:
            patience_s = workload.policy.node_patience_s
            waiting = f"Waiting up to {patience_s:g} s for {listed(lost)} to answer"
            self._journal.note(f"{waiting if lost else f'Replica {dp_rank} stays where it is'}. {reason}", "warning")
        replica.shortfall = Shortfall(time.time(), StoredError.of(ClusterError(reason)))

    def avoided_by(self, placement: Placement) -> list[str]:
        """Replicas on GPUs each have their own, so only those on CPUs can be crowded."""
        return sorted(self.avoided) if placement.plan.device == "cpu" else []

    def tidy(self, *, keep_spare: bool) -> None:
        """Gives back what is not in use, and reserves again what Ray has forgotten. A roll-out keeps its spare GPUs."""
        about = self._wanted(), self._uplink.view.nodes
        if about != self._held and self._holding is None and self._uplink.is_up and not keep_spare:
            self._holding = self._work.start(self._hold(about))

    def _for_more(self, layout: Layout, count: int) -> Layout:
        """--nnodes counts the nodes of all --dp replicas. On GPUs, those that are added go wherever there is room."""
        device = layout.device
        if device == "auto":
            device = next((each.device for each in self._state.layouts.values()), device)
        nnodes = layout.nnodes and -(-layout.nnodes // (layout.dp if isinstance(layout.dp, int) else layout.nnodes))
        return replace(layout, dp=count, device=device, nnodes=nnodes if device == "cpu" else None)

    async def _await_gpus(self, settings: Settings, layout: Layout) -> bool:
        try:
            return await self._work.call(
                self._hosting.await_gpus, replace(settings, layout=layout), self._uplink.announcer()
            )
        except MusterError as error:
            raise NoRoom(error) from None

    def _in_use(self, but_for: ReplicaState | None = None) -> list[Placement]:
        replicas = [each for each in self._state.replicas if each is not but_for and each.phase != "given_up"]
        return [*(each.placement for each in replicas), *self.pending]

    def _wanted(self) -> set[GpuKey]:
        """A retired GPU stays reserved, since Ray would hand it to the next that asks."""
        return self.retired.union(*(gpu_keys(each.plan.ranks) for each in self._in_use()))

    async def _hold(self, about: object) -> None:
        try:
            async with self._reserving:
                lacking = await self._work.call(self._hosting.hold, self._wanted())
        except MusterError:
            await asyncio.sleep(1)
        else:
            self._held = about
            if here := sorted(f"{node}:{gpu}" for node, gpu in lacking if node in self._uplink.view.nodes.values()):
                self._journal.note(f"Ray has not reserved these GPUs for us again: {listed(here)}", "warning")
        finally:
            self._holding = None

    async def _place(
        self, workload: Workload, layout: Layout, timeout_s: float, bad: Collection[GpuKey], moving: ReplicaState | None
    ) -> Placement:
        await self._uplink.ready()
        async with self._reserving:
            others = [place for each in self._in_use(moving) for place in each.plan.ranks]
            left = (each.state for each in self.vacated)
            wish = PlacementRequest(
                replace(workload.settings, layout=layout),
                timeout_s,
                without_nodes=self.avoided,
                without_gpus={*bad, *gpu_keys(others)},
                crowding=Counter(place.node for place in others),
                vacated=gpu_keys(
                    [place for each in filter(None, [*left, moving]) for place in each.placement.plan.ranks]
                ),
            )
            self._held = None
            try:
                self.pending.append(placement := await self._reserve(workload, wish))
            except MusterError as error:
                raise NoRoom(error) from None
        try:
            if not self._state.has_served:
                for warning in placement.plan.warnings:
                    self._journal.note(warning, "warning")
            # The preflight would take a resident shard for somebody else's memory.
            is_new = moving is None and gpu_keys(placement.plan.ranks).isdisjoint(wish.vacated)
            return await self._prepare(workload, placement, check=is_new)
        finally:
            self.pending.remove(placement)

    async def _reserve(self, workload: Workload, wish: PlacementRequest) -> Placement:
        try:
            async with asyncio.timeout(wish.timeout_s + _RESERVE_S):
                return await self._work.call(self._hosting.reserve, workload, wish)
        except TimeoutError:
            raise ClusterError(f"Ray has not answered for {wish.timeout_s + _RESERVE_S:g} s") from None
        except (PlanError, ClusterError) as error:
            if drained := sorted(self._uplink.view.drained):
                raise type(error)(f"{error} (drained: {listed(drained)})") from None
            raise

    async def _prepare(self, workload: Workload, placement: Placement, *, check: bool) -> Placement:
        announce, given_up = self._uplink.announcer(), threading.Event()

        def progress(activity: str) -> None:
            if given_up.is_set():
                raise ClusterError("it is no longer wanted")
            announce(activity)

        try:
            return await self._work.call(self._hosting.prepare, workload, placement, progress, check=check)
        finally:
            given_up.set()
