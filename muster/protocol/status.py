"""A deployment's state as users see it. These fields are the JSON of /status and of failure reports."""

from itertools import groupby
from typing import Literal

import msgspec

from muster import errors
from muster.protocol.health import Incident, Unwell
from muster.protocol.vitals import Phase
from muster.system.gauges import GpuReading
from muster.system.printable import printable

Kind = Literal["launch", "run"]
State = Literal["starting", "serving", "degraded", "recovering", "pending", "sleeping", "draining", "stopped", "failed"]
FaultKind = Literal["dead", "crashed", "frozen", "unreachable", "stuck"]
RankState = Phase | FaultKind | Literal["slow", "waiting", "stopped"]


class Fault(msgspec.Struct, frozen=True, kw_only=True):
    """The rank that failed first."""

    kind: FaultKind
    rank: int
    node: str
    gpu_id: int | None
    phase: Phase
    detail: str
    time: float  # when it was noticed, in seconds since the epoch
    waiting_ranks: tuple[int, ...] = ()  # sound ranks of the same replica, which only waited for it
    log: tuple[str, ...] = ()  # its last lines
    stack: str | None = None  # where it was stuck or died, or the traceback of its crash

    def headline(self) -> str:
        place = self.node if self.gpu_id is None else f"{self.node}, GPU {self.gpu_id}"
        verb = self.kind if self.kind == "crashed" else f"is {self.kind}"
        when = "" if self.phase == "serving" else f" while {self.phase}"
        return printable(f"rank {self.rank} on {place} {verb}{when}: {self.detail}")

    def describe(self) -> str:
        parts = [self.headline()]
        if self.waiting_ranks:
            parts.append(f"Ranks that only waited for it: {_as_ranges(self.waiting_ranks)}")
        if self.log:
            parts += ["Its last lines:", *(f"  {line}" for line in self.log)]
        if self.stack and self.kind != "crashed":  # a traceback is among its last lines
            parts += ["Its Python stack:", self.stack.rstrip()]
        return printable("\n".join(parts))


def _as_ranges(numbers: tuple[int, ...]) -> str:
    """0-2, 4"""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


class StoredError(msgspec.Struct, frozen=True):
    """One of muster's errors, on its way to another process."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: errors.MusterError) -> "StoredError":
        kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        return cls(kind.__name__, printable(str(error)))

    def error(self) -> errors.MusterError:
        return getattr(errors, self.kind, errors.MusterError)(self.message)


class Event(msgspec.Struct, frozen=True, kw_only=True):
    time: float
    level: Literal["info", "warning", "error"]
    message: str


class RankStatus(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    dp_rank: int
    pp_rank: int
    tp_rank: int
    node: str
    node_rank: int
    local_rank: int
    gpu_id: int | None
    gpu_device: str | None
    layers: tuple[int, int] | None
    state: RankState
    # The rest is known once the rank has reported.
    pid: int | None = None
    heartbeat_age_s: float | None = None
    progress: float | None = None  # through its start-up phase, from 0 to 1
    steps: int = 0
    graph_steps: int = 0
    step_s: float = 0.0  # that those took together
    slowdown: float | None = None  # its time for the same work as its peers, over theirs
    step_age_s: float | None = None
    collective: str | None = None
    cpu_percent: float | None = None
    memory_bytes: int | None = None
    gpu: GpuReading | None = None
    weight_bytes: int | None = None
    kv_bytes: int | None = None
    attention_backend: str | None = None
    graph_batch_sizes: tuple[int, ...] = ()
    transports: tuple[str, ...] = ()
    mapped: bool = False  # its weights were resident, so it read no checkpoint
    spare_pid: int | None = None  # of the process that waits to take its place
    replica: int = 0  # its replica's `id`
    version: str | None = None  # of muster


class ReplicaStatus(msgspec.Struct, frozen=True, kw_only=True):
    dp_rank: int
    state: State
    restarts: int
    requests: int
    kv_tokens: int
    kv_tokens_used: int
    id: int = 0  # unlike dp_rank, it stays when other replicas come and go
    revision: int = 1
    role: str = "main"  # its pool's; or "prefill"


class ProcessStatus(msgspec.Struct, frozen=True, kw_only=True):
    pid: int | None  # None until it has started
    node: str
    version: str | None = None  # of muster


class FrontStatus(ProcessStatus, frozen=True, kw_only=True):
    url: str | None


class Speculation(msgspec.Struct, frozen=True):
    """In tokens."""

    drafted: int = 0
    accepted: int = 0

    def __add__(self, other: "Speculation") -> "Speculation":
        return Speculation(self.drafted + other.drafted, self.accepted + other.accepted)


class CacheTotals(msgspec.Struct, frozen=True):
    """Where requests' tokens came from, each time that one began or was resumed."""

    device_tokens: int = 0
    host_tokens: int = 0
    remote_tokens: int = 0
    computed_tokens: int = 0


class LoadSample(msgspec.Struct, frozen=True, kw_only=True):
    time: float
    requests: int  # the most that were open since the sample before
    tokens_per_s: float
    replicas: int  # that served


class Status(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    name: str
    model: str
    state: State
    detail: str  # what the state means now, in a sentence
    uptime_s: float
    restarts: int
    running: int
    waiting: int
    generated_tokens: int
    tokens_per_s: float  # over the last few seconds
    replicas: tuple[ReplicaStatus, ...]
    ranks: tuple[RankStatus, ...]
    faults: tuple[Fault, ...]  # the most recent, oldest first
    events: tuple[Event, ...]  # likewise
    kind: Kind = "launch"
    speculation: Speculation = Speculation()
    cache: CacheTotals = CacheTotals()
    history: tuple[LoadSample, ...] = ()  # oldest first
    revision: int = 1
    controller: ProcessStatus | None = None
    agents: tuple[ProcessStatus, ...] = ()
    fronts: tuple[FrontStatus, ...] = ()
    change: str | None = None  # a sentence about the change under way, or the last one that failed
    drained: tuple[str, ...] = ()  # the names of the nodes that take no replica
    weights_version: int = 0  # counts the updates in place
    version: str | None = None  # of muster, which all its processes are to run
    exit_status: int | None = None  # of a run's program, once the run has ended
    owner: str | None = None
    team: str | None = None
    engine: str | None = None  # as --engine names it; None for a run
    unwell: tuple[Unwell, ...] = ()  # the retired and suspect GPUs and nodes of its cluster
    incidents: tuple[Incident, ...] = ()  # the latest on its nodes, oldest first
