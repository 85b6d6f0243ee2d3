"""The bytes that a rank's weights and cache take, from the model's geometry alone."""

from itertools import accumulate

from muster.configs.geometry import Geometry, GroupedAttention, Indexer, LatentAttention
from muster.configs.model import Precision
from muster.topology.shards import Shard

FLOAT32 = 4
CACHE_TILE = 128  # the channels of an FP8 cache entry that share one float32 scale


class Footprint:
    """What one shard of the model takes, for any run of layers. Norms are float32 whatever the precision."""

    def __init__(self, geometry: Geometry, shard: Shard, precision: Precision, nextn: bool = False) -> None:
        """With `nextn`, that layer goes with the model's last."""
        self.layers, self._nextn = geometry.layers, nextn
        self._geometry = geometry.with_nextn() if nextn else geometry
        self._shard, self._fp8_cache = shard, precision.fp8_cache
        self._item = FLOAT32 if precision.dtype == "float32" else 2
        self._block = geometry.fp8_block if precision.fp8_weights else None
        self._table = len(shard.vocab) * geometry.hidden * self._item
        self._weights_before = [0, *accumulate(map(self._layer_weights, range(self.layers)))]
        self._cache_before = [0, *accumulate(map(self._layer_cache, range(self.layers)))]
        if nextn:
            join = 2 * geometry.hidden**2 * self._item + 3 * geometry.hidden * FLOAT32
            self._weights_before[-1] += self._layer_weights(self.layers) + join
            self._cache_before[-1] += self._layer_cache(self.layers)

    def weight_bytes(self, start: int, stop: int) -> int:
        """Of layers [start, stop), with the embedding if they begin the model and the output head if they end it."""
        total = self._weights_before[stop] - self._weights_before[start]
        embeds = start == 0 or (self._nextn and stop == self.layers)
        if embeds:
            total += self._table
        if stop == self.layers:
            total += self._geometry.hidden * FLOAT32
            if not (embeds and self._geometry.tied_embeddings):
                total += self._table
        return total

    def kv_bytes_per_token(self, start: int, stop: int) -> int:
        """Of layers [start, stop), indexer keys included."""
        return self._cache_before[stop] - self._cache_before[start]

    def _layer_weights(self, layer: int) -> int:
        geometry, shard = self._geometry, self._shard
        attention, indexer, moe = geometry.attention, self._indexer_of(layer), geometry.experts
        total = 2 * geometry.hidden * FLOAT32
        if isinstance(attention, GroupedAttention):
            total += self._grouped_attention(attention)
        else:
            total += self._latent_attention(attention, indexer)
        if moe is not None and moe.moe_layers[layer]:
            router = moe.routed * (geometry.hidden * self._item + FLOAT32)
            routed = len(shard.experts) * self._mlp(len(shard.expert_width))
            return total + router + routed + self._mlp(len(shard.shared_width))
        biases = 2 * len(shard.mlp) + geometry.hidden if geometry.mlp_bias else 0
        return total + self._mlp(len(shard.mlp)) + biases * self._item

    def _grouped_attention(self, attention: GroupedAttention) -> int:
        hidden = self._geometry.hidden
        query, key = len(self._shard.heads) * attention.head_dim, len(self._shard.kv_heads) * attention.head_dim
        biases = (query + 2 * key if attention.qkv_bias else 0) + (hidden if attention.out_bias else 0)
        norms = 2 * attention.head_dim if attention.qk_norm else 0
        matrices = self._matrix([query, key, key], hidden) + self._matrix([hidden], query)
        return matrices + biases * self._item + norms * FLOAT32

    def _latent_attention(self, attention: LatentAttention, indexer: Indexer | None) -> int:
        hidden, heads, latent = self._geometry.hidden, len(self._shard.heads), attention.kv_lora_rank
        query, query_rank = heads * (attention.nope_dim + attention.rope_dim), attention.q_lora_rank or 0
        index_heads, index_dim = (0, 0) if indexer is None else (indexer.heads, indexer.head_dim)
        # kv_b_proj is absorbed head by head, so it is never kept in FP8; the indexer's gates never come in FP8.
        unquantised = heads * (attention.nope_dim + attention.v_dim) * latent + index_heads * hidden
        return (
            self._matrix([query_rank or query, index_dim, latent + attention.rope_dim], hidden)
            + self._matrix([query, index_heads * index_dim], query_rank)
            + self._matrix([hidden], heads * attention.v_dim)
            + unquantised * self._item
            + (query_rank + latent + 2 * index_dim) * FLOAT32
        )

    def _mlp(self, width: int) -> int:
        hidden = self._geometry.hidden
        return self._matrix([width, width], hidden) + self._matrix([hidden], width)

    def _matrix(self, parts: list[int], columns: int) -> int:
        """Projections that read one input are stacked, and stay in FP8 only if they meet on the edges of blocks."""
        rows, block = sum(parts), self._block
        if block is None or any(part % block for part in [part for part in parts if part][:-1]):
            return rows * columns * self._item
        return rows * columns + FLOAT32 * -(-rows // block) * -(-columns // block)

    def _layer_cache(self, layer: int) -> int:
        attention, indexer = self._geometry.attention, self._indexer_of(layer)
        if isinstance(attention, GroupedAttention):
            return 2 * len(self._shard.kv_heads) * attention.head_dim * self._item
        index_dim = indexer.head_dim if indexer is not None else 0
        if not self._fp8_cache:
            return (attention.kv_lora_rank + attention.rope_dim + index_dim) * self._item
        return _fp8_entry(attention.kv_lora_rank) + 2 * attention.rope_dim + _fp8_entry(index_dim)

    def _indexer_of(self, layer: int) -> Indexer | None:
        indexer = self._geometry.indexer
        return indexer if indexer is not None and indexer.full_layers[layer] else None


def _fp8_entry(channels: int) -> int:
    return channels + FLOAT32 * -(-channels // CACHE_TILE)
