"""Latent and compressed attention on a GPU: which tokens go through which launches, whoever's kernels they are."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.kernels.attention.buffers import cut
from muster.kernels.attention.compressed import CompressedBackend, Compressor, Far
from muster.kernels.attention.interface import Batch, IndexerInput, LatentShape, LayerCache, Span
from muster.kernels.attention.paged import PagedBackend
from muster.kernels.attention.portable import compressed, pooled
from muster.kernels.attention.portable.backend import TritonKernels, TritonSelection
from muster.kernels.attention.portable.cache import dequantize_pages, repage
from muster.kernels.attention.runs import Run, join, runs_by, vector_rows

SCORE_BYTES = 256 << 20  # the most that the indexer's scores and their top-k take at once


class _Selection(NamedTuple):
    run: Run
    width: int  # no token has more keys; 0 where all are within top-k and nothing needs a score
    one_request: bool


class _Route(NamedTuple):
    run: Run
    pages: Tensor | None  # the pages to dequantise for the ragged route; None reads the cache in place


class Selector:
    """Scores and top-k, in pieces that bound their memory."""

    def __init__(self, kernels: TritonSelection[Any], score_bytes: int = SCORE_BYTES) -> None:
        self._kernels, self._score_bytes = kernels, score_bytes
        self._topk, self._ratio = kernels.indexer.topk, kernels.indexer.ratio

    def plan(self, batch: Batch) -> None:
        self._batch = batch
        self._selections = self._plan_selections()

    def __call__(self, index: Tensor, query: Tensor, gates: Tensor, wanted: slice | None) -> Tensor:
        chosen = torch.empty(len(query), self._topk, dtype=torch.int32, device=index.device)
        for (tokens, batch), width, one_request in self._selections if wanted is None else self._within(wanted):
            if width:
                scores = self._kernels.score(index, query[tokens], gates[tokens], batch, width, one_request)
            else:
                scores = gates.new_empty(len(batch.positions), PAGE_TOKENS)
            self._kernels.top_k(scores, batch, chosen[tokens])
            del scores  # or the next piece's would be allocated beside them
        return chosen if wanted is None else chosen[wanted]

    def _within(self, wanted: slice) -> Iterator[_Selection]:
        for selection in self._selections:
            whole = selection.run.tokens
            tokens = slice(max(whole.start, wanted.start), min(whole.stop, wanted.stop))
            if tokens.start < tokens.stop:
                yield selection._replace(run=Run(tokens, cut(self._batch, tokens)))

    def _plan_selections(self) -> list[_Selection]:
        if self._batch.spans is None:
            return self._pieces(slice(0, len(self._batch.positions)), self._kernels.limits.max_context, False)

        def kind(span: Span) -> str | Span:
            is_decode = span.tokens == 1 and span.context > 0  # padding has no context
            return "decode" if is_decode else "short" if span.context // self._ratio <= self._topk else span

        selections = []
        for key, run in runs_by(self._batch, kind):
            longest = max(span.context for span in run.batch.spans or ())
            selections += self._pieces(run.tokens, longest, isinstance(key, Span))
        return selections

    def _pieces(self, tokens: slice, context: int, one_request: bool) -> list[_Selection]:
        """Cuts a run so that no piece's scores pass the cap."""
        if (width := context // self._ratio) <= self._topk:
            return [_Selection(Run(tokens, cut(self._batch, tokens)), 0, False)]
        count = tokens.stop - tokens.start
        row_bytes = self._kernels.bytes_per_score * PAGE_TOKENS * pages_for(width)
        pieces = -(-count // max(1, self._score_bytes // row_bytes))
        edges = [tokens.start + count * piece // pieces for piece in range(pieces + 1)]
        parts = map(slice, edges[:-1], edges[1:])
        return [_Selection(Run(part, cut(self._batch, part)), width, one_request) for part in parts]


class GpuLatent(PagedBackend[LatentShape]):
    supports_graphs = True

    def __init__(self, name: str, kernels: TritonKernels, score_bytes: int = SCORE_BYTES) -> None:
        super().__init__(kernels.shape, kernels.limits, kernels.device)
        self.name, self.prefills_in_graphs = name, kernels.prefills_in_graphs
        self.kernels = kernels
        self._selector = Selector(kernels, score_bytes) if self.shape.indexer else None

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        self._front = self.kernels.plan_expanded(self.batch)
        self.kernels.plan(self._front)
        if self._selector:
            self._selector.plan(self.batch)
            self._routes = self._plan_routes()

    @property
    def absorbed(self) -> int:
        return len(self._front.positions)

    def prepare(self, cache: LayerCache, indexer: IndexerInput) -> tuple[Tensor, Tensor]:
        assert cache.index is not None
        query, key = (vector_rows(part.to(self.shape.dtype)) for part in (indexer.query, indexer.key))
        indexer = dataclasses.replace(indexer, query=query, key=key)
        return self.kernels.prepare(cache.index, indexer, self.batch)

    def select(self, cache: LayerCache, query: Tensor, gates: Tensor, wanted: slice | None = None) -> Tensor:
        assert cache.index is not None and self._selector is not None
        return self._selector(cache.index, query, gates, wanted)

    def store(self, cache: LayerCache, latent: Tensor, rope_key: Tensor) -> None:
        self.kernels.store(cache.kv, self.batch.slots, vector_rows(latent), vector_rows(rope_key))

    def attend(self, cache: LayerCache, query: Tensor, chosen: Tensor | None) -> Tensor:
        if (chosen is None) != (self.shape.indexer is None):
            raise ValueError("a selection must be given if the model has an indexer, and only then")
        if chosen is None:
            return self.kernels.attend_all(cache.kv, vector_rows(query), self._front)
        return self.mix(cache.kv, vector_rows(query), chosen.contiguous())

    def attend_expanded(
        self, cache: LayerCache, query: Tensor, expand: Tensor, chosen: Tensor | None, out: Tensor
    ) -> None:
        chosen = None if chosen is None else chosen.contiguous()
        self.kernels.attend_expanded(cache.kv, vector_rows(query), expand, chosen, out)

    def mix(self, kv: Tensor, query: Tensor, chosen: Tensor) -> Tensor:
        """Sparse attention in the absorbed form."""
        parts = []
        for (tokens, batch), pages in self._routes:
            source, indices = kv, chosen[tokens]
            if pages is not None:
                source, places = dequantize_pages(kv, pages, self.shape, self.kernels.card)
                indices = repage(indices, places)
            parts.append(self.kernels.attend_chosen(source, query[tokens], indices, batch))
        return join(parts)

    def _plan_routes(self) -> list[_Route]:
        if self._front.spans is None or not self.shape.fp8_cache:
            return [_Route(Run(slice(None), self._front), None)]
        routes = []
        for ragged, run in runs_by(self._front, self.kernels.prefers_ragged):
            spans = run.batch.spans if ragged else None
            pages = [self.batch.page_table[span.row, : pages_for(span.context)] for span in spans or ()]
            routes.append(_Route(run, torch.cat(pages) if pages else None))
        return routes


class GpuPooled(GpuLatent):
    """With the contract of `ReferencePooled`."""

    def prepare(self, cache: LayerCache, indexer: IndexerInput) -> tuple[Tensor, Tensor]:
        assert cache.index is not None and indexer.pools is not None
        pooled.store_pools(cache.index, indexer, self.batch)
        compressed.remember([indexer.pools.open], [indexer.key], self.batch)
        return compressed.prepare(indexer.query, indexer.gates, self.batch.positions, indexer.rope_table)

    def mix(self, kv: Tensor, query: Tensor, chosen: Tensor) -> Tensor:
        return super().mix(kv, query, pooled.spread(chosen, self.batch, self.kernels.indexer.ratio))


class GpuCompressed(CompressedBackend):
    """Only the selection depends on what the host has planned."""

    supports_graphs = prefills_in_graphs = True

    def __init__(self, name: str, kernels: compressed.TritonEntries, score_bytes: int = SCORE_BYTES) -> None:
        super().__init__(kernels.shape, kernels.limits, kernels.device)
        self.name, self._kernels, self._selector = name, kernels, Selector(kernels, score_bytes)

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        self._selector.plan(self.batch)

    def own_keys(self, projected: Tensor, norm: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        return compressed.own_keys(projected, norm, positions, table, self.shape)

    def compress(self, compressor: Compressor, projected: Tensor, table: Tensor) -> None:
        compressed.compress(compressor, projected, table, self.batch, self.shape)

    def remember(self, kept: Sequence[Tensor], owns: Sequence[Tensor]) -> None:
        compressed.remember(kept, owns, self.batch)

    def prepare(self, query: Tensor, gates: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return compressed.prepare(query, gates, self.batch.positions, table)

    def select(self, keys: Tensor, query: Tensor, gates: Tensor, wanted: slice | None = None) -> Tensor:
        return self._selector(keys, query, gates, wanted)

    def attend(self, ring: Tensor, own: Tensor, query: Tensor, sinks: Tensor, table: Tensor, far: Far | None) -> Tensor:
        batch = self.batch
        keys = compressed.Keys(own, ring, batch.positions, batch.rows, ring, batch.page_table)
        if far is not None:
            keys = keys._replace(entries=far.entries, ratio=far.ratio, most=self.limits.max_context // far.ratio)
        if far is not None and far.chosen is not None:
            keys = keys._replace(table=far.chosen.contiguous(), are_chosen=True, most=far.chosen.shape[1])
        return self._kernels.attend(vector_rows(query), sinks, table, keys)

    def attend_block(
        self, ring: Tensor, own: Tensor, query: Tensor, sinks: Tensor, table: Tensor, rows: Tensor, positions: Tensor
    ) -> Tensor:
        keys = compressed.Keys(own, ring, positions, rows, ring, self.batch.page_table, block=len(own) // len(rows))
        return self._kernels.attend(vector_rows(query), sinks, table, keys)
