"""RMSNorm: alone, together with the residual sum before it, or with the rounding to FP8 after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.layers.gpu.activation import store_blocks
from muster.kernels.layers.gpu.operands import Operand
from muster.kernels.layers.interface import FP8_BLOCK
from muster.kernels.overlap import let_next_start, overlaps, wait_for_previous

_PER_WARP = 512


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return normed(x, None, weight, eps, x.dtype).values.view(x.shape)


def add_rms_norm(residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
    return normed(residual, update.contiguous(), weight, eps, residual.dtype).values


def normed(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype) -> Operand:
    heads, head_stride = (x.shape[1], x.stride(1)) if x.ndim == 3 else (1, 0)
    width = x.shape[-1]
    out = Operand.empty(len(x) * heads, width, dtype, x.device)
    blocks = triton.next_power_of_2(triton.cdiv(width, FP8_BLOCK))
    _norm[len(x), heads](
        x, update, weight, *out, x.stride(0), head_stride, width, eps, blocks, FP8_BLOCK,
        num_warps=min(16, max(1, blocks * FP8_BLOCK // _PER_WARP)), launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit
def _norm(
    x: tl.tensor, update: tl.tensor, weight: tl.tensor, out: tl.tensor, scales: tl.tensor, token_stride: tl.tensor,
    head_stride: tl.tensor, width: tl.tensor, eps: tl.tensor, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, head, block = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCKS)[:, None]
    channel, row = block * BLOCK + tl.arange(0, BLOCK)[None, :], token * tl.num_programs(1) + head
    inside = channel < width
    source = x + token * token_stride + head * head_stride + channel
    let_next_start()
    gain = tl.load(weight + channel, inside, 0.0)
    wait_for_previous()
    values = tl.load(source, inside, 0.0).to(tl.float32)
    if update is not None:
        rounded = (values + tl.load(update + row * width + channel, inside, 0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(source, rounded, inside)
        values = rounded.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    store_blocks(out, scales, values * gain, row, block, block * BLOCK < width, width)
