"""Rings in plain PyTorch.

A ring, [rows, length, width], has the latest tokens of each request, each at its position modulo `length`. It is longer
than what is read by the most drafts, so that a rejected one overwrites nothing that is needed. A step reads its own
tokens from its inputs, and `remember`s them only afterwards.
"""

import torch
from torch import Tensor

from muster.kernels.attention.interface import Batch


def recent(batch: Batch, ring: Tensor, own: Tensor, count: int, part: Tensor) -> tuple[Tensor, Tensor]:
    """[part, count, width], ending with each token's own; and which of them exist."""
    back = torch.arange(1 - count, 1, device=ring.device)
    positions = batch.positions[part, None] + back
    places, in_step = _neighbours(batch, part, back)
    cached = ring[batch.rows[part, None], positions % ring.shape[1]]
    return own[places].where(in_step[..., None], cached), positions >= 0


def remember(batch: Batch, ring: Tensor, own: Tensor) -> None:
    """Caches the step's tokens, as far as later ones of their requests leave room."""
    positions, rows, length = batch.positions, batch.rows, ring.shape[1]
    _, is_replaced = _neighbours(batch, slice(None), rows.new_full((1,), length))
    stays = (positions >= 0) & ~is_replaced[:, 0]
    ring[rows[stays], positions[stays] % length] = own[stays]


def _neighbours(batch: Batch, part: slice | Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The places in the step that far from each token, and whether each holds its request's token that far off."""
    positions, rows = batch.positions, batch.rows
    places = (torch.arange(len(rows), device=rows.device)[part, None] + offsets).clamp(0, len(rows) - 1)
    return places, (rows[places] == rows[part, None]) & (positions[places] == positions[part, None] + offsets)
