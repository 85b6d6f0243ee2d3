"""What crosses between a controller and a front, by way of the front's agent. Loads without the HTTP stack."""

import hashlib
import itertools
import operator
from array import array
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec

from muster.configs.health import HealthSettings
from muster.configs.model import ModelSettings
from muster.configs.server import ServerSettings
from muster.configs.workload import WorkloadSettings
from muster.protocol.edits import Edit
from muster.protocol.keys import ChangedKey, Usage
from muster.protocol.records import Sibling
from muster.protocol.requests import Image, Message
from muster.protocol.spec import Content
from muster.protocol.status import State, Status, StoredError
from muster.protocol.wire import Endpoint
from muster.version import __version__

BackendKind = Literal["lead", "http"]
Spent = tuple[int, int]  # requests and tokens, of a key's limits

NO_MODEL = 0
LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class FrontSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # that its agent knows it by
    agent: Endpoint
    server: ServerSettings  # with the API key
    health: HealthSettings
    token: str  # admits the Python API
    tick_s: float
    shares_port: bool = False


class Start(NamedTuple):
    """One start of a replica."""

    replica: int
    attempt: int


class Route(msgspec.Struct, frozen=True, kw_only=True):
    """A replica that serves."""

    start: Start
    model: int  # a `Model.number`
    backend: BackendKind = "lead"
    inbox: Endpoint  # a lead rank's, or another engine's URL
    max_request_tokens: int
    width: int  # requests that it runs at once
    leaving: bool = False  # it takes only what no other replica can
    nodes: tuple[str, ...] = ()  # if they keep a host tier for it
    prefills: bool = False  # it is of the prefill pool
    slowdown: float = 1.0  # of its slowest rank, if that is a straggler
    epoch: str = ""  # as in `WeightSet`


class Model(msgspec.Struct, frozen=True, kw_only=True):
    """One set of weights with its tokenizer and template. A request stays with the one that admitted it."""

    number: int
    content: Content
    settings: ModelSettings
    server: ServerSettings
    workload: WorkloadSettings = WorkloadSettings()

    @property
    def names(self) -> tuple[str, ...]:
        """That requests may use. A command that was given no MODEL may have none."""
        source = self.content.source
        return self.server.names_for(self.settings.model or (source.name if source else None))


class RoutingTable(Message, frozen=True, kw_only=True):
    version: int
    state: State = "starting"
    health: dict[str, str | int | None] = {}  # more for the body of /health
    models: list[Model] = []  # the last is the one that the deployment is moving to
    routes: list[Route] = []
    canaries: list[Route] = []  # new replicas, to be tried before they get requests
    crashes: list[tuple[Start, str]] = []  # the latest starts that a request may have ended, each with its fault
    quarantine: list[bytes] = []  # the fingerprints of prompts that have crashed a replica alone
    capacity: int = 0  # requests that would run at once if every replica served
    max_queued: int = 0
    by_prefix: bool = False  # how requests are routed
    has_served: bool = False
    urgent: bool = False  # whether a change of load is to be reported at once
    pause: str | None = None  # new requests wait: at a maintenance's stage, or "paused". At "cutting", open ones fail.
    asleep: bool = False  # or soon will be
    idle: bool = False  # it has scaled to zero, and the next request starts a replica
    hold_s: float | None = None  # while it is pending: how long a request may wait
    steerable: bool = False  # whether the routes for sleep and new weights are on
    weight_version: str = ""  # the label of the weights that serve
    outcomes: dict[str, StoredError | None] = {}  # of the fronts' edits, by their ids
    refusal: str | None = None  # why new requests are not taken
    ending: bool = False  # open requests fail too
    head: str | None = None  # the address of Ray's head, on a cluster
    on_port: tuple[Sibling, ...] = ()  # this deployment and those that share its port, once they are known
    keys: bytes = b""  # the named `Key`s that it admits, as a MessagePack list, which is read only when it changes
    own_key: ChangedKey | None = None
    tiers: dict[str, Endpoint] = {}  # the host tiers that answer, by node


class Load(msgspec.Struct, frozen=True):
    """Of one front, or of several added up."""

    open: dict[int, int] = {}  # requests, by model; NO_MODEL has those that wait for any
    requests: dict[int, int] = {}  # those of them that are on a replica, by replica
    tokens: dict[int, int] = {}  # that these hold, by replica
    attended: dict[int, int] = {}  # HTTP requests that have not had their last byte, by model
    advances: dict[int, int] = {}  # a count of the signs that requests get on, by replica of another engine
    longest: dict[int, int] = {}  # the most tokens that an open request may come to, by model
    by_key: dict[str, int] = {}  # the open requests again, by the name of their key
    calls: dict[str, int] = {}  # open HTTP requests, of the keys that have a limit on those

    @staticmethod
    def total(loads: Iterable["Load"]) -> "Load":
        total = Load()
        for load in loads:
            for sums, counts in zip(msgspec.structs.astuple(total), msgspec.structs.astuple(load), strict=True):
                join = max if sums is total.longest else operator.add
                for key, count in counts.items():
                    sums[key] = join(sums.get(key, 0), count)
        return total


class Totals(msgspec.Struct):
    """What has passed through one front, or through several."""

    counts: dict[str, float] = {}
    histograms: dict[str, list[float]] = {}  # a count for each bucket and for all beyond, then the sum

    def __add__(self, other: "Totals") -> "Totals":
        counts = {name: self.counts.get(name, 0) + other.counts.get(name, 0) for name in self.counts | other.counts}
        histograms = {
            name: list(
                map(sum, itertools.zip_longest(*(each.histograms.get(name, ()) for each in (self, other)), fillvalue=0))
            )
            for name in self.histograms | other.histograms
        }
        return Totals(counts, histograms)


class PoisonPrompt(NamedTuple):
    fingerprint: bytes
    starts: list[Start]  # that it ended


class Placed(NamedTuple):
    """A prompt that has been sent to a replica."""

    start: Start
    keys: list[int]  # of its blocks


class UsageReport(NamedTuple):
    """A front numbers the changes to its usage, and repeats each until the controller has it."""

    source: str = ""  # tells this front from any other that there has been
    after: int = 0
    up_to: int = 0
    by_key: dict[str, Usage] = {}  # its sums for the keys that changed between those two


class Note(NamedTuple):
    level: int  # as in `logging`
    text: str


# Controller to front.


class Pulse(Message, frozen=True):
    """Sent each tick, and when the other fronts' load changes."""

    others: Load
    question: int  # the front beats at once if this is new
    usage_heard: int = 0  # the front's last change up to which the controller has all


class Snapshot(Message, frozen=True):
    question: int  # the front's own
    status: Status
    others: Totals  # of all other fronts, past and present
    usage: dict[str, Usage] = {}  # of all fronts, by key


class PlacedElsewhere(Message, frozen=True):
    """From another front's beat."""

    prompts: list[Placed]


class SpentElsewhere(Message, frozen=True):
    """From another front's beat."""

    by_key: dict[str, Spent]


class AbortRequests(Message, frozen=True):
    """From another front's beat, as for `Router.abort`."""

    prefixes: list[str]


class Retire(Message, frozen=True):
    """Another front has taken its place. It accepts no more connections, and ends when its own have closed."""


ToFront = RoutingTable | Pulse | Snapshot | PlacedElsewhere | SpentElsewhere | AbortRequests | Retire


# Front to controller.


class FrontBeat(Message, frozen=True, kw_only=True):
    table: int = 0  # the version that it has
    models: list[int] = []  # that it has loaded
    failures: dict[int, StoredError] = {}  # models that it cannot load
    load: Load = msgspec.field(default_factory=Load)
    totals: Totals = msgspec.field(default_factory=Totals)
    tokens_per_s: float = 0.0
    convictions: list[PoisonPrompt] = []  # until they are in the table's quarantine
    probed: list[Start] = []  # canaries that have answered
    answered: int = 0  # the controller's latest question
    question: int = 0  # a new one asks for a snapshot
    private_port: int | None = None  # beside a shared one
    passing_on: int = 0  # siblings' requests
    edits: list[Edit] = []  # until the table has their outcomes
    # Since its last beat:
    notes: list[Note] = []
    placed: list[Placed] = []
    aborts: list[str] = []
    requests: list[str] = []  # lines for the request log
    version: str = __version__
    spent: dict[str, Spent] = {}  # since its last beat
    usage: UsageReport = UsageReport()


def fingerprint(prompt: Sequence[int], images: Sequence[Image] = ()) -> bytes:
    content = array("q", prompt).tobytes() + b"".join(image.digest for image in images)
    return hashlib.blake2b(content, digest_size=16).digest()
