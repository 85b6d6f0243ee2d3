"""What commands say to a deployment, and what it answers.

A deployment may outlive an upgrade of muster, so these keep their names, and gain fields only at the end.
"""

from muster.launcher.registry.records import LogLine
from muster.launcher.status import Status, StoredError
from muster.topology.plan import Plan
from muster.workers.messages import Message

PAGE_LINES = 2000


class AskStatus(Message, frozen=True):
    pass


class AskLines(Message, frozen=True):
    after: int  # a line's number


class AskToStop(Message, frozen=True):
    drain: bool = True


class AskAccess(Message, frozen=True):
    """For the Python API."""


class Answer(Message, frozen=True):
    """Holds what was asked for."""

    status: Status | None = None
    lines: tuple[LogLine, ...] = ()  # at most PAGE_LINES
    drain_timeout_s: float = 0
    error: StoredError | None = None  # with a status: why the deployment has failed
    plan: Plan | None = None
    token: str = ""  # for the fronts


Question = AskStatus | AskLines | AskToStop | AskAccess
