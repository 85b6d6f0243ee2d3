"""The loop that keeps a deployment: observe, reconcile, act, record, and tell the agents and the fronts."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from muster.cluster.placement import Placement
from muster.configs.settings import Settings
from muster.configs.wording import counted
from muster.errors import ConfigError, DeploymentError, MusterError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.editor import SpecEditor
from muster.launcher.controller.fleet import Fleet
from muster.launcher.controller.fronts import Fronts
from muster.launcher.controller.gpu_queue import GpuQueue
from muster.launcher.controller.growth import Growth
from muster.launcher.controller.host_caches import HostCaches
from muster.launcher.controller.hosting import Hosting, Joined
from muster.launcher.controller.keys import Keys, OpenKeys
from muster.launcher.controller.machine import Machine
from muster.launcher.controller.observer import Observer
from muster.launcher.controller.phases import DeploymentPhase as Phase
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.placer import Placer
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.reconcile import Action, Conclude, Grow, Order, reconcile, starts_without_prefill
from muster.launcher.controller.recorder import Disk, Recorder
from muster.launcher.controller.replicas import Replicas
from muster.launcher.controller.reserver import Reserver
from muster.launcher.controller.routing import routing_table
from muster.launcher.controller.siblings import Siblings
from muster.launcher.controller.state import ELSEWHERE, HOME, State
from muster.launcher.controller.status_builder import StatusBuilder
from muster.launcher.controller.upgrade import Upgrader
from muster.launcher.controller.usage import UsageBook
from muster.launcher.controller.work import Signal, Work
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Workload
from muster.protocol.agents import AGENT, Orders, Port
from muster.protocol.edits import Autoscale, Drain, Edit, Maintain
from muster.protocol.heartbeat import beat_interval_s
from muster.protocol.records import Record
from muster.protocol.spec import Revision, Spec
from muster.protocol.status import Status, StoredError
from muster.version import __version__

log = logging.getLogger(__name__)

_THREADS_S, _CLOSE_S = 10, 45
_LAST_LOOK_S = 2  # that an open status page is given to fetch a failure


class Context(NamedTuple):
    """What a controller is given, and does not store. It reaches nothing but through the first three and the last."""

    machine: Machine  # the clock, and the way to the agents and through them to the fronts
    hosting: Hosting  # the cluster and its store
    disk: Disk | None
    journal: Journal
    settings: Settings  # as launched, with the API key
    url: str  # of its first front, if it has any
    token: str
    workload: Callable[[Revision, State], Workload]
    orders: Callable[[str], Orders]  # for a new agent with that key
    tick_s: float
    awaits_stop: bool = False  # after a failure it answers on, until it is told to stop
    version: str = __version__
    open_keys: OpenKeys | None = None  # the registry's


class Replaced(Exception):
    """Another controller is in charge."""


class Outdated(Exception):
    """The spec wants another version of muster, which the next controller will have."""


def tick_s(settings: Settings) -> float:
    return beat_interval_s(settings.health) / 2


class Controller:
    """Make and use it on one event loop."""

    def __init__(self, record: Record, spec: Spec, state: State, context: Context) -> None:
        self.state, self.context, self.journal = state, context, context.journal
        machine, hosting, journal = context.machine, context.hosting, context.journal
        self._clock = clock = machine.clock
        self._news = Signal()
        self.wake = wake = self._news.send
        self.work = work = Work(machine, self._on_done)
        self.recorder: Recorder = Recorder(
            record,
            lambda: self.editor.spec,
            state,
            context.disk,
            work,
            clock,
            journal,
            can_move=not hosting.starts_ray,
            describe=self._for_strangers,
            wake=wake,
        )
        self.connection = connection = RayConnection(state, hosting, work, journal, wake)
        self.editor: SpecEditor = SpecEditor(
            spec,
            state,
            context.settings,
            self.recorder,
            connection,
            work,
            clock,
            journal,
            self._on_edit,
            self._check_upgrade,
        )
        editor, recorder, detached = self.editor, self.recorder, record.name if record.detached else None
        self.agents = agents = Agents(
            state, machine, hosting, connection, work, journal, context.orders, detached, wake
        )
        self._upgrader = Upgrader(state, agents, context.version)
        self.fleet = fleet = Fleet(state, hosting, connection, agents, work, clock, journal)
        self.queue = queue = GpuQueue(state, lambda: editor.spec, recorder, hosting, work, clock, journal, wake)
        self.reserver = Reserver(state, hosting, connection, agents, fleet, queue, work, clock, journal)
        self._placer = placer = Placer(state, hosting, connection, agents, self.reserver, work, clock, journal)
        self.fronts = fronts = Fronts(
            state,
            lambda: editor.spec,
            clock,
            agents,
            journal,
            context.settings,
            context.url,
            record.applied_to if record.as_sibling else None,
            context.token,
            context.tick_s,
            self.with_status,
            UsageBook(record),
        )
        self.keys = Keys(context.open_keys if context.url else None, recorder, connection, fronts, work, journal)
        self._caches = HostCaches(state, agents, fleet)
        self._siblings = Siblings(recorder, fronts, work, clock, on_a_cluster=not hosting.starts_ray)
        self.replicas = replicas = Replicas(
            state, editor, recorder, placer, agents, fronts, work, clock, journal, self.workload
        )
        self._growth = growth = Growth(state, placer, work, clock, journal, self._on_placed)
        self._observer = Observer(state, replicas, fronts, agents, connection, placer, growth)
        self.status = StatusBuilder(
            state,
            editor,
            recorder,
            replicas,
            growth,
            fronts,
            agents,
            fleet,
            connection,
            machine,
            journal,
            context.version,
        )
        self.on_joined: Callable[[Joined], None] = lambda joined: None
        self.on_step: Callable[[], None] = lambda: None
        self.on_trouble: Callable[[MusterError], None] = self.fail
        self.error: MusterError | None = state.error.error() if state.error else None
        self.exit_status: Callable[[], int] = lambda: 0  # of a deployment that has not failed
        self._usable_nodes: set[str] = set()
        self._silence_s = self.workload(spec.target.revision).policy.silence_s  # no revision changes it
        # By then it has heard all that it adopts.
        self._informed_at = clock.monotonic() + (3 * context.tick_s if state.replicas else 0)
        self._answering: set[asyncio.Task[None]] = set()
        if context.url and not state.fronts:
            fronts.add(None)

    @property
    def spec(self) -> Spec:
        return self.editor.spec

    def stop(self, *, drain: bool, number: int | None = None) -> None:
        """A program is passed the signal `number`; a second stop kills it."""
        if number is not None:
            self.replicas.pass_on(number)
        if self.state.phase in (Phase.STARTING, Phase.RUNNING):
            self.state.phase = self.state.phase.to(Phase.DRAINING)
            if drain and self.state.fronts:
                count = sum(self.fronts.load().open.values())
                self.journal.note(f"Draining: {counted(count, 'open request')} may finish", aloud=count > 0)
        self.editor.stop(self._clock.time() + (self.spec.wanted.settings.health.drain_timeout if drain else 0))
        self.wake()

    def fail(self, error: MusterError) -> None:
        if self.error is None:
            self.state.error = StoredError.of(error)
            self.journal.note(f"Failed: {error}", "error", aloud=False)
            self._end_service()
            if isinstance(error, DeploymentError):
                self.journal.printed(None, [where := self.context.machine.save_report(self.status.status())])
                error = DeploymentError(f"{error}\n{where}")
            self.error, self.state.error = error, StoredError.of(error)
            self.wake()

    def with_status(self, use: Callable[[Status], None]) -> None:
        """Once the fronts have said where they stand."""

        async def fresh() -> None:
            await asyncio.sleep(self._informed_at - self._clock.monotonic())
            await self.fronts.refresh()
            use(self.status.status())

        self._answering.add(task := asyncio.create_task(fresh()))
        task.add_done_callback(self._answering.discard)

    def workload(self, revision: int) -> Workload:
        return self.context.workload(self.spec.revision(revision), self.state)

    async def run(self) -> None:
        """Returns when the deployment has ended and given everything back. Raises Replaced or Outdated."""
        self.work.start(self.connection.run(self._join))
        self.work.start(self.recorder.run())
        self.work.start(self._siblings.follow())
        self.work.start(self.queue.follow())
        self.work.start(self.keys.follow())
        before, tick_s = self._clock.monotonic(), self.context.tick_s
        try:
            while not self._is_over():
                now = self._clock.monotonic()
                self._step(now, min(now - before, 2 * tick_s))  # a pause of ours is not held against others
                before = now
                await self._news.wait(0 if self._is_over() else tick_s)
        except (Replaced, Outdated):
            raise
        except Exception as bug:
            if self.recorder.record.detached:  # the next controller adopts what runs
                raise
            log.exception("The controller failed")
            self.fail(DeploymentError(f"the controller failed: {bug!r}"))
        await self._finish()

    def _is_over(self) -> bool:
        if self.state.phase is not Phase.ENDED or (self.context.awaits_stop and self.spec.stop_by is None):
            return False
        if self.connection.is_joining and self.state.has_served:  # a new controller has GPUs to give back there
            return False
        return not self._siblings.need_the_fronts(self.spec.wanted.settings.health.drain_timeout)

    def _step(self, now: float, elapsed_s: float) -> None:
        if self.agents.replaced or self.recorder.replaced:
            self.state.controller_at = ELSEWHERE  # the next one here must be elected, as that term may have no holder
            self.recorder.remember()
            raise Replaced
        self.connection.tick(elapsed_s)
        self.replicas.direct()  # an edit may have been stored since the last step
        self._observe(now)
        for edit in self.fronts.edits():
            self.editor.offer(edit)
        self.editor.follow_load(lambda: self._observer.demand(self.spec), now)
        observed = self._observer.observed(self.spec)
        if self.spec.fallback is not None and self._upgrade(now):
            observed.growing = True  # so that no new replica starts in a spare of the old version
        had = len(self.state.replicas)
        for action in reconcile(self.spec, observed, self._clock.time()):
            self._act(action)
        self.editor.take_next()
        self.replicas.direct()
        self.editor.forget_unused({each.revision for each in self.state.replicas})
        self.on_step()
        self._record(now, has_removed=len(self.state.replicas) < had)
        self._declare(now)
        self.agents.commit(now, elapsed_s, self.context.tick_s, self._silence_s)
        self._publish(now)

    def _observe(self, now: float) -> None:
        state, fronts, model = self.state, self.fronts, self.spec.wanted.compatibility_id
        if not state.phase.is_ending:
            fronts.observe(now, self._refuge)
        if self.replicas.observe(now):
            self.wake()
        if self.fleet.observe(self.replicas) and state.has_served:
            self._reconsider()
        if (usable := self._placer.usable_nodes) != self._usable_nodes:
            self.replicas.search_anew()
            if state.has_served:
                if usable - self._usable_nodes:
                    self.replicas.retry(lambda each: each.shortfall is not None)
                self._reconsider()
            self._usable_nodes = usable
        if self.spec.is_rolling and (failure := fronts.cannot_load(model)):
            self._revert(failure, for_lack_of_room=False)
        if state.phase is Phase.STARTING:
            if failure := fronts.failure or fronts.cannot_load(model):
                self.fail(failure)
            elif self._have_all_served() and fronts.serve(model):
                state.phase, state.has_served = state.phase.to(Phase.RUNNING), True

    def _have_all_served(self) -> bool:
        replicas, target = self.state.replicas, self.spec.target
        fewest = target.replicas if starts_without_prefill(self.spec, self._growth.shortfall) else target.all_replicas
        return len(replicas) >= max(1, fewest) and all(each.has_served for each in replicas)

    def _upgrade(self, now: float) -> bool:
        """Whether this controller, or an agent, has yet to come to the spec's version."""
        version = self.spec.version
        if self._upgrader.is_outdated(version) and self.recorder.is_current and not self.editor.is_busy:
            self.journal.note(f"The controller starts anew, as muster {version}")
            raise Outdated
        if error := self._upgrader.renew_agents(version, now):
            self._revert(error, for_lack_of_room=False)
        return self._upgrader.are_behind(version)

    async def _check_upgrade(self, version: str) -> None:
        if not self.recorder.record.detached or self.context.settings.cluster.dist_init_addr is not None:
            raise ConfigError("it runs inside the commands that launched it; stop it and launch it again")
        await self._upgrader.check(version)

    def _act(self, action: Action) -> None:
        match action:
            case Grow():
                self._growth.start(action, self.workload(action.revision), self.spec)
            case Order():
                self.replicas.carry_out(action)
                if action.verb == "remove":
                    self._reconsider()
                self.wake()
            case Conclude(verb="clear"):
                self._end_service()
            case Conclude(verb="finish"):
                if self.state.phase is not Phase.ENDED:
                    self.state.phase = self.state.phase.to(Phase.ENDED)
            case Conclude(verb="advance"):
                self._advance()
            case Conclude(verb="settle"):
                self.editor.settle()
                settings = self.spec.wanted.settings
                if (name := settings.server.served_model_name or settings.model.model) is not None:
                    self.recorder.update(model=name)
                self.wake()
            case Conclude():
                self._blame(action)

    def _advance(self) -> None:
        maintenance = self.spec.maintenance
        assert maintenance is not None
        if self.editor.is_busy:
            return
        if maintenance.stage == "preparing":
            self.editor.end_preparing(self.replicas.verdict(), self.workload(self.spec.target.revision))
        elif maintenance.stage == "finishing":
            self.editor.end_maintenance()
        else:
            self.editor.end_draining(is_drained=self._observer.is_drained(self.spec))
        self.wake()

    def _blame(self, conclusion: Conclude) -> None:
        if conclusion.culprit is None:
            shortfall = self._growth.shortfall
            assert shortfall is not None
            cause, for_room = shortfall.error.error(), shortfall.is_for_room
        else:
            cause, for_room = self.replicas[conclusion.culprit].error, False
        if conclusion.verb == "fail":
            self.fail(cause)
        else:
            self._revert(cause, for_lack_of_room=for_room)

    def _revert(self, error: MusterError, *, for_lack_of_room: bool) -> None:
        self.editor.revert(error, for_lack_of_room=for_lack_of_room)
        self.replicas.retry(lambda each: not each.has_served)
        self._reconsider()

    def _reconsider(self) -> None:
        self._growth.reconsider(self.spec.target.revision)
        self.wake()

    def _on_edit(self, edit: Edit) -> None:
        if isinstance(edit, Drain) and not edit.drained:
            self.fleet.clear(edit.node)
        if self.state.has_served:
            if not isinstance(edit, Autoscale | Maintain):
                self.replicas.retry()
            self._reconsider()

    def _on_placed(self, grow: Grow, placements: list[Placement]) -> None:
        self.reserver.vacated.clear()
        self.replicas.add(grow, placements)
        if grow.count is None:
            self.editor.size(grow.pool, len(placements))
        if (
            self.state.fronts
            and sum(each.pool == grow.pool for each in self.state.replicas) >= self.spec.target.replicas
        ):
            self.fronts.spread(self.replicas.nodes)

    async def _join(self, cluster: Joined | None) -> None:
        if cluster is not None:
            self.on_joined(cluster)
        if not await self.recorder.join(cluster.records if cluster else None):
            self.journal.note("It was stopped while this node was away")
            self.stop(drain=False)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            if not isinstance(error, MusterError):
                log.error("The controller failed", exc_info=error)
                error = DeploymentError(f"the controller failed: {error!r}")
            self.on_trouble(error)
        self.wake()

    def _refuge(self) -> str | None:
        """A node for a front: one that has none, or else the controller's."""
        agents = self.agents
        taken = {agents.key_of(each.at) for each in self.state.fronts}
        free = [node for node in self.replicas.nodes if agents.key_of(node) not in taken and agents.is_heard(node)]
        return free[0] if free else self.state.controller_at or None

    def _record(self, now: float, *, has_removed: bool) -> None:
        """Hardware is neither used nor given back before the stored record says so."""
        recorder = self.recorder
        if self.queue.is_waiting and not self._observer.lacks_hardware:
            self.queue.leave()
        self.reserver.describe()
        if self.fronts.usage.is_due(now):
            recorder.update(usage=self.fronts.usage.to_store(now))
        if recorder.record.detached:
            recorder.remember(self.fronts.statuses())
            self.agents.share(recorder.record, now)
        if not recorder.is_current:
            return
        for agent in self.state.agents.values():
            agent.is_recorded = True
        for replica in self.replicas:
            if replica.state.phase is ReplicaPhase.RESERVED:
                replica.enter(ReplicaPhase.PLACED)
                self.wake()
        is_planned = all(pool.size is not None for pool in self.spec.target.pools.values())
        # The search for a removed replica's successor begins in the next step, and has the first pick of its GPUs.
        keeps_spares = has_removed or (self.spec.is_rolling and not self.queue.takers)
        if (is_planned or self.queue.is_waiting) and not keeps_spares:
            self.reserver.tidy()

    def _declare(self, now: float) -> None:
        for replica in self.replicas:
            replica.declare(self.agents, now)
        self.fronts.declare(now)
        self._caches.declare(now, self.spec.wanted.settings)
        self.reserver.declare(self.spec)
        view = self.connection.view
        for state in self.state.replicas:  # a lost node's agent tells when it is back
            lacked_one = state.phase is ReplicaPhase.GIVEN_UP and state.shortfall
            for node in state.placement.sites if lacked_one else state.avoided:
                if node in view.nodes.values() and node not in view.drained:
                    self.agents.need(node)
        cluster, home = self.connection.joined, self.state.agents.get(HOME)
        if cluster is not None and home is not None and self.state.controller_at == HOME:
            home.host = cluster.own_host
        if cluster is not None and self.recorder.record.detached:
            if home is not None and home.host is not None:
                self.agents.hold(None, Port(AGENT, home.host))
            if cluster.head_node not in (None, self.state.home_node):  # some agent must be left to take over
                self.agents.need(cluster.head_node)

    def _publish(self, now: float) -> None:
        if self.state.fronts:
            table = routing_table(self.status, self._caches.endpoints())
            self.fronts.publish(self._siblings.added_to(table, self.spec.wanted), now)

    def _for_strangers(self) -> dict[str, Any]:
        status = self.status.status(with_ranks=False)
        moved = self.state.fronts and self.state.fronts[0].at is not None and status.fronts[0].url
        return {"agents": self.agents.endpoints(), "latest": status, "url": moved or self.context.url}

    def _end_service(self) -> None:
        if not self.state.phase.is_ending:
            self.state.phase = self.state.phase.to(Phase.CLEARING)
            if self.state.error is None:
                self.journal.note("Stopped", aloud=False)

    async def _finish(self) -> None:
        """`muster stop` waits for the last record, so that is written when all else is done."""
        hosting, recorder, agents = self.context.hosting, self.recorder, self.agents
        hosting.interrupt()
        self._publish(self._clock.monotonic())
        await self.fronts.refresh()
        if self.error and self.state.has_served and self._clock.monotonic() - self.fronts.asked_at < _LAST_LOOK_S:
            await asyncio.sleep(_LAST_LOOK_S)
        final = recorder.record.ended(self.status.status(), self.state.error)
        final = msgspec.structs.replace(final, usage=self.fronts.usage.to_store(self._clock.monotonic()))
        encoded = msgspec.json.encode(final)
        status, reason = (self.error.exit_status, str(self.error)) if self.error else (self.exit_status(), "")
        threads_s = _THREADS_S if self.connection.is_up else 0
        await asyncio.gather(self.work.cancel(threads_s), agents.end(encoded, here=False))
        if not recorder.record.detached:
            await agents.end(encoded, here=True)

        def leave() -> None:
            try:
                if not self.connection.is_lost:
                    self.fleet.flush()
                    hosting.release()
                    recorder.publish_last(final, list(self.journal.lines))
            finally:
                hosting.close(status, reason, head_is_down=self.connection.is_lost)

        with contextlib.suppress(TimeoutError, MusterError):
            await asyncio.wait_for(self.work.call(leave), _CLOSE_S)
        recorder.write_last(final)
        if recorder.record.detached:
            await agents.end(encoded, here=True)  # which ends this process too
