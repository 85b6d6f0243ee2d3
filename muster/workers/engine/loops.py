"""What a rank does while it serves. A lead joins the scheduler to the runner; the others run what it sends.

Each loop launches the next step before it looks at the last, so a GPU always has work queued.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NoReturn

import zmq

from muster.errors import DeploymentError
from muster.protocol.directives import Directive
from muster.protocol.inbox import Inbox
from muster.protocol.requests import Abort, Refused, Tokens, Vocabulary
from muster.protocol.vitals import Vitals
from muster.protocol.wire import Connection, Listener
from muster.workers.cache.copier import Copier
from muster.workers.cache.copies import Copied, Copy
from muster.workers.distributed.collectives import QUEUED
from muster.workers.engine.runner import Launched, Runner
from muster.workers.process.directives import DirectiveHandler
from muster.workers.sampling.grammars import Compile, Compiled, Gate
from muster.workers.scheduling.scheduler import Scheduler
from muster.workers.scheduling.steps import Allowance, Capture, Joined, Outcome, Step

ToFollower = Step | Copy | Directive | Capture | Vocabulary | Compile
FromFollower = Joined | Outcome | Copied | Compiled | Allowance

IDLE_S = 60.0  # one wait on a socket while there is no work
_BACKGROUND_S = 0.001  # the same while a grammar compiles, a mask is made, or graphs are left to capture
_NAP_S = 5e-5  # between looks at a busy GPU. Blocking on it would leave new steps and requests unseen.


class InFlightSteps:
    """A rank's unfinished steps. Keeps its vitals true while several overlap: the clock runs for the oldest."""

    def __init__(self, runner: Runner, vitals: Vitals, copier: Copier | None, *, alone: bool, timeout_s: float) -> None:
        self.vitals, self.copier = vitals, copier
        self._runner, self._alone, self._timeout_s = runner, alone, timeout_s
        self._launched: deque[Launched] = deque()
        self._capture_at = 0.0
        self.grammars, runner.wait = runner.grammars, self._wait

    def __len__(self) -> int:
        return len(self._launched)

    @property
    def samples(self) -> bool:
        return self._runner.samples

    def launch(self, step: Step) -> None:
        self.vitals.collective = None
        if not self._launched:
            self.vitals.step_began = time.monotonic()
        self._launched.append(self._runner.launch(step))

    @property
    def may_capture(self) -> bool:
        """Capturing takes half of the time at most, so that requests get on meanwhile."""
        return bool(self._runner.uncaptured) and time.monotonic() >= self._capture_at

    @property
    def idle_s(self) -> float:
        is_due = self._runner.uncaptured and self.vitals.phase == "serving"
        masks = self._runner.masks
        return _BACKGROUND_S if self.grammars.busy or (masks and masks.busy) or is_due else IDLE_S

    def copied(self) -> list[Copied]:
        return self.copier.done() if self.copier and self.copier.running else []

    def allowances(self) -> list[Allowance]:
        return self._runner.masks.allowances() if self._runner.masks else []

    def capture(self) -> None:
        self.vitals.step_began = began = time.monotonic()
        self._runner.capture_next()
        self.vitals.step_began, self._capture_at = None, 2 * time.monotonic() - began

    def land(self) -> list[Outcome]:
        """The outcome of each step that has finished since the last call, if this rank samples."""
        outcomes, vitals = [], self.vitals
        while self._launched and self._ask(self._launched[0].finished):
            step = self._launched.popleft()
            vitals.steps += 1
            vitals.graph_steps += step.replayed
            vitals.step_began, vitals.collective = time.monotonic() if self._launched else None, None
            if self.samples:
                outcomes.append(step.outcome())
        return outcomes

    def _wait(self, finished: Callable[[], bool]) -> None:
        while not self._ask(finished):
            self.nap()
        self.vitals.collective = None

    def _ask(self, finished: Callable[[], bool]) -> bool:
        try:
            return finished()
        except RuntimeError:
            self.vitals.collective = None  # a fault of this rank's own GPU, which no peer is to blame for
            raise

    def nap(self) -> None:
        self.waiting_for(None if self._alone else QUEUED)
        time.sleep(_NAP_S)

    def waiting_for(self, collective: str | None) -> None:
        now, vitals = time.monotonic(), self.vitals
        vitals.step_began, vitals.collective = vitals.step_began or now, collective
        if now - vitals.step_began > self._timeout_s:
            raise DeploymentError(f"a step has waited {self._timeout_s:g} s for {collective or 'the GPU'}")


def lead(
    scheduler: Scheduler,
    flight: InFlightSteps,
    inbox: Inbox,
    steps: Listener[FromFollower],
    followers: Sequence[bytes],
    directives: DirectiveHandler,
) -> NoReturn:
    vitals, wait = flight.vitals, _waiter(flight, inbox.socket, steps.socket, directives.news)

    def tell_followers(message: ToFollower) -> None:
        for follower in followers:
            steps.send(follower, message)

    def tell_all(message: Vocabulary | Compile) -> None:
        flight.grammars.take(message)
        tell_followers(message)

    def start_copies(copier: Copier) -> None:
        for copy in scheduler.next_copies():
            tell_followers(copy)
            copier.start(copy)
        while scheduler.handed_over:
            inbox.hand_over(scheduler.handed_over.popleft())

    inbox.weights, copier = directives.weights_version, flight.copier
    gate = Gate(1 + len(followers), tell_all)
    while True:
        heard = [message for _, message in steps.receive()]
        for outcome in flight.land() + [message for message in heard if isinstance(message, Outcome)]:
            if tokens := scheduler.commit(outcome):
                _count(scheduler, vitals)  # first, so that whoever sees a last token also sees its pages freed
                inbox.send(Tokens(tokens))
            vitals.step_began, vitals.collective = time.monotonic() if flight or scheduler.in_flight else None, None
        for allowance in flight.allowances() + [message for message in heard if isinstance(message, Allowance)]:
            scheduler.allow(allowance)
        if copier:
            for copied in flight.copied() + [message for message in heard if isinstance(message, Copied)]:
                scheduler.copied(copied)
        if directive := directives.due():
            inbox.hold()
        compiled = flight.grammars.done() + [message for message in heard if isinstance(message, Compiled)]
        for message in gate.let_through([*compiled, *inbox.receive()]):
            if isinstance(message, Abort):
                scheduler.abort(message.request)
            elif refusal := message if isinstance(message, Refused) else scheduler.submit(message):
                inbox.send(refusal)

        captures = inbox.is_open and flight.may_capture
        step = None if captures else scheduler.next_step()
        _count(scheduler, vitals)
        if step is not None:
            tell_followers(step)
            while scheduler.admitted:
                inbox.send(scheduler.admitted.popleft())
            flight.launch(step)
        if copier:
            start_copies(copier)
        if step is not None:
            continue
        if flight:
            flight.nap()
        elif scheduler.in_flight:
            flight.waiting_for("tokens from the last stage")
            wait(1)
        elif captures:
            tell_followers(Capture())
            flight.capture()
        elif directive and not (scheduler.running or scheduler.is_copying):
            tell_followers(directive)
            scheduler.flush()
            directives.obey(directive)
            inbox.weights = directives.weights_version
            inbox.is_open = not (directive.is_prepare or directive.mode.is_asleep)
        else:
            wait(flight.idle_s)


def follow(flight: InFlightSteps, leader: Connection[ToFollower], directives: DirectiveHandler) -> NoReturn:
    queued: deque[Step | Copy | Directive | Capture] = deque()
    wait = _waiter(flight, leader.socket)
    while True:
        for answer in (*flight.allowances(), *flight.land(), *flight.copied(), *flight.grammars.done()):
            leader.send(answer)
        if not (flight or queued):
            wait(flight.idle_s)
        for message in leader.receive():
            if isinstance(message, Vocabulary | Compile):
                flight.grammars.take(message)
            else:
                queued.append(message)
        if flight and not (queued and isinstance(queued[0], (Step, Copy))):
            flight.nap()
        elif queued:
            match work := queued.popleft():
                case Step():
                    flight.launch(work)
                case Copy() if flight.copier:
                    flight.copier.start(work)
                case Capture():
                    flight.capture()
                case Directive():
                    directives.obey(work)


def _waiter(flight: InFlightSteps, *sources: zmq.Socket[bytes] | int) -> Callable[[float], None]:
    """Waits so many seconds, or until a copy has ended or a socket or an eventfd has something."""
    poller = zmq.Poller()
    for source in sources:
        poller.register(source, zmq.POLLIN)
    if flight.copier:
        poller.register(flight.copier.news, zmq.POLLIN)

    def wait(seconds: float) -> None:
        for source, _ in poller.poll(round(seconds * 1000)):
            if isinstance(source, int):
                os.eventfd_read(source)

    return wait


def _count(scheduler: Scheduler, vitals: Vitals) -> None:
    vitals.running, vitals.waiting = scheduler.running, scheduler.waiting
    vitals.kv_tokens_used = scheduler.used_tokens
    vitals.drafted, vitals.accepted = scheduler.drafted, scheduler.accepted
