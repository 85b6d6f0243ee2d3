"""A plan with what its nodes are like, from which each rank's address and environment follow without Ray."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from muster.cluster.environment import device_environment, forwarded
from muster.errors import ClusterError
from muster.topology.inventory import Gpu, Inventory, Node
from muster.topology.plan import Plan, RankPlan

GpuKey = tuple[str, str]  # node name, Gpu.device
ALL_GPUS = "*"  # in place of a device, for `without`
Fit = Callable[[Collection[GpuKey], Collection[GpuKey]], frozenset[GpuKey]]

_THREADS_BESIDE_A_GPU = 4


class Busy(ClusterError):
    """A plan would fit the cluster, but not the GPUs that can be had now. It has `needed` of them.

    `fit` plans again, as if the GPUs of its first argument were free too. Its second are some that are known not to
    be free. It returns the plan's GPUs, or none.
    """

    def __init__(self, message: str, needed: int, fit: Fit) -> None:
        super().__init__(message)
        self.needed, self.fit = needed, fit


class Site(msgspec.Struct, frozen=True, kw_only=True):
    """It is stored, so it has none of the launcher's variables that might be secret."""

    address: str
    variables: dict[str, str] = {}  # that differ from node to node
    cpus: int = 1
    is_launchers: bool = False
    checkpoint: str | None = None  # a folder, once it has been filled; None also stands for random weights


class Placement(msgspec.Struct, frozen=True):
    plan: Plan
    sites: dict[str, Site]

    def split(self) -> list["Placement"]:
        """Each replica's own."""
        plan = self.plan
        parts = [[plan.ranks[rank] for rank in plan.mesh.replica(dp_rank)] for dp_rank in range(plan.dp)]
        return [
            Placement(
                replace(plan, mesh=replace(plan.mesh, dp=1), ranks=numbered([part])),
                {place.node: self.sites[place.node] for place in part},
            )
            for part in parts
        ]


def gpu_keys(places: Iterable[RankPlan]) -> set[GpuKey]:
    return {(place.node, place.gpu_device) for place in places if place.gpu_device is not None}


def all_keys(inventory: Inventory) -> set[GpuKey]:
    return {(node.name, gpu.device) for node in inventory for gpu in node.gpus}


def without(inventory: Inventory, keys: Collection[GpuKey]) -> Inventory:
    """A key may also name a GPU by its UUID, whichever node has it now, or all GPUs of a node."""
    names = {name for _, name in keys}
    kept = {
        (node.name, gpu.device)
        for node in inventory
        for gpu in node.gpus
        if (node.name, gpu.device) not in keys and (node.name, ALL_GPUS) not in keys and gpu.uuid not in names
    }
    return only(inventory, kept)


def only(inventory: Inventory, keys: Collection[GpuKey]) -> Inventory:
    """The same nodes, with every other GPU counted as taken."""
    nodes = []
    for node in inventory:
        kept = tuple(gpu for gpu in node.gpus if (node.name, gpu.device) in keys)
        nodes.append(replace(node, gpus=kept, taken_gpus=node.taken_gpus + len(node.gpus) - len(kept)))
    return tuple(nodes)


def numbered(replicas: Sequence[Sequence[RankPlan]]) -> tuple[RankPlan, ...]:
    """The ranks of these replicas, counted through. One that is a gang has several values of `dp_rank`."""
    places: list[RankPlan] = []
    node_ranks: dict[str, int] = {}
    seen: Counter[str] = Counter()
    for replica in replicas:
        shift = (places[-1].dp_rank + 1 if places else 0) - replica[0].dp_rank
        for place in replica:
            dp_rank = place.dp_rank + shift
            node_rank = node_ranks.setdefault(place.node, len(node_ranks))
            places.append(
                replace(place, rank=len(places), dp_rank=dp_rank, node_rank=node_rank, local_rank=seen[place.node])
            )
            seen[place.node] += 1
    return tuple(places)


def joined(plans: Sequence[Plan]) -> Plan:
    """One plan of replicas that have the same layout."""
    if len(plans) == 1:
        return plans[0]
    known = [plan.kv_tokens for plan in plans if plan.kv_tokens is not None]
    return replace(
        plans[0],
        mesh=replace(plans[0].mesh, dp=len(plans)),
        ranks=numbered([plan.ranks for plan in plans]),
        kv_tokens=min(known, default=None),
    )


def rank_environment(site: Site, plan: Plan, place: RankPlan, devices: list[str], sharers: int) -> dict[str, str]:
    """`devices` are the GPUs that the rank may see, and `sharers` counts the ranks that share its node's cores."""
    threads = max(1, site.cpus // sharers)
    if place.gpu_device is not None:
        threads = min(threads, _THREADS_BESIDE_A_GPU)
    return {
        **forwarded(),
        **site.variables,
        **device_environment(plan, place, devices),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
    }


def idle(hardware: Inventory, gpus: Collection[GpuKey] | None = None) -> Inventory:
    """As if nothing held memory on these GPUs, or on any."""

    def emptied(node: Node, gpu: Gpu) -> Gpu:
        return replace(gpu, free_bytes=None) if gpus is None or (node.name, gpu.device) in gpus else gpu

    return tuple(replace(node, gpus=tuple(emptied(node, gpu) for gpu in node.gpus)) for node in hardware)
