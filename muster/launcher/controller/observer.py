"""Boils what the controller has heard down to the facts that `reconcile` and the autoscaler go by."""

import sys
from collections import Counter

from muster.cluster.placement import gpu_keys
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.autoscaler import Demand
from muster.launcher.controller.fronts import Fronts
from muster.launcher.controller.growth import Growth
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.placer import Placer
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.reconcile import Observed, ReplicaView
from muster.launcher.controller.replica import Replica
from muster.launcher.controller.replicas import Replicas
from muster.launcher.controller.state import ReplicaState, State
from muster.protocol.fronts import NO_MODEL, Load
from muster.protocol.spec import Spec


class Observer:
    def __init__(
        self,
        state: State,
        replicas: Replicas,
        fronts: Fronts,
        agents: Agents,
        connection: RayConnection,
        placer: Placer,
        growth: Growth,
    ) -> None:
        self._state, self._replicas, self._fronts, self._agents = state, replicas, fronts, agents
        self._connection, self._placer, self._growth = connection, placer, growth

    @property
    def lacks_hardware(self) -> bool:
        if self._growth.is_searching or self._growth.shortfall is not None:
            return True
        return any(each.phase is ReplicaPhase.MOVING or each.shortfall for each in self._state.replicas)

    def observed(self, spec: Spec) -> Observed:
        fronts, load = self._fronts, self._fronts.load()
        retired, drained = self._placer.retired, self._connection.view.drained
        crowded, seen = self._crowded(spec.target.all_replicas), []
        failing = self._placer.fleet.failing(self._replicas)
        served: dict[int, int] = {}  # the longest request that a replica which stays can take, by model
        for each in self._state.replicas:
            if each.leaving_since is None and each.has_served and each.phase is not ReplicaPhase.GIVEN_UP:
                model, room = spec.revision(each.revision).compatibility_id, _room(each)
                served[model] = max(room, served.get(model, 0))
        for replica in self._replicas:
            taken = self._placer.queue.taker(replica.state.placement) is not None
            busy, needed = self._use(spec, replica, load, served, taken)
            can_be_replaced = replica.workload.policy.can_be_replaced
            is_drained = replica.state.id in failing or not drained.isdisjoint(replica.nodes)
            has_looked = replica.state.planned_after == replica.state.starts
            seen.append(
                ReplicaView(
                    replica.state,
                    replica.workload.policy,
                    busy=busy,
                    needed=needed,
                    reachable=all(map(self._agents.is_heard, replica.nodes)),
                    doubtful=bool(retired and not has_looked and retired & gpu_keys(replica.places)),
                    drained=can_be_replaced and is_drained,
                    wants_other_hardware=not can_be_replaced and (is_drained or self._state.is_short(replica.state)),
                    is_searching=self._replicas.is_searching(replica),
                    taken=taken,
                    crowded=replica is crowded,
                    has_obeyed=replica.has_obeyed,
                )
            )
        refusing = fronts.table.refusal is not None and fronts.all_have()
        busy = bool(self._state.fronts) and (
            not refusing or any(load.attended.values()) or bool(load.open.get(NO_MODEL))
        )
        # No replica is taken down for a model before a front has read its tokenizer.
        preparing = self._growth.is_searching or (
            spec.is_rolling and not fronts.one_serves(spec.wanted.compatibility_id)
        )
        return Observed(
            seen,
            has_served=self._state.has_served,
            has_failed=self._state.error is not None,
            busy=busy,
            drained=self.is_drained(spec),
            growing=preparing,
            fronts_are_renewed=spec.fallback is None or fronts.are_renewed,
            shortfall=self._growth.shortfall,
        )

    def is_drained(self, spec: Spec) -> bool:
        """For a maintenance. Once requests are cut, a client that is slow to read its error is not waited for."""
        fronts, stage = self._fronts, spec.maintenance and spec.maintenance.stage
        if stage is None or fronts.table.pause != stage or not (fronts.all_have() and fronts.are_heard):
            return False
        load = fronts.load()
        return not (load.requests if stage == "cutting" else load.attended)

    def demand(self, spec: Spec) -> Demand:
        load, running, cache_use = self._fronts.load(), 0, []
        for replica in self._replicas:
            state, attempt = replica.state, replica.attempt
            if state.phase is ReplicaPhase.SERVING and state.service is not None and attempt is not None:
                running += max(0, load.requests.get(state.id, 0) - attempt.usage.waiting)
                cache_use.append(attempt.usage.kv_tokens_used / max(1, state.service.kv_tokens))
        return Demand(sum(load.open.values()), running, spec.wanted.settings.engine.max_running_requests, cache_use)

    def _use(self, spec: Spec, replica: Replica, load: Load, served: dict[int, int], taken: bool) -> tuple[bool, bool]:
        """`ReplicaView.busy` and `ReplicaView.needed`."""
        state, model = replica.state, spec.revision(replica.state.revision).compatibility_id
        busy = bool(load.requests.get(state.id))
        if state.leaving_since is None:
            return busy, False
        is_offered = any(each.start.replica == state.id and not each.leaving for each in self._fronts.table.routes)
        busy |= is_offered or not (self._fronts.all_have() and self._fronts.are_heard)
        if taken:  # its requests may have nowhere else to go, but its taker is not kept waiting for long
            return busy, False
        if model in served:
            if served[model] < load.longest.get(model, 0) <= _room(state):
                return True, True
            return busy, replica.workload.settings.workload.is_relayed  # whose streams cannot all be moved
        if model == spec.wanted.compatibility_id:  # new requests would keep it busy, and all can wait for its successor
            return busy and not spec.target.replicas, False
        return busy or bool(load.attended.get(model)), True

    def _crowded(self, wanted: int) -> Replica | None:
        """A replica on CPUs that shares a node, while one that it had to do without is back and empty.

        Only the oldest count, so that it stays crowded while its successor starts on that node.
        """
        if not any(each.avoided for each in self._state.replicas):
            return None
        staying = [each for each in self._replicas if each.state.leaving_since is None][:wanted]
        guests = Counter(node for each in staying for node in each.nodes)
        empty = self._placer.usable_nodes - guests.keys()
        for replica in staying:
            if not empty.isdisjoint(replica.state.avoided) and any(guests[node] > 1 for node in replica.nodes):
                return replica
        return None


def _room(replica: ReplicaState) -> int:
    """For one request. A replica that is being started again is expected to have what it had."""
    return replica.service.max_request_tokens if replica.service else sys.maxsize
