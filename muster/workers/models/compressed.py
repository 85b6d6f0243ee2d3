"""The projections around attention to a window and to compressed entries. It follows the contract of `attention.py`."""

from functools import partial

import torch
from torch import Tensor

from muster.configs.engine import entries_in_a_page
from muster.kernels.attention.compressed import CompressedBackend, Compressor, Far
from muster.kernels.attention.interface import Allocate
from muster.kernels.layers.interface import Normed
from muster.topology.caches import open_rows, window_rows
from muster.topology.layers import CompressedWeights, Matrix
from muster.workers.models.graph_breaks import outside_graph
from muster.workers.models.parts import Flow, Parts
from muster.workers.models.side_stream import SideStream


class Compressed:
    """The queries and the selection are the main stream's. All that makes or caches keys runs beside them."""

    _window: Tensor
    _compressors: list[Compressor]  # of the entries, and then of the indexer's keys

    def __init__(self, parts: Parts, weights: CompressedWeights, backend: CompressedBackend) -> None:
        self._kernels, self._backend, self._eps = parts.kernels, backend, parts.geometry.norm_eps
        self._sizes = sizes = weights.sizes
        self._entries_side, self._keys_side = SideStream(parts.loader.device), SideStream(parts.loader.device, lane=1)
        self._down = self.reader = parts.matrix(weights.down)
        self._up, self._out = parts.matrix(weights.up), parts.matrix(weights.out)
        self._query_norm, self._norm = parts.vector(weights.query_norm), parts.vector(weights.key_norm)
        self._sinks = parts.vector(weights.sinks)
        self._by_group = parts.matrix(weights.by_group).values.unflatten(0, (-1, sizes.o_lora_rank))
        self._pooling = [
            (parts.vector(each.bias).view(each.ratio, -1), parts.vector(each.norm)) for each in weights.compressors
        ]
        plain = [each.projection for each in weights.compressors] + (
            [weights.index_gates] if weights.index_gates else []
        )
        self._plain_widths = [sum(len(part.rows) for part in each.parts) for each in plain]
        if plain:  # one product for the compressors and the indexer's gates
            self._plain = parts.matrix(Matrix(tuple(part for each in plain for part in each.parts), plain=True)).values

    def allocate(self, pages: int, allocate: Allocate | None) -> None:
        allocate = allocate or (lambda shape, dtype: self._norm.new_empty(shape, dtype=dtype))
        backend, rows = self._backend, self._backend.limits.max_requests
        self._window, self._compressors = backend.new_entries(rows, window_rows(self._sizes), allocate), []
        for (bias, norm), is_index in zip(self._pooling, (False, True), strict=False):
            ratio, height = bias.shape
            ring = allocate((rows, open_rows(ratio), 2 * height), torch.float32)
            if is_index:
                entries = backend.new_index(pages, allocate)
            else:
                entries = backend.new_entries(pages, entries_in_a_page(ratio), allocate)
            self._compressors.append(Compressor(bias, norm, ring, entries, is_index))

    def kept(self) -> list[Tensor]:
        arrays = [self._window, *(array for each in self._compressors for array in (each.open, each.entries))]
        return [array.view(torch.uint8)[:, None] for array in arrays]

    def remember(self, x: Tensor, flow: Flow) -> None:
        """Only caches the step's keys, in a layer without entries."""
        own = self._kernels.linear(x, self._down)[:, self._sizes.q_lora_rank :]
        keys = self._backend.own_keys(own, self._norm, flow.positions, flow.rope_table)
        self._backend.remember([self._window], [keys])

    def __call__(self, x: Normed, flow: Flow) -> Tensor:
        kernels, backend, sizes = self._kernels, self._backend, self._sizes
        table = flow.compressed_table if self._compressors else flow.rope_table
        assert table is not None
        projected: list[Tensor] = []
        if self._compressors:
            with self._entries_side.fork():  # the last one's entries are wanted first, if they are the indexer's
                projected += kernels.scores(x.values, self._plain).split(self._plain_widths, 1)
                backend.compress(self._compressors[-1], projected[len(self._compressors) - 1], table)
        narrow, unnormed = kernels.linear(x, self._down).split([sizes.q_lora_rank, sizes.head_dim], 1)
        with self._keys_side.fork():
            own = backend.own_keys(unnormed, self._norm, flow.positions, table)
        query = kernels.normed_linear(narrow, self._query_norm, self._eps, self._up)
        query, index_query = query.tensor_split([len(self._sinks) * sizes.head_dim], 1)
        self._entries_side.join()
        self._keys_side.join()

        given = self._window, own, query.unflatten(1, (-1, sizes.head_dim)), self._sinks, table
        if flow.block_rows is not None:
            return self._projected(backend.attend_block(*given, flow.block_rows, flow.positions))
        mixed = backend.attend(*given, self._far(flow, index_query, projected, table))
        rings = [each.open for each in self._compressors]
        backend.remember([self._window, *rings], [own, *projected[: len(rings)]])
        return self._projected(mixed)

    def _far(self, flow: Flow, index_query: Tensor, projected: list[Tensor], table: Tensor) -> Far | None:
        if not self._compressors:
            return None
        first, *indexer = self._compressors
        chosen = None
        if indexer:  # the scores are only ranked, so their positive scale is left out
            with self._entries_side.fork():
                self._backend.compress(first, projected[0], table)
            query, gates = self._backend.prepare(
                index_query.unflatten(1, (-1, self._sizes.index_dim)), projected[2], table
            )
            select = partial(flow.select, partial(self._backend.select, indexer[0].entries))
            chosen = outside_graph(
                select, query, gates, place=query.new_empty(len(query), self._sizes.topk, dtype=torch.int32)
            )
            self._entries_side.join()
        return Far(first.entries, len(first.bias), chosen)

    def _projected(self, mixed: Tensor) -> Tensor:
        by_group = mixed.view(len(mixed), len(self._by_group), -1)
        return self._kernels.per_head_linear(by_group, self._by_group, self._out)
