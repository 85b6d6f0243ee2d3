"""One mesh, seated on the hardware and fitted with the model: a plan in all but form."""

from dataclasses import dataclass

from msgspec.structs import replace

from muster.configs.layout import MAX_RANKS, Device, Layout
from muster.configs.wording import GIB
from muster.errors import PlanError
from muster.topology.fitting import DoesNotFit, Holding, Workload, budget, fit
from muster.topology.inventory import Inventory
from muster.topology.mesh import Mesh
from muster.topology.placement import Reach, Seat, place_on_cpus, place_on_gpus, reach, runs_of

MAX_RETRIES = 8


@dataclass(frozen=True)
class Problem:
    """All that stays the same while meshes are tried."""

    nodes: Inventory
    layout: Layout
    device: Device
    workload: Workload | None

    @property
    def dp(self) -> int:
        """With `auto`, one replica is laid out first."""
        return 1 if self.layout.dp == "auto" else self.layout.dp

    def mesh(self, tp: int, pp: int = 1) -> Mesh:
        """Attention groups that are `auto` are formed last, on the ranks that one group would have."""
        groups = 1 if self.layout.attn_dp_size == "auto" else self.layout.attn_dp_size
        return Mesh(dp=self.dp, pp=pp, tp=tp, attn_dp_size=groups, ep=self.layout.ep)

    def gpu_budgets(self) -> list[int | None]:
        assert self.workload is not None
        return [budget(Seat(node, gpu), self.workload.gpu_share) for node in self.nodes for gpu in node.gpus]


@dataclass(frozen=True)
class Draft:
    mesh: Mesh
    seats: list[Seat]
    holdings: list[Holding] | None

    def reaches(self) -> list[Reach]:
        """One for each TP group."""
        return [reach(group) for group in runs_of(self.seats, self.mesh.tp)]

    def node_count(self) -> int:
        return len({seat.node.name for seat in self.seats})

    def kv_tokens(self) -> int | None:
        """Of the tightest attention group."""
        return min((held.kv_tokens for held in self.holdings or () if held.kv_tokens is not None), default=None)


def draft(problem: Problem, mesh: Mesh) -> Draft:
    """Raises PlanError if the mesh cannot work."""
    if mesh.size > MAX_RANKS:
        raise PlanError(f"{mesh} is more than the {MAX_RANKS:,} ranks that muster plans for")
    try:
        return _on(problem.nodes, problem, mesh)
    except DoesNotFit:
        # Placement goes by links and node counts. If that chose GPUs that are too small, larger ones may be there.
        for nodes in _larger_gpus(problem):
            try:
                return _on(nodes, problem, mesh)
            except PlanError:
                continue
        raise


def _on(nodes: Inventory, problem: Problem, mesh: Mesh) -> Draft:
    place = place_on_gpus if problem.device == "cuda" else place_on_cpus
    return seated(mesh, place(mesh, nodes, problem.layout), problem.workload)


def seated(mesh: Mesh, seats: list[Seat], workload: Workload | None) -> Draft:
    return Draft(mesh, seats, None if workload is None else fit(workload, mesh, seats))


def _larger_gpus(problem: Problem) -> list[Inventory]:
    """The nodes without their smallest kind of GPU, then without the next, and so on."""
    if problem.device == "cpu":
        return []
    sizes = [(size or 0) // GIB for size in problem.gpu_budgets()]
    floors = sorted(set(sizes))[1:]
    options = []
    for floor in floors[:: -(-len(floors) // MAX_RETRIES) or 1]:
        size = iter(sizes)
        options.append(
            tuple(replace(node, gpus=tuple(gpu for gpu in node.gpus if next(size) >= floor)) for node in problem.nodes)
        )
    return options
