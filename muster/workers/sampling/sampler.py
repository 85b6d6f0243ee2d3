"""Keeps each running request's sampling settings on the device, and brings sampled tokens back to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from muster.kernels.layers.interface import LOGIT_LIMIT, LayerKernels, SamplerState
from muster.workers.engine.inputs import download, upload
from muster.workers.sampling.grammars import Grammars
from muster.workers.sampling.processors import Process, Processors
from muster.workers.scheduling.steps import Admission, Logprobs, Run, has_penalty


def _logprobs(logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor, Tensor]:
    """Those of `tokens`, then the ids of the best `alternatives`, then theirs."""
    logprobs = logits.log_softmax(1).nan_to_num_(-LOGIT_LIMIT, neginf=-LOGIT_LIMIT)  # JSON has no infinity
    best = logprobs.topk(min(alternatives, logits.shape[1]))
    return logprobs.gather(1, tokens[:, None].long())[:, 0], best.indices, best.values


def score(logits: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """Rows of `Token.scores` for tokens of a prompt, on their way to the host."""
    chosen, ids, values = _logprobs(logits, tokens, alternatives)
    ranks = 1 + (logits > logits.gather(1, tokens[:, None])).sum(1)
    return download(torch.column_stack([chosen, ranks.float(), ids.float(), values]))


class Sampled:
    """A step's runs on their way to the host."""

    def __init__(self, report: Tensor, logits: Tensor, alternatives: Sequence[int | None]) -> None:
        """A row of `report` is the drafts that were verified, then the run, then -1. `logits` is [rows, width, vocab].

        `alternatives` is None for a row that reports no log-probabilities.
        """
        self._report, self._alternatives, self._width = download(report), alternatives, logits.shape[1]
        self._scores: list[Tensor] = []
        self.failures: dict[int, str] = {}  # by place
        if wanted := [count for count in alternatives if count is not None]:
            tokens = report[:, 1 : 1 + self._width].flatten().clamp(min=0)
            self._scores = list(map(download, _logprobs(logits.flatten(0, 1), tokens, max(wanted))))

    def read(self) -> list[Run]:
        runs, width = [], self._width
        for place, (line, count) in enumerate(zip(self._report.tolist(), self._alternatives, strict=True)):
            tokens, logprobs = [token for token in line[1 : 1 + width] if token >= 0], []
            if self._scores and count is not None:
                own = (scores[place * width : place * width + len(tokens)].tolist() for scores in self._scores)
                logprobs = [
                    Logprobs(chosen, tuple(zip(ids[:count], values[:count], strict=True)))
                    for chosen, ids, values in zip(*own, strict=True)
                ]
            runs.append(Run(tokens, line[0] if width > 1 else 0, logprobs, self.failures.get(place)))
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
        self.alternatives: list[int | None] = [None] * rows  # each row's `Sampling.logprobs`
        self.prompt_alternatives = [0] * rows
        self.processors = Processors(grammars, self._state)

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            row, wanted = admission.row, admission.sampling
            penalties = wanted.presence_penalty, wanted.frequency_penalty, wanted.repetition_penalty
            self._floats[row] = wanted.temperature, wanted.top_p, *penalties
            self._integers[row] = wanted.seed, min(wanted.top_k or self._vocab, self._vocab), has_penalty(wanted)
            self.alternatives[row], self.prompt_alternatives[row] = wanted.logprobs, wanted.prompt_logprobs or 0
            if has_penalty(wanted):
                seen = 2 * np.bincount(np.array(admission.generated, np.int64), minlength=self._vocab).astype(np.int32)
                seen[admission.prompt] |= 1
                upload(seen, self._state.seen[row])
        upload(self._floats, self._state.floats)
        upload(self._integers, self._state.integers)
        self.processors.admit(admissions)

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        return self._kernels.sample(logits, rows, positions, self._state)

    def verify(
        self, logits: Tensor, rows: Tensor, positions: Tensor, drafts: Tensor, process: Process | None = None
    ) -> Tensor:
        """Samples [width, rows] tokens from [width, rows, vocab], with -1 after the first that is not the draft.

        Each is drawn as if it had a step of its own, with its position's noise and the penalties of the run before it.
        So drafts decide how many tokens come out, and never which.
        """
        spare = len(self.alternatives) - 1  # takes the samples that follow a rejection

        def draw(column: int, rows: Tensor, positions: Tensor) -> Tensor:
            if process:
                process(column, logits[column], positions)
            return self.sample(logits[column], rows, positions)

        runs = [draw(0, rows, positions)]
        for column, draft in enumerate(drafts, 1):
            going = (runs[-1] == draft) & (runs[-1] >= 0)
            runs.append(draw(column, rows.where(going, spare), positions + column).where(going, -1))
        return torch.stack(runs) if len(runs) > 1 else runs[0][None]
