"""The plan of a deployment that has prefill replicas beside those that decode."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from muster.configs.layout import Layout
from muster.configs.settings import Settings
from muster.errors import PlanError
from muster.topology.host_cache import tier_limits, with_limits
from muster.topology.inventory import Inventory
from muster.topology.plan import Plan


def for_main(settings: Settings) -> Layout:
    """That of the replicas that decode. --nnodes counts the nodes of both pools, so they get their share."""
    layout, ours, theirs = settings.layout, *ranks_of_pools(settings)
    return replace(layout, nnodes=layout.nnodes and max(1, layout.nnodes * ours // (ours + theirs)))


def ranks_of_pools(settings: Settings) -> tuple[int, int]:
    """Of those that decode, and of the others. A size of `auto` counts as 1."""
    main, prefill = settings.layout, for_prefill(settings.layout, settings)
    sizes = (main.tp, main.pp, main.dp), (prefill.tp, prefill.pp, settings.scaling.prefill_replicas)
    ours, theirs = (math.prod(size for size in pool if size != "auto") for pool in sizes)
    return ours, theirs


def for_prefill(layout: Layout, settings: Settings) -> Layout:
    """`layout` is that of the replicas that decode. What goes with a size is dropped along with it."""
    own = settings.scaling
    if own.prefill_tp not in (None, layout.tp):
        layout = replace(layout, tp=own.prefill_tp, attn_dp_size=1, ep=1, nnodes=None)
    if own.prefill_pp not in (None, layout.pp):
        layout = replace(layout, pp=own.prefill_pp, pp_layers=(), nnodes=None)
    return layout


def with_prefill(settings: Settings, nodes: Inventory, plan: Callable[[Settings, Inventory], Plan]) -> Plan:
    """As at a launch, the prefill replicas get what the others leave."""
    if not (count := settings.scaling.prefill_replicas):
        return plan(settings, nodes)
    layout = for_main(settings)
    try:
        main = plan(replace(settings, layout=layout), nodes)
    except PlanError as error:
        if layout.nnodes == settings.layout.nnodes:
            raise
        cause = f"--nnodes {settings.layout.nnodes} counts the prefill replicas' nodes too"
        raise PlanError(f"{cause}, so the others are planned with --nnodes {layout.nnodes}: {error}") from None
    taken = {(rank.node, rank.gpu_id) for rank in main.ranks}
    left = []
    for node in nodes:
        free = tuple(gpu for gpu in node.gpus if (node.name, gpu.id) not in taken)
        own = sum(rank.node == node.name for rank in main.ranks)
        left.append(replace(node, gpus=free, taken_gpus=node.taken_gpus + len(node.gpus) - len(free), own_ranks=own))
    resolved = {"tp": main.tp, "pp": main.pp, "attn_dp_size": main.attn_dp_size, "device": main.device}
    each_nodes = len({rank.node for rank in main.ranks[: main.mesh.replica_size]})
    nnodes = min(len(nodes), count * each_nodes) if main.device == "cpu" else None  # GPUs are taken where they are
    layout = for_prefill(replace(settings.layout, dp=count, nnodes=nnodes, **resolved), settings)
    try:
        prefill = plan(replace(settings, layout=layout), tuple(sorted(left, key=lambda node: node.own_ranks)))
    except PlanError as error:
        cause = f"--prefill-replicas {count} do not fit beside the others: {error}"
        raise PlanError(f"{cause}\nFor these replicas, tp and pp are --prefill-tp and --prefill-pp.") from None
    limits = tier_limits(main.ranks + prefill.ranks)  # a node has one tier for both pools
    main, prefill = (replace(pool, ranks=with_limits(pool.ranks, limits)) for pool in (main, prefill))
    warnings = main.warnings[:-1] if main.is_mostly_idle else main.warnings  # the last is about the GPUs that it leaves
    return replace(main, prefill=replace(prefill, warnings=()), idle_gpus=prefill.idle_gpus, warnings=warnings)
