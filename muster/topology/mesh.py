"""Rank arithmetic. No other module divides a rank by a layout size."""

from typing import Literal, NamedTuple

import msgspec

Axis = Literal["dp", "pp", "tp", "attn_dp", "attn_tp"]  # tp is the last two together


class Coordinates(NamedTuple):
    dp_rank: int
    pp_rank: int
    tp_rank: int


class Mesh(msgspec.Struct, frozen=True, kw_only=True):
    """TP varies fastest, so that its all-reduce stays inside a node.

    A stage's tp ranks are cut into `attn_dp_size` runs for attention, and into `ep` runs for the routed experts.
    """

    dp: int = 1
    pp: int = 1
    tp: int = 1
    attn_dp_size: int = 1
    ep: int = 1

    def __str__(self) -> str:
        runs = [f"{name}={size}" for name, size in (("attn-dp-size", self.attn_dp_size), ("ep", self.ep)) if size > 1]
        tp = f"tp={self.tp}" + (f" ({', '.join(runs)})" if runs else "")
        return f"{tp} x pp={self.pp}" + (f" x dp={self.dp}" if self.dp > 1 else "")

    @property
    def group_size(self) -> int:
        """The ranks of an attention group, in one stage."""
        return self.tp // self.attn_dp_size

    def in_group(self, tp_rank: int) -> tuple[int, int]:
        """Its attention group, and its place there."""
        return divmod(tp_rank, self.group_size)

    @property
    def size(self) -> int:
        return self.dp * self.replica_size

    @property
    def replica_size(self) -> int:
        return self.pp * self.tp

    def rank(self, dp_rank: int, pp_rank: int, tp_rank: int) -> int:
        return (dp_rank * self.pp + pp_rank) * self.tp + tp_rank

    def coordinates(self, rank: int) -> Coordinates:
        dp_rank, within = divmod(rank, self.replica_size)
        return Coordinates(dp_rank, *divmod(within, self.tp))

    def replica(self, dp_rank: int) -> range:
        """The ranks of one replica. The first is its lead."""
        return range(dp_rank * self.replica_size, (dp_rank + 1) * self.replica_size)

    def peers(self, rank: int, axis: Axis) -> range:
        """The ranks that differ from `rank` along `axis` alone, itself included."""
        at = self.coordinates(rank)
        group, place = self.in_group(at.tp_rank)
        index, count, stride = {
            "dp": (at.dp_rank, self.dp, self.replica_size),
            "pp": (at.pp_rank, self.pp, self.tp),
            "tp": (at.tp_rank, self.tp, 1),
            "attn_dp": (group, self.attn_dp_size, self.group_size),
            "attn_tp": (place, self.group_size, 1),
        }[axis]
        first = rank - index * stride
        return range(first, first + count * stride, stride)
