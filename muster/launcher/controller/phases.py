"""The phases of a deployment and of a replica, and which may follow which."""

from enum import StrEnum, auto


class DeploymentPhase(StrEnum):
    STARTING = auto()
    RUNNING = auto()  # it has served, whether or not a replica does now
    DRAINING = auto()  # it was told to stop, and open requests may finish
    CLEARING = auto()  # its replicas' processes are being ended
    ENDED = auto()

    def to(self, following: "DeploymentPhase") -> "DeploymentPhase":
        assert following in _AFTER_DEPLOYMENT[self], f"a deployment cannot go from {self} to {following}"
        return following

    @property
    def is_ending(self) -> bool:
        """Open requests are no longer waited for."""
        return self in (DeploymentPhase.CLEARING, DeploymentPhase.ENDED)


class ReplicaPhase(StrEnum):
    RESERVED = auto()  # it has hardware, which no other controller would know of yet
    PLACED = auto()
    MOVING = auto()  # it looks for other hardware
    STARTING = auto()
    SERVING = auto()
    CLEARING = auto()  # its processes are being ended
    DONE = auto()  # its program has succeeded
    GIVEN_UP = auto()

    def to(self, following: "ReplicaPhase") -> "ReplicaPhase":
        assert following in _AFTER_REPLICA[self], f"a replica cannot go from {self} to {following}"
        return following


_D, _R = DeploymentPhase, ReplicaPhase
_AFTER_DEPLOYMENT = {
    _D.STARTING: {_D.RUNNING, _D.DRAINING, _D.CLEARING},
    _D.RUNNING: {_D.DRAINING, _D.CLEARING},
    _D.DRAINING: {_D.CLEARING},
    _D.CLEARING: {_D.ENDED},
    _D.ENDED: set(),
}
_AFTER_REPLICA = {
    _R.RESERVED: {_R.PLACED},
    _R.PLACED: {_R.STARTING, _R.MOVING, _R.GIVEN_UP},
    _R.MOVING: {_R.RESERVED, _R.PLACED},
    _R.STARTING: {_R.SERVING, _R.CLEARING, _R.DONE},
    _R.SERVING: {_R.CLEARING, _R.DONE},
    _R.CLEARING: {_R.PLACED},
    _R.DONE: set(),
    _R.GIVEN_UP: set(),
}

RUNNING = frozenset({_R.STARTING, _R.SERVING})
WITH_PROCESSES = RUNNING | {_R.CLEARING}
