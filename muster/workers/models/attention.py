"""The projections around attention. Each returns this rank's term of a sum over its attention group."""

import torch
from torch import Tensor

from muster.configs.geometry import GroupedAttention, LatentAttention
from muster.kernels.attention.interface import GroupedBackend, IndexerInput, LatentBackend, LayerCache
from muster.workers.models.parts import Flow, Parts
from muster.workers.models.side_stream import SideStream
from muster.workers.weights.loader import channels, cut


class GroupedQuery:
    indexed = False

    def __init__(self, parts: Parts, name: str, sizes: GroupedAttention, backend: GroupedBackend) -> None:
        load, shard, hidden, width = parts.loader, parts.shard, parts.geometry.hidden, sizes.head_dim
        self._kernels, self._backend, self._eps = parts.kernels, backend, parts.geometry.norm_eps
        self._heads = [len(shard.heads), len(shard.kv_heads), len(shard.kv_heads)]
        self._qkv = load.linear(
            cut(f"{name}.q_proj", sizes.heads * width, hidden, rows=channels(shard.heads, width)),
            cut(f"{name}.k_proj", sizes.kv_heads * width, hidden, rows=channels(shard.kv_heads, width)),
            cut(f"{name}.v_proj", sizes.kv_heads * width, hidden, rows=channels(shard.kv_heads, width)),
            bias=sizes.qkv_bias,
        )
        self._norms = [load.vector(f"{name}.{which}_norm.weight", width) for which in "qk" if sizes.qk_norm]
        self._out = load.linear(
            cut(f"{name}.o_proj", hidden, sizes.heads * width, columns=channels(shard.heads, width)),
            bias=sizes.out_bias and parts.adds_attention_bias,
        )

    def __call__(self, x: Tensor, flow: Flow, cache: LayerCache) -> Tensor:
        kernels = self._kernels
        query, key, value = kernels.linear(x, self._qkv).unflatten(1, (sum(self._heads), -1)).split(self._heads, 1)
        if self._norms:
            query = kernels.rms_norm(query, self._norms[0], self._eps)
            key = kernels.rms_norm(key, self._norms[1], self._eps)
        kernels.rope(query, key, query, flow.positions, flow.rope_table, False)
        return kernels.linear(self._backend.attend(cache, query, key, value).flatten(1), self._out)


class Latent:
    """Multi-head latent attention in its absorbed form, with the indexer if this layer selects."""

    def __init__(self, parts: Parts, name: str, sizes: LatentAttention, backend: LatentBackend, layer: int) -> None:
        load, heads, hidden, indexer = parts.loader, parts.shard.heads, parts.geometry.hidden, parts.geometry.indexer
        self._eps = parts.geometry.norm_eps  # as in SGLang and vLLM; transformers gives the two inner norms 1e-6
        self._kernels, self._backend, self._sizes, self._heads = parts.kernels, backend, sizes, len(heads)
        self.indexed = indexer is not None and indexer.full_layers[layer]
        query_dim, rank = sizes.nope_dim + sizes.rope_dim, sizes.q_lora_rank

        # Whatever reads the same input shares a matmul: `down` reads x, and `up` the compressed query.
        query_rows = channels(heads, query_dim)
        if rank is None:
            down, up = [cut(f"{name}.q_proj", sizes.heads * query_dim, hidden, rows=query_rows)], []
        else:
            down = [cut(f"{name}.q_a_proj", rank, hidden)]
            up = [cut(f"{name}.q_b_proj", sizes.heads * query_dim, rank, rows=query_rows)]
            self._query_norm = load.vector(f"{name}.q_a_layernorm.weight", rank)
        self._index_dim, gates = 0, []
        if self.indexed:
            assert indexer is not None and rank is not None
            self._index_dim = indexer.head_dim
            down.append(cut(f"{name}.indexer.wk", indexer.head_dim, hidden))
            up.append(cut(f"{name}.indexer.wq_b", indexer.heads * indexer.head_dim, rank))
            gates = [cut(f"{name}.indexer.weights_proj", indexer.heads, hidden)]
            self._index_norm = [load.vector(f"{name}.indexer.k_norm.{p}", indexer.head_dim) for p in ("weight", "bias")]
        # Last, since it alone may end inside an FP8 block.
        down.append(cut(f"{name}.kv_a_proj_with_mqa", sizes.kv_lora_rank + sizes.rope_dim, hidden))
        self._index_gates = None
        if gates and load.stays_fp8(down):  # they are never FP8, so they cannot ride along
            self._index_gates, gates = load.linear(*gates), []
        self._down = load.linear(*down, *gates)
        gate_width = sum(len(part.rows) for part in gates)
        self._down_widths = [len(down[0].rows), self._index_dim, sizes.kv_lora_rank, sizes.rope_dim, gate_width]
        self._side = SideStream(load.device)
        self._up = load.linear(*up) if up else None
        self._latent_norm = load.vector(f"{name}.kv_a_layernorm.weight", sizes.kv_lora_rank)

        width = sizes.nope_dim + sizes.v_dim
        expand = load.plain(
            cut(f"{name}.kv_b_proj", sizes.heads * width, sizes.kv_lora_rank, rows=channels(heads, width))
        )
        self._absorb, self._to_values = expand.unflatten(0, (-1, width)).split([sizes.nope_dim, sizes.v_dim], 1)
        self._out = load.linear(
            cut(f"{name}.o_proj", hidden, sizes.heads * sizes.v_dim, columns=channels(heads, sizes.v_dim))
        )

    def __call__(self, x: Tensor, flow: Flow, cache: LayerCache) -> Tensor:
        kernels, sizes, heads, side = self._kernels, self._sizes, self._heads, self._side
        own_gates = None
        if self._index_gates is not None:
            with side.fork():
                own_gates = kernels.linear(x, self._index_gates)
        query, index_key, latent, rope_key, gates = kernels.linear(x, self._down).split(self._down_widths, 1)
        if self._up is not None:
            query = kernels.normed_linear(query, self._query_norm, self._eps, self._up)
        side.join()

        query_width = heads * (sizes.nope_dim + sizes.rope_dim)
        if self.indexed:
            with side.fork():
                absorbed, latent = self._absorbed(query[:, :query_width], latent, rope_key, flow)
            index_query = query[:, query_width:].unflatten(1, (-1, self._index_dim))
            gates, (weight, bias) = gates if own_gates is None else own_gates, self._index_norm
            indexer = IndexerInput(index_query, index_key, gates, weight, bias, flow.rope_table)
            if (sharers := flow.sharers) is None:
                flow.chosen = self._backend.select(cache, indexer)
            else:
                flow.chosen = sharers.join_rows(self._backend.select(cache, indexer, sharers.own_rows(len(x))), len(x))
            side.join()
        else:
            absorbed, latent = self._absorbed(query, latent, rope_key, flow)

        mixed = self._backend.attend(cache, absorbed, latent, rope_key, flow.chosen)
        return kernels.heads_linear(mixed, self._to_values, self._out)

    def _absorbed(self, query: Tensor, latent: Tensor, rope_key: Tensor, flow: Flow) -> tuple[Tensor, Tensor]:
        """The queries in the latent's space, and the normed latent. Turns `rope_key` in place."""
        kernels, sizes = self._kernels, self._sizes
        plain, turning = query.unflatten(1, (self._heads, -1)).split([sizes.nope_dim, sizes.rope_dim], 2)
        absorbed = query.new_empty(len(query), self._heads, sizes.kv_lora_rank + sizes.rope_dim)
        torch.bmm(plain.transpose(0, 1), self._absorb, out=absorbed[..., : sizes.kv_lora_rank].transpose(0, 1))
        turned = absorbed[..., sizes.kv_lora_rank :]
        kernels.rope(turning, rope_key[:, None], turned, flow.positions, flow.rope_table, sizes.rope_interleaved)
        return absorbed, kernels.rms_norm(latent, self._latent_norm, self._eps)
