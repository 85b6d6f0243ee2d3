"""Moving replicas apart, so that one node's loss takes as few of them as can be."""

import heapq

from msgspec.structs import replace

from muster.configs.layout import Layout
from muster.errors import PlanError
from muster.topology.drafts import Draft, seated
from muster.topology.fitting import Workload
from muster.topology.inventory import Gpu, Inventory, Node
from muster.topology.placement import place_on_gpus, runs_of

_LEAST_CACHE = 0.95  # of the packed layout's; GPUs of one kind differ a little in their free memory


def spread(packed: Draft, nodes: Inventory, layout: Layout, workload: Workload | None) -> Draft:
    """The same replicas on more nodes, where that costs no link, no cache, and no node that an autoscaler could free.

    Replicas that span nodes stay as they are, and so do those of --nnodes and --dp auto.
    """
    mesh, one = packed.mesh, replace(packed.mesh, dp=1)
    homes = [{seat.node.name for seat in replica} for replica in runs_of(packed.seats, one.size)]
    if layout.nnodes is not None or layout.dp == "auto" or any(len(home) > 1 for home in homes):
        return packed
    if mesh.dp == 1 and not any(node.own_ranks for node in nodes):
        return packed
    kinds, slowest = {_kind(seat.gpu) for seat in packed.seats if seat.gpu}, max(packed.reaches())

    def on(node: Node, count: int) -> Draft | None:
        """None unless that many are as well off there as they were."""
        several = replace(one, dp=count)
        try:
            there = seated(several, place_on_gpus(several, (node,), layout), workload)
        except PlanError:
            return None
        is_alike = all(seat.gpu and _kind(seat.gpu) in kinds for seat in there.seats)
        is_roomy = (there.kv_tokens() or 0) >= _LEAST_CACHE * (packed.kv_tokens() or 0)
        return there if is_alike and is_roomy and max(there.reaches()) <= slowest else None

    used, dealt = set().union(*homes), dict[int, Draft]()

    def turn(index: int, count: int) -> tuple[bool, int, bool, int, int]:
        """Of a node that has been dealt `count` replicas. The least gets the next."""
        node = nodes[index]
        ranks = node.own_ranks + count * one.size
        return node.is_reclaimable and not ranks, ranks, node.name not in used, index, count

    turns = sorted(turn(index, 0) for index in range(len(nodes)))
    for _ in range(mesh.dp):
        while turns:
            *_, index, count = heapq.heappop(turns)
            if (there := on(nodes[index], count + 1)) is not None:
                dealt[index] = there
                heapq.heappush(turns, turn(index, count + 1))
                break
        else:
            return packed
    if sum(_is_opened(nodes[index]) for index in dealt) > sum(_is_opened(node) for node in nodes if node.name in used):
        return packed
    return seated(mesh, [seat for index in sorted(dealt) for seat in dealt[index].seats], workload)


def _is_opened(node: Node) -> bool:
    """Whether a replica there is all that keeps the autoscaler from taking it back."""
    return node.is_reclaimable and not node.own_ranks


def _kind(gpu: Gpu) -> object:
    return gpu.name, gpu.capability, gpu.nvlink_group is None
