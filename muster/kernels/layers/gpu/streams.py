"""Hyper-connections in three launches a sublayer, or on Hopper in one for few tokens (read.cu).

The first does Sinkhorn's rounds. The second is cut along the channels: it merges the last update, and multiplies the
new streams by the next mixer. The third is cut by token, and reads and norms the streams.

Logits are read without a wait for the kernel before, since a sublayer's products lie between that and their writer.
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
from muster.kernels.overlap import follow_previous, let_next_start, overlaps, wait_for_previous
from muster.kernels.sizes import cdiv, next_power_of_2

_TOKENS, _CHANNELS = 16, 64  # of a tile
_HOPPER_THREADS, _HOPPER_CHANNELS, _HOPPER_COLUMNS = 128, 128, 32  # as in streams.cu
_CLUSTER, _FEW_TOKENS = 8, 8  # for read.cu
_PROGRAMS = 1024
_BALANCED_TOKENS = 8  # by one program


def merge_streams(residual: Residual, sizes: Streams) -> Tensor:
    return residual.streams if residual.update is None else _merged(residual, None, sizes)[0]


def read_streams(
    residual: Residual, mixer: Mixer, sizes: Streams, gain: Tensor, eps: float, reader: Weight | None = None
) -> tuple[Normed, Residual]:
    streams = residual.streams
    tokens, count, hidden = streams.shape
    plain, rounded, logits = streams.new_empty(tokens, hidden), None, None
    if reader is not None and reader.takes == torch.float8_e4m3fn:
        values, scale = Operand.empty(tokens, hidden, reader.takes, streams.device)
        assert scale is not None
        rounded = values, scale
    if len(mixer.scale) > 1:
        logits = streams.new_empty(tokens, 1 + count, count, dtype=torch.float32)
    given = mixer.base, mixer.scale, gain, plain, *(rounded or (None, None)), logits, eps, sizes.eps

    if tokens <= _FEW_TOKENS and _suits_hopper(streams, _CLUSTER * FP8_BLOCK):
        warps, (streams, merging) = hidden // (_CLUSTER * FP8_BLOCK), _merging(residual, residual.logits)
        hopper.kernel("read.cu", "read_streams", streams.device, CLUSTER=_CLUSTER, WARPS=warps)(
            (_CLUSTER * len(mixer.base) // count, tokens), 32 * warps, *merging, mixer.projection, *given, sizes.rounds
        )
    else:
        (streams, sums), blocks = _merged(residual, mixer, sizes), next_power_of_2(cdiv(hidden, FP8_BLOCK))
        _read[(tokens,)](
            streams, *streams.stride()[:2], sums, *given, hidden, count, len(mixer.base), sums.shape[1],
            next_power_of_2(sums.shape[1]), sums.shape[2], blocks, FP8_BLOCK,
            num_warps=min(16, max(1, blocks // 4)), launch_pdl=overlaps(),
        )  # fmt: skip
    return Normed(plain, rounded), Residual(streams, logits)


def _suits_hopper(streams: Tensor, channels: int) -> bool:
    _, count, hidden = streams.shape
    is_aligned = not any(each % 8 for each in (streams.storage_offset(), *streams.stride()[:2]))
    has_form = (streams.dtype, count, hidden % channels) == (torch.bfloat16, 4, 0)
    return hopper.runs_on(matmul.card_of(streams.device)) and has_form and is_aligned


def _merging(residual: Residual, shares: Tensor | None) -> tuple[Tensor, tuple[Tensor | int | None, ...]]:
    """Where the merged streams will be, and the first arguments of a kernel that merges them."""
    streams, _, update = residual
    out, update = (streams, None) if update is None else (streams.new_empty(streams.shape), update.contiguous())
    return out, (streams, *streams.stride()[:2], shares, update, out)


def _merged(residual: Residual, mixer: Mixer | None, sizes: Streams) -> tuple[Tensor, Tensor]:
    """Also [tokens, parts, columns]: the terms of the mixer's products, and then of the squares."""
    streams, logits, update = residual
    (tokens, count, hidden), card, shares = streams.shape, matmul.card_of(streams.device), None
    if logits is not None and update is not None:
        _shares[(cdiv(tokens, _BALANCED_TOKENS),)](
            logits, shares := torch.empty_like(logits), tokens, sizes.eps, count, next_power_of_2(count), sizes.rounds,
            _BALANCED_TOKENS, num_warps=1, launch_pdl=overlaps(),
        )  # fmt: skip
    projection, products = (mixer.projection, len(mixer.base)) if mixer else (None, 0)
    out, given = _merging(residual, shares)
    given += (projection,)
    if _suits_hopper(streams, _HOPPER_CHANNELS):
        parts = hidden // _HOPPER_CHANNELS
        sums = streams.new_empty(tokens, parts, _HOPPER_COLUMNS, dtype=torch.float32)
        grid = parts, min(cdiv(tokens, _TOKENS), max(1, 2 * card.multiprocessors // parts))
        hopper.kernel("streams.cu", "merge_streams", streams.device)(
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
def _shares(
    logits: tl.tensor, shares: tl.tensor, tokens: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr,
    ROUNDS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None, None]
    source, target = tl.arange(0, PADDED)[None, :, None], tl.arange(0, PADDED)[None, None, :]
    of_update, is_written = token * ((1 + COUNT) * COUNT) + target, (token < tokens) & (target < COUNT)
    of_streams, real = of_update + (1 + source) * COUNT, is_written & (source < COUNT)
    let_next_start()
    write = 2 * tl.sigmoid(tl.load(logits + of_update, is_written, 0.0, cache_modifier=".cg"))
    carry = tl.load(logits + of_streams, real, -1e30, cache_modifier=".cg")
    carry = tl.exp(carry - tl.max(carry, 2, keep_dims=True))
    carry = tl.where(real, carry / tl.sum(carry, 2, keep_dims=True) + eps, 0.0)
    carry /= tl.sum(carry, 1, keep_dims=True) + eps
    for _ in range(ROUNDS - 1):
        carry /= tl.sum(carry, 2, keep_dims=True) + eps
        carry /= tl.sum(carry, 1, keep_dims=True) + eps
    wait_for_previous()
    tl.store(shares + of_update, write, is_written)
    tl.store(shares + of_streams, carry, real)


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
    logits_out: tl.tensor, norm_eps: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr, COUNT: tl.constexpr,
    PRODUCTS: tl.constexpr, PARTS: tl.constexpr, PART_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # the last ones merged are still in the L2 cache
    block, part, column = tl.arange(0, BLOCKS)[:, None], tl.arange(0, PART_BLOCK)[:, None], tl.arange(0, COLUMNS)
    channel = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, used = channel < HIDDEN, column < PRODUCTS
    let_next_start()
    gains = tl.load(gain + channel, inside, 0.0)
    lift, slope = tl.load(base + column, used, 0.0), tl.load(scale + tl.minimum(column // COUNT, 2), used, 0.0)
    wait_for_previous()
    olds = []
    for each in tl.static_range(COUNT):
        olds += [tl.load(streams + token * token_stride + each * stream_stride + channel, inside, 0.0)]
    totals = tl.sum(
        tl.load(sums + (token * PARTS + part) * COLUMNS + column, (part < PARTS) & (column <= PRODUCTS), 0.0), 0
    )
    logits = totals * tl.rsqrt(_one(totals, PRODUCTS) / (COUNT * HIDDEN) + norm_eps) * slope + lift
    gates, values = tl.sigmoid(logits), tl.zeros((BLOCKS, BLOCK), tl.float32)
    for each in tl.static_range(COUNT):
        values += (_one(gates, each) + eps) * olds[each].to(tl.float32)
    values *= tl.rsqrt(tl.sum(tl.sum(values * values, 1), 0) / HIDDEN + norm_eps) * gains
    tl.store(plain + token * HIDDEN + channel, values.to(plain.dtype.element_ty), inside)
    if rounded is not None:
        store_blocks(rounded, rounded_scales, values, token, block, block * BLOCK < HIDDEN, HIDDEN)
    if logits_out is not None:
        tl.store(logits_out + token * (PRODUCTS - COUNT) + column - COUNT, logits, used & (column >= COUNT))


@triton.jit
def _one(values: tl.tensor, place: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == place, values, 0.0), 0)
