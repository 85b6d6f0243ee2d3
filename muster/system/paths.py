"""Where muster keeps what outlives a command."""

import contextlib
import os
import re
import secrets
import tempfile
from pathlib import Path

from muster.configs.cluster import check_name


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "muster"


def private_folder(folder: Path) -> Path:
    """Makes a folder under `state_folder`, such that only this user can enter any level of it."""
    root = state_folder()
    root.parent.mkdir(parents=True, exist_ok=True)
    for level in reversed([folder, *folder.parents]):
        if level.is_relative_to(root):
            level.mkdir(mode=0o700, exist_ok=True)
    return folder


def write_private(path: Path, data: bytes, *, overwrite: bool = True) -> None:
    """For this user alone. A reader finds the old file or the new one, never a part, also after a power cut."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        if overwrite:
            Path(draft).replace(path)
        else:
            path.hardlink_to(draft)
    finally:
        Path(draft).unlink(missing_ok=True)
    with contextlib.suppress(OSError), contextlib.ExitStack() as closers:  # the new file is in place either way
        closers.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        os.fsync(folder)


def deployment_name(given: str | None, model: str) -> str:
    if given is None:
        stem = re.sub(r"[^a-z0-9.]+", "-", Path(model).name.lower()).strip("-.")[:40] or "model"
        return f"{stem}-{secrets.token_hex(2)}"
    check_name(given, "--name")
    return given
