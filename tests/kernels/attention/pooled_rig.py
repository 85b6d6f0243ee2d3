"""The rig, for latent attention whose indexer picks pools."""

import dataclasses

import torch

from muster.configs.engine import entries_in_a_page
from muster.kernels.attention import formats
from muster.kernels.attention.interface import IndexerShape, LatentShape, LayerCache, Pools
from tests.kernels.attention.rig import Rig, attend, relative_error, select

POOL, KEYS = 4, entries_in_a_page(4)


def pooled(heads, fp8=True, picks=512, width=512):
    return LatentShape(heads, width, 64, 0.0625, torch.bfloat16, fp8, IndexerShape(32, 128, picks, False, POOL))


class PooledRig(Rig):
    def inputs(self, tokens):
        (indexer, tensors), width = super().inputs(tokens), self.indexer.head_dim
        key, gates = (self.random(tokens, 2 * width + self.indexer.heads).float() + 0.5).tensor_split([2 * width], 1)
        pools = Pools(self.random(POOL, width).float(), self.random(len(self.pages), POOL + 2, 2 * width).float())
        query = self.strided(tokens, self.indexer.heads * width).unflatten(1, (-1, width))
        changes = {"query": query, "key": key, "gates": gates, "pools": pools, "rope_table": key.new_empty(0, 0)}
        return dataclasses.replace(indexer, **changes), tensors

    def check(self, requests, padding=0):
        batch = self.stage(requests, padding)
        indexer, (query, *keys) = self.inputs(len(batch.positions))
        twin = LayerCache(self.cache.kv.clone(), self.cache.index.clone())
        own_ring = dataclasses.replace(indexer, pools=indexer.pools._replace(open=indexer.pools.open.clone()))
        self.backend.plan(batch)
        self.reference.plan(batch)
        chosen, out = self.run(indexer, [query, *keys])
        wanted = select(self.reference, twin, own_ring)
        assert torch.equal(indexer.pools.open, own_ring.pools.open)

        everywhere = torch.arange(KEYS * len(twin.index), device=self.device)
        ours, theirs = (formats.read_index_keys(cache.index, everywhere, KEYS) for cache in (self.cache, twin))
        assert torch.equal(ours.isnan(), theirs.isnan())
        assert relative_error(ours.nan_to_num(), theirs.nan_to_num()) < 0.04  # a few values may round the other way
        assert torch.equal(chosen < 0, wanted < 0)
        assert min(torch.isin(*pair).float().mean() for pair in zip(chosen, wanted, strict=True)) > 0.94
        assert relative_error(out, attend(self.reference, twin, query.float(), *keys, chosen)) < 1e-2

    def _fill_index(self, slots):
        if len(ends := slots[POOL - 1 :: POOL]):
            keys = self.random(len(ends), self.indexer.head_dim).float()
            formats.write_index_keys(self.cache.index, ends // POOL, keys, KEYS)
