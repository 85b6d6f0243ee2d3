"""Sizes and launches Hopper's products: matmul.cu for few rows, tall.cu for many."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from muster.errors import ConfigError
from muster.kernels.card import Card
from muster.kernels.cuda.compiler import cubin, nvrtc
from muster.kernels.cuda.driver import Kernel, tensor_map
from muster.kernels.layers.gpu.operands import Groups, Operand
from muster.kernels.layers.interface import Weight
from muster.kernels.sizes import cdiv

_THREADS, _COLUMNS, _STEP, _MOST_STAGES = 128, 64, 128, 16  # as in matmul.cu
_TALL_THREADS, TALL_ROWS, _TALL_HALF = 384, 128, 128  # as in tall.cu
_HEIGHTS = (8, 16, 32, 64, 96, 128)

# From sweeps over whole layers on an H200.
_SMALL_BYTES = 8 << 20  # a matrix under this, such as a router, cannot fill the GPU with tall tiles
_MOST_ROWS = {"fp8": 128, "small": 128, "plain": 32}  # past these, Triton or cuBLAS is as fast
_SHALLOW_TURNS = 7  # a block with fewer spends its time starting
_TALL_FILL = 0.4  # of the multiprocessors. With fewer tiles than that, Triton's smaller ones end sooner.


class Tile(NamedTuple):
    rows: int
    unroll: int
    resident: int  # the blocks that divide a multiprocessor's shared memory among them
    shares: int  # the blocks that divide the depth, each writing a part
    sweep: int  # the tiles of columns that one block takes
    read_once: bool  # the weights are the first to leave the L2 cache


@functools.cache
def runs_on(card: Card) -> bool:
    try:
        return card.capability == (9, 0) and bool(nvrtc())
    except ConfigError:
        return False


def suits(x: Tensor, weights: Tensor, grouped: bool) -> bool:
    item, (height, depth) = weights.element_size(), weights.shape[-2:]
    if weights.dtype not in (torch.float8_e4m3fn, torch.bfloat16) or depth * item % (2 * _STEP):
        return False
    offsets = x.data_ptr(), weights.data_ptr(), *(stride * item for stride in x.stride()[:-1])
    if height % (_COLUMNS if x.ndim == 3 else 2) or any(offset % 16 for offset in offsets):
        return False
    kind = "fp8" if item == 1 else "small" if weights.nbytes < _SMALL_BYTES else "plain"
    return grouped or len(x) <= _MOST_ROWS[kind]


def _dense_tile(rows: int, columns: int, steps: int, most_parts: int, card: Card) -> Tile:
    height = next(each for each in _HEIGHTS if each >= rows)
    if columns * steps * _STEP < _SMALL_BYTES:
        height = min(height, 32)
    unroll, tiles = 4 if height <= 32 and steps % 4 == 0 else 2, cdiv(rows, height) * cdiv(columns, _COLUMNS)
    shares = max(1, min(most_parts, steps // unroll, card.multiprocessors // tiles))
    # While blocks are few, each takes a whole multiprocessor, or they would pile onto those that come free first.
    return Tile(height, unroll, 1 if tiles <= card.multiprocessors else 2, shares, 1, rows <= height)


def _grouped_tile(groups: Groups, columns: int, steps: int, most_parts: int, card: Card) -> Tile:
    height, tiles = groups.tile_rows, len(groups.tiles) * cdiv(columns, _COLUMNS)
    unroll = 4 if height in (8, 32) and steps % 4 == 0 else 2
    if (sweep := min(_SHALLOW_TURNS * unroll // steps, cdiv(tiles, 4 * card.multiprocessors))) > 1:
        return Tile(height, unroll, 4, 1, sweep, height <= 16)
    shares = max(1, min(most_parts, steps // unroll, 2 * card.multiprocessors // tiles))
    return Tile(height, unroll, 3 if height == 16 else 2, shares, 1, height == 8)


@functools.cache
def kernel(source: str, name: str, device: torch.device, **defines: int) -> Kernel:
    return Kernel(Path(__file__).with_name(source), name, defines, device)


def _defines(rows: int, unroll: int, *, fp8: bool, by_channel: bool = False) -> dict[str, int]:
    return {"ROWS": rows, "UNROLL": unroll, "FP8": fp8, "BY_CHANNEL": by_channel}


@functools.cache
def compile_ahead() -> None:
    """Fills the compiler's cache in the background, with the kernels that a first step usually waits for."""
    tiles = [(rows, unroll) for rows in _HEIGHTS for unroll in (4, 2) if unroll == 2 or rows <= 32]
    wanted = [("matmul.cu", _defines(*tile, fp8=fp8)) for tile in tiles for fp8 in (True, False)]
    wanted += [("tall.cu", {"GATED": gated, "CLAMPED": 0}) for gated in (0, 1)]
    pool = ThreadPoolExecutor(4)
    for source, defines in wanted:
        pool.submit(cubin, Path(__file__).with_name(source), defines)
    pool.shutdown(wait=False)


def matmul(
    x: Operand, weight: Weight, dtype: torch.dtype, groups: Groups | None, most_parts: int, card: Card
) -> Tensor:
    """Where x is [rows, heads, depth], each head has a matrix of its own, and their results lie side by side."""
    values, item = weight.values, weight.values.element_size()
    (height, depth), heads = values.shape[-2:], x.values.shape[1] if x.values.ndim == 3 else 1
    pitch = values.stride(0) // depth if values.ndim == 3 else 0  # in rows, from one matrix of a stack to the next
    rows, _, tiles, counts, members, are_new = groups or (len(x.values), 0, None, None, None, False)
    columns, steps = heads * height, depth * item // _STEP
    sizes = columns, steps, most_parts, card
    tile = _grouped_tile(groups, *sizes) if groups else _dense_tile(rows, *sizes)
    out = values.new_empty(tile.shares, rows, columns, dtype=dtype if tile.shares == 1 else torch.float32)

    stage_bytes = tile.unroll * ((_COLUMNS + tile.rows) * _STEP + 4 * (tile.rows + 2))
    rest_bytes = 8 * _MOST_STAGES + 12 * tile.rows
    room = (card.shared_bytes + 1024) // tile.resident - 1024 - rest_bytes  # the driver adds a KiB to each block
    stages = min(max(2, room // stage_bytes), cdiv(steps // tile.unroll, tile.shares) * tile.sweep, _MOST_STAGES)
    grid = tile.shares * cdiv(columns, _COLUMNS * tile.sweep), cdiv(rows, tile.rows) if tiles is None else len(tiles)
    defines = _defines(tile.rows, tile.unroll, fp8=item == 1, by_channel=weight.is_by_channel)
    kernel("matmul.cu", "matmul", values.device, **defines)(
        grid, _THREADS, x.values, x.values.stride(0) * item, x.values.stride(1) * item, x.scale, weight.scale,
        tiles, counts, members, groups.capacity if groups else 0, rows // len(x.values), out,
        out.dtype == torch.float32, rows, columns, height, pitch, steps, tile.shares, tile.sweep, stages,
        tile.read_once, are_new,
        *tensor_map(values.data_ptr(), (len(values) - 1) * pitch + height, depth * item, _COLUMNS),
        shared_bytes=stages * stage_bytes + rest_bytes,
    )  # fmt: skip
    return out


def suits_tall(weight: Weight, dtype: torch.dtype) -> bool:
    values = weight.values
    if values.dtype != torch.float8_e4m3fn or weight.is_by_channel or dtype != torch.bfloat16:
        return False
    return values.shape[-1] % _STEP == 0 and values.shape[-2] % 8 == 0 and values.data_ptr() % 16 == 0


def fills_tall(rows: int, weight: Weight, card: Card) -> bool:
    tiles = cdiv(rows, TALL_ROWS) * cdiv(len(weight.values), 2 * _TALL_HALF)
    return rows > TALL_ROWS and tiles >= _TALL_FILL * card.multiprocessors


def gates_tall(weight: Weight) -> bool:
    return weight.bias is None and weight.values.shape[-2] % (2 * _TALL_HALF) == 0


def tall_matmul(
    x: Operand, weight: Weight, groups: Groups | None, card: Card, *, gated: bool = False, limit: float | None = None
) -> Operand:
    """In bfloat16 or, gated, in FP8."""
    values, (columns, depth) = weight.values, weight.values.shape[-2:]
    rows, _, tiles, counts, members, _ = groups or (len(x.values), 0, None, None, None, False)
    row_tiles = cdiv(rows, TALL_ROWS) if tiles is None else len(tiles)
    width, dtype = (columns // 2, values.dtype) if gated else (columns, torch.bfloat16)
    out = Operand.empty(rows, width, dtype, values.device)
    kernel("tall.cu", "tall_matmul", values.device, GATED=gated, CLAMPED=limit is not None)(
        (min(card.multiprocessors, row_tiles * cdiv(columns, 2 * _TALL_HALF)), 1), _TALL_THREADS, x.values,
        x.values.stride(0), x.scale, weight.scale, tiles, counts, members, groups.capacity if groups else 0,
        rows // len(x.values), *out, rows, row_tiles, columns, depth // _STEP, float(limit or 0),
        *tensor_map(values.data_ptr(), values.numel() // depth, depth, _TALL_HALF),
    )  # fmt: skip
    return out
