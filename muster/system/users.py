"""Who asks for something. It guards against accidents, so it is taken on trust."""

import getpass
import os

from muster.configs.wording import quoted
from muster.errors import ConfigError
from muster.system.printable import printable

USER_VARIABLE = "MUSTER_USER"


def current_user() -> str:
    try:
        name = os.environ.get(USER_VARIABLE, "").strip() or getpass.getuser()
    except (KeyError, OSError):  # containers often run under an id that has no name
        return str(os.getuid())
    return " ".join(printable(name).split())  # it goes into records, and into one line of a log


def is_yours(owner: str | None) -> bool:
    """What an earlier release has started has no owner."""
    return owner in (None, current_user())


def not_yours(name: str, owner: str | None) -> ConfigError:
    return ConfigError(
        f"{name}: it belongs to {quoted(owner)}, not to {quoted(current_user())}; --force overrides that"
    )
