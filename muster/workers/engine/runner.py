"""Turns steps into work on a rank's device. On a GPU it only queues that work, and waits only for a grammar's sake.

A step is up to four phases: the forward pass, sampling, the NextN layer's pass over the same tokens, and drafting. Each
replays from a graph of its own where there is one, and they hand over through tensors that keep their addresses.
"""

import bisect
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial

import torch

from muster.configs.engine import EngineSettings
from muster.configs.geometry import GroupedAttention
from muster.workers.engine.graphs import Recorder
from muster.workers.engine.image_inputs import ImageInputs
from muster.workers.engine.inputs import Inputs
from muster.workers.engine.token_feedback import TokenFeedback
from muster.workers.models.stage import Seen, Stage
from muster.workers.models.stream_stage import StreamStage
from muster.workers.sampling.drafters import Drafter, DSparkDrafter, NextNDrafter, NgramDrafter
from muster.workers.sampling.grammars import Grammars
from muster.workers.sampling.logprobs import score
from muster.workers.sampling.masks import Wait
from muster.workers.sampling.processors import Process
from muster.workers.sampling.sampler import Sampled, Sampler
from muster.workers.scheduling.steps import Outcome, Part, Step, has_processor

_SCORED_ROWS = 128  # whose logits exist at once
_WHOLE_TOKENS = 256  # a larger step keeps the GPU busy while the host launches its attention
# In a whole graph each token of a chunk reads its context for itself. These are the pairs of a token and a key, in one
# step, from which a graph in pieces is the faster.
_SPARSE_PAIRS, _DENSE_PAIRS = 1 << 22, 1 << 19  # the second is for one KV head


class _Timer:
    """The time that a step takes on its device, from when the step before it has finished."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._began = self._ended = time.perf_counter()
        if self._events:
            self._events[0].record()

    def stop(self) -> None:
        self._ended = time.perf_counter()
        if self._events:
            self._events[1].record()

    def finished(self) -> bool:
        return not self._events or self._events[1].query()

    def seconds(self) -> float:
        if not self._events:
            return self._ended - self._began
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1e3


@dataclass
class Launched:
    step: Step
    group: int  # whose part it runs
    size: int  # in tokens, with padding
    replayed: bool  # its forward pass
    timer: _Timer
    sampled: Sampled | None = None  # on the rank that samples, if the step yields tokens
    scores: list[list[torch.Tensor]] = field(default_factory=list)  # by chunk, in pieces

    def finished(self) -> bool:
        return self.timer.finished()

    def outcome(self) -> Outcome:
        """Waits for the step, if it has not finished."""
        seconds = self.timer.seconds()
        scores = [torch.cat(pieces).numpy().tobytes() for pieces in self.scores if pieces]
        return Outcome(self.sampled.read() if self.sampled else [], scores, seconds, self.group)


class Runner:
    def __init__(self, stage: Stage, engine: EngineSettings) -> None:
        self.stage, self._group, self._drafts = stage, stage.peers.group, engine.drafts
        self.samples = stage.is_last and stage.peers.group_rank == 0
        self.grammars = Grammars(samples=self.samples)
        self.wait: Wait = _spin
        self._processed: dict[int, bool] = {}  # by row
        self.token_sizes: list[int] = []  # of the graphs
        self.batch_sizes: list[int] = []
        self._replays_prefill = False
        self._whole_tokens = 0  # larger graphs are in pieces, between which attention is launched as in an eager step
        self.uncaptured: deque[Callable[[], None]] = deque()
        self._graphs: dict[tuple[Callable[..., None], tuple[int, ...]], Callable[[], None]] = {}
        self._inputs = inputs = Inputs(stage, self._drafts)
        self._sight = ImageInputs(stage)
        self._relay = TokenFeedback(stage.peers, inputs.cursors) if stage.peers.pp > 1 else None

        geometry, limits, device = stage.geometry, stage.limits, stage.device
        self._drafter: Drafter | None = None
        self._sampler = None
        if stage.is_last:
            self._hidden = torch.zeros(limits.max_tokens + 1, stage.hidden_width, dtype=stage.dtype, device=device)
            if engine.speculative_algorithm == "nextn" and geometry.dspark:
                assert isinstance(stage, StreamStage)
                self._drafter = DSparkDrafter(stage, inputs)
            elif engine.speculative_algorithm == "nextn":
                self._drafter = NextNDrafter(stage, inputs, self._hidden)
            elif engine.speculative_algorithm == "ngram":
                self._drafter = NgramDrafter(stage, inputs, engine.speculative_ngram_min, engine.speculative_ngram_max)
        if self.samples:
            self._sampler = Sampler(inputs.spare_row + 1, geometry.vocab, stage.kernels, device, self.grammars)
            self._logits = torch.empty((1 + self._drafts) * limits.max_requests, geometry.vocab, device=device)
            self._report = inputs.tokens.new_zeros(limits.max_requests, 2 + self._drafts)
            self._results = lru_cache(partial(_results, self._report, self._logits))
        self.masks = self._sampler.processors.masks if self._sampler else None

    def launch(self, step: Step) -> Launched:
        return self.sample(self.forward(step))

    @torch.no_grad()
    def forward(self, step: Step) -> Launched:
        """Queues the model's pass. The host is free until `sample`, which must come before the next step."""
        part, timer = step.parts[self._group], _Timer(self.stage.device)
        if part.pages:
            self._inputs.map_pages(part.pages)
        if part.clones:
            self._clone(part.clones)
        for keeper in (self._sampler, self._drafter):
            if keeper and part.admissions:
                keeper.admit(part.admissions)
        if self._relay:
            self._relay.collect([row for row, _ in part.decodes])

        # Groups exchange equal shapes, so all of them pad to the largest.
        size = max(each.size(step.width) for each in step.parts)
        graph_size = self._graph_size(step, size)
        size, replayed = graph_size or size, graph_size is not None
        is_whole = replayed and size <= self._whole_tokens
        self._inputs.plan(part, step.width, size, by_token=is_whole or not any(each.chunks for each in step.parts))
        if replayed:
            self._run(self._forward, size)
        else:
            self._forward(size, self._sight.see(part, step.width), self._wanted(part, step.width, size))
        replayed &= (self._forward, (size,)) in self._graphs
        return Launched(step, self._group, size, replayed, timer, scores=list(self._score(part, step.width)))

    @torch.no_grad()
    def sample(self, launched: Launched) -> Launched:
        """Queues the rest of the step."""
        step, width = launched.step, launched.step.width
        rows = step.parts[self._group].sampled_rows()
        for admission in step.parts[self._group].admissions:
            self._processed[admission.row] = has_processor(admission.sampling)
        processed = any(map(self._processed.get, rows))
        samples = max(len(part.sampled_rows()) for part in step.parts)
        samples = samples and _padded(samples, self.batch_sizes)
        if self.stage.is_last and processed:  # on all its ranks, as NCCL wants a collective in every graph or in none
            process = self._sampler.processors.prepare(rows, width, self.wait) if self._sampler else None
            self._sample(samples, width, process)
        elif self.stage.is_last and samples:
            self._run(self._sample, samples, width)
        if self._sampler and rows:
            launched.sampled = self._sampler.report(*self._results(len(rows), samples, width), rows)
        if isinstance(self._drafter, NextNDrafter):
            self._run(self._drafter.extend, launched.size, eager=not launched.replayed)
        if self._drafter and samples and step.drafts:
            self._run(self._drafter.draft, samples, step.drafts)
        if self._sampler and launched.sampled and processed:
            drafts = self._inputs.cursors[self._inputs.sample_rows[: len(rows)], 2:]
            runs = self._report[: len(rows), 1 : 1 + width]
            launched.sampled.failures = self._sampler.processors.masks.note(rows, runs, drafts)
        if self._relay and rows:
            self._relay.post(rows, self._inputs.sample_rows[: len(rows)])
        launched.timer.stop()
        return launched

    def last_hidden(self, rows: int) -> torch.Tensor:
        """On the last stage: what the latest step's first tokens came to."""
        return self._hidden[:rows]

    def use_graphs(self, token_sizes: list[int], batch_sizes: list[int], recorder: Recorder, prefill: bool) -> None:
        """Pads steps to these sizes. Each runs eagerly until it is captured. Without `prefill` only decodes replay."""
        self.token_sizes, self.batch_sizes, self._replays_prefill = token_sizes, batch_sizes, prefill
        decode_tokens = max(batch_sizes) * (1 + self._drafts)
        self._whole_tokens = _padded(max(_WHOLE_TOKENS, decode_tokens), token_sizes)
        for size in reversed(token_sizes):  # the smaller ones then fit in the memory of the largest
            self.uncaptured.append(partial(self._capture_forward, recorder, size))
        self.uncaptured.extend(partial(self._capture_sampling, recorder, size) for size in reversed(batch_sizes))

    @torch.no_grad()
    def capture_next(self) -> None:
        """Records the phases of one size, on a step that is all padding. All ranks do so between the same steps."""
        self.uncaptured.popleft()()

    def _clone(self, clones: list[tuple[int, int]]) -> None:
        for state in self.stage.kept("state"):
            for source, target in clones:
                state[target] = state[source]

    def _capture_forward(self, recorder: Recorder, size: int) -> None:
        in_pieces = size > self._whole_tokens
        self._inputs.plan(Part(), 1, size, by_token=not in_pieces)
        self._record(recorder, self._forward, size, in_pieces=in_pieces)
        if isinstance(self._drafter, NextNDrafter):
            self._record(recorder, self._drafter.extend, size, in_pieces=in_pieces)

    def _capture_sampling(self, recorder: Recorder, samples: int) -> None:
        self._inputs.plan(Part(), 1, self.token_sizes[0], by_token=True)
        for drafts in range(self._drafts, -1, -1) if self.stage.is_last else ():
            self._record(recorder, self._sample, samples, 1 + drafts)
            if self._drafter and drafts:
                self._record(recorder, self._drafter.draft, samples, drafts)

    def _record(self, recorder: Recorder, phase: Callable[..., None], *sizes: int, in_pieces: bool = False) -> None:
        self._graphs[phase, sizes] = recorder.record(partial(phase, *sizes), in_pieces)

    def _run(self, phase: Callable[..., None], *sizes: int, eager: bool = False) -> None:
        if not eager and (replay := self._graphs.get((phase, sizes))):
            replay()
        else:
            phase(*sizes)

    def _graph_size(self, step: Step, size: int) -> int | None:
        """From what all ranks know alike, since a graph pads what they exchange."""
        chunks = [chunk for part in step.parts for chunk in part.chunks]
        if chunks and (not self._replays_prefill or any(chunk.images for chunk in chunks)):
            return None
        if chunks and any(map(self._reaches_far, step.parts)):
            size = max(size, self._whole_tokens + 1)
        return _padded(size, self.token_sizes) if size <= max(self.token_sizes, default=0) else None

    def _reaches_far(self, part: Part) -> bool:
        geometry = self.stage.geometry
        most = _SPARSE_PAIRS if geometry.selected_tokens else _DENSE_PAIRS
        if isinstance(geometry.attention, GroupedAttention):
            most //= -(-geometry.attention.kv_heads // self.stage.peers.group_size)
        return sum(len(chunk.tokens) * (chunk.start + chunk.end) // 2 for chunk in part.chunks) > most

    def _wanted(self, part: Part, width: int, size: int) -> torch.Tensor | None:
        """The places of the sampled tokens, if nothing reads the others' last hidden states."""
        stage, are_scored = self.stage, any(chunk.scored for chunk in part.chunks)
        if are_scored or isinstance(self._drafter, NextNDrafter) or stage.peers.groups > 1:
            return None
        if not (stage.is_last and part.chunks):
            return None
        return self._inputs.sample_places[:width, : max(1, len(part.sampled_rows()))].flatten().clamp(max=size - 1)

    def _forward(self, size: int, images: Seen = (), wanted: torch.Tensor | None = None) -> None:
        positions = self.stage.backend.buffers.positions[:size]
        columns = self._inputs.entries.columns[:size] if self._drafts else None
        hidden = self.stage.forward(self._inputs.tokens[:size], positions, images, wanted, columns)
        if hidden is not None:
            self._hidden[slice(size) if wanted is None else wanted] = hidden

    def _sample(self, samples: int, width: int, process: Process | None = None) -> None:
        """Verifies the drafts, samples one token more, and moves each row's cursor past its run."""
        inputs, entries = self._inputs, self._inputs.entries
        rows, places = inputs.sample_rows[:samples], inputs.sample_places[:width, :samples]
        positions, drafts = entries.positions[places[0]] + 1, entries.tokens[places[1:]]
        logits = self.stage.logits(self._hidden[places].flatten(0, 1))
        if self._sampler:
            self._logits[: len(logits)] = logits
            runs = self._sampler.verify(logits.unflatten(0, (width, samples)), rows, positions, drafts, process)
            self._report[:samples, 1 : 1 + width] = runs.T
            if width > 1:
                self._report[:samples, 0] = (drafts >= 0).sum(0)
        else:
            runs = inputs.tokens.new_empty(width, samples)
        self.stage.peers.broadcast(runs)  # one rank decides, so that a near tie cannot part the others from it

        last = runs[0]
        if width > 1:
            accepted = (runs[1:] >= 0).sum(0)
            positions, last = positions + accepted, runs.gather(0, accepted[None])[0]
        inputs.cursors[rows, :2] = torch.stack([positions, last], 1)
        if self._drafter:
            inputs.cursors[:, 2:].index_fill_(0, rows, -1)
            self._drafter.accept(runs)

    def _score(self, part: Part, width: int) -> Iterator[list[torch.Tensor]]:
        end = len(part.decodes) * width
        for chunk in part.chunks if self.stage.is_last else ():
            end += len(chunk.tokens)
            stop, pieces = end - 1 if chunk.following is None else end, []
            for start in range(stop - chunk.scored, stop, _SCORED_ROWS):
                places = slice(start, min(start + _SCORED_ROWS, stop))
                logits = self.stage.logits(self._hidden[places])
                if self._sampler:
                    alternatives = self._sampler.wanted[chunk.row].prompt_logprobs or 0
                    pieces.append(score(logits, self._inputs.entries.following[places], alternatives))
            yield pieces


def _results(
    report: torch.Tensor, logits: torch.Tensor, rows: int, samples: int, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of what sampling leaves: the report, and the logits by row."""
    return report[:rows], logits[: width * samples].unflatten(0, (width, samples)).transpose(0, 1)[:rows]


def _spin(finished: Callable[[], bool]) -> None:
    while not finished():
        pass


def _padded(size: int, sizes: list[int]) -> int:
    """The least of `sizes` that holds `size`, if one does."""
    bucket = bisect.bisect_left(sizes, size)
    return sizes[bucket] if bucket < len(sizes) else size
