"""Rope for a step's queries and keys in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.overlap import follow_previous, overlaps

_HEADS = 16  # in one program


def rope(query: Tensor, key: Tensor, out: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> None:
    pairs = query.shape[2] // 2
    _rope[len(query), triton.cdiv(max(query.shape[1], key.shape[1]), _HEADS)](
        query, key, out, positions, table, query.shape[1], key.shape[1],
        *query.stride()[:2], *key.stride()[:2], *out.stride()[:2],
        pairs, triton.next_power_of_2(pairs), _HEADS, interleaved, launch_pdl=overlaps(),
    )  # fmt: skip


@triton.jit
def _rope(
    query: tl.tensor, key: tl.tensor, out: tl.tensor, positions: tl.tensor, table: tl.tensor, query_heads: tl.tensor,
    key_heads: tl.tensor, query_stride: tl.tensor, query_head_stride: tl.tensor, key_stride: tl.tensor,
    key_head_stride: tl.tensor, out_stride: tl.tensor, out_head_stride: tl.tensor, PAIRS: tl.constexpr,
    BLOCK: tl.constexpr, HEADS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    follow_previous()
    angles = table + tl.maximum(tl.load(positions + token), 0).to(tl.int64) * (2 * PAIRS) + pair
    cos, sin = tl.load(angles, pair < PAIRS), tl.load(angles + PAIRS, pair < PAIRS)
    first = 2 * pair if INTERLEAVED else pair
    gap: tl.constexpr = 1 if INTERLEAVED else PAIRS

    source = query + token * query_stride + head * query_head_stride + first
    target = out + token * out_stride + head * out_head_stride + first
    _turn(source, target, (head < query_heads) & (pair < PAIRS), cos, sin, gap)
    keys = key + token * key_stride + head * key_head_stride + first
    _turn(keys, keys, (head < key_heads) & (pair < PAIRS), cos, sin, gap)


@triton.jit
def _turn(
    source: tl.tensor, target: tl.tensor, inside: tl.tensor, cos: tl.tensor, sin: tl.tensor, GAP: tl.constexpr
) -> None:
    a, b = tl.load(source, inside).to(tl.float32), tl.load(source + GAP, inside).to(tl.float32)
    tl.debug_barrier()  # in place: where warps hold copies of an element, all must read it before one writes
    tl.store(target, a * cos - b * sin, inside)
    tl.store(target + GAP, b * cos + a * sin, inside)
