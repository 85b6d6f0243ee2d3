"""Hyper-connections in two launches a sublayer.

The first is cut along the channels. It merges the last update, and multiplies the new streams by the next mixer. The
second is cut by token: one program reads and norms the streams, while another does Sinkhorn's rounds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.configs.geometry import Streams
from muster.kernels.layers.gpu import hopper, matmul
from muster.kernels.layers.gpu.activation import store_blocks
from muster.kernels.layers.gpu.operands import Operand
from muster.kernels.layers.interface import FP8_BLOCK, Mixer, Normed, Residual, Weight
from muster.kernels.overlap import follow_previous, overlaps
from muster.kernels.sizes import cdiv, next_power_of_2

_TOKENS, _CHANNELS = 16, 64  # of a tile
_HOPPER_THREADS, _HOPPER_CHANNELS, _HOPPER_COLUMNS = 128, 128, 32  # as in streams.cu
_PROGRAMS = 1024


def merge_streams(residual: Residual) -> Tensor:
    return residual.streams if residual.update is None else _merged(residual, None)[0]


def read_streams(
    residual: Residual, mixer: Mixer, sizes: Streams, gain: Tensor, eps: float, reader: Weight | None = None
) -> tuple[Normed, Residual]:
    streams, sums = _merged(residual, mixer)
    tokens, count, hidden = streams.shape
    plain, rounded, shares = streams.new_empty(tokens, hidden), None, None
    if reader is not None and reader.takes == torch.float8_e4m3fn:
        values, scale = Operand.empty(tokens, hidden, reader.takes, streams.device)
        assert scale is not None
        rounded = values, scale
    if len(mixer.scale) > 1:
        shares = sums.new_empty(tokens, 1 + count, count)
    blocks = next_power_of_2(cdiv(hidden, FP8_BLOCK))
    _read[tokens, 1 if shares is None else 2](
        streams, *streams.stride()[:2], sums, mixer.base, mixer.scale, gain, plain, *(rounded or (None, None)), shares,
        eps, sizes.eps, hidden, count, next_power_of_2(count), sizes.rounds, sums.shape[1],
        next_power_of_2(sums.shape[1]), sums.shape[2], blocks, FP8_BLOCK, num_warps=min(16, max(1, blocks // 4)),
        launch_pdl=overlaps(),
    )  # fmt: skip
    return Normed(plain, rounded), Residual(streams, shares)


def _merged(residual: Residual, mixer: Mixer | None) -> tuple[Tensor, Tensor]:
    """Also [tokens, parts, columns]: the terms of the mixer's products, and then of the squares."""
    streams, shares, update = residual
    (tokens, count, hidden), card = streams.shape, matmul._card(streams.device)
    out, update = (streams, None) if update is None else (streams.new_empty(streams.shape), update.contiguous())
    projection, products = (mixer.projection, len(mixer.base)) if mixer else (None, 0)
    given = streams, *streams.stride()[:2], shares, update, out, projection
    is_aligned = not any(each % 8 for each in (streams.storage_offset(), *streams.stride()[:2]))
    if (
        hopper.runs_on(card)
        and (streams.dtype, count, hidden % _HOPPER_CHANNELS) == (torch.bfloat16, 4, 0)
        and is_aligned
    ):
        parts = hidden // _HOPPER_CHANNELS
        sums = streams.new_empty(tokens, parts, _HOPPER_COLUMNS, dtype=torch.float32)
        grid = parts, min(cdiv(tokens, _TOKENS), max(1, 2 * card.multiprocessors // parts))
        hopper._kernel("streams.cu", "merge_streams", streams.device)(
            grid, _HOPPER_THREADS, *given, sums, tokens, hidden, products
        )
        return out, sums
    tiles = cdiv(hidden, _CHANNELS)
    turns = min(tiles, 8, next_power_of_2(cdiv(cdiv(tokens, _TOKENS) * tiles, _PROGRAMS)))
    sums = streams.new_empty(tokens, cdiv(tiles, turns), max(16, next_power_of_2(products + 1)), dtype=torch.float32)
    _merge[sums.shape[1], cdiv(tokens, _TOKENS)](
        *given, sums, tokens, hidden, count, next_power_of_2(count), products, sums.shape[2], _TOKENS, _CHANNELS, turns,
        "ieee" if streams.dtype == torch.float32 else "tf32", num_stages=1, launch_pdl=overlaps(),
    )  # fmt: skip
    return out, sums


@triton.jit(do_not_specialize=["tokens"])
def _merge(
    streams: tl.tensor, token_stride: tl.tensor, stream_stride: tl.tensor, shares: tl.tensor, update: tl.tensor,
    out: tl.tensor, projection: tl.tensor, sums: tl.tensor, tokens: tl.tensor, HIDDEN: tl.constexpr,
    COUNT: tl.constexpr, PADDED: tl.constexpr, PRODUCTS: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr, TURNS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A row of a tile has the same CHANNELS of each new stream, side by side."""
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    place, column = tl.arange(0, PADDED * CHANNELS), tl.arange(0, COLUMNS)[None, :]
    stream, first = place // CHANNELS, tl.program_id(0) * TURNS * CHANNELS + place % CHANNELS
    real, is_product = (token < tokens) & (stream < COUNT), (column < PRODUCTS) & (stream[:, None] < COUNT)
    if PRODUCTS:
        projection += column * (COUNT * HIDDEN) + (stream * HIDDEN + first)[:, None]
    follow_previous()
    taken = []
    if update is not None:
        for source in tl.static_range(1 + COUNT):
            taken += [tl.load(shares + (token * (1 + COUNT) + source) * COUNT + stream, real, 0.0)]
    products, squares = tl.zeros((TOKENS, COLUMNS), tl.float32), tl.zeros((TOKENS,), tl.float32)
    for turn in range(TURNS):
        channel = first + turn * CHANNELS
        inside, old = real & (channel < HIDDEN), streams + token * token_stride + channel
        if PRODUCTS:
            mixer = tl.load(projection + turn * CHANNELS, is_product & (channel[:, None] < HIDDEN), 0.0)
        if update is None:
            new = tl.load(old + stream * stream_stride, inside, 0.0)
        else:
            total = taken[0] * tl.load(update + token * HIDDEN + channel, inside, 0.0)
            for source in tl.static_range(COUNT):
                total += taken[1 + source] * tl.load(old + source * stream_stride, inside, 0.0)
            new = total.to(out.dtype.element_ty)
            tl.store(out + (token * COUNT + stream) * HIDDEN + channel, new, inside)
        if PRODUCTS:
            # Without the `where`, Triton moves all of the merge into the product's layout, and spills.
            wide = tl.where(token < tokens, new.to(tl.float32), 0.0)
            products = tl.dot(wide, mixer, products, input_precision=PRECISION)
            squares += tl.sum(wide * wide, 1)
    if PRODUCTS:
        own = sums + (token * tl.num_programs(0) + tl.program_id(0)) * COLUMNS
        tl.store(own + column, products, (token < tokens) & (column < PRODUCTS))
        tl.store(own + PRODUCTS, squares[:, None], token < tokens)


@triton.jit
def _read(
    streams: tl.tensor, token_stride: tl.tensor, stream_stride: tl.tensor, sums: tl.tensor, base: tl.tensor,
    scale: tl.tensor, gain: tl.tensor, plain: tl.tensor, rounded: tl.tensor, rounded_scales: tl.tensor,
    shares: tl.tensor, norm_eps: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr, COUNT: tl.constexpr,
    PADDED: tl.constexpr, ROUNDS: tl.constexpr, PARTS: tl.constexpr, PART_BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, stream, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED), tl.arange(0, COLUMNS)
    block, part = tl.arange(0, BLOCKS)[:, None], tl.arange(0, PART_BLOCK)[:, None]
    channel = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (channel < HIDDEN) & (tl.program_id(1) == 0)
    gains = tl.load(gain + channel, inside, 0.0)
    PRODUCTS: tl.constexpr = COUNT if shares is None else (2 + COUNT) * COUNT
    used = column < PRODUCTS
    lift, slope = tl.load(base + column, used, 0.0), tl.load(scale + tl.minimum(column // COUNT, 2), used, 0.0)
    follow_previous()
    olds = []
    for each in tl.static_range(COUNT):
        olds += [tl.load(streams + token * token_stride + each * stream_stride + channel, inside, 0.0)]
    totals = tl.sum(
        tl.load(sums + (token * PARTS + part) * COLUMNS + column, (part < PARTS) & (column <= PRODUCTS), 0.0), 0
    )
    logits = totals * tl.rsqrt(_one(totals, PRODUCTS) / (COUNT * HIDDEN) + norm_eps) * slope + lift
    gates = tl.sigmoid(logits)

    if tl.program_id(1) == 0:
        values = tl.zeros((BLOCKS, BLOCK), tl.float32)
        for each in tl.static_range(COUNT):
            values += (_one(gates, each) + eps) * olds[each].to(tl.float32)
        values *= tl.rsqrt(tl.sum(tl.sum(values * values, 1), 0) / HIDDEN + norm_eps) * gains
        tl.store(plain + token * HIDDEN + channel, values.to(plain.dtype.element_ty), inside)
        if rounded is not None:
            store_blocks(rounded, rounded_scales, values, token, block, block * BLOCK < HIDDEN, HIDDEN)
    elif shares is not None:
        own = shares + token * ((1 + COUNT) * COUNT)
        tl.store(own + column - COUNT, 2 * gates, (column >= COUNT) & (column < 2 * COUNT))
        source, target = stream[:, None], stream[None, :]
        real, place = (source < COUNT) & (target < COUNT), (1 + source) * COUNT + target
        carry = tl.gather(logits, tl.reshape(tl.where(real, COUNT + place, 0), PADDED * PADDED), 0)
        carry = tl.where(real, tl.reshape(carry, PADDED, PADDED), -1e30)
        carry = tl.exp(carry - tl.max(carry, 1, keep_dims=True))
        carry = tl.where(real, carry / tl.sum(carry, 1, keep_dims=True) + eps, 0.0)
        carry /= tl.sum(carry, 0, keep_dims=True) + eps
        for _ in range(ROUNDS - 1):
            carry /= tl.sum(carry, 1, keep_dims=True) + eps
            carry /= tl.sum(carry, 0, keep_dims=True) + eps
        tl.store(own + place, carry, real)


@triton.jit
def _one(values: tl.tensor, place: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == place, values, 0.0), 0)
