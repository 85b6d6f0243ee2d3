"""What a deployment's record tells the others on its cluster of the GPUs that it holds, offers and waits for."""

import enum

import msgspec

Gpus = tuple[tuple[str, str], ...]  # each one's node and device


class Loss(enum.IntEnum):
    """What it costs a deployment to give some GPUs up."""

    NONE = 0  # their replica is leaving anyway
    SPARE = 1  # it goes on with fewer replicas or ranks
    VITAL = 2


class Offer(msgspec.Struct, frozen=True):
    """GPUs that a higher priority may have. They are given up together."""

    gpus: Gpus
    loss: Loss


class Want(msgspec.Struct, frozen=True, kw_only=True):
    """The last search for GPUs, which failed."""

    at: float  # since the epoch
    free: dict[str, int]  # by node: this much was not enough
    quota_left: int | None  # nor this, of its team's
    takes: Gpus = ()  # it will fit once these are free, so their holders are to give them up
    gpus: int = 0  # how many it will hold of those


class Share(msgspec.Struct, frozen=True, kw_only=True):
    team: str | None = None
    priority: int = 0
    held: Gpus = ()
    offers: tuple[Offer, ...] = ()
    leave_s: float = 0.0  # the most that it needs to give an offer up
    want: Want | None = None


class Quota(msgspec.Struct, frozen=True, kw_only=True):
    """A team's row in the cluster's registry. A stored format: fields may be added, with defaults."""

    gpus: int | None = None  # one that is removed stays, so that no older copy brings it back
    changed: float = 0.0  # since the epoch; of two copies, the later counts
    changed_by: str | None = None
