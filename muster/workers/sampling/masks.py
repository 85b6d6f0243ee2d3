"""Which tokens each constrained request may sample next. The host works that out while the forward pass runs."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from muster.workers.engine.inputs import download, uploaded
from muster.workers.sampling.grammars import Grammars
from muster.workers.scheduling.steps import Admission

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

Wait = Callable[[Callable[[], bool]], None]  # for the device, until the answer is true

_MOST_THREADS = 8


class _Drawn:
    """A step's runs, and the drafts that follow each, on their way to the host."""

    def __init__(self, runs: Tensor, drafts: Tensor) -> None:
        self._results = download(runs), download(drafts)
        self._event = torch.cuda.Event() if runs.is_cuda else None
        if self._event:
            self._event.record()

    def arrived(self) -> bool:
        return not self._event or self._event.query()

    @functools.cached_property
    def lines(self) -> list[tuple[list[int], list[int]]]:
        runs, drafts = (result.tolist() for result in self._results)
        return [([token for token in run if token >= 0], own) for run, own in zip(runs, drafts, strict=True)]


@dataclass(slots=True)
class _Row:
    matcher: "LLMatcher"
    unread: tuple[_Drawn, int] | None = None  # its last run, which the matcher has yet to take, and its place there


class Masks:
    def __init__(self, grammars: Grammars, vocab: int, device: torch.device) -> None:
        self._grammars, self._vocab, self._device = grammars, vocab, device
        self._rows: dict[int, _Row] = {}

    def admit(self, admission: Admission) -> None:
        self._rows.pop(admission.row, None)
        if grammar := admission.sampling.grammar:
            row = self._rows[admission.row] = _Row(self._grammars.matcher(grammar))
            row.matcher.consume_tokens(admission.generated)

    def forbidden(self, rows: Sequence[int], width: int, wait: Wait) -> Tensor | None:
        """bool [width, rows, vocab], or None if no row has a grammar. It waits for the rows' last tokens.

        A column after the first takes the drafts before it as written. Past an illegal draft nothing is forbidden, as
        no sample can equal that draft.
        """
        if not (own := self._by_place(rows)):
            return None
        from llguidance.numpy import fill_next_token_bitmask_par

        drafts = {place: self._catch_up(row, wait) for place, row in own.items()}
        words = np.full((width, len(rows), -(-self._vocab // 32)), -1, np.int32)
        going = [(row.matcher, place) for place, row in own.items()]
        taken: dict[int, int] = {}
        for column in range(width):
            if column:
                going = [(one, at) for one, at in going if _takes(one, drafts[at][column - 1 : column])]
                taken |= {place: column for _, place in going}
            if going:
                fill_next_token_bitmask_par(self._threads, going, words[column])
        for place, count in taken.items():
            own[place].matcher.rollback(count)

        packed = uploaded(words.view(np.uint8), self._device)
        return (packed[..., None] & self._bits).flatten(2)[..., : self._vocab] == 0

    def note(self, rows: Sequence[int], runs: Tensor, drafts: Tensor) -> dict[int, str]:
        """Takes what the step leaves for each row. Returns, by place, why a grammar could not be followed."""
        if own := self._by_place(rows):
            drawn = _Drawn(runs, drafts)
            for place, row in own.items():
                row.unread = drawn, place
        return {
            place: f"the grammar could not be followed to its end: {row.matcher.get_error()[:500]}"
            for place, row in own.items()
            if row.matcher.is_error()
        }

    def _by_place(self, rows: Sequence[int]) -> dict[int, _Row]:
        return {place: self._rows[row] for place, row in enumerate(rows) if row in self._rows}

    def _catch_up(self, row: _Row, wait: Wait) -> list[int]:
        """Returns its drafts."""
        if row.unread is None:
            return []
        (drawn, place), row.unread = row.unread, None
        wait(drawn.arrived)
        run, drafts = drawn.lines[place]
        row.matcher.consume_tokens(run)
        return drafts

    @functools.cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))))

    @functools.cached_property
    def _bits(self) -> Tensor:
        return uploaded(1 << np.arange(8, dtype=np.uint8), self._device)


def _takes(matcher: "LLMatcher", draft: list[int]) -> bool:
    """Whether there is a draft, and the matcher has moved past it."""
    return bool(draft) and draft[0] >= 0 and not matcher.is_stopped() and matcher.try_consume_tokens(draft) == 1
