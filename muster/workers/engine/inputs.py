"""A step's tokens on the device, in tensors that keep their addresses, so that graphs can read them."""

import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS
from muster.kernels.attention.buffers import cut
from muster.kernels.attention.interface import Batch, Span
from muster.kernels.layers.interface import Entries
from muster.kernels.transfer import upload
from muster.workers.models.stage import Stage
from muster.workers.scheduling.steps import Part

_FIELDS = len(Entries._fields)
_KEPT_SIZES = 256


class Inputs:
    """Padding belongs to a spare row that has no pages, and a sample that is padding reads a spare place."""

    def __init__(self, stage: Stage, drafts: int) -> None:
        self._stage, limits = stage, stage.limits
        self.spare_row, self._spare_place = limits.max_requests, limits.max_tokens
        # Each row's cursor: the position of its last sampled token, that token, and its drafts or -1.
        self.cursors = torch.zeros(self.spare_row + 1, 2 + drafts, dtype=torch.int64, device=stage.device)
        self._room = self.cursors.new_zeros(self.spare_row + 1)  # the positions that each row has pages for
        self._host_room = np.zeros(self.spare_row + 1, np.int64)
        self.tokens = self.cursors.new_zeros(limits.max_tokens, dtype=torch.int32)

        # One copy fills all that follows, as far as the step reaches.
        self._sample_words = (2 + drafts) * limits.max_requests
        self._staging = self.cursors.new_zeros(self._sample_words + (limits.max_tokens + 1) * _FIELDS)
        samples = self._staging[: self._sample_words].view(2 + drafts, -1)
        self.sample_rows = samples[0]
        self.sample_places = samples[1:]  # [1 + drafts, samples], among the step's tokens
        self.entries = Entries(*self._staging[self._sample_words :].view(-1, _FIELDS).unbind(1))
        self.entries.tokens[self._spare_place] = -1
        whole = self._staging, self._sample_words, self.entries, stage.backend.buffers
        self._fronts = functools.lru_cache(_KEPT_SIZES)(functools.partial(_fronts, *whole))

    def map_pages(self, entries: list[tuple[int, int, int]]) -> None:
        for row, index, _ in entries:
            self._host_room[row] = min((index + 1) * PAGE_TOKENS, self._stage.limits.max_context)
        upload(self._host_room, self._room)
        table = self._stage.backend.buffers.page_table
        rows, indices, pages = upload(np.array(entries, np.int64), self._room.new_empty(len(entries), 3)).T
        table[rows, indices] = pages.int()

    def plan(self, part: Part, width: int, size: int, *, by_token: bool) -> None:
        """Stages the part, padded to `size` tokens. `by_token` has each token attend alone, as in a whole graph."""
        host = np.empty(self._sample_words + size * _FIELDS, np.int64)
        samples, table = host[: self._sample_words].reshape(-1, self.spare_row), host[self._sample_words :]
        samples[0], samples[1:] = self.spare_row, self._spare_place
        table.reshape(size, _FIELDS)[:] = self.spare_row, -1, 0, 0, 0
        rows, columns, tokens, positions, following = table.reshape(size, _FIELDS).T
        lengths = np.zeros(size, np.int64)

        count = len(part.decodes)
        end = decoded = count * width
        if count:
            decode_rows, reserved = np.array(part.decodes).T
            rows[:end] = decode_rows.repeat(width)
            lengths[:end] = np.minimum(reserved, self._host_room[decode_rows]).repeat(width)
            columns[:end] = positions[:end] = np.arange(end) % width
            samples[0, :count], samples[1 : 1 + width, :count] = decode_rows, np.arange(end).reshape(count, width).T
        for chunk in part.chunks:
            own = slice(end, end := end + len(chunk.tokens))
            rows[own], tokens[own], positions[own] = chunk.row, chunk.tokens, np.arange(chunk.start, chunk.end)
            following[own], lengths[own] = np.append(tokens[own][1:], chunk.following or 0), positions[own] + 1
            if chunk.following is None:
                samples[:2, count] = chunk.row, end - 1
                count += 1
        staging, entries, batch = self._fronts(size)
        upload(host, staging)

        if by_token:
            self._lay_out(entries, dataclasses.replace(batch, lengths=tuple(lengths.tolist())))
        else:
            spans = [
                Span(row, 1, length)
                for row, length in zip(rows[:decoded].tolist(), lengths[:decoded].tolist(), strict=True)
            ]
            spans += [Span(chunk.row, len(chunk.tokens), chunk.end) for chunk in part.chunks]
            spans = spans or [Span(0, 1, 1)]  # an idle group's is padding
            self._lay_out(entries, dataclasses.replace(batch, spans=tuple(spans)))

    def plan_draft(self, samples: int, depth: int) -> None:
        """Plans one token for each sampled row: its draft number `depth`, cached a position before its own."""
        entries = Entries(*self._staging.new_empty(samples, _FIELDS).unbind(1))
        entries.rows.copy_(self.sample_rows[:samples])
        entries.columns.fill_(depth)
        entries.positions.fill_(depth - 1)
        self._lay_out(entries, cut(self._stage.backend.buffers, slice(samples)))

    def _lay_out(self, entries: Entries, batch: Batch) -> None:
        self._stage.kernels.lay_out(entries, self.cursors, self._room, self.tokens, batch)
        self._stage.plan(batch)


def _fronts(staging: Tensor, first: int, entries: Entries, buffers: Batch, size: int) -> tuple[Tensor, Entries, Batch]:
    """The views for a step of so many tokens. Making them anew would be most of its calls into torch."""
    return staging[: first + size * _FIELDS], Entries(*(field[:size] for field in entries)), cut(buffers, slice(size))
