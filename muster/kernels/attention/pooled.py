"""Latent attention whose indexer picks whole pools of tokens, in plain PyTorch.

A pool's key lies in the page of its tokens, and a selection names pools by those keys' slots. Only attention spreads it
to the tokens' own slots, and adds those of the unfinished pool.
"""

import torch
from torch import Tensor
from torch.nn import functional

from muster.configs.engine import entries_in_a_page
from muster.kernels.attention import formats
from muster.kernels.attention.interface import Batch, IndexerInput, LayerCache
from muster.kernels.attention.reference import ReferenceLatent, rounded_query
from muster.kernels.attention.rings import recent, remember


class ReferencePooled(ReferenceLatent):
    def prepare(self, cache: LayerCache, indexer: IndexerInput) -> tuple[Tensor, Tensor]:
        assert cache.index is not None and indexer.pools is not None
        batch, (bias, ring), query = self.batch, indexer.pools, indexer.query.float()
        size, width = bias.shape
        ends = ((batch.positions >= 0) & ((batch.positions + 1) % size == 0)).nonzero()[:, 0]
        keys, scores = recent(batch, ring, indexer.key, size, ends)[0].split(width, 2)
        keys = functional.layer_norm(keys, (width,), indexer.norm_weight, indexer.norm_bias, formats.INDEX_NORM_EPS)
        keys = (keys * (scores + bias).softmax(1)).sum(1)
        if formats.fp8_index(self.shape):
            query, keys = rounded_query(query), formats.hadamard(keys)
        if len(ends):
            formats.write_index_keys(cache.index, batch.slots[ends].long() // size, keys, entries_in_a_page(size))
        remember(batch, ring, indexer.key)
        return query, indexer.gates

    def attend(self, cache: LayerCache, query: Tensor, chosen: Tensor | None) -> Tensor:
        assert chosen is not None and self.shape.indexer is not None
        return super().attend(cache, query, spread(chosen, self.batch, self.shape.indexer.ratio))


def spread(pools: Tensor, batch: Batch, size: int) -> Tensor:
    """int32 [tokens, (pools + 1) * size]: the slots of those pools' tokens, then of the unfinished pool's, then -1."""
    number, within = torch.arange(pools.shape[1] + 1, device=pools.device), torch.arange(size, device=pools.device)
    is_open = number == (pools >= 0).sum(1, keepdim=True)
    pools = torch.where(is_open, batch.slots[:, None] // size, functional.pad(pools, (0, 1), value=-1))
    counts = torch.where(is_open, (batch.positions[:, None] + 1) % size, size * (pools >= 0))
    return (pools[..., None] * size + within).where(within < counts[..., None], -1).flatten(1).int()
