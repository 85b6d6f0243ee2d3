"""MoonViT and its projector: from an image's pixels to the hidden states that stand for it in a prompt."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from muster.configs.geometry import Vision
from muster.topology.layers import Matrix
from muster.topology.tower import Block, Norm, tower_weights
from muster.workers.models.parts import Parts

_EPS = 1e-5
_ROPE_THETA = 1e4


class _Norm:
    def __init__(self, parts: Parts, weights: Norm, eps: float = _EPS) -> None:
        (self._weight, self._bias), self._eps = map(parts.vector, weights), eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x.float(), x.shape[-1:], self._weight, self._bias, self._eps).to(x.dtype)


class _Block:
    def __init__(self, parts: Parts, weights: Block, heads: int) -> None:
        self._heads, self._rope = heads, parts.kernels.rope
        self._attention_norm, self._mlp_norm = _Norm(parts, weights.attention_norm), _Norm(parts, weights.mlp_norm)
        self._qkv, self._out = _Linear(parts, weights.qkv), _Linear(parts, weights.out)
        self._up, self._down = _Linear(parts, weights.up), _Linear(parts, weights.down)

    def __call__(self, x: Tensor, angles: Tensor) -> Tensor:
        qkv = self._qkv(self._attention_norm(x)).unflatten(1, (3, self._heads, -1))
        self._rope(qkv[:, 0], qkv[:, 1], torch.arange(len(x), device=x.device).int(), angles, True)
        mixed = functional.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3)[:, None])
        x = x + self._out(mixed[0].transpose(0, 1).flatten(1))
        return x + self._down(functional.gelu(self._up(self._mlp_norm(x)), approximate="tanh"))


class _Linear:
    """By torch, since our kernels would compile again for many numbers of patches."""

    def __init__(self, parts: Parts, weights: Matrix) -> None:
        self._values, _, self._bias = parts.matrix(weights)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._values, self._bias)


class Tower:
    def __init__(self, parts: Parts, sizes: Vision) -> None:
        weights, self._sizes = tower_weights(sizes, parts.geometry.hidden), sizes
        self._patches, self._positions = _Linear(parts, weights.patches), parts.matrix(weights.positions).values
        self._blocks = [_Block(parts, block, sizes.heads) for block in weights.blocks]
        self._norms = _Norm(parts, weights.norms[0]), _Norm(parts, weights.norms[1], sizes.projector_eps)
        self._projector = [_Linear(parts, matrix) for matrix in weights.projector]

    def __call__(self, pixels: Tensor) -> Tensor:
        """From uint8 [height, width, 3], in whole tokens, to [tokens, hidden], row by row."""
        sizes, dtype = self._sizes, self._positions.dtype
        height, width = (side // sizes.patch for side in pixels.shape[:2])
        patches = pixels.view(height, sizes.patch, width, sizes.patch, 3).permute(0, 2, 4, 1, 3)
        learnt = self._positions.float().T.unflatten(1, sizes.position_grid)[None]
        positions = functional.interpolate(learnt, (height, width), mode="bicubic")[0].flatten(1).T
        x = self._patches((patches.reshape(height * width, -1) / 127.5 - 1).to(dtype)) + positions.to(dtype)
        angles = self._angles(height, width, x.device)
        for block in self._blocks:
            x = block(x, angles)
        x = self._norms[1](self._norms[0](x))
        merged = x.view(height // sizes.merge, sizes.merge, width // sizes.merge, -1).transpose(1, 2)
        return self._projector[1](functional.gelu(self._projector[0](merged.flatten(2).flatten(0, 1))))

    def warm_up(self) -> None:
        """On the largest square image."""
        sizes = self._sizes
        side = math.isqrt(sizes.most_patches) // sizes.merge * sizes.merge * sizes.patch
        self(self._positions.new_zeros(side, side, 3, dtype=torch.uint8))

    def _angles(self, height: int, width: int, device: torch.device) -> Tensor:
        """As a rope table by patch. A head's pairs of channels turn with its column and its row by turns."""
        count = self._sizes.hidden // self._sizes.heads // 4
        frequencies = _ROPE_THETA ** (torch.arange(count, device=device) / -count)
        patch = torch.arange(height * width, device=device)
        angles = (frequencies[:, None] * torch.stack([patch % width, patch // width], 1)[:, None]).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], 1)
