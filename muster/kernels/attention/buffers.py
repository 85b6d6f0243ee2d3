"""The fixed buffers that graphs read, and the checks that guard them."""

import dataclasses

import torch
from torch import Tensor

from muster.configs.engine import pages_for
from muster.kernels.attention.interface import Batch, Limits, Span

_FIELDS = ("positions", "slots", "rows", "page_table")


def new_buffers(limits: Limits, device: torch.device) -> Batch:
    """Buffers in which every token is padding."""

    def filled(value: int, *size: int) -> Tensor:
        return torch.full(size, value, dtype=torch.int32, device=device)

    return Batch(
        positions=filled(-1, limits.max_tokens),
        slots=filled(-1, limits.max_tokens),
        rows=filled(0, limits.max_tokens),
        page_table=filled(0, limits.max_requests, pages_for(limits.max_context)),
    )


def cut(batch: Batch, tokens: slice, spans: tuple[Span, ...] | None = None) -> Batch:
    if tokens == slice(0, batch.positions.numel()):  # each view costs a step a turn at the interpreter lock
        return Batch(batch.positions, batch.slots, batch.rows, batch.page_table, spans)
    return Batch(batch.positions[tokens], batch.slots[tokens], batch.rows[tokens], batch.page_table, spans)


def refresh(buffers: Batch, batch: Batch, limits: Limits) -> Batch:
    """Copies `batch` into the front of `buffers` and returns that part.

    Every check comes before the first copy, so a refusal needs no rollback. No check reads a tensor's values.
    """
    tokens = batch.positions.numel()
    if not 0 < tokens <= limits.max_tokens:
        raise ValueError(f"a step holds 1 to {limits.max_tokens} tokens, not {tokens}")
    _check_spans(batch.spans, tokens, limits)
    if batch.lengths is not None and len(batch.lengths) != tokens:
        raise ValueError(f"there are {len(batch.lengths)} lengths for {tokens} tokens")
    targets = {}
    for name in _FIELDS:
        source, buffer = getattr(batch, name), getattr(buffers, name)
        _check_like(name, source, buffer, buffer.shape if name == "page_table" else (tokens,))
        if source.data_ptr() == buffer.data_ptr():
            continue
        for other in _FIELDS:
            if _overlap(source, getattr(buffers, other)):
                raise ValueError(f"{name} overlaps the {other} buffer without being the front of its own")
        targets[name] = buffer[: len(source)]
    for name, target in targets.items():
        target.copy_(getattr(batch, name), non_blocking=True)
    return dataclasses.replace(batch, **targets)


def _check_spans(spans: tuple[Span, ...] | None, tokens: int, limits: Limits) -> None:
    if spans is None:
        return
    for span in spans:
        if not 0 <= span.row < limits.max_requests:
            raise ValueError(f"{span} names a row outside the page table's {limits.max_requests}")
        if not 0 < span.tokens <= span.context <= limits.max_context:
            raise ValueError(f"{span} needs 0 < tokens <= context <= {limits.max_context}")
    covered = sum(span.tokens for span in spans)
    if not 0 < covered <= tokens:
        raise ValueError(f"the spans cover {covered} tokens, but the step has {tokens}")
    prefills = [span.row for span in spans if span.tokens > 1]  # a decode has a span for each of its drafts
    if len(set(prefills)) < len(prefills):
        raise ValueError("two spans name the same row")


def _check_like(name: str, source: Tensor, target: Tensor, shape: tuple[int, ...]) -> None:
    if source.dtype != target.dtype:
        raise ValueError(f"{name} must be {target.dtype}, not {source.dtype}")
    if source.device != target.device:
        raise ValueError(f"{name} must be on {target.device}, not {source.device}")
    if source.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(source.shape)}")
    if not source.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes
