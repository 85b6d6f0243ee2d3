"""What the controller asks of any workload. One supervisor serves all."""

import math
import signal
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from muster.cluster.placement import Placement, Site, rank_environment
from muster.configs.geometry import Geometry
from muster.configs.settings import Settings
from muster.errors import DeploymentError, ModelError, MusterError
from muster.launcher.registry.journal import Journal, Level
from muster.protocol.agents import Exit, Output, Port, Process, ProcessReport
from muster.protocol.directives import Directive
from muster.protocol.fronts import BackendKind
from muster.protocol.status import Fault, FaultKind, RankState, RankStatus, Speculation
from muster.protocol.vitals import Answer
from muster.protocol.wire import Endpoint
from muster.system.clock import Clock
from muster.topology.plan import Plan, RankPlan

if TYPE_CHECKING:
    from muster.cluster.access import Grant

_RESTART_WINDOW_S = 600
_NODE_PATIENCE = 6  # heartbeat timeouts. Much more would not help: Ray writes a node off a minute after it falls silent
_PLACE_FIELDS = [name for name in RankStatus.__struct_fields__ if name in RankPlan.__struct_fields__]
_SIGNAL_HINTS: dict[int, str] = {signal.SIGBUS: "; a full /dev/shm can cause that"}


@dataclass(eq=False)
class Member:
    """One process, as its agent last reported it."""

    name: str
    node: str | None  # None is where the deployment was launched
    report: ProcessReport | None = None
    current: bool = False  # whether that report is recent
    lost: str | None = None  # why its node counts as lost
    clock_offset: float = 0.0  # the controller's monotonic clock less the node's
    expected: bool = False  # it has been started before, so it is not started again
    warnings: Counter[int] = field(default_factory=Counter)  # the signals that it is to have had without being stopped

    @property
    def exit(self) -> Exit | None:
        return self.report.exit if self.report else None

    @property
    def pid(self) -> int | None:
        return self.report.pid if self.report else None

    @property
    def silence_s(self) -> float:
        return self.report.silence_s if self.report else 0.0

    @property
    def gone(self) -> bool:
        """As far as can be known."""
        return self.lost is not None or (self.report.gone if self.report else not self.expected)


class Surroundings(NamedTuple):
    """What a process needs to know of its agent."""

    endpoint: Endpoint
    ports: Mapping[str, int]  # of all nodes, those that are held by now
    is_controllers: bool  # it shares the controller's machine, so no link can part them


class Policy(NamedTuple):
    """When a replica is started again."""

    restarts: int
    window_s: float = math.inf  # in which that many are allowed
    retries_first_start: bool = False
    backs_off: bool = True
    silence_s: float = 5.0  # after which a node that does not answer is lost
    node_patience_s: float = 0.0  # for a lost node that nothing can replace
    search_s: float = 5.0  # for other hardware, when it has to move
    drain_s: float = 0.0  # for its requests, when it is retired
    grace_s: float = 0.0  # for its processes, when they are told to stop
    stop_signal: int = signal.SIGKILL
    can_be_replaced: bool = True  # by a new replica beside it; otherwise it leaves a drained node by starting again
    warning_signal: int | None = None  # that asks it to save before that
    excuses_lost_nodes: bool = False  # they cost no restart
    fault_level: Level = "error"  # of a fault that a restart follows


class Setup(NamedTuple):
    """One start of a replica."""

    deployment: str
    name: str  # its processes' names begin with this
    number: int  # from 0
    plan: Plan  # with the other replicas of its revision
    places: list[RankPlan]  # its own, in that plan
    sites: Mapping[str, Site]
    sharers: Mapping[str, int]  # of each node's cores: its ranks, of any revision
    journal: Journal
    clock: Clock
    served: bool  # under an earlier controller
    shards: Sequence[str] = ()  # one for each place, if the workload has any

    def environment(self, place: RankPlan, devices: list[str]) -> dict[str, str]:
        return rank_environment(self.sites[place.node], self.plan, place, devices, self.sharers[place.node])


class Service(msgspec.Struct, frozen=True):
    """How fronts use a replica that serves."""

    inbox: Endpoint
    kv_tokens: int
    max_request_tokens: int
    backend: BackendKind = "lead"


class Usage(NamedTuple):
    waiting: int = 0  # requests that it holds back
    kv_tokens_used: int = 0
    speculation: Speculation = Speculation()


class Suspicion(NamedTuple):
    """Of a rank's GPU, while the rank runs."""

    place: RankPlan
    signal: str  # a key of `SIGNALS`
    detail: str


class Verdict(NamedTuple):
    fault: Fault
    error: MusterError  # to end with, if there is no restart
    against_gpu: int = 0  # 2 retires the fault's GPU
    miscomputed: bool = False  # so what it has cached is not to be trusted


class Attempt(ABC):
    """One start of a replica, from its processes' launch to their end. `places` follow the deployment's numbering."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.places = setup, list(setup.places)
        self.members: list[Member] = []
        self.advances = 0  # changes whenever a front has seen one of its requests get on
        self.directive = Directive()

    def ports(self) -> list[tuple[str, Port]]:
        """Each with its node."""
        return []

    @abstractmethod
    def process(self, member: Member, around: Surroundings) -> Process | None:
        """None while it cannot be started yet."""

    def hear(self, member: Member, payload: bytes, now: float) -> bool:
        """Takes a post. Returns whether it is news."""
        return False

    def mail(self, now: float) -> list[tuple[Member, msgspec.Struct]]:
        return []

    @abstractmethod
    def printed(self, member: Member, output: Output) -> None: ...

    @property
    def backlogged(self) -> bool:
        """Whether its output must wait."""
        return False

    @property
    @abstractmethod
    def is_up(self) -> bool: ...

    @property
    def service(self) -> Service | None:
        return None

    @property
    def usage(self) -> Usage:
        return Usage()

    @property
    def slowdown(self) -> float:
        """Above 1 while one of its ranks is a straggler."""
        return 1.0

    @property
    def answer(self) -> Answer | None:
        """Its latest, to the fixed prompt."""
        return None

    def doubt(self, detail: str) -> None:
        """Tells one that gives answers that its latest is wrong."""
        raise NotImplementedError

    @property
    def has_obeyed(self) -> bool:
        return True

    @property
    def refusal(self) -> MusterError | None:
        """Of the directive, once it has obeyed."""
        return None

    @property
    def files(self) -> list[dict[str, str]]:
        """Each rank's `DirectiveAck.files`."""
        return []

    @property
    def checked(self) -> list[dict[str, str]]:
        """Each rank's `DirectiveAck.checked`."""
        return []

    @property
    def is_done(self) -> bool:
        return False

    @property
    def exit_status(self) -> int | None:
        """Of a program, once it is concluded."""
        return None

    @property
    def has_lost_node(self) -> bool:
        return any(member.lost for member in self.members)

    @abstractmethod
    def fault(self, now: float, *, has_requests: bool) -> Fault | None:
        """The first, as far as can be told at once."""

    def take_suspicions(self) -> list[Suspicion]:
        """Those that have come up since the last call."""
        return []

    def suspects_requests(self, fault: Fault) -> bool:
        return False

    @abstractmethod
    def conclude(self, fault: Fault | None) -> Verdict | None:
        """Once its processes are gone, with all that is known by then. `fault` is None if it was stopped."""

    def awaited(self, now: float) -> tuple[RankPlan, str] | None:
        """The rank that its start is waiting for, and what that is doing."""
        return None

    @abstractmethod
    def ranks(self, now: float) -> list[RankStatus]: ...


class Workload(ABC):
    geometry: Geometry | None = None

    def __init__(self, settings: Settings, policy: Policy) -> None:
        self.settings, self.policy = settings, policy

    @abstractmethod
    def prepare(self, grant: "Grant", announce: Callable[[str], None], *, check: bool) -> Mapping[str, str | None]:
        """Checks the nodes and fetches what they need. Returns each one's checkpoint. Called on a thread of its own."""

    def shards(self, placement: Placement) -> list[str]:
        """For each rank, a name for the weights that its agent holds. Ranks with equal names can use the same."""
        return []

    @abstractmethod
    def attempt(self, setup: Setup) -> Attempt: ...

    def check_weights(self, folder: str) -> dict[str, str]:
        """In place of the ranks, when none runs. Blocks. Returns its files' fingerprints, or raises ModelError."""
        raise ModelError("it has no weights of its own")

    @abstractmethod
    def called(self, id: int) -> str:
        """A replica, at the start of a sentence."""

    def serving(self, id: int, after_fault_s: float | None) -> str | None:
        """The words for it, if there are any."""
        return None

    @abstractmethod
    def restarting(self, id: int, restarts: int) -> str:
        """The words for it."""

    @abstractmethod
    def no_restart_left(self, error: MusterError, id: int, restarts: int) -> MusterError: ...


class Serving(Workload):
    """One whose replicas take requests."""

    def __init__(self, settings: Settings) -> None:
        health = settings.health
        policy = Policy(
            health.max_restarts,
            _RESTART_WINDOW_S,
            silence_s=1.6 * health.heartbeat_timeout,
            node_patience_s=_NODE_PATIENCE * health.heartbeat_timeout,
            drain_s=health.drain_timeout,
        )
        super().__init__(settings, policy)

    def called(self, id: int) -> str:
        return f"Replica {id}"

    def serving(self, id: int, after_fault_s: float | None) -> str:
        again = "" if after_fault_s is None else f" again, {after_fault_s:.1f} s after its fault"
        return f"Replica {id} serves{again}"

    def restarting(self, id: int, restarts: int) -> str:
        return f"Starting replica {id} again"

    def no_restart_left(self, error: MusterError, id: int, restarts: int) -> MusterError:
        return DeploymentError(
            f"{error}\nReplica {id} has no restart left: --max-restarts allows {self.policy.restarts} in "
            f"{_RESTART_WINDOW_S // 60} minutes, or in a row if none of them lasts."
        )


def rank_status(place: RankPlan, state: RankState, **known: Any) -> RankStatus:
    fields = {name: getattr(place, name) for name in _PLACE_FIELDS}
    fields["weight_bytes"] = None  # the plan's figure is an estimate
    return RankStatus(state=state, **fields | known)


def fault_at(place: RankPlan, kind: FaultKind, detail: str, time: float, **more: Any) -> Fault:
    fields: dict[str, Any] = {"phase": "serving"} | more
    return Fault(kind=kind, rank=place.rank, node=place.node, gpu_id=place.gpu_id, detail=detail, time=time, **fields)


def ending(exit: Exit) -> str:
    """As in "rank 3 ..."."""
    if exit.trouble is not None:
        return exit.trouble
    if exit.status >= 0:
        return f"exited with status {exit.status}"
    if exit.out_of_memory:
        return "was killed by the kernel, as its node ran out of memory"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-exit.status, f'signal {-exit.status}')}{_SIGNAL_HINTS.get(-exit.status, '')}"
