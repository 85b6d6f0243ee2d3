"""Hyper-connections in plain PyTorch, computed in float32. A residual is several streams: [tokens, streams, hidden]."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from muster.configs.geometry import Streams


class Mixer(NamedTuple):
    """float32. From all of a token's streams it makes the weights by which they are read, written and carried over."""

    projection: Tensor  # [weights * streams * hidden]
    base: Tensor  # [weights]
    scale: Tensor  # one for each of those three kinds


class Mixing(NamedTuple):
    read: Tensor  # [tokens, hidden]: a sublayer's input, not yet normed
    write: Tensor  # [tokens, streams]
    carry: Tensor  # [tokens, from a stream, to a stream]


def collapse(streams: Tensor, mixer: Mixer, sizes: Streams, norm_eps: float) -> Tensor:
    """[tokens, hidden], by a mixer that only reads."""
    return _read(streams, _projected(streams, mixer, norm_eps) * mixer.scale + mixer.base, sizes)


def weigh(streams: Tensor, mixer: Mixer, sizes: Streams, norm_eps: float) -> Mixing:
    """Sinkhorn's rounds bring the sums of the rows and columns of `carry` near 1."""
    count, eps = sizes.count, sizes.eps
    widths = [count, count, count * count]
    kinds = zip(
        _projected(streams, mixer, norm_eps).split(widths, 1), mixer.base.split(widths), mixer.scale, strict=True
    )
    read, write, carry = (projected * scale + base for projected, base, scale in kinds)
    carry = carry.unflatten(1, (count, count)).softmax(2) + eps
    carry /= carry.sum(1, keepdim=True) + eps
    for _ in range(sizes.rounds - 1):
        carry /= carry.sum(2, keepdim=True) + eps
        carry /= carry.sum(1, keepdim=True) + eps
    return Mixing(_read(streams, read, sizes), 2 * write.sigmoid(), carry)


def merge(streams: Tensor, update: Tensor, mixing: Mixing) -> Tensor:
    """The streams after the sublayer that has made `update`."""
    return (mixing.carry.mT @ streams.float() + mixing.write[..., None] * update[:, None]).to(streams.dtype)


def _projected(streams: Tensor, mixer: Mixer, eps: float) -> Tensor:
    flat = streams.flatten(1).float()
    return functional.linear(
        functional.rms_norm(flat, flat.shape[1:], eps=eps), mixer.projection.view(-1, flat.shape[1])
    )


def _read(streams: Tensor, logits: Tensor, sizes: Streams) -> Tensor:
    return ((logits.sigmoid() + sizes.eps)[:, None] @ streams.float())[:, 0].to(streams.dtype)
