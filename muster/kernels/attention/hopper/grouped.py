"""Grouped-query attention on Hopper."""

import torch
from torch import Tensor

from muster.kernels.attention.hopper.flash import Contexts, GroupedFlash
from muster.kernels.attention.interface import Batch, GroupedShape, Limits
from muster.kernels.attention.portable.backend import TritonGrouped
from muster.kernels.attention.runs import split_at
from muster.kernels.card import Card


class HopperGrouped(TritonGrouped):
    """flash.cu takes a step's tokens from its first long prefill on. Those before stay with Triton."""

    name = "hopper"

    def __init__(self, shape: GroupedShape, limits: Limits, device: torch.device, card: Card) -> None:
        super().__init__(shape, limits, device, card)
        self._flash = GroupedFlash(shape, device, card)

    def _plan_attention(self, batch: Batch) -> None:
        front, back = split_at(batch, self._flash.first_span(batch.spans or ()))
        self._front, self._contexts = len(front.positions), Contexts(back) if back else None
        super()._plan_attention(front)

    def _mix(self, kv: Tensor, query: Tensor) -> Tensor:
        if self._contexts is None:
            return super()._mix(kv, query)
        out, front = query.new_empty(query.shape), self._front
        if front:
            out[:front] = super()._mix(kv, query[:front])
        self._flash(kv, query[front:], self._contexts, out[front:])
        return out
