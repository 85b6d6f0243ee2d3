"""The bytes that a rank's weights and cache take, from the model's geometry alone."""

from itertools import accumulate

from muster.configs.engine import fp8_grouped_bytes
from muster.configs.geometry import Geometry
from muster.configs.model import Precision
from muster.topology.layers import (
    GroupedWeights,
    Layer,
    Matrix,
    Stack,
    Tensors,
    Vector,
    layers_of,
    nextn_of,
    tensors_in,
)
from muster.topology.shards import Shard

FLOAT32 = 4
CACHE_TILE = 128  # the channels of an FP8 cache entry that share one float32 scale


class Footprint:
    """What one shard of the model takes, for any run of layers."""

    def __init__(self, geometry: Geometry, shard: Shard, precision: Precision, nextn: bool = False) -> None:
        """With `nextn`, that layer goes with the model's last."""
        self.layers, self._nextn, self._geometry = geometry.layers, nextn, geometry
        self._shard, self._fp8_cache = shard, precision.fp8_cache
        self._item = FLOAT32 if precision.dtype == "float32" else 2
        self._block = geometry.fp8_block if precision.fp8_weights else None
        self._table = len(shard.vocab) * geometry.hidden * self._item
        layers = layers_of(geometry, shard)
        weights = {key: self._weights(layer) for key, layer in {id(each): each for each in layers}.items()}
        self._weights_before = [0, *accumulate(weights[id(layer)] for layer in layers)]
        self._cache_before = [0, *accumulate(map(self._cache, layers))]
        if nextn:
            extra = nextn_of(geometry, shard)
            self._weights_before[-1] += self._weights(extra)
            self._cache_before[-1] += self._cache(extra[0])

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

    def _weights(self, declared: object) -> int:
        return sum(map(self._bytes, tensors_in(declared)))

    def _bytes(self, tensors: Tensors) -> int:
        if isinstance(tensors, Vector):
            return tensors.size * FLOAT32
        if isinstance(tensors, Stack):
            return tensors.size * self._bytes(Matrix(tensors.parts(0)))
        heights, columns = [len(part.rows) for part in tensors.parts], len(tensors.parts[0].columns)
        rows, block = sum(heights), None if tensors.plain else self._block
        bias = rows * self._item * tensors.bias
        if block is None or any(height % block for height in heights[:-1]):  # FP8 parts must meet on blocks' edges
            return rows * columns * self._item + bias
        return rows * columns + FLOAT32 * -(-rows // block) * -(-columns // block) + bias

    def _cache(self, layer: Layer) -> int:
        attention = layer.attention
        if isinstance(attention, GroupedWeights):
            heads, width = len(self._shard.kv_heads), attention.sizes.head_dim
            return fp8_grouped_bytes(heads, width) if self._fp8_cache else 2 * heads * width * self._item
        sizes, index_dim = attention.sizes, attention.indexer.sizes.head_dim if attention.indexer else 0
        if not self._fp8_cache:
            return (sizes.kv_lora_rank + sizes.rope_dim + index_dim) * self._item
        return _fp8_entry(sizes.kv_lora_rank) + 2 * sizes.rope_dim + _fp8_entry(index_dim)


def _fp8_entry(channels: int) -> int:
    return channels + FLOAT32 * -(-channels // CACHE_TILE)
