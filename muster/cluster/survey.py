"""Taking the inventory of a live cluster."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial

import msgspec
import ray
from msgspec.structs import replace

from muster.cluster import placement
from muster.cluster.draining import drained_nodes
from muster.cluster.environment import own_variables
from muster.cluster.holdings import Holdings, turn
from muster.cluster.nodes import CALL_S, Cluster, Member, open_cluster
from muster.cluster.placement import GpuKey, all_keys, only
from muster.cluster.ray_internals import free_gpus_by_node_id, raylets_visible_gpus
from muster.cluster.scale_up import NO_GPU, is_shared
from muster.configs.geometry import Geometry
from muster.configs.settings import Settings
from muster.configs.wording import listed
from muster.errors import ClusterError, MusterError, PlanError
from muster.system.network import Interface, local_interfaces, resolve_host
from muster.topology.inventory import Gpu, Inventory, Node
from muster.topology.plan import Plan
from muster.topology.planner import make_plan, might_gain_from_more_nodes
from muster.topology.pools import with_prefill
from muster.topology.probe import local_node

log = logging.getLogger(__name__)

_LEAST_PATIENCE_S = 20  # a busy node may need this long to start a Python
_AGAIN_S = 10  # for a node that has answered before; requests may be waiting for a recovery
_LULL_S = 5  # with no answer for this long, the nodes that are still silent are waited for only if they are needed


class NodeFacts(msgspec.Struct, frozen=True):
    node: Node  # with all of the GPUs that Ray has there, free or not
    address: str  # numeric
    interfaces: list[Interface]
    variables: dict[str, str]  # its own values for the settings that differ from node to node
    logical: tuple[str, ...] = ()  # the devices that Ray counts but NVML cannot see, as in a test cluster


def probe_node(member: Member) -> NodeFacts:
    """Runs on the node."""
    # Ray names a GPU by its entry in the raylet's own CUDA_VISIBLE_DEVICES.
    visible = raylets_visible_gpus()
    devices = [str(device) for device in (range(member.gpus) if visible is None else visible)][: member.gpus]
    node = local_node(",".join(devices))
    seen = {gpu.id: gpu for gpu in node.gpus}
    gpus = tuple(
        replace(seen.get(index, Gpu(id=index, device=device)), device=device) for index, device in enumerate(devices)
    )
    return NodeFacts(
        node=replace(node, name=member.name, gpus=gpus, is_reclaimable=member.is_reclaimable),
        address=resolve_host(member.address),
        interfaces=local_interfaces(),
        variables=own_variables(),
        logical=tuple(gpu.device for gpu in gpus if gpu.id not in seen),
    )


class Survey:
    """What the nodes have. `members` and `facts` keep every node that ever answered, by name."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._overdue: dict[Member, ray.ObjectRef[NodeFacts]] = {}
        self.members: dict[str, Member] = {}
        self.facts: dict[str, NodeFacts] = {}
        self.left_out: dict[Member, MusterError] = {}

    def hardware(
        self,
        without: Collection[str] = (),
        timeout_s: float = CALL_S,
        enough: Callable[[Inventory], bool] = lambda nodes: False,
    ) -> Inventory:
        """The live nodes with all their GPUs, and the memory that is free on them now.

        A node that fails to answer is left out with a warning: after `timeout_s`, or after a lull if the others are
        `enough`. It is waited for once, and is back when it answers.
        """
        members = [member for member in self._cluster.members() if member.name not in without]
        self.left_out = {member: reason for member, reason in self.left_out.items() if member in members}
        for member, call in list(self._overdue.items()):
            if ray.wait([call], timeout=0)[0]:
                del self._overdue[member]
        prompt = {each for each in members if each == self.members.get(each.name) and self._cluster.has_caller(each)}
        calls = {each: self._cluster.submit(each, probe_node, each) for each in members if each not in self._overdue}
        silent = {member: call for member, call in calls.items() if member not in prompt}
        began, told = time.monotonic(), False
        self._record({each: call for each, call in calls.items() if each not in silent}, min(timeout_s, _AGAIN_S))

        def answered() -> Inventory:
            here = [member for member in members if member not in self.left_out and member not in silent]
            return each_gpu_once([(member, self.facts[member.name].node) for member in here])

        while silent:
            wait_s = max(0, min(_LULL_S, began + timeout_s - time.monotonic()))
            ready = self._cluster.wait(list(silent.values()), wait_s)
            self._record({member: silent.pop(member) for member in list(silent) if silent[member] in ready}, _AGAIN_S)
            waited_s = time.monotonic() - began
            if waited_s >= timeout_s or (not ready and enough(answered())):
                break
            if not (ready or told) and answered():
                told = True
                log.warning("Waiting up to %g s for an answer from %s", timeout_s, listed([m.name for m in silent]))
        for member, call in silent.items():
            late = f"node {member.name} did not answer within {min(waited_s, timeout_s):.0f} s"
            self._leave_out(member, call, ClusterError(late))
        return answered()

    def hardware_for(self, settings: Settings, geometry: Geometry | None, without: Collection[str] = ()) -> Inventory:
        """An excluded node is not asked anything, as it may be excluded because it hangs."""
        layout = settings.layout
        excluded = {each.name: Node(name=each.name) for each in self._cluster.members() if each.name in layout.exclude}

        def enough(nodes: Inventory) -> bool:
            """Of what is free, and not where one more node might give a better plan."""
            free = self.free_counts()
            nodes = only(nodes, {(node.name, gpu.device) for node in nodes for gpu in node.gpus[: free[node.name]]})
            with contextlib.suppress(PlanError):
                plan = make_plan(settings, (*nodes, *excluded.values()), geometry)
                return not might_gain_from_more_nodes(layout, plan)
            return False

        patience_s = min(CALL_S, max(_LEAST_PATIENCE_S, settings.cluster.cluster_timeout))
        return (*self.hardware({*without, *excluded}, patience_s, enough), *excluded.values())

    def with_device(self, settings: Settings) -> Settings:
        """Goes by Ray's counts, so that `auto` does not turn to CPUs because the GPU nodes are silent or excluded."""
        if settings.layout.device == "auto" and any(member.gpus for member in self._cluster.members()):
            return replace(settings, layout=replace(settings.layout, device="cuda"))
        return settings

    def plan(self, settings: Settings, hardware: Inventory, geometry: Geometry | None) -> Plan:
        """A refusal names the nodes that were left out, since they may be its cause."""
        try:
            plan = make_plan(settings, hardware, geometry)
        except PlanError as error:
            if not self.left_out:
                raise
            raise ClusterError("\n".join([str(error), *map(str, self.left_out.values())])) from None
        if plan.device == "cpu" and settings.layout.device == "auto" and is_shared(self._cluster):
            return replace(plan, warnings=(*plan.warnings, NO_GPU))
        return plan

    def free_counts(self) -> dict[str, int]:
        """By node name. Ray's view, which may be a moment old, and in which parts of GPUs add up to whole ones."""
        self._cluster.check()
        free = free_gpus_by_node_id()
        return {name: int(free.get(member.id, 0)) for name, member in self.members.items()}

    def free(self, hardware: Inventory) -> Inventory:
        """`hardware` less the GPUs that are reserved. Ray tells only how many; to learn which, hold them a moment."""
        with turn(self._cluster, _LEAST_PATIENCE_S), contextlib.closing(Holdings()) as holdings:
            counts = self.free_counts()
            idle = {name for name, member in self.members.items() if counts[name] >= member.gpus}
            busy = [node.name for node in hardware if node.gpus and node.name not in idle]
            holdings.take({self.members[name]: counts[name] for name in busy})
            return only(hardware, holdings.keys | {key for key in all_keys(hardware) if key[0] in idle})

    def _record(self, calls: "Mapping[Member, ray.ObjectRef[NodeFacts]]", timeout_s: float) -> None:
        for member, answer in self._cluster.collect(calls, timeout_s).items():
            if isinstance(answer, MusterError):
                self._leave_out(member, calls[member], answer)
            else:
                self.left_out.pop(member, None)
                self.members[member.name], self.facts[member.name] = member, answer

    def _leave_out(self, member: Member, call: "ray.ObjectRef[NodeFacts]", reason: MusterError) -> None:
        if member not in self.left_out:
            log.warning("Leaving a node out: %s", reason)
        self.left_out[member], self._overdue[member] = reason, call


def each_gpu_once(nodes: list[tuple[Member, Node]]) -> Inventory:
    """Two Ray nodes on one machine may both offer a GPU, and Ray would grant it twice. The first keeps it."""
    owners: dict[tuple[str, str], str] = {}
    return tuple(
        replace(
            node,
            gpus=tuple(
                gpu
                for gpu in node.gpus
                if gpu.uuid is None or owners.setdefault((member.hostname, gpu.uuid), node.name) == node.name
            ),
        )
        for member, node in nodes
    )


def live_plan(
    address: str,
    settings: Settings,
    geometry: Geometry | None,
    retired: Callable[[Cluster], set[GpuKey]] = lambda cluster: set(),
) -> Plan:
    """The plan for what is free now on the cluster at `address`."""
    with open_cluster(address) as cluster:
        survey = Survey(cluster)
        settings = survey.with_device(settings)
        hardware = survey.hardware_for(settings, geometry, drained_nodes(cluster))
        free, plan = survey.free(hardware), partial(survey.plan, geometry=geometry)
        if avoided := retired(cluster):
            with contextlib.suppress(PlanError):  # as in a launch
                return with_prefill(settings, placement.without(free, avoided), plan)
        return with_prefill(settings, free, plan)
