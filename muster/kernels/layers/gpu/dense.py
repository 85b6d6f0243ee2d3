"""Linear layers and MLPs. What lies between two of their matmuls is one launch."""

import torch
from torch import Tensor

from muster.kernels.layers.gpu.activation import prepare
from muster.kernels.layers.gpu.matmul import matmul, per_head
from muster.kernels.layers.gpu.norm import normed
from muster.kernels.layers.gpu.operands import Operand
from muster.kernels.layers.interface import Weight


def linear(x: Tensor, weight: Weight) -> Tensor:
    return _linear(prepare(x[None], weight.takes), weight, x.dtype)


def normed_linear(x: Tensor, gain: Tensor, eps: float, weight: Weight) -> Tensor:
    return _linear(normed(x, None, gain, eps, weight.takes), weight, x.dtype)


def heads_linear(x: Tensor, matrices: Tensor, weight: Weight) -> Tensor:
    return _linear(prepare(per_head(x, matrices), weight.takes), weight, x.dtype)


def mlp(x: Tensor, gate_up: Weight, down: Weight) -> Tensor:
    parts = matmul(prepare(x[None], gate_up.takes), gate_up, x.dtype)
    return _linear(prepare(parts, down.takes, gate_up.bias, gated=True), down, x.dtype)


def scores(x: Tensor, weight: Tensor) -> Tensor:
    return matmul(Operand(x), Weight(weight), torch.float32, most_parts=1)[0]


def _linear(x: Operand, weight: Weight, dtype: torch.dtype) -> Tensor:
    return prepare(matmul(x, weight, dtype), dtype, weight.bias).values
