"""Chooses among our matmul kernels and cuBLAS."""

import functools

import torch
from torch import Tensor

from muster.kernels.card import Card
from muster.kernels.layers.gpu import hopper, portable
from muster.kernels.layers.gpu.operands import MOST_PARTS, Groups, Operand
from muster.kernels.layers.interface import Weight

_INTERPRETER = Card((8, 9), 132, 232_448)


@functools.cache
def _card(device: torch.device) -> Card:
    return Card.of(device) if device.type == "cuda" else _INTERPRETER


def matmul(
    x: Operand, weight: Weight, dtype: torch.dtype, groups: Groups | None = None, most_parts: int = MOST_PARTS
) -> Tensor:
    """[parts, rows, columns], whose sum is the product without its bias. One part is in `dtype`, more in float32."""
    card = _card(x.values.device)
    if groups and hopper.runs_on(card) and hopper.suits_packed(weight, groups):
        return hopper.packed_matmul(x.values, weight, groups)
    if hopper.runs_on(card) and hopper.suits(x.values, weight.values, bool(groups)):
        return hopper.matmul(x, weight, dtype, groups, most_parts, card)
    if weight.scale is not None or groups:
        return portable.matmul(x, weight, dtype, groups, most_parts, card)
    if dtype == x.values.dtype:
        return torch.mm(x.values, weight.values.T)[None]
    return torch.mm(x.values, weight.values.T, out_dtype=dtype)[None]


def per_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, in] through [heads, out, in], as one part: [1, tokens, heads * out]."""
    card = _card(x.device)
    if hopper.runs_on(card) and hopper.suits(x, matrices, False):
        return hopper.matmul(Operand(x), Weight(matrices), x.dtype, None, 1, card)
    joined = x.new_empty(len(x), *matrices.shape[:2])
    torch.bmm(x.transpose(0, 1), matrices.mT, out=joined.transpose(0, 1))
    return joined.view(1, len(x), -1)
