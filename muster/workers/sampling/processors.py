"""Changes to the logits that few requests ask for: a grammar, `logit_bias`, `min_tokens` and `min_p`.

A step with such a request samples eagerly, behind its forward pass. So the graphs of all other steps hold none of this.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from muster.kernels.layers.interface import GREEDY_BELOW, SamplerState
from muster.kernels.layers.reference import penalize
from muster.kernels.transfer import uploaded
from muster.workers.sampling.grammars import Grammars
from muster.workers.sampling.masks import Masks, Wait
from muster.workers.scheduling.steps import Admission, has_processor

# Takes a column's number, its logits [rows, vocab], which it changes, and the position that each row samples.
Process = Callable[[int, Tensor, Tensor], None]

_EARLY_STOP = -1e20  # finite, so that a grammar that allows nothing else can still end


class Processors:
    def __init__(self, grammars: Grammars, state: SamplerState) -> None:
        self._state, self._device = state, state.seen.device
        self.masks = Masks(grammars, state.seen.shape[1], self._device)
        self._biases: dict[int, np.ndarray] = {}  # by row, [entries, 3]: a token, its bias, the position where it ends
        self._gaps: dict[int, float] = {}  # by row, how far below the best logit `min_p` reaches
        self._reported: set[int] = set()  # rows whose log-probabilities show these changes, and their penalties
        self._adjusted: list[Tensor] = []  # by column

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            row, wanted = admission.row, admission.sampling
            self.masks.admit(admission)
            self._biases.pop(row, None)
            self._gaps.pop(row, None)
            self._reported.discard(row)
            if wanted.logprobs_of != "model" and has_processor(wanted):
                self._reported.add(row)
            entries = [(token, bias, math.inf) for token, bias in wanted.logit_bias]
            if wanted.min_tokens:
                entries += [
                    (token, _EARLY_STOP, len(admission.prompt) + wanted.min_tokens) for token in wanted.stop_ids
                ]
            if entries:
                self._biases[row] = np.array(entries, np.float64)
            if wanted.min_p and wanted.temperature >= GREEDY_BELOW:
                self._gaps[row] = -wanted.temperature * math.log(wanted.min_p)

    def prepare(self, rows: Sequence[int], width: int, wait: Wait) -> Process:
        """For a step that samples for `rows`."""
        steps = [self._bias(rows), self._mask(rows, width, wait), self._keep(rows), self._min_p(rows)]

        def process(column: int, logits: Tensor, positions: Tensor) -> None:
            for step in filter(None, steps):
                step(column, logits[: len(rows)], positions)

        return process

    def take_adjusted(self) -> Tensor | None:
        """[rows, width, vocab]: the last step's logits with penalties and all but `min_p`, if a row reports those."""
        columns, self._adjusted = self._adjusted, []
        return torch.stack(columns, 1) if columns else None

    def _bias(self, rows: Sequence[int]) -> Process | None:
        own = {place: self._biases[row] for place, row in enumerate(rows) if row in self._biases}
        if not own:
            return None
        places = np.repeat(list(own), [len(entries) for entries in own.values()])
        table = uploaded(np.column_stack([places, np.concatenate(list(own.values()))]), self._device)
        at, tokens, biases, ends = table[:, 0].long(), table[:, 1].long(), table[:, 2].float(), table[:, 3]

        def add(column: int, logits: Tensor, positions: Tensor) -> None:
            logits.view(-1).index_add_(0, at * logits.shape[1] + tokens, biases * (positions[at] < ends))

        return add

    def _mask(self, rows: Sequence[int], width: int, wait: Wait) -> Process | None:
        if (forbidden := self.masks.forbidden(rows, width, wait)) is None:
            return None

        def mask(column: int, logits: Tensor, positions: Tensor) -> None:
            logits.masked_fill_(forbidden[column], -torch.inf)

        return mask

    def _keep(self, rows: Sequence[int]) -> Process | None:
        if self._reported.isdisjoint(rows):
            return None
        at = uploaded(np.array(rows, np.int64), self._device)
        return lambda column, logits, positions: self._adjusted.append(self._penalized(logits, at))

    def _penalized(self, logits: Tensor, rows: Tensor) -> Tensor:
        return penalize(logits, self._state.seen[rows], *self._state.floats[rows, 2:].split(1, 1))

    def _min_p(self, rows: Sequence[int]) -> Process | None:
        if self._gaps.keys().isdisjoint(rows):
            return None
        gaps = uploaded(np.array([[self._gaps.get(row, math.inf)] for row in rows], np.float32), self._device)
        at = uploaded(np.array(rows, np.int64), self._device)

        def drop(column: int, logits: Tensor, positions: Tensor) -> None:
            values = self._penalized(logits, at)
            logits.masked_fill_(values < values.amax(1, keepdim=True) - gaps, -torch.inf)

        return drop
