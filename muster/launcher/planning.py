"""Planning without launching, on whichever hardware the settings describe or name."""

import logging
import os
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from muster.cluster.session import shared_address
from muster.configs.geometry import Geometry
from muster.configs.settings import Settings
from muster.configs.source import ModelSource, find_model
from muster.errors import ConfigError, ModelError
from muster.launcher.registry.incidents import retired_in
from muster.launcher.workloads.http.commands import check_plan, check_settings
from muster.launcher.workloads.http.flags import changes_the_fit
from muster.topology.described import equal_nodes, read_cluster
from muster.topology.inventory import Inventory
from muster.topology.plan import Plan
from muster.topology.planner import make_plan
from muster.topology.pools import ranks_of_pools, with_prefill

_GPUS_A_NODE = 8

log = logging.getLogger(__name__)


def plan_from(settings: Settings) -> Plan:
    source = find_source(settings)
    plan = _plan(settings, source.geometry if source else None)
    if settings.workload.is_relayed:
        check_plan(settings, plan)
    return plan


def find_source(settings: Settings) -> ModelSource | None:
    """None without a model, and for one that only another engine can read or size."""
    if not settings.workload.is_relayed:
        return None if settings.model.model is None else find_model(settings.model)
    check_settings(settings)
    if settings.model.model is None:
        return None
    try:
        source = find_model(settings.model, any_engine=True)
    except ModelError:
        name = settings.model.model
        if settings.workload.engine != "command" and name.startswith((".", "/")) and not os.path.lexists(name):
            raise
        return None
    return None if changes_the_fit(settings.workload.engine_args) else source


def _plan(settings: Settings, geometry: Geometry | None) -> Plan:
    described = _described(settings)
    if described is None and (address := shared_address(settings.cluster)) is not None:
        from muster.cluster.survey import live_plan  # the only path that imports Ray

        return live_plan(address, settings, geometry, retired_in)
    return with_prefill(settings, described or _without_a_cluster(settings), partial(make_plan, geometry=geometry))


def _described(settings: Settings) -> Inventory | None:
    described = settings.inventory
    equal = "--gpu" if described.gpus_per_node is None else "--gpus-per-node"
    sources = {
        "--cluster": described.cluster,
        equal: described.gpus_per_node or described.gpu,
        "--address": settings.cluster.address,
    }
    if len(named := [flag for flag, value in sources.items() if value is not None]) > 1:
        raise ConfigError(f"{' and '.join(named)} each say what the hardware is; keep one")
    if described.gpu_memory_gib is not None and sources[equal] is None:
        raise ConfigError("--gpu-memory-gib goes with --gpus-per-node or --gpu")

    if described.cluster is not None:
        return read_cluster(Path(described.cluster).expanduser())
    if sources[equal] is None:
        return None
    ranks = sum(ranks_of_pools(settings))
    nnodes = settings.layout.nnodes or (1 if described.gpus_per_node else -(-ranks // _GPUS_A_NODE))
    return equal_nodes(nnodes, described.gpus_per_node or _GPUS_A_NODE, described.gpu_memory_gib, described.gpu)


def _without_a_cluster(settings: Settings) -> Inventory:
    nnodes = settings.layout.nnodes or 1
    if nnodes > 1 and settings.layout.device == "cpu":
        return equal_nodes(nnodes, 0)
    from muster.topology.probe import local_node

    if nnodes == 1:
        return (local_node(),)
    if settings.cluster.dist_init_addr is not None:  # a line that is to run on each of several nodes
        log.info("Planning for %d nodes like this machine", nnodes)
        here = local_node()
        return tuple(replace(node, gpus=here.gpus) for node in equal_nodes(nnodes, len(here.gpus)))
    raise ConfigError(f"--nnodes {nnodes} needs to know the nodes: add --gpu, --gpus-per-node, --cluster or --address")
