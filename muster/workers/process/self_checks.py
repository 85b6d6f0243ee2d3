"""What a rank finds out about itself between its steps: whether its weights are whole, its pace, and a checksum.

All of it runs on the compute thread. On a GPU it is only queued, and read once it has finished.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from muster.errors import DeploymentError
from muster.protocol.heartbeat import Heart
from muster.protocol.vitals import Pace
from muster.topology.shards import shard
from muster.workers.engine.loops import InFlightSteps
from muster.workers.engine.runner import Runner
from muster.workers.process.stopwatch import TimedVitals
from muster.workers.scheduling.steps import Outcome, Step
from muster.workers.weights.resident import Resident
from muster.workers.weights.sums import pieces_of

TICK_S = 1.0
_STEPS_A_CHECKSUM, _CHECKSUMS_KEPT, _SUMMED_ROWS = 32, 16, 8
_PROBE_SIDE, _PROBE_TRIES = 2048, 8


class SelfChecks:
    def __init__(self, runner: Runner, resident: Resident, vitals: TimedVitals, heart: Heart) -> None:
        self._runner, self._resident, self._vitals, self._heart = runner, resident, vitals, heart
        self._device = resident.device
        self._peers = peers = runner.stage.peers
        self._queued: deque[tuple[torch.cuda.Event, Callable[[], None]]] = deque()
        self._steps, self._pieces, self._tick_at = itertools.count(1), itertools.count(), time.monotonic() + TICK_S
        self._operands: Tensor | None = None
        self._times_steps = False
        if self._device.type == "cuda":
            vitals.pace = Pace(torch.cuda.get_device_name(self._device))
            if peers.mesh.size > 1:
                self._prepare_probe()
        else:
            own = shard(runner.stage.geometry, peers.mesh, peers.tp_rank)
            shares = own.heads, own.kv_heads, own.mlp, own.expert_width, own.shared_width, own.delta_heads
            work = f"stage {peers.pp_rank}, group {peers.group}, with {torch.backends.cpu.get_cpu_capability()}"
            vitals.pace = Pace(work, tuple(map(len, shares)))
            # Ranks with whole experts get unequal shares of the tokens.
            self._times_steps = peers.group_size > 1 and peers.mesh.ep == 1 and vitals.can_time()

    def launch(self, step: Step, launch: Callable[[Step], None]) -> None:
        part = step.parts[self._peers.group]
        if self._times_steps and not any(chunk.images for chunk in part.chunks):  # only one rank encodes those
            self._vitals.start_timing()
            launch(step)
            self._add_pace(self._vitals.stop_timing())
        else:
            launch(step)
        number = next(self._steps)
        has_peers = self._runner.stage.is_last and self._peers.group_size > 1
        if number % _STEPS_A_CHECKSUM == 0 and has_peers and part.decodes:  # whose rows come first
            rows = self._runner.last_hidden(min(len(part.decodes), _SUMMED_ROWS))
            self._sum(rows.view(torch.int16), partial(self._add_checksum, number))

    def tend(self, *, is_busy: bool) -> None:
        while self._queued and self._queued[0][0].query():
            self._queued.popleft()[1]()
        if (now := time.monotonic()) < self._tick_at:
            return
        self._tick_at = now + TICK_S
        # Replicas on CPUs share their weights, and the first to be told writes new ones for all.
        is_at_rest = self._heart.acked.held.is_prepare or self._vitals.phase != "serving"
        if is_at_rest or (summed := self._resident.summed) is None:
            return
        pieces = pieces_of(summed.memory)
        index = next(self._pieces) % len(pieces)
        self._sum(pieces[index], partial(self._compare, index, summed.sums[index]))
        if is_busy and self._operands is not None:  # an idle GPU lowers its clocks
            self._probe(self._operands)

    def _sum(self, values: Tensor, use: Callable[[int], None]) -> None:
        if self._device.type != "cuda":
            use(int(values.sum()))
            return
        with contextlib.suppress(torch.OutOfMemoryError):
            total = values.sum().to("cpu", non_blocking=True)
            self._queued.append((_recorded(), lambda: use(int(total))))

    def _compare(self, index: int, expected: int, found: int) -> None:
        """The weights may have been replaced since that sum was queued, so a wrong one is taken again."""
        if found == expected or (summed := self._resident.summed) is None:
            return
        pieces = pieces_of(summed.memory)
        if int(pieces[index].sum()) != summed.sums[index]:
            self._vitals.is_corrupt, self._vitals.collective = True, None
            raise DeploymentError(
                f"its weights have changed in memory: part {index + 1} of {len(pieces)} has a wrong sum"
            )

    def _add_checksum(self, step: int, checksum: int) -> None:
        self._vitals.checksums = (*self._vitals.checksums, (step, checksum))[-_CHECKSUMS_KEPT:]

    def _add_pace(self, seconds: float) -> None:
        pace = self._vitals.pace
        assert pace is not None
        self._vitals.pace = pace._replace(samples=pace.samples + 1, seconds=pace.seconds + seconds)

    def _prepare_probe(self) -> None:
        """A graph hides where a step's collectives begin, so on a GPU a matmul of one size is timed instead."""
        with contextlib.suppress(RuntimeError):  # for lack of memory
            operands = torch.ones(2, _PROBE_SIDE, _PROBE_SIDE, dtype=torch.bfloat16, device=self._device)
            torch.mm(operands[0], operands[0], out=operands[1])
            self._operands = operands

    def _probe(self, operands: Tensor) -> None:
        """The quickest try counts: the others may have waited for the host, or for another process on this GPU."""
        marks = [_recorded(timed=True)]
        for _ in range(_PROBE_TRIES):
            torch.mm(operands[0], operands[0], out=operands[1])
            marks.append(_recorded(timed=True))

        def read() -> None:
            self._add_pace(min(start.elapsed_time(end) for start, end in itertools.pairwise(marks)) / 1e3)

        self._queued.append((marks[-1], read))


class CheckedSteps(InFlightSteps):
    def __init__(self, checks: SelfChecks, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._checks = checks

    @property
    def idle_s(self) -> float:
        return min(super().idle_s, TICK_S)

    def launch(self, step: Step) -> None:
        self._checks.launch(step, super().launch)

    def land(self) -> list[Outcome]:
        vitals = self.vitals
        steps, began, outcomes = vitals.steps, vitals.step_began, super().land()
        if began is not None and vitals.steps > steps:
            vitals.step_s += time.monotonic() - began
        self._checks.tend(is_busy=vitals.steps > steps or len(self) > 0)
        return outcomes


def _recorded(*, timed: bool = False) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=timed)
    event.record()
    return event
