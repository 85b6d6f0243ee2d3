"""The Triton kernels, assembled."""

from typing import Generic, TypeVar

import torch
from torch import Tensor

from muster.kernels.attention.interface import (
    Batch,
    CompressedShape,
    GroupedShape,
    IndexerInput,
    IndexerShape,
    LatentShape,
    LayerCache,
    Limits,
    Span,
)
from muster.kernels.attention.paged import PagedBackend
from muster.kernels.attention.portable import attend, indexer, topk
from muster.kernels.attention.portable.cache import store_latents, store_pair
from muster.kernels.attention.runs import blocks_of, join, runs_by, vector_rows
from muster.kernels.card import Card

Selecting = TypeVar("Selecting", bound=LatentShape | CompressedShape)

RAGGED_MIN_TOKENS = 128
RAGGED_MAX_CONTEXT_PER_TOKEN = 128  # so the bfloat16 copy holds at most this many keys for each token of the step


class DenseAttention:
    """Attention to whole contexts. A prefill's neighbouring tokens share a program, and so their loads of keys."""

    def __init__(self, shape: GroupedShape | LatentShape, card: Card) -> None:
        self._shape, self._card = shape, card
        self._single = attend.tiling_for(shape, card, shared_keys=False)
        self._shared = attend.tiling_for(shape, card, shared_keys=True)

    def plan(self, batch: Batch) -> None:
        self._launches: list[tuple[slice, Batch, attend.Tiling, Tensor | None]] = []
        if batch.spans is None:
            self._launches.append((slice(None), batch, self._single, None))
            return
        for prefill, run in runs_by(batch, lambda span: span.tokens > 1):
            if prefill and run.batch.spans:
                blocks = blocks_of(run.batch.spans, self._shared.tokens, batch.positions.device)
                self._launches.append((*run, self._shared, blocks))
            else:
                self._launches.append((*run, self._single, None))

    def __call__(self, kv: Tensor, query: Tensor) -> Tensor:
        return join(
            [
                attend.attend(kv, query[tokens], None, batch, self._shape, self._card, tiling, blocks)[0]
                for tokens, batch, tiling, blocks in self._launches
            ]
        )


class TritonGrouped(PagedBackend[GroupedShape]):
    name = "triton"
    supports_graphs = prefills_in_graphs = True

    def __init__(self, shape: GroupedShape, limits: Limits, device: torch.device, card: Card) -> None:
        super().__init__(shape, limits, device)
        self._dense = DenseAttention(shape, card)

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        self._plan_attention(self.batch)

    def attend(self, cache: LayerCache, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        store_pair(cache.kv, self.batch.slots, vector_rows(key), vector_rows(value))
        return self._mix(cache.kv, vector_rows(query))

    def _plan_attention(self, batch: Batch) -> None:
        self._dense.plan(batch)

    def _mix(self, kv: Tensor, query: Tensor) -> Tensor:
        return self._dense(kv, query)


class TritonSelection(Generic[Selecting]):
    """An indexer's scores and their top-k."""

    bytes_per_score = 8  # its own four, and what the top-k's rounds hand on

    def __init__(self, shape: Selecting, limits: Limits, device: torch.device, card: Card) -> None:
        self.shape: Selecting = shape
        self.limits, self.device, self.card = limits, device, card

    @property
    def indexer(self) -> IndexerShape:
        assert self.shape.indexer is not None
        return self.shape.indexer

    def score(self, index: Tensor, query: Tensor, gates: Tensor, batch: Batch, width: int, one_request: bool) -> Tensor:
        """float32 [tokens, width or more]. Past a token's last key, and in rows within top-k, it is undefined.

        `one_request` says that the tokens are consecutive ones of a single request.
        """
        return indexer.score(index, query, gates, batch, width, self.indexer, one_request, self.card)

    def top_k(self, scores: Tensor, batch: Batch, out: Tensor) -> None:
        """Fills int32 [tokens, k] with slots, then -1. A row that is no longer than k does not read its scores."""
        topk.top_k(scores, batch, out, self.indexer.ratio)


class TritonKernels(TritonSelection[LatentShape]):
    """The stages of latent attention. The other GPU backends derive from this and replace the stages that they have."""

    prefills_in_graphs = True

    def __init__(self, shape: LatentShape, limits: Limits, device: torch.device, card: Card) -> None:
        super().__init__(shape, limits, device, card)
        self.tiling = attend.tiling_for(shape, card, shared_keys=False)
        self._dense = DenseAttention(shape, card)

    def plan_expanded(self, batch: Batch) -> Batch:
        """Takes the step's last tokens for `attend_expanded`, if that is the faster, and returns the others."""
        return batch

    def attend_expanded(self, kv: Tensor, query: Tensor, expand: Tensor, chosen: Tensor | None, out: Tensor) -> None:
        raise ValueError("every token of the planned step is absorbed")

    def plan(self, batch: Batch) -> None:
        """Host work for the absorbed tokens, outside any graph."""
        if self.shape.indexer is None:
            self._dense.plan(batch)

    def prepare(self, index: Tensor, given: IndexerInput, batch: Batch) -> tuple[Tensor, Tensor]:
        """Caches the keys. Returns the queries as e4m3 bytes, and float32 gates with the queries' scales in them.

        Both are undefined for a token within top-k.
        """
        return indexer.prepare(index, given, batch, self.indexer)

    def store(self, kv: Tensor, slots: Tensor, latent: Tensor, rope_key: Tensor) -> None:
        store_latents(kv, slots, latent, rope_key)

    def prefers_ragged(self, span: Span) -> bool:
        """Whether dequantising the span's context once beats dequantising each token's choice of it."""
        return span.tokens >= RAGGED_MIN_TOKENS and span.context <= RAGGED_MAX_CONTEXT_PER_TOKEN * span.tokens

    def attend_chosen(self, kv: Tensor, query: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
        """`kv` is the cache, or on the ragged route a bfloat16 copy of part of it."""
        return self.attend_with_lse(kv, query, chosen, batch)[0]

    def attend_with_lse(self, kv: Tensor, query: Tensor, chosen: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Also the float32 log-sum-exp [tokens, heads], to base e; -inf for a row without keys."""
        return attend.attend(kv, query, chosen, batch, self.shape, self.card, self.tiling)

    def attend_all(self, kv: Tensor, query: Tensor, batch: Batch) -> Tensor:
        """Dense attention for the batch that was planned."""
        return self._dense(kv, query)
