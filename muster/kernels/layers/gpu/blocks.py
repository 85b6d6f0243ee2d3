"""Moves whole pages or states between all layers' arrays and one buffer, in a single launch.

It runs beside the steps. A launch for each array would wait for the GPU, and for the interpreter lock, each time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.layers.interface import MoveBlocks
from muster.kernels.sizes import cdiv

_AXES = 4  # of a slot, at most
_WORDS = 2048  # for each program
# The columns of an array's row in the table. Sizes are of a slot's last three axes, and strides of its first three.
_START, _SLOT_STRIDE, _IN_BLOCK, _COUNT, _SIZES, _STRIDES, _COLUMNS = map(tl.constexpr, (0, 1, 2, 3, 4, 7, 10))


def block_mover(arrays: list[Tensor]) -> MoveBlocks:
    first, rows, width = arrays[0], [], 0
    for array in arrays:
        slot = array[0][(None,) * (1 + _AXES - array.ndim)]
        assert slot.ndim == _AXES and slot.stride(-1) == 1
        start = (array.data_ptr() - first.data_ptr()) // first.itemsize
        rows.append([start, array.stride(0), width, slot.numel(), *slot.shape[1:], *slot.stride()[:-1]])
        width += slot.numel()
    table, tiles = torch.tensor(rows, device=first.device), cdiv(max(array[0].numel() for array in arrays), _WORDS)

    def move(blocks: Tensor, slots: Tensor, gathers: bool) -> None:
        _move[len(slots), len(arrays), tiles](first, table, blocks, slots, width, int(gathers), _WORDS)

    return move


@triton.jit(do_not_specialize=["width", "gathers"])
def _move(
    first: tl.tensor, table: tl.tensor, blocks: tl.tensor, slots: tl.tensor, width: tl.tensor, gathers: tl.tensor,
    WORDS: tl.constexpr,
) -> None:  # fmt: skip
    block, row = tl.program_id(0).to(tl.int64), table + tl.program_id(1) * _COLUMNS
    count = tl.load(row + _COUNT)
    if tl.program_id(2) * WORDS < count:
        word = tl.program_id(2) * WORDS + tl.arange(0, WORDS)
        size = tl.load(row + _SIZES + 2).to(tl.int32)
        place, rest = (word % size).to(tl.int64), word // size
        for axis in tl.static_range(2):
            size = tl.load(row + _SIZES + 1 - axis).to(tl.int32)
            place, rest = place + rest % size * tl.load(row + _STRIDES + 2 - axis), rest // size
        slot = tl.load(row + _START) + tl.load(slots + block) * tl.load(row + _SLOT_STRIDE)
        kept = first + (slot + rest * tl.load(row + _STRIDES) + place)
        staged, real = blocks + (block * width + tl.load(row + _IN_BLOCK) + word), word < count
        if gathers:
            tl.store(staged, tl.load(kept, real), real)
        else:
            tl.store(kept, tl.load(staged, real), real)
