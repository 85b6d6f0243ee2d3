"""One start of a replica, as a front uses it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from muster.front.router.request import Request
from muster.protocol.fronts import Route
from muster.protocol.inbox import ToLead


@dataclass(eq=False)
class Link:
    route: Route
    send: Callable[[ToLead], None]
    heard_at: float  # its last tokens, or when it last got work while it had none
    requests: dict[int, Request] = field(default_factory=dict)  # by ticket
    tokens: int = 0  # that those requests hold
    turn: int = -1  # grows with each request that is sent anywhere
    usable: bool = True  # not while its connection is broken, or while it is stalled with no controller to judge it
