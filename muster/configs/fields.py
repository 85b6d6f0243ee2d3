"""Fills a struct's fields from what people write: keys in any of their spellings, and values that may be text."""

import contextlib
import math
import operator
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import inspect

from muster.configs.section import Cost
from muster.configs.wording import all_of, nearest_setting, quoted
from muster.errors import ConfigError

_WHOLE_NUMBER = re.compile(r"([+-]?[0-9][0-9_]{0,17})(\.0*)?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SHORT_CHOICES = {"bf16": "bfloat16", "fp32": "float32", "float": "float32", "fp8": "fp8_e4m3", "gpu": "cuda"}
_WORD = (str, int, float, os.PathLike)
_MOST_HINTS = 20  # each is a search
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
    cost: Cost | None  # of a setting
    secret: bool
    verbatim: bool

    @property
    def spellings(self) -> tuple[str, ...]:
        """With dashes; the first is its own."""
        return (dashed(self.name), *self.aliases)

    def read(self, value: object, where: str) -> object:
        if self.verbatim:
            words = value if isinstance(value, list | tuple) else [None]
            if all(type(word) is not bool and isinstance(word, _WORD) and "\0" not in str(word) for word in words):
                return tuple(map(str, words))
            raise ConfigError(f"{where} must be a list with one word in each item, such as [--seed, 1]")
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
                cost=extra.get("cost"),
                secret=extra.get("secret", False),
                verbatim=extra.get("verbatim", False),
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


def truth_of(value: object) -> bool | None:
    return _TRUTH.get(str(value).lower())


class Reading:
    """Checked values by field name, and what is wrong with the others. Every problem begins with `prefix`."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.values: dict[str, Any] = {}
        self.problems: list[str] = []
        self._keys: dict[str, str] = {}

    def add(self, key: str, field: Field, value: object) -> None:
        """None counts as not given. `key` may be no spelling of `field`, but a flag that implies its value."""
        if value is None:
            return
        try:
            value = field.read(value, f"{self.prefix}{key}")
        except ConfigError as error:
            self.problems.append(str(error))
            return
        earlier = self._keys.setdefault(field.name, key)
        if earlier != key and {dashed(earlier), dashed(key)} <= set(field.spellings):
            self.refuse(f"{key} repeats {earlier}; keep one")
        elif self.values.setdefault(field.name, value) != value:
            self.refuse(f"{key} disagrees with {earlier}; keep one")

    def refuse(self, problem: str) -> None:
        self.problems.append(self.prefix + problem)

    def refuse_unknown(self, key: str, known: Iterable[str], unwelcome: Collection[str] = ()) -> None:
        """Offers the nearest of `known`, unless one of `unwelcome` is nearer."""
        nearest = nearest_setting(dashed(key), [*known, *unwelcome]) if len(self.problems) < _MOST_HINTS else None
        is_flag = key.startswith("-") and not self.prefix
        if nearest is None or nearest in unwelcome:
            hint = ""
        else:
            spelled = nearest if "-" in key else nearest.replace("-", "_")
            hint = f"; did you mean {'--' + spelled if is_flag else spelled!r}?"
        self.refuse(f"unknown {'flag' if is_flag else 'key'} {quoted(key)}{hint}")


def read_fields(given: Mapping[str, object], table: Mapping[str, Field], prefix: str) -> dict[str, Any]:
    reading = Reading(prefix)
    for key, value in given.items():
        if dashed(key) in table:
            reading.add(key, table[dashed(key)], value)
        else:
            reading.refuse_unknown(key, table)
    if reading.problems:
        raise ConfigError(all_of(reading.problems))
    return reading.values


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
        case inspect.BoolType() if (truth := truth_of(text)) is not None:
            return truth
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
