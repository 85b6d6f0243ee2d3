"""Guesses at a request's next tokens, made on the last stage. They only launch kernels, so graphs can hold them.

There, every rank of an attention group makes the same drafts, from the same tokens and the same gathered logits.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from muster.kernels.transfer import upload
from muster.workers.engine.inputs import Inputs
from muster.workers.models.stage import Stage
from muster.workers.models.stream_stage import StreamStage
from muster.workers.scheduling.steps import Admission


class Drafter(Protocol):
    def admit(self, admissions: Sequence[Admission]) -> None: ...

    def accept(self, runs: Tensor) -> None:
        """Takes [width, samples]: each sampled row's new tokens, then -1."""

    def draft(self, samples: int, count: int) -> None:
        """Writes `count` drafts into the cursor of each sampled row."""


class NgramDrafter:
    """Proposes what followed an earlier occurrence of a request's last few tokens."""

    def __init__(self, stage: Stage, inputs: Inputs, shortest: int, longest: int) -> None:
        self._kernels, self._inputs, self._lengths = stage.kernels, inputs, range(shortest, longest + 1)
        self._text = inputs.tokens.new_zeros(inputs.spare_row + 1, stage.limits.max_context)

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            text = np.array(admission.prompt + admission.generated, np.int32)
            upload(text, self._text[admission.row, : len(text)])

    def accept(self, runs: Tensor) -> None:
        inputs, (width, samples) = self._inputs, runs.shape
        first = inputs.entries.positions[inputs.sample_places[0, :samples]]
        positions = first + torch.arange(1, width + 1, device=runs.device)[:, None]
        self._text[inputs.sample_rows[:samples], positions.clamp_(max=self._text.shape[1] - 1)] = runs

    def draft(self, samples: int, count: int) -> None:
        rows, cursors = self._inputs.sample_rows[:samples], self._inputs.cursors
        ends = cursors[rows, 0].clamp_(max=self._text.shape[1] - 1)
        cursors[rows, 2 : 2 + count] = self._kernels.look_up(self._text, rows, ends, self._lengths, count)


class NextNDrafter:
    """Runs the checkpoint's NextN layer. At each position it joins the model's hidden state to the next token."""

    def __init__(self, stage: Stage, inputs: Inputs, hidden: Tensor) -> None:
        """`hidden` holds the model's hidden states for the step, until `extend` puts the layer's in their place."""
        self._stage, self._inputs, self._hidden = stage, inputs, hidden
        self._last_places = torch.zeros_like(inputs.sample_rows)

    def admit(self, admissions: Sequence[Admission]) -> None:
        """All that it knows of a request is in the cache."""

    def accept(self, runs: Tensor) -> None:
        width, samples = runs.shape
        places = self._inputs.sample_places[:width, :samples]
        self._inputs.entries.following[places] = runs.clamp(min=0).long()
        self._last_places[:samples] = places[0] + (runs[1:] >= 0).sum(0)

    def extend(self, size: int) -> None:
        """Caches the layer's rows for the whole step, now that the token after each is known."""
        hidden, positions = self._hidden[:size], self._stage.backend.buffers.positions[:size]
        hidden.copy_(self._stage.nextn(self._inputs.entries.following[:size], hidden, positions))

    def draft(self, samples: int, count: int) -> None:
        stage, inputs = self._stage, self._inputs
        hidden = self._hidden[self._last_places[:samples]]
        for depth in range(count):
            if depth:
                inputs.plan_draft(samples, depth)
                hidden = stage.nextn(inputs.tokens[:samples], hidden, stage.backend.buffers.positions[:samples])
            inputs.cursors[inputs.sample_rows[:samples], 2 + depth] = stage.logits(hidden).argmax(1)


class DSparkDrafter:
    """Runs the checkpoint's DSpark layers, which guess a block of tokens in one pass."""

    def __init__(self, stage: StreamStage, inputs: Inputs) -> None:
        self._stage, self._inputs = stage, inputs

    def admit(self, admissions: Sequence[Admission]) -> None:
        """All that it knows of a request is in the cache."""

    def accept(self, runs: Tensor) -> None:
        """The model's own pass has cached that."""

    def draft(self, samples: int, count: int) -> None:
        rows, cursors = self._inputs.sample_rows[:samples], self._inputs.cursors
        is_real = rows != self._inputs.spare_row
        starts, last = cursors[rows, 0].where(is_real, -1), cursors[rows, 1].clamp(min=0)
        guesses = self._stage.dspark(rows * is_real, starts, last, count)
        cursors[rows, 2 : 2 + guesses.shape[1]] = guesses
