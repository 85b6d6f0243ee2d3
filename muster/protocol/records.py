"""What is kept about a deployment so that other processes can find it, and what any place that keeps it offers."""

import functools
import logging
import time
from typing import NamedTuple, Protocol

import msgspec

from muster.configs.wording import quoted
from muster.protocol.shares import Share
from muster.protocol.status import Kind, Status, StoredError
from muster.protocol.wire import Endpoint
from muster.system.printable import printable

log = logging.getLogger(__name__)

ENDED_KEPT = 20
SCHEMA = 1
_NOTHING = msgspec.Raw(b"null")


class LogLine(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    number: int  # counts up from 1, so that a follower can ask for what is new
    time: float  # when it reached the controller
    rank: int | None  # None is muster itself
    text: str
    request: bool = False  # of the request log, which is bounded apart so that it crowds nothing else out

    def shown(self) -> str:
        source = "request" if self.request else "muster" if self.rank is None else f"rank {self.rank}"
        return f"{time.strftime('%m-%d %H:%M:%S', time.localtime(self.time))} [{source}] {printable(self.text)}\n"


class Sibling(msgspec.Struct, frozen=True, kw_only=True):
    """A deployment as the others on its port know it."""

    name: str
    port: int
    max_body_bytes: int
    models: tuple[str, ...] = ()  # the names that it answers to
    former: tuple[str, ...] = ()  # those of them that only earlier revisions asked for
    serves: bool = False  # it has started, and is not stopping
    fronts: tuple[tuple[str, str], ...] = ()  # each one's hostname and private URL


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A stored format: fields may be added, with defaults. Whoever can read one can stop its deployment."""

    schema: int = SCHEMA
    name: str
    model: str
    url: str  # of the first front, as its own node knows it
    host: str
    pid: int  # of the controller
    started: float  # since the epoch; tells it from a later deployment of the same name
    control: Endpoint = msgspec.field(name="desk")  # the controller's socket, under its first stored name
    job: str | None = None  # the controller's Ray job, in a cluster's records
    final: Status | None = None  # once it has ended in good order
    kind: Kind = "launch"
    error: StoredError | None = None  # why it failed
    remote_control: Endpoint | None = None  # for other machines, where `control` is a Unix socket
    owner: str | None = None  # the user who launched it
    share: Share | None = None  # on a shared cluster, while it holds or wants GPUs
    usage: msgspec.Raw = _NOTHING  # by front, and by key
    # Of one that `muster apply` has made.
    applied_to: str | None = None  # a `Registry.address`
    as_sibling: Sibling | None = None  # unless it took any free port
    siblings: tuple[Sibling, ...] | None = None  # once it has looked for them
    # Of a detached deployment. The last three are for its next controller, and nothing else needs to understand them.
    detached: bool = False
    term: int = 0  # of the controller that wrote it
    version: int = 0  # of several copies with one term, the highest is the newest
    agents: tuple[Endpoint, ...] = ()
    latest: Status | None = None  # without its ranks
    spec: msgspec.Raw = _NOTHING
    state: msgspec.Raw = _NOTHING
    keys: msgspec.Raw = _NOTHING  # a copy of the registry's

    @property
    def id(self) -> str:
        return f"muster/{self.name}/{self.started:.6f}"

    def ended(self, final: Status | None, error: StoredError | None = None) -> "Record":
        cleared = {"agents": (), "latest": None, "share": None, "state": _NOTHING, "keys": _NOTHING}
        return msgspec.structs.replace(self, final=final, error=error, version=self.version + 1, **cleared)


class _Heading(msgspec.Struct):
    """What a record of any schema has."""

    schema: int
    name: str


class Entry(NamedTuple):
    record: Record
    running: bool  # if not, and the record has no final status, it was killed


class Registry(Protocol):
    @property
    def where(self) -> str:
        """As in "no deployment runs ..."."""

    @property
    def address(self) -> str:
        """Tells it from any other."""

    def names(self) -> list[str]: ...

    def find(self, name: str) -> Entry | None: ...

    def kept_lines(self, record: Record) -> list[LogLine]:
        """Its log, as far as that can be read without its controller."""

    def bury(self, final: Record) -> None:
        """Does the last work of a detached deployment whose controller cannot."""


def entries(registry: Registry) -> list[Entry]:
    """Oldest first."""
    return sorted(filter(None, map(registry.find, registry.names())), key=lambda entry: entry.record.started)


def is_wanted(record: Record) -> bool:
    """Whether it is a detached deployment that has served, and that nobody has stopped."""
    if not record.detached or record.final is not None or record.latest is None:
        return False
    return record.latest.state not in ("starting", "draining", "stopped", "failed")


def outdated(registry: Registry) -> list[Record]:
    ended = [entry.record for entry in entries(registry) if not entry.running and not is_wanted(entry.record)]
    return ended[:-ENDED_KEPT]


def decode_record(data: bytes, where: str) -> Record | None:
    """None, with a warning, for one that is damaged or that a newer muster wrote."""
    try:
        if (heading := msgspec.json.decode(data, type=_Heading)).schema <= SCHEMA:
            return msgspec.json.decode(data, type=Record)
        _warn_once(f"{quoted(heading.name)} was launched by a newer muster; upgrade this one to see or stop it")
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        _warn_once(f"The record {where} is damaged, and is skipped")
    return None


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def encode_lines(lines: list[LogLine]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


def decode_lines(data: bytes) -> list[LogLine]:
    """Passes over a line that a kill or a full disk has cut."""
    lines, decode = [], msgspec.json.Decoder(LogLine).decode
    for line in data.splitlines():
        try:
            lines.append(decode(line))
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            continue
    return lines
