"""A cluster's history of incidents: a table in its head's store, with a copy on the disk of each controller's machine.

An incident never changes, so two copies are joined by taking the rows of both.
"""

import contextlib
import hashlib
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from muster.cluster.history import in_order, outdated, retired_keys, unwell
from muster.cluster.placement import GpuKey
from muster.errors import ClusterError
from muster.launcher.registry.tables import Table, open_table
from muster.protocol.health import Incident

if TYPE_CHECKING:
    from muster.cluster.nodes import Cluster

_NAME = "incidents"

Rows = dict[str, Incident]


class IncidentLog:
    def __init__(self, head: str | None = None, shared: Table[Incident] | None = None) -> None:
        """`head` is the address of a shared cluster. All Rays that muster starts have one history."""
        on_disk = open_table(f"{_NAME}-{head}" if head else _NAME, Incident, on_a_cluster=False)
        self._copies = [on_disk] if shared is None else [shared, on_disk]
        self._known: Rows = {}

    @classmethod
    def of(cls, cluster: "Cluster") -> "IncidentLog":
        from muster.cluster.scale_up import is_shared  # imports Ray

        shared = None if cluster.private else open_table(_NAME, Incident, on_a_cluster=True)
        return cls(cluster.address if is_shared(cluster) else None, shared)

    def read(self) -> tuple[Incident, ...]:
        """Oldest first. It brings each copy up to date, as after a reboot, and passes over one that cannot be used."""
        readable = []
        for copy in self._copies:
            with contextlib.suppress(ClusterError):
                readable.append((copy, rows := copy.read()))
                self._known = self._known | rows
        self._known = known = _pruned(self._known)
        for copy, rows in readable:
            if rows != known:
                with contextlib.suppress(ClusterError):
                    copy.update(lambda rows: _pruned(rows | known))
        return tuple(in_order(known.values()))

    def add(self, incidents: Iterable[Incident]) -> None:
        """Raises ClusterError unless the first copy has them."""
        if new := {hashlib.sha256(msgspec.json.encode(each)).hexdigest()[:16]: each for each in incidents}:
            self._copies[0].update(lambda rows: _pruned(rows | new))
            self.read()


def retired_in(cluster: "Cluster") -> set[GpuKey]:
    return retired_keys(unwell(IncidentLog.of(cluster).read(), {each.name: each.gpus for each in cluster.members()}))


def _pruned(rows: Rows) -> Rows:
    dropped = set(outdated(rows.values(), time.time()))
    return {key: incident for key, incident in rows.items() if incident not in dropped}
