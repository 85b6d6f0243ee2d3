"""Fills a struct's fields from what people write: keys in any of their spellings, and values that may be text."""

import contextlib
import math
import operator
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import inspect

from muster.configs.wording import did_you_mean, quoted
from muster.errors import ConfigError

_WHOLE_NUMBER = re.compile(r"([+-]?[0-9][0-9_]{0,17})(\.0*)?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SHORT_CHOICES = {"bf16": "bfloat16", "fp32": "float32", "float": "float32", "fp8": "fp8_e4m3", "gpu": "cuda"}
_BOUNDS = (
    ("ge", "at least", operator.ge),
    ("gt", "above", operator.gt),
    ("le", "at most", operator.le),
    ("lt", "below", operator.lt),
)


@dataclass(frozen=True)
class Field:
    owner: type[msgspec.Struct]
    name: str
    kinds: tuple[inspect.Type, ...]  # the types that it may have, None aside
    default: object
    description: str
    aliases: tuple[str, ...]
    secret: bool

    @property
    def spellings(self) -> tuple[str, ...]:
        """With dashes; the first is its own."""
        return (dashed(self.name), *self.aliases)

    def read(self, value: object, where: str) -> object:
        for kind in self.kinds:
            with contextlib.suppress(ValueError, OverflowError):
                return _read(value, kind)
        found = "" if self.secret else f", not {_shown(value)}"
        raise ConfigError(f"{where} must be {' or '.join(map(_described, self.kinds))}{found}")


def fields_of(owner: type[msgspec.Struct]) -> list[Field]:
    info = inspect.type_info(owner)
    assert isinstance(info, inspect.StructType)
    fields = []
    for field in info.fields:
        meta = field.type if isinstance(field.type, inspect.Metadata) else inspect.Metadata(field.type)
        kinds = meta.type.types if isinstance(meta.type, inspect.UnionType) else (meta.type,)
        extra = meta.extra or {}
        fields.append(
            Field(
                owner=owner,
                name=field.name,
                kinds=tuple(kind for kind in kinds if not isinstance(kind, inspect.NoneType)),
                default=field.default,
                description=(meta.extra_json_schema or {}).get("description", ""),
                aliases=tuple(extra.get("aliases", ())),
                secret=extra.get("secret", False),
            )
        )
    return fields


def by_spelling(fields: Iterable[Field]) -> dict[str, Field]:
    table: dict[str, Field] = {}
    for field in fields:
        for spelling in field.spellings:
            assert spelling not in table, f"two settings answer to {spelling}"
            table[spelling] = field
    return table


def dashed(key: str) -> str:
    return key.strip().lstrip("-").replace("_", "-").lower()


def read_fields(given: Mapping[str, object], table: Mapping[str, Field], prefix: str = "") -> dict[str, Any]:
    """Checked values by field name. None counts as not given. Every error begins with `prefix`."""
    values: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, value in given.items():
        field = table.get(dashed(key))
        if field is None:
            nearest = did_you_mean(dashed(key), table, cutoff=0)
            in_their_spelling = nearest if "-" in key else nearest.replace("-", "_")
            raise ConfigError(f"{prefix}unknown key {quoted(key)}{in_their_spelling}")
        if value is None:
            continue
        if field.name in keys:
            raise ConfigError(f"{prefix}{key} repeats {keys[field.name]}; keep one")
        keys[field.name] = key
        values[field.name] = field.read(value, f"{prefix}{key}")
    return values


def _read(value: object, kind: inspect.Type) -> object:
    """Raises ValueError if `value` is not of this kind."""
    if isinstance(kind, inspect.VarTupleType):
        return tuple(_read(item, kind.item_type) for item in _items(value, kind))
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str | int | float) or (isinstance(value, bool) and not isinstance(kind, inspect.BoolType)):
        raise ValueError
    text = str(value).strip()
    match kind:
        case inspect.BoolType() if text.lower() in _TRUTH:
            return _TRUTH[text.lower()]
        case inspect.IntType() if number := _WHOLE_NUMBER.fullmatch(text):
            return _bounded(int(number[1]), kind)
        case inspect.FloatType() if math.isfinite(float(text)):
            return _bounded(float(text), kind)
        case inspect.LiteralType(values=choices):
            for choice in (text, text.lower(), _SHORT_CHOICES.get(text.lower())):
                if choice in choices:
                    return choice
        case inspect.StrType() if text and not _CONTROL.search(text):
            return text
    raise ValueError


def _items(value: object, kind: inspect.VarTupleType) -> list[object]:
    """A list, or one value. In a list of plain values, commas inside text part it further."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if isinstance(kind.item_type, inspect.VarTupleType):
        # A flat list would otherwise pass as many lists of one.
        if not all(isinstance(item, list | tuple) for item in items):
            raise ValueError
        return items
    return [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]


def _bounded(number: float, kind: inspect.Type) -> float:
    for name, _, holds in _BOUNDS:
        if (bound := getattr(kind, name)) is not None and not holds(number, bound):
            raise ValueError
    return number


def _described(kind: inspect.Type) -> str:
    match kind:
        case inspect.IntType() | inspect.FloatType():
            bounds = [f"{word} {getattr(kind, name):g}" for name, word, _ in _BOUNDS if getattr(kind, name) is not None]
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            return f"{noun} ({', '.join(bounds)})" if bounds else noun
        case inspect.BoolType():
            return "true or false"
        case inspect.LiteralType(values=choices):
            *others, last = map(repr, choices)
            return f"{', '.join(others)} or {last}" if others else last
        case inspect.VarTupleType(item_type=item):
            return f"a list in which each item is {_described(item)}"
    assert isinstance(kind, inspect.StrType), f"no way to read a {kind}"
    return "one line of text"


def _shown(value: object) -> str:
    return "a mapping" if isinstance(value, Mapping) else quoted(value)
