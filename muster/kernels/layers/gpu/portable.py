"""The matmul in Triton, for any GPU, shape and number of rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.card import Card
from muster.kernels.layers.gpu.operands import Groups, Operand
from muster.kernels.layers.interface import FP8_BLOCK, Weight
from muster.kernels.overlap import overlaps, wait_for_previous
from muster.kernels.sizes import cdiv


class Tile(NamedTuple):
    """A step is 128 bytes of each row of x."""

    rows: int
    columns: int
    warps: int
    stages: int
    splits: int = 1  # the most programs that share a tile's depth


def _tile_rows(rows: float) -> int:
    return 16 if rows <= 16 else 32 if rows <= 64 else 64


def _tile_for(rows: int, row_tiles: int, columns: int, steps: int, card: Card, most_parts: int) -> Tile:
    """Measured on an H100. With few rows the time goes into reading weights, so many loads must be in flight."""
    fill = row_tiles * cdiv(columns, 128) / card.multiprocessors
    if steps <= 4:
        return Tile(rows, 128, 8 if rows < 64 else 4, 3)
    if rows < 64 and fill >= 0.6:
        return Tile(rows, 128, 4, 5)
    if fill >= 1:
        return Tile(rows, 128, 4, 4 if fill < 16 else 3)
    if fill < 0.3 and steps >= 32:
        return Tile(rows, 64, 4, 6 if rows < 64 else 4, most_parts)
    return Tile(rows, 64, 4, 8 if rows < 64 else 4)


def matmul(
    x: Operand, weight: Weight, dtype: torch.dtype, groups: Groups | None, most_parts: int, card: Card
) -> Tensor:
    columns, depth = weight.values.shape[-2], x.values.shape[1]
    rows, height, tiles, counts, members = (
        groups[:5] if groups else (len(x.values), _tile_rows(len(x.values)), None, None, None)
    )
    row_tiles = cdiv(rows, height) if tiles is None else len(tiles)
    step = FP8_BLOCK // x.values.element_size()
    steps = cdiv(depth, step)
    tile = _tile_for(max(height, 16), row_tiles, columns, steps, card, most_parts)
    splits = max(count for count in range(1, tile.splits + 1) if steps % count == 0)
    fitting = card.shared_bytes // ((tile.rows + tile.columns + 8) * FP8_BLOCK)  # the 8 is for the scales
    stages = min(tile.stages, steps // splits + 1, fitting)
    out = x.values.new_empty(splits, rows, columns, dtype=dtype if splits == 1 else torch.float32)
    scale = weight.scale.view(torch.uint8) if weight.scale is not None and weight.is_fp4 else weight.scale
    _matmul[cdiv(columns, tile.columns), row_tiles, splits](
        *x, weight.values, scale, out, tiles, counts, members, rows, rows // len(x.values),
        groups.capacity if groups else 0, height, columns, x.values.stride(0), depth, tile.rows, tile.columns, step,
        splits, stages, weight.is_by_channel, weight.block[1] if weight.is_packed else 0, num_warps=tile.warps,
        num_stages=stages, launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows", "fan_out", "capacity", "height"])
def _matmul(
    x: tl.tensor, x_scale: tl.tensor, weight: tl.tensor, weight_scale: tl.tensor, out: tl.tensor, tiles: tl.tensor,
    counts: tl.tensor, members: tl.tensor, rows: tl.tensor, fan_out: tl.tensor, capacity: tl.tensor, height: tl.tensor,
    columns: tl.tensor, x_stride: tl.tensor, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr, SPLITS: tl.constexpr, STAGES: tl.constexpr, BY_CHANNEL: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """With FP8, STEP is the side of the scales' blocks. With four bits, GROUP channels share a scale.

    A group's tile has `height` rows, which may be fewer than ROWS.
    """
    column_tile, row_tile, line = tl.program_id(0), tl.program_id(1), tl.arange(0, ROWS)
    wait_for_previous()
    if tiles is None:
        # Programs that run together then share both operands in the L2 cache.
        row_tile, column_tile = tl.swizzle2d(row_tile, column_tile, tl.num_programs(1), tl.num_programs(0), 16)
        expert = tl.zeros((), tl.int64)
        row = row_tile * ROWS + line
        real = row < rows
        row = tl.where(real, row, 0)
    else:
        start = tl.load(tiles + row_tile)
        if start < 0:
            return
        if members is None:
            expert, row, real = start.to(tl.int64), row_tile + tl.zeros_like(line), line == 0
        else:
            expert = (start // capacity).to(tl.int64)
            real = line < tl.minimum(height, tl.load(counts + expert) - start % capacity)
            row = tl.load(members + start + line, real, 0)

    # Rows and columns past the edge read a real one, and are not stored.
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    read_column, x_row = tl.minimum(column, columns - 1), (row // fan_out).to(tl.int64)
    channel = tl.arange(0, STEP)[None, :]
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    x_at = x + x_row[:, None] * x_stride + channel
    weight_row = expert * columns + read_column
    weight_at = weight + weight_row[:, None] * DEPTH + channel

    # Hopper's matrix instruction takes 64 rows at least, so with few tokens the weights play the rows.
    SWAP: tl.constexpr = ROWS < 64
    total = tl.zeros((COLUMNS, ROWS) if SWAP else (ROWS, COLUMNS), tl.float32)
    split = 0 if SPLITS == 1 else tl.program_id(2)
    for own_step in tl.range(0, STEPS // SPLITS, num_stages=STAGES):
        step = split * (STEPS // SPLITS) + own_step
        if GROUP:
            a = tl.load(x_at + step * STEP, (DEPTH % STEP == 0) | (channel < DEPTH - step * STEP), 0.0)
            b = _unpacked(weight, weight_scale, weight_row[:, None], step * STEP, DEPTH, STEP, GROUP)
        elif DEPTH % STEP == 0:
            a, b = tl.load(x_at + step * STEP), tl.load(weight_at + step * STEP)
        else:
            inside = channel < DEPTH - step * STEP
            a, b = tl.load(x_at + step * STEP, inside, 0.0), tl.load(weight_at + step * STEP, inside, 0.0)
        if SWAP:
            a, b = b, a
        if x_scale is None:
            total = tl.dot(a, tl.trans(b), total, input_precision="ieee")
        else:
            block_row = expert * tl.cdiv(columns, STEP) + column_tile * COLUMNS // STEP
            scale = tl.load(x_scale + x_row * STEPS + step)
            if not BY_CHANNEL:
                scale *= tl.load(weight_scale + block_row * STEPS + step + tl.zeros((ROWS,), tl.int32))
            total += tl.dot(a, tl.trans(b)) * (scale[None, :] if SWAP else scale[:, None])

    if BY_CHANNEL:
        gain = tl.load(weight_scale + weight_row)
        total *= gain[:, None] if SWAP else gain[None, :]
    result = total.to(out.dtype.element_ty)
    if SWAP:
        result = tl.trans(result)
    target = out + (split * rows + row).to(tl.int64)[:, None] * columns + column[None, :]
    tl.store(target, result, real[:, None] & (column[None, :] < columns))


@triton.jit
def _unpacked(
    weight: tl.tensor, scales: tl.tensor, row: tl.tensor, first: tl.tensor, DEPTH: tl.constexpr, STEP: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """STEP channels of rows: INT4 in its scales' format, MXFP4 in bfloat16. Those past DEPTH are finite."""
    RUNS: tl.constexpr = STEP // 32
    byte, run = first // 2 + tl.arange(0, STEP // 2)[None, :], first + 32 * tl.arange(0, RUNS)[None, :]
    packed = tl.load(weight + row * (DEPTH // 2) + byte, (DEPTH % STEP == 0) | (byte < DEPTH // 2), 0)
    scale = tl.load(scales + row * (DEPTH // GROUP) + run // GROUP, (DEPTH % STEP == 0) | (run < DEPTH), 0)
    nibbles = tl.reshape(tl.join(packed & 15, packed >> 4), (row.shape[0], RUNS, 32)).to(tl.int32)
    if scale.dtype == tl.uint8:
        # As the top of a float16, with its exponent's first three bits clear, e2m1 is 2^14 too small.
        small = ((nibbles & 8) << 12 | (nibbles & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True)
        gain = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        values = (small.to(tl.float32) * 16384.0 * gain[:, :, None]).to(tl.bfloat16)
    else:
        # In the mantissa of 2^23 a nibble is a whole number, which spares the slow conversion from an integer.
        whole = (nibbles | 0x4B000000).to(tl.float32, bitcast=True) - 8388616.0
        values = (whole * scale.to(tl.float32)[:, :, None]).to(scale.dtype)
    return tl.reshape(values, (row.shape[0], STEP))
