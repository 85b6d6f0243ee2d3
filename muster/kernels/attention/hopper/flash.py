"""Prefill attention over contexts that are first laid end to end, by flash.cu."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.kernels.attention.interface import Batch, GroupedShape, LatentShape, Span
from muster.kernels.attention.portable.cache import dequantize_pages, gather_pairs
from muster.kernels.card import Card
from muster.kernels.cuda.driver import Kernel, tensor_map
from muster.kernels.sizes import cdiv
from muster.kernels.transfer import uploaded

_THREADS, _TOKENS, _KEYS, _BOX_ROWS = 384, 128, 128, 64  # as in flash.cu
_MASK_THREADS, _MASK_KEYS = 256, 1 << 18  # as in mask.cu
_MOST_HEADS = 16  # in a launch. With more, too few of the blocks that run together would share their keys in L2.
_CONTEXT_BYTES = 1 << 30  # of a step's contexts, laid end to end. Requests that share pages would each have a copy.
_EXPANDED_BYTES = 1 << 29  # of keys and values at once, unless a single head has more
LATENT_WIDTHS = ((128, 128), (192, 256))  # of a latent head's plain key, and of its value

# Measured on an H200.
_FLOP_PER_NS = 550e3
_PICK_NS, _PICK_NS_PER_HEAD = 0.14, 0.0026  # to attend to one chosen key
_ABSORBED_FLOP_PER_NS = 300e3  # an estimate, of the Triton kernel that serves a model without an indexer


class Contexts:
    """Some spans' contexts, each padded with zeros to whole tiles of keys, and the stretches that attend to them."""

    def __init__(self, batch: Batch) -> None:
        assert batch.spans is not None
        stretches, pages, token, first_key = [], [], 0, 0
        for row, tokens, context in batch.spans:
            for first in range(0, tokens, _TOKENS):
                stretches.append((token + first, min(_TOKENS, tokens - first), context - tokens + first, first_key))
            place = np.arange(_padded(context, _KEYS) // PAGE_TOKENS)
            real = np.minimum(place, pages_for(context) - 1)
            pages.append(np.stack([np.full_like(place, row), real, context - place * PAGE_TOKENS]))
            token, first_key = token + tokens, first_key + len(place) * PAGE_TOKENS
        for first in range(token, len(batch.positions), _TOKENS):  # padding, which sees nothing
            count = min(_TOKENS, len(batch.positions) - first)
            stretches.append((first, count, -count, 0))
        device = batch.positions.device
        stretches.sort(key=lambda each: -each[2])  # so a launch ends on short ones
        self.stretches = uploaded(np.array(stretches, np.int32), device)
        rows, self._places, self.fills = uploaded(np.concatenate(pages, 1, dtype=np.int32), device)
        self.pages = batch.page_table[rows, self._places]
        self.longest = max(span.context for span in batch.spans)
        self._place_of: Tensor | None = None

    def place_of(self, cache_pages: int) -> Tensor:
        """For each of these pages of the cache, its place in its request."""
        if self._place_of is None:
            self._place_of = self.pages.new_zeros(cache_pages).index_put_((self.pages,), self._places)
        return self._place_of


class GroupedFlash:
    def __init__(self, shape: GroupedShape, device: torch.device, card: Card) -> None:
        self._shape, self._card = shape, card
        self._kernel = _flash(shape.head_dim, 0, shape.head_dim, device)

    def first_span(self, spans: Sequence[Span]) -> int:
        """From which it takes a step. A short one is cheaper to serve in place, with its keys split over the GPU."""
        least = len(spans) - _fitting(spans, 4 * self._shape.kv_heads * self._shape.head_dim)
        return next((at for at in range(least, len(spans)) if spans[at].tokens >= _TOKENS), len(spans))

    def __call__(self, kv: Tensor, query: Tensor, contexts: Contexts, out: Tensor) -> None:
        shape = self._shape
        pairs = _matrix(gather_pairs(kv, contexts.pages, contexts.fills, shape, self._card))
        self._kernel(
            (shape.heads, len(contexts.stretches)), _THREADS, query, *query.stride()[:2], out, out.stride(0),
            contexts.stretches, None, 0, 0, shape.heads // shape.kv_heads, shape.head_dim,
            shape.kv_heads * shape.head_dim, shape.scale / math.log(2), *pairs, *pairs,
        )  # fmt: skip


class LatentFlash:
    """Expands each latent into every head's key and value. A pair then costs under a third of the absorbed form."""

    def __init__(self, shape: LatentShape, device: torch.device, card: Card) -> None:
        assert shape.head_widths is not None
        self._shape, self._card = shape, card
        self._plain, self._value = shape.head_widths
        self._topk = shape.indexer.topk if shape.indexer else 0
        self._kernel = _flash(self._plain, shape.rope_dim, self._value, device)
        self._mask = Kernel(Path(__file__).with_name("mask.cu"), "mask_chosen", {}, device)

    def first_span(self, spans: Sequence[Span]) -> int:
        """From which on expanding saves the most time."""
        fitting = _fitting(spans, 2 * (self._shape.latent_dim + self._shape.rope_dim))
        savings = [0.0, *itertools.accumulate(map(self._saving_ns, spans[::-1][:fitting]))]
        return len(spans) - savings.index(max(savings))

    def _saving_ns(self, span: Span) -> float:
        """Against the absorbed form. A selection spares that form most keys, so at long contexts this is negative."""
        shape, (_, tokens, context) = self._shape, span
        if tokens == 1 or (self._topk and context > _MASK_KEYS):
            return -math.inf
        mean = context - tokens / 2
        paid = max(_padded(tokens, _TOKENS), _TOKENS * self._card.multiprocessors / min(shape.heads, _MOST_HEADS))
        widths = self._plain + self._value
        expanded = (context - tokens) * widths * shape.latent_dim + paid * mean * (widths + shape.rope_dim)
        if self._topk:
            early = max(0, min(context, self._topk) - (context - tokens))  # tokens that see fewer than top-k keys
            picks = (tokens - early) * self._topk + early * (context - tokens + early / 2)
            absorbed_ns = picks * (_PICK_NS + _PICK_NS_PER_HEAD * shape.heads)
        else:
            absorbed_ns = (
                2 * shape.heads * tokens * mean * (2 * shape.latent_dim + shape.rope_dim) / _ABSORBED_FLOP_PER_NS
            )
        return absorbed_ns - 2 * shape.heads * expanded / _FLOP_PER_NS

    def __call__(
        self, kv: Tensor, query: Tensor, expand: Tensor, chosen: Tensor | None, contexts: Contexts, out: Tensor
    ) -> None:
        shape, mask, words = self._shape, None, _padded(contexts.longest, _KEYS) // 32
        if chosen is not None and contexts.longest > self._topk:
            mask = chosen.new_empty(len(chosen), words)
            self._mask((len(chosen), 1), _MASK_THREADS, chosen, self._topk, contexts.place_of(len(kv)), mask, words)
        wide = dequantize_pages(kv, contexts.pages, shape, self._card, contexts.fills)[0].flatten(0, 1)
        latents, rope_keys = wide.split_with_sizes([shape.latent_dim, shape.rope_dim], 1)
        widths = self._plain + self._value
        together = max(1, min(_MOST_HEADS, _EXPANDED_BYTES // (len(wide) * widths * wide.itemsize)))
        for first in range(0, shape.heads, together):
            heads = slice(first, first + together)
            expanded, queries = torch.mm(latents, expand[heads].flatten(0, 1).T), query[:, heads]
            self._kernel(
                (queries.shape[1], len(contexts.stretches)), _THREADS, queries, *query.stride()[:2],
                out.data_ptr() + first * self._value * out.itemsize, out.stride(0), contexts.stretches, mask, words,
                self._topk, 1, widths, self._plain, shape.scale / math.log(2), *_matrix(expanded), *_matrix(rope_keys),
            )  # fmt: skip
            del expanded  # or the next heads' would be allocated beside it


def _fitting(spans: Sequence[Span], token_bytes: int) -> int:
    """How many of the last spans have room for their contexts."""
    totals = itertools.accumulate(span.context * token_bytes for span in reversed(spans))
    return sum(total <= _CONTEXT_BYTES for total in totals)


def _flash(plain: int, turned: int, value: int, device: torch.device) -> Kernel:
    defines = {"PLAIN": plain, "TURNED": turned, "VALUE": value}
    return Kernel(Path(__file__).with_name("flash.cu"), "flash", defines, device)


def _matrix(rows: Tensor) -> tuple[int, ...]:
    return tensor_map(rows.data_ptr(), len(rows), rows.stride(0) * rows.itemsize, _BOX_ROWS)


def _padded(count: int, unit: int) -> int:
    return cdiv(count, unit) * unit
