"""Which tokens each constrained request may sample next.

The host makes a step's masks together, while its forward pass runs. If that takes long, each of those requests has its
masks made aside, on other threads, until they prove quick. The scheduler leaves it out of the steps that come too soon.
"""

import functools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from muster.kernels.transfer import download, uploaded
from muster.workers.sampling.grammars import Build, Grammars
from muster.workers.scheduling.steps import Admission, Allowance

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

Wait = Callable[[Callable[[], bool]], None]  # for the device, until the answer is true

_MOST_THREADS = 8
_SLOW_STEP_S = 0.01  # for all the masks of a step
_SLOW_MASK_S = 0.002  # of processor time, for one request's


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


@dataclass(eq=False, slots=True)
class _Row:
    admission: int
    build: Build
    matcher: "LLMatcher"
    tokens: list[int]  # that it has written
    taken: int = 0  # of those, by the matcher
    drafts: Sequence[int] = ()
    unread: tuple[_Drawn, int] | None = None  # its last run, which `tokens` lacks, and its place there
    samples: int = 0  # the steps that have sampled for it
    masks: np.ndarray | None = None  # [columns, words] for its next step, if they were made ahead
    job: Future[None] | None = None  # that makes them
    is_slow: bool = False  # its last mask that was made aside
    owed: int = 1  # quick masks to make aside, before they are made in the steps
    penalty: int = 1  # what it owes after the next slow step

    def read(self) -> None:
        if self.unread:
            (drawn, place), self.unread = self.unread, None
            run, self.drafts = drawn.lines[place]
            self.tokens += run


class Masks:
    def __init__(self, grammars: Grammars, vocab: int, device: torch.device) -> None:
        self._grammars, self._vocab, self._device = grammars, vocab, device
        self._words = -(-vocab // 32)
        self._rows: dict[int, _Row] = {}
        self._aside: set[_Row] = set()  # that the scheduler holds back
        self._allowances: list[Allowance] = []
        self._cores = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        # By `is_slow`, so that a quick mask does not queue behind slow ones.
        self._fast_lane, self._slow_lane = (ThreadPoolExecutor(max(1, self._cores // 2), "masks") for _ in range(2))

    @property
    def busy(self) -> bool:
        return bool(self._aside or self._allowances)

    def admit(self, admission: Admission) -> None:
        if old := self._rows.pop(admission.row, None):
            self._aside.discard(old)
            if old.job:
                old.job.cancel()
        if grammar := admission.sampling.grammar:
            build, tokens = self._grammars.build(grammar), list(admission.generated)
            masks = None if tokens else build.first_mask[None, : self._words]
            self._rows[admission.row] = _Row(admission.number, build, build.start.deep_copy(), tokens, masks=masks)

    def allowances(self) -> list[Allowance]:
        """Starts the masks that can now be made aside, and returns what the scheduler has yet to hear."""
        for row in list(self._aside):
            if row.job is None and (row.unread is None or row.unread[0].arrived()):
                row.read()
                lane = self._slow_lane if row.is_slow else self._fast_lane
                row.job = lane.submit(self._make_aside, row)
            elif row.job and row.job.done():
                self._collect(row)
        news, self._allowances = self._allowances, []
        return news

    def forbidden(self, rows: Sequence[int], width: int, wait: Wait) -> Tensor | None:
        """bool [width, rows, vocab], or None if no row has a grammar. It waits for the rows' last tokens.

        A column after the first takes the drafts before it as written. Past an illegal draft nothing is forbidden, as
        no sample can equal that draft.
        """
        if not (own := self._by_place(rows)):
            return None
        words = np.full((width, len(rows), self._words), -1, np.int32)
        unmade = {}
        for place, row in own.items():
            if row.job:  # the step was on its way when the row was put aside
                self._collect(row)
            if row.unread:
                wait(row.unread[0].arrived)
                row.read()
            if row.masks is None:
                unmade[place] = row
            else:
                words[: len(row.masks), place], row.masks = row.masks[:width], None

        began = time.monotonic()
        self._make(unmade, words)
        was_slow = time.monotonic() - began > _SLOW_STEP_S
        for row in unmade.values():
            if was_slow:
                row.owed, row.penalty = row.penalty, 2 * row.penalty
                self._allowances.append(Allowance(row.admission, row.samples + 1))
            elif row.penalty > 1:
                row.penalty -= 1

        packed = uploaded(words.view(np.uint8), self._device)
        return (packed[..., None] & self._bits).flatten(2)[..., : self._vocab] == 0

    def note(self, rows: Sequence[int], runs: Tensor, drafts: Tensor) -> dict[int, str]:
        """Takes what the step leaves for each row. Returns, by place, why a grammar could not be followed."""
        if own := self._by_place(rows):
            drawn = _Drawn(runs, drafts)
            for place, row in own.items():
                row.unread = drawn, place
                row.samples += 1
                if row.owed:
                    self._aside.add(row)
        return {
            place: f"the grammar could not be followed to its end: {row.matcher.get_error()[:500]}"
            for place, row in own.items()
            if row.matcher.is_error()
        }

    def _by_place(self, rows: Sequence[int]) -> dict[int, _Row]:
        return {place: self._rows[row] for place, row in enumerate(rows) if row in self._rows}

    def _collect(self, row: _Row) -> None:
        assert row.job
        row.job.result()
        row.job = None
        self._aside.remove(row)
        if not row.is_slow:
            row.owed -= 1
        self._allowances.append(Allowance(row.admission, row.samples + 1 if row.owed else None))

    def _make_aside(self, row: _Row) -> None:
        words = np.full((1 + len(row.drafts), 1, self._words), -1, np.int32)
        with row.build.lock:
            began = time.thread_time()
            self._make({0: row}, words)
        row.masks, row.is_slow = words[:, 0], time.thread_time() - began > _SLOW_MASK_S

    def _make(self, rows: dict[int, _Row], words: np.ndarray) -> None:
        """A matcher may fail for what others did to its lexer. So a request fails only on a build of its own."""
        self._fill(rows, words)
        for place, row in rows.items():
            if row.matcher.is_error():
                self._grammars.discard(row.build)
                row.build = self._grammars.compile(row.build.grammar)
                row.matcher, row.taken, words[:, place] = row.build.start, 0, -1
                self._fill({place: row}, words)

    def _fill(self, rows: dict[int, _Row], words: np.ndarray) -> None:
        from llguidance.numpy import fill_next_token_bitmask_par

        for row in rows.values():
            row.matcher.consume_tokens(row.tokens[row.taken :])
            row.taken = len(row.tokens)
        going = [(row.matcher, place) for place, row in rows.items()]
        drafted: dict[int, int] = {}
        for column in range(len(words)):
            if column:
                before = column - 1
                going = [(one, at) for one, at in going if _takes(one, rows[at].drafts[before:], words[before, at])]
                drafted |= {place: column for _, place in going}
            if going:
                fill_next_token_bitmask_par(self._threads, going, words[column])
        for place, count in drafted.items():
            rows[place].matcher.rollback(count)

    @functools.cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(self._cores)

    @functools.cached_property
    def _bits(self) -> Tensor:
        return uploaded(1 << np.arange(8, dtype=np.uint8), self._device)


def _takes(matcher: "LLMatcher", drafts: Sequence[int], mask: np.ndarray) -> bool:
    """Whether `mask` allows the first draft, and the matcher has moved past it."""
    if not drafts or (draft := drafts[0]) < 0 or matcher.is_stopped():
        return False
    return bool(mask[draft // 32] >> draft % 32 & 1) and matcher.consume_token(draft)
