"""What `python -m benchmarks.faults` does to a deployment, and how it tells that the deployment has got over it."""

import contextlib
import functools
import random
import signal
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import msgspec
import psutil

from benchmarks.faults.changes import CHANGES, Change, ChangeKind, Operator
from benchmarks.faults.traffic import Traffic
from muster.configs.settings import Settings
from muster.errors import DeploymentError
from muster.launcher.api.deployment import Deployment
from muster.protocol.status import Fault, ProcessStatus, RankStatus, Status

Target = Literal["rank", "controller", "agent", "front"]
Action = Literal["kill", "freeze"]

_POLL_S = 0.05
_GAP_S = 1.0  # at most, between the events of a burst


class Blow(NamedTuple):
    action: Action
    target: Target


Event = Blow | ChangeKind

_BLOWS = [
    Blow("kill", "rank"),
    Blow("freeze", "rank"),
    Blow("kill", "controller"),
    Blow("kill", "agent"),
    Blow("kill", "front"),
    Blow("freeze", "controller"),
    Blow("freeze", "agent"),
]


class Injection(msgspec.Struct, frozen=True, kw_only=True):
    action: Action
    target: Target
    rank: int | None
    overlapped: bool  # with another fault, or with a change
    had_spare: bool  # a rank lacks one for some seconds after its last start
    named_rightly: bool  # a rank's fault names that rank, and no other fault is blamed on one
    detection_s: float  # from the signal, until a rank is named or any other process is gone
    recovery_s: float  # from then until its replica serves, or its successor is at work


def plan_bursts(faults: int, changes: int, targets: Collection[Target], rng: random.Random) -> list[list[Event]]:
    """Every kind in equal parts, in bursts of one to three that overlap. The first is one fault alone."""
    kinds = [blow for blow in _BLOWS if blow.target in targets]
    first, *blows = (kinds[number % len(kinds)] for number in range(faults))
    events: list[Event] = [*rng.sample(blows, len(blows))]
    for number, place in enumerate(sorted(rng.sample(range(len(blows) + changes), changes))):
        events.insert(place, CHANGES[number % len(CHANGES)])
    bursts: list[list[Event]] = [[first]]
    size = 1
    for event in events:
        # Three crashes of ranks in a row would rightly be blamed on a request.
        alike = sum(_target(each) == _target(event) for each in bursts[-1])
        if len(bursts[-1]) >= size or alike >= (2 if _target(event) == "rank" else 1):
            bursts.append([])
            size = rng.randint(1, 3)
        bursts[-1].append(event)
    return bursts


class Saboteur:
    def __init__(self, deployment: Deployment, settings: Settings, traffic: Traffic, rng: random.Random) -> None:
        self._deployment, self._traffic, self._rng = deployment, traffic, rng
        self._patience_s = 4 * settings.health.heartbeat_timeout + settings.health.load_timeout
        self._port = int(deployment.url.rpartition(":")[2])
        self._abandoned = threading.Event()
        self._restarts = 0  # as last seen
        self.operator = Operator(deployment, random.Random(rng.random()))
        self.needless_restarts = 0

    def strike(self, burst: Sequence[Event]) -> list[Injection | Change]:
        """Returns once all is well again. A second rank's fault waits for the first if there is only one replica."""
        before, count = self.await_calm(), sum(_target(event) == "rank" for event in burst)
        if count > len(before.replicas):
            return [*self.strike(burst[:-1]), *self.strike(burst[-1:])]
        replicas = self._rng.sample(range(len(before.replicas)), count)
        ranks = [self._rng.choice([rank for rank in before.ranks if rank.dp_rank == each]) for each in replicas]
        steps = [self._prepare(event, burst, before, ranks) for event in burst]
        with ThreadPoolExecutor(len(steps)) as pool:
            try:
                running = []
                for number, step in enumerate(steps):
                    time.sleep(self._rng.uniform(0, _GAP_S) if number else 0)
                    self._traffic.events += 1
                    running.append(pool.submit(step))
                results = [each.result() for each in running]
            except BaseException:
                self._abandoned.set()
                self._deployment.stop()  # which ends a change that is waited for
                raise
        after = self.await_calm()
        self.needless_restarts += max(0, after.restarts - self._restarts - count)
        self._restarts = after.restarts
        return results

    def await_calm(self) -> Status:
        def is_calm(status: Status) -> bool:
            processes: list[ProcessStatus | RankStatus] = [*status.ranks, *status.agents, *status.fronts]
            states = {status.state, *(each.state for each in status.replicas)}
            return states == {"serving"} and all(each.pid is not None for each in processes)

        return self._await(is_calm, "serve")

    def await_spares(self) -> Status:
        self.await_calm()
        return self._await(lambda status: all(rank.spare_pid for rank in status.ranks), "start its spare processes")

    def _prepare(
        self, event: Event, burst: Sequence[Event], before: Status, ranks: list[RankStatus]
    ) -> Callable[[], Injection | Change]:
        """Victims are picked beforehand, since the controller may be gone when their turn comes."""
        if isinstance(event, str):
            return functools.partial(self.operator.make, event, before, overlapped=len(burst) > 1)
        victim = ranks.pop() if event.target == "rank" else self._rng.choice(_processes(before, event.target))
        return functools.partial(self._inject, event, victim, burst, before)

    def _inject(
        self, blow: Blow, victim: RankStatus | ProcessStatus, burst: Sequence[Event], before: Status
    ) -> Injection:
        began = time.time()
        with contextlib.suppress(psutil.NoSuchProcess):
            self._signal(process := psutil.Process(victim.pid), blow)
            self._await_process(lambda: not process.is_running() or process.status() == "zombie", process, "end")
        detected = time.time()
        if isinstance(victim, RankStatus):
            fault, named = self._await_replica(before, victim, blow.action, began)
            detected = fault.time if fault else detected
        else:
            after = self._await(lambda now: self._is_replaced(blow.target, victim, before, now), "mend")
            caused = sum(_target(event) == "rank" or event == "failed update" for event in burst)
            named = sum(fault.time > began for fault in after.faults) <= caused
        return Injection(
            action=blow.action,
            target=blow.target,
            rank=victim.rank if isinstance(victim, RankStatus) else None,
            overlapped=len(burst) > 1,
            had_spare=isinstance(victim, RankStatus) and victim.spare_pid is not None,
            named_rightly=named,
            detection_s=round(detected - began, 3),
            recovery_s=round(time.time() - detected, 3),
        )

    def _signal(self, victim: psutil.Process, blow: Blow) -> None:
        if blow.target == "front":  # it is held still, so that it is known exactly whose front it was
            victim.suspend()
            self._await_process(lambda: victim.status() == psutil.STATUS_STOPPED, victim, "stop")
            self._traffic.excuse(self._clients_of(victim))
        victim.send_signal(signal.SIGKILL if blow.action == "kill" else signal.SIGSTOP)

    def _clients_of(self, front: psutil.Process) -> list[int]:
        return [each.raddr[1] for each in front.net_connections("tcp") if each.raddr and each.laddr[1] == self._port]

    def _is_replaced(self, target: Target, victim: ProcessStatus, before: Status, now: Status) -> bool:
        """A front is back once it has taken a client. An agent is not needed once its node has been emptied."""
        pids = {each.pid for each in _processes(now, target)}
        if victim.pid in pids or None in pids:
            return False
        new = pids - {each.pid for each in _processes(before, target)}
        return target != "front" or any(self._clients_of(psutil.Process(pid)) for pid in new)

    def _await_replica(
        self, before: Status, rank: RankStatus, action: Action, began: float
    ) -> tuple[Fault | None, bool]:
        """The fault, and whether it was named rightly. A change may renumber a replica, or end it first."""
        replica = before.replicas[rank.dp_rank]

        def is_over(now: Status) -> bool:
            own = [each for each in now.replicas if each.id == replica.id]
            return all(each.state == "serving" and each.restarts > replica.restarts for each in own)

        after = self._await(is_over, f"restart replica {rank.dp_rank}")
        ids, size = {each.id for each in after.replicas}, len(before.ranks) // len(before.replicas)
        renumbered = not ids.issuperset(each.id for each in before.replicas)
        for fault in after.faults:
            is_it = (fault.rank - rank.rank) % size == 0 if renumbered else fault.rank == rank.rank
            if is_it and fault.time >= began and fault.kind == ("dead" if action == "kill" else "frozen"):
                return fault, True
        return None, replica.id not in ids

    def _await_process(self, condition: Callable[[], bool], process: psutil.Process, verb: str) -> None:
        deadline = time.monotonic() + self._patience_s
        while not condition():
            if self._abandoned.wait(_POLL_S / 5) or time.monotonic() > deadline:
                raise DeploymentError(f"process {process.pid} did not {verb}")

    def _await(self, condition: Callable[[Status], bool], verb: str) -> Status:
        deadline = time.monotonic() + self._patience_s
        while not condition(status := self._deployment.status()):
            if self._abandoned.wait(_POLL_S) or status.state in ("failed", "stopped") or time.monotonic() > deadline:
                raise DeploymentError(f"the deployment did not {verb}: {status.detail}")
        return status


def _target(event: Event) -> Target | None:
    return event.target if isinstance(event, Blow) else None


def _processes(status: Status, target: Target) -> Sequence[ProcessStatus]:
    controllers = [status.controller] if status.controller else []
    return controllers if target == "controller" else status.agents if target == "agent" else status.fronts
