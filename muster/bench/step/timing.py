"""Drives a runner with made-up steps, and times them."""

import random
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]

from muster.bench.shapes import Decode
from muster.configs.engine import pages_for
from muster.configs.settings import Settings
from muster.configs.source import find_model
from muster.downloads import local_checkpoint
from muster.errors import ConfigError
from muster.protocol.rank import WorkerSpec
from muster.protocol.requests import Sampling
from muster.protocol.vitals import Vitals
from muster.protocol.wire import Endpoint
from muster.topology.planner import make_plan
from muster.topology.probe import local_node
from muster.workers.distributed.collectives import Communicator
from muster.workers.engine.startup import start
from muster.workers.scheduling.scheduler import Capacity
from muster.workers.scheduling.steps import Admission, Chunk, Part, Step
from muster.workers.weights.resident import Resident

_DECODE_STEPS = 32  # queued together, as a server overlaps them
_REPEATS = 3


class Timing(NamedTuple):
    ms: float
    kernels_ms: dict[str, float]  # longest first; empty unless profiled. Kernels that overlap are each counted in full.


class Bench:
    def __init__(self, settings: Settings, prompts: Sequence[int], decodes: Sequence[Decode]) -> None:
        self._source = source = find_model(settings.model)
        plan = make_plan(settings, (local_node(),), source.geometry)
        spec = WorkerSpec(
            rank=0,
            attempt=0,
            plan=plan,
            geometry=source.geometry,
            checkpoint=local_checkpoint(source, settings.model),
            engine=settings.engine,
            health=settings.health,
            host="",
            agent=Endpoint("", b""),
        )
        self._on_gpu = plan.device == "cuda"
        device = torch.device("cuda", plan.ranks[0].gpu_id or 0) if self._on_gpu else torch.device("cpu")
        if self._on_gpu:
            torch.cuda.set_device(device)
        vitals = Vitals()
        self.runner, self.capacity, ready = start(
            spec, Resident(spec, device, vitals), Communicator(plan.mesh, 0, vitals), vitals
        )
        self.device_name = torch.cuda.get_device_name(device) if self._on_gpu else "CPU"
        self.backend = ready.attention_backend
        self._random = random.Random(0)
        for length in prompts:
            _check_fits(self.capacity, f"--prompt {length}", 1, length)
        for batch, context in decodes:
            _check_fits(self.capacity, f"--decode {batch}x{context}", batch, self._room(context))

    def prefill(self, length: int, profile: bool) -> Timing:
        steps = self._prompt_steps(0, length, length)
        return self._time(steps, 1, profile)

    def decode(self, shape: Decode, profile: bool, drafts: int = 0, *, constrained: bool = False) -> Timing:
        """Each request is really prefilled, since an empty cache would give every key the same score."""
        rows, context, width = range(shape.batch), shape.context, 1 + drafts
        for row in rows:
            self._run(self._prompt_steps(row, context, self._room(context)))
            if constrained:
                self.runner.grammars.prepare(self._grammar)
        sampling = Sampling(max_tokens=self._room(context), grammar=self._grammar if constrained else None)
        admissions = [Admission(row, sampling, [], []) for row in rows]
        rewind = Part(admissions, chunks=[Chunk(row, context - 1, self._tokens(1)) for row in rows])
        lengths = (context + width * (count + 1) for count in range(_DECODE_STEPS))
        steps = [Step([Part(decodes=[(row, length) for row in rows])], width, drafts) for length in lengths]

        return self._time(steps, len(steps), profile, Step([rewind], drafts=drafts))

    @cached_property
    def _grammar(self) -> str:
        from muster.bench.step.grammar import records_grammar, vocabulary_of  # needs llguidance

        self.runner.grammars.take(vocabulary_of(self._source))
        return records_grammar()

    def _room(self, context: int) -> int:
        return context + _DECODE_STEPS * (1 + self.capacity.drafts)

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self.capacity.vocab), k=count)

    def _prompt_steps(self, row: int, length: int, room: int) -> list[Step]:
        pages = [(row, index, row * pages_for(room) + index) for index in range(pages_for(room))]
        tokens, steps = self._tokens(length), []
        for begin in range(0, length, self.capacity.step_tokens):
            end = begin + self.capacity.step_tokens
            chunk = Chunk(row, begin, tokens[begin:end], tokens[end] if end < length else None)
            steps.append(Step([Part(pages=[] if begin else pages, chunks=[chunk])]))
        return steps

    def _run(self, steps: Sequence[Step]) -> float:
        began = time.perf_counter()
        for step in steps:
            self.runner.launch(step)
        if self._on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3

    def _time(self, steps: list[Step], count: int, profile: bool, *before: Step) -> Timing:
        """`before` precedes each run of `steps`, and is not timed."""
        times = []
        for _ in range(1 + _REPEATS):  # the first may compile
            self._run(before)
            times.append(self._run(steps))
        ms = statistics.median(times[1:]) / count
        spent: Counter[str] = Counter()
        if profile:
            self._run(before)
            with torch.profiler.profile(acc_events=True) as profiler:
                self._run(steps)
            for event in profiler.key_averages():
                if not self._on_gpu:
                    spent[event.key] += event.self_cpu_time_total
                elif event.device_type == DeviceType.CUDA:
                    spent[event.key] += event.self_device_time_total
        return Timing(ms, {name: us / 1e3 / count for name, us in spent.most_common()})


def _check_fits(capacity: Capacity, flag: str, batch: int, length: int) -> None:
    if length > capacity.context:
        raise ConfigError(f"{flag} needs a context of {length:,} tokens, and the model's is {capacity.context:,}")
    if batch > (most := min(capacity.requests, capacity.step_tokens)):
        raise ConfigError(f"{flag} is more than the {most} requests of a step; raise --max-running-requests")
    if length > capacity.kv_tokens or batch * pages_for(length) > pages_for(capacity.kv_tokens):
        raise ConfigError(f"{flag} does not fit in {capacity.kv_tokens:,} KV tokens; raise --max-total-tokens")
