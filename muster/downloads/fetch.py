"""One node's way to the files of its stages: they are there already, or a child process downloads them."""

import os
import time
from collections.abc import Collection
from pathlib import Path

import msgspec

from muster.configs.checkpoint_files import INDEX_FILE, SINGLE_FILE, Stages, check_checkpoint
from muster.configs.source import ModelSource
from muster.configs.wording import listed
from muster.errors import ModelError
from muster.system.children import Child, NoAnswer

_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
_LINE_S = 10
UNCHECKED = ".unchecked"  # beside a file, from before it arrives until its checksum is known to be right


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
    """A download ends with `close`, or with this process, and keeps its whole files."""

    def __init__(
        self, source: ModelSource, hub_settings: dict[str, str], layers: Collection[int] | None = None
    ) -> None:
        self._stages = stages = Stages.of(source.geometry, layers)
        self._downloader: Child | None = None
        places = _snapshots(source) if source.kind == "hub" else [Path(str(source.folder))]
        if source.kind != "hub":
            self._progress = Progress(folder=str(_checked(places[0], stages)))
        elif whole := next((place for place in places if is_whole(place, stages)), None):
            self._progress = Progress(folder=str(whole))
        else:
            self._progress, self._downloader = Progress(), Child(f"{__package__}.download", environment=hub_settings)
            self._downloader.send(Order(source.name, str(source.commit), str(places[0]), stages))

    @property
    def progress(self) -> Progress:
        while self._downloader is not None and self._downloader.has_news:
            try:
                self._progress = msgspec.convert(self._downloader.receive(time.monotonic() + _LINE_S), Progress)
                if self._progress.folder is not None:
                    _checked(Path(self._progress.folder), self._stages)
            except NoAnswer:  # its last line is not quoted, since the client's warnings name signed URLs
                self._progress = Progress(failure="the download's process has ended early; run again to resume")
            except ModelError as error:
                self._progress = Progress(failure=str(error))
            if self._progress.folder or self._progress.failure:
                self.close()
        return self._progress

    def close(self) -> None:
        downloader, self._downloader = self._downloader, None
        if downloader is not None:
            downloader.close()


def _checked(folder: Path, stages: Stages | None) -> Path:
    if problems := check_checkpoint(folder, stages):
        raise ModelError(listed(problems, 3))
    return folder


def unchecked(snapshot: Path) -> list[Path]:
    """The files that a download was stopped before checking."""
    return [path for mark in snapshot.glob(f"*{UNCHECKED}") if (path := mark.with_suffix("")).exists()]


def is_whole(snapshot: Path, stages: Stages | None) -> bool:
    """Without their index, the shards of an unfinished download would pass for all there are."""
    indexed = any((snapshot / name).exists() for name in (SINGLE_FILE, INDEX_FILE))
    return indexed and not unchecked(snapshot) and not check_checkpoint(snapshot, stages)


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
