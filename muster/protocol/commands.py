"""What commands say to a deployment, and what it answers.

A deployment may outlive an upgrade of muster, so these keep their names, and gain fields only at the end.
"""

import msgspec

from muster.configs.settings import Settings
from muster.configs.source import ModelSource
from muster.protocol.directives import Place, WeightOp
from muster.protocol.records import LogLine
from muster.protocol.requests import Message
from muster.protocol.spec import Change, Spec
from muster.protocol.status import Status, StoredError
from muster.topology.plan import Plan

PAGE_LINES = 2000


class AskStatus(Message, frozen=True):
    pass


class AskLines(Message, frozen=True):
    after: int  # a line's number


class AskToStop(Message, frozen=True):
    drain: bool = True


class AskAccess(Message, frozen=True):
    """For the Python API."""


class InPlace(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Asks for a `Chore`. What is None stays as it is, so with nothing given it only empties the prefix cache."""

    weights: Place | None = None
    cache: bool | None = None
    paused: bool | None = None
    weight_op: WeightOp | None = None


class Edit(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: str  # so that it is made once, however often it is asked for
    replicas: int | None = None
    rollback: bool = False
    in_place: InPlace | None = None
    settings: Settings | None = None
    # With settings:
    source: ModelSource | None = None
    files: str = ""
    base: int | None = None  # the generation of the spec that they were made from
    keeps_key: bool = False  # they lack the API key, as the spec does
    dry_run: bool = False  # it is checked and described, and not made


class AskToChange(Message, frozen=True):
    edit: bytes  # as JSON, so that a controller can say which setting it does not know


class AskToDrain(Message, frozen=True):
    node: str
    drained: bool


class AskProgress(Message, frozen=True):
    pass


class Answer(Message, frozen=True):
    """Holds what was asked for."""

    status: Status | None = None
    lines: tuple[LogLine, ...] = ()  # at most PAGE_LINES
    drain_timeout_s: float = 0
    error: StoredError | None = None  # why it has refused, or why the deployment has failed
    plan: Plan | None = None
    token: str = ""  # for the fronts
    change: Change | None = None
    nodes: tuple[str, ...] = ()  # that can be drained or undrained
    # Progress, with a status:
    spec: Spec | None = None
    source: ModelSource | None = None
    obstacle: StoredError | None = None  # what keeps a replica from being moved


Question = AskStatus | AskLines | AskToStop | AskAccess | AskToChange | AskToDrain | AskProgress
