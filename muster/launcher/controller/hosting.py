"""What the controller asks of a cluster. Every method may block, and is called on a thread of its own."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

from muster.cluster.placement import GpuKey, Placement
from muster.configs.settings import Settings
from muster.launcher.agent.start import Daemonize
from muster.launcher.controller.state import AgentState, State
from muster.launcher.workloads.base import Workload
from muster.protocol.agents import Orders
from muster.system.processes import ProcessId

Announce = Callable[[str], None]


class PlacementRequest(NamedTuple):
    settings: Settings  # with the layout to plan
    timeout_s: float  # for GPUs that others hold
    without_nodes: Collection[str] = ()
    without_gpus: Collection[GpuKey] = ()
    crowding: Mapping[str, int] = {}  # the deployment's other ranks on each node
    vacated: Collection[GpuKey] = ()  # hold only shards that its ranks would take over or drop
    dry_run: bool = False  # it is planned as if all GPUs were free, and nothing is reserved


class Joined(NamedTuple):
    """A cluster that is not private."""

    head: str
    own_node: str
    own_host: str
    head_node: str | None  # if someone else started the cluster


class View(NamedTuple):
    nodes: dict[str, str]  # by Ray's node id
    drained: frozenset[str] = frozenset()


class Hosting(Protocol):
    private: bool  # all nodes are this machine, whose agent the launcher has started
    starts_ray: bool
    daemonize: Daemonize  # for an agent on this machine

    def begin(self) -> None:
        """Sets slow things going. Does not block."""

    def connect(self, state: State, announce: Announce) -> Joined | None: ...

    def look(self) -> View:
        """Raises ClusterError, or does not return, if Ray's head does not answer."""

    def await_gpus(self, settings: Settings, announce: Announce) -> bool:
        """Whether the cluster is one that can grow, and now has them."""

    def mark(self, node: str, *, drained: bool) -> set[str]:
        """Returns the names that can be marked, and does nothing for any other."""

    def reserve(self, workload: Workload, wish: PlacementRequest) -> Placement: ...

    def prepare(self, workload: Workload, placement: Placement, announce: Announce, *, check: bool) -> Placement: ...

    def hold(self, gpus: set[GpuKey]) -> set[GpuKey]:
        """These and no others. Returns those that could not be had."""

    def start_agent(self, node: str, orders: Orders, name: str | None) -> AgentState:
        """`name` is that of a detached deployment."""

    def is_running(self, node: str, process: ProcessId, timeout_s: float) -> bool:
        """Raises ClusterError if the node does not answer."""

    def interrupt(self) -> None:
        """Has all that is waiting raise. Does not block."""

    def release(self) -> None:
        """Raises ClusterError if Ray's head does not answer."""

    def close(self, status: int, reason: str, *, head_is_down: bool) -> None: ...
