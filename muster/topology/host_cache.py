"""How much of each node's memory the host tier may take."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from muster.configs.settings import Settings
from muster.configs.wording import in_units, listed
from muster.topology.inventory import Inventory, Node
from muster.topology.plan import RankPlan

_AUTO_SHARE = 0.5
_CPU_RANKS = 8  # that a node is taken to have room for


def with_host_cache(
    ranks: Sequence[RankPlan], nodes: Inventory, settings: Settings, longest_tokens: int
) -> tuple[tuple[RankPlan, ...], list[str]]:
    """Also returns warnings. `longest_tokens` are the most that a request may have."""
    if not (asked := settings.host_cache_gib(on_gpus=ranks[0].gpu_id is not None)):
        return tuple(ranks), []
    by_name = {node.name: node for node in nodes}
    if asked == "auto":
        ranks = [replace(rank, host_cache_part_bytes=_part(rank, by_name[rank.node], settings)) for rank in ranks]
        sizes = tier_limits(ranks)
    else:
        sizes = {rank.node: round(asked * 2**30) for rank in ranks}
    sized = with_limits(ranks, sizes)
    free, warnings = {name: by_name[name].memory_bytes for name in sizes}, []
    if short := [
        f"{node} ({in_units(room)})" for node, room in free.items() if room is not None and room < sizes[node]
    ]:
        warnings.append(f"--host-cache-gib is more than the free memory of {listed(short)}, so the cache stays smaller")
    if settings.scaling.prefill_replicas and asked != "auto":
        tokens = min(sizes.values()) // max(rank.kv_bytes_per_token or 1 for rank in ranks)
        if tokens < longest_tokens:
            warnings.append(
                f"--host-cache-gib holds at most {tokens:,} tokens, so a prompt that a prefill replica hands over is "
                "computed twice past that"
            )
    return sized, warnings


def with_limits(ranks: Iterable[RankPlan], by_node: dict[str, int]) -> tuple[RankPlan, ...]:
    return tuple(replace(rank, host_cache_bytes=by_node.get(rank.node) or None) for rank in ranks)


def tier_limits(ranks: Iterable[RankPlan]) -> dict[str, int]:
    """By node, for the ranks of any number of plans. Parts add up; otherwise the last rank's limit holds."""
    limits: dict[str, int] = {}
    parts: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        if rank.host_cache_part_bytes:
            if rank.gpu_id is not None or len(parts[rank.node]) < _CPU_RANKS:
                parts[rank.node].append(rank.host_cache_part_bytes)
            limits[rank.node] = sum(parts[rank.node])
        elif rank.host_cache_bytes:
            limits[rank.node] = rank.host_cache_bytes
    return limits


def _part(rank: RankPlan, node: Node, settings: Settings) -> int | None:
    """It leaves the memory of the node's other GPUs to their users, and room for weights that sleep."""
    if node.memory_bytes is None:
        return None
    gpus = len(node.gpus) + node.taken_gpus
    sharers = _CPU_RANKS if rank.gpu_id is None else gpus * settings.layout.ranks_per_gpu
    asleep = (rank.weight_bytes or 0) if settings.engine.enable_memory_saver else 0
    return max(0, int(_AUTO_SHARE * (node.memory_bytes / sharers - asleep))) or None
