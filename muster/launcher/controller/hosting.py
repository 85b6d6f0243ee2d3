"""What the controller asks of a cluster. Every method may block, and is called on a thread of its own."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

from muster.cluster.placement import GpuKey, Placement
from muster.configs.settings import Settings
from muster.launcher.agent.start import Daemonize
from muster.launcher.controller.state import AgentState, State
from muster.launcher.registry.ledger import Ledger
from muster.launcher.workloads.base import Workload
from muster.protocol.agents import Orders
from muster.protocol.health import Incident
from muster.protocol.records import LogLine, Record
from muster.protocol.shares import Quota
from muster.system.processes import ProcessId

Announce = Callable[[str], None]


class SharedRecords(Protocol):
    """The cluster's registry."""

    own_job: str

    def claim(self, record: Record) -> bool: ...

    def ledger(self, record: Record) -> Ledger: ...

    def end(self, final: Record, lines: list[LogLine]) -> None: ...

    def running(self) -> list[Record]: ...

    def quotas(self, copy: Mapping[str, Quota]) -> dict[str, Quota]: ...


class PlacementRequest(NamedTuple):
    settings: Settings  # with the layout to plan
    timeout_s: float  # for GPUs that others hold
    without_nodes: Collection[str] = ()
    without_gpus: Collection[GpuKey] = ()
    crowding: Mapping[str, int] = {}  # the deployment's other ranks on each node
    vacated: Collection[GpuKey] = ()  # hold only shards that its ranks would take over or drop
    promised: Collection[GpuKey] = ()  # to a deployment that is before it in the queue
    free: Mapping[str, int] | None = None  # by node: it takes no more, as those before it have not tried more
    most_gpus: int | None = None  # that its quota allows
    spreads: bool = False  # its replicas are better off apart
    dry_run: bool = False  # it is planned as if all GPUs were free, and nothing is reserved


class Joined(NamedTuple):
    """A cluster that is not private."""

    head: str
    own_node: str
    own_host: str
    head_node: str | None  # if someone else started the cluster
    records: SharedRecords


class View(NamedTuple):
    nodes: dict[str, str]  # by Ray's node id
    marked: frozenset[str] = frozenset()  # by `muster drain`
    leaving: frozenset[str] = frozenset()  # Ray drains these itself
    head_id: str | None = None
    is_autoscaled: bool = False
    gpus: Mapping[str, int] = {}  # by node
    incidents: tuple[Incident, ...] = ()  # the cluster's history

    @property
    def drained(self) -> frozenset[str]:
        return self.marked | self.leaving


class Hosting(Protocol):
    private: bool  # all nodes are this machine, whose agent the launcher has started
    starts_ray: bool
    daemonize: Daemonize  # for an agent on this machine

    def begin(self) -> None:
        """Sets slow things going. Does not block."""

    def connect(self, state: State, announce: Announce) -> Joined | None: ...

    def look(self) -> View:
        """Raises ClusterError, or does not return, if Ray's head does not answer."""

    def occupy(self, nodes: Collection[str]) -> None:
        """After each look at a cluster that is autoscaled. Its autoscaler may take back any node but these."""

    def await_gpus(self, settings: Settings, announce: Announce) -> bool:
        """Whether the cluster is one that can grow, and now has them."""

    def mark(self, node: str, *, drained: bool) -> None: ...

    def remember(self, incidents: list[Incident]) -> None:
        """Later looks have them, also those of other deployments."""

    def free_gpus(self) -> dict[str, int]:
        """By node."""

    def reserve(self, workload: Workload, request: PlacementRequest) -> Placement:
        """Tries once. Raises Busy if a wait might help."""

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
