"""What a lead and its ranks say about the host tier. A copy takes its turn among the steps, and runs beside them."""

from enum import IntEnum
from typing import Literal

from muster.protocol.requests import Message
from muster.protocol.wire import Endpoint
from muster.topology.caches import Kind


class Tier(IntEnum):
    """Where a rank has found its share of a block. For a replica, the least of its ranks' counts."""

    NONE = 0
    REMOTE = 1
    HOST = 2


class Copy(Message, frozen=True):
    """For the ranks of one attention group. The lead keeps its slots from other use until all have answered.

    `find` moves nothing. `load` takes the keys in order, until one is missing or it has become too slow.
    `save` answers NONE for the keys that it has had no time for.
    """

    group: int
    number: int
    verb: Literal["find", "load", "save"]
    kind: Kind
    keys: list[bytes]
    slots: list[int]  # a page, or for a state a row, for each key
    peers: tuple[Endpoint, ...] = ()  # other nodes' tiers, to try after the rank's own
    worth_s: float = 0.0  # what computing one of the blocks would take


class Copied(Message, frozen=True):
    group: int
    number: int
    tiers: bytes  # a `Tier` for each key
