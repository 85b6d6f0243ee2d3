"""Hyper-connections in plain PyTorch, computed in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from muster.configs.geometry import Streams
from muster.kernels.layers.interface import Mixer, Normed, Residual, Weight


def merge_streams(residual: Residual, sizes: Streams) -> Tensor:
    streams, logits, update = residual
    if logits is None or update is None:
        return streams
    return (_shares(logits, sizes).mT @ torch.cat([update[:, None], streams], 1).float()).to(streams.dtype)


def read_streams(
    residual: Residual, mixer: Mixer, sizes: Streams, gain: Tensor, eps: float, reader: Weight | None = None
) -> tuple[Normed, Residual]:
    streams, count = merge_streams(residual, sizes), sizes.count
    flat = streams.flatten(1).float()
    projected = functional.rms_norm(flat, flat.shape[1:], eps=eps) @ mixer.projection.view(-1, flat.shape[1]).T
    widths = [count, count, count * count][: len(mixer.scale)]
    kinds = zip(projected.split(widths, 1), mixer.base.split(widths), mixer.scale, strict=True)
    read, *others = (logits * scale + base for logits, base, scale in kinds)
    x = ((read.sigmoid() + sizes.eps)[:, None] @ streams.float())[:, 0]
    normed = Normed(functional.rms_norm(x, gain.shape, gain, eps).to(streams.dtype))
    return normed, Residual(streams, torch.cat(others, 1).unflatten(1, (-1, count)) if others else None)


def _shares(logits: Tensor, sizes: Streams) -> Tensor:
    carry = logits[:, 1:].softmax(2) + sizes.eps
    carry /= carry.sum(1, keepdim=True) + sizes.eps
    for _ in range(sizes.rounds - 1):
        carry /= carry.sum(2, keepdim=True) + sizes.eps
        carry /= carry.sum(1, keepdim=True) + sizes.eps
    return torch.cat([2 * logits[:, :1].sigmoid(), carry], 1)
