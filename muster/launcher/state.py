"""Where muster keeps what outlives a command."""

import os
import re
import secrets
import tempfile
from pathlib import Path

from muster.errors import ConfigError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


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


def write_private(path: Path, data: bytes) -> None:
    """For this user alone. A reader finds the old file or the new one, never a part."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def deployment_name(given: str | None, model: str) -> str:
    if given is None:
        stem = re.sub(r"[^a-z0-9.]+", "-", Path(model).name.lower()).strip("-.")[:40] or "model"
        return f"{stem}-{secrets.token_hex(2)}"
    if not _NAME.fullmatch(given):
        raise ConfigError(f"--name {given!r}: use up to 63 letters, digits, '.', '_' and '-', a letter or digit first")
    return given
