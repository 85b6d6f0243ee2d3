"""The records of this user's deployments on this machine: a folder each, that no one else can read.

A lock in the folder is held by the launcher or, once that has detached, by the node's watchdog. The kernel lets it go
however they end, so a stale record is known for certain, whoever has its pid by now.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from muster.errors import ConfigError
from muster.protocol.records import Entry, LogLine, Record, decode_lines, decode_record, encode_lines, entries, outdated
from muster.system.paths import private_folder, state_folder, write_private

_LOG_BYTES = 8 << 20  # of each file
_LOGS = ("log.old.jsonl", "log.jsonl", "requests.old.jsonl", "requests.jsonl")
_CLAIM_S = 0.5  # a reader holds the lock for a moment


class LocalRegistry:
    where = "on this machine"

    def __init__(self) -> None:
        self.root = state_folder() / "deployments" / socket.gethostname()  # nodes often share a home
        self.address = str(self.root)

    def names(self) -> list[str]:
        return [path.parent.name for path in self.root.glob("*/record.json")]

    def find(self, name: str) -> Entry | None:
        path = self.folder(name).record
        try:
            with _lock(path.parent, fcntl.LOCK_SH) as (_, free):  # first, since the last record is written under it
                record = decode_record(path.read_bytes(), str(path))
        except OSError:
            return None
        return None if record is None else Entry(record, running=not free)

    def running(self) -> list[Record]:
        return [entry.record for entry in entries(self) if entry.running]

    def kept_lines(self, record: Record) -> list[LogLine]:
        lines = []
        for file in _LOGS:
            with contextlib.suppress(OSError):
                lines += decode_lines((self.root / record.name / file).read_bytes())
        return sorted(lines, key=lambda line: line.number)

    def bury(self, final: Record) -> None:
        self.folder(final.name).write_last(final)

    def folder(self, name: str) -> "Folder":
        return Folder(self.root / name)

    @contextlib.contextmanager
    def claim(self, name: str, *, keep: bool = False) -> Iterator[int]:
        """Yields the lock's descriptor. Raises ConfigError if a running deployment has the name.

        What an ended one has left is removed, unless this is to `keep` it and go on from there.
        """
        folder, deadline = self.root / name, time.monotonic() + _CLAIM_S
        for record in outdated(self):
            with contextlib.suppress(OSError), _lock(self.root / record.name, fcntl.LOCK_EX) as (_, free):
                if free and record.name != name:
                    _clear(self.root / record.name)
                    shutil.rmtree(self.root / record.name)
        while True:
            with _lock(private_folder(folder), fcntl.LOCK_EX) as (descriptor, free):
                if free and descriptor is not None:
                    if not keep:
                        _clear(folder)
                    yield descriptor
                    return
            if time.monotonic() > deadline:
                owner = f" (pid {entry.record.pid})" if (entry := self.find(name)) else ""
                raise ConfigError(
                    f"--name {name} is taken by a deployment that runs on this machine{owner}; "
                    f"choose another, or end that one with `muster stop {name}`"
                )
            time.sleep(0.02)


class Folder:
    """For the deployment that has claimed it."""

    def __init__(self, path: Path) -> None:
        self._path, self.record = path, path / "record.json"
        self._written: tuple[int, int] | None = None

    def write(self, record: Record) -> None:
        write_private(self.record, msgspec.json.encode(record))
        self._written = self._stamp()

    def has_lost_record(self) -> bool:
        return self._stamp() != self._written

    def write_last(self, final: Record) -> None:
        """On a full disk a detached deployment's old record goes, since it says that the deployment is wanted."""
        remove_socket(final)  # a detached controller is killed before it could
        with contextlib.suppress(OSError):
            try:
                self.write(final)
            except OSError:
                if final.detached:
                    self.record.unlink()
                    self.write(final)

    def append(self, lines: list[LogLine]) -> None:
        """All are of the request log, or none."""
        path = self._path / ("requests.jsonl" if lines[0].request else "log.jsonl")
        with contextlib.suppress(OSError):  # a full disk must not end the deployment
            with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as log:
                log.write(encode_lines(lines))
                full = log.tell() > _LOG_BYTES
            if full:
                path.replace(path.with_suffix(".old.jsonl"))

    def _stamp(self) -> tuple[int, int] | None:
        try:
            found = self.record.stat()
        except OSError:
            return None
        return found.st_size, found.st_mtime_ns


def remove_socket(record: Record) -> None:
    """One that a killed controller has left."""
    with contextlib.suppress(OSError):
        if (leftover := Path(record.control.url.removeprefix("ipc://"))).is_socket():
            leftover.unlink()


@contextlib.contextmanager
def _lock(folder: Path, mode: int) -> Iterator[tuple[int | None, bool]]:
    """Yields its descriptor, and whether it was had. A reader writes nothing, so the folder may be read-only."""
    try:
        descriptor = os.open(folder / "lock", os.O_RDONLY if mode == fcntl.LOCK_SH else os.O_RDWR | os.O_CREAT, 0o600)
    except FileNotFoundError:
        yield None, True
        return
    try:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            free = True
        except BlockingIOError:
            free = False
        yield descriptor, free
    finally:
        os.close(descriptor)


def _clear(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if (record := decode_record((path := folder / "record.json").read_bytes(), str(path))) is not None:
            remove_socket(record)
    for file in ("record.json", *_LOGS):
        (folder / file).unlink(missing_ok=True)
