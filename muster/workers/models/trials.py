"""Drafts over a state that cannot take a token back.

A decode runs on a copy of its row, and its inputs are kept. The request's next decode first moves the row itself past
those of them that were accepted, which its own position shows. The host need not know, so graphs can hold this.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from muster.kernels.layers.interface import Runs


class Trial(NamedTuple):
    """What each layer does in one step. What concerns no decode goes to a spare row."""

    accepted: Runs  # of the kept inputs of `rows`, one row after the other
    rows: Tensor  # for each run of the step
    copies: Tensor  # the rows on which those run
    places: tuple[Tensor, Tensor]  # at which each token's inputs are kept: a row and a column


class Trials:
    """Rows up to `requests` are the requests' own. The spare one follows, and then the copies."""

    def __init__(self, requests: int, drafts: int, device: torch.device) -> None:
        self._spare = requests
        self._reached = torch.zeros(requests + 1, dtype=torch.int32, device=device)  # the tokens in each row's state
        self._columns = torch.arange(1 + drafts, dtype=torch.int32, device=device)

    def plan(self, positions: Tensor, rows: Tensor, columns: Tensor) -> tuple[Runs, Trial]:
        """Takes the step's tokens, with `columns` as in `Entries`. Returns their runs."""
        spare, is_tried = self._spare, (columns >= 0) & (positions >= 0)
        runs = Runs.of(positions, torch.where(is_tried, rows + spare + 1, rows), spare)
        first, end = runs.edges.long().unbind(1)
        is_run, first = first < end, first.clamp(max=len(rows) - 1)
        decodes, own = is_run & is_tried[first], rows[first].long().where(is_run, spare)

        behind = self._reached[own, None] + self._columns
        behind = behind.where(decodes[:, None] & (behind < positions[first, None]), -1)
        accepted = Runs.of(behind.flatten(), own.int()[:, None].expand_as(behind).flatten().contiguous(), len(own))
        self._reached[own] = torch.where(decodes, positions[first], positions[end - 1] + 1)

        tried = own.where(decodes, spare)
        places = rows.long().where(is_tried, spare), columns.where(is_tried, 0)
        return runs, Trial(accepted, tried, torch.where(decodes, tried + spare + 1, tried), places)
