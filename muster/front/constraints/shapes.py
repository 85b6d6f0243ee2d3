"""The values that a schema allows, as a list of shapes: each of one kind, with no choice or negation left at its top.

A shape's members and items are worked out only when they are asked for, so a schema may refer to itself.
"""

import json
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

from muster.front.constraints.lark import ANY_CHARACTER, ANY_TEXT, either, literal, repeated
from muster.front.constraints.patterns import is_empty, is_found, search
from muster.front.constraints.schema import (
    ANYTHING,
    KINDS,
    NOTHING,
    Items,
    Members,
    Rule,
    Schema,
    kind_of,
    present,
    spelled,
)

Demand = tuple[int, ...]  # nodes, of which a value must match all

_MOST_SHAPES = 512
_MOST_EXACT = 48  # the cases of a negation, beyond which only listed properties may break a schema


class Shape(NamedTuple):
    kind: str
    options: tuple[str, ...] | None = None  # all its values, as JSON. It then has no rules.
    rules: tuple[Rule, ...] = ()
    negated: Demand = ()  # nodes that it has yet to be kept from matching

    def all(self, keyword: str) -> list[Any]:
        return [rule.value for rule in self.rules if rule.keyword == keyword]

    @property
    def least(self) -> int:
        """Characters, items or members."""
        return max(self.all("min"), default=0)

    @property
    def most(self) -> int | None:
        return min(self.all("max"), default=None)

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.all("required") for key in keys))

    @property
    def listed(self) -> list[str]:
        """Its members' keys, in the order in which they are written."""
        return list(dict.fromkeys([key for own in self.all("members") for key, _ in own.listed] + self.required))

    @property
    def leading(self) -> int:
        """The number of its items that have a schema of their own."""
        return max((len(own.first) for own in self.all("items")), default=0)

    def item(self, index: int) -> Demand:
        return tuple(own.at(index) for own in self.all("items"))

    def bound(self, keyword: str) -> tuple[Any, bool] | None:
        """The tightest `minimum` or `maximum`, and whether it is exclusive."""
        sign = 1 if keyword == "minimum" else -1
        return max(self.all(keyword), key=lambda bound: (sign * bound[0], bound[1]), default=None)

    @property
    def step(self) -> Fraction:
        """Of which its numbers are multiples, if it has a `multipleOf`."""
        steps = [Fraction(str(step)) for step in self.all("multipleOf")]
        return Fraction(math.lcm(*(one.numerator for one in steps)), math.gcd(*(one.denominator for one in steps)))

    def outermost(self, keyword: str) -> Fraction | None:
        """The multiple that is nearest to its `minimum` or `maximum`."""
        if not (bound := self.bound(keyword)):
            return None
        step = self.step if keyword == "minimum" else -self.step
        count = Fraction(str(bound[0])) / step
        return step * (math.floor(count) + 1 if bound[1] else math.ceil(count))

    def text(self) -> str:
        """A terminal's expression for its strings, without quotes or escapes."""
        if self.options is not None:
            return texts_of(self.options)
        parts = [*map(search, self.all("pattern")), *(f"~{search(one)}" for one in self.all("not pattern"))]
        parts += [f"~{texts_of(options)}" for options in self.all("not enum")]
        if self.least or self.most is not None:
            parts.append(repeated(ANY_CHARACTER, self.least, self.most))
        elif not self.all("pattern"):
            parts.append(ANY_TEXT)
        return f"({' & '.join(parts)})"


_EVERY_SHAPE = [Shape(kind, {"null": ("null",), "boolean": ("true", "false")}.get(kind)) for kind in KINDS]


class Shapes:
    """With `loose` it ignores negations, and so finds too many values. What has none even so, surely has none."""

    def __init__(self, schema: Schema, *, loose: bool = False) -> None:
        self.schema = schema
        self._loose = self if loose else Shapes(schema, loose=True)
        self._known: dict[frozenset[int], list[Shape] | None] = {}  # None while it is worked out

    def of(self, demand: Demand) -> list[Shape]:
        if (key := _key(demand)) not in self._known:
            self._known[key] = None
            shapes = self._possible(self._within(_EVERY_SHAPE, dict.fromkeys(demand)))
            if self._loose is not self:
                exact = self._kept_from(shapes, exactly=True)
                shapes = _few(self._kept_from(shapes, exactly=False)) if exact is None else exact
            self._known[key] = shapes
        return self._known[key] or []

    def allows(self, demand: Demand) -> bool:
        return self._known.get(_key(demand), []) is None or bool(self.of(demand))

    def members(self, shape: Shape, keys: Iterable[str]) -> dict[str, Demand]:
        """What the value of each key must match."""
        layers, names = [(dict(own.listed), own) for own in shape.all("members")], shape.all("propertyNames")
        found = {key: tuple(node for listed, own in layers for node in _nodes_for(key, listed, own)) for key in keys}
        for key in found if names else ():
            if not self.allows((*names, self.schema.node(Rule("enum", (spelled(key),))))):
                found[key] = (NOTHING,)
        return found

    def unlisted(self, shape: Shape) -> list[tuple[Demand, Demand]]:
        """The other members that it may have: what a key must match, and what its value must."""
        layers, node = shape.all("members"), self.schema.node
        strings = [Rule("type", frozenset({"string"}))]
        if listed := shape.listed:
            strings.append(Rule("not enum", tuple(map(spelled, listed)), "string"))
        cases: list[tuple[Demand, set[str]]] = [((node(*strings), *shape.all("propertyNames")), set())]
        for pattern in dict.fromkeys(pattern for own in layers for pattern, _ in own.patterns):
            matches, misses = (node(Rule(keyword, pattern, "string")) for keyword in ("pattern", "not pattern"))
            split = [[((*key, matches), found | {pattern}), ((*key, misses), found)] for key, found in cases]
            cases = _few([case for both in split for case in both if self.allows(case[0])])
        members = []
        for key, found in cases:
            value: list[int] = []
            for own in layers:
                value += [node for pattern, node in own.patterns if pattern in found] or [own.others]
            if self.allows(tuple(value)) and self.allows(key):
                members.append((key, tuple(value)))
        return members

    def _within(self, shapes: list[Shape], nodes: Iterable[int]) -> list[Shape]:
        for node in nodes:
            if node == NOTHING:
                return []
            if node < 0:
                shapes = [shape._replace(negated=(*shape.negated, ~node)) for shape in shapes]
            for rule in self.schema.nodes[max(node, ANYTHING)]:
                if shapes:
                    shapes = self._apply(shapes, rule)
        return shapes

    def _apply(self, shapes: list[Shape], rule: Rule) -> list[Shape]:
        match rule.keyword:
            case "type":
                return [shape for shape in shapes if shape.kind in rule.value]
            case "$ref":
                return self._within(shapes, [self.schema.target(rule.value)])
            case "allOf":
                return self._within(shapes, rule.value)
            case "anyOf":
                return _few(self._possible(one for node in rule.value for one in self._within(shapes, [node])))
        return [one for shape in shapes if (one := _narrowed(shape, rule)).options != ()]

    def _possible(self, shapes: Iterable[Shape]) -> list[Shape]:
        """Those that may have a value. Lists of values are joined."""
        options: dict[tuple[str, Demand], dict[str, None]] = {}
        others = []
        for shape in dict.fromkeys(shapes):
            if shape.options is not None:
                options.setdefault((shape.kind, shape.negated), {}).update(dict.fromkeys(shape.options))
            elif self._is_possible(shape):
                others.append(shape)
        return [Shape(kind, tuple(own), (), negated) for (kind, negated), own in options.items()] + others

    def _is_possible(self, shape: Shape) -> bool:
        if not shape.rules:
            return True
        least, most = shape.least, math.inf if shape.most is None else shape.most
        if least > most:
            return False
        match shape.kind:
            case "number":
                return _has_a_number(shape)
            case "string":
                is_mixed = shape.all("not pattern") or (shape.all("pattern") and len(set(shape.rules)) > 1)
                return not (is_mixed and is_empty(shape.text()))
            case "array":
                places = range(min(shape.leading + 1, shape.leading + 1 if shape.most is None else shape.most))
                return all(self.allows(shape.item(index)) for index in places[:least]) and all(
                    any(self.allows((*shape.item(index), wanted)) for index in places)
                    for wanted in shape.all("contains")
                )
        required, beyond = shape.required, shape.all("beyond")
        if len(required) > most or not all(map(self.allows, self.members(shape, required).values())):
            return False
        if len(required) == most:
            return all(set(required).difference(known) for known in beyond)
        if (least <= len(required) and not beyond) or self.unlisted(shape):
            return True
        keys = {key for key, demand in self.members(shape, shape.listed).items() if self.allows(demand)}
        return least <= len(keys) and all(keys.difference(known) for known in beyond)

    def _kept_from(self, shapes: list[Shape], *, exactly: bool) -> list[Shape] | None:
        """Splits each shape by the ways to break what it negates. None if there are too many."""
        done: list[Shape] = []
        waiting, most = shapes[::-1], len(shapes) + _MOST_EXACT if exactly else _MOST_SHAPES
        while waiting:
            shape = waiting.pop()
            bare = shape._replace(negated=())
            for at, node in enumerate(shape.negated):
                if self._loose._possible(self._loose._within([bare], [node])):
                    rest = [shape._replace(negated=shape.negated[at + 1 :])]
                    ways = [way for rule in self.schema.nodes[node] for way in self._breaking(rule, bare, exactly)]
                    waiting += self._possible(one for way in ways for one in self._within(rest, [way]))[::-1]
                    break
            else:
                done += self._settled(bare)
            if len(done) + len(waiting) > most:
                return None
        return self._possible(done)

    def _settled(self, shape: Shape) -> list[Shape]:
        """`beyond` asks for a key that is not among its own. In the shapes returned, no listed key is such."""
        for rule in shape.rules:
            if rule.keyword == "beyond" and (later := [key for key in shape.listed if key not in rule.value]):
                without = shape._replace(rules=tuple(other for other in shape.rules if other != rule))
                ways = [Rule("required", (key,), "object") for key in later]
                ways.append(rule._replace(value=tuple(shape.listed)))
                return _few(
                    [
                        one
                        for way in ways
                        for own in self._possible([_narrowed(without, way)])
                        for one in self._settled(own)
                    ]
                )
        return [shape]

    def _breaking(self, rule: Rule, shape: Shape, exactly: bool) -> Iterator[int]:
        """A node for each way in which a value of `shape` can break `rule`."""
        node, (keyword, value, kind) = self.schema.node, rule
        if kind not in (None, shape.kind) or rule in shape.rules or keyword == "type":
            return
        match keyword:
            case "$ref":
                yield ~self.schema.target(value)
            case "allOf":
                yield from (~one for one in value)
            case "anyOf":
                yield self.schema.all_of(*(~one for one in value))
            case "enum" if shape.kind == "number" and shape.options is None:
                edges = [None, *sorted((json.loads(one), True) for one in value if kind_of(one) == "number"), None]
                for ends in pairwise(edges):
                    bounds = zip(("minimum", "maximum"), ends, strict=True)
                    yield node(*(Rule(name, bound, "number") for name, bound in bounds if bound))
            case "enum":
                yield node(Rule("not enum", tuple(one for one in value if kind_of(one) == shape.kind), shape.kind))
            case "pattern" | "multipleOf":
                yield node(Rule(f"not {keyword}", value, kind))
            case "minimum" | "maximum":
                yield node(Rule("minimum" if keyword == "maximum" else "maximum", (value[0], not value[1]), kind))
            case "min":
                yield node(Rule("max", value - 1, kind))
            case "max":
                yield node(Rule("min", value + 1, kind))
            case "required":
                yield from (node(Rule("members", Members(((key, NOTHING),)), kind)) for key in value)
            case "members":
                yield from self._breaking_members(value, shape, exactly)
            case "items":
                yield from self._breaking_items(value, shape)
            case "contains":
                yield node(Rule("items", Items((), ~value), kind))
            case _:
                yield node(Rule("unenforced", f"the negation of {value if keyword == 'unenforced' else keyword}", kind))

    def _breaking_members(self, members: Members, shape: Shape, exactly: bool) -> Iterator[int]:
        listed = dict(members.listed)
        keys = tuple(dict.fromkeys([*shape.listed, *listed]))
        for key in keys if exactly else shape.listed:
            for broken in _nodes_for(key, listed, members):
                if broken != ANYTHING:
                    yield self.schema.node(*present(key, ~broken))
        if exactly and (members.patterns or members.others != ANYTHING):
            patterns = tuple((pattern, ~node) for pattern, node in members.patterns)
            broken_by_all = Members(tuple((key, ANYTHING) for key in keys), patterns, ~members.others)
            yield self.schema.node(Rule("members", broken_by_all, "object"), Rule("beyond", keys, "object"))

    def _breaking_items(self, items: Items, shape: Shape) -> Iterator[int]:
        node, leading = self.schema.node, max(len(items.first), shape.leading)
        for index in range(leading):
            broken = Items((*[ANYTHING] * index, ~items.at(index)))
            yield node(Rule("min", index + 1, "array"), Rule("items", broken, "array"))
        longer = Rule("min", leading + 1, "array")
        if not self._loose.allows((*shape.item(leading), items.others)):
            yield node(longer)
        elif self.allows((*shape.item(leading), ~items.others)):
            yield node(
                longer, Rule("items", Items((ANYTHING,) * leading), "array"), Rule("contains", ~items.others, "array")
            )


def _key(demand: Demand) -> frozenset[int]:
    return frozenset(demand) - {ANYTHING}


def _few(cases: list[Any] | None) -> list[Any]:
    if cases is None or len(cases) > _MOST_SHAPES:
        raise ValueError(f"its alternatives, conditions and negations make over {_MOST_SHAPES} cases of one value")
    return cases


def texts_of(options: Iterable[str]) -> str:
    return either(*(literal(json.loads(option)) or '""' for option in options))


def _nodes_for(key: str, listed: dict[str, int], members: Members) -> list[int]:
    nodes = [node for pattern, node in members.patterns if is_found(pattern, key)]
    if key in listed:
        return [listed[key], *nodes]
    return nodes or [members.others]


def _narrowed(shape: Shape, rule: Rule) -> Shape:
    if rule.keyword == "enum":
        if shape.options is not None:
            allowed = set(rule.value)
            return shape._replace(options=tuple(one for one in shape.options if one in allowed))
        own = (one for one in rule.value if kind_of(one) == shape.kind)
        return shape._replace(options=tuple(one for one in own if all(_holds(r, one) for r in shape.rules)), rules=())
    if rule.kind != shape.kind or rule in shape.rules:
        return shape
    if shape.options is None:
        return shape._replace(rules=(*shape.rules, rule))
    return shape._replace(options=tuple(one for one in shape.options if _holds(rule, one)))


def _holds(rule: Rule, option: str) -> bool:
    """For a scalar of the rule's kind."""
    value, wanted = json.loads(option), rule.value
    match rule.keyword:
        case "minimum":
            return value > wanted[0] if wanted[1] else value >= wanted[0]
        case "maximum":
            return value < wanted[0] if wanted[1] else value <= wanted[0]
        case "multipleOf":
            return Fraction(option) % Fraction(str(wanted)) == 0
        case "min":
            return len(value) >= wanted
        case "max":
            return len(value) <= wanted
        case "pattern":
            return is_found(wanted, value)
        case "enum":
            return option in wanted
    return not _holds(rule._replace(keyword=rule.keyword.removeprefix("not ")), option)


def _has_a_number(shape: Shape) -> bool:
    low, high = shape.bound("minimum"), shape.bound("maximum")
    if not shape.all("multipleOf"):
        if not low or not high or low[0] < high[0]:
            return True
        return low[0] == high[0] and all(_holds(rule, spelled(low[0])) for rule in shape.rules)
    if any(shape.step % Fraction(str(other)) == 0 for other in shape.all("not multipleOf")):
        return False
    first, last = shape.outermost("minimum"), shape.outermost("maximum")
    return first is None or last is None or first <= last
