"""Cuts a step into runs of consecutive tokens that one launch can serve."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from muster.kernels.attention.buffers import cut
from muster.kernels.attention.interface import Batch, Span
from muster.kernels.transfer import uploaded

Kind = TypeVar("Kind", bound=Hashable)


class Run(NamedTuple):
    tokens: slice  # of the step
    batch: Batch  # the metadata of just those tokens


def runs_by(batch: Batch, kind_of: Callable[[Span], Kind]) -> Iterator[tuple[Kind, Run]]:
    """Groups neighbouring spans of one kind. Padding after the last span counts as decoding requests."""
    assert batch.spans is not None
    padding = len(batch.positions) - sum(span.tokens for span in batch.spans)
    start = 0
    for kind, group in itertools.groupby((*batch.spans, *[Span(0, 1, 0)] * padding), kind_of):
        spans = tuple(group)
        tokens = slice(start, start + sum(span.tokens for span in spans))
        yield kind, Run(tokens, cut(batch, tokens, spans))
        start = tokens.stop


def split_at(batch: Batch, span: int) -> tuple[Batch, Batch | None]:
    """The tokens before that span, and the rest with the padding, if there is such a span."""
    if batch.spans is None or span == len(batch.spans):
        return batch, None
    front, back = batch.spans[:span], batch.spans[span:]
    count = sum(each.tokens for each in front)
    return cut(batch, slice(count), front), cut(batch, slice(count, None), back)


def blocks_of(spans: tuple[Span, ...], size: int, device: torch.device) -> Tensor:
    """int32 [blocks, 2]: the first token and the length of each stretch of at most `size` tokens of one span.

    The late ones, which see the most keys, come first, so that a launch does not end on them.
    """
    blocks: list[tuple[int, int]] = []
    start = 0
    for span in spans:
        blocks += [(start + first, min(size, span.tokens - first)) for first in range(0, span.tokens, size)]
        start += span.tokens
    return uploaded(np.array(blocks[::-1], np.int32), device)


def join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def vector_rows(values: Tensor) -> Tensor:
    """`values`, copied only if its rows cannot be read in aligned 16-byte pieces."""
    *outer, inner = values.stride()
    if inner == 1 and values.data_ptr() % 16 == 0 and not any(step * values.itemsize % 16 for step in outer):
        return values
    return values.clone(memory_format=torch.contiguous_format)
