"""Writing tokens into pages, reading pages back as bfloat16, and moving indices from one paging to another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS
from muster.kernels.attention.interface import GroupedShape, LatentShape
from muster.kernels.attention.portable.fp8 import PAGE, load_heads, load_latents, quantize
from muster.kernels.card import Card
from muster.kernels.overlap import follow_previous, overlaps
from muster.kernels.sizes import cdiv, next_power_of_2


def store_pair(kv: Tensor, slots: Tensor, first: Tensor, second: Tensor) -> None:
    """Caches two [tokens, heads, width] tensors side by side: keys and values, or latents and rope keys."""
    _, heads, width = first.shape
    if kv.dtype == torch.uint8:
        _store_fp8_pair[(len(slots),)](
            kv, slots, first, *first.stride()[:2], second, *second.stride()[:2], heads, width, kv.shape[2],
            *map(next_power_of_2, (heads, width)), launch_pdl=overlaps(),
        )  # fmt: skip
        return
    _store_pair[(len(slots),)](
        kv, slots, first, *first.stride()[:2], second, *second.stride()[:2], heads, width, second.shape[2],
        next_power_of_2(heads * width), launch_pdl=overlaps(),
    )  # fmt: skip


def store_latents(kv: Tensor, slots: Tensor, latent: Tensor, rope_key: Tensor) -> None:
    if kv.dtype != torch.uint8:
        store_pair(kv, slots, latent[:, None], rope_key[:, None])
        return
    _store_fp8[(len(slots),)](
        kv, slots, latent, latent.stride(0), rope_key, rope_key.stride(0), latent.shape[1], rope_key.shape[1],
        kv.shape[2], num_warps=1, launch_pdl=overlaps(),
    )  # fmt: skip


def dequantize_pages(
    kv: Tensor, pages: Tensor, shape: LatentShape, card: Card, fills: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A bfloat16 cache of `pages` laid end to end, and the table that says where each page of `kv` went.

    With `fills`, a page has zeros from that token on.
    """
    wide = kv.new_empty(len(pages), PAGE_TOKENS, shape.latent_dim + shape.rope_dim, dtype=torch.bfloat16)
    places = pages.new_empty(len(kv))
    _dequantize[len(pages), PAGE_TOKENS // 16](
        kv, pages, fills, wide, places, shape.latent_dim, shape.rope_dim, kv.shape[2], shape.fp8_cache,
        card.native_fp8, 16,
    )  # fmt: skip
    return wide, places


def gather_pairs(kv: Tensor, pages: Tensor, fills: Tensor, shape: GroupedShape, card: Card) -> Tensor:
    """The same for a grouped cache: bfloat16 [tokens, keys and values]."""
    heads = 2 * shape.kv_heads
    out = kv.new_empty(len(pages) * PAGE_TOKENS, heads * shape.head_dim, dtype=torch.bfloat16)
    _gather_pairs[len(pages), heads](
        kv, pages, fills, out, heads, shape.head_dim, kv.stride(1), shape.fp8_cache, card.native_fp8
    )
    return out


def repage(indices: Tensor, table: Tensor, rows: Tensor | None = None) -> Tensor:
    """Sends each index's page through `table` (through its token's row of it, given `rows`). -1 stays -1."""
    out = torch.empty_like(indices)
    tokens, width = indices.shape
    _repage[tokens, cdiv(width, 1024)](indices, table, table.stride(0), rows, out, width, 1024)
    return out


@triton.jit
def _store_pair(
    kv: tl.tensor, slots: tl.tensor,
    first: tl.tensor, first_token: tl.tensor, first_head: tl.tensor,
    second: tl.tensor, second_token: tl.tensor, second_head: tl.tensor,
    HEADS: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    follow_previous()
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        at = tl.arange(0, BLOCK)
        target = kv + slot * (HEADS * (FIRST + SECOND)) + at
        source = first + token * first_token + at // FIRST * first_head + at % FIRST
        tl.store(target, tl.load(source, at < HEADS * FIRST), at < HEADS * FIRST)
        source = second + token * second_token + at // SECOND * second_head + at % SECOND
        tl.store(target + HEADS * FIRST, tl.load(source, at < HEADS * SECOND), at < HEADS * SECOND)


@triton.jit
def _store_fp8_pair(
    kv: tl.tensor, slots: tl.tensor,
    key: tl.tensor, key_token: tl.tensor, key_head: tl.tensor,
    value: tl.tensor, value_token: tl.tensor, value_head: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BYTES: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, head, channel = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_BLOCK), tl.arange(0, BLOCK)
    inside = (head < HEADS)[:, None] & (channel < WIDTH)
    follow_previous()
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        scales = (kv + slot * BYTES + 2 * HEADS * WIDTH).to(tl.pointer_type(tl.float32))
        for second in tl.static_range(2):
            rows = (
                value + token * value_token + head * value_head if second else key + token * key_token + head * key_head
            )
            raw, scale = quantize(tl.load(rows[:, None] + channel, inside, 0.0).to(tl.float32))
            tl.store(kv + slot * BYTES + (second * HEADS + head)[:, None] * WIDTH + channel, raw, inside)
            tl.store(scales + second * HEADS + head, scale, head < HEADS)


@triton.jit
def _store_fp8(
    kv: tl.tensor, slots: tl.tensor, latent: tl.tensor, latent_stride: tl.tensor,
    rope_key: tl.tensor, rope_stride: tl.tensor, LATENT: tl.constexpr, ROPE: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (LATENT + 127) // 128
    token = tl.program_id(0).to(tl.int64)
    follow_previous()
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        channel = tl.arange(0, TILES)[:, None] * (LATENT // TILES) + tl.arange(0, LATENT // TILES)
        raw, scale = quantize(tl.load(latent + token * latent_stride + channel).to(tl.float32))
        target = kv + slot * BYTES
        tl.store(target + channel, raw)
        tl.store((target + LATENT).to(tl.pointer_type(tl.float32)) + tl.arange(0, TILES), scale)
        turned = tl.load(rope_key + token * rope_stride + tl.arange(0, ROPE))
        tl.store((target + LATENT + 4 * TILES).to(tl.pointer_type(tl.bfloat16)) + tl.arange(0, ROPE), turned)


@triton.jit(do_not_specialize=["fills"])
def _gather_pairs(
    kv: tl.tensor, pages: tl.tensor, fills: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, SLOT_STRIDE: tl.constexpr, FP8: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    place, head, offset, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, PAGE), tl.arange(0, WIDTH)
    tokens = kv + (tl.load(pages + place).to(tl.int64) * PAGE + offset) * SLOT_STRIDE
    valid = offset < tl.load(fills + place)
    if FP8:
        values = load_heads(tokens, valid, head, HEADS, WIDTH, WIDTH, NATIVE)
    else:
        values = tl.load(tokens[:, None] + head * WIDTH + channel, valid[:, None], 0.0)
    tl.store(out + ((place.to(tl.int64) * PAGE + offset)[:, None] * HEADS + head) * WIDTH + channel, values)


@triton.jit(do_not_specialize=["fills"])
def _dequantize(
    kv: tl.tensor, pages: tl.tensor, fills: tl.tensor, wide: tl.tensor, places: tl.tensor, LATENT: tl.constexpr,
    ROPE: tl.constexpr, SLOT_STRIDE: tl.constexpr, FP8: tl.constexpr, NATIVE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0)
    page = tl.load(pages + place).to(tl.int64)
    offset = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tokens, valid = kv + (page * PAGE + offset) * SLOT_STRIDE, offset < PAGE
    if fills is not None:
        valid = offset < tl.load(fills + place)
    if FP8:
        latent, turned = load_latents(tokens, valid, LATENT, ROPE, NATIVE)
    else:
        latent = tl.load(tokens[:, None] + tl.arange(0, LATENT), valid[:, None], 0.0)
        turned = tl.load(tokens[:, None] + LATENT + tl.arange(0, ROPE), valid[:, None], 0.0)
    target = wide + (place.to(tl.int64) * PAGE + offset)[:, None] * (LATENT + ROPE)
    tl.store(target + tl.arange(0, LATENT), latent)
    tl.store(target + LATENT + tl.arange(0, ROPE), turned)
    tl.store(places + page, place)  # a page that two requests share has two copies, and either will do


@triton.jit(do_not_specialize=["table_stride", "rows"])
def _repage(
    indices: tl.tensor, table: tl.tensor, table_stride: tl.tensor, rows: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + token * WIDTH + at, at < WIDTH, -1)
    if rows is not None:
        table += tl.load(rows + token) * table_stride
    page = tl.load(table + index // PAGE, index >= 0, 0)
    tl.store(out + token * WIDTH + at, tl.where(index >= 0, page * PAGE + index % PAGE, -1), at < WIDTH)
