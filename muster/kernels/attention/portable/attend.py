"""One flash-attention kernel over pages: grouped or latent, dense or sparse, with the keys split across programs."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.attention.interface import Batch, CompressedShape, GroupedShape, LatentShape
from muster.kernels.attention.portable.fp8 import PAGE, load_heads, load_latents
from muster.kernels.card import Card
from muster.kernels.overlap import follow_previous, let_next_start, overlaps, wait_for_previous
from muster.kernels.sizes import cdiv, next_power_of_2

MAX_SPLITS = 64
_LN2 = tl.constexpr(math.log(2))


class Tiling(NamedTuple):
    """What one program takes on."""

    tokens: int  # more than one only in dense prefill, where neighbours see the same keys
    heads: int  # all of one KV head
    keys: int  # in a turn of its loop
    warps: int
    stages: int
    resident: int  # programs to aim for on each multiprocessor


def tiling_for(shape: GroupedShape | LatentShape | CompressedShape, card: Card, *, shared_keys: bool) -> Tiling:
    roomy = card.shared_bytes > 200_000
    if isinstance(shape, GroupedShape):
        heads, keys = next_power_of_2(shape.heads // shape.kv_heads), 64 if shape.head_dim <= 128 else 32
        if shared_keys:
            return Tiling(64 // min(heads, 64), min(heads, 64), keys, 4, 3 if roomy else 2, 2)
        return Tiling(1, min(max(heads, 16), 64), keys, 4, 7 if roomy else 2, 2 if roomy else 4)
    most = 64 if roomy else 32 if card.shared_bytes > 128_000 else 16
    heads = min(next_power_of_2(shape.heads), most)
    rows = most if shared_keys else max(heads, 16)
    tokens = rows // heads if shared_keys else 1
    if rows == 64:
        return Tiling(tokens, rows // tokens, 32, 8, 2, 1)
    return Tiling(tokens, rows // tokens, 32, 4, 2, 2)


def attend(
    kv: Tensor,
    query: Tensor,
    chosen: Tensor | None,
    batch: Batch,
    shape: GroupedShape | LatentShape,
    card: Card,
    tiling: Tiling,
    blocks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the float32 log-sum-exp [tokens, heads]. `blocks` is `blocks_of(spans, tiling.tokens)`."""
    tokens, heads, _ = query.shape
    if isinstance(shape, GroupedShape):
        kv_heads, width, rope = shape.kv_heads, shape.head_dim, 0
    else:
        kv_heads, width, rope = 1, shape.latent_dim, shape.rope_dim
    table = batch.page_table if chosen is None else chosen
    topk = 0 if chosen is None else chosen.shape[1]
    programs = (tokens if blocks is None else len(blocks)) * kv_heads * cdiv(heads // kv_heads, tiling.heads)
    turns = cdiv(topk or table.shape[1] * PAGE.value, 2 * tiling.keys)
    splits = max(1, min(tiling.resident * card.multiprocessors // programs, turns, MAX_SPLITS))
    parts = query.new_empty(tokens, heads, splits, width)
    part_lse = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    padded = next_power_of_2(width)
    _attend[programs, splits](
        query, *query.stride()[:2], kv, table, table.stride(0), batch.positions, batch.rows, blocks, parts, part_lse,
        shape.scale / math.log(2), heads, kv_heads, width, padded, rope, kv.stride(1), topk, kv.dtype == torch.uint8,
        card.native_fp8, tiling.tokens, tiling.heads, tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages,
        launch_pdl=overlaps(),
    )  # fmt: skip
    return merged(parts, part_lse)


def merged(parts: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads, splits, width = parts.shape
    if splits == 1:
        return parts[:, :, 0], part_lse[:, :, 0]
    out, lse = parts.new_empty(tokens, heads, width), part_lse.new_empty(tokens, heads)
    channels = min(next_power_of_2(width), 256)
    _merge[tokens * heads, cdiv(width, channels)](
        parts, part_lse, out, lse, splits, width, channels, MAX_SPLITS, 16, launch_pdl=overlaps()
    )
    return out, lse


@triton.jit(do_not_specialize=["table", "positions", "rows"])
def _attend(
    query: tl.tensor, query_token: tl.tensor, query_head: tl.tensor, kv: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, positions: tl.tensor, rows: tl.tensor, blocks: tl.tensor,
    parts: tl.tensor, part_lse: tl.tensor, scale_log2: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROPE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr, TOPK: tl.constexpr, FP8: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """With TOPK, `table` lists each token's slots; without, it is the page table. With ROPE, the cache is latent."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PER_GROUP: tl.constexpr = (GROUP + BLOCK_HEADS - 1) // BLOCK_HEADS
    block = tl.program_id(0) // (KV_HEADS * PER_GROUP)
    kv_head = tl.program_id(0) // PER_GROUP % KV_HEADS
    wait_for_previous()
    if blocks is None:
        first, count = block, 1
    else:
        first, count = tl.load(blocks + 2 * block), tl.load(blocks + 2 * block + 1)
    line = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)
    member = tl.program_id(0) % PER_GROUP * BLOCK_HEADS + line % BLOCK_HEADS
    real = (line // BLOCK_HEADS < count) & (member < GROUP)
    token, head = (first + line // BLOCK_HEADS).to(tl.int64), kv_head * GROUP + member

    channel = tl.arange(0, PADDED)
    inside = (channel < WIDTH)[None, :]
    source = query + (token * query_token + head * query_head)[:, None]
    queries = tl.load(source + channel, real[:, None] & inside, 0.0)
    if ROPE:
        turned_queries = tl.load(source + WIDTH + tl.arange(0, ROPE), real[:, None], 0.0)
    position = tl.load(positions + token, real, -1)
    length = tl.load(positions + first + count - 1) + 1
    if TOPK:
        length = tl.minimum(length, TOPK)
        table += first.to(tl.int64) * table_stride
    else:
        table += tl.load(rows + first) * table_stride
    share = tl.maximum(tl.cdiv(length, tl.num_programs(1) * BLOCK_KEYS), 2) * BLOCK_KEYS
    begin = tl.program_id(1) * share

    peak = tl.full(line.shape, -1e30, tl.float32)  # finite, so that a row with no keys yet makes no NaN
    total = tl.zeros(line.shape, tl.float32)
    mixed = tl.zeros((BLOCK_TOKENS * BLOCK_HEADS, PADDED), tl.float32)
    for start in range(begin, tl.minimum(begin + share, length), BLOCK_KEYS):
        at = start + tl.arange(0, BLOCK_KEYS)
        if TOPK:
            slot = tl.load(table + at, at < length, -1)
            valid = slot >= 0
        else:
            slot = tl.load(table + start // PAGE) * PAGE + at % PAGE
            valid = at < length
        entries = kv + slot.to(tl.int64) * SLOT_STRIDE
        cached = entries + kv_head * WIDTH
        if FP8 and ROPE:
            keys, turned = load_latents(cached, valid, WIDTH, ROPE, NATIVE)
        elif FP8:
            keys = load_heads(entries, valid, kv_head, 2 * KV_HEADS, WIDTH, PADDED, NATIVE)
        else:
            keys = tl.load(cached[:, None] + channel, valid[:, None] & inside, 0.0)
            if ROPE:
                turned = tl.load(cached[:, None] + WIDTH + tl.arange(0, ROPE), valid[:, None], 0.0)
        scores = tl.dot(queries, tl.trans(keys))
        if ROPE:
            scores = tl.dot(turned_queries, tl.trans(turned), scores)
            values = keys
        elif FP8:
            values = load_heads(entries, valid, KV_HEADS + kv_head, 2 * KV_HEADS, WIDTH, PADDED, NATIVE)
        else:
            values = tl.load(cached[:, None] + KV_HEADS * WIDTH + channel, valid[:, None] & inside, 0.0)
        seen = at[None, :] <= position[:, None] if BLOCK_TOKENS > 1 else valid[None, :]
        scores = tl.where(seen, scores * scale_log2, -float("inf"))
        mixed, total, peak = accumulate(mixed, total, peak, scores, values)

    let_next_start()  # no sooner, or its programs would pile onto the few multiprocessors with room
    part = (token * HEADS + head) * tl.num_programs(1) + tl.program_id(1)
    store_part(parts, part_lse, part, real, mixed, total, peak, WIDTH)


@triton.jit
def accumulate(
    mixed: tl.tensor, total: tl.tensor, peak: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A turn of the running softmax, to base 2."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])
    return mixed, total * fade + tl.sum(weights, 1), new_peak


@triton.jit
def store_part(
    parts: tl.tensor, part_lse: tl.tensor, part: tl.tensor, real: tl.tensor, mixed: tl.tensor, total: tl.tensor,
    peak: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, mixed.shape[1])
    divisor = tl.where(total > 0, total, 1.0)
    tl.store(parts + part[:, None] * WIDTH + channel, mixed * (1 / divisor)[:, None], real[:, None] & (channel < WIDTH))
    tl.store(part_lse + part, tl.where(total == 0, -float("inf"), (peak + tl.log2(divisor)) * _LN2), real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor, part_lse: tl.tensor, out: tl.tensor, lse: tl.tensor, splits: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, MOST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    follow_previous()
    sums = tl.load(part_lse + row * splits + tl.arange(0, MOST), tl.arange(0, MOST) < splits, -float("inf"))
    peak = tl.maximum(tl.max(sums), -1e30)
    total = tl.sum(tl.exp(sums - peak))
    mixed = tl.zeros((BLOCK, CHANNELS), tl.float32)
    for start in range(0, splits, BLOCK):
        split = start + tl.arange(0, BLOCK)
        weight = tl.exp(tl.load(part_lse + row * splits + split, split < splits, -float("inf")) - peak)
        source = parts + (row * splits + split)[:, None] * WIDTH + channel
        mixed += weight[:, None] * tl.load(source, (split < splits)[:, None] & (channel < WIDTH), 0.0).to(tl.float32)
    divisor = tl.where(total > 0, total, 1.0)
    tl.store(out + row * WIDTH + channel, tl.sum(mixed, 0) / divisor, channel < WIDTH)
    tl.store(lse + row, tl.where(total == 0, -float("inf"), peak + tl.log(divisor)))
