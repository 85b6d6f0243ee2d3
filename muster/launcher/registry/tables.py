"""What belongs to a cluster and to no one deployment: a table of named rows, in the head's store.

Without a cluster it is on this machine's disk. Neither can compare and swap, so each change creates the table's next
version, which only one writer can. The highest version counts.
"""

import contextlib
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import msgspec

from muster.errors import ClusterError
from muster.system.paths import private_folder, state_folder, write_private
from muster.system.users import current_user

R = TypeVar("R")

_TRIES = 200


class _Dated(Protocol):
    @property
    def changed(self) -> float: ...


D = TypeVar("D", bound=_Dated)


def dated(new: D, old: D | None) -> D:
    """As this user's change, and later than `old`, whatever the clock of the machine that wrote that."""
    changed = max(time.time(), old.changed + 0.001 if old else 0)
    return msgspec.structs.replace(new, changed=changed, changed_by=current_user())  # type: ignore[type-var]


def merged(rows: Mapping[str, D], copy: Mapping[str, D]) -> dict[str, D]:
    """Of two rows with one name, the later counts. So a copy refills a table that was lost, and undoes nothing."""
    later = {name: row for name, row in copy.items() if name not in rows or row.changed > rows[name].changed}
    return {**rows, **later}


class Versions(Protocol):
    """Each method blocks, and raises ClusterError."""

    def get(self, key: str) -> bytes | None: ...

    def create(self, key: str, value: bytes) -> bool: ...

    def delete(self, key: str) -> None: ...

    def starting_with(self) -> list[str]: ...


class Table(Generic[R]):
    def __init__(self, store: Versions, row: type[R], where: str) -> None:
        self._store, self._where = store, where
        self._decode = msgspec.json.Decoder(dict[str, row]).decode  # type: ignore[valid-type]

    def read(self) -> dict[str, R]:
        return self._newest()[1]

    def update(self, change: Callable[[dict[str, R]], dict[str, R]]) -> dict[str, R]:
        """Returns the rows once `change` leaves them as they are, so it must do no more the second time."""
        for _ in range(_TRIES):
            versions, rows = self._newest()
            if (changed := change(rows)) == rows:
                return rows
            if self._store.create(str(max(versions, default=0) + 1), msgspec.json.encode(changed)):
                for version in versions:
                    self._store.delete(str(version))
        raise ClusterError(f"others changed {self._where} {_TRIES} times while this change was being made")

    def _newest(self) -> tuple[list[int], dict[str, R]]:
        for _ in range(_TRIES):
            if not (versions := [int(key) for key in self._store.starting_with() if key.isdecimal()]):
                return [], {}
            if (data := self._store.get(str(max(versions)))) is not None:  # or else a newer one has replaced it since
                try:
                    return versions, self._decode(data)
                except ValueError as error:
                    raise ClusterError(f"{self._where} is damaged: {error}") from None
        raise ClusterError(f"{self._where} cannot be read")


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, key: str) -> bytes | None:
        try:
            return (self._path / key).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._trouble(error) from None

    def create(self, key: str, value: bytes) -> bool:
        try:
            write_private(private_folder(self._path) / key, value, overwrite=False)
        except FileExistsError:
            return False
        except OSError as error:
            raise self._trouble(error) from None
        return True

    def delete(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self._path / key).unlink()

    def starting_with(self) -> list[str]:
        try:
            return [path.name for path in self._path.iterdir()]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._trouble(error) from None

    def _trouble(self, error: OSError) -> ClusterError:
        return ClusterError(f"{self._path} cannot be used: {error.strerror}")


def open_table(name: str, row: type[R], *, on_a_cluster: bool) -> Table[R]:
    """`on_a_cluster` needs a connection to Ray."""
    if on_a_cluster:
        from muster.cluster.ray_internals import Store

        return Table(Store(f"muster.{name}".encode()), row, f"the cluster's table of {name}")
    path = state_folder() / name / socket.gethostname()  # nodes often share a home
    return Table(_Folder(path), row, f"the table in {path}")
