"""What a controller must remember for the next one: what runs where. Whatever else it knows, it can hear again."""

from typing import NamedTuple

import msgspec

from muster.cluster.placement import Placement
from muster.configs.layout import Layout
from muster.configs.settings import Settings
from muster.launcher.controller.phases import DeploymentPhase, ReplicaPhase
from muster.launcher.workloads.base import Service
from muster.protocol.agents import AgentAddress, Term
from muster.protocol.fronts import Totals
from muster.protocol.records import Record
from muster.protocol.shares import Quota
from muster.protocol.spec import MAIN
from muster.protocol.status import Fault, Speculation, StoredError
from muster.protocol.wire import Endpoint

HOME = ""  # the key of the agent that the launcher started itself; the others go by their node's name
ELSEWHERE = "?"  # the key of no agent


class FailedAttempt(NamedTuple):
    """A start that ended in a fault."""

    attempt: int
    ended: float
    served_s: float


class Shortfall(NamedTuple):
    """A search for hardware that failed."""

    at: float
    error: StoredError
    is_for_room: bool = True  # as opposed to a model or a node that is at fault


class ReplicaState(msgspec.Struct, kw_only=True):
    """Times are since the epoch."""

    id: int
    revision: int
    placement: Placement
    pool: str = MAIN
    phase: ReplicaPhase = ReplicaPhase.RESERVED
    since: float = 0.0  # when it entered that phase
    starts: int = 0
    planned_after: int = 0  # so many starts, it last looked for hardware
    free_restarts: int = 0  # those of its starts that followed no fault of its own
    restart_is_free: bool = False  # the next one
    exit_status: int | None = None  # of its last start that has ended, if that was a program's
    next_placement: Placement | None = None  # reserved while it runs, for when it has saved and stopped
    has_served: bool = False
    service: Service | None = None
    lives: list[FailedAttempt] = []
    fault: Fault | None = None  # what keeps it from serving now
    error: StoredError | None = None  # the same, as it would end the deployment
    shortfall: Shortfall | None = None  # since that fault
    lost_since: float | None = None  # when one of its nodes went
    leaving_since: float | None = None
    replace_at: float | None = None  # once it has been given up, unless it waits for a command
    avoided: list[str] = []  # on CPUs: nodes that were lost or drained when it was placed

    @property
    def restarts(self) -> int:
        return max(0, self.starts - 1 - self.free_restarts)


class AgentState(msgspec.Struct, kw_only=True):
    address: AgentAddress
    hostname: str
    host: str | None = None  # its node's address
    remote: Endpoint | None = None  # for other machines, where `address` is for its own
    is_recorded: bool = True  # until then it runs nothing, since the next controller might not know of it


class FrontState(msgspec.Struct, kw_only=True):
    node: str | None = None  # where it belongs; None is where the deployment was launched
    at: str | None = None  # where it is
    starts: int = 0
    made_for: str = ""  # a digest of muster's version, and of the settings that cost a new front
    retiring: list[int] = []  # earlier starts, which still serve their own connections


class State(msgspec.Struct, kw_only=True):
    term: Term = 0
    controller_at: str = HOME  # the agent that runs the controller
    controller_under: bytes = b""  # its public key: a node may also have an agent that no record names
    phase: DeploymentPhase = DeploymentPhase.STARTING
    has_served: bool = False
    error: StoredError | None = None  # why it has failed
    waits_for: str | None = None  # what kept its last replica from running, until another has hardware
    given_up_at: list[float] = []  # lately, and for crashes
    in_doubt: list[str] = []  # edits that the cluster's store may hold, though they were not made
    agents: dict[str, AgentState] = {}
    replicas: list[ReplicaState] = []
    fronts: list[FrontState] = []
    next_replica: int = 0
    earlier_starts: int = 0  # of a gang that was restored or preempted: its program is told that it starts again
    restarts: int = 0
    layouts: dict[int, Layout] = {}  # by revision: one replica's, with every `auto` as it was first resolved
    gpu_evidence: dict[str, dict[str, int]] = {}  # by node and device
    miscomputed: int = 0  # starts that were stopped for wrong results
    quarantine: list[tuple[bytes, float]] = []  # fingerprints, each with the time that it was added
    totals: Totals = msgspec.field(default_factory=Totals)  # of fronts that are gone
    speculation: Speculation = Speculation()  # of starts that are gone
    key_digest: str | None = None  # of its API key; empty if it has none, and None if that is not known
    launched_as: Settings | None = None
    # Of the cluster:
    head: str | None = None
    home_node: str | None = None
    home_host: str | None = None
    names: dict[str, str] = {}  # by Ray's node id
    head_id: str | None = None  # a new head has an empty store
    drained: list[str] = []  # a copy of the marks there
    quotas: dict[str, Quota] = {}  # likewise

    @property
    def is_on_gpus(self) -> bool:
        """False until its first plan."""
        return any(layout.device == "cuda" for layout in self.layouts.values())

    def is_short(self, replica: ReplicaState) -> bool:
        """Whether it is a gang with fewer ranks than it was launched for."""
        layout = self.layouts.get(replica.revision)
        return layout is not None and replica.placement.plan.dp != layout.dp


def state_of(record: Record) -> State:
    """Of a detached deployment that has not ended."""
    return msgspec.json.decode(record.state, type=State)
