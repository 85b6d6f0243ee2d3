"""`${NAME}` in the values of a file that a person wrote."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from muster.configs.fields import dashed
from muster.configs.wording import quoted
from muster.errors import ConfigError

# Also a value that is all `$NAME`, which would otherwise become an API key that anyone can guess.
_USE = re.compile(r"(?<!\$)\$++\{[^}]*\}?|\A\$++[A-Z_][A-Z0-9_]*\Z")
_NAME = re.compile(r"\$([A-Z0-9_]+)|\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
_VERBATIM = "engine-args"  # they are stored, and a shell among them expands its own variables on each node


def expanded(document: Any, where: str) -> Any:
    """One more `$` before a use keeps it as text."""

    def value_of(use: re.Match[str]) -> str:
        if use[0].startswith("$$"):
            return use[0][1:]
        if not (found := _NAME.fullmatch(use[0])):
            raise ConfigError(f"{where}: a value has ${{ without a plain NAME}} after it; write $${{ for that text")
        if not (value := os.environ.get(name := found[1] or found[2])):
            raise ConfigError(f"{where}: the variable {quoted(name)} is not set, or is empty")
        return value

    return _each_text(document, functools.cache(functools.partial(_USE.sub, value_of)))  # aliases repeat a text


def escaped(document: Any) -> Any:
    """What `expanded` turns into `document`."""
    return _each_text(document, functools.partial(_USE.sub, r"$\g<0>"))


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: item if dashed(key) == _VERBATIM else _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
