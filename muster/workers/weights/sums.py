"""Sums over the bytes of a rank's weights, a piece at a time. They are exact, and any one flipped bit changes one."""

import torch
from torch import Tensor

_PIECE_BYTES = {"cuda": 1 << 30, "cpu": 16 << 20}  # about a millisecond's work or less


def pieces_of(memory: Tensor) -> tuple[Tensor, ...]:
    return memory.view(torch.int64).split(_PIECE_BYTES[memory.device.type] // 8)


def sums_of(memory: Tensor) -> tuple[int, ...]:
    return tuple(torch.stack([piece.sum() for piece in pieces_of(memory)]).tolist())
