"""Which node and GPU each rank gets."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple, TypeVar

from muster.configs.layout import Layout
from muster.configs.wording import counted, listed
from muster.errors import PlanError
from muster.topology.inventory import Gpu, Inventory, Node
from muster.topology.mesh import Mesh
from muster.topology.shards import deal
from muster.topology.usable import has_gpu, is_pinned, usable_gpus

T = TypeVar("T")


class Seat(NamedTuple):
    """The place of one rank."""

    node: Node
    gpu: Gpu | None


class Reach(IntEnum):
    """The slowest link that a TP group is known to cross."""

    LOCAL = 0
    BETWEEN_NVLINK_GROUPS = 1
    BETWEEN_NODES = 2


Group = list[Seat]


def place_on_cpus(mesh: Mesh, nodes: Inventory, layout: Layout) -> list[Seat]:
    """A seat for each rank, in even runs over the first --nnodes nodes."""
    count = layout.nnodes or 1
    _check_node_count(mesh, nodes, count)
    return [Seat(node, None) for index, node in enumerate(nodes[:count]) for _ in deal(mesh.size, count, index)]


def place_on_gpus(mesh: Mesh, nodes: Inventory, layout: Layout) -> list[Seat]:
    """A seat for each rank. No GPU gets more than --ranks-per-gpu of them."""
    per_gpu = min(layout.ranks_per_gpu, mesh.size)
    if layout.nnodes is not None:
        _check_node_count(mesh, nodes, layout.nnodes)
    hosts = [_Host(node, usable_gpus(node, layout), per_gpu) for node in nodes]
    if sum(host.room for host in hosts) < mesh.size:
        raise PlanError(_shortage(mesh, hosts, layout))
    if layout.nnodes is not None:
        return _equal_runs(mesh, hosts, layout, layout.nnodes)
    return _packed(mesh, [host for host in hosts if host.room], by_nvlink=not is_pinned(layout))


def reach(group: Sequence[Seat]) -> Reach:
    node = group[0].node
    if any(seat.node.name != node.name for seat in group):
        return Reach.BETWEEN_NODES
    islands = {_island(seat.gpu) for seat in group if seat.gpu is not None}
    if len(islands) > 1 and any(gpu.nvlink_group is not None for gpu in node.gpus):
        return Reach.BETWEEN_NVLINK_GROUPS
    return Reach.LOCAL


def runs_of(items: list[T], length: int) -> list[list[T]]:
    """The whole runs of `length` consecutive items; a shorter tail is left out."""
    return [items[start : start + length] for start in range(0, len(items) - length + 1, length)]


class _Host:
    """A node, as placement sees it."""

    def __init__(self, node: Node, gpus: list[Gpu], per_gpu: int) -> None:
        self.node, self.gpus, self.per_gpu = node, gpus, per_gpu
        self.room = len(gpus) * per_gpu
        self.gpu_memory = min((gpu.memory_bytes or 0 for gpu in gpus), default=0)

    def seats(self, gpus: list[Gpu], most: int) -> list[Seat]:
        return [Seat(self.node, gpus[index // self.per_gpu]) for index in range(min(most, len(gpus) * self.per_gpu))]

    def islands(self) -> list[list[Gpu]]:
        found = defaultdict(list)
        for gpu in self.gpus:
            found[_island(gpu)].append(gpu)
        return list(found.values())

    def linked_room(self, tp: int) -> int:
        """How many TP groups fit inside NVLink groups."""
        return sum(len(island) * self.per_gpu // tp for island in self.islands())

    def carve(self, tp: int, groups: int, *, by_nvlink: bool) -> tuple[list[Group], list[Seat]]:
        """Up to `groups` TP groups, as many as can be inside an NVLink group, and the seats that are left over."""
        made: list[Group] = []
        rest: list[Seat] = []
        for island in self.islands() if by_nvlink and tp > 1 else [self.gpus]:
            seats = self.seats(island, (groups - len(made) + 1) * tp)
            inside = runs_of(seats, tp)[: groups - len(made)]
            made += inside
            rest += seats[len(inside) * tp :]
        across = runs_of(rest, tp)[: groups - len(made)]
        return made + across, rest[len(across) * tp :]


def _island(gpu: Gpu) -> tuple[bool, int]:
    """Equal for GPUs that reach each other over NVLink."""
    return (False, gpu.id) if gpu.nvlink_group is None else (True, gpu.nvlink_group)


def _equal_runs(mesh: Mesh, hosts: list[_Host], layout: Layout, count: int) -> list[Seat]:
    each, extra = divmod(mesh.size, count)
    longer = [host for host in hosts if host.room > each][:extra]
    runs = dict.fromkeys(longer, each + 1)
    runs |= dict.fromkeys([host for host in hosts if host.room >= each and host not in runs][: count - extra], each)
    if len(runs) < count:
        run = each + 1 if len(longer) < extra else each
        short = [host for host in hosts if host.room < run]
        raise PlanError(
            f"{_needs(mesh, layout)}, and --nnodes {count} puts {counted(run, 'rank')} on a node, but "
            f"{listed([_lack(host, layout) for host in short])}; without --nnodes, nodes may take unequal shares"
        )
    return [seat for host in hosts if host in runs for seat in host.seats(host.gpus, runs[host])]


def _packed(mesh: Mesh, hosts: list[_Host], *, by_nvlink: bool) -> list[Seat]:
    """As many TP groups inside NVLink groups as can be, then inside nodes, and then the fewest nodes.

    The first two aims never compete: a TP group takes `tp` of its node's seats wherever in the node it sits.
    """
    tp, wanted = mesh.tp, mesh.dp * mesh.pp
    whole = {host: host.room // tp for host in hosts}
    linked = {host: host.linked_room(tp) if by_nvlink else 0 for host in hosts}
    straddling = max(0, wanted - sum(whole.values()))

    if sum(linked.values()) >= wanted:
        chosen = _fewest(hosts, linked.__getitem__, wanted)
        quota = _trimmed({host: linked[host] for host in hosts if host in chosen}, {}, wanted, mesh.pp)
    else:
        # Every node that offers the better kind of group is needed. Others join only for what those cannot hold.
        best, size, goal = (whole, _room, mesh.size) if straddling else (linked, whole.__getitem__, wanted)
        chosen = {host for host in hosts if best[host]}
        others = [host for host in hosts if host not in chosen]
        chosen |= _fewest(others, size, goal - sum(map(size, chosen)))
        quota = _trimmed({host: whole[host] for host in hosts if host in chosen}, linked, wanted, mesh.pp)

    # Replicas that fit a node stay on it; the remaining groups form pipelines in node order.
    replicas: list[Group] = []
    chained: list[Group] = []
    left_over: list[list[Seat]] = []
    for host, count in quota.items():
        groups, rest = host.carve(tp, count + 1 if straddling else count, by_nvlink=by_nvlink)
        cut = len(groups) - len(groups) % mesh.pp
        replicas += groups[:cut]
        chained += groups[cut:]
        left_over.append(rest)
    spare = [seat for rest in sorted(left_over, key=len, reverse=True) for seat in rest]
    return [seat for group in replicas + chained for seat in group] + spare[: straddling * tp]


def _room(host: _Host) -> int:
    return host.room


def _fewest(hosts: list[_Host], size: Callable[[_Host], int], goal: int) -> set[_Host]:
    """The fewest hosts whose sizes add up to `goal`. Ties go to larger GPUs, then to the inventory's order."""
    if goal <= 0:
        return set()
    by_memory = sorted(hosts, key=lambda host: -host.gpu_memory)
    by_size = sorted(by_memory, key=lambda host: -size(host))
    certain = sum(total < goal for total in accumulate(map(size, by_size)))
    chosen = set(by_size[:certain])
    missing = goal - sum(map(size, chosen))
    return chosen | {next(host for host in by_memory if host not in chosen and size(host) >= missing)}


def _trimmed(room: dict[_Host, int], keep: dict[_Host, int], wanted: int, pp: int) -> dict[_Host, int]:
    """Each host's number of TP groups, at least `keep`. Room that holds no whole replica is given up first."""
    quota = dict(room)
    surplus = max(0, sum(quota.values()) - wanted)
    for whole_replicas_too in (False, True):
        for host in reversed(quota):
            loose = quota[host] if whole_replicas_too else quota[host] % pp
            cut = min(surplus, loose, quota[host] - keep.get(host, 0))
            quota[host] -= cut
            surplus -= cut
    return quota


def check_node_count(nodes: Inventory, count: int) -> None:
    if count > len(nodes):
        raise PlanError(f"--nnodes {count} asks for more than the {counted(len(nodes), 'node')} available")


def _check_node_count(mesh: Mesh, nodes: Inventory, count: int) -> None:
    check_node_count(nodes, count)
    if count > mesh.size:
        raise PlanError(
            f"{mesh} is {counted(mesh.size, 'rank')}, too few for --nnodes {count}; raise --tp, --pp or --dp"
        )


def _needs(mesh: Mesh, layout: Layout) -> str:
    return f"{mesh} needs {counted(-(-mesh.size // layout.ranks_per_gpu), 'GPU')}"


def _shortage(mesh: Mesh, hosts: list[_Host], layout: Layout) -> str:
    usable = sum(len(host.gpus) for host in hosts)
    if is_pinned(layout):
        return (
            f"{_needs(mesh, layout)}, but --base-gpu-id {layout.base_gpu_id} with --gpu-id-step {layout.gpu_id_step} "
            f"reaches {usable}: {listed([_lack(host, layout) for host in hosts])}"
        )
    taken = sum(host.node.taken_gpus for host in hosts)
    if not (usable or taken or layout.exclude):
        return f"{_needs(mesh, layout)}, but the cluster has 0; check CUDA_VISIBLE_DEVICES, or use --device cpu"
    but = (f" free, and {taken} in use" if taken else "") + (" after --exclude" if layout.exclude else "")
    return f"{_needs(mesh, layout)}, but the cluster has {usable}{but}; lower --tp, --pp or --dp, or add a node"


def _lack(host: _Host, layout: Layout) -> str:
    if not is_pinned(layout):
        return f"{host.node.name} has {counted(len(host.gpus), 'free GPU')}"
    missing = layout.base_gpu_id + len(host.gpus) * layout.gpu_id_step
    if f"{host.node.name}:{missing}" in layout.exclude:
        return f"GPU {missing} is excluded on {host.node.name}"
    return f"GPU {missing} {'is not free' if has_gpu(host.node, missing) else 'does not exist'} on {host.node.name}"
