"""Reads a YAML or JSON file that a person wrote.

Scalars other than null, true and false stay text, to be read by the type of their key just as a flag's value is. So
quoting makes no difference, and YAML's guesses (no is false, 010 is 8, 1:30 is 90) never apply.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from muster.configs.variables import expanded
from muster.configs.wording import quoted
from muster.errors import ConfigError

MAX_BYTES = 2 * 2**20
MAX_DEPTH = 16
MAX_VALUES = 250_000  # with every alias counted at the size of what it stands for

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_STRING_OR_COMMENT = re.compile(r"""("(?:[^"\\\n]|\\.)*+"?)|//.*""")
_SYNTAX_HINTS = {
    "```": "remove the ``` lines around it",
    "\N{NO-BREAK SPACE}": "it holds no-break spaces, as text copied from a web page may",
    "\t": "indent with spaces, not tabs",
}
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
_TOO_MANY = f"more than {MAX_VALUES:,} values, counting those that aliases stand for"


class _Refused(Exception):
    """What is wrong with a file, without its name."""


def read_document(path: Path) -> object:
    """Dicts, lists, text, booleans and None. An empty file is None."""
    return expanded(_as_written(path), str(path))


def _as_written(path: Path) -> object:
    try:
        text = _text(path)
        try:
            # YAML is not quite a superset of JSON (tabs, surrogate pairs, long keys), so JSON is tried first.
            bare = _STRING_OR_COMMENT.sub(r"\1", text) if "//" in text else text
            document = json.loads(bare, object_pairs_hook=_unique, parse_int=str, parse_float=str, parse_constant=str)
        except json.JSONDecodeError:
            return _Composer(text).document()
        except RecursionError:
            raise _Refused(_TOO_DEEP) from None
        _check_size(document)
        return document
    except _Refused as error:
        raise ConfigError(f"{path}: {error}") from None
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may meet its own limit first
            raise ConfigError(f"{path}: {_TOO_DEEP}") from None
        # Not str(error): that quotes the line, which may hold a key.
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = next((f"; {hint}" for sign, hint in _SYNTAX_HINTS.items() if sign in text), "")
        raise ConfigError(f"{path}: {line}not valid YAML or JSON: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: holds control characters, so it is not YAML or JSON") from None


def read_limited(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > max_bytes:
        raise ConfigError(f"{path}: larger than the limit of {max_bytes >> 20} MiB")
    return data


def _text(path: Path) -> str:
    data = read_limited(path, MAX_BYTES)
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a BOM
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _Refused(f"line {line} is not UTF-8 text; save the file as UTF-8") from None


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping:
            raise _Refused(f"the key {quoted(key)} is repeated")
        mapping[key] = value
    return mapping


def _check_size(document: object) -> None:
    level, values = [document], 0
    for _ in range(MAX_DEPTH + 1):
        values += len(level)
        if values > MAX_VALUES:
            raise _Refused(_TOO_MANY)
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        level = [child for container in containers for child in container]
    if level:
        raise _Refused(_TOO_DEEP)


def _line(event: Any) -> str:
    return f"line {event.start_mark.line + 1}"


class _Composer:
    """Builds values from YAML's events, so that a limit is met while reading and no tag can construct anything."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        self._anchors: dict[str, tuple[object, int]] = {}  # each with the number of values in it
        self._values = 0

    def document(self) -> object:
        documents = [
            self._value(next(self._events), 0) for event in self._events if isinstance(event, yaml.DocumentStartEvent)
        ]
        filled = [document for document in documents if document is not None]
        if len(filled) > 1:
            raise _Refused(f"holds {len(filled)} YAML documents; keep one")
        return filled[0] if filled else None

    def _value(self, event: Any, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise _Refused(_TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _Refused(f"{_line(event)}: an alias has no finished anchor before it")
            value, size = self._anchors[event.anchor]
            self._count(size)
            return value

        before = self._values
        self._count(1)
        if isinstance(event, yaml.ScalarEvent):
            is_plain = event.implicit[0]
            value = _CONSTANTS.get(event.value.lower(), event.value) if is_plain else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = (value, self._values - before)
        return value

    def _mapping(self, depth: int) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for key in self._until(yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise _Refused(f"{_line(key)}: a key must be a word")
            if key.value in mapping:
                raise _Refused(f"{_line(key)}: the key {quoted(key.value)} is repeated")
            mapping[key.value] = self._value(next(self._events), depth)
        merged = mapping.pop("<<", [])
        for inherited in merged if isinstance(merged, list) else [merged]:
            if not isinstance(inherited, dict):
                raise _Refused("<< must be followed by a mapping or its alias")
            for name, value in inherited.items():
                mapping.setdefault(name, value)
        return mapping

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise _Refused(_TOO_MANY)
