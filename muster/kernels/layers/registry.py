"""The layer kernels for a device. Triton is imported only for a GPU."""

import torch

from muster.kernels.card import Card
from muster.kernels.layers import reference
from muster.kernels.layers.interface import LayerKernels


def layer_kernels(device: torch.device) -> LayerKernels:
    if device.type != "cuda":
        return reference
    from muster.kernels.layers import gpu
    from muster.kernels.layers.gpu import hopper

    if hopper.runs_on(Card.of(device)):
        hopper.compile_ahead()
    return gpu
