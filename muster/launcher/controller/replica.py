"""One replica under supervision: it follows its processes from phase to phase, and leaves decisions to `reconcile`."""

import signal
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from muster.cluster.placement import Placement
from muster.configs.wording import counted, listed
from muster.errors import DeploymentError, MusterError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.phases import RUNNING, WITH_PROCESSES
from muster.launcher.controller.phases import ReplicaPhase as Phase
from muster.launcher.controller.restarts import is_spent, refunded, with_life
from muster.launcher.controller.state import FailedAttempt, ReplicaState
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Attempt, Setup, Verdict, Workload, fault_at, rank_status
from muster.protocol.directives import Directive, JoinTrainer, ReceiveTensors
from muster.protocol.fronts import Start
from muster.protocol.spec import Pool
from muster.protocol.status import Fault, RankStatus, ReplicaStatus, State, StoredError
from muster.system.clock import Clock
from muster.topology.plan import Plan, RankPlan

_SLOW_TO_GO_S = 30
_LEFT_BEHIND_S = 120
_GOING_DOWN_S = 5
_KILLED = (128 + signal.SIGKILL, 128 + signal.SIGTERM)
_SPARE_AFTER_S = 5  # of serving, so that the spares' imports do not slow the requests that have waited


class Replica:
    def __init__(
        self, state: ReplicaState, workload: Workload, journal: Journal, clock: Clock, deployment: str, pool: Pool
    ) -> None:
        self.state, self.workload, self._journal, self._deployment = state, workload, journal, deployment
        self._clock = clock
        self._excuses_lost_nodes = workload.policy.excuses_lost_nodes or pool.min_dp is not None
        self.attempt: Attempt | None = None  # the latest
        self.places = list(state.placement.plan.ranks)  # as the deployment numbers them
        self.stop_signal = 0
        self.ready_since = 0.0  # of a start that has yet to answer a probe
        self.crash: tuple[Start, str] | None = None  # its last fault, if a request may have caused it
        self.directive = Directive()
        self._shards: tuple[Placement | None, list[str]] = None, []
        self._error: MusterError | None = None
        self._adopted_fault = self._told_slow = False

    @property
    def nodes(self) -> list[str]:
        return list(self.state.placement.sites)

    @property
    def current_start(self) -> Start:
        return Start(self.state.id, self.state.starts - 1)

    @property
    def error(self) -> MusterError:
        return self._error or (self.state.error.error() if self.state.error else DeploymentError("it was given up"))

    @property
    def shards(self) -> list[tuple[str, str]]:
        """Each with its node."""
        if self._shards[0] is not (placement := self.state.placement):
            self._shards = placement, self.workload.shards(placement)
        return [(place.node, shard) for place, shard in zip(placement.plan.ranks, self._shards[1], strict=False)]

    @property
    def may_leave_unasked(self) -> bool:
        """A program that allows no restart may have no checkpoint to go on from."""
        policy = self.workload.policy
        return policy.can_be_replaced or bool(policy.restarts) or self._excuses_lost_nodes

    @property
    def has_obeyed(self) -> bool:
        return self.state.phase in RUNNING and self.attempt is not None and self.attempt.has_obeyed

    @property
    def refusal(self) -> MusterError | None:
        """Of the directive, once all replicas that can have answered it."""
        if self.attempt is not None and self.has_obeyed:
            return self.attempt.refusal
        if isinstance(self.directive.weight_op, JoinTrainer | ReceiveTensors):
            return DeploymentError(f"replica {self.state.id} does not run")
        return None

    def direct(self, directive: Directive) -> None:
        if isinstance(weight_op := directive.weight_op, JoinTrainer):
            directive = replace(
                directive, weight_op=replace(weight_op, first_rank=weight_op.first_rank + self.places[0].rank)
            )
        self.directive = directive
        if self.attempt is not None:
            self.attempt.directive = directive

    def renumber(self, places: list[RankPlan]) -> None:
        self.places = places
        if self.attempt is not None and [each.node for each in self.attempt.places] == [each.node for each in places]:
            self.attempt.places = places

    def start(self, plan: Plan, places: list[RankPlan], sharers: Mapping[str, int]) -> None:
        """The arguments are those of `Setup`."""
        state = self.state
        state.starts += 1
        if state.restart_is_free:
            state.free_restarts, state.restart_is_free = state.free_restarts + 1, False
            self._journal.note("Starting again, which costs no restart.")
        elif state.restarts:
            self._journal.note(self.workload.restarting(state.id, state.restarts))
        self.enter(Phase.STARTING)
        self._begin(plan, places, sharers)

    def adopt(self, plan: Plan, places: list[RankPlan], sharers: Mapping[str, int]) -> None:
        """Takes over from an earlier controller. A start that was under way goes on."""
        state = self.state
        if state.phase is Phase.MOVING:
            self.enter(Phase.PLACED)
        if state.phase in WITH_PROCESSES:
            attempt = self._begin(plan, places, sharers)
            for member in attempt.members:
                member.expected = state.phase is not Phase.STARTING
            if state.phase is Phase.CLEARING:
                policy, self._adopted_fault = self.workload.policy, True
                self.stop_signal = (state.restart_is_free and policy.warning_signal) or policy.stop_signal

    def clear(self, number: int | None = None) -> None:
        self.stop_signal, self.state.service = number or self.workload.policy.stop_signal, None
        self.enter(Phase.CLEARING)

    def warn(self) -> None:
        """It has a `next_placement`, or is leaving."""
        state, words = self.state, f"{self.workload.called(self.state.id)} is warned to save"
        if state.next_placement is not None and state.leaving_since is None:
            ranks = counted(len(state.next_placement.plan.ranks), "rank")
            words += f", and goes on with {ranks} on {listed(list(state.next_placement.sites), 8)}"
        self._journal.note(words)
        state.restart_is_free = True
        self.clear(self.workload.policy.warning_signal)

    def give_up(self, error: MusterError) -> None:
        self._error, self.state.error = error, StoredError.of(error)
        self.enter(Phase.GIVEN_UP)

    def enter(self, phase: Phase) -> None:
        self.state.phase, self.state.since = self.state.phase.to(phase), self._clock.time()

    def observe(self, now: float, *, has_requests: bool, proven: Callable[[], bool | str]) -> Verdict | None:
        """`proven` says whether it may take requests, or why it never will. Returns a verdict once it is final."""
        state, attempt = self.state, self.attempt
        if attempt is None or state.phase not in WITH_PROCESSES:
            return None
        if state.phase is Phase.CLEARING:
            return self._finish_clearing(attempt)
        fault = attempt.fault(now, has_requests=has_requests)
        if fault is None and state.phase is Phase.STARTING and attempt.is_up:
            state.service = attempt.service
            if (proof := proven()) is True:
                self._serve()
            elif proof:
                fault = fault_at(self.places[0], "stuck", proof, self._clock.time())
        if fault is not None:
            self._take_fault(attempt, fault)
        elif attempt.is_done:
            attempt.conclude(None)
            state.exit_status = attempt.exit_status
            self.enter(Phase.DONE)
        return None

    def declare(self, agents: Agents, now: float) -> None:
        if self.state.phase not in (Phase.DONE, Phase.GIVEN_UP):
            for node in self.nodes:
                agents.need(node)
            stays = self.state.phase is Phase.SERVING and self.state.leaving_since is None
            spare = stays and self._clock.time() > self.state.since + _SPARE_AFTER_S
            for node, shard in self.shards:
                agents.keep(node, shard, spare=spare)
        if (attempt := self.attempt) is not None and self.state.phase in WITH_PROCESSES:
            for node, port in attempt.ports():
                agents.hold(node, port)
            for member in attempt.members:
                agents.run(member, attempt, self.stop_signal)
            for member, message in attempt.mail(now):
                agents.mail(member, message)

    def status(self, requests: int, *, stopped: bool) -> ReplicaStatus:
        state, attempt = self.state, self.attempt
        shown: State = "recovering" if state.has_served else "starting"
        if state.phase is Phase.GIVEN_UP:
            shown = "failed"
        elif stopped or state.phase is Phase.DONE:
            shown = "stopped"
        elif state.leaving_since is not None or state.phase is Phase.SERVING:
            shown = "serving" if state.leaving_since is None else "draining"
        if self.directive.mode.is_asleep and shown == "serving":
            shown = "sleeping"
        service = state.service or (attempt and attempt.service)
        return ReplicaStatus(
            dp_rank=self.places[0].dp_rank,
            state=shown,
            restarts=state.restarts,
            requests=requests,
            kv_tokens=service.kv_tokens if service and state.phase is not Phase.GIVEN_UP else 0,
            kv_tokens_used=attempt.usage.kv_tokens_used if attempt and state.phase is Phase.SERVING else 0,
            id=state.id,
            revision=state.revision,
            role=state.pool,
        )

    def ranks(self, now: float, *, stopped: bool) -> list[RankStatus]:
        state = self.state
        if self.attempt is None or [each.node for each in self.attempt.places] != [each.node for each in self.places]:
            is_due = not state.starts or state.phase is Phase.RESERVED
            ranks = [rank_status(place, "starting" if is_due else "stopped") for place in self.places]
        elif state.phase is Phase.GIVEN_UP and not stopped:  # nothing is left of them, and they wait for nothing
            ranks = [
                rank_status(place, "stopped" if last.state == "waiting" else last.state)
                for place, last in zip(self.places, self.attempt.ranks(now), strict=True)
            ]
        else:
            ranks = self.attempt.ranks(now)
        return [replace(rank, replica=state.id) for rank in ranks]

    def _begin(self, plan: Plan, places: list[RankPlan], sharers: Mapping[str, int]) -> Attempt:
        state, number = self.state, self.state.starts - 1
        name, sites = f"replica {state.id}.{number}", state.placement.sites
        served = state.phase is Phase.SERVING
        shards = [shard for _, shard in self.shards]
        setup = Setup(
            self._deployment, name, number, plan, places, sites, sharers, self._journal, self._clock, served, shards
        )
        self.attempt, self.stop_signal = self.workload.attempt(setup), 0
        self.attempt.places, self.attempt.directive, self.ready_since = self.places, self.directive, 0.0
        self._adopted_fault = self._told_slow = False
        return self.attempt

    def _serve(self) -> None:
        state = self.state
        if words := self.workload.serving(state.id, self._clock.time() - state.fault.time if state.fault else None):
            self._journal.note(words, aloud=state.fault is not None)
        state.has_served, state.fault, state.error, state.shortfall = True, None, None, None
        self.enter(Phase.SERVING)

    def _take_fault(self, attempt: Attempt, fault: Fault) -> None:
        state, served_s = self.state, fault.time - self.state.since if self.state.phase is Phase.SERVING else 0.0
        if state.phase is Phase.SERVING and attempt.suspects_requests(fault):
            self.crash = self.current_start, fault.headline()
        state.lives = with_life(
            state.lives, FailedAttempt(state.starts - 1, fault.time, served_s), self.workload.policy
        )
        state.fault, state.shortfall = fault, None
        self._error = DeploymentError(fault.describe())
        state.error = StoredError.of(self._error)
        self._journal.faults.append(fault)
        self.clear()

    def _may_be_losing_a_node(self, attempt: Attempt) -> bool:
        """A node that goes down may report its ranks as killed first. A start there would waste a restart."""
        policy, waited_s = self.workload.policy, self._clock.time() - self.state.since
        if attempt.exit_status not in _KILLED or not (policy.restarts or self._excuses_lost_nodes):
            return False
        is_silent = any(not (member.current or member.lost) for member in attempt.members)
        return waited_s < _GOING_DOWN_S + (policy.silence_s if is_silent else 0)

    def _finish_clearing(self, attempt: Attempt) -> Verdict | None:
        """A killed process may hold its GPU's memory for a while, and the next start would not find it free."""
        state, policy, waited_s = self.state, self.workload.policy, self._clock.time() - self.state.since
        if left := [member for member in attempt.members if not member.gone]:
            waited_s -= policy.grace_s
            if self.stop_signal == policy.warning_signal:  # which gives it that time once more
                waited_s -= policy.grace_s
            if self.stop_signal not in (policy.stop_signal, policy.warning_signal) or waited_s < _SLOW_TO_GO_S:
                return None
            who = f"process {left[0].pid} on {left[0].node}"
            if not self._told_slow:
                self._told_slow = True
                self._journal.note(
                    f"{self.workload.called(state.id)} waits for {who}, which was killed but is still there", "warning"
                )
            if waited_s < _LEFT_BEHIND_S:
                return None
            self._journal.note(f"Going on without waiting for {who}, which may still hold memory", "warning")
        first_sight = state.fault if state.lives and state.lives[-1].attempt == state.starts - 1 else None
        if first_sight and self._may_be_losing_a_node(attempt):
            return None
        verdict = attempt.conclude(None if self._adopted_fault else first_sight)
        state.exit_status = attempt.exit_status
        if first_sight and self._excuses_lost_nodes and (first_sight.kind == "unreachable" or attempt.has_lost_node):
            state.lives, state.restart_is_free = refunded(state.lives, [state.starts - 1]), True
        self.enter(Phase.PLACED)
        if verdict is not None:
            if first_sight and first_sight in (faults := self._journal.faults):
                faults[faults.index(first_sight)] = verdict.fault
            state.fault, self._error, state.error = verdict.fault, verdict.error, StoredError.of(verdict.error)
            if (state.has_served or policy.retries_first_start) and not is_spent(state.lives, policy):
                self._journal.note(str(verdict.error), policy.fault_level)
        return verdict
