"""The loop that keeps a deployment: observe, reconcile, act, record, and tell the agents and the fronts."""

import asyncio
import contextlib
import itertools
import logging
import signal
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from muster.cluster.placement import Placement, joined, numbered
from muster.configs.settings import Settings
from muster.configs.wording import counted
from muster.errors import DeploymentError, MusterError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.fronts import Fronts
from muster.launcher.controller.growth import Growth
from muster.launcher.controller.hosting import Hosting, Joined
from muster.launcher.controller.observer import Observer
from muster.launcher.controller.overview import StatusBuilder
from muster.launcher.controller.placer import Placer
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.reconcile import Action, Conclude, Grow, Order, reconcile
from muster.launcher.controller.recorder import Recorder, write_failure_report
from muster.launcher.controller.replica import Replica
from muster.launcher.controller.restarts import is_spent, refunded
from muster.launcher.controller.siblings import Siblings
from muster.launcher.controller.state import HOME, ReplicaState, State
from muster.launcher.controller.steering import Steering
from muster.launcher.controller.threads import Work
from muster.launcher.registry.journal import Journal
from muster.launcher.registry.local import Folder
from muster.launcher.workloads.base import Workload
from muster.protocol.agents import AGENT, Orders, Port
from muster.protocol.heartbeat import beat_interval_s
from muster.protocol.records import Record
from muster.protocol.spec import Revision, Spec
from muster.protocol.status import Status, StoredError
from muster.system.processes import raise_descriptor_limit
from muster.topology.plan import Plan, RankPlan

log = logging.getLogger(__name__)

_QUARANTINE_S, _MOST_QUARANTINED = 3600, 256
_SHARE_S = 1  # between copies of the record for the agents
_THREADS_S, _CLOSE_S = 10, 45


class Context(NamedTuple):
    """What a controller is given, and does not store."""

    hosting: Hosting
    journal: Journal
    folder: Folder | None
    settings: Settings  # as launched, with the API key
    url: str
    token: str
    workload: Callable[[Revision, State], Workload]
    orders: Callable[[str], Orders]  # for a new agent with that key


class Replaced(Exception):
    """Another controller is in charge."""


def tick_s(settings: Settings) -> float:
    return beat_interval_s(settings.health) / 2


class Controller:
    """Make and use it on one event loop."""

    def __init__(self, record: Record, spec: Spec, state: State, context: Context) -> None:
        raise_descriptor_limit()
        self.state, self.context, self.journal = state, context, context.journal
        self.steering = Steering(spec, state, context.settings, self.journal, self.reconsider)
        self._news, self._tick_s = asyncio.Event(), tick_s(context.settings)
        self.work = work = Work(self._on_done)
        self.recorder = Recorder(record, context.folder, work)
        detached = record.name if record.detached else None
        self.connection = connection = RayConnection(state, context.hosting, work, self.journal, self.wake)
        self.agents = Agents(
            state, context.hosting, connection, work, self.journal, context.orders, detached, self.wake
        )
        self.placer = Placer(state, context.hosting, self.connection, self.agents, work, self.journal)
        self.fronts = Fronts(
            state,
            self.agents,
            self.journal,
            context.settings,
            context.url,
            record.applied_to if record.as_sibling else None,
            context.token,
            self._tick_s,
            self.with_status,
        )
        self._siblings = Siblings(self.recorder, self.fronts, work, on_a_cluster=not context.hosting.starts_ray)
        self.on_joined: Callable[[Joined], None] = lambda joined: None
        self.on_step: Callable[[], None] = lambda: None
        self.on_trouble: Callable[[MusterError], None] = self.fail
        self.error: MusterError | None = None
        self.exit_status: Callable[[], int] = lambda: 0  # of a deployment that has not failed
        self.replicas = {each.id: self._replica(each) for each in state.replicas}
        self._moves: dict[int, asyncio.Task[None]] = {}
        self.growth = Growth(state, self.placer, work, self.journal, self._on_placed)
        self._observer = Observer(
            state, self.replicas, self.fronts, self.agents, self.connection, self.placer, self.growth
        )
        self._usable_nodes: set[str] = set()
        self._stop_signal: int | None = None
        self._ending = self._finished = False
        self._may_finish = record.detached or record.kind == "run"  # a failed launch answers until it is closed
        self._shared_at = 0.0
        # By then it has heard all that it adopts.
        self._informed_at = time.monotonic() + 3 * self._tick_s * bool(state.replicas)
        self._answering: set[asyncio.Task[None]] = set()
        self._renumber()
        self._direct()
        for replica in self.replicas.values():
            replica.adopt(*self._plan_around(replica), self._sharers(replica))
        if record.kind == "launch" and not state.fronts:
            self.fronts.add(None)

    @property
    def spec(self) -> Spec:
        return self.steering.spec

    @property
    def is_told_to_stop(self) -> bool:
        return self._stop_signal is not None

    @property
    def stored_error(self) -> StoredError | None:
        return StoredError.of(self.error) if self.error else None

    def wake(self) -> None:
        self._news.set()

    def stop(self, *, drain: bool, number: int | None = None) -> None:
        """A program is passed the signal `number`; a second stop kills it."""
        if number is not None:
            self._stop_signal = number if self._stop_signal is None else signal.SIGKILL
            for replica in self.replicas.values():
                if self._stop_signal == signal.SIGKILL and replica.state.phase == "clearing":
                    replica.stop_signal = signal.SIGKILL
        by = time.time() + self.spec.wanted.settings.health.drain_timeout * drain
        if drain and self.spec.stop_by is None and self.recorder.record.kind == "launch":
            count = sum(self.fronts.load().open.values())
            self.journal.note(f"Draining: {counted(count, 'open request')} may finish", aloud=count > 0)
        self.steering.spec, self._may_finish = replace(self.spec, stop_by=min(by, self.spec.stop_by or by)), True
        self.wake()

    def fail(self, error: MusterError) -> None:
        if self.error is None:
            self.error, self.steering.spec = error, replace(self.spec, stop_by=0.0)
            self.journal.note(f"Failed: {error}", "error", aloud=False)
            if isinstance(error, DeploymentError):
                self.journal.printed(None, [where := write_failure_report(self.overview().status())])
                self.error = DeploymentError(f"{error}\n{where}")
            self.wake()

    def reconsider(self) -> None:
        self.growth.reconsider(self.spec.target.revision)
        self.wake()

    def remember(self) -> None:
        if self.recorder.record.detached:
            self.recorder.remember(self.spec, self.state, self.fronts.statuses(), self._for_strangers)

    def overview(self) -> StatusBuilder:
        parts = (
            self.replicas,
            self.fronts,
            self.agents,
            self.connection,
            self.journal,
            self.error,
            self.growth.shortfall,
        )
        return StatusBuilder(
            self.recorder.record, self.spec, self.state, *parts, self._ending or self.error is not None
        )

    def with_status(self, use: Callable[[Status], None]) -> None:
        """Once the fronts have said where they stand."""

        async def fresh() -> None:
            await asyncio.sleep(self._informed_at - time.monotonic())
            await self.fronts.refresh()
            use(self.overview().status())

        self._answering.add(task := asyncio.create_task(fresh()))
        task.add_done_callback(self._answering.discard)

    def plan(self) -> Plan | None:
        """Of the replicas of the newest revision that has any."""
        replicas = list(self.replicas.values())
        return self._plan_around(replicas[-1])[0] if replicas else None

    def workload(self, revision: int) -> Workload:
        return self.context.workload(self.spec.revision(revision), self.state)

    async def run(self) -> None:
        """Returns when the deployment has ended and given everything back. Raises Replaced."""
        self.work.start(self._connect())
        self.work.start(self._siblings.follow())
        before = time.monotonic()
        try:
            while not self._is_over():
                self._news.clear()
                now = time.monotonic()
                self._step(now, min(now - before, 2 * self._tick_s))  # a pause of ours is not held against others
                before = now
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0 if self._is_over() else self._tick_s):
                        await self._news.wait()
        except Replaced:
            raise
        except Exception as bug:
            if self.recorder.record.detached:  # the next controller adopts what runs
                raise
            log.exception("The controller failed")
            self.fail(DeploymentError(f"the controller failed: {bug!r}"))
        await self._finish()

    def _is_over(self) -> bool:
        drain_s = self.spec.wanted.settings.health.drain_timeout
        return self._finished and self._may_finish and not self._siblings.need_the_fronts(drain_s)

    def _step(self, now: float, elapsed_s: float) -> None:
        if self.agents.replaced or self.recorder.replaced:
            raise Replaced
        self.connection.tick(elapsed_s)
        self._observe(now)
        self._take_edits()
        self.steering.follow_load(lambda: self._observer.demand(self.spec), now)
        for action in reconcile(self.spec, self._observer.observed(self.spec), time.time()):
            self._act(action)
            if not self._finished:
                self.wake()
        self._direct()
        self.steering.forget_unused()
        self.on_step()
        self._record(now)
        for replica in self.replicas.values():
            replica.declare(self.agents, now)
        self._declare_others(now)
        self.agents.commit(now, elapsed_s, self._tick_s, self.workload(self.spec.target.revision).policy.silence_s)
        self._publish(now)
        if self.spec.target.replicas is not None:
            self.placer.tidy(keep_spare=self.spec.is_rolling)

    def _observe(self, now: float) -> None:
        state, fronts, load = self.state, self.fronts, self.fronts.load()
        if not self._ending:
            fronts.observe(now, self._refuge)
        for replica in self.replicas.values():
            phase, busy = replica.state.phase, bool(load.requests.get(replica.state.id))
            if replica.attempt is not None:
                replica.attempt.advances = load.advances.get(replica.state.id, 0)
            if verdict := replica.observe(now, has_requests=busy, proven=lambda each=replica: self._proof(each)):  # type: ignore[misc]
                self.placer.count(replica.state, verdict)
            if replica.state.phase != phase:
                self.wake()
        self._convict()
        if (usable := self._observer.usable_nodes) != self._usable_nodes:
            if state.has_served:
                if usable - self._usable_nodes:
                    self.steering.retry(lacking_hardware=True)
                self.reconsider()
            self._usable_nodes = usable
        if self.spec.is_rolling and (failure := fronts.cannot_load(self.spec.wanted.model)):
            self.steering.revert(failure, for_lack_of_room=False)
        if not state.has_served:
            model = self.spec.wanted.model
            if failure := fronts.failure or fronts.cannot_load(model):
                self.fail(failure)
            elif state.replicas and all(each.has_served for each in state.replicas) and fronts.serve(model):
                state.has_served = True

    def _take_edits(self) -> None:
        """Those that came by HTTP. They wait for each other, where a command would be refused."""
        made = {each.id for each in self.spec.changes}
        for edit in self.fronts.edits():
            if edit.id not in made and self.spec.chore is None:
                try:
                    self.steering.change(edit)
                except MusterError as error:
                    self.fronts.refused[edit.id] = StoredError.of(error)

    def _direct(self) -> None:
        for replica in self.replicas.values():
            replica.direct(self.spec.directive(replica.state.revision))

    def _proof(self, replica: Replica) -> bool | str:
        """A replica that joins a deployment that serves must first answer a request from each front."""
        state = replica.state
        if state.has_served or not self.state.has_served or state.service is None:
            return True
        if error := self.fronts.cannot_load(model := self.spec.revision(state.revision).model):
            return f"a front cannot serve it: {error}"
        if self.fronts.have_probed(replica.current_start) and self.fronts.serve(model):
            return True
        replica.ready_since = replica.ready_since or time.monotonic()
        limit_s = replica.workload.settings.health.step_timeout
        return time.monotonic() - replica.ready_since > limit_s and f"it has not answered a probe in {limit_s:g} s"

    def _convict(self) -> None:
        """The restarts that one request has cost are given back, and its prompt is refused for a while."""
        state, now = self.state, time.time()
        while self.fronts.convictions:
            fingerprint, starts = self.fronts.convictions.pop()
            state.quarantine.append((fingerprint, now))
            for each in state.replicas:
                each.lives = refunded(each.lives, [start.attempt for start in starts if start.replica == each.id])
            self.journal.note(
                f"A request crashed its replica {len(starts)} times, which are not held against it", "warning"
            )
        state.quarantine = [each for each in state.quarantine[-_MOST_QUARANTINED:] if now - each[1] < _QUARANTINE_S]

    def _act(self, action: Action) -> None:
        match action:
            case Grow():
                self.growth.start(action, self.workload(action.revision), self.spec)
            case Order():
                self._order(action.verb, self.replicas[action.replica])
            case Conclude(verb="finish"):
                self._end_service()
                self._finished = True
            case Conclude(verb="advance"):
                refusals = (each.refusal for each in self.replicas.values() if each.directive.is_prepare)
                refusal = next(map(StoredError.of, filter(None, refusals)), None)
                self.steering.advance(is_drained=self._observer.is_drained(self.spec), refusal=refusal)
            case Conclude(verb="settle"):
                self.steering.settle()
                settings = self.spec.wanted.settings
                if (name := settings.server.served_model_name or settings.model.model) is not None:
                    self.recorder.update(model=name)
            case Conclude():
                if action.culprit is None:
                    shortfall = self.growth.shortfall
                    assert shortfall is not None
                    cause, for_room = shortfall.error.error(), shortfall.is_for_room
                else:
                    cause, for_room = self.replicas[action.culprit].error, False
                self.fail(cause) if action.verb == "fail" else self.steering.revert(cause, for_lack_of_room=for_room)

    def _order(self, verb: str, replica: Replica) -> None:
        state = replica.state
        if verb in ("start", "remove") and replica.attempt:
            self.state.speculation += replica.attempt.usage.speculation
        match verb:
            case "start":
                self.state.restarts += bool(state.starts)
                replica.start(*self._plan_around(replica), self._sharers(replica))
            case "move":
                replica.enter("moving")
                self._moves[state.id] = self.work.start(self._move(replica))
            case "retire":
                state.leaving_since = time.time()
                self.journal.note(f"Retiring replica {replica.dp_rank}", aloud=False)
            case "keep":
                state.leaving_since = None
            case "clear":
                if state.leaving_since is None:
                    self._end_service()
                replica.clear(self._stop_signal)
            case "remove":
                if move := self._moves.pop(state.id, None):
                    move.cancel()
                self.placer.vacate(replica, self.spec)
                self.state.replicas.remove(state)
                del self.replicas[state.id]
                self.reconsider()
                self._renumber()
            case "give_up":
                self._give_up(replica)

    def _give_up(self, replica: Replica) -> None:
        state, error = replica.state, replica.error
        if (
            state.fault
            and is_spent(state.lives, replica.workload.policy)
            and (state.has_served or not replica.workload.replicated)
        ):
            error = replica.workload.no_restart_left(error, replica.dp_rank, state.starts - 1)
        elif state.shortfall is not None:
            lost = next(filter(None, map(self.agents.lost, replica.nodes)), None)
            cause = state.fault.headline() if state.fault else f"a node of replica {replica.dp_rank} is lost: {lost}"
            error = DeploymentError(f"{cause}\n{state.shortfall.error.message}")
        replica.give_up(error)
        if self.state.has_served and any(each.phase != "given_up" for each in self.state.replicas):
            self.journal.note(f"Replica {replica.dp_rank} is given up, and the others go on: {error}", "error")

    def _on_placed(self, grow: Grow, placements: list[Placement]) -> None:
        state, spec = self.state, self.spec
        self.placer.vacated.clear()
        for placement in placements:
            new = ReplicaState(id=state.next_replica, revision=grow.revision, placement=placement, since=time.time())
            new.avoided = self.placer.avoided_by(placement)
            state.replicas.append(new)
            self.replicas[new.id] = self._replica(new)
            state.next_replica += 1
        self._renumber()
        if grow.count is None:
            self.steering.spec = replace(spec, target=spec.target._replace(replicas=len(placements)))
            if state.fronts:
                self.fronts.spread(self._nodes())

    async def _move(self, replica: Replica) -> None:
        await self.placer.move(replica.state, replica.workload, replica.dp_rank)
        del self._moves[replica.state.id]
        replica.state.phase = "placed"
        self._renumber()

    async def _connect(self) -> None:
        async def on_joined(cluster: Joined) -> None:
            self.on_joined(cluster)
            await self.recorder.join(self.state.term)

        await self.connection.run(on_joined)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            if not isinstance(error, MusterError):
                log.error("The controller failed", exc_info=error)
            self.on_trouble(
                error if isinstance(error, MusterError) else DeploymentError(f"the controller failed: {error!r}")
            )
        self.wake()

    def _replica(self, state: ReplicaState) -> Replica:
        return Replica(state, self.workload(state.revision), self.journal, self.recorder.record.name)

    def _renumber(self) -> None:
        replicas = [each for each in self.replicas.values() if each.workload.replicated]
        places = iter(numbered([each.state.placement.plan.ranks for each in replicas]))
        for replica in self.replicas.values():
            own = replica.state.placement.plan.ranks
            replica.renumber(list(itertools.islice(places, len(own)) if replica.workload.replicated else own))

    def _plan_around(self, replica: Replica) -> tuple[Plan, list[RankPlan]]:
        """The plan of its revision's replicas, in its own number formats, and its ranks there."""
        own = replica.state.placement.plan
        alike = [each for each in self.state.replicas if each.revision == replica.state.revision]
        if len(alike) == 1:
            return own, list(own.ranks)
        plan = replace(joined([each.placement.plan for each in alike]), precision=own.precision)
        index = [each.id for each in alike].index(replica.state.id)
        return plan, [plan.ranks[rank] for rank in plan.mesh.replica(index)]

    def _sharers(self, replica: Replica) -> Counter[str]:
        """The ranks on each node, once this replica has taken the place of a neighbour that it is to replace."""

        def is_replaced(each: Replica) -> bool:
            return each.state.revision != replica.state.revision and not set(each.nodes).isdisjoint(replica.nodes)

        others = [each for each in self.replicas.values() if each is not replica and each.state.leaving_since is None]
        staying = [replica, *sorted(others, key=is_replaced)][: self.spec.target.replicas or None]
        return Counter(place.node for each in staying for place in each.places)

    def _nodes(self) -> list[str]:
        return list(dict.fromkeys(node for replica in self.replicas.values() for node in replica.nodes))

    def _refuge(self) -> str | None:
        """A node for a front: one that has none, or else the controller's."""
        taken = {self.agents.key_of(each.at) for each in self.state.fronts}
        free = [node for node in self._nodes() if self.agents.key_of(node) not in taken and self.agents.is_heard(node)]
        return free[0] if free else self.state.controller_at or None

    def _declare_others(self, now: float) -> None:
        self.fronts.declare(now)
        self.placer.declare(self.spec)
        for state in self.state.replicas:  # a lost node's agent tells when it is back
            missed = state.placement.sites if state.phase == "given_up" and state.shortfall else state.avoided
            for node in set(missed).intersection(self.connection.view.nodes.values()) - self.connection.view.drained:
                self.agents.need(node)
        cluster, home = self.connection.joined, self.state.agents.get(HOME)
        if cluster is not None and home is not None and self.state.controller_at == HOME:
            home.host = cluster.own_host
        if cluster is not None and self.recorder.record.detached:
            if home is not None and home.host is not None:
                self.agents.hold(None, Port(AGENT, home.host))
            if cluster.head_node not in (None, self.state.home_node):  # some agent must be left to take over
                self.agents.need(cluster.head_node)

    def _record(self, now: float) -> None:
        recorder = self.recorder
        self.remember()
        if recorder.record.detached and now - self._shared_at > _SHARE_S:
            self._shared_at = now
            self.agents.share(recorder.record.version, recorder.encoded)
        if self.connection.is_up:
            recorder.publish(self.state.term, now)

    def _publish(self, now: float) -> None:
        if self.state.fronts:
            self.fronts.publish(self._siblings.added_to(self.overview().table(), self.spec.wanted), now)

    def _for_strangers(self) -> dict[str, Any]:
        status = self.overview().status()
        moved = self.state.fronts and self.state.fronts[0].at is not None and status.fronts[0].url
        url = moved or self.context.url
        return {"agents": self.agents.endpoints(), "latest": replace(status, ranks=()), "url": url}

    def _end_service(self) -> None:
        if not self._ending:
            self._ending = True
            if self.error is None:
                self.journal.note("Stopped", aloud=False)

    async def _finish(self) -> None:
        """`muster stop` waits for the last record, so that is written when all else is done."""
        hosting, recorder, agents = self.context.hosting, self.recorder, self.agents
        self._end_service()
        hosting.interrupt()
        self._publish(time.monotonic())
        await self.fronts.refresh()
        final = recorder.record.ended(self.overview().status(), self.stored_error)
        encoded = msgspec.json.encode(final)
        status, reason = (self.error.exit_status, str(self.error)) if self.error else (self.exit_status(), "")
        await asyncio.gather(self.work.cancel(_THREADS_S * self.connection.is_up), agents.end(encoded, here=False))
        if not recorder.record.detached:
            await agents.end(encoded, here=True)

        def leave() -> None:
            try:
                if not self.connection.is_lost:
                    hosting.release()
                    recorder.publish_last(final, list(self.journal.lines))
            finally:
                hosting.close(status, reason, head_is_down=self.connection.is_lost)

        with contextlib.suppress(TimeoutError, MusterError):
            await asyncio.wait_for(self.work.call(leave), _CLOSE_S)
        recorder.write_last(final)
        if recorder.record.detached:
            await agents.end(encoded, here=True)  # which ends this process too
