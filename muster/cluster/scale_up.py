"""A cluster whose autoscaler has not added the GPUs yet."""

import os
import time
from collections.abc import Callable

from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from muster.cluster.draining import marked_nodes
from muster.cluster.nodes import NODE_ID_LABEL, Cluster
from muster.configs.settings import Settings
from muster.configs.wording import counted
from muster.errors import ClusterError

NO_GPU = (
    "the cluster has no GPU, so the ranks run on its CPUs. "
    "With --device cuda, muster asks Ray's autoscaler for GPUs and waits for them"
)


def is_shared(cluster: Cluster) -> bool:
    """Whether someone else started it. One that muster started never grows."""
    return cluster.private is None and all(member.node_rank is None for member in cluster.members())


def may_supply(cluster: Cluster, settings: Settings) -> bool:
    if settings.layout.device != "cuda" or not is_shared(cluster):
        return False
    return not _gpus(cluster) or any(member.is_managed for member in cluster.members())


def await_gpus(cluster: Cluster, settings: Settings, announce: Callable[[str], None]) -> bool:
    """With --device cuda on a cluster that may grow, waits until it has the free GPUs for the layout, and says so.

    The request is a pending placement group, which holds nothing and ends with this process.
    `request_resources` would outlive it, and replace what other users have asked for.
    """
    if not may_supply(cluster, settings):
        return False
    layout, timeout_s = settings.layout, settings.cluster.cluster_timeout
    wanted = layout.fewest_gpus
    unusable = {*marked_nodes(), *layout.exclude}  # free GPUs there must not pass for those that are asked for
    ids = ",".join(member.id for member in cluster.members() if member.name in unusable)
    selectors = [{NODE_ID_LABEL: f"!in({ids})"}] * wanted if ids else None
    request = placement_group([{"GPU": 1}] * wanted, bundle_label_selector=selectors)
    deadline, seen = time.monotonic() + timeout_s, None
    try:
        while not request.wait(1):
            cluster.check()
            count = _gpus(cluster)
            state = f"{counted(wanted, 'free GPU')}; the cluster has {counted(count, 'GPU') if count else 'no GPU'}"
            if count != seen:
                announce(f"asking Ray's autoscaler for {state}")
                seen = count
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"waited {timeout_s:g} s (--cluster-timeout) for {state}. See `ray status` for its autoscaler"
                )
        # Nodes that came early have been idle for long, and the autoscaler would take them the moment this ends.
        granted = set(placement_group_table(request)["bundles_to_node_id"].values())
        cluster.ask([each for each in cluster.members() if each.id in granted and each.is_reclaimable], os.getpid)
    finally:
        remove_placement_group(request)
    return True


def _gpus(cluster: Cluster) -> int:
    return sum(member.gpus for member in cluster.members())
