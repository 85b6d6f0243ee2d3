"""The projections around attention. Each returns this rank's term of a sum over its attention group.

`kept` gives a layer's cache as `topology.caches` declares it: each array as uint8 [pages or rows, heads, ...].
"""

from functools import partial

import torch
from torch import Tensor

from muster.kernels.attention.formats import bytes_by_head
from muster.kernels.attention.interface import Allocate, GroupedBackend, IndexerInput, LatentBackend, LayerCache
from muster.kernels.layers.interface import DeltaInput, DeltaState, Normed
from muster.topology.caches import state_rows
from muster.topology.layers import DeltaWeights, GroupedWeights, LatentWeights, Matrix
from muster.workers.models.graph_breaks import outside_graph
from muster.workers.models.parts import Flow, Parts
from muster.workers.models.side_stream import SideStream
from muster.workers.models.trials import Trial


class GroupedQuery:
    cache: LayerCache

    def __init__(self, parts: Parts, weights: GroupedWeights, backend: GroupedBackend) -> None:
        self._kernels, self._backend, self._eps = parts.kernels, backend, parts.geometry.norm_eps
        self._heads = [len(parts.shard.heads), len(parts.shard.kv_heads), len(parts.shard.kv_heads)]
        self._turned, self._width = slice(weights.sizes.rope_dim), weights.sizes.head_dim
        self._qkv = self.reader = parts.matrix(weights.qkv)
        self._norms = [parts.vector(norm) for norm in weights.norms]
        self._out = parts.matrix(weights.out._replace(bias=weights.out.bias and parts.adds_attention_bias))

    def allocate(self, pages: int, allocate: Allocate | None) -> None:
        self.cache = self._backend.new_cache(pages, allocate=allocate)

    def kept(self) -> list[Tensor]:
        return bytes_by_head(self.cache, self._heads[1], self._width)

    def __call__(self, x: Normed, flow: Flow) -> Tensor:
        kernels = self._kernels
        query, key, value = kernels.linear(x, self._qkv).unflatten(1, (sum(self._heads), -1)).split(self._heads, 1)
        if self._norms:
            query = kernels.rms_norm(query, self._norms[0], self._eps)
            key = kernels.rms_norm(key, self._norms[1], self._eps)
        kernels.rope(query[..., self._turned], key[..., self._turned], flow.positions, flow.rope_table, False)
        mixed = outside_graph(self._attend, query, key, value, place=query.new_empty(query.shape))
        return kernels.linear(mixed.flatten(1), self._out)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._backend.attend(self.cache, query, key, value)


class Latent:
    """Multi-head latent attention, with the indexer if this layer selects."""

    cache: LayerCache

    def __init__(self, parts: Parts, weights: LatentWeights, backend: LatentBackend) -> None:
        sizes, indexer, down = weights.sizes, weights.indexer, weights.down
        self._eps = parts.geometry.norm_eps  # as in SGLang and vLLM; transformers gives the two inner norms 1e-6
        self._kernels, self._backend, self._sizes, self._heads = parts.kernels, backend, sizes, len(parts.shard.heads)
        self.indexed = indexer is not None
        self._index_dim, self._index_gates, gate_width = 0, None, 0
        if indexer is not None:
            self._index_dim = indexer.sizes.head_dim
            self._index_norm = [parts.vector(each) for each in indexer.norm]
            if parts.stays_fp8(down):  # the gates are never FP8, so they cannot ride along
                self._index_gates = parts.matrix(indexer.gates)
            else:
                down, gate_width = Matrix(down.parts + indexer.gates.parts), indexer.sizes.heads
        self._down = self.reader = parts.matrix(down)
        self._down_widths = [len(down.parts[0].rows), self._index_dim, sizes.kv_lora_rank, sizes.rope_dim, gate_width]
        self._side = SideStream(parts.loader.device)
        self._up = parts.matrix(weights.up) if weights.up else None
        if weights.query_norm:
            self._query_norm = parts.vector(weights.query_norm)
        self._latent_norm = parts.vector(weights.latent_norm)
        self._expand = parts.matrix(weights.expand).values.unflatten(0, (self._heads, -1))
        self._absorb, self._to_values = self._expand.split([sizes.nope_dim, sizes.v_dim], 1)
        self._out = parts.matrix(weights.out)

    def allocate(self, pages: int, allocate: Allocate | None) -> None:
        self.cache = self._backend.new_cache(pages, indexed=self.indexed, allocate=allocate)

    def kept(self) -> list[Tensor]:
        return bytes_by_head(self.cache, 0, 0)

    def __call__(self, x: Normed, flow: Flow) -> Tensor:
        kernels, sizes, side, own_gates = self._kernels, self._sizes, self._side, None
        if self._index_gates is not None:
            with side.fork():
                own_gates = kernels.linear(x, self._index_gates)
        query, index_key, latent, rope_key, gates = kernels.linear(x, self._down).split(self._down_widths, 1)
        if self._up is not None:
            query = kernels.normed_linear(query, self._query_norm, self._eps, self._up)
        side.join()

        width = self._heads * (sizes.nope_dim + sizes.rope_dim)
        by_head = query[:, :width].unflatten(1, (self._heads, -1))
        with side.fork():
            if sizes.has_rope:
                turning = by_head[..., sizes.nope_dim :]
                kernels.rope(turning, rope_key[:, None], flow.positions, flow.rope_table, sizes.rope_interleaved)
            self._backend.store(self.cache, kernels.rms_norm(latent, self._latent_norm, self._eps), rope_key)
        prepared: tuple[Tensor, ...] = ()
        if self.indexed:
            index_query = query[:, width:].unflatten(1, (-1, self._index_dim))
            gates, (weight, bias) = gates if own_gates is None else own_gates, self._index_norm
            indexer = IndexerInput(index_query, index_key, gates, weight, bias, flow.rope_table)
            prepared = self._backend.prepare(self.cache, indexer)
        place = query.new_empty(len(query), self._heads * sizes.v_dim)
        return kernels.linear(outside_graph(partial(self._attend, flow), by_head, *prepared, place=place), self._out)

    def _attend(self, flow: Flow, query: Tensor, *prepared: Tensor) -> Tensor:
        """Every head's values: [tokens, heads * v_dim]."""
        backend, cache, tokens, front = self._backend, self.cache, len(query), self._backend.absorbed
        if front:
            with self._side.fork(follows=False):
                absorbed = self._absorbed(query[:front])
        if prepared:
            flow.chosen = flow.select(partial(backend.select, cache), *prepared)
        self._side.join()

        if front == tokens:
            return self._kernels.per_head(backend.attend(cache, absorbed, flow.chosen), self._to_values)
        out, rest = query.new_empty(tokens, self._heads * self._sizes.v_dim), flow.chosen
        if front:
            first, rest = (None, None) if flow.chosen is None else flow.chosen.tensor_split([front])
            out[:front] = self._kernels.per_head(backend.attend(cache, absorbed, first), self._to_values)
        backend.attend_expanded(cache, query[front:], self._expand, rest, out[front:])
        return out

    def _absorbed(self, query: Tensor) -> Tensor:
        """The queries in the latent's space."""
        sizes = self._sizes
        plain, turned = query.transpose(0, 1).split_with_sizes([sizes.nope_dim, sizes.rope_dim], 2)
        widths = [sizes.kv_lora_rank, sizes.cached_rope_dim]
        absorbed = query.new_empty(len(query), self._heads, sum(widths))
        in_latent, as_turned = absorbed.transpose(0, 1).split_with_sizes(widths, 2)
        if sizes.rope_dim:
            as_turned.copy_(turned)
        else:
            as_turned.zero_()
        torch.bmm(plain, self._absorb, out=in_latent)
        return absorbed


class Delta:
    """Linear attention by the gated delta rule."""

    def __init__(self, parts: Parts, weights: DeltaWeights, requests: int, drafts: int) -> None:
        sizes, heads, rows = weights.sizes, parts.shard.delta_heads, state_rows(parts.geometry, requests, drafts)
        self._kernels, self._eps, self._width = parts.kernels, parts.geometry.norm_eps, sizes.head_dim
        self._heads = slice(2 * sizes.head_dim + heads.start, 2 * sizes.head_dim + heads.stop)
        self._qkv, self._taps, self._down = map(parts.matrix, (weights.qkv, weights.taps, weights.down))
        self.reader, self._floor = self._qkv, sizes.decay_floor
        self._decay, self._gate, self._out = map(parts.matrix, (weights.decay, weights.gate, weights.out))
        self._bias, self._rate, self._norm = map(parts.vector, (weights.decay_bias, weights.decay_rate, weights.norm))
        self._layout = (
            ((rows, len(heads), sizes.head_dim, sizes.head_dim), torch.float32),
            ((rows, sizes.taps - 1, len(self._taps.values)), parts.loader.dtype),
        )
        widths = (len(self._taps.values), len(heads) * sizes.head_dim, len(heads)) if drafts else ()
        self._inputs = [  # of each row's last decode: qkv, decay and strength
            torch.zeros(requests + 1, 1 + drafts, width, dtype=parts.loader.dtype, device=parts.loader.device)
            for width in widths
        ]

    def allocate(self, pages: int, allocate: Allocate | None) -> None:
        allocate = allocate or (lambda shape, dtype: self._bias.new_empty(shape, dtype=dtype))
        self._state = DeltaState(*(allocate(*each) for each in self._layout))

    def kept(self) -> list[Tensor]:
        matrices, tails = (each.view(torch.uint8) for each in self._state)
        return [matrices, tails.unflatten(2, (3, matrices.shape[1], -1)).movedim(3, 1)]

    def __call__(self, x: Normed, flow: Flow) -> Tensor:
        assert flow.runs is not None
        kernels, width = self._kernels, self._width
        narrow, qkv = kernels.linear(x, self._down), kernels.linear(x, self._qkv)
        decay = kernels.linear(narrow[:, :width], self._decay)
        gate = kernels.linear(narrow[:, width : 2 * width], self._gate)
        given = DeltaInput(qkv, self._taps.values, decay, self._bias, self._rate, narrow[:, self._heads], self._floor)
        if flow.trial is not None:
            self._prepare(flow.trial, given)
        mixed = kernels.rms_norm(kernels.delta_rule(given, flow.runs, self._state), self._norm, self._eps)
        return kernels.linear(mixed.flatten(1).mul_(gate.sigmoid_()), self._out)

    def _prepare(self, trial: Trial, given: DeltaInput) -> None:
        qkv, decay, strength = (kept[trial.rows].flatten(0, 1) for kept in self._inputs)
        self._kernels.delta_rule(given._replace(qkv=qkv, decay=decay, strength=strength), trial.accepted, self._state)
        for state in self._state:
            state[trial.copies] = state[trial.rows]
        for kept, new in zip(self._inputs, (given.qkv, given.decay, given.strength), strict=True):
            kept[trial.places] = new
