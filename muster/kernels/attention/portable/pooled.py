"""An indexer's pools in Triton: their keys, and the slots of their tokens. Scores and top-k are the usual ones."""

import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.attention import formats
from muster.kernels.attention.interface import Batch, IndexerInput
from muster.kernels.attention.portable.compressed import fresh_tokens
from muster.kernels.attention.portable.fp8 import PAGE, quantize
from muster.kernels.attention.portable.indexer import hadamard, store_keys
from muster.kernels.overlap import follow_previous, overlaps
from muster.kernels.sizes import cdiv

_EPS = tl.constexpr(formats.INDEX_NORM_EPS)
_SLOTS = 1024  # for one program


def store_pools(index: Tensor, given: IndexerInput, batch: Batch) -> None:
    """Caches the keys of the pools that end in this step."""
    assert given.pools is not None
    bias, ring = given.pools
    _store_pools[(len(given.key),)](
        given.key, given.key.stride(0), given.norm_weight, given.norm_bias, bias, ring, index, batch.positions,
        batch.rows, batch.slots, *bias.shape, ring.shape[1], launch_pdl=overlaps(),
    )  # fmt: skip


def spread(pools: Tensor, batch: Batch, size: int) -> Tensor:
    """As `pooled.spread`."""
    tokens, most = pools.shape
    out = pools.new_empty(tokens, (most + 1) * size)
    _spread[tokens, cdiv(out.shape[1], _SLOTS)](
        pools, pools.stride(0), batch.positions, batch.slots, out, most, size, _SLOTS, launch_pdl=overlaps()
    )
    return out


@triton.jit
def _store_pools(
    projected: tl.tensor, stride: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, bias: tl.tensor,
    ring: tl.tensor, index: tl.tensor, positions: tl.tensor, rows: tl.tensor, slots: tl.tensor, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, LENGTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each token, of which only those that end a pool work."""
    token, back, channel = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)[:, None], tl.arange(0, WIDTH)[None, :]
    follow_previous()
    position = tl.load(positions + token)
    if (position < 0) | ((position + 1) % SIZE != 0):
        return
    cached = ring + (tl.load(rows + token).to(tl.int64) * LENGTH + (position - back) % LENGTH) * (2 * WIDTH)
    source = tl.where(back < fresh_tokens(positions, rows, token, SIZE), projected + (token - back) * stride, cached)
    keys = tl.load(source + channel)
    keys -= tl.sum(keys, 1, keep_dims=True) / WIDTH
    keys *= tl.rsqrt(tl.sum(keys * keys, 1, keep_dims=True) / WIDTH + _EPS)
    keys = keys * tl.load(norm_weight + channel) + tl.load(norm_bias + channel)
    scores = tl.load(source + WIDTH + channel) + tl.load(bias + (SIZE - 1 - back) * WIDTH + channel)
    weights = tl.exp(scores - tl.max(scores, 0, keep_dims=True))
    key = tl.sum(keys * weights, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    raw, scale = quantize(hadamard(key))
    slot = tl.load(slots + token).to(tl.int64) // SIZE
    store_keys(index, slot[None], raw, scale, PAGE // SIZE)


@triton.jit
def _spread(
    pools: tl.tensor, stride: tl.tensor, positions: tl.tensor, slots: tl.tensor, out: tl.tensor, MOST: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = (MOST + 1) * SIZE
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    follow_previous()
    length = tl.load(positions + token) + 1
    picked = tl.minimum(length // SIZE, MOST) * SIZE
    pool = tl.load(pools + token * stride + at // SIZE, at < picked, tl.load(slots + token) // SIZE)
    tl.store(out + token * WIDTH + at, tl.where(at < picked + length % SIZE, pool * SIZE + at % SIZE, -1), at < WIDTH)
