"""Attention in plain PyTorch, computed in float32. It serves the CPU, and every GPU kernel is judged against it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from muster.configs.engine import PAGE_TOKENS, entries_in_a_page
from muster.kernels.attention import formats
from muster.kernels.attention.interface import Batch, GroupedShape, IndexerInput, LatentShape, LayerCache
from muster.kernels.attention.paged import PagedBackend, Shape

WORK_ELEMENTS = 1 << 24  # the size to which temporaries are cut; one token's own context is never cut


class _Block(NamedTuple):
    """Queries that are computed together: several decoding requests, or a stretch of one prefill."""

    tokens: Tensor  # [requests, queries]: places in the step
    positions: Tensor  # [requests, queries]
    slots: Tensor  # [requests, keys]. Past a request's end it repeats the last slot, since the real ones may hold NaN.

    def visible(self) -> Tensor:
        return torch.arange(self.slots.shape[1], device=self.slots.device) <= self.positions[..., None]

    def within(self, wanted: slice) -> "_Block | None":
        inside = (self.tokens >= wanted.start) & (self.tokens < wanted.stop)
        requests, queries = inside.any(1), inside.any(0)
        if not requests.any():
            return None
        return _Block(self.tokens[requests][:, queries], self.positions[requests][:, queries], self.slots[requests])


class _Reference(PagedBackend[Shape]):
    name = "torch"
    supports_graphs = False

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        self._written = (self.batch.slots >= 0).nonzero()[:, 0]
        self._slots = self.batch.slots[self._written].long()
        self._positions: list[int] = self.batch.positions.tolist()
        self._kept: dict[tuple[int, int], list[_Block]] = {}

    def _blocks(self, heads: int, key_width: int) -> list[_Block]:
        """The step's real tokens, cut so that scores and gathered keys stay near WORK_ELEMENTS."""
        if (heads, key_width) not in self._kept:
            self._kept[heads, key_width] = [*self._prefills(heads), *self._decodes(max(heads, key_width))]
        return self._kept[heads, key_width]

    def _prefills(self, heads: int) -> Iterator[_Block]:
        start = 0
        for span in self.batch.spans or ():
            if span.tokens > 1:
                whole = self._block(torch.arange(start, start + span.tokens)[None], span.context)
                step = max(1, WORK_ELEMENTS // (heads * span.context))
                for first in range(0, span.tokens, step):
                    part, keys = slice(first, first + step), span.context - span.tokens + first + step
                    yield _Block(whole.tokens[:, part], whole.positions[:, part], whole.slots[:, :keys])
            start += span.tokens

    def _decodes(self, width: int) -> Iterator[_Block]:
        lengths = [position + 1 for position in self._positions]
        start = 0
        for span in self.batch.spans or ():
            if span.tokens > 1:
                lengths[start : start + span.tokens] = [0] * span.tokens
            start += span.tokens
        waiting = sorted((token for token, length in enumerate(lengths) if length), key=lambda token: -lengths[token])
        while waiting:
            keys = lengths[waiting[0]]
            room = waiting[: max(1, WORK_ELEMENTS // (keys * width))]
            alike = [token for token in room if 2 * lengths[token] + PAGE_TOKENS >= keys]  # bounds the padding
            yield self._block(torch.tensor(alike)[:, None], keys)
            waiting = waiting[len(alike) :]

    def _block(self, tokens: Tensor, keys: int) -> _Block:
        tokens = tokens.to(self.device)
        positions = self.batch.positions[tokens]
        seen = torch.arange(keys, device=self.device).minimum(positions[:, -1:])
        pages = self.batch.page_table[self.batch.rows[tokens[:, :1]], seen // PAGE_TOKENS]
        return _Block(tokens, positions, pages * PAGE_TOKENS + seen % PAGE_TOKENS)


class ReferenceGrouped(_Reference[GroupedShape]):
    def attend(self, cache: LayerCache, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shape = self.shape
        formats.write_pairs(cache.kv, self._slots, key[self._written], value[self._written])
        out = query.new_zeros(query.shape)
        for block in self._blocks(shape.heads, 2 * shape.kv_heads * shape.head_dim):
            keys, values = formats.read_pairs(cache.kv, block.slots, shape).permute(2, 0, 3, 1, 4)
            queries = query[block.tokens].float().transpose(1, 2)
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, block.visible()[:, None], scale=shape.scale, enable_gqa=True
            )
            out[block.tokens] = mixed.transpose(1, 2).to(out.dtype)
        return out


class ReferenceLatent(_Reference[LatentShape]):
    def prepare(self, cache: LayerCache, indexer: IndexerInput) -> tuple[Tensor, Tensor]:
        assert cache.index is not None
        query, key, gates = prepare_indexer(indexer, self.batch.positions, self.shape)
        formats.write_index_keys(cache.index, self._slots, key[self._written])
        return query, gates

    def select(self, cache: LayerCache, query: Tensor, gates: Tensor, wanted: slice | None = None) -> Tensor:
        sizes = self.shape.indexer
        assert sizes is not None and cache.index is not None
        chosen = torch.full((len(query), sizes.topk), -1, dtype=torch.int32, device=self.device)
        blocks = self._blocks(sizes.heads, sizes.head_dim)
        for block in blocks if wanted is None else filter(None, (block.within(wanted) for block in blocks)):
            ends = slice(sizes.ratio - 1, None, sizes.ratio)  # the last tokens of pools
            picked, slots = block.visible()[..., ends], block.slots[:, ends] // sizes.ratio
            if slots.shape[1] > sizes.topk:
                keys = formats.read_index_keys(cache.index, slots, entries_in_a_page(sizes.ratio))
                picked = top_mask(index_scores(query[block.tokens], gates[block.tokens], keys), picked, sizes.topk)
            request, token, position = picked.nonzero(as_tuple=True)
            place = picked.cumsum(-1)[request, token, position] - 1
            chosen[block.tokens[request, token], place] = slots[request, position].int()
        return chosen if wanted is None else chosen[wanted]

    @property
    def absorbed(self) -> int:
        return len(self.batch.positions)

    def store(self, cache: LayerCache, latent: Tensor, rope_key: Tensor) -> None:
        formats.write_latents(cache.kv, self._slots, latent[self._written], rope_key[self._written])

    def attend(self, cache: LayerCache, query: Tensor, chosen: Tensor | None) -> Tensor:
        shape = self.shape
        if chosen is not None:
            return attend_chosen(cache.kv, query, chosen, shape)[0].to(query.dtype)
        out = query.new_zeros(len(query), shape.heads, shape.latent_dim)
        for block in self._blocks(shape.heads, query.shape[-1]):
            keys = formats.read_latents(cache.kv, block.slots, shape)
            out[block.tokens] = _mix(query[block.tokens], keys, block.visible(), shape)[0].to(out.dtype)
        return out


def prepare_indexer(indexer: IndexerInput, positions: Tensor, shape: LatentShape) -> tuple[Tensor, Tensor, Tensor]:
    """float32 queries (rounded through FP8 where the indexer is), keys ready to be cached, and scaled gates."""
    sizes = shape.indexer
    assert sizes is not None
    angles = indexer.rope_table[positions.clamp(min=0)]
    key = functional.layer_norm(
        indexer.key.float(), (sizes.head_dim,), indexer.norm_weight, indexer.norm_bias, formats.INDEX_NORM_EPS
    )
    key = rope(key, angles, sizes.rope_interleaved)
    query = rope(indexer.query.float(), angles[:, None], sizes.rope_interleaved)
    if formats.fp8_index(shape):
        query, key = rounded_query(query), formats.hadamard(key)
    return query, key, indexer.gates.float() * (sizes.heads * sizes.head_dim) ** -0.5


def rounded_query(query: Tensor) -> Tensor:
    rounded, scale = formats.quantize(formats.hadamard(query))
    return rounded.float() * scale


def index_scores(query: Tensor, gates: Tensor, keys: Tensor) -> Tensor:
    """[requests, queries, heads, width], [requests, queries, heads] and [requests, keys, width] give a score a pair."""
    per_head = torch.einsum("rqhd,rkd->rqhk", query, keys).relu_()
    return torch.einsum("rqh,rqhk->rqk", gates, per_head)


def top_mask(scores: Tensor, visible: Tensor, k: int) -> Tensor:
    """Marks each row's k best visible scores. Of equal scores the earlier positions win, in every backend of ours."""
    scores = scores.nan_to_num().masked_fill(~visible, -torch.inf)
    last = scores.topk(min(k, scores.shape[-1]), sorted=False).values.amin(-1, keepdim=True)
    above, tied = scores > last, scores == last
    return (above | tied & (tied.cumsum(-1) <= k - above.sum(-1, keepdim=True))) & visible


def attend_chosen(kv: Tensor, query: Tensor, chosen: Tensor, shape: LatentShape) -> tuple[Tensor, Tensor]:
    """float32 attention over the slots in `chosen`, and its log-sum-exp, which is -inf for a row that has none."""
    out = query.new_zeros(len(query), shape.heads, shape.latent_dim, dtype=torch.float32)
    lse = out.new_full(out.shape[:2], -torch.inf)
    used = chosen[:, (chosen >= 0).any(0)]
    if used.numel():
        step = max(1, WORK_ELEMENTS // (used.shape[1] * query.shape[-1]))
        for tokens in (used >= 0).any(1).nonzero()[:, 0].split(step):
            slots = used[tokens]
            keys = formats.read_latents(kv, slots.where(slots >= 0, slots.amax(1, keepdim=True)), shape)
            mixed, sums = _mix(query[tokens, None], keys, slots[:, None] >= 0, shape)
            out[tokens], lse[tokens] = mixed[:, 0], sums[:, 0]
    return out, lse


def _mix(query: Tensor, keys: Tensor, visible: Tensor, shape: LatentShape) -> tuple[Tensor, Tensor]:
    scores = torch.einsum("rqhd,rkd->rqhk", query.float(), keys).mul_(shape.scale)
    scores.masked_fill_(~visible[:, :, None], -torch.inf)
    return torch.einsum("rqhk,rkd->rqhd", scores.softmax(-1), keys[..., : shape.latent_dim]), scores.logsumexp(-1)


def rope(values: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    width = angles.shape[-1]
    cos, sin = angles.chunk(2, -1)
    turned = values[..., :width]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), values[..., width:]], -1)
