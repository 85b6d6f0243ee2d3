"""A deployment's replicas: it follows them, and carries out `reconcile`'s orders."""

import asyncio
import functools
import itertools
import signal
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from muster.cluster.placement import Placement, joined, numbered
from muster.configs.fingerprints import conflict
from muster.errors import DeploymentError, ModelError, MusterError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.answers import Answers
from muster.launcher.controller.editor import SpecEditor
from muster.launcher.controller.fronts import Fronts
from muster.launcher.controller.phases import ReplicaPhase as Phase
from muster.launcher.controller.placer import Placer
from muster.launcher.controller.reconcile import Grow, Order
from muster.launcher.controller.recorder import NotStored, Recorder
from muster.launcher.controller.replica import Replica
from muster.launcher.controller.restarts import is_spent, refunded, replacement_delay_s, with_giving_up
from muster.launcher.controller.state import ReplicaState, Shortfall, State
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Workload
from muster.protocol.spec import MAIN, PREFILL, Pool
from muster.protocol.status import StoredError
from muster.system.clock import Clock
from muster.topology.plan import Plan, RankPlan

_QUARANTINE_S, _MOST_QUARANTINED = 3600, 256


class Replicas:
    """`workload` gives that of a revision, by its number."""

    def __init__(
        self,
        state: State,
        editor: SpecEditor,
        recorder: Recorder,
        placer: Placer,
        agents: Agents,
        fronts: Fronts,
        work: Work,
        clock: Clock,
        journal: Journal,
        workload: Callable[[int], Workload],
    ) -> None:
        self._state, self._editor, self._recorder, self._placer = state, editor, recorder, placer
        self._agents, self._fronts, self._work, self._clock = agents, fronts, work, clock
        self._journal, self._workload = journal, workload
        self._by_id = {each.id: self._replica(each) for each in state.replicas}
        self._answers = Answers(journal)
        self._moves: dict[int, asyncio.Task[None]] = {}
        self._searches: dict[int, asyncio.Task[None]] = {}  # by replicas that run meanwhile
        self.stop_signal: int | None = None  # that the user has sent
        self._renumber()
        self.direct()
        for replica in self:
            replica.adopt(*self._plan_around(replica), self._sharers(replica))

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._by_id.values())

    def __getitem__(self, id: int) -> Replica:
        return self._by_id[id]

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(node for replica in self for node in replica.nodes))

    def plan(self) -> Plan | None:
        """Of each pool's replicas of the newest revision that has any."""
        newest = {each.state.pool: each for each in self}
        plans = {role: self._plan_around(each)[0] for role, each in newest.items()}
        return replace(plans[MAIN], prefill=plans.get(PREFILL)) if MAIN in plans else plans.get(PREFILL)

    def observe(self, now: float) -> bool:
        """Returns whether any has entered another phase."""
        load, changed = self._fronts.load(), False
        self._answers.observe(self)
        for replica in self:
            state, phase = replica.state, replica.state.phase
            if not any(map(self._agents.lost, replica.nodes)):
                state.lost_since = None
            elif state.lost_since is None:
                state.lost_since = self._clock.time()
            if replica.attempt is not None:
                replica.attempt.advances = load.advances.get(state.id, 0)
            proven = functools.partial(self._proof, replica)
            if verdict := replica.observe(now, has_requests=bool(load.requests.get(state.id)), proven=proven):
                self._placer.fleet.count(state, verdict)
                self._state.miscomputed += verdict.miscomputed
            if state.phase is not Phase.SERVING:
                self._end_search(state)
            changed |= state.phase is not phase
        self._quarantine()
        return changed

    def is_searching(self, replica: Replica) -> bool:
        return (search := self._searches.get(replica.state.id)) is not None and not search.done()

    def direct(self) -> None:
        for replica in self:
            replica.direct(self._editor.spec.directive(replica.state.revision))

    def pass_on(self, number: int) -> None:
        """A program is stopped by the user's signal, and killed by the next."""
        self.stop_signal = number if self.stop_signal is None else signal.SIGKILL
        for replica in self:
            is_warned = replica.stop_signal == replica.workload.policy.warning_signal
            if replica.state.phase is Phase.CLEARING and (is_warned or self.stop_signal == signal.SIGKILL):
                replica.stop_signal = self.stop_signal

    def warn(self, number: int) -> None:
        """Passes on a signal that stops nothing."""
        self._journal.note(f"Passing on {signal.Signals(number).name} to the processes that handle it")
        for replica in self:
            for member in replica.attempt.members if replica.attempt else ():
                member.warnings[number] += 1

    def add(self, grow: Grow, placements: list[Placement]) -> None:
        state, now = self._state, self._clock.time()
        for placement in placements:
            new = ReplicaState(id=state.next_replica, pool=grow.pool, revision=grow.revision, placement=placement)
            new.since, new.avoided = now, self._placer.avoided_by(placement)
            if state.earlier_starts:
                new.starts, new.free_restarts = state.earlier_starts, state.earlier_starts - 1
                new.restart_is_free = True
            state.replicas.append(new)
            self._by_id[new.id] = self._replica(new)
            state.next_replica += 1
        state.waits_for = None
        self._renumber()
        self.direct()

    def retry(self, which: Callable[[ReplicaState], bool] = lambda state: True) -> None:
        """Retires replicas that were given up, so that new ones are started."""
        self.search_anew()
        for state in self._state.replicas:
            if state.phase is Phase.GIVEN_UP and which(state):
                state.leaving_since = self._clock.time()

    def carry_out(self, order: Order) -> None:
        replica = self[order.replica]
        state = replica.state
        if order.verb in ("start", "remove") and replica.attempt:
            self._state.speculation += replica.attempt.usage.speculation
        match order.verb:
            case "start":
                if state.starts and not state.restart_is_free:
                    self._state.restarts += 1
                replica.start(*self._plan_around(replica), self._sharers(replica))
            case "move":
                replica.enter(Phase.MOVING)
                self._moves[state.id] = self._work.start(self._move(replica))
            case "search":
                self._searches[state.id] = self._work.start(self._search(replica))
            case "warn":
                replica.warn()
            case "retire":
                state.leaving_since = self._clock.time()
                self._journal.note(f"Retiring replica {state.id}", aloud=False)
            case "preempt":
                state.leaving_since, taker = self._clock.time(), self._placer.queue.taker(state.placement)
                self._state.waits_for = f"hardware, as {taker} has taken its GPUs"
                who = replica.workload.called(state.id)
                self._journal.note(f"{who} leaves, as {taker} has a higher priority and takes its GPUs", "warning")
            case "keep":
                state.leaving_since = None
            case "clear":
                replica.clear(self.stop_signal)
            case "remove":
                if move := self._moves.pop(state.id, None):
                    move.cancel()
                self._placer.fleet.keep(state)
                self._placer.reserver.vacate(replica, self._editor.spec)
                if not replica.workload.policy.can_be_replaced:
                    self._state.earlier_starts = state.starts
                self._state.replicas.remove(state)
                del self._by_id[state.id]
                self._renumber()
            case "give_up":
                self._give_up(replica)

    def verdict(self) -> MusterError | dict[str, str]:
        """On the maintenance that they have prepared: a refusal, or the files that they have checked."""
        files: dict[str, str] = {}
        for replica in self:
            if refusal := replica.refusal:
                return refusal
            for found in replica.attempt.checked if replica.attempt and replica.has_obeyed else ():
                if file := conflict(files, found):
                    return ModelError(f"the nodes' copies of {file} differ, or it is still being written")
                files |= found
        return files

    def _replica(self, state: ReplicaState) -> Replica:
        workload, name = self._workload(state.revision), self._recorder.record.name
        return Replica(state, workload, self._journal, self._clock, name, self._pool(state))

    def _pool(self, state: ReplicaState) -> Pool:
        return self._editor.spec.target.pools[state.pool]

    def _proof(self, replica: Replica) -> bool | str:
        """Whether a replica that is up may take requests, or why it never will."""
        state, revision = replica.state, self._editor.spec.revision(replica.state.revision)
        assert replica.attempt is not None
        for files in replica.attempt.files:
            if file := conflict(self._editor.spec.weights_of(revision).files, files):
                return f"its copy of {file} is not the one that the deployment's other ranks have read"
            self._editor.name_files(revision, files)
        stored = self._recorder.stored
        named = stored.weights_of(revision).files if stored else {}
        if state.has_served:
            return True
        if any(files.keys() - named.keys() for files in replica.attempt.files):
            return False
        return self._probed(replica, revision.compatibility_id) if self._state.has_served and state.service else True

    def _probed(self, replica: Replica, model: int) -> bool | str:
        """A replica that joins a deployment that serves must first answer a request from each front."""
        if self._editor.spec.is_rolling and (error := self._fronts.cannot_load(model)):
            return f"a front cannot serve it: {error}"
        if self._fronts.have_probed(replica.current_start) and self._fronts.have_tried(model):
            return True
        now, limit_s = self._clock.monotonic(), replica.workload.settings.health.step_timeout
        replica.ready_since = replica.ready_since or now
        return f"it has not answered a probe in {limit_s:g} s" if now - replica.ready_since > limit_s else False

    def _quarantine(self) -> None:
        """The restarts that one request has cost are given back, and its prompt is refused for a while."""
        state, now = self._state, self._clock.time()
        while self._fronts.convictions:
            fingerprint, starts = self._fronts.convictions.pop()
            state.quarantine.append((fingerprint, now))
            for each in state.replicas:
                each.lives = refunded(each.lives, [start.attempt for start in starts if start.replica == each.id])
            self._journal.note(
                f"A request crashed its replica {len(starts)} times, which are not held against it", "warning"
            )
        state.quarantine = [each for each in state.quarantine[-_MOST_QUARANTINED:] if now - each[1] < _QUARANTINE_S]

    def _give_up(self, replica: Replica) -> None:
        """A detached deployment that has served is still wanted, so it will have another replica."""
        state, error, policy, now = replica.state, replica.error, replica.workload.policy, self._clock.time()
        is_spent_out = state.fault is not None and is_spent(state.lives, policy)
        if is_spent_out and (state.has_served or policy.retries_first_start):
            error = replica.workload.no_restart_left(error, state.id, state.restarts)
        elif state.shortfall is not None:
            lost = next(filter(None, map(self._agents.lost, replica.nodes)), None)
            cause = state.fault.headline() if state.fault else f"a node of replica {state.id} is lost: {lost}"
            error = DeploymentError(f"{cause}\n{state.shortfall.error.message}")
        replica.give_up(error)
        if self._state.has_served and self._recorder.record.detached and policy.can_be_replaced:
            self._replace_later(state, now, for_crashes=is_spent_out or state.shortfall is None)
        elif self._state.has_served and any(each.phase is not Phase.GIVEN_UP for each in self._state.replicas):
            self._journal.note(f"Replica {state.id} is given up, and the others go on: {error}", "error")

    def _replace_later(self, replica: ReplicaState, now: float, *, for_crashes: bool) -> None:
        assert replica.error is not None
        state, message = self._state, replica.error.message
        if for_crashes:
            state.given_up_at = with_giving_up(state.given_up_at, now)
            delay_s = replacement_delay_s(state.given_up_at)
            when, state.waits_for = f"in {delay_s:g} s", f"the next try, {delay_s:g} s after {message.splitlines()[0]}"
        else:
            delay_s, when, state.waits_for = 0, "when there is room", f"hardware. {message.splitlines()[-1]}"
        replica.replace_at = now + delay_s
        if replica.has_served or self._editor.spec.fallback is None:  # otherwise its change is undone, and says why
            self._journal.note(f"Replica {replica.id} is given up, and another starts {when}: {message}", "error")

    async def _move(self, replica: Replica) -> None:
        before = replica.state.placement
        self._placer.fleet.keep(replica.state)
        await self._placer.move(replica.state, replica.workload, self._pool(replica.state))
        del self._moves[replica.state.id]
        replica.state.planned_after = replica.state.starts
        replica.enter(Phase.PLACED if replica.state.placement is before else Phase.RESERVED)
        self._renumber()

    async def _search(self, replica: Replica) -> None:
        """It is stopped only for hardware that is stored, or it could not start there."""
        state = replica.state
        await self._placer.search(state, replica.workload, self._pool(state))
        if state.next_placement is not None:
            try:
                await self._recorder.flush()
            except NotStored as error:
                state.next_placement, state.shortfall = None, Shortfall(self._clock.time(), StoredError.of(error))

    def search_anew(self) -> None:
        """For when the nodes have changed. A gang's search may be waiting for the autoscaler."""
        for replica in self:
            state = replica.state
            if state.phase is Phase.MOVING and state.shortfall and not replica.workload.policy.can_be_replaced:
                self._moves.pop(state.id).cancel()
                replica.enter(Phase.PLACED)
            if state.phase is Phase.SERVING and state.next_placement is None:
                self._end_search(state)
                state.shortfall = None

    def _end_search(self, state: ReplicaState) -> None:
        if search := self._searches.pop(state.id, None):
            search.cancel()

    def _renumber(self) -> None:
        places = iter(numbered([each.placement.plan.ranks for each in self._state.replicas]))
        for replica in self:
            replica.renumber(list(itertools.islice(places, len(replica.state.placement.plan.ranks))))

    def _plan_around(self, replica: Replica) -> tuple[Plan, list[RankPlan]]:
        """The plan of the replicas that are like it, in its own number formats, and its ranks there."""
        own, state = replica.state.placement.plan, replica.state
        alike = [each for each in self._state.replicas if (each.pool, each.revision) == (state.pool, state.revision)]
        if len(alike) == 1:
            return own, list(own.ranks)
        plan = replace(joined([each.placement.plan for each in alike]), precision=own.precision)
        index = [each.id for each in alike].index(state.id)
        return plan, [plan.ranks[rank] for rank in plan.mesh.replica(index)]

    def _sharers(self, replica: Replica) -> Counter[str]:
        """The ranks on each node, once this replica has taken the place of a neighbour that it is to replace."""

        def is_replaced(each: Replica) -> bool:
            return each.state.revision != replica.state.revision and not set(each.nodes).isdisjoint(replica.nodes)

        others = [each for each in self if each is not replica and each.state.leaving_since is None]
        staying = [replica, *sorted(others, key=is_replaced)][: self._editor.spec.target.all_replicas or None]
        return Counter(place.node for each in staying for place in each.places)
