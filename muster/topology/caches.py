"""What each layer keeps about a request. The planner adds these declarations up, and the copies follow them.

There are two kinds, and a layer may keep several of each. `pages` grow with the context, and a full one never changes.
A `state` has one size for each request and changes with every token, so a prefix can be reused only from a snapshot.
"""

from typing import Literal, NamedTuple

from muster.configs.engine import PAGE_TOKENS, entries_in_a_page, fp8_entry_bytes, fp8_grouped_bytes
from muster.configs.geometry import INDEXED_RATIO, CompressedAttention, Geometry, Indexer
from muster.topology.layers import CompressedWeights, DeltaWeights, GroupedWeights, Layer, draft_layers_of, layers_of
from muster.topology.shards import Shard

Kind = Literal["pages", "state"]

FLOAT32 = 4
_TILE = 128  # the channels of an FP8 latent that share one float32 scale
_MOST_DRAFTS = 16  # rings always have room for them, so that a snapshot suits any replica
_WHOLE = range(1)  # the one "head" of what all tp ranks hold alike


class Kept(NamedTuple):
    """One array of a layer's cache. Sizes are those of one page, or of one request's state."""

    kind: Kind
    heads: range  # that this shard holds
    head_bytes: int  # the same in every layout
    padding: int = 0  # on the device

    @property
    def size(self) -> int:
        return len(self.heads) * self.head_bytes + self.padding


def kept_by_layer(geometry: Geometry, shard: Shard, item: int, fp8_cache: bool, nextn: bool) -> list[tuple[Kept, ...]]:
    """For all of the model's layers, and then for its draft layers. `item` is the bytes of one of its numbers."""
    layers = layers_of(geometry, shard)
    if nextn:
        layers += draft_layers_of(geometry, shard)
    distinct = {id(layer): layer for layer in layers}
    kept = {key: _kept(layer, shard, item, fp8_cache) for key, layer in distinct.items()}
    return [kept[id(layer)] for layer in layers]


def state_rows(geometry: Geometry, requests: int, drafts: int) -> int:
    """Linear attention tries drafts on a copy of each request's state, and padding on one more."""
    return 2 * requests + 1 if drafts and geometry.delta else requests


def window_rows(sizes: CompressedAttention) -> int:
    return sizes.window + _MOST_DRAFTS


def open_rows(ratio: int) -> int:
    """The latest tokens that a compressor keeps for the entries which have not ended."""
    return (2 * ratio if ratio == INDEXED_RATIO else ratio) + _MOST_DRAFTS


def open_pool_rows(sizes: Indexer) -> int:
    return sizes.pool + _MOST_DRAFTS


def bytes_of(kind: Kind, kept: tuple[Kept, ...]) -> int:
    return sum(each.size for each in kept if each.kind == kind)


def _kept(layer: Layer, shard: Shard, item: int, fp8_cache: bool) -> tuple[Kept, ...]:
    attention = layer.attention
    if isinstance(attention, DeltaWeights):
        heads, width, taps = shard.delta_heads, attention.sizes.head_dim, attention.sizes.taps
        return Kept("state", heads, width * width * FLOAT32), Kept("state", heads, 3 * (taps - 1) * width * item)
    if isinstance(attention, CompressedWeights):
        return _compressed(attention, item, fp8_cache)
    if isinstance(attention, GroupedWeights):
        heads, width = shard.kv_heads, attention.sizes.head_dim
        if not fp8_cache:
            return (_paged(heads, 2 * width * item),)
        padding = fp8_grouped_bytes(len(heads), width) - 2 * len(heads) * (width + FLOAT32)
        return _paged(heads, 2 * width), _paged(heads, 2 * FLOAT32, padding)
    rank, rope = attention.sizes.kv_lora_rank, attention.sizes.cached_rope_dim
    latents = _paged(_WHOLE, rank + FLOAT32 * -(-rank // _TILE) + 2 * rope if fp8_cache else (rank + rope) * item)
    if (indexer := attention.indexer or attention.pooled) is None:
        return (latents,)
    key_bytes = _index_key_bytes(indexer.sizes.head_dim, item, fp8_cache)
    return latents, Kept("pages", _WHOLE, entries_in_a_page(indexer.sizes.pool) * key_bytes)


def _index_key_bytes(width: int, item: int, fp8_cache: bool) -> int:
    return width * FLOAT32 if item == FLOAT32 and not fp8_cache else width + FLOAT32


def _compressed(weights: CompressedWeights, item: int, fp8_cache: bool) -> tuple[Kept, ...]:
    """The window; then each compressor's open tokens, and its entries."""
    sizes = weights.sizes
    entry_bytes = fp8_entry_bytes(sizes.head_dim, sizes.rope_dim) if fp8_cache else sizes.head_dim * item
    key_bytes = _index_key_bytes(sizes.index_dim, item, fp8_cache)
    kept = [Kept("state", _WHOLE, window_rows(sizes) * entry_bytes)]
    for compressor, size in zip(weights.compressors, (entry_bytes, key_bytes), strict=False):
        width = sum(len(part.rows) for part in compressor.projection.parts)
        kept.append(Kept("state", _WHOLE, open_rows(compressor.ratio) * width * FLOAT32))
        kept.append(Kept("pages", _WHOLE, entries_in_a_page(compressor.ratio) * size))
    return tuple(kept)


def _paged(heads: range, token_bytes: int, padding: int = 0) -> Kept:
    return Kept("pages", heads, PAGE_TOKENS * token_bytes, PAGE_TOKENS * padding)
