"""What crosses between a controller and an agent. Each side repeats its whole state, so either can be replaced."""

import os
from collections.abc import Mapping
from typing import Literal, NamedTuple

import msgspec

from muster.protocol.blocks import HostCache
from muster.protocol.health import NodeWatch
from muster.protocol.requests import Message
from muster.protocol.wire import Endpoint, Keys
from muster.system.processes import Activity, ProcessId
from muster.version import __version__

AGENT = "agent"  # the key of the port at which other nodes reach it, and the name on its own output
CONTROLLER = "controller"  # the process that an agent starts unasked
# Exit statuses of a detached controller.
DEPLOYMENT_IS_OVER, ANOTHER_IS_IN_CHARGE = 3, 4

Term = int  # counts the takeovers by a controller on another node; agents obey the highest
Stream = Literal["stdout", "stderr"]
Variables = list[tuple[bytes, bytes]]  # bytes, since neither variables nor arguments need be valid text


def as_variables(environment: Mapping[str, str]) -> Variables:
    return [(os.fsencode(name), os.fsencode(value)) for name, value in environment.items()]


def as_text(variables: Variables) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in variables}


class Process(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # never used twice in a deployment
    module: str | None = None  # one of muster's own, run by the node's Python
    arguments: list[bytes] = []  # or else a program
    defaults: Variables = []  # for what the node does not set
    environment: Variables = []  # on top of the node's
    folder: str | None = None  # to run in, if the node has it
    spec: bytes = b""  # its standard input
    listener: str | None = None  # the key of a port that it inherits
    beat_s: float | None = None  # how often it posts; one that is overdue is looked at
    lossless: bool = False  # its two streams stay apart, and it waits for their reader
    needs_sigterm: bool = False  # in a Slurm job, the others have it blocked
    grace_s: float = 2  # from its first signal until it is killed
    lease_s: float | None = None  # it is killed when an attached controller has been silent for this long
    shard: str | None = None  # whose spare it may be run in
    patience_s: float | None = None  # its progress is looked at, often enough to tell a standstill of this length


class Port(msgspec.Struct, frozen=True):
    key: str
    host: str = ""
    number: int = 0
    listen: bool = False  # otherwise it is only held
    shared_in: str | None = None  # with the other deployments that have this as their `Record.applied_to`


class Orders(msgspec.Struct, frozen=True, kw_only=True):
    """All that an agent is told at its start."""

    socket: str  # where its processes, and a controller on its machine, reach it
    keys: Keys
    tick_s: float  # between its reports
    environment: Variables = []  # the node's
    from_ray: bool = False
    owner: ProcessId | None = None  # of an attached deployment: it ends soon after this process
    # Of a detached deployment:
    controller: Process | None = None  # to start when none is heard
    first: bool = False  # whether to start that at once
    record: str | None = None  # the file in which to keep the deployment's record


class AgentAddress(msgspec.Struct, frozen=True):
    endpoint: Endpoint
    watchdog: ProcessId


# Controller to agent.


class Assignment(Message, frozen=True):
    """A process, a port, a shard or a cache that is not named here is ended."""

    term: Term
    signals: dict[str, int]  # by process: the latest signal that it is to have had, or 0
    ports: list[Port]
    received: int  # the last `AgentReport.batch` that has been dealt with
    shards: dict[str, bool] = {}  # each with whether to start a spare for it now
    warnings: dict[str, dict[int, int]] = {}  # by process and signal: how many it is to have had
    cache: HostCache | None = None


class Start(Message, frozen=True):
    term: Term
    process: Process


class Mail(Message, frozen=True):
    term: Term
    process: str
    payload: bytes


class Keep(Message, frozen=True):
    term: Term
    record: bytes
    is_on_disk: bool = False  # the controller shares its machine, and writes the file itself


class End(Message, frozen=True):
    term: Term | None  # None comes from `muster stop`, when no controller answers
    record: bytes | None = None  # the last; empty if the deployment only leaves this node


class Renew(Message, frozen=True):
    """The watchdog is to become the version that is installed. All that it runs and holds stays."""

    term: Term


ToAgent = Assignment | Start | Mail | Keep | Renew | End


# Agent to controller.


class Exit(msgspec.Struct, frozen=True):
    status: int  # minus the signal's number, if one killed it
    at: float  # on its node's monotonic clock
    told_to_stop: bool = False
    out_of_memory: bool = False  # the kernel killed a process for memory at that moment
    trouble: str | None = None  # the cause, where it is not the process's own doing


class Standstill(msgspec.Struct, frozen=True):
    seconds: float
    stack: str | None = None  # of its main thread
    spins: bool = False  # it keeps a core busy, at one place and beside an idle GPU


class ProcessReport(msgspec.Struct, frozen=True):
    pid: int | None
    exit: Exit | None = None
    gone: bool = False  # nothing is left: no descendant, and no output to send
    silence_s: float = 0.0  # since its last post
    activity: Activity | None = None  # while it is overdue
    spare_pid: int | None = None
    standstill: Standstill | None = None  # once that has lasted half of its `patience_s`


class Output(NamedTuple):
    process: str
    stream: Stream
    data: bytes


class AgentReport(Message, frozen=True):
    term: Term
    pid: int
    now: float  # the clock of the exits
    processes: dict[str, ProcessReport]
    ports: dict[str, int | str]  # each one's number, or why it cannot be had
    batch: int  # names the latest output; no more is sent until that has been received
    output: list[Output]
    version: str = __version__
    installed: str | None = __version__  # that a process would have which was started there now
    watch: NodeWatch | None = None  # once it has run something on a GPU


class Posts(Message, frozen=True):
    posts: list[tuple[str, bytes]]


class Ended(Message, frozen=True):
    pass


FromAgent = AgentReport | Posts | Ended
