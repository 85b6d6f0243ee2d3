"""What a rank does while it serves. A lead joins the scheduler to the runner; the others run what it sends.

Each loop launches the next step before it looks at the last, so a GPU always has work queued.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NoReturn

import zmq

from muster.errors import DeploymentError
from muster.workers.collectives import QUEUED
from muster.workers.grammars import Compile, Compiled, Gate
from muster.workers.inbox import Inbox
from muster.workers.messages import Abort, Refused, Tokens, Vocabulary
from muster.workers.runner import Launched, Runner
from muster.workers.scheduling.scheduler import Scheduler
from muster.workers.scheduling.steps import Joined, Outcome, Step
from muster.workers.vitals import Vitals
from muster.workers.wire import Connection, Listener

ToFollower = Step | Vocabulary | Compile
FromFollower = Joined | Outcome | Compiled

IDLE_S = 60.0  # one wait on a socket while there is no work
_COMPILING_S = 0.001  # the same while a grammar compiles
_NAP_S = 5e-5  # between looks at a busy GPU. Blocking on it would leave new steps and requests unseen.


class Flight:
    """A rank's unfinished steps. Keeps its vitals true while several overlap: the clock runs for the oldest."""

    def __init__(self, runner: Runner, vitals: Vitals, *, alone: bool, timeout_s: float) -> None:
        self.vitals = vitals
        self._runner, self._alone, self._timeout_s = runner, alone, timeout_s
        self._launched: deque[Launched] = deque()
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
    flight: Flight,
    inbox: Inbox,
    steps: Listener[FromFollower],
    followers: Sequence[bytes],
) -> NoReturn:
    vitals, poller = flight.vitals, zmq.Poller()
    poller.register(inbox.socket, zmq.POLLIN)
    poller.register(steps.socket, zmq.POLLIN)

    def tell_all(message: Vocabulary | Compile) -> None:
        flight.grammars.take(message)
        for follower in followers:
            steps.send(follower, message)

    gate = Gate(1 + len(followers), tell_all)
    while True:
        heard = [message for _, message in steps.receive()]
        for outcome in flight.land() + [message for message in heard if isinstance(message, Outcome)]:
            if tokens := scheduler.commit(outcome):
                _count(scheduler, vitals)  # first, so that whoever sees a last token also sees its pages freed
                inbox.send(Tokens(tokens))
            vitals.step_began, vitals.collective = time.monotonic() if flight or scheduler.in_flight else None, None
        compiled = flight.grammars.done() + [message for message in heard if isinstance(message, Compiled)]
        for message in gate.let_through([*compiled, *inbox.receive()]):
            if isinstance(message, Abort):
                scheduler.abort(message.request)
            elif refusal := message if isinstance(message, Refused) else scheduler.submit(message):
                inbox.send(refusal)

        step = scheduler.next_step()
        _count(scheduler, vitals)
        if step is not None:
            for follower in followers:
                steps.send(follower, step)
            while scheduler.admitted:
                inbox.send(scheduler.admitted.popleft())
            flight.launch(step)
        elif flight:
            flight.nap()
        elif scheduler.in_flight:
            flight.waiting_for("tokens from the last stage")
            poller.poll(1000)
        else:
            poller.poll(round(_idle_s(flight) * 1000))


def follow(flight: Flight, leader: Connection[ToFollower]) -> NoReturn:
    queued: deque[Step] = deque()
    while True:
        for answer in (*flight.land(), *flight.grammars.done()):
            leader.send(answer)
        for message in leader.receive(0 if flight or queued else _idle_s(flight)):
            if isinstance(message, Step):
                queued.append(message)
            else:
                flight.grammars.take(message)
        if queued:
            flight.launch(queued.popleft())
        elif flight:
            flight.nap()


def _idle_s(flight: Flight) -> float:
    return _COMPILING_S if flight.grammars.busy else IDLE_S


def _count(scheduler: Scheduler, vitals: Vitals) -> None:
    vitals.running, vitals.waiting = scheduler.running, scheduler.waiting
    vitals.kv_tokens_used = scheduler.used_tokens
    vitals.drafted, vitals.accepted = scheduler.drafted, scheduler.accepted
