"""Keeps each running request's sampling settings on the device, and brings sampled tokens back to the host."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from muster.kernels.layers.interface import LayerKernels, SamplerState
from muster.kernels.transfer import download, upload
from muster.protocol.requests import NOT_FINITE, Sampling
from muster.workers.sampling.grammars import Grammars
from muster.workers.sampling.logprobs import StepLogprobs
from muster.workers.sampling.processors import Process, Processors
from muster.workers.scheduling.steps import Admission, Run, has_penalty


class Sampled:
    """A step's runs on their way to the host."""

    def __init__(self, report: Tensor, logits: Tensor, logprobs: StepLogprobs | None) -> None:
        self._report, self._logprobs = download(report), logprobs
        self._sums = download(logits.sum(2))  # finite only if every logit is
        self.failures: dict[int, str] = {}  # by place

    def read(self) -> list[Run]:
        runs = []
        for place, (line, sums) in enumerate(zip(self._report.tolist(), self._sums.tolist(), strict=True)):
            tokens = [token for token in line[1 : 1 + len(sums)] if token >= 0]
            logprobs = self._logprobs.read(place, len(tokens)) if self._logprobs else []
            failure = self.failures.get(place) if math.isfinite(sum(sums[: len(tokens)])) else NOT_FINITE
            runs.append(Run(tokens, line[0] if len(sums) > 1 else 0, logprobs, failure))
        return runs


class Sampler:
    def __init__(self, rows: int, vocab: int, kernels: LayerKernels, device: torch.device, grammars: Grammars) -> None:
        """A row that was never admitted is greedy, and the last never is."""
        self._kernels, self._vocab = kernels, vocab
        self._state = SamplerState(
            torch.zeros(rows, 5, dtype=torch.float32, device=device),
            torch.zeros(rows, 3, dtype=torch.int64, device=device),
            torch.empty(rows, vocab, dtype=torch.int32, device=device),
        )
        self._floats, self._integers = np.zeros((rows, 5), np.float32), np.zeros((rows, 3), np.int64)
        self.wanted = [Sampling(max_tokens=1)] * rows
        self.processors = Processors(grammars, self._state)

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            row, wanted = admission.row, admission.sampling
            penalties = wanted.presence_penalty, wanted.frequency_penalty, wanted.repetition_penalty
            self._floats[row] = wanted.temperature, wanted.top_p, *penalties
            self._integers[row] = wanted.seed, min(wanted.top_k or self._vocab, self._vocab), has_penalty(wanted)
            self.wanted[row] = wanted
            if has_penalty(wanted):
                seen = 2 * np.bincount(np.array(admission.generated, np.int64), minlength=self._vocab).astype(np.int32)
                seen[admission.prompt] |= 1
                upload(seen, self._state.seen[row])
        upload(self._floats, self._state.floats)
        upload(self._integers, self._state.integers)
        self.processors.admit(admissions)

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        return self._kernels.sample(logits, rows, positions, self._state)

    def report(self, report: Tensor, logits: Tensor, rows: Sequence[int]) -> Sampled:
        """A row of `report` counts the verified drafts, then has the run, then -1. `logits`: [rows, width, vocab]."""
        wanted, adjusted = [self.wanted[row] for row in rows], self.processors.take_adjusted()
        if all(one.logprobs is None for one in wanted):
            return Sampled(report, logits, None)
        tokens = report[:, 1 : 1 + logits.shape[1]].clamp(min=0)
        return Sampled(report, logits, StepLogprobs(logits, adjusted, tokens, wanted))

    def verify(
        self, logits: Tensor, rows: Tensor, positions: Tensor, drafts: Tensor, process: Process | None = None
    ) -> Tensor:
        """Samples [width, rows] tokens from [width, rows, vocab], with -1 after the first that is not the draft.

        Each is drawn as if it had a step of its own, with its position's noise and the penalties of the run before it.
        So drafts decide how many tokens come out, and never which.
        """
        spare = len(self.wanted) - 1  # takes the samples that follow a rejection

        def draw(column: int, rows: Tensor, positions: Tensor) -> Tensor:
            if process:
                process(column, logits[column], positions)
            return self.sample(logits[column], rows, positions)

        runs = [draw(0, rows, positions)]
        for column, draft in enumerate(drafts, 1):
            going = (runs[-1] == draft) & (runs[-1] >= 0)
            runs.append(draw(column, rows.where(going, spare), positions + column).where(going, -1))
        return torch.stack(runs) if len(runs) > 1 else runs[0][None]
