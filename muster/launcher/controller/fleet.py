"""Joins what the agents and the ranks see of their hardware to the cluster's history, and says what is to be left."""

import asyncio
import contextlib
from collections.abc import Collection, Iterable, Iterator

from muster.cluster.history import (
    BREAKER_SHARE,
    in_order,
    is_news,
    retired_keys,
    undraining,
    unwell,
)
from muster.cluster.placement import ALL_GPUS, GpuKey, gpu_keys
from muster.diagnostics.health.signals import SIGNALS, fix_for
from muster.errors import MusterError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.hosting import Hosting
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.replica import Replica
from muster.launcher.controller.state import ReplicaState, State
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Verdict
from muster.protocol.health import CLEARED, Incident, NodeWatch, Unwell, WatchedGpu
from muster.system.clock import Clock
from muster.topology.plan import RankPlan

_EVIDENCE_TO_RETIRE = 2
_AGAIN_S = 5
_SHOWN = 20


class Fleet:
    def __init__(
        self,
        state: State,
        hosting: Hosting,
        connection: RayConnection,
        agents: Agents,
        work: Work,
        clock: Clock,
        journal: Journal,
    ) -> None:
        self._state, self._hosting, self._connection, self._agents = state, hosting, connection, agents
        self._work, self._clock, self._journal = work, clock, journal
        self._own: list[Incident] = []  # that the cluster's history does not show yet
        self._unsent: list[Incident] = []
        self._sending: asyncio.Task[None] | None = None
        self._watches: dict[str, NodeWatch] = {}  # by node
        self._seen: tuple[object, ...] = ()  # what `unwell` was worked out from
        self._told: set[Unwell] = set()
        self._unwell: list[Unwell] = []

    @property
    def history(self) -> list[Incident]:
        return [*self._connection.view.incidents, *self._own]

    @property
    def unwell(self) -> list[Unwell]:
        view = self._connection.view
        if self._seen != (seen := (view.incidents, view.gpus, *self._own)):
            self._seen, self._unwell = seen, unwell(self.history, view.gpus)
        return self._unwell

    @property
    def held(self) -> set[GpuKey]:
        """The retired GPUs that this deployment has had. The breaker does not give these back."""
        evidence = self._state.gpu_evidence
        return {
            (node, gpu) for node in evidence for gpu, count in evidence[node].items() if count >= _EVIDENCE_TO_RETIRE
        }

    @property
    def retired(self) -> set[GpuKey]:
        """What plans avoid. A node that is retired for its ports still suits replicas that have one node each."""
        if not self.unwell:
            return self.held
        keys, replicas = retired_keys(self.unwell), self._state.replicas
        if replicas and all(len(each.placement.sites) == 1 for each in replicas):
            keys = {key for key in keys if key[1] != ALL_GPUS}
        names = {name for _, name in keys}
        for node, watch in self._watches.items():
            for gpu in watch.gpus:
                if gpu.uuid in names:
                    keys.update((node, name) for name in (str(gpu.index), *gpu.instances))
        for node, device in gpu_keys(place for each in replicas for place in each.placement.plan.ranks):
            if (node, ALL_GPUS) in keys or ((own := self._watched(node, device)) and own.uuid in names):
                keys.add((node, device))
        return keys | self.held

    def failing(self, replicas: Iterable[Replica]) -> set[int]:
        """Those that serve on what the cluster has retired, and are to leave it."""
        if not (self.unwell and self._state.has_served):
            return set()
        return {
            each.state.id
            for each in replicas
            if each.state.phase is ReplicaPhase.SERVING and each.may_leave_unasked and self.causes(each.state)
        }

    def causes(self, replica: ReplicaState) -> list[Incident]:
        """The incidents that have retired hardware which it uses."""
        if not self.unwell:
            return []
        places = replica.placement.plan.ranks
        parts = {self._at(place, CLEARED, "").part for place in places if place.gpu_device}
        if parts and len(replica.placement.sites) > 1:
            parts.update((node, None) for node in replica.placement.sites)
        return [each.incident for each in self.unwell if each.state == "retired" and each.incident.part in parts]

    def recent(self, nodes: Collection[str]) -> tuple[Incident, ...]:
        return tuple(in_order(each for each in self.history if each.node in nodes)[-_SHOWN:])

    def observe(self, replicas: Iterable[Replica]) -> bool:
        """Returns whether any part's state has changed."""
        for incident in self._alarms():
            self._add(incident)
        for replica in replicas:
            for place, signal, detail in replica.attempt.take_suspicions() if replica.attempt else ():
                self.suspect(place, signal, detail)
        if self._own:
            self._own = [each for each in self._own if each not in self._connection.view.incidents]
        if self._unsent and self._sending is None and self._connection.is_up:
            self._sending = self._work.start(self._send())
        if (now := set(self.unwell)) == self._told:
            return False
        self._tell(now)
        self._release()
        return True

    def suspect(self, place: RankPlan, signal: str, detail: str) -> None:
        if place.gpu_device is not None:
            self._add(self._at(place, signal, detail))

    def count(self, replica: ReplicaState, verdict: Verdict) -> None:
        """Weighs a fault against its GPU."""
        fault = verdict.fault
        for place in replica.placement.plan.ranks:
            if verdict.against_gpu and place.gpu_device and (place.node, place.gpu_id) == (fault.node, fault.gpu_id):
                counts = self._state.gpu_evidence.setdefault(place.node, {})
                counts[place.gpu_device] = counts.get(place.gpu_device, 0) + verdict.against_gpu
                if counts[place.gpu_device] >= _EVIDENCE_TO_RETIRE:
                    self.suspect(place, "faults", "has crashed a rank with errors that no program causes")
                return

    def keep(self, replica: ReplicaState) -> None:
        """For one that is about to leave. Ray would hand its retired GPUs to the next program that asks."""
        parts = {each.part for each in self.causes(replica)}
        for place in replica.placement.plan.ranks:
            if place.gpu_device and self._at(place, CLEARED, "").part in parts:
                self._state.gpu_evidence.setdefault(place.node, {})[place.gpu_device] = _EVIDENCE_TO_RETIRE

    def clear(self, node: str) -> None:
        self._state.gpu_evidence.pop(node, None)
        self._record(undraining(self.history, node, self._clock.time()))

    def flush(self) -> None:
        """Blocks. What ends a deployment is often the last thing that it sees."""
        if self._unsent and self._connection.is_up:
            with contextlib.suppress(MusterError):
                self._hosting.remember(self._unsent)

    def _alarms(self) -> Iterator[Incident]:
        if self._connection.is_joining:  # until then neither the history nor the names of the nodes are known
            return
        for key, link in self._agents.links.items():
            if link.report is not None and (watch := link.report.watch) is not None:
                if watch == self._watches.get(node := self._node_of(key)):
                    continue
                self._watches[node], uuids = watch, {gpu.index: gpu.uuid for gpu in watch.gpus}
                for alarm in watch.alarms:
                    yield Incident(
                        time=alarm.time,
                        node=node,
                        gpu=None if alarm.gpu is None else str(alarm.gpu),
                        uuid=None if alarm.gpu is None else uuids.get(alarm.gpu),
                        signal=alarm.signal,
                        detail=alarm.detail,
                        retires=_retires(alarm.signal),
                    )

    def _node_of(self, key: str) -> str:
        """A private Ray's one node has an agent that Ray knows nothing of."""
        return self._agents.node_of(key) or next(iter(self._connection.view.nodes.values()), key)

    def _watched(self, node: str, device: str) -> WatchedGpu | None:
        watch = self._watches.get(node)
        return next((gpu for gpu in watch.gpus if gpu.is_called(device)), None) if watch else None

    def _at(self, place: RankPlan, signal: str, detail: str) -> Incident:
        gpu = self._watched(place.node, str(place.gpu_device))
        return Incident(
            time=self._clock.time(),
            node=place.node,
            gpu=str(gpu.index) if gpu else place.gpu_device,
            uuid=gpu.uuid if gpu else None,
            signal=signal,
            detail=detail,
            retires=_retires(signal),
        )

    def _add(self, incident: Incident) -> None:
        if is_news(incident, self.history):
            self._record([incident])
            if not incident.retires:
                self._journal.note(f"{incident.describe()}; {fix_for(incident.signal, incident.gpu)}", "warning")

    def _record(self, incidents: list[Incident]) -> None:
        self._own += incidents
        self._unsent += incidents

    async def _send(self) -> None:
        incidents = list(self._unsent)
        try:
            await self._work.call(self._hosting.remember, incidents)
            del self._unsent[: len(incidents)]
        except MusterError as error:
            self._journal.printed(None, [f"The cluster's history of incidents cannot be written: {error}"])
            await asyncio.sleep(_AGAIN_S)
        self._sending = None

    def _tell(self, now: set[Unwell]) -> None:
        before, self._told, nodes = self._told, now, {*self._connection.view.nodes.values()}
        for each in self.unwell:
            incident = each.incident
            if each in before or incident.node not in nodes:
                continue
            outcome = f"It is retired until `muster health --retest {incident.name}` passes"
            if each.state == "suspect":
                outcome = f"The breaker is open, so it stays in use: {BREAKER_SHARE:.0%} of the GPUs may be retired"
            self._journal.note(f"{incident.describe()}. {outcome}", "warning" if each.state == "retired" else "error")

    def _release(self) -> None:
        """Forgets the evidence against GPUs that have been cleared."""
        cleared = [each for each in self.history if each.signal == CLEARED]
        still_open = {each.incident.part for each in self.unwell}
        for node, device in self.held:
            gpu = self._watched(node, device)
            parts = {each.part for each in cleared if each.node == node and device in (each.gpu, each.uuid)}
            parts.update(each.part for each in cleared if gpu and each.uuid == gpu.uuid)
            if parts and parts.isdisjoint(still_open):
                del self._state.gpu_evidence[node][device]


def _retires(signal: str) -> bool:
    return signal in SIGNALS and SIGNALS[signal].retires
