"""Who asks for something. It guards against accidents, so it is taken on trust."""

import getpass
import os

from muster.configs.wording import quoted
from muster.errors import ConfigError

USER_VARIABLE = "MUSTER_USER"


def current_user() -> str:
    try:
        return os.environ.get(USER_VARIABLE) or getpass.getuser()
    except (KeyError, OSError):  # containers often run under an id that has no name
        return str(os.getuid())


def is_yours(owner: str | None) -> bool:
    """What an earlier release has started has no owner."""
    return owner in (None, current_user())


def not_yours(name: str, owner: str | None) -> ConfigError:
    return ConfigError(
        f"{name}: it belongs to {quoted(owner)}, not to {quoted(current_user())}; --force overrides that"
    )
