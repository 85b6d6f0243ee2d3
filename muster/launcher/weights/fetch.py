"""One node's way to the files of its stages: they are there already, or a child process downloads them."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Collection
from pathlib import Path

import msgspec

from muster.configs.source import ModelSource
from muster.configs.wording import listed
from muster.errors import ModelError
from muster.launcher.processes import with_muster
from muster.workers.checkpoint_files import INDEX_FILE, SINGLE_FILE, Stages, check_checkpoint

_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
_EXIT_S = 10


class Order(msgspec.Struct, frozen=True):
    repo: str
    commit: str
    snapshot: str  # the folder to fill, inside a hub cache
    stages: Stages | None


class Progress(msgspec.Struct, frozen=True, kw_only=True):
    done_bytes: int = 0
    total_bytes: int = 0  # 0 until the sizes are known
    files_listed: int = 0
    folder: str | None = None  # set once every file that is needed is there
    failure: str | None = None


class Fetch:
    """`progress` is always current. A download ends with `close`, or with this process, and keeps its whole files."""

    def __init__(
        self, source: ModelSource, hub_settings: dict[str, str], layers: Collection[int] | None = None
    ) -> None:
        self._stages = stages = Stages.of(source.geometry, layers)
        self._downloader: subprocess.Popen[bytes] | None = None
        places = _snapshots(source) if source.kind == "hub" else [Path(str(source.folder))]
        if source.kind != "hub":
            self.progress = Progress(folder=str(_checked(places[0], stages)))
        elif whole := next((place for place in places if _is_whole(place, stages)), None):
            self.progress = Progress(folder=str(whole))
        else:
            self.progress = Progress()
            order = msgspec.json.encode(Order(source.name, str(source.commit), str(places[0]), stages))
            self._downloader = subprocess.Popen(
                [sys.executable, "-P", "-m", "muster.launcher.weights.download", order.decode()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # the client's warnings name signed URLs
                env=with_muster() | hub_settings,
                start_new_session=True,
            )
            threading.Thread(target=self._follow, args=(self._downloader, places[0]), daemon=True).start()

    def close(self) -> None:
        if self._downloader is not None and self._downloader.stdin is not None:
            self._downloader.kill()
            self._downloader.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._downloader.wait(_EXIT_S)

    def _follow(self, downloader: "subprocess.Popen[bytes]", snapshot: Path) -> None:
        assert downloader.stdout is not None
        with downloader.stdout, contextlib.suppress(msgspec.DecodeError):  # a line cut short by its death
            for line in downloader.stdout:
                self.progress = msgspec.json.decode(line, type=Progress)
        if self.progress.failure is None:
            try:
                if status := downloader.wait():
                    raise ModelError(f"the download's process ended with status {status}; run again to resume")
                self.progress = msgspec.structs.replace(self.progress, folder=str(_checked(snapshot, self._stages)))
            except ModelError as error:
                self.progress = Progress(failure=str(error))


def _checked(folder: Path, stages: Stages | None) -> Path:
    if problems := check_checkpoint(folder, stages):
        raise ModelError(listed(problems, 3))
    return folder


def _is_whole(snapshot: Path, stages: Stages | None) -> bool:
    """Without their index, the shards of an unfinished download would pass for all there are."""
    indexed = any((snapshot / name).exists() for name in (SINGLE_FILE, INDEX_FILE))
    return indexed and not check_checkpoint(snapshot, stages)


def _snapshots(source: ModelSource) -> list[Path]:
    """Where this node may have the model; a download goes to the first.

    That is the cache that this node names, or else the driver's if this node sees it, or else the default one.
    """
    from huggingface_hub import constants

    drivers = Path(str(source.folder))
    own = Path(constants.HF_HUB_CACHE).expanduser().absolute().joinpath(*drivers.parts[-3:])
    if not os.access(drivers, os.R_OK):
        return [own]
    named = any(os.environ.get(name) for name in _CACHE_VARIABLES)
    return [own, drivers] if named or not os.access(drivers, os.W_OK) else [drivers, own]
