"""What all backends have in common: their buffers and their caches."""

from typing import Generic, TypeVar

import torch

from muster.configs.engine import PAGE_TOKENS, fp8_grouped_bytes
from muster.kernels.attention import formats
from muster.kernels.attention.buffers import cut, new_buffers, refresh
from muster.kernels.attention.interface import Allocate, Batch, GroupedShape, LatentShape, LayerCache, Limits

Shape = TypeVar("Shape", GroupedShape, LatentShape)
_Page = tuple[tuple[int, ...], torch.dtype]


class PagedBackend(Generic[Shape]):
    name: str
    supports_graphs: bool
    prefills_in_graphs = False

    def __init__(self, shape: Shape, limits: Limits, device: torch.device) -> None:
        self.shape: Shape = shape
        self.limits = limits
        self.device = device
        self.buffers = new_buffers(limits, device)
        self.batch = cut(self.buffers, slice(0))

    def new_cache(self, pages: int, *, indexed: bool = False, allocate: Allocate | None = None) -> LayerCache:
        return _new_cache(pages, _pages(self.shape, indexed), allocate or self._zeros)

    def plan(self, batch: Batch) -> None:
        self.batch = refresh(self.buffers, batch, self.limits)

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)


def _new_cache(pages: int, layouts: list[_Page], allocate: Allocate) -> LayerCache:
    return LayerCache(*(allocate((pages, *size), dtype) for size, dtype in layouts))


def _pages(shape: GroupedShape | LatentShape, indexed: bool) -> list[_Page]:
    """The size and dtype of one page, for each tensor of a layer's cache."""
    if isinstance(shape, GroupedShape):
        if shape.fp8_cache:
            return [((PAGE_TOKENS, fp8_grouped_bytes(shape.kv_heads, shape.head_dim)), torch.uint8)]
        return [((PAGE_TOKENS, 2, shape.kv_heads, shape.head_dim), shape.dtype)]
    kv: _Page = ((PAGE_TOKENS, shape.latent_dim + shape.rope_dim), shape.dtype)
    if shape.fp8_cache:
        kv = ((PAGE_TOKENS, formats.fp8_token_bytes(shape)), torch.uint8)
    return [kv, formats.index_layout(shape)] if indexed else [kv]
