"""The `sgl-kernel` backend: DeepGEMM's scores, sgl-kernel's top-k and FlashMLA's sparse attention."""

import deep_gemm
import torch
from sgl_kernel import fast_topk_v2
from sgl_kernel.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from torch import Tensor
from torch.nn import functional

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.kernels.attention import formats
from muster.kernels.attention.hopper.backend import HopperKernels
from muster.kernels.attention.interface import Batch, LatentShape, Limits
from muster.kernels.attention.portable.backend import TritonKernels
from muster.kernels.attention.portable.cache import repage
from muster.kernels.attention.runs import join
from muster.kernels.card import Card

_DECODE_ROWS = 256  # in one call of the decode kernel, whose float32 workspace grows with them

# Later releases of DeepGEMM keep only the forms that also take FP4.
paged_scores = getattr(deep_gemm, "fp8_paged_mqa_logits", None) or deep_gemm.fp8_fp4_paged_mqa_logits


class FlashMla:
    """Sparse attention, with the heads padded to the 64 or 128 that FlashMLA takes."""

    def __init__(self, shape: LatentShape) -> None:
        self._shape = shape
        self._heads = 64 if shape.heads <= 64 else 128
        self._schedules: dict[int, tuple[Tensor, ...]] = {}

    def plan(self, batch: Batch) -> None:
        """A schedule depends on the number of tokens alone, so a decode step's is made once."""
        tokens = len(batch.positions)
        if batch.spans is None and self._shape.fp8_cache and tokens <= _DECODE_ROWS and tokens not in self._schedules:
            self._schedules[tokens] = self._schedule(tokens, batch.positions)

    def __call__(self, kv: Tensor, query: Tensor, chosen: Tensor) -> Tensor:
        shape = self._shape
        if shape.heads < self._heads:
            query = functional.pad(query, (0, 0, 0, self._heads - shape.heads))
        if kv.dtype == torch.uint8:
            pieces = zip(query.split(_DECODE_ROWS), chosen.split(_DECODE_ROWS), strict=True)
            out = join([self._decode(kv, *piece) for piece in pieces])
        else:
            out = flash_mla_sparse_fwd(query, kv.flatten(0, 1)[:, None], chosen[:, None], shape.scale)[0]
        return out[:, : shape.heads]

    def _decode(self, kv: Tensor, query: Tensor, chosen: Tensor) -> Tensor:
        kept, *schedule = self._schedules.get(len(query)) or self._schedule(len(query), chosen)
        return flash_mla_with_kvcache(
            query[:, None], kv.view(formats.FP8)[:, :, None], chosen.new_empty(len(query), 0), kept,
            self._shape.latent_dim, *schedule, self._shape.scale, is_fp8_kvcache=True, indices=chosen[:, None],
        )[0][:, 0]  # fmt: skip

    def _schedule(self, tokens: int, like: Tensor) -> tuple[Tensor, ...]:
        assert self._shape.indexer is not None
        kept = like.new_full((tokens,), self._shape.indexer.topk)
        return kept, *get_mla_metadata(kept, self._heads, 1, self._heads, True, self._shape.indexer.topk)


class SglKernels(TritonKernels):
    prefills_in_graphs = False

    bytes_per_score = 4

    def __init__(self, shape: LatentShape, limits: Limits, device: torch.device, card: Card) -> None:
        super().__init__(shape, limits, device, card)
        self._flash_mla = FlashMla(shape)

    def plan(self, batch: Batch) -> None:
        self._flash_mla.plan(batch)

    def score(self, index: Tensor, query: Tensor, gates: Tensor, batch: Batch, width: int, one_request: bool) -> Tensor:
        query, lengths = query.view(formats.FP8), (batch.positions + 1).clamp_(min=1)
        if one_request:
            keys = packed_keys(index, batch.page_table[batch.rows[:1], : pages_for(width)][0])
            return packed_scores(query, keys, gates, torch.zeros_like(lengths), lengths)
        schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths[:, None], PAGE_TOKENS, deep_gemm.get_num_sms())
        pages, table = index.view(len(index), PAGE_TOKENS, 1, -1), batch.page_table.index_select(0, batch.rows)
        return paged_scores(query[:, None], pages, gates, lengths[:, None], table, schedule, width)

    def top_k(self, scores: Tensor, batch: Batch, out: Tensor) -> None:
        # The fused form wants a table with an entry for every token, which costs more to keep than this look-up.
        out.copy_(repage(fast_topk_v2(scores, batch.positions + 1, out.shape[1]), batch.page_table, batch.rows))

    def attend_chosen(self, kv: Tensor, query: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
        return self._flash_mla(kv, query, chosen)


class HopperWithFlashMla(HopperKernels):
    """For 64 heads and more, where FlashMLA pads nothing. It is the faster only for prompts over bfloat16 keys."""

    prefills_in_graphs = False

    def __init__(self, shape: LatentShape, limits: Limits, device: torch.device, card: Card) -> None:
        super().__init__(shape, limits, device, card)
        self._flash_mla = FlashMla(shape)

    def attend_chosen(self, kv: Tensor, query: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
        if batch.spans is None or kv.dtype == torch.uint8:
            return super().attend_chosen(kv, query, chosen, batch)
        return self._flash_mla(kv, query, chosen)


def packed_scores(query: Tensor, keys: tuple[Tensor, Tensor], gates: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    if hasattr(deep_gemm, "fp8_mqa_logits"):
        return deep_gemm.fp8_mqa_logits(query, keys, gates, starts, ends)
    return deep_gemm.fp8_fp4_mqa_logits(query, keys, gates, starts, ends, len(keys[0]))


def packed_keys(index: Tensor, pages: Tensor) -> tuple[Tensor, Tensor]:
    """The indexer keys of `pages` end to end, and their scales, as DeepGEMM's prefill kernel takes them."""
    keys, scales = index[:, : -4 * PAGE_TOKENS], index[:, -4 * PAGE_TOKENS :]
    keys, scales = (part.view(torch.float32).index_select(0, pages) for part in (keys, scales))
    return keys.view(formats.FP8).view(len(pages) * PAGE_TOKENS, -1), scales.flatten()
