"""How much of each node's memory the host tier may take."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from muster.configs.wording import in_units, listed
from muster.topology.inventory import Inventory
from muster.topology.plan import RankPlan

_AUTO_SHARE = 0.5


def with_host_cache(
    ranks: Sequence[RankPlan], nodes: Inventory, asked: float | Literal["auto"]
) -> tuple[tuple[RankPlan, ...], list[str]]:
    """Also returns warnings. `auto` leaves room for the weights of ranks that sleep."""
    if not asked:
        return tuple(ranks), []
    weights = Counter[str]()
    for rank in ranks:
        weights[rank.node] += rank.weight_bytes or 0
    free = {node.name: node.memory_bytes for node in nodes if node.name in weights and node.memory_bytes is not None}
    if asked != "auto":
        sizes = dict.fromkeys(weights, round(asked * 2**30))
    else:
        sizes = {node: max(0, int(_AUTO_SHARE * (room - weights[node]))) for node, room in free.items()}
    sized = tuple(replace(rank, host_cache_bytes=sizes.get(rank.node) or None) for rank in ranks)
    if short := [f"{node} ({in_units(room)})" for node, room in free.items() if room < sizes.get(node, 0)]:
        return sized, [f"--host-cache-gib is more than the free memory of {listed(short)}, so the cache stays smaller"]
    return sized, []
