"""Builds the Hopper kernels for a shape, and sizes their launches."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.kernels.attention import formats
from muster.kernels.attention.hopper.flash import LATENT_WIDTHS, Contexts, LatentFlash
from muster.kernels.attention.interface import Batch, CompressedShape, IndexerInput, LatentShape, Limits, Span
from muster.kernels.attention.portable.backend import Selecting, TritonKernels, TritonSelection
from muster.kernels.attention.portable.compressed import Keys, TritonEntries
from muster.kernels.attention.runs import split_at
from muster.kernels.card import Card
from muster.kernels.cuda.driver import Kernel

Variants = dict[str, tuple[str, str, dict[str, int]]]  # by a key: the source, the kernel's name and its defines

_WARPGROUP = 128
_WIDTH = 512  # of a head's result
_TILE_KEYS = 32
_WIDE = 64  # the heads of a block in attend_wide.cu
_MAX_SPLITS = 64
_PREFILL_QUERIES = 4

# From sweeps on an H100 and an H200. A resident count is of the blocks on one multiprocessor.
_SCORE_STAGES = 4
_SCORE_RESIDENT = 5
_PREFILL_SCORE_RESIDENT = 3
_PREFILL_SCORE_PAGES = 64  # for one block
_TOPK_ALONE = 10240  # up to this length, one block takes a row
_TOPK_SHORT = {1 << 14: 128, 1 << 15: 256}  # the threads for many rows up to these lengths: more blocks are resident
_TOPK_FILL = 0.75  # a cluster must lie within one group of multiprocessors, so clusters cannot fill them all
_32_HEADS_FROM = 1024  # tokens times heads, from which a block takes 32 heads and so reads each key half as often
_WIDE_FROM = 256  # likewise for attend_wide.cu's 64
_USUAL_TILES, _START_TILES, _MERGE_TILES = 32, 3, 2  # there: a token's keys, and what a wave costs beside them


@functools.cache
def _load(source: str, name: str, device: torch.device, **defines: int) -> Kernel:
    return Kernel(Path(__file__).with_name(source), name, defines, device)


class HopperStages(TritonSelection[Selecting]):
    """What latent and compressed attention share: the selection, and the sizes and the merge of split attention."""

    bytes_per_score = 4

    def __init__(self, shape: Selecting, limits: Limits, device: torch.device, card: Card) -> None:
        super().__init__(shape, limits, device, card)
        with ThreadPoolExecutor(8) as pool:
            loading = {
                key: pool.submit(_load, source, name, device, **defines)
                for key, (source, name, defines) in self._variants().items()
            }
        self._kernels = {key: future.result() for key, future in loading.items()}

    def _variants(self) -> Variants:
        """Everything that a step can launch, so that nothing is compiled while serving."""
        variants: Variants = {"merge": ("merge.cu", "merge_splits", {})}
        if self.shape.indexer is None:
            return variants
        for key, queries, resident in (
            ("score", 1, _SCORE_RESIDENT),
            ("prefill score", _PREFILL_QUERIES, _PREFILL_SCORE_RESIDENT),
        ):
            sizes = {"QUERIES": queries, "STAGES": _SCORE_STAGES, "RESIDENT": resident}
            variants[key] = "score.cu", "score_pages", {"HEADS": self.indexer.heads} | sizes
        keys = self.limits.max_context // self.indexer.ratio
        longest = 1 << max(14, (keys - 1).bit_length())  # rounded, so that limits share a build
        for cluster, threads in ((1, 512), (1, 1024), (2, 1024), (4, 1024), (8, 1024)):
            sizes = {"CLUSTER": cluster, "THREADS": threads, "ALONE": _TOPK_ALONE}
            sizes["SLICE"] = max(longest // cluster, _TOPK_ALONE)
            variants[f"top-k {cluster} x {threads}"] = "topk.cu", "top_k", sizes
        for length, threads in _TOPK_SHORT.items():
            sizes = {"CLUSTER": 1, "THREADS": threads, "ALONE": length, "SLICE": length}
            variants[f"top-k 1 x {threads}"] = "topk.cu", "top_k", sizes
        for source, _, defines in variants.values():
            if source != "merge.cu":
                defines["RATIO"] = self.indexer.ratio
        return variants

    def score(self, index: Tensor, query: Tensor, gates: Tensor, batch: Batch, width: int, one_request: bool) -> Tensor:
        tokens, pages = len(query), pages_for(width)
        scores = gates.new_empty(tokens, pages * PAGE_TOKENS)
        slots = self.card.multiprocessors * _SCORE_RESIDENT
        kernel, grid = "score", (max(min(slots, tokens * (pages + 1)), 2 * tokens), 1)
        if one_request:
            groups = math.ceil(tokens / _PREFILL_QUERIES)
            splits = max(pages // _PREFILL_SCORE_PAGES, math.ceil(slots / groups))
            kernel, grid = "prefill score", (groups, min(splits, pages))
        self._kernels[kernel](
            grid, _WARPGROUP, index, query, gates, *_lookup(batch), scores, scores.stride(0), tokens,
            self.indexer.topk,
        )  # fmt: skip
        return scores

    def top_k(self, scores: Tensor, batch: Batch, out: Tensor) -> None:
        tokens, k = out.shape
        blocks_each = int(self.card.multiprocessors * _TOPK_FILL) // tokens
        cluster = min(1 << max(blocks_each.bit_length() - 1, 0), 8)
        threads = 1024 if tokens <= self.card.multiprocessors else 512
        if tokens > 2 * self.card.multiprocessors:
            threads = next((few for length, few in _TOPK_SHORT.items() if scores.shape[1] <= length), threads)
        kernel = self._kernels[f"top-k {cluster} x {threads}"]
        kernel((tokens * cluster, 1), threads, scores, scores.stride(0), *_lookup(batch), out, k)

    def _block_heads(self, tokens: int) -> int:
        heads = self.shape.heads
        return 8 if heads <= 8 else 32 if heads > 16 and tokens * heads >= _32_HEADS_FROM else 16

    def _attend_resident(self, block_heads: int) -> int:
        return 3 if self.shape.fp8_cache and block_heads < 32 else 2

    def _splits(self, blocks: int, block_heads: int, keys: int) -> int:
        """Two blocks for each multiprocessor, or as many as fit while the splits are few. Each adds to the merge."""
        count, resident = self.card.multiprocessors, self._attend_resident(block_heads)
        if block_heads == _WIDE:
            return _wide_splits(blocks, count)
        wanted = max(2 * count // blocks, min(resident * count // blocks, 5))
        return max(1, min(wanted, max(16, 2 * _MAX_SPLITS // blocks), _MAX_SPLITS, keys // _TILE_KEYS))

    def _attend_sizes(self, block_heads: int) -> dict[str, int]:
        """attend.cu's."""
        fp8, resident = self.shape.fp8_cache, self._attend_resident(block_heads)
        return {"FP8": fp8, "STAGES": 3 if fp8 else 2, "RESIDENT": resident, "HEADS": block_heads}

    def _parts(self, query: Tensor, keys: int) -> tuple[int, tuple[int, int], Tensor, Tensor]:
        """The heads of a block, the grid, and room for each split's result and its log-sum-exp."""
        tokens, heads, _ = query.shape
        block_heads = self._block_heads(tokens)
        blocks = tokens * math.ceil(heads / block_heads)
        splits = self._splits(blocks, block_heads, keys)
        part_lse = query.new_empty(tokens, heads, splits, dtype=torch.float32)
        return block_heads, (blocks, splits), query.new_empty(tokens, heads, splits, _WIDTH), part_lse

    def _merged(self, parts: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
        tokens, heads, splits, width = parts.shape
        if splits == 1:
            return parts[:, :, 0], part_lse[:, :, 0]
        out, lse = parts.new_empty(tokens, heads, width), part_lse.new_empty(tokens, heads)
        sharers = 1 << ((splits - 1) // 8).bit_length()
        self._kernels["merge"]((tokens * heads * sharers, 1), 64, parts, part_lse, out, lse, splits, sharers)
        return out, lse


class HopperKernels(HopperStages[LatentShape], TritonKernels):
    """Dense prefill in the absorbed form and the bfloat16 cache's store stay with Triton."""

    def __init__(self, shape: LatentShape, limits: Limits, device: torch.device, card: Card) -> None:
        with ThreadPoolExecutor(1) as pool:
            flash = pool.submit(LatentFlash, shape, device, card) if shape.head_widths in LATENT_WIDTHS else None
            super().__init__(shape, limits, device, card)
        self._flash = flash.result() if flash else None

    def _variants(self) -> Variants:
        shape, variants = self.shape, super()._variants()
        variants["store"] = "store.cu", "store_latents", {}
        for block_heads in {self._block_heads(1), self._block_heads(self.limits.max_tokens)}:
            sizes: dict[str, int] = {"FP8": shape.fp8_cache, "DENSE": shape.indexer is None}
            if block_heads == _WIDE:
                variants[f"attend {_WIDE}"] = "attend_wide.cu", "attend_wide", sizes
                if shape.fp8_cache and shape.indexer:
                    variants["attend ragged"] = "attend_wide.cu", "attend_wide", sizes | {"FP8": False}
                continue
            variants[f"attend {block_heads}"] = "attend.cu", "attend_latent", sizes | self._attend_sizes(block_heads)
        if shape.indexer:
            sizes = {"HEADS": shape.indexer.heads, "INTERLEAVED": shape.indexer.rope_interleaved}
            variants["prepare"] = "prepare.cu", "prepare_indexer", sizes
        return variants

    def plan_expanded(self, batch: Batch) -> Batch:
        if self._flash is None or batch.spans is None:
            return batch
        front, back = split_at(batch, self._flash.first_span(batch.spans))
        self._contexts = Contexts(back) if back else None
        return front

    def attend_expanded(self, kv: Tensor, query: Tensor, expand: Tensor, chosen: Tensor | None, out: Tensor) -> None:
        assert self._flash is not None and self._contexts is not None
        self._flash(kv, query, expand, chosen, self._contexts, out)

    def prepare(self, index: Tensor, given: IndexerInput, batch: Batch) -> tuple[Tensor, Tensor]:
        assert self.shape.indexer is not None
        tokens, heads, width = given.query.shape
        query, gates = index.new_empty(tokens, heads, width), index.new_empty(tokens, heads, dtype=torch.float32)
        self._kernels["prepare"](
            (math.ceil(tokens * (heads // 4 + 1) / 4), 1), _WARPGROUP,
            given.query, *given.query.stride()[:2], given.key, given.key.stride(0),
            given.gates, *given.gates.stride(), given.gates.dtype == torch.float32, (heads * width) ** -0.5,
            given.norm_weight, given.norm_bias, formats.INDEX_NORM_EPS, given.rope_table,
            batch.positions, batch.slots, index, query, gates, tokens, self.shape.indexer.topk,
        )  # fmt: skip
        return query, gates

    def store(self, kv: Tensor, slots: Tensor, latent: Tensor, rope_key: Tensor) -> None:
        if not self.shape.fp8_cache:
            super().store(kv, slots, latent, rope_key)
            return
        kernel = self._kernels["store"]
        kernel((len(slots), 1), _WARPGROUP, kv, slots, latent, latent.stride(0), rope_key, rope_key.stride(0))

    def prefers_ragged(self, span: Span) -> bool:
        """With few heads, gathering is bound by L2, and the FP8 cache is little more than half the bytes."""
        return self._block_heads(span.tokens) == _WIDE and super().prefers_ragged(span)

    def attend_with_lse(self, kv: Tensor, query: Tensor, chosen: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._attend(kv, query, chosen, chosen.shape[1], batch)

    def attend_all(self, kv: Tensor, query: Tensor, batch: Batch) -> Tensor:
        if batch.spans is not None:
            return super().attend_all(kv, query, batch)
        return self._attend(kv, query, batch.page_table, self.limits.max_context, batch)[0]

    def _block_heads(self, tokens: int) -> int:
        if self.shape.heads <= 32:
            return super()._block_heads(tokens)
        return _WIDE if tokens * self.shape.heads >= _WIDE_FROM else 16

    def _attend(self, kv: Tensor, query: Tensor, table: Tensor, keys: int, batch: Batch) -> tuple[Tensor, Tensor]:
        block_heads, grid, parts, part_lse = self._parts(query, keys)
        is_ragged = self.shape.fp8_cache and kv.dtype != torch.uint8
        self._kernels["attend ragged" if is_ragged else f"attend {block_heads}"](
            grid, _WARPGROUP * (4 if block_heads == _WIDE else 1), query, *query.stride()[:2], kv, table,
            table.stride(0), batch.positions, batch.rows, parts, part_lse, query.shape[1], keys,
            self.shape.scale / math.log(2),
        )  # fmt: skip
        return self._merged(parts, part_lse)


class HopperEntries(HopperStages[CompressedShape], TritonEntries):
    """Attention to a bfloat16 cache stays with Triton."""

    def _variants(self) -> Variants:
        """DSpark's blocks may have more tokens together than a step has."""
        variants = super()._variants()
        for block_heads in {self._block_heads(1), self._block_heads(_32_HEADS_FROM)}:
            sizes = self._attend_sizes(block_heads) | {"DENSE": False, "WINDOW": self.shape.window}
            if self.shape.fp8_cache:
                variants[f"attend {block_heads}"] = "attend.cu", "attend_latent", sizes
        return variants

    def attend(self, query: Tensor, sinks: Tensor, table: Tensor, keys: Keys) -> Tensor:
        if not self.shape.fp8_cache:
            return super().attend(query, sinks, table, keys)
        block_heads, grid, parts, part_lse = self._parts(query, self.shape.window + keys.most)
        self._kernels[f"attend {block_heads}"](
            grid, _WARPGROUP, query, *query.stride()[:2], keys.entries, keys.table, keys.table.stride(0),
            keys.positions, keys.rows, parts, part_lse, query.shape[1], keys.most, _WIDTH**-0.5 / math.log(2),
            keys.own, keys.ring, keys.ring.shape[1], keys.ratio, keys.are_chosen, keys.block, sinks, table,
            self.shape.norm_eps,
        )  # fmt: skip
        return self._merged(parts, part_lse)[0]


@functools.cache
def _wide_splits(blocks: int, multiprocessors: int) -> int:
    """A block has a multiprocessor to itself, so blocks run in waves. This takes the number that ends soonest."""

    def cost(splits: int) -> float:
        waves = math.ceil(blocks * splits / multiprocessors)
        merge = _MERGE_TILES if splits > 1 else 0
        return waves * (math.ceil(_USUAL_TILES / splits) + _START_TILES + merge)

    return min(range(1, _USUAL_TILES // 2 + 1), key=cost)


def _lookup(batch: Batch) -> tuple[Tensor, Tensor, Tensor, int]:
    return batch.positions, batch.rows, batch.page_table, batch.page_table.stride(0)
