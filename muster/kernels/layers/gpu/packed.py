"""Sizes and launches Hopper's kernels for four-bit experts: arrange.cu at load, and packed.cu for their products."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from muster.kernels.card import Card
from muster.kernels.layers.gpu import hopper
from muster.kernels.layers.gpu.operands import Groups
from muster.kernels.layers.interface import Weight
from muster.kernels.sizes import cdiv

_UNIT, _STEP = 32, 128  # as in packed.cuh
_MOST_VISITS = 128  # as in packed.cu
_ARRANGING_THREADS = 256  # as in arrange.cu


class Tile(NamedTuple):
    rows: int
    units: int
    sharers: int  # the warps that divide a unit's depth
    resident: int  # the blocks that divide a multiprocessor's shared memory among them

    @property
    def threads(self) -> int:
        return 32 * (self.units * self.sharers + {128: 4, 64: 3}.get(self.rows, 2))


def suits(height: int, depth: int) -> bool:
    return height % _UNIT == 0 and depth % _STEP == 0


def arrange(part: Weight, matrix: Weight, top: int, gated: bool) -> None:
    assert part.scale is not None
    values, scale = part.values.contiguous(), part.scale.contiguous()
    rows, depth = len(values), 2 * values.shape[1]
    if values.data_ptr() % 16:
        values = values.clone()
    hopper.kernel("arrange.cu", "arrange", values.device, **_format(matrix, gated))(
        (cdiv(rows * depth // 32, _ARRANGING_THREADS), 1), _ARRANGING_THREADS, values, scale, matrix.values,
        matrix.scale, top, rows, len(matrix.values), depth,
    )  # fmt: skip


def groups_itself(tokens: int, visits: int) -> bool:
    """Which spares a launch."""
    return tokens <= 8 and visits <= _MOST_VISITS


def tile_rows(tokens: int, mean_rows: float) -> int:
    """A tile costs only as much as its real rows, but the room for the others is lost to weights on their way."""
    wanted = tokens if tokens <= 8 else min(tokens, 2 * mean_rows + 4)
    return next((rows for rows in (1, 8, 16, 32, 64) if wanted <= rows), 128)


def _tile(rows: int, steps: int) -> Tile:
    """From sweeps over whole layers on an H200."""
    if rows > 16:
        return Tile(rows, 8, 1, 2 if rows == 32 else 1)
    sharers = math.gcd(steps, 4 if rows <= 8 else 2) if steps > 4 else 1
    if rows == 1:
        return Tile(1, 4 // sharers, sharers, 2)
    return Tile(rows, 8 // sharers, sharers, 2)


def _format(weight: Weight, gated: bool) -> dict[str, int]:
    return {"FP4": weight.is_fp4, "GROUP": weight.block[1], "GATED": gated}


def matmul(
    x: Tensor, weight: Weight, groups: Groups, card: Card, *, gated: bool = False, limit: float | None = None
) -> Tensor:
    """`gated` must be as it was when the weights were arranged."""
    height, row_tiles = weight.values.shape[-2], len(groups.tiles)
    units, steps = height // _UNIT, x.shape[1] // _STEP
    tile = _tile(groups.tile_rows, steps)
    out = x.new_empty(groups.rows, height // 2 if gated else height)
    sizes = {name.upper(): size for name, size in tile._asdict().items()} | {"GROUPED": groups.members is not None}
    hopper.kernel("packed.cu", "packed_matmul", x.device, **_format(weight, gated), **sizes)(
        (min(tile.resident * card.multiprocessors, row_tiles * cdiv(units, tile.units)), 1), tile.threads,
        x, x.stride(0) * x.element_size(), weight.values, weight.scale, groups.tiles, groups.counts, groups.members,
        groups.capacity, groups.rows // len(x), out, float(limit or torch.inf), row_tiles, units, steps, groups.are_new,
    )  # fmt: skip
    return out
