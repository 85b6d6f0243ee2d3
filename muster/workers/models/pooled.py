"""Latent attention without rope, whose indexer picks pools of tokens. It follows the contract of `attention.py`."""

from functools import partial

import torch
from torch import Tensor

from muster.kernels.attention.interface import IndexerInput, LatentBackend, Pools
from muster.kernels.layers.interface import Normed
from muster.topology.caches import open_pool_rows
from muster.topology.layers import LatentWeights
from muster.workers.models.attention import Latent
from muster.workers.models.graph_breaks import outside_graph
from muster.workers.models.parts import Flow, Parts


class PooledLatent(Latent):
    """A request resumes only at a page's edge, where no pool is open. So the open one is no part of its cache."""

    def __init__(self, parts: Parts, weights: LatentWeights, backend: LatentBackend, requests: int) -> None:
        super().__init__(parts, weights, backend)
        own, device = weights.pooled, parts.loader.device
        assert own is not None
        self.indexed, self._index_dim = True, own.sizes.head_dim
        self._index_down, self._index_up = parts.matrix(own.down).values, parts.matrix(own.up)
        self._index_norm = [parts.vector(each) for each in own.norm]
        ring = torch.empty(requests, open_pool_rows(own.sizes), 2 * self._index_dim, dtype=torch.float32, device=device)
        self._pools = Pools(parts.vector(own.bias).view(own.sizes.pool, -1), ring)
        self._rope_key = torch.zeros(self._sizes.cached_rope_dim, dtype=parts.loader.dtype, device=device)

    def __call__(self, x: Normed, flow: Flow) -> Tensor:
        kernels, backend, side, (weight, bias) = self._kernels, self._backend, self._side, self._index_norm
        assert self._up is not None
        with side.fork():
            key, gates = kernels.scores(x.values, self._index_down).tensor_split([2 * self._index_dim], 1)
        narrow, latent = kernels.linear(x, self._down).tensor_split([len(self._query_norm)], 1)
        with side.fork():
            index_query = kernels.normed_linear(narrow, self._query_norm, self._eps, self._index_up)
            index_query = index_query.unflatten(1, (-1, self._index_dim))
            given = IndexerInput(index_query, key, gates, weight, bias, flow.rope_table, self._pools)
            prepared = backend.prepare(self.cache, given)
        query = kernels.normed_linear(narrow, self._query_norm, self._eps, self._up).unflatten(1, (self._heads, -1))
        side.join()

        with side.fork():
            normed = kernels.rms_norm(latent, self._latent_norm, self._eps)
            backend.store(self.cache, normed, self._rope_key.expand(len(normed), -1))
        place = query.new_empty(len(query), self._heads * self._sizes.v_dim)
        return kernels.linear(outside_graph(partial(self._attend, flow), query, *prepared, place=place), self._out)
