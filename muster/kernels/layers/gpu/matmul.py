"""Chooses among our matmul kernels and cuBLAS."""

import functools

import torch
from torch import Tensor

from muster.kernels.card import Card
from muster.kernels.layers.gpu import hopper, packed, portable
from muster.kernels.layers.gpu.activation import prepare
from muster.kernels.layers.gpu.operands import MOST_PARTS, Groups, Operand
from muster.kernels.layers.interface import Arrange, Weight

_INTERPRETER = Card((8, 9), 132, 232_448)
_TALL_FROM = 24  # twice an expert's mean number of rows


@functools.cache
def card_of(device: torch.device) -> Card:
    return Card.of(device) if device.type == "cuda" else _INTERPRETER


def arranger(height: int, depth: int, device: torch.device) -> Arrange | None:
    return packed.arrange if hopper.runs_on(card_of(device)) and packed.suits(height, depth) else None


def needs_groups(tokens: int, visits: int, gate_up: Weight, down: Weight) -> bool:
    return tokens > 1 and not (gate_up.is_arranged and down.is_arranged and packed.groups_itself(tokens, visits))


def expert_tile_rows(tokens: int, mean_rows: float, gate_up: Weight, down: Weight, dtype: torch.dtype) -> int:
    if gate_up.is_arranged and down.is_arranged:
        return packed.tile_rows(tokens, mean_rows)
    wanted = min(tokens, 2 * mean_rows)  # so that most experts need a single tile
    is_tall = hopper.runs_on(card_of(down.values.device)) and all(hopper.suits_tall(w, dtype) for w in (gate_up, down))
    if is_tall and wanted > _TALL_FROM:
        return hopper.TALL_ROWS
    return 8 if wanted <= 4 else 16 if wanted <= 16 else 32 if wanted <= 64 else 64


def _is_tall(x: Operand, weight: Weight, dtype: torch.dtype, groups: Groups | None, card: Card) -> bool:
    if groups:
        return groups.tile_rows == hopper.TALL_ROWS
    return hopper.runs_on(card) and hopper.suits_tall(weight, dtype) and hopper.fills_tall(len(x.values), weight, card)


def gated_matmul(
    x: Operand,
    weight: Weight,
    dtype: torch.dtype,
    takes: torch.dtype,
    limit: float | None,
    groups: Groups | None = None,
) -> Operand:
    """silu(gate x) * up x, in the format that the next matrix `takes`."""
    card = card_of(x.values.device)
    if groups and weight.is_arranged:
        return prepare(packed.matmul(x.values, weight, groups, card, gated=True, limit=limit)[None], takes)
    if takes == x.values.dtype and _is_tall(x, weight, dtype, groups, card) and hopper.gates_tall(weight):
        return hopper.tall_matmul(x, weight, groups, card, gated=True, limit=limit)
    return prepare(matmul(x, weight, dtype, groups), takes, weight.bias, gated=True, limit=limit)


def matmul(
    x: Operand, weight: Weight, dtype: torch.dtype, groups: Groups | None = None, most_parts: int = MOST_PARTS
) -> Tensor:
    """[parts, rows, columns], whose sum is the product without its bias. One part is in `dtype`, more in float32."""
    card = card_of(x.values.device)
    if groups and weight.is_arranged:
        return packed.matmul(x.values, weight, groups, card)[None]
    if _is_tall(x, weight, dtype, groups, card):
        return hopper.tall_matmul(x, weight, groups, card).values[None]
    if hopper.runs_on(card) and hopper.suits(x.values, weight.values, bool(groups)):
        return hopper.matmul(x, weight, dtype, groups, most_parts, card)
    if weight.scale is not None or groups:
        return portable.matmul(x, weight, dtype, groups, most_parts, card)
    if dtype == x.values.dtype:
        return torch.mm(x.values, weight.values.T)[None]
    return torch.mm(x.values, weight.values.T, out_dtype=dtype)[None]


def per_head(x: Tensor, matrices: Tensor) -> Tensor:
    return per_head_parts(x, matrices, 1)[0]


def per_head_parts(x: Tensor, matrices: Tensor, most_parts: int = MOST_PARTS) -> Tensor:
    """In parts, as `matmul` gives them."""
    card = card_of(x.device)
    if hopper.runs_on(card) and hopper.suits(x, matrices, False):
        return hopper.matmul(Operand(x), Weight(matrices), x.dtype, None, most_parts, card)
    joined = x.new_empty(len(x), *matrices.shape[:2])
    torch.bmm(x.transpose(0, 1), matrices.mT, out=joined.transpose(0, 1))
    return joined.flatten(1)[None]
