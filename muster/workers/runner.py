"""Turns steps into work on a rank's device. On a GPU it only queues that work, and never waits for it."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS
from muster.kernels.attention.interface import Batch, Span
from muster.workers.graphs import Recorder
from muster.workers.models.stage import Stage
from muster.workers.sampler import Sampled, Sampler, upload
from muster.workers.scheduling.steps import LAST_SAMPLED, Step


class _Inputs(NamedTuple):
    """A step's numbers, which reach the device in one copy."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    rows: Tensor
    # One for each token that is sampled:
    sample_at: Tensor  # its place among the step's tokens
    sample_rows: Tensor
    sample_positions: Tensor


class _Samples(NamedTuple):
    tokens: Tensor
    logits: Tensor


@dataclass(frozen=True)
class Launched:
    replayed: bool
    sampled: Sampled | None  # on the rank that samples, if the step yields tokens
    event: torch.cuda.Event | None

    def finished(self) -> bool:
        return self.event is None or self.event.query()


class Runner:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.samples = stage.is_last and stage.peers.tp_rank == 0
        self.graph_sizes: list[int] = []
        self._graphs: dict[int, tuple[Callable[[], None], _Samples | None]] = {}
        self._spare_row = stage.limits.max_requests  # takes the samples of padding
        self._sampler = (
            Sampler(self._spare_row + 1, stage.geometry.vocab, stage.kernels, stage.device) if self.samples else None
        )
        self._page_table = np.zeros(stage.backend.buffers.page_table.shape, np.int32)  # the host's copy
        self._last_sampled = torch.zeros(self._spare_row + 1, dtype=torch.int32, device=stage.device)
        self._staging = self._last_sampled.new_empty(len(_Inputs._fields) * _aligned(stage.limits.max_tokens))

    @torch.no_grad()
    def launch(self, step: Step) -> Launched:
        if step.pages:
            self._map_pages(step.pages)
        if step.admissions and self._sampler:
            self._sampler.admit(step.admissions)

        decodes = len(step.tokens) == len(step.spans)
        bucket = bisect.bisect_left(self.graph_sizes, len(step.tokens))
        replayed = decodes and bucket < len(self.graph_sizes)
        if replayed:
            size = self.graph_sizes[bucket]
            self._plan(step, size, size)
            replay, samples = self._graphs[size]
            replay()
        else:
            samples = self._compute(self._plan(step, len(step.tokens), len(step.sampled)))

        sampled = event = None
        if self._sampler and samples and step.sampled:
            sampled = self._sampler.fetch(*samples, [step.spans[span][0] for span in step.sampled])
        if self.stage.device.type == "cuda":
            event = torch.cuda.Event()
            event.record()
        return Launched(replayed, sampled, event)

    @torch.no_grad()
    def capture(self, sizes: list[int], recorder: Recorder, on_captured: Callable[[], None] = lambda: None) -> None:
        """Records a whole decode step for each batch size."""
        for size in sorted(sizes, reverse=True):  # the smaller ones then fit in the memory of the largest
            self._graphs[size] = recorder.record(partial(self._compute, self._plan(Step(), size, size)))
            on_captured()
        self.graph_sizes = sorted(self._graphs)

    def _map_pages(self, entries: list[tuple[int, int, int]]) -> None:
        changes = np.array(entries, np.int64)
        self._page_table[changes[:, 0], changes[:, 1]] = changes[:, 2]
        table = self.stage.backend.buffers.page_table
        rows, indices, pages = upload(changes, table.new_empty(changes.shape, dtype=torch.int64)).T
        table[rows, indices] = pages.int()

    def _plan(self, step: Step, size: int, samples: int) -> _Inputs:
        """Stages the step, padded to `size` tokens and `samples` samples. Equal sizes get the same addresses."""
        span_rows, counts, contexts = np.array(step.spans, np.int32).reshape(-1, 3).T
        ends, count, sampled = counts.cumsum(), len(step.tokens), step.sampled
        rows = span_rows.repeat(counts)
        positions = np.arange(count) + (contexts - ends).repeat(counts)
        slots = self._page_table[rows, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS

        host = np.empty((len(_Inputs._fields), _aligned(size)), np.int32)
        host.T[:] = 0, -1, -1, 0, 0, self._spare_row, 0
        host[:4, :count] = step.tokens, positions, slots, rows
        host[4:, : len(sampled)] = ends[sampled] - 1, span_rows[sampled], contexts[sampled]
        staged = upload(host, self._staging[: host.size].view(host.shape))
        inputs = _Inputs(*staged[:4, :size], *staged[4:, :samples])

        spans = lengths = None
        if count == len(step.spans):
            lengths = (*contexts.tolist(), *[0] * (size - count))
        else:
            spans = tuple(Span(*span) for span in step.spans)
        backend = self.stage.backend
        backend.plan(Batch(inputs.positions, inputs.slots, inputs.rows, backend.buffers.page_table, spans, lengths))
        return inputs

    def _compute(self, inputs: _Inputs) -> _Samples | None:
        stage, tokens = self.stage, inputs.tokens
        feeds_itself = stage.is_first and stage.is_last
        if feeds_itself:
            tokens = torch.where(tokens == LAST_SAMPLED, self._last_sampled.index_select(0, inputs.rows), tokens)
        hidden = stage.forward(tokens, inputs.positions)
        if hidden is None or not len(inputs.sample_at):
            return None

        logits = stage.logits(hidden.index_select(0, inputs.sample_at))
        if self._sampler:
            sampled = self._sampler.sample(logits, inputs.sample_rows, inputs.sample_positions)
        else:
            sampled = torch.empty_like(inputs.sample_rows)
        if feeds_itself:  # one rank decides, so that a near tie cannot part the others from it
            self._last_sampled[inputs.sample_rows] = stage.peers.broadcast(sampled)
        return _Samples(sampled, logits) if self._sampler else None


def _aligned(count: int) -> int:
    """Triton compiles a kernel again for an int32 pointer that is not on a 16-byte boundary."""
    return -(-count // 4) * 4
