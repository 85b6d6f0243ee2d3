"""The changes that a round makes to a deployment, and what each must lead to. None alters a token."""

import itertools
import random
import time
from typing import Literal

import msgspec

from muster.errors import DeploymentError, MusterError
from muster.launcher.api.deployment import Deployment
from muster.launcher.api.drain import drain, undrain
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.status import Status

ChangeKind = Literal["scale", "update", "failed update", "rollback", "drain", "undrain"]
# In this order, there is a revision to go back to, and no new replica is needed while a node is drained.
CHANGES: tuple[ChangeKind, ...] = ("update", "scale", "failed update", "rollback", "drain", "undrain")

_TOO_SHORT_S = 0.01  # for any start


class Change(msgspec.Struct, frozen=True, kw_only=True):
    kind: ChangeKind
    overlapped: bool
    seconds: float
    problem: str | None  # unless it led to what it must


class _OneDeployment(LocalRegistry):
    """So that a drain leaves this machine's other deployments alone."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def names(self) -> list[str]:
        return [self._name]


class Operator:
    def __init__(self, deployment: Deployment, rng: random.Random) -> None:
        self._deployment, self._registry, self._rng = deployment, _OneDeployment(deployment.name), rng
        status = deployment.status()
        self._home_size = self._size = len(status.replicas)
        self._revision = self._previous = status.revision
        self._widths = itertools.cycle(range(257, 300))
        self._drained: str | None = None

    def make(self, kind: ChangeKind, before: Status, *, overlapped: bool) -> Change:
        began = time.monotonic()
        try:
            self._make(kind, before)
            problem = self._mismatch(self._deployment.status())
        except MusterError as error:
            problem = str(error)
        return Change(kind=kind, overlapped=overlapped, seconds=round(time.monotonic() - began, 3), problem=problem)

    def restore(self) -> None:
        """Goes back to its first nodes and number of replicas, and to a controller that holds what planning needs."""
        self._undrain()
        self._update_in_vain()
        if self._size != self._home_size:
            self._scale(self._home_size)

    def _make(self, kind: ChangeKind, before: Status) -> None:
        match kind:
            case "scale":
                near = range(max(1, self._home_size - 1), self._home_size + 2)
                self._scale(self._rng.choice([size for size in near if size != self._size]))
            case "update":
                self._deployment.update(max_running_requests=next(self._widths))
                self._previous, self._revision = self._revision, self._deployment.status().revision
                if self._revision == self._previous:
                    raise DeploymentError("it made no new revision")
            case "failed update":
                self._update_in_vain()
            case "rollback":
                self._deployment.rollback()
                self._previous, self._revision = self._revision, self._previous
            case "drain":
                self._drain(self._rng.choice(before.ranks).node, has_room=len(before.agents) > 1)
            case "undrain":
                self._undrain()

    def _scale(self, size: int) -> None:
        self._deployment.scale(size)
        self._size = size

    def _update_in_vain(self) -> None:
        try:
            self._deployment.update(load_timeout=_TOO_SHORT_S)
        except DeploymentError:
            return
        raise DeploymentError("it did not fail")

    def _drain(self, node: str, *, has_room: bool) -> None:
        """Without another node, the replicas must serve on."""
        self._drained = node
        try:
            drain(self._registry, node)
        except DeploymentError:
            if has_room:
                raise
        if has_room == any(rank.node == node for rank in self._deployment.status().ranks):
            raise DeploymentError(f"{node} {'still has' if has_room else 'has lost its'} ranks")

    def _undrain(self) -> None:
        node, self._drained = self._drained, None
        if node is not None:
            undrain(self._registry, node)

    def _mismatch(self, status: Status) -> str | None:
        """After an undrain, there may be one more while replicas spread out."""
        revisions = [each.revision for each in status.replicas if each.state not in ("starting", "draining")]
        if revisions != [self._revision] * self._size:
            return f"the replicas have the revisions {revisions}, not {self._size} of revision {self._revision}"
        return None
