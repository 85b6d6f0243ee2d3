"""Attention over a window of tokens and over compressed entries: its contract, in plain PyTorch and in float32.

Windows and open entries are `rings`. An entry lies in the page of its last token, so a full page never changes.
`table` is a rope's, as in `IndexerInput`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from muster.configs.engine import PAGE_TOKENS, entries_in_a_page
from muster.kernels.attention import formats, rings
from muster.kernels.attention.buffers import cut, new_buffers, refresh
from muster.kernels.attention.interface import Allocate, Batch, CompressedShape, Limits
from muster.kernels.attention.reference import WORK_ELEMENTS, index_scores, rope, rounded_query, top_mask


class Compressor(NamedTuple):
    """It makes an entry for each `ratio` tokens: a mean of values, weighted for each channel by a softmax of scores.

    If a token's values are twice as wide as an entry, entries overlap. One then takes the first halves from the `ratio`
    tokens before its own, and the second halves from its own.
    """

    bias: Tensor  # float32 [ratio, width of a token's scores]
    norm: Tensor  # float32
    open: Tensor  # a float32 ring of each token's values, then its scores
    entries: Tensor  # [pages, ...]
    is_index: bool  # its entries are the indexer's keys


class Far(NamedTuple):
    """What a layer sees beyond its window."""

    entries: Tensor
    ratio: int
    chosen: Tensor | None  # without it, a token sees every entry that has ended, and an entry spans whole pages


class CompressedBackend:
    """The GPU's backends derive from this, and replace all that computes. Rows of inputs may be strided."""

    name = "torch"
    supports_graphs = prefills_in_graphs = False

    def __init__(self, shape: CompressedShape, limits: Limits, device: torch.device) -> None:
        self.shape, self.limits, self.device = shape, limits, device
        self.buffers = new_buffers(limits, device)
        self.batch = cut(self.buffers, slice(0))

    def new_entries(self, count: int, length: int, allocate: Allocate) -> Tensor:
        """Pages of entries, or the ring of a window."""
        width, dtype = formats.entry_layout(self.shape)
        return allocate((count, length, width), dtype)

    def new_index(self, pages: int, allocate: Allocate) -> Tensor:
        size, dtype = formats.index_layout(self.shape)
        return allocate((pages, *size), dtype)

    def plan(self, batch: Batch) -> None:
        self.batch = refresh(self.buffers, batch, self.limits)

    def own_keys(self, projected: Tensor, norm: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        """Each token's key and value: normed, turned, and in the form of the cache."""
        return formats.packed_entries(_turned(self._normed(projected, norm), positions, table), self.shape)

    def compress(self, compressor: Compressor, projected: Tensor, table: Tensor) -> None:
        """Caches the entries that end in this step, normed, and turned by the position of their first own token."""
        (ratio, height), width, positions = compressor.bias.shape, len(compressor.norm), self.batch.positions
        count = ratio * height // width
        ending = ((positions >= 0) & ((positions + 1) % ratio == 0)).nonzero()[:, 0]
        for ends in filter(len, ending.split(max(1, WORK_ELEMENTS // (2 * height * count)))):
            recent, exists = rings.recent(self.batch, compressor.open, projected, count, ends)
            recent[:, :, height:] += compressor.bias.repeat(count // ratio, 1)
            recent = recent.where(exists[..., None], 0).unflatten(2, (2, -1, width))
            values, scores = torch.cat([recent[:, :-ratio, :, 0], recent[:, -ratio:, :, -1]], 1).unbind(2)
            pooled = (values * scores.where(exists[..., None], -torch.inf).softmax(1)).sum(1)
            pooled = _turned(self._normed(pooled, compressor.norm), positions[ends] + 1 - ratio, table)
            slots = self.batch.slots[ends].long() // min(ratio, PAGE_TOKENS)
            if compressor.is_index:
                keys = formats.hadamard(pooled) if formats.fp8_index(self.shape) else pooled
                formats.write_index_keys(compressor.entries, slots, keys, entries_in_a_page(ratio))
            else:
                compressor.entries.flatten(0, 1)[slots] = formats.packed_entries(pooled, self.shape)

    def remember(self, kept: Sequence[Tensor], owns: Sequence[Tensor]) -> None:
        """Puts each of `owns` into its ring of those `kept`."""
        for ring, own in zip(kept, owns, strict=True):
            rings.remember(self.batch, ring, own)

    def prepare(self, query: Tensor, gates: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """The indexer's queries, [tokens, heads, head_dim], and its float32 gates, as `select` takes them."""
        query = _turned(query.float(), self.batch.positions[:, None], table)
        return rounded_query(query) if formats.fp8_index(self.shape) else query, gates

    def select(self, keys: Tensor, query: Tensor, gates: Tensor, wanted: slice | None = None) -> Tensor:
        """int32 [tokens, topk]: the slots of each token's best entries, then -1. `wanted` is a range of the tokens."""
        sizes = self.shape.indexer

        def selected(part: Tensor) -> Tensor:
            slots = self._slots(sizes.ratio, part)
            found = formats.read_index_keys(keys, slots.clamp(min=0), entries_in_a_page(sizes.ratio))
            best = top_mask(index_scores(query[part, None], gates[part, None], found)[:, 0], slots >= 0, sizes.topk)
            slots = slots.where(best, -1).gather(1, best.argsort(dim=1, descending=True, stable=True)[:, : sizes.topk])
            return functional.pad(slots.int(), (0, sizes.topk - slots.shape[1]), value=-1)

        return self._in_parts(selected, self._most(sizes.ratio) * (sizes.heads + sizes.head_dim), wanted)

    def attend(self, ring: Tensor, own: Tensor, query: Tensor, sinks: Tensor, table: Tensor, far: Far | None) -> Tensor:
        """One softmax over a token's window, its entries and each head's sink.

        `query` is [tokens, heads, width], as is the result. It is normed and turned here, and the result turned back.
        """

        def attended(part: Tensor) -> Tensor:
            keys, exists = rings.recent(self.batch, ring, own, self.shape.window, part)
            if far is not None:
                slots = self._slots(far.ratio, part) if far.chosen is None else far.chosen[part]
                keys = torch.cat([keys, formats.gather(far.entries, slots.clamp(min=0))], 1)
                exists = torch.cat([exists, slots >= 0], 1)
            return self._attention(query[part], keys, exists, sinks, self.batch.positions[part], table)

        count = 0 if far is None else self._most(far.ratio) if far.chosen is None else far.chosen.shape[1]
        return self._in_parts(attended, (self.shape.window + count) * sum(query.shape[1:]))

    def attend_block(
        self, ring: Tensor, own: Tensor, query: Tensor, sinks: Tensor, table: Tensor, rows: Tensor, positions: Tensor
    ) -> Tensor:
        """As `attend`, for equal blocks of tokens that are no step's. Each sees its block and the window before that.

        `rows` has one for each block, and `positions` one for each token. Both are int32.
        """
        block = len(own) // len(rows)
        starts = positions[::block, None]
        before = starts + torch.arange(-self.shape.window, 0, device=self.device)
        keys = torch.cat([ring[rows[:, None], before % ring.shape[1]], own.unflatten(0, (-1, block))], 1)
        exists = torch.cat([before, starts.expand(-1, block)], 1) >= 0
        keys, exists = keys.repeat_interleave(block, 0), exists.repeat_interleave(block, 0)
        return self._attention(query, keys, exists, sinks, positions, table)

    def _attention(
        self, query: Tensor, keys: Tensor, exists: Tensor, sinks: Tensor, positions: Tensor, table: Tensor
    ) -> Tensor:
        keys = formats.unpacked_entries(keys, self.shape).where(exists[..., None], 0)
        scores = _turned(self._normed(query), positions[:, None], table) @ keys.mT * keys.shape[2] ** -0.5
        scores = torch.cat([scores.where(exists[:, None], -torch.inf), sinks[:, None].expand(len(scores), -1, 1)], 2)
        return _turned(scores.softmax(2)[..., :-1] @ keys, positions[:, None], table, -1).to(query.dtype)

    def _normed(self, values: Tensor, gain: Tensor | None = None) -> Tensor:
        return functional.rms_norm(values.float(), values.shape[-1:], gain, self.shape.norm_eps)

    def _in_parts(self, work: Callable[[Tensor], Tensor], token_elements: int, wanted: slice | None = None) -> Tensor:
        tokens = torch.arange(len(self.batch.rows), device=self.device)[wanted or slice(None)]
        return torch.cat([work(part) for part in tokens.split(max(1, WORK_ELEMENTS // token_elements))])

    def _most(self, ratio: int) -> int:
        return max(1, (int(self.batch.positions.max()) + 1) // ratio)

    def _slots(self, ratio: int, part: Tensor) -> Tensor:
        """Of the entries that have ended by each token; then -1."""
        batch, last = self.batch, torch.arange(1, 1 + self._most(ratio), device=self.device) * ratio - 1
        exists = last <= batch.positions[part, None]
        pages = batch.page_table[batch.rows[part, None], last.where(exists, 0) // PAGE_TOKENS].long()
        return ((pages * PAGE_TOKENS + last % PAGE_TOKENS) // min(ratio, PAGE_TOKENS)).where(exists, -1)


def _turned(values: Tensor, positions: Tensor, table: Tensor, direction: int = 1) -> Tensor:
    """Rope on the last channels."""
    angles, width = table[positions.clamp(min=0)], table.shape[1]
    angles[..., width // 2 :] *= direction
    return torch.cat([values[..., :-width], rope(values[..., -width:], angles, True)], -1)
