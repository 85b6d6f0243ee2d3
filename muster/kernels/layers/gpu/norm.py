"""RMSNorm: alone, together with the residual sum before it, or with the rounding to FP8 after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.layers.gpu.activation import store_blocks
from muster.kernels.layers.gpu.operands import Operand
from muster.kernels.layers.interface import FP8_BLOCK, Normed, Weight
from muster.kernels.overlap import let_next_start, overlaps, wait_for_previous
from muster.kernels.sizes import cdiv, next_power_of_2

_PER_WARP = 512
_MOST_HEADS = 16  # in one program


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return normed(x, weight, eps, x.dtype).values.view(x.shape)


def add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, reader: Weight | None = None
) -> Normed:
    update = None if update is None else update.contiguous()
    if reader is None or reader.takes != torch.float8_e4m3fn:
        return Normed(normed(residual, weight, eps, residual.dtype, update).values)
    plain = residual.new_empty(residual.shape)
    rounded, scale = normed(residual, weight, eps, reader.takes, update, plain)
    assert scale is not None
    return Normed(plain, (rounded, scale))


def normed(
    x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype, update: Tensor | None = None, copy: Tensor | None = None
) -> Operand:
    """`update` is first added to x in place. `copy` gets the result too, in its own format."""
    heads, head_stride = (x.shape[1], x.stride(1)) if x.ndim == 3 else (1, 0)
    width = x.shape[-1]
    out = Operand.empty(len(x) * heads, width, dtype, x.device)
    blocks = next_power_of_2(cdiv(width, FP8_BLOCK))
    together = min(_MOST_HEADS, next_power_of_2(heads)) if blocks == 1 else 1
    _norm[len(x), cdiv(heads, together)](
        x, update, weight, *out, copy, x.stride(0), head_stride, width, eps, heads, together, blocks, FP8_BLOCK,
        num_warps=min(16, max(1, together * blocks * FP8_BLOCK // _PER_WARP)), launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit
def _norm(
    x: tl.tensor, update: tl.tensor, weight: tl.tensor, out: tl.tensor, scales: tl.tensor, copy: tl.tensor,
    token_stride: tl.tensor, head_stride: tl.tensor, width: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr,
    TOGETHER: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Only heads of a single block go TOGETHER."""
    token, line = tl.program_id(0).to(tl.int64), tl.arange(0, TOGETHER * BLOCKS)[:, None]
    head, block = tl.program_id(1) * TOGETHER + line // BLOCKS, line % BLOCKS
    channel, row = block * BLOCK + tl.arange(0, BLOCK)[None, :], token * HEADS + head
    inside = (channel < width) & (head < HEADS)
    source = x + token * token_stride + head * head_stride + channel
    let_next_start()
    gain = tl.load(weight + channel, inside, 0.0)
    wait_for_previous()
    values = tl.load(source, inside, 0.0).to(tl.float32)
    if update is not None:
        rounded = (values + tl.load(update + row * width + channel, inside, 0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(source, rounded, inside)
        values = rounded.to(tl.float32)
    squares = tl.sum(values * values) if TOGETHER == 1 else tl.sum(values * values, 1, keep_dims=True)
    values = values * tl.rsqrt(squares / width + eps) * gain
    if copy is not None:
        tl.store(copy + row * width + channel, values.to(copy.dtype.element_ty), inside)
    store_blocks(out, scales, values, row, block, (block * BLOCK < width) & (head < HEADS), width)
