"""How a deployment is doing, as users and fronts are told. It only reads."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from muster.configs.wording import counted, listed
from muster.errors import DeploymentError, MusterError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.fronts import Fronts
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.replica import Replica
from muster.launcher.controller.state import Shortfall, State
from muster.launcher.registry.journal import Journal
from muster.protocol.fronts import Model, Route, RoutingTable
from muster.protocol.records import Record
from muster.protocol.spec import Spec
from muster.protocol.status import Fault, ProcessStatus, Status, StoredError
from muster.protocol.status import State as Condition
from muster.topology.plan import RankPlan


@dataclass(frozen=True)
class StatusBuilder:
    record: Record
    spec: Spec
    state: State
    replicas: Mapping[int, Replica]
    fronts: Fronts
    agents: Agents
    connection: RayConnection
    journal: Journal
    error: MusterError | None
    shortfall: Shortfall | None
    ending: bool  # open requests are no longer waited for

    @property
    def condition(self) -> Condition:
        if self.error is not None:
            return "failed"
        if self.ending or self.spec.stop_by is not None:
            return "stopped" if self.ending else "draining"
        if not self.state.has_served:
            return "starting"
        if self.spec.mode.is_asleep:
            return "sleeping"
        # One that is being added has not been missed yet.
        known = [each for each in self.state.replicas if each.has_served or each.phase == "given_up"]
        serving = sum(each.phase == "serving" for each in known)
        if all(each.phase == "serving" or each.leaving_since is not None for each in known):
            return "degraded" if self.connection.trouble or self._lacks_replicas else "serving"
        return "degraded" if serving else "recovering"

    @property
    def fault(self) -> Fault | None:
        """The latest of those that keep a replica from serving now."""
        faults = [each.fault for each in self.state.replicas if each.fault and (self.error or not self.ending)]
        return max(faults, key=lambda fault: fault.time, default=None)

    def detail(self) -> str:
        if self.error is not None:
            return str(self.error).partition("\n")[0]
        if fault := self.fault:
            return fault.headline()
        if self.condition == "starting":
            place, doing = self._awaited() or (None, "")
            return f"waiting for rank {place.rank} on {place.node}: {doing}" if place else self.journal.activity
        if self.condition == "degraded" and self.shortfall and not self.connection.trouble:
            return self.shortfall.error.message.partition("\n")[0]
        return (not self.ending and self.connection.trouble) or self.condition

    def obstacle(self) -> StoredError | None:
        """What keeps a replica on a drained node from being moved, until something changes."""
        if self.spec.mode.is_asleep and self.spec.chore is None:
            return StoredError.of(DeploymentError("it is asleep, and moves when it is woken"))
        if self.spec.fallback is not None or any(each.leaving_since is not None for each in self.state.replicas):
            return None
        failed = [each.error for each in self.state.replicas if each.phase == "given_up" and not each.has_served]
        return failed[0] if failed else self.shortfall and self.shortfall.error

    def change(self) -> str | None:
        """A sentence on what is under way, or else on the last change if that failed."""
        spec, replicas, drained = self.spec, self.state.replicas, self.connection.view.drained
        if self.ending or spec.stop_by is not None or not self.state.has_served or self.record.kind == "run":
            return None
        revision, wanted = spec.target
        staying = [each for each in replicas if each.leaving_since is None]
        ready = sum(each.revision == revision and each.has_served for each in staying)
        progress = f"{ready} of {counted(wanted or 0, 'replica')} ready"
        progress += f", {len(replicas) - len(staying)} leaving" * (len(staying) < len(replicas))
        if spec.chore is not None:
            return f"{(doing := spec.changes[-1].summary)[0].upper()}{doing[1:]}"
        if spec.mode.paused:
            return "Paused: new requests wait for /continue_generation"
        if spec.open_changes:
            last = spec.open_changes[-1]
            doing = f"returning to revision {revision}" if last.error else last.summary
            return f"{doing.capitalize()}: {progress}"
        if nodes := sorted({node for each in replicas for node in drained.intersection(each.placement.sites)}):
            obstacle = self.obstacle()
            return f"Moving off {listed(nodes)}" + (f": {obstacle.message.splitlines()[0]}" if obstacle else "")
        if ready != wanted or len(replicas) != wanted:
            return f"Scaling: {progress}"
        if spec.changes and (error := spec.changes[-1].error):
            return f"{spec.changes[-1].summary.capitalize()} failed: {error.message.splitlines()[0]}"
        return None

    def status(self) -> Status:
        now, load, totals, replicas = time.monotonic(), self.fronts.load(), self.fronts.totals(), self.replicas.values()
        requests = {each: 0 if self.ending else load.requests.get(each.state.id, 0) for each in replicas}
        # A lead holds requests back too, when its cache is full. Its count is a heartbeat old, hence the bound.
        running = sum(
            count - min(count, each.attempt.usage.waiting) for each, count in requests.items() if each.attempt
        )
        agents = self.agents
        return Status(
            name=self.record.name,
            model=self.record.model,
            state=self.condition,
            detail=self.detail(),
            uptime_s=round(max(0, time.time() - self.record.started), 3),
            restarts=self.state.restarts,
            running=running,
            waiting=0 if self.ending else sum(load.open.values()) - running,
            generated_tokens=int(totals.counts.get("generated_tokens", 0)),
            tokens_per_s=round(self.fronts.tokens_per_s(), 1),
            replicas=tuple(each.status(requests[each], stopped=self.ending) for each in replicas),
            ranks=tuple(rank for each in replicas for rank in each.ranks(now)),
            faults=tuple(self.journal.faults),
            events=tuple(self.journal.events),
            kind=self.record.kind,
            speculation=sum(
                (each.attempt.usage.speculation for each in replicas if each.attempt), self.state.speculation
            ),
            history=tuple(self.fronts.history.samples),
            revision=(self.spec.fallback or self.spec.target).revision,
            weights_version=self.spec.weights_of(self.spec.wanted).version,
            change=self.change(),
            drained=tuple(sorted(self.connection.view.drained)),
            controller=ProcessStatus(pid=os.getpid(), node=agents.display_name(self.state.controller_at)),
            agents=tuple(
                ProcessStatus(pid=link.report.pid if link.report else None, node=agents.display_name(key))
                for key, link in agents.links.items()
            ),
            fronts=self.fronts.statuses(),
        )

    def table(self) -> RoutingTable:
        spec, wanted = self.spec, self.spec.wanted
        revisions = [*(spec.revision(each.revision) for each in self.state.replicas), wanted]
        models = {each.model: each for each in revisions if each.model != wanted.model} | {wanted.model: wanted}
        routes: dict[str, list[Route]] = {"serving": [], "starting": []}
        for replica in self.replicas.values():
            if (service := replica.state.service) is not None:
                route = Route(
                    start=replica.current_start,
                    model=spec.revision(replica.state.revision).model,
                    inbox=service.inbox,
                    max_request_tokens=service.max_request_tokens,
                    width=replica.workload.settings.engine.max_running_requests,
                    leaving=replica.state.leaving_since is not None,
                )
                routes[replica.state.phase].append(route)
        refusal = None if spec.stop_by is None else "The server is shutting down."
        if self.ending:
            refusal = f"The deployment has failed: {self.detail()}" if self.error else "The server was stopped."
        changing = spec.stop_by is not None or any(each.leaving_since is not None for each in self.state.replicas)
        changing |= not spec.target.replicas  # the first request is to start one
        changing |= spec.chore is not None
        asked = {edit.id for edit in self.fronts.edits()}
        outcomes = {each.id: each.error for each in spec.changes if each.concluded and each.id in asked}
        return RoutingTable(
            version=0,
            state=self.condition,
            health=self._health(),
            models=[
                Model(
                    number=number,
                    source=self.state.sources[number],
                    settings=each.settings.model,
                    server=each.settings.server,
                    workload=each.settings.workload,
                )
                for number, each in models.items()
            ],
            routes=routes["serving"],
            canaries=routes["starting"],
            crashes=[replica.crash for replica in self.replicas.values() if replica.crash],
            quarantine=[fingerprint for fingerprint, _ in self.state.quarantine],
            capacity=max(1, spec.target.replicas or 0) * wanted.settings.engine.max_running_requests,
            max_queued=wanted.settings.server.max_queued_requests,
            by_prefix=wanted.settings.server.routing == "prefix" and not wanted.settings.engine.disable_prefix_cache,
            has_served=self.state.has_served,
            urgent=changing or len(self.state.fronts) > 1,
            pause=spec.chore.stage if spec.chore else "paused" if spec.mode.paused else None,
            asleep=spec.next_mode.is_asleep or (spec.mode.paused and spec.stop_by is not None),
            steerable=wanted.settings.engine.enable_memory_saver,
            weight_version=self.spec.weights_of(wanted).label,
            outcomes=outcomes | self.fronts.refused,
            refusal=refusal,
            ending=self.ending,
            head=self.state.head,
        )

    @property
    def _lacks_replicas(self) -> bool:
        """Fewer are there than were asked for, and there is no room for the rest."""
        scaling, wanted = self.spec.wanted.settings.scaling, self.spec.target.replicas or 0
        fewest = wanted if scaling.max_replicas is None else max(scaling.fewest, min(wanted, 1))
        return self.shortfall is not None and self.spec.fallback is None and len(self.state.replicas) < fewest

    def _health(self) -> dict[str, str | int | None]:
        """This route needs no key, so it gives no log line and no exception text, which might quote a prompt."""
        if fault := self.fault:
            return {"fault": fault.kind, "rank": fault.rank, "node": fault.node, "gpu_id": fault.gpu_id}
        if self.condition == "starting":
            if (awaited := self._awaited()) is None:
                return {"detail": self.detail()}
            return {
                "detail": self.detail(),
                "rank": awaited[0].rank,
                "node": awaited[0].node,
                "gpu_id": awaited[0].gpu_id,
            }
        return {"detail": "Ray's head does not answer"} if self.connection.trouble and not self.ending else {}

    def _awaited(self) -> tuple[RankPlan, str] | None:
        attempts = (each.attempt for each in self.replicas.values() if each.attempt and each.state.phase == "starting")
        return next(filter(None, (attempt.awaited(time.monotonic()) for attempt in attempts)), None)
