"""A deployment's hardware, from Ray: join or start a cluster, plan, reserve, and start agents on its nodes."""

import contextlib
import socket
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from muster.cluster.access import ClusterAccess, Grant
from muster.cluster.placement import GpuKey, Placement
from muster.cluster.ray_internals import free_gpus_by_node_id, head_answers
from muster.configs.settings import Settings
from muster.errors import ClusterError, ConfigError, MusterError, PlanError
from muster.launcher.agent.start import Daemonize, daemonize, ray_node_environment, start_agent, with_environment
from muster.launcher.controller.hosting import Announce, Joined, PlacementRequest, View
from muster.launcher.controller.ray_connection import HEAD_SILENCE_S
from muster.launcher.controller.state import AgentState, State
from muster.launcher.registry.incidents import IncidentLog
from muster.launcher.registry.local import LocalRegistry
from muster.launcher.workloads.base import Workload
from muster.protocol.agents import Orders
from muster.protocol.health import Incident
from muster.system.network import choose_interface, local_interfaces, resolve_host
from muster.system.processes import ProcessId

if TYPE_CHECKING:
    from muster.cluster.nodes import Cluster, Member
    from muster.cluster.reservation import Reservation

T = TypeVar("T")


class RayHosting:
    """Making one refuses what it can at once. `owner` names the reservations of a detached deployment."""

    daemonize: Daemonize
    _cluster: "Cluster"
    _reservation: "Reservation"
    _incidents: IncidentLog

    def __init__(self, access: ClusterAccess, *, real_gpus_only: bool, owner: str | None = None) -> None:
        self._access, self._real_gpus_only, self._owner = access, real_gpus_only, owner
        self._nic = access.settings.cluster.nic
        self.private, self.starts_ray, self.daemonize = access.on_this_machine, access.starts_ray, daemonize
        self._closers, self._interrupted = contextlib.ExitStack(), threading.Event()
        self._reserving = threading.Lock()  # a search that is no longer wanted still runs to its end
        self._connected = self._head_is_down = False

    def begin(self) -> None:
        self._access.begin()

    def connect(self, state: State, announce: Announce) -> Joined | None:
        with contextlib.ExitStack() as closers:
            former_host = state.home_host if state.has_served else None
            cluster = closers.enter_context(self._access.open(announce, self._interrupted, former_host=former_host))
            from muster.cluster.reservation import Reservation
            from muster.cluster.scale_up import is_shared
            from muster.cluster.sites import own_host
            from muster.launcher.registry.shared import ClusterRegistry

            cluster.check()
            cluster.names |= state.names
            cluster.former_names = {*state.agents, state.home_node or ""}
            self._cluster, self._incidents = cluster, IncidentLog.of(cluster)
            self._reservation = Reservation(cluster, real_gpus_only=self._real_gpus_only, owner=self._owner)
            if self._owner is not None and not self.starts_ray:
                self._reservation.adopt()
            self.private = cluster.private is not None  # also that of another deployment of this program
            members = cluster.members()
            own = next((each for each in members if each.address == cluster.own_address), members[0])
            head = next((each.name for each in members if each.is_head), None) if is_shared(cluster) else None
            self._closers, self._connected = closers.pop_all(), True
        if self.private:
            return None
        return Joined(cluster.address, own.name, own_host(cluster, self._nic), head, ClusterRegistry())

    def look(self) -> View:
        from muster.cluster.draining import leaving_nodes, marked_nodes

        marked = marked_nodes()  # first, since it has a deadline
        members = self._cluster.members()
        head_id = next((member.id for member in members if member.is_head), None)
        names, is_autoscaled = {each.id: each.name for each in members}, any(each.is_managed for each in members)
        gpus = {each.name: each.gpus for each in members}
        return View(names, marked, leaving_nodes(members), head_id, is_autoscaled, gpus, self._incidents.read())

    def occupy(self, nodes: Collection[str]) -> None:
        if not self._reserving.locked():  # a plan in the making may want any of the nodes that it has asked
            self._cluster.occupy(nodes)

    def await_gpus(self, settings: Settings, announce: Announce) -> bool:
        from muster.cluster.scale_up import await_gpus

        return await_gpus(self._cluster, settings, announce)

    def mark(self, node: str, *, drained: bool) -> None:
        from muster.cluster.draining import mark

        mark(node, drained=drained)

    def remember(self, incidents: list[Incident]) -> None:
        self._incidents.add(incidents)

    def free_gpus(self) -> dict[str, int]:
        self._cluster.check()
        free = free_gpus_by_node_id()
        return {each.name: int(free.get(each.id, 0)) for each in self._cluster.members()}

    def reserve(self, workload: Workload, request: PlacementRequest) -> Placement:
        from muster.cluster.sites import Sites

        settings, without, survey = request.settings, set(request.without_nodes), self._reservation.survey
        if settings.layout.device == "cpu" and request.spreads and (without or request.crowding):
            # No reservation spreads replicas on CPUs, so the emptiest nodes are picked here.
            names = [
                each.name for each in self._cluster.members() if each.name not in {*without, *settings.layout.exclude}
            ]
            if not names:
                raise PlanError("no node is left")
            count = min(len(names), (settings.layout.nnodes or 1) * int(settings.layout.dp))
            without.update(sorted(names, key=lambda name: request.crowding.get(name, 0))[count:])
            settings = replace(settings, layout=replace(settings.layout, nnodes=count))
        with self._reserving:
            plan = self._reservation.acquire(
                settings,
                workload.geometry,
                timeout_s=request.timeout_s,
                without_nodes=without,
                without_gpus=request.without_gpus,
                vacated=request.vacated,
                crowding=request.crowding,
                promised=request.promised,
                free=request.free,
                most_gpus=request.most_gpus,
                dry_run=request.dry_run,
            )
        sites = Sites(self._cluster, dict.fromkeys(place.node for place in plan.ranks), survey.facts, self._nic)
        return Placement(plan, {node: sites.describe(node) for node in sites.interfaces})

    def prepare(self, workload: Workload, placement: Placement, announce: Announce, *, check: bool) -> Placement:
        folders = workload.prepare(Grant(self._cluster, self._reservation, placement.plan), announce, check=check)
        sites = {node: replace(site, checkpoint=folders[node]) for node, site in placement.sites.items()}
        return Placement(placement.plan, sites)

    def hold(self, gpus: set[GpuKey]) -> set[GpuKey]:
        with self._reserving:
            return self._reservation.hold(gpus)

    def start_agent(self, node: str, orders: Orders, name: str | None) -> AgentState:
        member = self._member(node)
        return self._call(member, 90, _start_agent_here, member, self._nic, orders, name)

    def is_running(self, node: str, process: ProcessId, timeout_s: float) -> bool:
        return self._call(self._member(node), timeout_s, _is_running_here, process)

    def interrupt(self) -> None:
        self._interrupted.set()

    def release(self) -> None:
        if self._connected:
            self._head_is_down = not head_answers(HEAD_SILENCE_S)  # it may have gone down a moment ago
            if self._head_is_down:
                raise ClusterError("Ray's head does not answer")
            self._reservation.close()

    def close(self, status: int, reason: str, *, head_is_down: bool) -> None:
        head_is_down |= self._head_is_down
        try:
            self._access.dismiss(status, reason)
            if head_is_down and self._connected:
                self._cluster.abandon()
            self._closers.close()
        finally:
            self._access.close(force=head_is_down)

    def _member(self, node: str) -> "Member":
        if not self._connected:
            raise ClusterError("Ray cannot be reached")
        if (member := next((each for each in self._cluster.members() if each.name == node), None)) is None:
            raise ClusterError(f"Ray has no node {node}")
        return member

    def _call(self, member: "Member", timeout_s: float, function: Callable[..., T], *arguments: object) -> T:
        answer = self._cluster.ask([member], function, *arguments, timeout_s=timeout_s)[member]
        if isinstance(answer, MusterError):
            raise answer
        return answer


def _start_agent_here(member: "Member", nic: str | None, orders: Orders, name: str | None) -> AgentState:
    """In a Ray worker. A detached deployment's record is kept on each node, so that it can be found without Ray."""
    host = choose_interface(member.name, local_interfaces(), resolve_host(member.address), nic).address
    orders, held = replace(with_environment(orders, ray_node_environment()), from_ray=True), []
    with contextlib.ExitStack() as closers:
        if name is not None:
            with contextlib.suppress(OSError, ConfigError):  # the launcher's agent may have it, on the same machine
                held.append(closers.enter_context((registry := LocalRegistry()).claim(name)))
                orders = replace(orders, record=str(registry.folder(name).record))
        address = start_agent(orders, host=host, held=held, detached=name is not None)
    return AgentState(address=address, hostname=socket.gethostname(), host=host, is_recorded=False)


def _is_running_here(process: ProcessId) -> bool:
    return process.find() is not None
