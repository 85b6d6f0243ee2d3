"""The folders that travel with a job, as zip files."""

import hashlib
import io
import logging
import stat
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import muster
from muster.cluster.ray_internals import ignore_rules
from muster.configs.wording import in_units
from muster.errors import ConfigError

MAX_BYTES = 95 << 20  # Ray's job server takes a request of 100 MiB
MAX_FILES = 20_000
_NEVER_SENT = frozenset({".git", ".hg", ".svn", ".venv", "venv", "__pycache__"})
_QUIET = logging.Logger(__name__, logging.ERROR)

Ignored = Callable[[Path], bool]


class Archive(NamedTuple):
    name: str  # from its content, so that Ray is sent nothing twice
    data: bytes


def own_code() -> Archive:
    package = Path(muster.__file__).parent
    files = [path for path in sorted(package.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    return _zip(package.parent, files)


def working_folder(folder: Path) -> Archive:
    """Leaves out version control, virtual environments, and what a .gitignore or .rayignore names."""
    if not folder.is_dir():
        raise ConfigError(f"--working-dir {folder} is not a folder")
    root = folder.resolve()
    sizes: dict[Path, int] = {}
    try:
        for path, size in _walk(root, (), (root,)):
            sizes[path] = size
            if len(sizes) > MAX_FILES:
                raise _too_large(folder, root, f"more than {MAX_FILES:,} files", dict.fromkeys(sizes, 1), "{:,}".format)
        if (total := sum(sizes.values())) > MAX_BYTES:
            raise _too_large(
                folder, root, f"{in_units(total)}, and the limit is {in_units(MAX_BYTES)}", sizes, in_units
            )
        return _zip(root, list(sizes))
    except OSError as error:
        raise ConfigError(f"--working-dir: cannot read {error.filename}: {error.strerror}") from None
    except UnicodeError as error:
        raise ConfigError(f"--working-dir {folder}: a file's name or an ignore file is not UTF-8 ({error})") from None


def _walk(folder: Path, ignored: Sequence[Ignored], above: Sequence[Path]) -> Iterator[tuple[Path, int]]:
    """Follows links, except those that lead in a circle. `above` are the real folders that we are inside."""
    ignored = [*ignored, *ignore_rules(folder, _QUIET)]
    for path in sorted(folder.iterdir()):
        if path.name in _NEVER_SENT or not path.exists() or any(rule(path) for rule in ignored):
            continue
        facts = path.stat()
        if stat.S_ISREG(facts.st_mode):
            yield path, facts.st_size
        elif stat.S_ISDIR(facts.st_mode) and not any(outer.is_relative_to(path.resolve()) for outer in above):
            yield from _walk(path, ignored, [*above, path.resolve()])


def _too_large(
    folder: Path, root: Path, excess: str, sizes: dict[Path, int], show: Callable[[int], str]
) -> ConfigError:
    totals: Counter[str] = Counter()
    for path, size in sizes.items():
        top, *below = path.relative_to(root).parts
        totals[f"{top}/" if below else top] += size
    largest = ", ".join(f"{name} ({show(size)})" for name, size in totals.most_common(5))
    return ConfigError(
        f"--working-dir {folder} holds {excess}. The largest are {largest}. "
        "Name what the job does not need in a .rayignore file there, and keep weights and data on the nodes"
    )


def _zip(root: Path, files: Sequence[Path]) -> Archive:
    """The same files give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in files:
            entry = zipfile.ZipInfo(path.relative_to(root).as_posix())
            entry.external_attr = path.stat().st_mode << 16
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    data = buffer.getvalue()
    return Archive(f"_ray_pkg_{hashlib.sha256(data).hexdigest()[:32]}.zip", data)
