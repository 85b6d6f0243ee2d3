"""The process that downloads a hub model's weights: `python -m muster.launcher.weights.download ORDER`.

It writes a `Progress` a line, and ends when its standard input closes. Being a process of its own, it can be stopped at
any moment, and takes the driver's hub settings, which the hub's client reads only once.

That client starts a file anew after each interruption. So the bytes are fetched here, into the cache's own layout and
under its own locks, and the client only links the finished files. Nodes that share a cache each take the files that no
other has locked.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import select
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub as hub
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from muster.configs.wording import in_units, quoted
from muster.errors import ModelError
from muster.launcher.weights.fetch import Order, Progress
from muster.launcher.weights.hub import explain, status_of
from muster.workers.checkpoint_files import INDEX_FILE, SINGLE_FILE, read_index

T = TypeVar("T")

_STREAMS = 8
_SILENCE_S = max(30, constants.HF_HUB_DOWNLOAD_TIMEOUT)
_PAUSES_S = (0.5, 1, 2)  # between tries that bring nothing
_THROTTLED_S = 20
_REPORT_S = 0.25
_PARTIAL = ".incomplete"


class File(NamedTuple):
    name: str
    etag: str  # for a large file, its SHA-256
    size: int


class Download:
    def __init__(self, order: Order) -> None:
        self._order, self._snapshot = order, Path(order.snapshot)
        repo = self._snapshot.parent.parent
        self._cache, self._blobs, self._locks = repo.parent, repo / "blobs", repo.parent / ".locks" / repo.name
        self._files: list[File] = []
        self._listed = 0

    def progress(self) -> Progress:
        """Read from the disk, so that it counts what other nodes bring."""
        partial: dict[str, int] = {}
        with contextlib.suppress(OSError):
            for path in self._blobs.glob(f"*{_PARTIAL}"):
                etag = path.name.partition(".")[0]
                partial[etag] = max(partial.get(etag, 0), _size(path) or 0)
        files = self._files
        done = sum(file.size if self._has(file) else min(file.size, partial.get(file.etag, 0)) for file in files)
        return Progress(done_bytes=done, total_bytes=sum(file.size for file in files), files_listed=self._listed)

    def run(self) -> None:
        for folder in (self._blobs, self._locks):
            folder.mkdir(parents=True, exist_ok=True)
        pool = ThreadPoolExecutor(_STREAMS)  # never shut down: a failure ends the process, and must not wait for it
        self._files = wanted = self._list(pool)
        self._check_disk()
        while wanted:
            tries = {pool.submit(self._fetch, file): file for file in wanted}
            if wanted := [tries[done] for done in as_completed(tries) if not done.result()]:
                time.sleep(_REPORT_S)

    def _list(self, pool: ThreadPoolExecutor) -> list[File]:
        """The files that the loader reads, and none of a repository's other formats."""
        if single := self._look_up(SINGLE_FILE):
            return [single]
        if (index := self._look_up(INDEX_FILE)) is None:
            raise ModelError(f"it has neither {SINGLE_FILE} nor {INDEX_FILE}, and muster reads only safetensors")
        while not self._fetch(index):
            time.sleep(_REPORT_S)
        names = list(read_index(self._snapshot / INDEX_FILE, self._order.stages))
        files = []
        for name, file in zip(names, pool.map(self._look_up, names), strict=True):
            if file is None:
                raise ModelError(f"its index names {quoted(name)}, which the hub does not have")
            files.append(file)
        return files

    def _look_up(self, name: str) -> File | None:
        try:
            found = _persist(lambda: hub.get_hf_file_metadata(self._url(name), timeout=_SILENCE_S), lambda: 0)
        except errors.HfHubHTTPError as error:
            if status_of(error) == 404:
                return None
            raise
        if found.size is None or not re.fullmatch(r"[\w-]+", found.etag or ""):
            raise ModelError(f"the hub tells no size or checksum for {name}; check HF_ENDPOINT")
        self._listed += 1
        return File(name, str(found.etag), found.size)

    def _check_disk(self) -> None:
        free = shutil.disk_usage(self._blobs).free  # first, as another node may be filling the same disk
        missing = sum(file.size - (_size(self._partial(file)) or 0) for file in self._files if not self._has(file))
        if missing > free:
            raise ModelError(
                f"it needs {in_units(missing)} more in {self._cache}, which has {in_units(free)} free. "
                "Make room, or set HF_HOME to a larger disk where Ray is started"
            )

    def _fetch(self, file: File) -> bool:
        """False if another process is at it."""
        pointer, blob, partial = self._snapshot / file.name, self._blobs / file.etag, self._partial(file)
        if _size(pointer) == file.size:
            return True
        with _try_lock(self._locks / f"{file.etag}.lock") as locked:
            if not locked:
                return False
            if not self._has(file):
                for damaged in (pointer, blob):
                    damaged.unlink(missing_ok=True)
                if file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:  # the hub serves larger ones only to its client
                    _persist(lambda: self._stream(file), lambda: _size(partial) or 0)
        order = self._order
        hub.hf_hub_download(order.repo, file.name, revision=order.commit, cache_dir=self._cache)
        return True

    def _stream(self, file: File) -> None:
        """Writes each byte at its own offset, so that a second writer does no harm where locks do not work."""
        partial, digest = self._partial(file), hashlib.sha256()
        with os.fdopen(os.open(partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as target:
            while chunk := target.read(1 << 20):
                digest.update(chunk)
            if target.tell() < file.size:
                headers = build_hf_headers() | {"Accept-Encoding": "identity"}
                headers |= {"Range": f"bytes={target.tell()}-"} if target.tell() else {}
                session, url = hub.get_session(), self._url(file.name)
                with session.stream("GET", url, headers=headers, timeout=_SILENCE_S, follow_redirects=True) as response:
                    hub.hf_raise_for_status(response)
                    if response.status_code != 206:  # a mirror that knows no ranges
                        target.seek(0)
                        digest = hashlib.sha256()
                    for chunk in response.iter_bytes():
                        target.write(chunk)
                        target.flush()  # the file's size is the progress
                        digest.update(chunk)
                        if target.tell() > file.size:
                            break
            if (size := target.tell()) < file.size:
                raise ConnectionError
        if size > file.size or (len(file.etag) == 64 and digest.hexdigest() != file.etag):
            partial.unlink(missing_ok=True)
            raise ModelError(f"{file.name} arrived damaged and was thrown away; run again to fetch it anew")
        with contextlib.suppress(FileNotFoundError):  # a second writer was first
            partial.replace(self._blobs / file.etag)

    def _has(self, file: File) -> bool:
        return file.size in (_size(self._blobs / file.etag), _size(self._snapshot / file.name))

    def _partial(self, file: File) -> Path:
        return self._blobs / f"{file.etag}{_PARTIAL}"

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(self._order.repo, name, revision=self._order.commit)


def _persist(attempt: Callable[[], T], gain: Callable[[], int]) -> T:
    """Tries again after a passing fault, for as long as `gain` grows and a few times more."""
    pauses, best = iter(_PAUSES_S), gain()
    while True:
        try:
            return attempt()
        except Exception as error:  # the transport's errors differ between releases of the hub's client
            status = status_of(error)
            local = isinstance(error, ModelError | errors.OfflineModeIsEnabled) or getattr(error, "errno", None)
            if local or (status is not None and status < 500 and status not in (408, 429)):
                raise
            if gain() > best:
                pauses, best = iter(_PAUSES_S), gain()
            # The hub's rate limit lifts by itself, and the driver keeps the deadline.
            if (pause := _THROTTLED_S if status == 429 else next(pauses, None)) is None:
                raise
            time.sleep(pause)


@contextlib.contextmanager
def _try_lock(path: Path) -> Iterator[bool]:
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except OSError as error:
            locked = not isinstance(error, BlockingIOError)  # any other is a file system without locks
        yield locked


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def main(order: Order) -> None:
    download, speaking = Download(order), threading.Lock()

    def report(progress: Progress, exit_status: int | None = None) -> None:
        with speaking:
            with contextlib.suppress(OSError):
                os.write(1, msgspec.json.encode(progress) + b"\n")
            if exit_status is not None:
                os._exit(exit_status)

    def keep_reporting() -> None:
        while not select.select([0], [], [], _REPORT_S)[0]:
            report(download.progress())
        os._exit(1)

    threading.Thread(target=keep_reporting, daemon=True).start()
    try:
        download.run()
    except Exception as error:
        cause = str(error) if isinstance(error, ModelError) else explain(error)
        report(Progress(failure=f"{order.repo} is not whole in the cache, and cannot be downloaded: {cause}"), 1)
    report(download.progress(), 0)


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=Order))
