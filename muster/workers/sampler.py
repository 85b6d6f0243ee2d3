"""Keeps each running request's sampling settings on the device, and brings sampled tokens back to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from muster.kernels.layers.interface import LOGIT_LIMIT, LayerKernels, SamplerState
from muster.workers.inputs import upload
from muster.workers.scheduling.steps import Admission, Logprobs, Run, has_penalty


def _download(values: Tensor) -> Tensor:
    """Read the result once the device has finished the step."""
    return values.to("cpu", non_blocking=True, copy=True)


class Scores:
    """The log-probabilities of `tokens` and of the best `alternatives`, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int) -> None:
        logprobs = logits.log_softmax(1).nan_to_num_(-LOGIT_LIMIT, neginf=-LOGIT_LIMIT)  # JSON has no infinity
        best = logprobs.topk(min(alternatives, logits.shape[1]))
        chosen = logprobs.gather(1, tokens[:, None].long())[:, 0]
        self._results = [_download(result) for result in (chosen, best.indices, best.values)]

    def read(self, places: slice = slice(None), alternatives: int | None = None) -> list[Logprobs]:
        return [
            Logprobs(chosen, tuple(zip(ids[:alternatives], values[:alternatives], strict=True)))
            for chosen, ids, values in zip(*(result[places].tolist() for result in self._results), strict=True)
        ]


class Sampled:
    """A step's runs on their way to the host."""

    def __init__(self, report: Tensor, logits: Tensor, alternatives: Sequence[int | None]) -> None:
        """A row of `report` is the drafts that were verified, then the run, then -1. `logits` is [rows, width, vocab].

        `alternatives` is None for a row that reports no log-probabilities.
        """
        self._report, self._alternatives, self._width = _download(report), alternatives, logits.shape[1]
        self._scores = None
        if wanted := [count for count in alternatives if count is not None]:
            tokens = report[:, 1 : 1 + self._width].flatten().clamp(min=0)
            self._scores = Scores(logits.flatten(0, 1), tokens, max(wanted))

    def read(self) -> list[Run]:
        runs, width = [], self._width
        for place, (line, count) in enumerate(zip(self._report.tolist(), self._alternatives, strict=True)):
            tokens, logprobs = [token for token in line[1 : 1 + width] if token >= 0], []
            if self._scores and count is not None:
                logprobs = self._scores.read(slice(place * width, place * width + len(tokens)), count)
            runs.append(Run(tokens, line[0] if width > 1 else 0, logprobs))
        return runs


class Sampler:
    def __init__(self, rows: int, vocab: int, kernels: LayerKernels, device: torch.device) -> None:
        """A row that was never admitted is greedy, and the last never is."""
        self._kernels, self._vocab = kernels, vocab
        self._state = SamplerState(
            torch.zeros(rows, 5, dtype=torch.float32, device=device),
            torch.zeros(rows, 3, dtype=torch.int64, device=device),
            torch.empty(rows, vocab, dtype=torch.int32, device=device),
        )
        self._floats, self._integers = np.zeros((rows, 5), np.float32), np.zeros((rows, 3), np.int64)
        self.alternatives: list[int | None] = [None] * rows  # each row's `Sampling.logprobs`

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            row, wanted = admission.row, admission.sampling
            penalties = wanted.presence_penalty, wanted.frequency_penalty, wanted.repetition_penalty
            self._floats[row] = wanted.temperature, wanted.top_p, *penalties
            self._integers[row] = wanted.seed, min(wanted.top_k or self._vocab, self._vocab), has_penalty(wanted)
            self.alternatives[row] = wanted.logprobs
            if has_penalty(wanted):
                seen = 2 * np.bincount(np.array(admission.generated, np.int64), minlength=self._vocab).astype(np.int32)
                seen[admission.prompt] |= 1
                upload(seen, self._state.seen[row])
        upload(self._floats, self._state.floats)
        upload(self._integers, self._state.integers)

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        return self._kernels.sample(logits, rows, positions, self._state)

    def verify(self, logits: Tensor, rows: Tensor, positions: Tensor, drafts: Tensor) -> Tensor:
        """Samples [width, rows] tokens from [width, rows, vocab], with -1 after the first that is not the draft.

        Each is drawn as if it had a step of its own, with its position's noise and the penalties of the run before it.
        So drafts decide how many tokens come out, and never which.
        """
        spare = len(self.alternatives) - 1  # takes the samples that follow a rejection
        runs = [self.sample(logits[0], rows, positions)]
        for column, draft in enumerate(drafts, 1):
            going = (runs[-1] == draft) & (runs[-1] >= 0)
            runs.append(self.sample(logits[column], rows.where(going, spare), positions + column).where(going, -1))
        return torch.stack(runs) if len(runs) > 1 else runs[0][None]
