"""Attention over a window of tokens and over compressed entries, in plain PyTorch and computed in float32.

Each token works for itself. No method reads a tensor's values on the host, and every shape follows from the step's size
and from the longest context that the host has planned. What must not be written goes to an array's last, spare row.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from muster.configs.engine import PAGE_TOKENS, entries_in_a_page
from muster.kernels.attention.buffers import cut, new_buffers, refresh
from muster.kernels.attention.interface import Allocate, Batch, Limits
from muster.kernels.attention.reference import WORK_ELEMENTS


class Ring(NamedTuple):
    """The latest tokens of each request, each at its position modulo `length`.

    It is longer than what is read by the most drafts, so that a rejected one overwrites nothing that is needed.
    """

    values: Tensor  # [rows * length + 1, width]
    length: int


class Entries(NamedTuple):
    """One for each `ratio` tokens, in the page of the last of them. So a full page never changes."""

    values: Tensor  # [pages * length + 1, width]
    length: int
    ratio: int


class ReferenceCompressed:
    name = "torch"
    supports_graphs = False
    prefills_in_graphs = False

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._limits, self._device = limits, device
        self.buffers = new_buffers(limits, device)
        self._batch, self._reach = cut(self.buffers, slice(0)), 0

    def new_ring(self, length: int, width: int, dtype: torch.dtype, allocate: Allocate) -> Ring:
        return Ring(allocate((self._limits.max_requests * length + 1, width), dtype), length)

    def new_entries(self, pages: int, ratio: int, width: int, dtype: torch.dtype, allocate: Allocate) -> Entries:
        length = entries_in_a_page(ratio)
        return Entries(allocate((pages * length + 1, width), dtype), length, ratio)

    def plan(self, batch: Batch) -> None:
        self._batch = refresh(self.buffers, batch, self._limits)
        lengths = batch.lengths or [span.context for span in batch.spans or ()]
        self._reach = max(lengths, default=self._limits.max_context)

    def pool(self, ring: Ring, projected: Tensor, ratio: int, overlaps: bool) -> Tensor:
        """The entry that ends with each token: a mean of values, weighted for each channel by a softmax of scores.

        `projected` is float32: a token's values, then its scores. If entries overlap, one takes the first half of each
        from the `ratio` tokens before its own, and the second half from its own.
        """
        count = 2 * ratio if overlaps else ratio

        def pooled(part: slice) -> Tensor:
            recent, exists = self._recent(ring, projected, count, part)
            recent = recent.unflatten(2, (2, count // ratio, -1))
            if overlaps:
                recent = torch.cat([recent[:, :ratio, :, :1], recent[:, ratio:, :, 1:]], 1)
            values, scores = recent[:, :, :, 0].unbind(2)
            return (values * scores.where(exists[..., None], torch.finfo(scores.dtype).min).softmax(1)).sum(1)

        entries = self._in_parts(pooled, count * projected.shape[1])
        self.remember(ring, projected)
        return entries

    def store(self, entries: Entries, values: Tensor) -> None:
        """Caches the values of those tokens with which an entry ends."""
        positions, slots = self._batch.positions, self._batch.slots.long()
        ends = (positions >= 0) & ((positions + 1) % entries.ratio == 0)
        entries.values[_places(entries, slots // PAGE_TOKENS, slots).where(ends, -1)] = values

    def select(self, keys: Entries, query: Tensor, gates: Tensor, topk: int) -> Tensor:
        """The numbers of each token's best entries, by the gated sum over heads of relu(query . key); then -1."""

        def selected(part: slice) -> Tensor:
            found, exists = self._read(keys, numbers, part)
            scores = (gates[part, None].float() @ (query[part].float() @ found.mT).relu_())[:, 0]
            best = scores.where(exists, -torch.inf).topk(min(topk, numbers.shape[1])).indices
            return functional.pad(best.where(exists.gather(1, best), -1), (0, topk - best.shape[1]), value=-1)

        numbers = self._all_numbers(keys)
        return self._in_parts(selected, numbers.shape[1] * sum(query.shape[1:]))

    def attend(
        self,
        ring: Ring,
        window: int,
        query: Tensor,
        own: Tensor,
        sinks: Tensor,
        entries: Entries | None,
        chosen: Tensor | None,
    ) -> Tensor:
        """One softmax over a token's window, its `chosen` entries or else all of them, and each head's sink.

        `query` is [tokens, heads, width], as is the result. `own`, [tokens, width], is key and value, and is cached.
        """

        def attended(part: slice) -> Tensor:
            keys, exists = self._recent(ring, own, window, part)
            if entries is not None:
                more, more_exist = self._read(entries, numbers, part)
                keys, exists = torch.cat([keys, more], 1), torch.cat([exists, more_exist], 1)
            return _attention(query[part], keys, exists, sinks)

        count = window
        if entries is not None:
            numbers = self._all_numbers(entries) if chosen is None else chosen
            count += numbers.shape[1]
        mixed = self._in_parts(attended, count * sum(query.shape[1:]))
        self.remember(ring, own)
        return mixed.to(query.dtype)

    def attend_block(
        self, ring: Ring, window: int, query: Tensor, own: Tensor, sinks: Tensor, rows: Tensor, positions: Tensor
    ) -> Tensor:
        """As `attend`, for equal blocks of tokens that are no step's. Each sees its block and the window before that.

        `rows` has one for each block, and `positions` one for each token. Nothing is cached.
        """
        before = positions.view(len(rows), -1)[:, :1] + torch.arange(-window, 0, device=self._device)
        cached = ring.values[rows[:, None] * ring.length + before % ring.length].where(before[..., None] >= 0, 0)
        keys = torch.cat([cached, own.unflatten(0, (len(rows), -1))], 1).float()
        block = len(own) // len(rows)
        exists = functional.pad(before >= 0, (0, block), value=True)
        mixed = _attention(query.reshape(len(rows), -1, own.shape[1]), keys, exists, sinks.repeat(block))
        return mixed.view(query.shape).to(query.dtype)

    def remember(self, ring: Ring, own: Tensor) -> None:
        """Caches the step's tokens, as far as later ones of their requests leave room."""
        positions, rows = self._batch.positions, self._batch.rows.long()
        _, is_replaced = self._neighbours(slice(None), rows.new_full((1,), ring.length))
        stays = (positions >= 0) & ~is_replaced[:, 0]
        ring.values[(rows * ring.length + positions % ring.length).where(stays, -1)] = own

    def _in_parts(self, work: Callable[[slice], Tensor], token_elements: int) -> Tensor:
        step = max(1, WORK_ELEMENTS // token_elements)
        return torch.cat([work(slice(first, first + step)) for first in range(0, len(self._batch.rows), step)])

    def _recent(self, ring: Ring, own: Tensor, count: int, part: slice) -> tuple[Tensor, Tensor]:
        """float32 [tokens, count, width], ending with each token's own; and which of them exist."""
        rows, back = self._batch.rows[part, None].long(), torch.arange(1 - count, 1, device=self._device)
        positions = self._batch.positions[part, None] + back
        places, in_step = self._neighbours(part, back)
        recent = own[places].where(in_step[..., None], ring.values[rows * ring.length + positions % ring.length])
        return recent.float().where(positions[..., None] >= 0, 0), positions >= 0

    def _neighbours(self, part: slice, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The places in the step that far from each token, and whether each holds its request's token that far off."""
        positions, rows = self._batch.positions, self._batch.rows
        places = (torch.arange(len(rows), device=self._device)[part, None] + offsets).clamp(0, len(rows) - 1)
        return places, (rows[places] == rows[part, None]) & (positions[places] == positions[part, None] + offsets)

    def _all_numbers(self, entries: Entries) -> Tensor:
        numbers = torch.arange(max(1, self._reach // entries.ratio), device=self._device)
        return numbers.expand(len(self._batch.rows), -1)

    def _read(self, entries: Entries, numbers: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        """float32 [tokens, numbers, width], and which of them have ended by each token."""
        batch, last = self._batch, (numbers[part] + 1) * entries.ratio - 1
        exists = (last >= 0) & (last <= batch.positions[part, None])
        pages = batch.page_table[batch.rows[part, None], last.where(exists, 0) // PAGE_TOKENS].long()
        found = entries.values[_places(entries, pages, last).where(exists, -1)]
        return found.float().where(exists[..., None], 0), exists


def _attention(query: Tensor, keys: Tensor, exists: Tensor, sinks: Tensor) -> Tensor:
    scores = (query.float() @ keys.mT * keys.shape[2] ** -0.5).where(exists[:, None], -torch.inf)
    return torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], 2).softmax(2)[..., :-1] @ keys


def _places(entries: Entries, pages: Tensor, positions: Tensor) -> Tensor:
    return pages * entries.length + positions % PAGE_TOKENS // entries.ratio
