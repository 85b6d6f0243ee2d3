"""What happens between two matmuls: the sum of a split product, a bias, the gate of an MLP, and rounding to FP8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.layers.gpu.operands import MOST_PARTS, ROOMY_REGISTERS, Operand
from muster.kernels.layers.interface import FP8_BLOCK, FP8_MAX, Normed, Weight
from muster.kernels.overlap import let_next_start, overlaps, wait_for_previous
from muster.kernels.sizes import cdiv

_MANY_BLOCKS = 2048  # past this, a program takes 16 of them rather than 8
_BLOCK, _LARGEST = tl.constexpr(FP8_BLOCK), tl.constexpr(FP8_MAX)


def operand(x: Normed, weight: Weight) -> Operand:
    if x.rounded and weight.takes == x.rounded[0].dtype:
        return Operand(*x.rounded)
    return prepare(x.values[None], weight.takes)


def prepare(
    parts: Tensor, dtype: torch.dtype, bias: Tensor | None = None, *, gated: bool = False, limit: float | None = None
) -> Operand:
    """From `parts`, [count, rows, width], added in a fixed order: atomic sums would differ from run to run."""
    count, rows, width = parts.shape
    if count == 1 and parts.dtype == dtype and bias is None and not gated:
        return Operand(parts[0], None)
    width //= 2 if gated else 1
    out = Operand.empty(rows, width, dtype, parts.device)
    blocks = rows * cdiv(width, FP8_BLOCK)
    each = 8 if blocks <= _MANY_BLOCKS else 16
    _prepare[(cdiv(blocks, each),)](
        parts, bias, *out, count, rows, width, parts.stride(1), limit, 1 if count == 1 else MOST_PARTS,
        gated, each, maxnreg=ROOMY_REGISTERS, launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count", "rows"])
def _prepare(
    parts: tl.tensor, bias: tl.tensor, out: tl.tensor, scales: tl.tensor, count: tl.tensor, rows: tl.tensor,
    width: tl.tensor, stride: tl.tensor, limit: tl.tensor, MOST: tl.constexpr, GATED: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    job, blocks = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None], tl.cdiv(width, _BLOCK)
    row, block = (job // blocks).to(tl.int64), job % blocks
    channel = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    inside = (row < rows) & (channel < width)
    let_next_start()
    wait_for_previous()
    values = _total(parts + row * stride, bias, channel, inside, count, rows * stride, MOST)
    if GATED:
        up = _total(parts + row * stride, bias, width + channel, inside, count, rows * stride, MOST)
        if limit is not None:
            values, up = tl.minimum(values, limit), tl.clamp(up, -limit, limit)
        values *= tl.sigmoid(values) * up
    store_blocks(out, scales, values, row, block, row < rows, width)


@triton.jit
def _total(
    starts: tl.tensor, bias: tl.tensor, channel: tl.tensor, inside: tl.tensor, count: tl.tensor, stride: tl.tensor,
    MOST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.load(starts + channel, inside, 0.0).to(tl.float32)
    for part in tl.static_range(1, MOST):
        total += tl.load(starts + part * stride + channel, inside & (part < count), 0.0)
    if bias is not None:
        total += tl.load(bias + channel, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def store_blocks(
    out: tl.tensor, scales: tl.tensor, values: tl.tensor, row: tl.tensor, block: tl.tensor, real: tl.tensor,
    width: tl.tensor,
) -> None:  # fmt: skip
    """Writes into an `Operand`. `values` is float32 [n, FP8_BLOCK]; `row`, `block` and `real` broadcast to [n, 1]."""
    channel = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-10) / _LARGEST
        tl.store(scales + row * tl.cdiv(width, _BLOCK) + block, scale, real)
        values = tl.clamp(values * (1 / scale), -_LARGEST, _LARGEST)
    tl.store(out + row * width + channel, values.to(out.dtype.element_ty), real & (channel < width))
