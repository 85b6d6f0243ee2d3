"""What the matmul kernels read."""

from typing import NamedTuple

import torch
from torch import Tensor

from muster.kernels.layers.interface import FP8_BLOCK

MOST_PARTS = 4  # into which a product with too few tiles to fill the GPU is cut along its depth
# For a kernel that adds such parts. Left to itself, ptxas saves registers by waiting for one load after another.
ROOMY_REGISTERS = 192


class Operand(NamedTuple):
    values: Tensor  # [rows, width]
    scale: Tensor | None = None  # for FP8 values: float32 [rows, ceil(width / FP8_BLOCK)]

    @classmethod
    def empty(cls, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> "Operand":
        values = torch.empty(rows, width, dtype=dtype, device=device)
        fp8 = dtype == torch.float8_e4m3fn
        return cls(values, values.new_empty(rows, -(-width // FP8_BLOCK), dtype=torch.float32) if fp8 else None)


class Groups(NamedTuple):
    """Output rows by the expert that computes them. The tensors are int32.

    Where there are n times as many as the input has rows, its row r feeds n of them, from n * r.
    Without `counts` and `members`, each row is a tile of its own, and `tiles` names its expert, or -1.
    """

    rows: int
    tile_rows: int
    tiles: Tensor  # [most tiles]: where in `members` each tile begins; -1 past the last
    counts: Tensor | None = None  # [experts]: each expert's rows
    members: Tensor | None = None  # [experts, capacity]: those rows, in any order
    are_new: bool = True  # the kernel that writes them may still run when the matmul starts

    @property
    def capacity(self) -> int:
        return 0 if self.members is None else self.members.shape[1]
