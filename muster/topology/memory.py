"""The bytes that a rank's weights and cache take, from the model's geometry alone."""

import fnmatch
import operator
import re
from functools import cache
from itertools import accumulate

from muster.configs.engine import PAGE_TOKENS
from muster.configs.geometry import FP4_GROUP, ForeignWeights, Geometry
from muster.configs.model import Precision
from muster.topology.caches import FLOAT32, bytes_of, kept_by_layer
from muster.topology.layers import (
    Matrix,
    Stack,
    Tensors,
    Vector,
    draft_layers_of,
    dspark_of,
    has_last_mixer,
    last_mixer,
    layers_of,
    nextn_of,
    tensors_in,
)
from muster.topology.shards import Shard
from muster.topology.tower import tower_weights


class Footprint:
    """What one shard of the model takes, for any run of layers."""

    def __init__(
        self, geometry: Geometry, shard: Shard, precision: Precision, nextn: bool = False, rows: int = 1
    ) -> None:
        """With `nextn`, the draft layers go with the model's last. `rows` are the states that this shard keeps."""
        self.layers, self._nextn, self._geometry = geometry.layers, nextn, geometry
        self._item = FLOAT32 if precision.dtype == "float32" else 2
        self._fp8_block = geometry.scale_block if precision.fp8_weights else None
        group, self._scale_bytes = (FP4_GROUP, 1) if geometry.fp4_experts else (geometry.int4_group, self._item)
        self._packed_group = group if precision.int4_experts else None
        self._table = len(shard.vocab) * geometry.hidden * self._item
        layers = layers_of(geometry, shard)
        weights = {key: self._weights(layer) for key, layer in {id(each): each for each in layers}.items()}
        sizes = [weights[id(layer)] for layer in layers]
        if geometry.foreign:  # a quantiser may leave out any module of any layer
            sizes = [self._weights(layer, number) for number, layer in enumerate(layers)]
        self._weights_before = [0, *accumulate(sizes)]
        kept = kept_by_layer(geometry, shard, self._item, precision.fp8_cache, nextn)
        self._cache_before = [0, *accumulate(bytes_of("pages", each) for each in kept)]
        self._state_before = [0, *accumulate(rows * bytes_of("state", each) for each in kept)]
        if geometry.vision and shard.sees:
            self._weights_before[0] -= self._weights(tower_weights(geometry.vision, geometry.hidden))
        if has_last_mixer(geometry):
            mixers = 2 if nextn and not geometry.dspark else 1  # a NextN layer has its own
            self._weights_before[-1] += mixers * self._weights(last_mixer(geometry))
        if nextn:
            beside = dspark_of(geometry, geometry.dspark) if geometry.dspark else nextn_of(geometry)
            self._weights_before[-1] += self._weights((*draft_layers_of(geometry, shard), beside))
            del self._cache_before[self.layers : -1], self._state_before[self.layers : -1]

    def weight_bytes(self, start: int, stop: int) -> int:
        """Of layers [start, stop), with the embedding and tower before the first, and the head after the last."""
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
        return -(-(self._cache_before[stop] - self._cache_before[start]) // PAGE_TOKENS)

    def state_bytes(self, start: int, stop: int) -> int:
        """What layers [start, stop) keep for all running requests, beside pages."""
        return self._state_before[stop] - self._state_before[start]

    def fixed_bytes(self, start: int, stop: int) -> int:
        """All that does not grow with the cached tokens."""
        return self.weight_bytes(start, stop) + self.state_bytes(start, stop)

    def _weights(self, declared: object, layer: int | None = None) -> int:
        return sum(self._bytes(tensors, layer) for tensors in tensors_in(declared))

    def _bytes(self, tensors: Tensors, layer: int | None) -> int:
        if isinstance(tensors, Vector):
            return len(tensors.held) * FLOAT32
        count, matrix = (tensors.size, Matrix(tensors.parts(0))) if isinstance(tensors, Stack) else (1, tensors)
        heights, columns = [len(part.rows) for part in matrix.parts], len(matrix.parts[0].columns)
        rows, block, group = sum(heights), None if matrix.plain else self._fp8_block, self._packed_group
        if (foreign := self._geometry.foreign) and layer is not None and not matrix.plain:
            prefix = f"{self._geometry.weight_prefix}model.layers.{layer}."
            bits = (_foreign_bits(foreign, prefix + part.module) or 8 * self._item for part in matrix.parts)
            size = int(columns * sum(map(operator.mul, heights, bits)) / 8)
        elif group and isinstance(tensors, Stack) and columns % group == 0:
            size = rows * (columns // 2 + columns // group * self._scale_bytes)
        elif block and not any(height % block[0] for height in heights[:-1]):  # FP8 parts must meet on blocks' edges
            size = rows * columns + FLOAT32 * -(-rows // block[0]) * -(-columns // block[1])
        else:
            size = rows * columns * self._item
        return count * size + (rows * self._item if matrix.bias else 0)


@cache
def _foreign_bits(foreign: ForeignWeights, module: str) -> float | None:
    return None if _any_of(foreign.excluded).match(module) else foreign.bits


@cache
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Each stands for a module and for those within it."""
    return re.compile("|".join(fnmatch.translate(each + end) for each in patterns for end in ("", ".*")) or "(?!)")
