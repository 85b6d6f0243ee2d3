"""How a deployment is doing, as users are told. It only reads."""

from dataclasses import dataclass

from muster.configs.wording import capitalized, counted, listed
from muster.errors import DeploymentError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.editor import SpecEditor
from muster.launcher.controller.fleet import Fleet
from muster.launcher.controller.fronts import Fronts
from muster.launcher.controller.growth import Growth
from muster.launcher.controller.machine import Machine
from muster.launcher.controller.phases import WITH_PROCESSES, DeploymentPhase, ReplicaPhase
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.recorder import Recorder
from muster.launcher.controller.replicas import Replicas
from muster.launcher.controller.state import State
from muster.launcher.registry.journal import Journal
from muster.protocol.status import CacheTotals, Fault, ProcessStatus, Status, StoredError
from muster.protocol.status import State as Condition
from muster.topology.plan import RankPlan

_OF_PHASE: dict[DeploymentPhase, Condition] = {
    DeploymentPhase.STARTING: "starting",
    DeploymentPhase.DRAINING: "draining",
    DeploymentPhase.CLEARING: "stopped",
    DeploymentPhase.ENDED: "stopped",
}


@dataclass(frozen=True)
class StatusBuilder:
    state: State
    editor: SpecEditor
    recorder: Recorder
    replicas: Replicas
    growth: Growth
    fronts: Fronts
    agents: Agents
    fleet: Fleet
    connection: RayConnection
    machine: Machine
    journal: Journal
    version: str  # this controller's

    @property
    def condition(self) -> Condition:
        state, spec = self.state, self.editor.spec
        if state.error is not None:
            return "failed"
        if state.phase is DeploymentPhase.STARTING and state.waits_for is not None:  # it is queued
            return "pending"
        if state.phase in _OF_PHASE:
            return _OF_PHASE[state.phase]
        if spec.mode.is_asleep:
            return "sleeping"
        if spec.target.replicas and not any(each.phase is ReplicaPhase.SERVING for each in state.replicas):
            return "pending" if self._lack else "recovering"
        # One that is being added has not been missed yet.
        staying = [each for each in state.replicas if each.leaving_since is None]
        known = [each for each in staying if each.has_served or each.phase is ReplicaPhase.GIVEN_UP]
        is_whole = all(each.phase is ReplicaPhase.SERVING for each in known) and not self._lacks_replicas
        return "serving" if is_whole and not (self._trouble or self._shortage) else "degraded"

    @property
    def fault(self) -> Fault | None:
        """The latest of those that keep a replica from serving now."""
        if self.state.phase.is_ending and self.state.error is None:
            return None
        return max((each.fault for each in self.state.replicas if each.fault), key=lambda one: one.time, default=None)

    def detail(self) -> str:
        condition = self.condition
        if self.state.error is not None:
            return self.state.error.message.partition("\n")[0]
        if condition == "pending":
            return f"waiting for {self._lack}"
        if fault := self.fault:
            return fault.headline()
        if self.state.phase.is_ending:
            return condition if self._exit_status is None else f"it ended with exit status {self._exit_status}"
        if condition == "starting":
            if (awaited := self._awaited()) is None:
                return self.recorder.trouble or self.journal.activity
            return f"waiting for rank {awaited[0].rank} on {awaited[0].node}: {awaited[1]}"
        if any(each.restart_is_free and each.leaving_since for each in self.state.replicas):
            return "saving, as its GPUs are taken"
        if any(each.restart_is_free or each.next_placement for each in self.state.replicas):
            return "moving to other hardware"
        if trouble := self._trouble or self._shortage:
            return trouble
        if condition == "degraded" and self.state.waits_for:
            return f"waiting for {self.state.waits_for}"
        if condition == "recovering":
            return "waiting for a new replica"
        is_idle = condition == "serving" and not self.state.replicas
        return "scaled to zero; the next request starts a replica" if is_idle else condition

    def health(self, condition: Condition) -> dict[str, str | int | None]:
        """/health needs no key, so it gets no log line and no exception text, which might quote a prompt."""
        if fault := self.fault:
            return {"fault": fault.kind, "rank": fault.rank, "node": fault.node, "gpu_id": fault.gpu_id}
        if condition == "starting":
            if (awaited := self._awaited()) is None:
                return {"detail": self.detail()}
            place = awaited[0]
            return {"detail": self.detail(), "rank": place.rank, "node": place.node, "gpu_id": place.gpu_id}
        if self.connection.trouble and not self.state.phase.is_ending:
            return {"detail": "Ray's head does not answer"}
        return {}

    def obstacle(self) -> StoredError | None:
        """What keeps a replica on a drained node from being moved, until something changes."""
        spec, replicas = self.editor.spec, self.state.replicas
        if spec.mode.is_asleep and spec.maintenance is None:
            return StoredError.of(DeploymentError("it is asleep, and moves when it is woken"))
        if spec.fallback is not None or any(each.leaving_since is not None for each in replicas):
            return None
        for each in replicas:
            if each.phase is ReplicaPhase.SERVING and each.shortfall is not None:
                return each.shortfall.error
        failed = [each.error for each in replicas if each.phase is ReplicaPhase.GIVEN_UP and not each.has_served]
        return failed[0] if failed else self.growth.shortfall and self.growth.shortfall.error

    def change(self) -> str | None:
        """A sentence on what is under way, or else on the last change if that failed."""
        spec, replicas, drained = self.editor.spec, self.state.replicas, self.connection.view.drained
        if self.state.phase is not DeploymentPhase.RUNNING:
            return None
        revision, wanted = spec.target.revision, spec.target.all_replicas
        staying = [each for each in replicas if each.leaving_since is None]
        ready = sum(each.revision == revision and each.has_served for each in staying)
        progress = f"{ready} of {counted(wanted, 'replica')} ready"
        if len(staying) < len(replicas):
            progress += f", {len(replicas) - len(staying)} leaving"
        if spec.maintenance is not None:
            return capitalized(spec.changes[-1].summary)
        if spec.mode.paused:
            return "Paused: new requests wait for /continue_generation"
        if spec.open_changes:
            last = spec.open_changes[-1]
            doing = f"returning to revision {revision}" if last.error else last.summary
            return f"{capitalized(doing)}: {progress}"
        failing = [
            each.name for id in self.fleet.failing(self.replicas) for each in self.fleet.causes(self.replicas[id].state)
        ]
        if nodes := sorted({*drained.intersection(self.replicas.nodes), *failing}):
            obstacle = self.obstacle()
            return f"Moving off {listed(nodes)}" + (f": {obstacle.message.splitlines()[0]}" if obstacle else "")
        if self.recorder.record.kind != "run" and (ready != wanted or len(replicas) != wanted):
            return f"Scaling: {progress}"
        if spec.changes and (error := spec.changes[-1].error):
            return f"{capitalized(spec.changes[-1].summary)} failed: {error.message.splitlines()[0]}"
        return None

    def status(self, *, with_ranks: bool = True) -> Status:
        spec, record, agents, clock = self.editor.spec, self.recorder.record, self.agents, self.machine.clock
        now, load, totals, ending = (
            clock.monotonic(),
            self.fronts.load(),
            self.fronts.totals(),
            self.state.phase.is_ending,
        )
        requests = {each: 0 if ending else load.requests.get(each.state.id, 0) for each in self.replicas}
        # A lead holds requests back too, when its cache is full. Its count is a heartbeat old, hence the bound.
        running = sum(
            count - min(count, each.attempt.usage.waiting) for each, count in requests.items() if each.attempt
        )
        return Status(
            name=record.name,
            model=record.model,
            state=self.condition,
            detail=self.detail(),
            uptime_s=round(max(0, clock.time() - record.started), 3),
            restarts=self.state.restarts,
            running=running,
            waiting=0 if ending else sum(load.open.values()) - running,
            generated_tokens=int(totals.counts.get("generated_tokens", 0)),
            tokens_per_s=round(self.fronts.tokens_per_s(), 1),
            replicas=tuple(each.status(requests[each], stopped=ending) for each in self.replicas),
            ranks=tuple(rank for each in self.replicas for rank in each.ranks(now, stopped=ending))
            if with_ranks
            else (),
            faults=tuple(self.journal.faults),
            events=tuple(self.journal.events),
            kind=record.kind,
            speculation=sum(
                (each.attempt.usage.speculation for each in self.replicas if each.attempt), self.state.speculation
            ),
            cache=CacheTotals(*(int(totals.counts.get(name, 0)) for name in CacheTotals.__struct_fields__)),
            history=tuple(self.fronts.history.samples),
            revision=(spec.fallback or spec.target).revision,
            weights_version=spec.weights_of(spec.wanted).version,
            change=self.change(),
            drained=tuple(sorted(self.connection.view.drained)),
            controller=ProcessStatus(
                pid=self.machine.pid, node=agents.display_name(self.state.controller_at), version=self.version
            ),
            agents=tuple(
                ProcessStatus(
                    pid=link.report.pid if link.report else None,
                    node=agents.display_name(key),
                    version=link.report.version if link.report else None,
                )
                for key, link in agents.links.items()
            ),
            fronts=self.fronts.statuses(),
            version=spec.version,
            exit_status=self._exit_status,
            owner=record.owner,
            team=spec.wanted.settings.cluster.team or record.owner,
            engine=None if spec.wanted.program else spec.wanted.settings.workload.engine,
            unwell=tuple(self.fleet.unwell),
            incidents=self.fleet.recent(self.replicas.nodes),
        )

    @property
    def _trouble(self) -> str | None:
        """Of muster's own, while replicas may well serve."""
        trouble = self.connection.trouble or self.recorder.trouble
        if trouble is None and (error := self.fronts.cannot_load(self.editor.spec.wanted.compatibility_id)):
            return f"a front cannot serve: {error}".partition("\n")[0]
        return trouble

    @property
    def _exit_status(self) -> int | None:
        if self.state.phase is not DeploymentPhase.ENDED:
            return None
        return next((each.exit_status for each in self.state.replicas), None)

    @property
    def _shortage(self) -> str | None:
        """Of a gang that runs with fewer ranks."""
        for each in filter(self.state.is_short, self.state.replicas):
            reason = f": {each.shortfall.error.message}".partition("\n")[0] if each.shortfall else ""
            reason = reason.partition("; ")[0]  # the planner's advice to lower --dp is not for this case
            return f"it runs with --dp {each.placement.plan.dp} of {self.state.layouts[each.revision].dp}{reason}"
        return None

    @property
    def _lack(self) -> str | None:
        """What it waits for, when no replica of it runs or is about to. An attached one waits only if it is told to."""
        cluster = self.editor.spec.wanted.settings.cluster
        is_patient = self.recorder.record.detached or cluster.queue or cluster.preemptible
        if not is_patient or any(each.phase in WITH_PROCESSES for each in self.state.replicas):
            return None
        for each in self.state.replicas:
            if each.shortfall is not None and each.phase is not ReplicaPhase.GIVEN_UP:
                return f"hardware. {each.shortfall.error.message}".partition("\n")[0]
        return self.state.waits_for

    @property
    def _lacks_replicas(self) -> bool:
        """Fewer are there than were asked for, and there is no room for the rest."""
        spec = self.editor.spec
        scaling, wanted = spec.wanted.settings.scaling, spec.target.replicas
        fewest = wanted if scaling.max_replicas is None else max(scaling.fewest, min(wanted, 1))
        fewest += spec.target.prefill_replicas
        return self.state.waits_for is not None and spec.fallback is None and len(self.state.replicas) < fewest

    def _awaited(self) -> tuple[RankPlan, str] | None:
        starting = (each.attempt for each in self.replicas if each.state.phase is ReplicaPhase.STARTING)
        now = self.machine.clock.monotonic()
        return next(filter(None, (attempt.awaited(now) for attempt in starting if attempt)), None)
