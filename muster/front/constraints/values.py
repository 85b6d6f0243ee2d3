"""The grammar of a schema's values in JSON.

llguidance compiles schemas too, but has no negation, and knows only JSON's punctuation. It is left the single values
that take division or escapes: multiples, and strings with patterns.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, NamedTuple

from muster.front.constraints.lark import Lark, either, literal, regex, repeated
from muster.front.constraints.numbers import numbers
from muster.front.constraints.patterns import looks_ahead
from muster.front.constraints.schema import Schema, spelled
from muster.front.constraints.shapes import Demand, Shape, Shapes

PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}

_PLAIN = r'[^"\\\x00-\x1F\x7F]'
_CHARACTER = rf'{_PLAIN}|\\["\\bfnrt]|\\u00([01][0-9a-fA-F]|7[fF])'
_MOST_UNIQUE = 64  # the bits of a rule's parameter


class Style(NamedTuple):
    """Patterns for white space. Left free, it is where a model that is at a loss goes on for ever."""

    around: str  # inside brackets, and before a comma or a colon
    after: str  # a comma or a colon
    is_python: bool = False  # True, False and None may be written too


INDENTED, ONE_LINE = Style(r"( |\n[ \t]{0,40})?", r"( |\n[ \t]{0,40})?"), Style("", " ?")

# Given a member's key, or else the shapes of the keys that it may have; and what its value must match.
# It returns None for one that cannot be written.
Member = Callable[[str | list[Shape], Demand], str | None]


class Values:
    def __init__(self, lark: Lark, schema: Any, style: Style) -> None:
        self._lark, self._style = lark, style
        self.shapes = Shapes(Schema(schema))
        self._names: dict[tuple[Shape, ...], str] = {}
        self._unwritten: list[tuple[Shape, ...]] = []
        self._is_writing = False
        self._comma, self._colon = (lark.terminal(regex(style.around + sign + style.after)) for sign in ",:")

    def whole(self, kind: str | None = None) -> list[Shape]:
        """The shapes of the schema itself, or those of one kind."""
        shapes = [one for one in self.shapes.of((self.shapes.schema.root,)) if kind in (None, one.kind)]
        if not shapes:
            raise ValueError(f"no {kind or 'value'} fits the schema")
        return shapes

    def rule(self, shapes: Iterable[Shape]) -> str:
        """For a value of any of `shapes`. Those of its parts are written after it, so that no stack grows with them."""
        if not (key := tuple(shapes)):
            raise ValueError("no value fits a required part of the schema")
        if key not in self._names:
            self._names[key] = self._lark.name()
            self._unwritten.append(key)
        if not self._is_writing:
            self._is_writing = True
            while self._unwritten:
                own = self._unwritten.pop()
                self._lark.define(self._names[own], " | ".join(map(self._shape, own)))
            self._is_writing = False
        return self._names[key]

    def members(self, shape: Shape, member: Member, between: str) -> str | None:
        """An object's listed members in their order, and then any others. None if no such object can be written."""
        _refuse_unenforced(shape)
        lark, shapes, required = self._lark, self.shapes, set(shape.required)
        least, most = shape.least if shape.least > len(required) else 0, shape.most
        demands = shapes.members(shape, shape.listed).items()
        listed = {key: own for key, value in demands if shapes.allows(value) and (own := member(key, value))}
        others = [own for key, value in shapes.unlisted(shape) if (own := member(shapes.of(key), value))]
        if not required <= listed.keys():
            return None
        other = lark.rule(either(*others)) if others else None
        enough = max(least, 1) if most is None else most + 1  # members, beyond which their count does not matter

        def by_count(keys: list[str]) -> dict[int, str]:
            """The ways to write some of `keys`. It halves them, as llguidance's stack grows with a chain of rules."""
            if len(keys) < 2:
                ways = {1: listed[keys[0]]} if keys else {}
                return ways | ({0: ""} if required.isdisjoint(keys) else {})
            joined = defaultdict(list)
            half = len(keys) // 2
            for (before, left), (after, right) in product(by_count(keys[:half]).items(), by_count(keys[half:]).items()):
                joined[min(before + after, enough)].append(f"{left} {between if before and after else ''} {right}")
            return {count: lark.rule(" | ".join(own)) if count else "" for count, own in joined.items()}

        ways = []
        for count, start in by_count(list(listed)).items():
            lacking = max(least - count, 1 if shape.all("beyond") else 0)
            room = None if most is None else most - count
            if other and (room is None or room >= max(lacking, 1)):
                ways.append(f"{start} {_row(other, between, lacking, room, is_first=not count)}")
            elif not lacking and (room is None or room >= 0):
                ways.append(start or '""')
        return either(*ways) if ways else None

    def _shape(self, shape: Shape) -> str:
        if shape.options is not None:
            return self._options(shape.options)
        match shape.kind:
            case "number":
                return numbers(self._lark, shape)
            case "string":
                return self._string(shape)
            case "array":
                return self._bracketed("[", self._items(shape), "]")
        if (members := self.members(shape, self._member, self._comma)) is None:
            raise ValueError("no object fits a part of the schema")
        return self._bracketed("{", members, "}")

    def _options(self, options: Iterable[str]) -> str:
        spellings = list(options)
        if self._style.is_python:
            spellings += [PYTHON_WORDS[one] for one in spellings if one in PYTHON_WORDS]
        return self._lark.terminal(" | ".join(map(literal, spellings)))

    def _string(self, shape: Shape) -> str:
        lark, patterns, excluded = self._lark, shape.all("pattern"), shape.all("not enum")
        if shape.all("not pattern") or (patterns and excluded) or any(map(looks_ahead, patterns)):
            # Without escapes, a string is written as it reads.
            return lark.terminal(rf'"\"" (({shape.text()} "\"") & /{_PLAIN}*"/)')
        if patterns:
            lengths = {"minLength": shape.least} | ({} if shape.most is None else {"maxLength": shape.most})
            return lark.json({"type": "string", "allOf": [{"pattern": one} for one in patterns], **lengths})
        quoted = rf'"\"" {repeated(lark.terminal(f"/{_CHARACTER}/"), shape.least, shape.most)} "\""'
        return lark.terminal(" & ".join([f"({quoted})", *(f"~{self._options(options)}" for options in excluded)]))

    def _member(self, key: str | list[Shape], value: Demand) -> str:
        name = literal(spelled(key)) if isinstance(key, str) else self.rule(key)
        return self._lark.rule(f"{name} {self._colon} {self._value(value)}")

    def _value(self, demand: Demand) -> str:
        return self.rule(self.shapes.of(demand))

    def _items(self, shape: Shape) -> str:
        _refuse_unenforced(shape)
        lark, least, most, leading = self._lark, shape.least, shape.most, shape.leading
        for index in range(leading + 1):
            if (most is None or index < most) and not self.shapes.allows(shape.item(index)):
                most = index
        if shape.all("contains"):
            return self._containing(shape)
        if shape.all("uniqueItems") and (most is None or most > 1):
            return self._unique(shape)
        rest = ""
        if most is None or most > leading:
            room = None if most is None else most - leading
            other = self._value(shape.item(leading))
            rest = _row(other, self._comma, max(least - leading, 0), room, is_first=not leading)
        for index in reversed(range(leading if most is None else min(leading, most))):
            rest = lark.rule(f"{self._comma if index else ''} {self._value(shape.item(index))} {rest}")
            if index >= least:
                rest += "?"
        return rest

    def _containing(self, shape: Shape) -> str:
        wanted, *more = shape.all("contains")
        if more or shape.leading or shape.least > 1 or shape.most is not None or shape.all("uniqueItems"):
            raise ValueError("contains, or the negation of items, cannot be enforced with other demands on the array")
        item, found, comma = self._value(shape.item(0)), self._lark.name(), self._comma
        self._lark.define(found, f"({item} {comma})* {self._value((*shape.item(0), wanted))} | {found} {comma} {item}")
        return found

    def _unique(self, shape: Shape) -> str:
        """A bit of the rule's parameter is set for each value that has been written."""
        kinds = self.shapes.of(shape.item(0))
        options = [option for kind in kinds for option in kind.options or ()]
        if shape.leading or not all(kind.options for kind in kinds) or len(options) > _MOST_UNIQUE:
            raise ValueError(
                f"uniqueItems can be enforced only on items from an enum of at most {_MOST_UNIQUE} scalars"
            )
        if shape.least > len(options):
            raise ValueError("no array fits minItems and uniqueItems")
        rest, items = self._lark.name(), [self._options([option]) for option in options]
        has_room = f"bit_count_lt(_, {min(len(items), shape.most or len(items))})"
        ways = [f'"" %if bit_count_ge(_, {shape.least})']
        for bit, item in enumerate(items):
            ways.append(f"{self._comma} {item} {rest}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})")
        self._lark.define(f"{rest}::_", " | ".join(ways))
        return either(*(f"{item} {rest}::{1 << bit:#x}" for bit, item in enumerate(items))) + (
            "" if shape.least else "?"
        )

    def _bracketed(self, opener: str, inside: str, closer: str) -> str:
        around, terminal = self._style.around, self._lark.terminal
        return " ".join([terminal(regex("\\" + opener + around)), inside, terminal(regex(around + "\\" + closer))])


def _row(item: str, between: str, least: int, most: int | None, *, is_first: bool) -> str:
    """Of `least` to `most` items, where `most` is not 0. Unless it `is_first`, it follows other items."""
    if not is_first:
        return repeated(f"({between} {item})", least, most)
    more = repeated(f"({between} {item})", max(least - 1, 0), None if most is None else most - 1)
    return f"{item} {more}" if least else f"({item} {more})?"


def _refuse_unenforced(shape: Shape) -> None:
    if keywords := shape.all("unenforced"):
        raise ValueError(f"{keywords[0]} cannot be enforced")
