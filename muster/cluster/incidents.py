"""Where a cluster's history of incidents is kept: in its head's store, with a copy on each controller's disk.

An incident is an entry of its own that never changes, so any two copies are joined by taking all entries of both.
"""

import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

import msgspec

from muster.cluster.history import in_order, outdated
from muster.cluster.ray_internals import Store
from muster.errors import ClusterError
from muster.protocol.health import Incident
from muster.system.paths import private_folder, state_folder, write_private

if TYPE_CHECKING:
    from muster.cluster.nodes import Cluster

log = logging.getLogger(__name__)

_NAMESPACE = b"muster.incidents"
_OWN = "own"  # the one history of all Rays that muster starts itself
_ANSWER_S = 3


class Entries(Protocol):
    def starting_with(self) -> list[str]: ...

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...

    def delete(self, key: str) -> None: ...


class _Folder:
    """One that cannot be read counts as empty."""

    def __init__(self, name: str) -> None:
        self._path = state_folder() / "health" / name

    def starting_with(self) -> list[str]:
        with contextlib.suppress(OSError):
            return [path.stem for path in self._path.glob("*.json")]
        return []

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return (self._path / f"{key}.json").read_bytes()
        return None

    def put(self, key: str, value: bytes) -> None:
        try:
            write_private(private_folder(self._path) / f"{key}.json", value)
        except OSError as error:
            raise ClusterError(f"cannot write to {self._path}: {error.strerror}") from None

    def delete(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self._path / f"{key}.json").unlink()


class IncidentLog:
    """Its methods raise ClusterError if the copy that decides cannot be reached."""

    def __init__(self, name: str = _OWN, store: Entries | None = None) -> None:
        """Without a store, the disk decides."""
        self._copies: list[Entries] = [_Folder(name)] if store is None else [store, _Folder(name)]
        self._known: dict[str, Incident | None] = {}  # None is an entry that is damaged
        self._reading = threading.Lock()

    @classmethod
    def of(cls, cluster: "Cluster") -> "IncidentLog":
        from muster.cluster.scale_up import is_shared  # imports Ray

        store = None if cluster.private else Store(_NAMESPACE, timeout_s=_ANSWER_S)
        return cls(cluster.address if is_shared(cluster) else _OWN, store)

    def read(self) -> tuple[Incident, ...]:
        """Oldest first. It also brings each copy up to date, as after a reboot of the head."""
        with self._reading:
            return self._join()

    def add(self, incidents: Iterable[Incident]) -> None:
        for incident in incidents:
            data = msgspec.json.encode(incident)
            self._copies[0].put(hashlib.sha256(data).hexdigest()[:24], data)
        self.read()

    def _join(self) -> tuple[Incident, ...]:
        listings = [(copy, set(copy.starting_with())) for copy in self._copies]
        for copy, keys in listings:
            for key in keys - self._known.keys():
                if (data := copy.get(key)) is not None:
                    self._known[key] = _decode(data, key)
        listed = {key for _, keys in listings for key in keys}
        found = {key: incident for key, incident in self._known.items() if incident and key in listed}
        keys_of = {incident: key for key, incident in found.items()}
        for key in [keys_of[incident] for incident in outdated(keys_of, time.time())]:
            del found[key], self._known[key]
            for copy in self._copies:
                copy.delete(key)
        for copy, keys in listings:
            for key in found.keys() - keys:
                with contextlib.suppress(ClusterError):  # a full disk must not hide what is known
                    copy.put(key, msgspec.json.encode(found[key]))
        return tuple(in_order(found.values()))


def _decode(data: bytes, key: str) -> Incident | None:
    try:
        return msgspec.json.decode(data, type=Incident)
    except (msgspec.DecodeError, UnicodeError):
        log.warning("The incident %s is damaged, and is skipped", key)
        return None
