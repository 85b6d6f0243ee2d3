"""Linear layers and MLPs. What lies between two of their matmuls is one launch."""

import torch
from torch import Tensor

from muster.kernels.layers.gpu.activation import operand, prepare
from muster.kernels.layers.gpu.matmul import gated_matmul, matmul, per_head_parts
from muster.kernels.layers.gpu.norm import normed
from muster.kernels.layers.gpu.operands import Operand
from muster.kernels.layers.interface import Normed, Weight


def linear(x: Tensor | Normed, weight: Weight) -> Tensor:
    x = x if isinstance(x, Normed) else Normed(x)
    return _linear(operand(x, weight), weight, x.values.dtype)


def normed_linear(x: Tensor, gain: Tensor, eps: float, weight: Weight) -> Tensor:
    return _linear(normed(x, gain, eps, weight.takes), weight, x.dtype)


def per_head_linear(x: Tensor, matrices: Tensor, weight: Weight) -> Tensor:
    return _linear(prepare(per_head_parts(x, matrices), weight.takes), weight, x.dtype)


def mlp(x: Normed, gate_up: Weight, down: Weight, limit: float | None = None) -> Tensor:
    dtype = x.values.dtype
    return _linear(gated_matmul(operand(x, gate_up), gate_up, dtype, down.takes, limit), down, dtype)


def scores(x: Tensor, weight: Tensor) -> Tensor:
    return prepare(matmul(Operand(x), Weight(weight), torch.float32), torch.float32).values


def _linear(x: Operand, weight: Weight, dtype: torch.dtype) -> Tensor:
    return prepare(matmul(x, weight, dtype), dtype, weight.bias).values
