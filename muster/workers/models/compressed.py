"""The projections around attention to a window and to compressed entries. It follows the contract of `attention.py`."""

import torch
from torch import Tensor

from muster.configs.geometry import INDEXED_RATIO
from muster.kernels.attention.compressed import Entries, ReferenceCompressed, Ring
from muster.kernels.attention.interface import Allocate
from muster.kernels.layers.interface import LayerKernels, Normed
from muster.topology.caches import open_rows, window_rows
from muster.topology.layers import CompressedWeights, CompressorWeights
from muster.workers.models.parts import Flow, Parts


class _Compressor:
    open: Ring  # the values and scores of tokens whose entries have not all ended
    entries: Entries

    def __init__(self, parts: Parts, weights: CompressorWeights, backend: ReferenceCompressed) -> None:
        self._kernels, self._backend, self._eps = parts.kernels, backend, parts.geometry.norm_eps
        self._ratio, self._projection = weights.ratio, parts.matrix(weights.projection).values
        self._bias, self._norm = parts.vector(weights.bias).view(weights.ratio, -1), parts.vector(weights.norm)

    def allocate(self, pages: int, allocate: Allocate) -> None:
        backend, ratio = self._backend, self._ratio
        self.open = backend.new_ring(open_rows(ratio), len(self._projection), torch.float32, allocate)
        self.entries = backend.new_entries(pages, ratio, len(self._norm), self._projection.dtype, allocate)

    def __call__(self, x: Tensor, positions: Tensor, table: Tensor) -> Entries:
        """Caches the entries that end in this step. Each is turned by the position of its first token."""
        kernels, ratio = self._kernels, self._ratio
        projected = kernels.scores(x, self._projection)
        projected[:, self._bias.shape[1] :] += self._bias[positions % ratio]
        pooled = self._backend.pool(self.open, projected, ratio, overlaps=ratio == INDEXED_RATIO)
        pooled = kernels.rms_norm(pooled, self._norm, self._eps).to(x.dtype)
        _turn(kernels, pooled[:, None], positions + 1 - ratio, table)
        self._backend.store(self.entries, pooled)
        return self.entries


class Compressed:
    _window: Ring

    def __init__(self, parts: Parts, weights: CompressedWeights, backend: ReferenceCompressed) -> None:
        self._kernels, self._backend, self._eps = parts.kernels, backend, parts.geometry.norm_eps
        self._sizes = sizes = weights.sizes
        self._down = self.reader = parts.matrix(weights.down)
        self._up, self._out = parts.matrix(weights.up), parts.matrix(weights.out)
        self._query_norm, self._norm = parts.vector(weights.query_norm), parts.vector(weights.key_norm)
        self._sinks, self._unit = parts.vector(weights.sinks), torch.ones_like(self._norm)
        self._by_group = parts.matrix(weights.by_group).values.unflatten(0, (-1, sizes.o_lora_rank))
        self._compressors = [_Compressor(parts, each, backend) for each in weights.compressors]
        self._index_gates = parts.matrix(weights.index_gates) if weights.index_gates else None

    def allocate(self, pages: int, allocate: Allocate | None) -> None:
        allocate = allocate or (lambda shape, dtype: self._norm.new_empty(shape, dtype=dtype))
        sizes = self._sizes
        self._window = self._backend.new_ring(window_rows(sizes), sizes.head_dim, self._by_group.dtype, allocate)
        for compressor in self._compressors:
            compressor.allocate(pages, allocate)

    def kept(self) -> list[Tensor]:
        arrays: list[Ring | Entries] = [self._window]
        for compressor in self._compressors:
            arrays += compressor.open, compressor.entries
        return [each.values[:-1].view(torch.uint8).unflatten(0, (-1, 1, each.length)) for each in arrays]

    def remember(self, x: Tensor, flow: Flow) -> None:
        """Only caches the step's keys, in a layer without entries."""
        kernels = self._kernels
        own = kernels.rms_norm(kernels.linear(x, self._down)[:, self._sizes.q_lora_rank :], self._norm, self._eps)
        _turn(kernels, own[:, None], flow.positions, flow.rope_table)
        self._backend.remember(self._window, own)

    def __call__(self, x: Normed, flow: Flow) -> Tensor:
        kernels, sizes, positions = self._kernels, self._sizes, flow.positions
        table = flow.compressed_table if self._compressors else flow.rope_table
        assert table is not None
        query, own = kernels.linear(x, self._down).split([sizes.q_lora_rank, sizes.head_dim], 1)
        query = kernels.normed_linear(query, self._query_norm, self._eps, self._up)
        query, index_query = query.tensor_split([len(self._sinks) * sizes.head_dim], 1)
        query = kernels.rms_norm(query.unflatten(1, (-1, sizes.head_dim)), self._unit, self._eps)
        own, turned = kernels.rms_norm(own, self._norm, self._eps), slice(-sizes.rope_dim, None)
        kernels.rope(query[..., turned], own[:, None, turned], positions, table, True)

        entries = chosen = None
        if self._compressors:
            entries = self._compressors[0](x.values, positions, table)
        if self._index_gates is not None:  # the scores are only ranked, so their positive scale is left out
            keys = self._compressors[1](x.values, positions, table)
            _turn(kernels, index_query := index_query.unflatten(1, (-1, sizes.index_dim)), positions, table)
            chosen = self._backend.select(keys, index_query, kernels.linear(x, self._index_gates), sizes.topk)
        given = self._window, sizes.window, query, own, self._sinks
        if flow.block_rows is None:
            mixed = self._backend.attend(*given, entries, chosen)
        else:
            mixed = self._backend.attend_block(*given, flow.block_rows, positions)

        # The values were turned, being keys too. A turn between two reflections is a turn backwards.
        second_of_pairs = mixed[..., 1 - sizes.rope_dim :: 2].neg_()
        _turn(kernels, mixed, positions, table)
        second_of_pairs.neg_()
        by_group = mixed.view(len(mixed), len(self._by_group), -1)
        return kernels.linear(kernels.per_head(by_group, self._by_group), self._out)


def _turn(kernels: LayerKernels, heads: Tensor, positions: Tensor, table: Tensor) -> None:
    """The last channels of [tokens, heads, width], in place."""
    turned = heads[..., -table.shape[1] :]
    kernels.rope(turned, turned[:, :0], positions, table, True)
