"""The `Child` that downloads a hub model's weights.

It is sent an `Order`, and answers with one `Progress` after another. Being a process of its own, it can be stopped at
any moment, and takes the driver's hub settings, which the hub's client reads only once.

The client fetches the files, over Xet where the hub offers it. It starts a file anew after an interruption. Nodes that
share a cache each take the files that no other has locked.
"""

import contextlib
import fcntl
import hashlib
import re
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
import msgspec
from huggingface_hub import constants, errors

from muster.configs.checkpoint_files import INDEX_FILE, SINGLE_FILE, read_index
from muster.configs.wording import in_units, quoted
from muster.downloads.fetch import UNCHECKED, Order, Progress, is_whole, unchecked
from muster.downloads.hub import explain, outlast, status_of
from muster.errors import ModelError
from muster.system.children import read_order

_STREAMS = 8
_SILENCE_S = max(30, constants.HF_HUB_DOWNLOAD_TIMEOUT)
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
        files, parts = self._files, self._parts()
        done = sum(file.size if self._has(file) else _done_bytes(file, parts) for file in files)
        return Progress(done_bytes=done, total_bytes=sum(file.size for file in files), files_listed=self._listed)

    def run(self) -> None:
        for folder in (self._blobs, self._locks):
            folder.mkdir(parents=True, exist_ok=True)
        pool = ThreadPoolExecutor(_STREAMS)  # never shut down: a failure ends the process, and must not wait for it
        left = [File(path.name, path.readlink().name, 0) for path in unchecked(self._snapshot) if path.is_symlink()]
        if all(list(pool.map(self._keep_if_sound, left))) and is_whole(self._snapshot, self._order.stages):
            return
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
        url = hub.hf_hub_url(self._order.repo, name, revision=self._order.commit)
        try:
            found = outlast(lambda: hub.get_hf_file_metadata(url, timeout=_SILENCE_S), reached=name != SINGLE_FILE)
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
        parts = self._parts()
        missing = sum(file.size - _done_bytes(file, parts) for file in self._files if not self._has(file))
        if missing > free:
            raise ModelError(
                f"it needs {in_units(missing)} more in {self._cache}, which has {in_units(free)} free. "
                "Make room, or set HF_HOME to a larger disk where Ray is started"
            )

    def _fetch(self, file: File) -> bool:
        """False if another process is at it. The client's own lock would wait for that, and keep a stream idle."""
        mark = self._mark(file)
        with _try_lock(self._locks / f"{file.etag}.muster") as locked:
            if not locked or (_size(self._snapshot / file.name) == file.size and not mark.exists()):
                return locked
            with _try_lock(self._locks / f"{file.etag}.lock") as alone:
                if not alone:
                    return False
                for abandoned in self._blobs.glob(f"{file.etag}*{_PARTIAL}"):
                    abandoned.unlink(missing_ok=True)
                if not self._has(file):
                    self._discard(file)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
            outlast(lambda: self._download(file))
            if not self._keep_if_sound(file):
                raise ModelError(f"{file.name} arrived damaged and was thrown away; run again to fetch it anew")
        return True

    def _mark(self, file: File) -> Path:
        return self._snapshot / f"{file.name}{UNCHECKED}"

    def _keep_if_sound(self, file: File) -> bool:
        """Over plain HTTP the client checks only the size."""
        if not (sound := len(file.etag) != 64 or _sha256(self._snapshot / file.name) == file.etag):
            self._discard(file)
        self._mark(file).unlink(missing_ok=True)
        return sound

    def _download(self, file: File) -> None:
        try:
            hub.hf_hub_download(self._order.repo, file.name, revision=self._order.commit, cache_dir=self._cache)
        except RuntimeError:  # Xet's only error, for a full disk too
            self._check_disk()
            raise

    def _discard(self, file: File) -> None:
        blob = self._blobs / file.etag
        for path in (blob.resolve(), blob, self._snapshot / file.name):  # a blob may link to a store that repos share
            path.unlink(missing_ok=True)

    def _has(self, file: File) -> bool:
        return file.size in (_size(self._blobs / file.etag), _size(self._snapshot / file.name))

    def _parts(self) -> dict[str, int]:
        """The bytes of each unfinished file, by etag."""
        parts: dict[str, int] = {}
        with contextlib.suppress(OSError):
            for path in self._blobs.glob(f"*{_PARTIAL}"):
                etag = path.name.partition(".")[0]
                parts[etag] = max(parts.get(etag, 0), _size(path) or 0)
        return parts


def _done_bytes(file: File, parts: dict[str, int]) -> int:
    return min(file.size, parts.get(file.etag, 0))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


def main() -> Iterator[Progress]:
    order = read_order(Order)
    download = Download(order)
    done = ThreadPoolExecutor(1).submit(download.run)
    while not wait([done], _REPORT_S).done:
        yield download.progress()
    if (error := done.exception()) is None:
        yield msgspec.structs.replace(download.progress(), folder=order.snapshot)
    else:
        cause = str(error) if isinstance(error, ModelError) else explain(error)
        yield Progress(failure=f"{order.repo} is not whole in the cache, and cannot be downloaded: {cause}")
