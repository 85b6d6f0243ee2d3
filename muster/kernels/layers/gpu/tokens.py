"""A step's bookkeeping, which stays on the device because the host does not know the last step's tokens yet."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS
from muster.kernels.attention.interface import Batch
from muster.kernels.layers.interface import Entries
from muster.kernels.sizes import cdiv

_ENTRY_BLOCK = 128
_TEXT_BLOCK = 4096
_DRAFT_BLOCK = 16


def lay_out(entries: Entries, cursors: Tensor, room: Tensor, tokens: Tensor, batch: Batch) -> None:
    count = len(entries.rows)
    _lay_out[(cdiv(count, _ENTRY_BLOCK),)](
        *entries[:4], entries.rows.stride(0), cursors, cursors.stride(0), room, batch.page_table,
        batch.page_table.stride(0), tokens, batch.positions, batch.slots, batch.rows, count, PAGE_TOKENS, _ENTRY_BLOCK,
    )  # fmt: skip


def look_up(text: Tensor, rows: Tensor, ends: Tensor, lengths: range, count: int) -> Tensor:
    assert count <= _DRAFT_BLOCK
    drafts = rows.new_empty(len(rows), count, dtype=torch.int64)
    _look_up[(len(rows),)](
        text, text.stride(0), rows, ends, drafts, count, lengths[0], lengths[-1], _TEXT_BLOCK, _DRAFT_BLOCK, num_warps=8
    )
    return drafts


@triton.jit(do_not_specialize=["rows", "columns", "tokens", "positions", "count"])
def _lay_out(
    rows: tl.tensor, columns: tl.tensor, tokens: tl.tensor, positions: tl.tensor, stride: tl.tensor,
    cursors: tl.tensor, cursor_stride: tl.tensor, room: tl.tensor, table: tl.tensor, table_stride: tl.tensor,
    tokens_out: tl.tensor, positions_out: tl.tensor, slots_out: tl.tensor, rows_out: tl.tensor, count: tl.tensor,
    PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, entry = at < count, at * stride
    row, column = tl.load(rows + entry, inside, 0), tl.load(columns + entry, inside, -1)
    cursor = cursors + row * cursor_stride
    token = tl.where(column < 0, tl.load(tokens + entry, inside, -1), tl.load(cursor + 1 + column, column >= 0, -1))
    position = tl.load(positions + entry, inside, 0) + tl.load(cursor, column >= 0, 0)
    real = (token >= 0) & (position < tl.load(room + row))
    page = tl.load(table + row * table_stride + position // PAGE, real, 0)
    tl.store(tokens + entry, tl.where(real, token, -1), inside)
    tl.store(positions + entry, position, inside)
    tl.store(tokens_out + at, tl.where(real, token, 0), inside)
    tl.store(positions_out + at, tl.where(real, position, -1), inside)
    tl.store(slots_out + at, tl.where(real, page * PAGE + position % PAGE, -1), inside)
    tl.store(rows_out + at, tl.where(real, row, 0), inside)


@triton.jit(do_not_specialize=["count"])
def _look_up(
    text: tl.tensor, stride: tl.tensor, rows: tl.tensor, ends: tl.tensor, drafts: tl.tensor, count: tl.tensor,
    SHORTEST: tl.constexpr, LONGEST: tl.constexpr, BLOCK: tl.constexpr, DRAFT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    text += tl.load(rows + request) * stride
    end = tl.load(ends + request).to(tl.int32)
    best = tl.zeros((BLOCK,), tl.int64)  # a match's length in the high word, and where it ends in the low
    start = tl.zeros((), tl.int32)
    while start < end:
        at = start + tl.arange(0, BLOCK)
        alive, length = at < end, tl.zeros((BLOCK,), tl.int64)
        for back in tl.static_range(LONGEST):
            alive &= at >= back
            alive &= tl.load(text + at - back, alive, 0) == tl.load(text + tl.maximum(end - back, 0))
            length += alive.to(tl.int64)
        best = tl.maximum(best, length << 32 | at)
        start += BLOCK
    found = tl.max(best)
    matched, last = found >> 32 >= SHORTEST, found.to(tl.int32)
    depth = tl.arange(0, DRAFT_BLOCK)
    guesses = tl.load(text + last + 1 + depth % tl.maximum(end - last, 1), matched & (depth < count), -1)
    tl.store(drafts + request * count + depth, guesses, depth < count)
