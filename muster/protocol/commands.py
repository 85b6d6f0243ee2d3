"""What commands ask a controller, and what it answers. Each question names the type of its answer."""

from typing import Generic, TypeVar

import msgspec

from muster.protocol.edits import Outcome
from muster.protocol.keys import Usage
from muster.protocol.records import LogLine
from muster.protocol.spec import Change, Spec
from muster.protocol.status import Status, StoredError
from muster.topology.plan import Plan

PAGE_LINES = 2000

A = TypeVar("A")


class _Tagged(msgspec.Struct, frozen=True, tag=True):
    pass


class Condition(_Tagged, frozen=True):
    status: Status
    error: StoredError | None  # why the deployment has failed


class Progress(_Tagged, frozen=True):
    status: Status
    error: StoredError | None
    spec: Spec
    stored: tuple[Change, ...] | None  # its changes as the record has them; None until a new controller has written one
    unstored: str | None  # why the record cannot be written now
    nodes: tuple[str, ...]  # that can be drained or undrained
    obstacle: StoredError | None  # what keeps a replica from being moved


class Lines(_Tagged, frozen=True):
    lines: tuple[LogLine, ...]  # at most PAGE_LINES


class Access(_Tagged, frozen=True):
    """For the Python API."""

    plan: Plan | None
    token: str  # for the fronts


class Stopping(_Tagged, frozen=True):
    drain_timeout_s: float


class KeysTaken(_Tagged, frozen=True):
    trouble: str | None = None  # why its fronts or its record may lack the registry's keys
    cluster: str | None = None  # the address of the one whose keys it admits; None for those of its machine
    has_own_key: bool = False


class Used(_Tagged, frozen=True):
    by_key: dict[str, Usage]


class Ask(_Tagged, Generic[A], frozen=True):
    pass


class AskStatus(Ask[Condition], frozen=True):
    pass


class AskProgress(Ask[Progress], frozen=True):
    pass


class AskLines(Ask[Lines], frozen=True):
    after: int  # a line's number


class AskAccess(Ask[Access], frozen=True):
    pass


class AskToStop(Ask[Stopping], frozen=True):
    drain: bool = True
    by: str | None = None  # a user


class AskToEdit(Ask[Outcome], frozen=True):
    """Asked again until the edit is over."""

    edit: bytes  # as JSON, so that a controller can say which setting it does not know


class AskToTakeKeys(Ask[KeysTaken], frozen=True):
    """From the registry, now."""


class AskUsage(Ask[Used], frozen=True):
    pass


Question = AskStatus | AskProgress | AskLines | AskAccess | AskToStop | AskToEdit | AskToTakeKeys | AskUsage
Answer = Condition | Progress | Lines | Access | Stopping | Outcome | KeysTaken | Used
