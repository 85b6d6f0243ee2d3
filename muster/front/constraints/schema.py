"""A JSON schema of any draft, as numbered nodes with few keywords. Equal nodes have one number, and `~n` is "not n"."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT201909, specification_with

from muster.front.constraints.string_formats import STRING_FORMATS

if TYPE_CHECKING:
    from referencing._core import Resolver

ANYTHING, NOTHING = 0, ~0
KINDS = ("null", "boolean", "number", "string", "array", "object")

_SIZES = {"Length": "string", "Items": "array", "Properties": "object"}
_NO_LIMIT = 2**31 - 1  # a size that no reply reaches
_UNENFORCED = {"unevaluatedProperties": "object", "unevaluatedItems": "array", "maxContains": "array"}
_SHAPED = {
    list: ("enum", "allOf", "anyOf", "oneOf", "prefixItems"),
    dict: ("properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    str: ("$ref", "pattern", "format"),
    int | float: ("minimum", "maximum", "multipleOf"),
}
_EXPECTED = {keyword: expected for expected, keywords in _SHAPED.items() for keyword in keywords}


class Rule(NamedTuple):
    """One demand of a node. If it has a `kind`, it holds for all values of other kinds."""

    keyword: str
    value: Any = None
    kind: str | None = None


class Members(NamedTuple):
    listed: tuple[tuple[str, int], ...]
    patterns: tuple[tuple[str, int], ...] = ()
    others: int = ANYTHING


class Items(NamedTuple):
    first: tuple[int, ...]
    others: int = ANYTHING

    def at(self, index: int) -> int:
        return self.first[index] if index < len(self.first) else self.others


def spelled(value: Any) -> str:
    """As JSON, in which equal numbers are equal texts."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def kind_of(spelling: str) -> str:
    return {"n": "null", "t": "boolean", "f": "boolean", '"': "string"}.get(spelling[0], "number")


def present(key: str, node: int = ANYTHING) -> tuple[Rule, Rule]:
    return Rule("required", (key,), "object"), Rule("members", Members(((key, node),)), "object")


class Schema:
    def __init__(self, schema: Any) -> None:
        if not isinstance(schema, dict):
            raise ValueError("a JSON schema must be an object")
        self.nodes: list[tuple[Rule, ...]] = [()]
        self._numbers: dict[tuple[Rule, ...], int] = {(): ANYTHING}
        self._referred: dict[int, tuple[Any, Resolver[Any]]] = {}  # by the id of what a `$ref` points at
        self._targets: dict[int, int] = {}
        self._draft = specification_with(str(schema.get("$schema")), default=DRAFT201909)
        root = self._draft.create_resource(schema)
        base = (root.id() or "").partition("#")[0]
        self.root = self._read(schema, Registry().with_resource(base, root).resolver(base), is_placed=True)

    def node(self, *rules: Rule) -> int:
        if rules not in self._numbers:
            self._numbers[rules] = len(self.nodes)
            self.nodes.append(rules)
        return self._numbers[rules]

    def all_of(self, *nodes: int) -> int:
        return self.node(Rule("allOf", nodes))

    def target(self, reference: int) -> int:
        """The node that the value of a `$ref` rule stands for."""
        if reference not in self._targets:
            self._targets[reference] = self._read(*self._referred[reference], is_placed=True)
        return self._targets[reference]

    def _read(self, schema: Any, resolver: "Resolver[Any]", *, is_placed: bool = False) -> int:
        """`is_placed` says that `resolver` knows of the schema's own id."""
        if isinstance(schema, bool):
            return ANYTHING if schema else NOTHING
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {json.dumps(schema)[:80]}")
        if not is_placed and isinstance(schema.get("$id", schema.get("id")), str):
            resolver = resolver.in_subresource(self._draft.create_resource(schema))
        for keyword in schema.keys() & _EXPECTED.keys():
            if not isinstance(schema[keyword], _EXPECTED[keyword]):
                raise ValueError(f"{keyword} cannot be {json.dumps(schema[keyword])[:80]}")
        rules = dict.fromkeys(rule for keyword in schema for rule in self._rules(keyword, schema, resolver))
        return self.node(*sorted(rules, key=lambda rule: rule.keyword != "type"))

    def _rules(self, keyword: str, schema: dict[str, Any], resolver: "Resolver[Any]") -> Iterator[Rule]:
        value = schema[keyword]

        def read(inner: Any) -> int:
            return self._read(inner, resolver)

        def by_name(name: str) -> tuple[tuple[str, int], ...]:
            return tuple((key, read(inner)) for key, inner in schema.get(name, {}).items())

        match keyword:
            case "type":
                yield from _types(value if isinstance(value, list) else [value])
            case "const":
                yield self._one_of_values([value])
            case "enum":
                yield self._one_of_values(value)
            case "$ref":
                try:
                    found = resolver.lookup(value)
                except Unresolvable:
                    raise ValueError(f"the $ref {value} is not within the schema") from None
                self._referred[id(found.contents)] = found.contents, found.resolver
                yield Rule("$ref", id(found.contents))
            case "allOf" | "anyOf":
                yield Rule(keyword, tuple(map(read, value)))
            case "oneOf":
                yield self._exactly_one(tuple(map(read, value)))
            case "not":
                yield Rule("allOf", (~read(value),))
            case "if" if schema.keys() & {"then", "else"}:
                test, then, otherwise = (read(schema.get(name, True)) for name in ("if", "then", "else"))
                yield Rule("anyOf", (self.all_of(test, then), self.all_of(~test, otherwise)))
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for key, needs in value.items():
                    has = self.node(*_types(["object"]), Rule("required", (key,), "object"))
                    lacks = self.node(Rule("members", Members(((key, NOTHING),)), "object"))
                    needed = read({"required": needs} if isinstance(needs, list) else needs)
                    yield Rule("anyOf", (lacks, self.all_of(has, needed)))
            case "minimum" | "maximum":
                is_exclusive = schema.get(f"exclusive{keyword.title()}") is True  # as in draft 4
                yield Rule(keyword, (value, is_exclusive), "number")
            case "exclusiveMinimum" | "exclusiveMaximum" if not isinstance(value, bool):
                yield Rule(keyword.removeprefix("exclusive").lower(), (value, True), "number")
            case "multipleOf":
                if value <= 0:
                    raise ValueError(f"multipleOf cannot be {value}")
                yield Rule(keyword, value, "number")
            case "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties":
                if not isinstance(value, int | float) or value < 0 or value % 1:
                    raise ValueError(f"{keyword} cannot be {json.dumps(value)[:80]}")
                if keyword.startswith("min") or value < _NO_LIMIT:
                    yield Rule(keyword[:3], int(value), _SIZES[keyword[3:]])
            case "pattern":
                yield Rule("pattern", value, "string")
            case "format" if value in STRING_FORMATS:
                yield Rule("pattern", STRING_FORMATS[value], "string")
            case "properties" | "patternProperties" | "additionalProperties":
                if keyword == _first_of(schema, "properties", "patternProperties", "additionalProperties"):
                    others = read(schema.get("additionalProperties", True))
                    yield Rule(
                        "members", Members(by_name("properties"), by_name("patternProperties"), others), "object"
                    )
            case "required":
                if not isinstance(value, list) or not all(isinstance(key, str) for key in value):
                    raise ValueError(f"required cannot be {json.dumps(value)[:80]}")
                yield Rule(keyword, tuple(value), "object")
            case "propertyNames":
                yield Rule(keyword, read(value), "object")
            case "items" if isinstance(value, list):
                yield Rule("items", Items(tuple(map(read, value)), read(schema.get("additionalItems", True))), "array")
            case "items" | "prefixItems" if keyword == _first_of(schema, "items", "prefixItems"):
                first = tuple(map(read, schema.get("prefixItems", ())))
                yield Rule("items", Items(first, read(schema.get("items", True))), "array")
            case "contains" if schema.get("minContains", 1) == 1:
                yield Rule(keyword, read(value), "array")
            case "contains" if schema["minContains"]:
                yield Rule("unenforced", "minContains", "array")
            case "uniqueItems" if value:
                yield Rule(keyword, None, "array")
            case "$dynamicRef" | "$recursiveRef":
                raise ValueError(f"{keyword} cannot be enforced")
            case _ if keyword in _UNENFORCED and value is not True:
                yield Rule("unenforced", keyword, _UNENFORCED[keyword])

    def _exactly_one(self, nodes: tuple[int, ...]) -> Rule:
        options = [next((r.value for r in self.nodes[max(n, 0)] if r.keyword == "enum"), None) for n in nodes]
        if all(options) and set(Counter(one for own in options for one in own or ()).values()) == {1}:
            return Rule("anyOf", nodes)  # a long list of constants need not be compared in pairs
        alone = (
            self.all_of(node, *(~other for other in nodes[:at] + nodes[at + 1 :])) for at, node in enumerate(nodes)
        )
        return Rule("anyOf", tuple(alone))

    def _one_of_values(self, values: list[Any]) -> Rule:
        scalars = Rule("enum", tuple(spelled(one) for one in values if not isinstance(one, list | dict)))
        others = [self._exactly(one) for one in values if isinstance(one, list | dict)]
        return Rule("anyOf", (self.node(scalars), *others)) if others else scalars

    def _exactly(self, value: Any) -> int:
        if isinstance(value, list):
            items = Items(tuple(map(self._exactly, value)), NOTHING)
            return self.node(*_types(["array"]), Rule("items", items, "array"), Rule("min", len(value), "array"))
        if isinstance(value, dict):
            members = Members(tuple((key, self._exactly(inner)) for key, inner in value.items()), (), NOTHING)
            required = Rule("required", tuple(value), "object")
            return self.node(*_types(["object"]), Rule("members", members, "object"), required)
        return self.node(Rule("enum", (spelled(value),)))


def _first_of(schema: dict[str, Any], *keywords: str) -> str:
    """Keywords that are read together make one rule."""
    return next(keyword for keyword in keywords if keyword in schema)


def _types(names: list[Any]) -> Iterator[Rule]:
    for name in names:
        if name not in (*KINDS, "integer"):
            raise ValueError(f"type cannot be {json.dumps(name)[:80]}")
    yield Rule("type", frozenset("number" if name == "integer" else name for name in names))
    if "integer" in names and "number" not in names:
        yield Rule("multipleOf", 1, "number")
