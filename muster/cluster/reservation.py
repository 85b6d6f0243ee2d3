"""Planning on a live cluster, and holding the plan's GPUs.

Ray tells how many of a node's GPUs are free, but not which, and cannot be asked for a given one. So: plan over a
hopeful guess, reserve on the nodes of that plan, read what was granted, and plan again until guess and grant agree.
Nodes that no plan wants are never touched, and a launch that has to wait holds nothing meanwhile.
"""

import functools
from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from muster.cluster.holdings import Holdings, turn
from muster.cluster.nodes import Cluster
from muster.cluster.placement import Busy, GpuKey, all_keys, gpu_keys, idle, only, without
from muster.cluster.ray_internals import free_gpus_by_node_id
from muster.cluster.survey import Survey
from muster.configs.geometry import Geometry
from muster.configs.layout import Layout
from muster.configs.settings import Settings
from muster.configs.wording import listed
from muster.errors import PlanError
from muster.topology.inventory import Inventory, Node
from muster.topology.plan import Plan
from muster.topology.planner import make_plan
from muster.topology.usable import is_pinned, usable_gpus

_TURN_S = 30


class Reservation:
    """Unless `real_gpus_only` is set, a plan may use logical GPUs, and then warns of them."""

    def __init__(self, cluster: Cluster, *, real_gpus_only: bool = False, owner: str | None = None) -> None:
        self._cluster, self.survey = cluster, Survey(cluster)
        self._real_gpus_only = real_gpus_only
        self._holdings = Holdings(owner)

    def acquire(
        self,
        settings: Settings,
        geometry: Geometry | None,
        *,
        timeout_s: float,
        without_nodes: Collection[str] = (),
        without_gpus: Collection[GpuKey] = (),
        vacated: Collection[GpuKey] = (),
        crowding: Mapping[str, int] = {},
        promised: Collection[GpuKey] = (),
        free: Mapping[str, int] | None = None,
        most_gpus: int | None = None,
        dry_run: bool = False,
    ) -> Plan:
        """A plan whose GPUs are all held. It may use those held already; follow it with `keep_only`.

        Raises PlanError if the whole cluster is too small, and Busy if it is too busy. A dry run only plans, as if all
        GPUs were free. `timeout_s` is for other launches to choose theirs. `PlacementRequest` explains the rest.
        """
        self._holdings.keep_on(self._cluster.members())
        before, settings = self._holdings.keys, self.survey.with_device(settings)
        hardware = idle(without(self.survey.hardware_for(settings, geometry, without_nodes), without_gpus), vacated)
        hardware = tuple(replace(node, own_ranks=crowding.get(node.name, 0)) for node in hardware)
        ideal, hardware = self._plan_on_idle_cluster(settings, hardware, geometry)
        if ideal.device == "cpu" or dry_run:
            return ideal
        hardware, needed = without(hardware, promised), len(gpu_keys(ideal.ranks))
        with turn(self._cluster, min(_TURN_S, timeout_s)):
            counts = self.survey.free_counts()
            if free is not None:
                counts = {node: min(count, free.get(node, 0)) for node, count in counts.items()}
            fit = functools.partial(fit_with, settings, hardware, geometry, counts, before)
            if most_gpus is not None and needed > most_gpus:
                raise Busy(f"it may have only {most_gpus} more", needed, fit)
            try:
                plan = self._try(settings, hardware, geometry, counts)
            except PlanError as error:
                self.keep_only(before)
                raise Busy(f"{_first_clause(error)} ({_occupancy(hardware, counts)})", needed, fit) from None
            self.keep_only(before | gpu_keys(plan.ranks))
        return self._with_warning(plan)

    def hold(self, wanted: set[GpuKey]) -> set[GpuKey]:
        """Holds these GPUs, which are in use already, and no others. Returns those that could not be had."""
        members = self._cluster.members()
        self._holdings.keep_on(members)
        if nodes := {node for node, _ in wanted - self._holdings.keys}:
            with turn(self._cluster, _TURN_S):
                free = free_gpus_by_node_id()
                self._holdings.take({each: int(free.get(each.id, 0)) for each in members if each.name in nodes})
                self.keep_only(wanted)
        self.keep_only(wanted)
        return wanted - self._holdings.keys

    def adopt(self) -> None:
        self._holdings.adopt(self._cluster.members())

    def keep_only(self, wanted: Collection[GpuKey]) -> None:
        self._holdings.keep_only(wanted)

    def close(self) -> None:
        self._holdings.close()

    def _plan_on_idle_cluster(
        self, settings: Settings, hardware: Inventory, geometry: Geometry | None
    ) -> tuple[Plan, Inventory]:
        """Refuses what no wait could mend. Also returns the hardware that may be used."""
        plan = self.survey.plan(settings, idle(hardware), geometry)
        needs_real = self._real_gpus_only and not settings.workload.is_relayed  # another engine may know other GPUs
        if plan.device == "cpu" or not needs_real or not (logical := self._logical(all_keys(hardware))):
            return plan, hardware
        real = only(hardware, all_keys(hardware) - logical)
        try:
            return make_plan(settings, idle(real), geometry), real
        except PlanError:
            raise PlanError(
                f"{_unseen(logical)}, so no model can run on them. Check `nvidia-smi` there, and that its container "
                "was given the GPUs; or use --device cpu"
            ) from None

    def _try(self, settings: Settings, hardware: Inventory, geometry: Geometry | None, free: dict[str, int]) -> Plan:
        """Raises PlanError if what can be had now does not do."""
        untaken = Counter(free)
        tried: set[str] = set()
        while True:
            held = self._holdings.keys
            guess = held.union(*(_guess(node, untaken[node.name], held, settings.layout) for node in hardware))
            plan = make_plan(settings, only(hardware, guess), geometry)
            if not (lacking := Counter(node for node, _ in gpu_keys(plan.ranks) - held)):
                return plan
            # If Ray then grants others than those asked for, taking all that is free there gives the planner its pick.
            asked = {node: untaken[node] if node in tried else count for node, count in lacking.items()}
            self._holdings.take({self.survey.members[node]: count for node, count in asked.items()})
            untaken.subtract(asked)
            tried.update(asked)

    def _logical(self, keys: set[GpuKey]) -> set[GpuKey]:
        return {(node, device) for node, device in keys if device in self.survey.facts[node].logical}

    def _with_warning(self, plan: Plan) -> Plan:
        if not (logical := self._logical(gpu_keys(plan.ranks))):
            return plan
        return replace(plan, warnings=(*plan.warnings, f"{_unseen(logical)}: they are logical, and cannot compute"))


def fit_with(
    settings: Settings,
    hardware: Inventory,
    geometry: Geometry | None,
    free: Mapping[str, int],
    held: set[GpuKey],
    freed: Collection[GpuKey],
    taken: Collection[GpuKey],
) -> frozenset[GpuKey]:
    """`Busy.fit`, for a launch that has `held` and has found that many `free` on each node."""
    known = {*held, *freed, *taken}
    guess = held.union(freed, *(_guess(node, free.get(node.name, 0), known, settings.layout) for node in hardware))
    try:
        return frozenset(gpu_keys(make_plan(settings, only(idle(hardware, freed), guess), geometry).ranks))
    except PlanError:
        return frozenset()


def _guess(node: Node, count: int, held: set[GpuKey], layout: Layout) -> set[GpuKey]:
    """The `count` GPUs that would suit best if they were the free ones."""
    pinned = {gpu.id: place for place, gpu in enumerate(usable_gpus(node, layout))} if is_pinned(layout) else {}
    others = [gpu for gpu in node.gpus if (node.name, gpu.device) not in held]
    others.sort(
        key=lambda gpu: (
            f"{node.name}:{gpu.id}" in layout.exclude,
            pinned.get(gpu.id, len(pinned)),
            -(gpu.free_bytes or 0),
        )
    )
    return {(node.name, gpu.device) for gpu in others[:count]}


def _unseen(logical: set[GpuKey]) -> str:
    counts = sorted(Counter(node for node, _ in logical).items())
    return f"Ray counts GPUs that NVML cannot see ({listed([f'{count} on {node}' for node, count in counts])})"


def _first_clause(error: PlanError) -> str:
    """The planner's advice to change the layout does not apply to a cluster that is only busy."""
    return str(error).partition("; ")[0]


def _occupancy(hardware: Inventory, counts: dict[str, int]) -> str:
    rows = [f"{node.name} {counts[node.name]} of {len(node.gpus) + node.taken_gpus}" for node in hardware if node.gpus]
    return f"free GPUs: {listed(rows, 16)}"
