"""What a model asks of an attention backend.

A backend plans, then runs. `plan` checks a step's metadata and refreshes fixed buffers, outside any graph. The methods
that follow only launch kernels: in a decode step they never wait for the GPU, and a graph that captured them stays
valid for any later plan with the same number of tokens, at any context up to `Limits.max_context`. A graph of
`prepare` and `store` is valid for a plan with prefill too.

The cache is paged: slot = page * PAGE_TOKENS + offset. Free pages and the tails of pages may hold anything, NaN too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]  # from a shape; the tensor may not be touched yet


@dataclass(frozen=True)
class Limits:
    max_tokens: int  # in one step
    max_requests: int  # rows of the page table
    max_context: int


@dataclass(frozen=True)
class GroupedShape:
    heads: int  # on this rank; a multiple of kv_heads
    kv_heads: int
    head_dim: int
    scale: float
    dtype: torch.dtype
    fp8_cache: bool = False


@dataclass(frozen=True)
class IndexerShape:
    heads: int
    head_dim: int
    topk: int
    rope_interleaved: bool
    ratio: int = 1  # tokens for each key: 1, 2 or 4. A page then has fewer keys, and a slot counts keys.


@dataclass(frozen=True)
class LatentShape:
    heads: int  # on this rank
    latent_dim: int
    rope_dim: int
    scale: float
    dtype: torch.dtype
    fp8_cache: bool
    indexer: IndexerShape | None  # None attends to the whole context
    head_widths: tuple[int, int] | None = None  # of a plain key and a value. Without them, no token is expanded.

    @property
    def has_pools(self) -> bool:
        return self.indexer is not None and self.indexer.ratio > 1


@dataclass(frozen=True)
class CompressedShape:
    heads: int  # on this rank
    width: int  # of a head, and of the one vector that is key and value of all heads
    rope_dim: int  # its last channels, and those of an indexer's heads
    window: int
    norm_eps: float
    dtype: torch.dtype
    fp8_cache: bool
    indexer: IndexerShape


Shape = GroupedShape | LatentShape | CompressedShape


class Span(NamedTuple):
    """One request's consecutive tokens in a step."""

    row: int  # in the page table
    tokens: int
    context: int  # its length once these tokens are cached


@dataclass(frozen=True)
class Batch:
    """One step's metadata. Tensors are int32, contiguous and on the backend's device."""

    positions: Tensor  # [tokens]; a token sees positions 0 to its own. Padding has -1, sees nothing and yields zeros.
    slots: Tensor  # [tokens]; where each token is cached. Padding has -1 and is not written.
    rows: Tensor  # [tokens]; each token's row in the page table. Padding has 0.
    page_table: Tensor  # [max_requests, ceil(max_context / PAGE_TOKENS)]; entries past a request's end are stale
    spans: tuple[Span, ...] | None = None  # in token order, for a step with prefill in it; None for pure decode
    lengths: tuple[int, ...] | None = None  # of a pure decode: positions + 1. Spares `flashinfer` a wait for the GPU.


class Pools(NamedTuple):
    """Of an indexer whose key for some tokens is a mean of theirs, weighted for each channel by a softmax of scores."""

    bias: Tensor  # float32 [ratio, head_dim], of the scores
    open: Tensor  # a float32 ring of each token's key, then its scores


@dataclass(frozen=True)
class IndexerInput:
    """The indexer's three projections, as they leave their matmuls. Rows may be strided."""

    query: Tensor  # [tokens, heads, head_dim]
    key: Tensor  # [tokens, head_dim]
    gates: Tensor  # [tokens, heads], not yet scaled
    norm_weight: Tensor  # [head_dim], float32, of the key's LayerNorm
    norm_bias: Tensor
    rope_table: Tensor  # [max_context, rope_dim], float32: a position's cosines, then its sines
    pools: Pools | None = None  # `key` is then as in their ring, `gates` are float32, and there is no rope


@dataclass(frozen=True)
class LayerCache:
    """One layer's pages. The layout inside the tensors is the backend's affair."""

    kv: Tensor  # [pages, ...]
    index: Tensor | None = None  # [pages, ...]; indexer keys, for a layer that selects


class Backend(Protocol):
    name: str
    supports_graphs: bool
    prefills_in_graphs: bool  # its decode kernels also suit the prefill that a graph holds
    buffers: Batch  # the fixed buffers at full size. A caller may fill them itself and plan with their front parts.

    def new_cache(self, pages: int, *, indexed: bool = False, allocate: Allocate | None = None) -> LayerCache: ...

    def plan(self, batch: Batch) -> None:
        """Raises ValueError, having changed nothing, if the batch does not suit the buffers."""


class GroupedBackend(Backend, Protocol):
    def attend(self, cache: LayerCache, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Caches the step's keys and values, then attends.

        query is [tokens, heads, head_dim], as is the result; key and value are [tokens, kv_heads, head_dim].
        Rope is already applied. Rows may be strided.
        """


class LatentBackend(Backend, Protocol):
    @property
    def absorbed(self) -> int:
        """How many of the planned step's first tokens `attend` serves. `attend_expanded` is the faster for the rest."""

    def prepare(self, cache: LayerCache, indexer: IndexerInput) -> tuple[Tensor, Tensor]:
        """Norms, ropes and caches the step's indexer keys. Returns its queries and gates, as `select` takes them."""

    def select(self, cache: LayerCache, query: Tensor, gates: Tensor, wanted: slice | None = None) -> Tensor:
        """Picks each token's top-k.

        The result is int32 [tokens, topk]. It serves any layer of any rank that planned the same batch, so it can be
        shared by later layers and sent to the next stage. With `wanted`, a range of the step's tokens, only those are
        scored and returned.
        """

    def store(self, cache: LayerCache, latent: Tensor, rope_key: Tensor) -> None:
        """Caches the step's latents, [tokens, latent_dim] and normed, and its rope keys, [tokens, rope_dim].

        Here and below, rope is already applied, and rows may be strided.
        """

    def attend(self, cache: LayerCache, query: Tensor, chosen: Tensor | None) -> Tensor:
        """The `absorbed` tokens attend to `chosen`, or to their whole contexts without it.

        query is [absorbed, heads, latent_dim + rope_dim]. The result is [absorbed, heads, latent_dim].
        """

    def attend_expanded(
        self, cache: LayerCache, query: Tensor, expand: Tensor, chosen: Tensor | None, out: Tensor
    ) -> None:
        """The same for the other tokens, with latents that `expand`, [heads, plain + value, latent_dim], has expanded.

        query is [those tokens, heads, plain + rope_dim], and `out` is [those tokens, heads * value].
        """
