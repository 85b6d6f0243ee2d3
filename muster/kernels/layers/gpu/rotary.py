"""Rope for a step's queries and keys in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.overlap import follow_previous, overlaps
from muster.kernels.sizes import cdiv, next_power_of_2

_HEADS = 16  # in one program


def rope(query: Tensor, key: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> None:
    (tokens, heads, width), key_heads = query.shape, key.shape[1]
    _rope[tokens, cdiv(max(heads, key_heads), _HEADS)](
        query, key, positions, table, heads, key_heads, *query.stride()[:2], *key.stride()[:2], width // 2,
        next_power_of_2(width // 2), _HEADS, interleaved, launch_pdl=overlaps(),
    )  # fmt: skip


@triton.jit
def _rope(
    query: tl.tensor, key: tl.tensor, positions: tl.tensor, table: tl.tensor, query_heads: tl.tensor,
    key_heads: tl.tensor, query_stride: tl.tensor, query_head_stride: tl.tensor, key_stride: tl.tensor,
    key_head_stride: tl.tensor, PAIRS: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    follow_previous()
    angles = table + tl.maximum(tl.load(positions + token), 0).to(tl.int64) * (2 * PAIRS) + pair
    cos, sin = tl.load(angles, pair < PAIRS), tl.load(angles + PAIRS, pair < PAIRS)
    _turn(query + token * query_stride + head * query_head_stride, head < query_heads, cos, sin, PAIRS, INTERLEAVED)
    _turn(key + token * key_stride + head * key_head_stride, head < key_heads, cos, sin, PAIRS, INTERLEAVED)


@triton.jit
def _turn(
    heads: tl.tensor, real: tl.tensor, cos: tl.tensor, sin: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> None:
    """In place: where warps hold copies of an element, all must read it before one writes."""
    BLOCK: tl.constexpr = cos.shape[1]
    if INTERLEAVED:
        channel = tl.arange(0, 2 * BLOCK)[None, :]
        inside = real & (channel < 2 * PAIRS)
        a, b = tl.split(tl.reshape(tl.load(heads + channel, inside).to(tl.float32), (heads.shape[0], BLOCK, 2)))
        tl.debug_barrier()
        tl.store(heads + channel, tl.interleave(a * cos - b * sin, b * cos + a * sin), inside)
    else:
        channel = tl.arange(0, BLOCK)[None, :]
        inside = real & (channel < PAIRS)
        a, b = tl.load(heads + channel, inside).to(tl.float32), tl.load(heads + PAIRS + channel, inside).to(tl.float32)
        tl.debug_barrier()
        tl.store(heads + channel, a * cos - b * sin, inside)
        tl.store(heads + PAIRS + channel, b * cos + a * sin, inside)
