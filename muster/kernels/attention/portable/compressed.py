"""Compressed attention in Triton: the keys of a window, the compressor, the indexer's queries, and attention itself."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS
from muster.kernels.attention import formats
from muster.kernels.attention.compressed import Compressor
from muster.kernels.attention.interface import Batch, CompressedShape
from muster.kernels.attention.portable.attend import MAX_SPLITS, accumulate, merged, store_part, tiling_for
from muster.kernels.attention.portable.backend import TritonSelection
from muster.kernels.attention.portable.fp8 import PAGE, quantize, widen
from muster.kernels.attention.portable.indexer import hadamard, store_keys
from muster.kernels.overlap import follow_previous, let_next_start, overlaps, wait_for_previous
from muster.kernels.sizes import cdiv

_LOG2_E = tl.constexpr(math.log2(math.e))
_POOLED_AT_ONCE = 16  # tokens
_MANY_QUERIES = 1 << 12  # from which a program takes 32 of the indexer's heads, and not 8


class Keys(NamedTuple):
    """Where a launch finds each token's keys: first the window's, from the newest backwards, and then the entries."""

    own: Tensor  # the step's, which the ring does not have yet
    ring: Tensor
    positions: Tensor
    rows: Tensor
    entries: Tensor
    table: Tensor  # each token's slots if the entries `are_chosen`, or else the page table
    are_chosen: bool = False
    ratio: int = PAGE_TOKENS
    most: int = 0  # entries for a token
    block: int = 0  # the tokens of a block, as in `attend_block`


class TritonEntries(TritonSelection[CompressedShape]):
    """The stages of compressed attention that another backend may replace."""

    def attend(self, query: Tensor, sinks: Tensor, table: Tensor, keys: Keys) -> Tensor:
        shape, (tokens, heads, width) = self.shape, query.shape
        tiling = tiling_for(shape, self.card, shared_keys=False)
        programs, turns = tokens * cdiv(heads, tiling.heads), cdiv(shape.window + keys.most, 2 * tiling.keys)
        splits = max(1, min(tiling.resident * self.card.multiprocessors // programs, turns, MAX_SPLITS))
        parts = query.new_empty(tokens, heads, splits, width)
        part_lse = query.new_empty(tokens, heads, splits, dtype=torch.float32)
        _attend[programs, splits](
            query, *query.stride()[:2], sinks, table, keys.own, keys.ring, keys.positions, keys.rows, keys.entries,
            keys.table, keys.table.stride(0), int(keys.are_chosen), keys.ratio, keys.most, parts, part_lse,
            shape.norm_eps, keys.block, heads, width, shape.rope_dim, shape.window, *keys.ring.shape[1:],
            self.card.native_fp8, tiling.heads, tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages,
            launch_pdl=overlaps(),
        )  # fmt: skip
        return merged(parts, part_lse)[0]


def own_keys(projected: Tensor, norm: Tensor, positions: Tensor, table: Tensor, shape: CompressedShape) -> Tensor:
    size, dtype = formats.entry_layout(shape)
    out = projected.new_empty(len(projected), size, dtype=dtype)
    _own_keys[(len(out),)](
        projected, projected.stride(0), norm, positions, table, out, shape.norm_eps, shape.width, shape.rope_dim, size,
        num_warps=2, launch_pdl=overlaps(),
    )  # fmt: skip
    return out


def compress(compressor: Compressor, projected: Tensor, table: Tensor, batch: Batch, shape: CompressedShape) -> None:
    bias, norm, ring, entries, is_index = compressor
    count = bias.numel() // len(norm)
    _compress[(len(projected),)](
        projected, projected.stride(0), bias, norm, ring, entries, batch.positions, batch.rows, batch.slots, table,
        shape.norm_eps, *bias.shape, len(norm), shape.rope_dim, ring.shape[1], entries.shape[-1], is_index,
        min(count, _POOLED_AT_ONCE), num_stages=1, launch_pdl=overlaps(),
    )  # fmt: skip


def remember(rings: Sequence[Tensor], owns: Sequence[Tensor], batch: Batch) -> None:
    _remember[(len(batch.rows),)](
        tuple(rings), tuple(owns), tuple(own.stride(0) for own in owns), batch.positions, batch.rows,
        *(tuple(tl.constexpr(ring.shape[axis]) for ring in rings) for axis in (1, 2)), launch_pdl=overlaps(),
    )  # fmt: skip


def prepare(query: Tensor, gates: Tensor, positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """As `TritonKernels.prepare`."""
    tokens, heads, width = query.shape
    rounded, scaled = query.new_empty(query.shape, dtype=torch.uint8), gates.new_empty(gates.shape)
    each = 8 if tokens * heads < _MANY_QUERIES else 32
    _prepare[(cdiv(tokens * heads, each),)](
        query, query.stride(0), gates, gates.stride(0), positions, table, rounded, scaled, tokens, heads, width,
        table.shape[1], each, launch_pdl=overlaps(),
    )  # fmt: skip
    return rounded, scaled


@triton.jit
def _normed(values: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / values.shape[1] + eps)


@triton.jit
def _turned(
    values: tl.tensor, table: tl.tensor, position: tl.tensor, ROPE: tl.constexpr, DIRECTION: tl.constexpr
) -> tl.tensor:
    """Rope on the last channels of [rows, width]. `position` broadcasts to [rows, 1]."""
    ROWS: tl.constexpr = values.shape[0]
    PAIRS: tl.constexpr = values.shape[1] // 2
    pair = tl.arange(0, PAIRS)[None, :] - (PAIRS - ROPE // 2)
    angles = table + tl.maximum(position, 0).to(tl.int64) * ROPE + pair
    cos, sin = tl.load(angles, pair >= 0, 1.0), tl.load(angles + ROPE // 2, pair >= 0, 0.0) * DIRECTION
    first, second = tl.split(tl.reshape(values, ROWS, PAIRS, 2))
    return tl.reshape(tl.join(first * cos - second * sin, second * cos + first * sin), ROWS, 2 * PAIRS)


@triton.jit
def _store_entry(entry: tl.tensor, values: tl.tensor, ROPE: tl.constexpr) -> None:
    """As `formats.packed_entries`, for float32 [1, width]."""
    PLAIN: tl.constexpr = values.shape[1] - ROPE
    channel = tl.arange(0, values.shape[1])[None, :]
    if entry.dtype.element_ty == tl.uint8:
        raw, scale = quantize(values)
        tl.store(entry + channel, raw, channel < PLAIN)
        turned = (entry + PLAIN).to(tl.pointer_type(tl.float16)) + (channel - PLAIN)
        tl.store(turned, (values / scale[:, None]).to(tl.float16), channel >= PLAIN)
        tl.store((entry + PLAIN + 2 * ROPE).to(tl.pointer_type(tl.float32)) + tl.arange(0, 1), scale)
    else:
        tl.store(entry + channel, values.to(entry.dtype.element_ty))


@triton.jit
def _load_entries(
    entries: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, ROPE: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """In bfloat16; zeros where not `valid`."""
    PLAIN: tl.constexpr = WIDTH - ROPE
    channel = tl.arange(0, WIDTH)[None, :]
    if entries.dtype.element_ty == tl.uint8:
        plain = widen(tl.load(entries[:, None] + channel, valid[:, None] & (channel < PLAIN), 0), NATIVE)
        halves = (entries - PLAIN).to(tl.pointer_type(tl.float16))[:, None] + channel
        turned = tl.load(halves, valid[:, None] & (channel >= PLAIN), 0.0)
        scale = tl.load((entries + PLAIN + 2 * ROPE).to(tl.pointer_type(tl.float32)), valid, 0.0)
        values = ((plain + turned).to(tl.float32) * scale[:, None]).to(tl.bfloat16)
    else:
        values = tl.load(entries[:, None] + channel, valid[:, None], 0.0)
    return values


@triton.jit
def fresh_tokens(positions: tl.tensor, rows: tl.tensor, token: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """How many of a request's latest tokens are in the step, counting back from this one."""
    back = tl.arange(0, MOST)
    position, row = tl.load(positions + token), tl.load(rows + token)
    inside = back <= tl.minimum(token, position)
    is_own = tl.load(rows + token - back, inside, -1) == row
    return tl.sum((is_own & (tl.load(positions + token - back, inside, -1) == position - back)).to(tl.int32))


@triton.jit
def _own_keys(
    projected: tl.tensor, stride: tl.tensor, norm: tl.tensor, positions: tl.tensor, table: tl.tensor, out: tl.tensor,
    eps: tl.tensor, WIDTH: tl.constexpr, ROPE: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    let_next_start()
    gain = tl.load(norm + channel)
    wait_for_previous()
    values = _normed(tl.load(projected + token * stride + channel).to(tl.float32), eps) * gain
    _store_entry(out + token * SIZE, _turned(values, table, tl.load(positions + token), ROPE, 1), ROPE)


@triton.jit
def _compress(
    projected: tl.tensor, stride: tl.tensor, bias: tl.tensor, norm: tl.tensor, ring: tl.tensor, entries: tl.tensor,
    positions: tl.tensor, rows: tl.tensor, slots: tl.tensor, table: tl.tensor, eps: tl.tensor, RATIO: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, LENGTH: tl.constexpr, SIZE: tl.constexpr,
    IS_INDEX: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each token, of which only those that end an entry work."""
    COUNT: tl.constexpr = RATIO * HEIGHT // WIDTH
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    position, fresh = tl.load(positions + token), 0
    ends_entry = (position >= 0) & ((position + 1) % RATIO == 0)
    if ends_entry:
        fresh = fresh_tokens(positions, rows, token, COUNT)
    ring += tl.load(rows + token).to(tl.int64) * (LENGTH * 2 * HEIGHT)
    slot, gain = tl.load(slots + token).to(tl.int64) // (RATIO if RATIO < PAGE else PAGE), tl.load(norm + channel)
    follow_previous()
    if not ends_entry:
        return
    peak = tl.full((1, WIDTH), -1e30, tl.float32)
    total, pooled = tl.zeros_like(peak), tl.zeros_like(peak)
    for first in range(0, COUNT, AT_ONCE):
        back = first + tl.arange(0, AT_ONCE)[:, None]
        exists, column = back <= position, tl.where(back < RATIO, HEIGHT - WIDTH, 0) + channel
        cached = ring + (position - back) % LENGTH * (2 * HEIGHT)
        source = tl.where(back < fresh, projected + (token - back) * stride, cached) + column
        scores = tl.load(source + HEIGHT, exists, -float("inf"))
        scores += tl.load(bias + (RATIO - 1 - back % RATIO) * HEIGHT + column)
        new_peak = tl.maximum(peak, tl.max(scores, 0, keep_dims=True))
        weights, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        pooled = pooled * fade + tl.sum(weights * tl.load(source, exists, 0.0), 0, keep_dims=True)
        total, peak = total * fade + tl.sum(weights, 0, keep_dims=True), new_peak

    entry = _turned(_normed(pooled / total, eps) * gain, table, position + 1 - RATIO, ROPE, 1)
    if IS_INDEX:
        raw, scale = quantize(hadamard(entry))
        store_keys(entries, slot[None], raw, scale, PAGE // RATIO)
    else:
        _store_entry(entries + slot * SIZE, entry, ROPE)


@triton.jit
def _remember(
    rings: tl.tuple, owns: tl.tuple, strides: tl.tuple, positions: tl.tensor, rows: tl.tensor, lengths: tl.tuple,
    widths: tl.tuple,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    let_next_start()
    position, row = tl.load(positions + token), tl.load(rows + token).to(tl.int64)
    targets, values, masks = [], [], []
    for each in tl.static_range(len(rings)):
        channel = tl.arange(0, triton.next_power_of_2(widths[each]))
        later = tl.minimum(token + lengths[each], tl.num_programs(0) - 1)
        is_replaced = (tl.load(rows + later) == row) & (tl.load(positions + later) == position + lengths[each])
        targets += [rings[each] + (row * lengths[each] + position % lengths[each]) * widths[each] + channel]
        masks += [(channel < widths[each]) & (position >= 0) & ~is_replaced]
    wait_for_previous()
    for each in tl.static_range(len(rings)):
        values += [tl.load(owns[each] + token * strides[each] + tl.arange(0, masks[each].shape[0]), masks[each])]
    for each in tl.static_range(len(rings)):
        tl.store(targets[each], values[each], masks[each])


@triton.jit(do_not_specialize=["tokens"])
def _prepare(
    query: tl.tensor, stride: tl.tensor, gates: tl.tensor, gates_stride: tl.tensor, positions: tl.tensor,
    table: tl.tensor, query_out: tl.tensor, gates_out: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, ROPE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    token, head, real = row // HEADS, row % HEADS, row < tokens * HEADS
    follow_previous()
    position, gate = tl.load(positions + token, real, 0), tl.load(gates + token * gates_stride + head, real, 0.0)
    values = tl.load(query + (token * stride + head * WIDTH)[:, None] + channel, real[:, None], 0.0).to(tl.float32)
    raw, scale = quantize(hadamard(_turned(values, table, position[:, None], ROPE, 1)))
    tl.store(query_out + row[:, None] * WIDTH + channel, raw, real[:, None])
    tl.store(gates_out + row, gate * scale, real)


@triton.jit(do_not_specialize=["table_stride", "are_chosen", "ratio", "most"])
def _attend(
    query: tl.tensor, query_token: tl.tensor, query_head: tl.tensor, sinks: tl.tensor, rope_table: tl.tensor,
    own: tl.tensor, ring: tl.tensor, positions: tl.tensor, rows: tl.tensor, entries: tl.tensor, table: tl.tensor,
    table_stride: tl.tensor, are_chosen: tl.tensor, ratio: tl.tensor, most: tl.tensor, parts: tl.tensor,
    part_lse: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ROPE: tl.constexpr, WINDOW: tl.constexpr, LENGTH: tl.constexpr, SIZE: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The first split counts the sinks. Turning back is linear, so each split does it for its own part."""
    PER_TOKEN: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = tl.program_id(0) // PER_TOKEN
    head = tl.program_id(0) % PER_TOKEN * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    real, is_first = head < HEADS, tl.program_id(1) == 0
    wait_for_previous()
    position = tl.load(positions + token)
    if BLOCK:
        fresh, last, row = BLOCK, token - token % BLOCK + BLOCK - 1, tl.load(rows + token // BLOCK)
        newest = tl.where(position < 0, -1, tl.load(positions + last + 1 - BLOCK) + BLOCK - 1)
    else:
        fresh = fresh_tokens(positions, rows, token, triton.next_power_of_2(WINDOW))
        last, row, newest = token, tl.load(rows + token), position
    near = tl.minimum(newest + 1, WINDOW + BLOCK)
    length = near + tl.minimum((position + 1) // ratio, most)
    table += tl.where(are_chosen != 0, token, row).to(tl.int64) * table_stride
    source = query + (token.to(tl.int64) * query_token + head * query_head)[:, None] + tl.arange(0, WIDTH)
    queries = _normed(tl.load(source, real[:, None], 0.0).to(tl.float32), eps)
    queries = _turned(queries, rope_table, position, ROPE, 1).to(tl.bfloat16)

    peak = tl.load(sinks + head, real & is_first, -1e30) * _LOG2_E
    total, mixed = tl.where(real & is_first, 1.0, 0.0), tl.zeros((BLOCK_HEADS, WIDTH), tl.float32)
    share = tl.maximum(tl.cdiv(length, tl.num_programs(1) * BLOCK_KEYS), 2) * BLOCK_KEYS
    begin = tl.program_id(1) * share
    for start in range(begin, tl.minimum(begin + share, length), BLOCK_KEYS):
        at = start + tl.arange(0, BLOCK_KEYS)
        valid, listed = at < length, tl.where(are_chosen != 0, at - near, (at - near + 1) * (ratio // PAGE) - 1)
        found = entries + tl.load(table + listed, valid & (at >= near), 0).to(tl.int64) * SIZE
        found = tl.where(at < near, ring + (row.to(tl.int64) * LENGTH + (newest - at) % LENGTH) * SIZE, found)
        found = tl.where((at < fresh) & (at < near), own + (last - at).to(tl.int64) * SIZE, found)
        keys = _load_entries(found, valid, WIDTH, ROPE, NATIVE)
        scores = tl.where(valid[None, :], tl.dot(queries, tl.trans(keys)) * (_LOG2_E * WIDTH**-0.5), -float("inf"))
        mixed, total, peak = accumulate(mixed, total, peak, scores, keys)

    let_next_start()
    part = (token.to(tl.int64) * HEADS + head) * tl.num_programs(1) + tl.program_id(1)
    store_part(parts, part_lse, part, real, _turned(mixed, rope_table, position, ROPE, -1), total, peak, WIDTH)
