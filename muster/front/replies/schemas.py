"""What a tool's JSON schema says of an argument. A client's schema may be of any shape, and may refer to itself."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

_ONLY_FOR_STRINGS = frozenset(("pattern", "format", "minLength", "maxLength"))
# What a schema that names no type is taken to mean.
_IMPLIED = {
    "string": _ONLY_FOR_STRINGS,
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
}
JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


class Allowed(NamedTuple):
    types: set[str]  # the JSON types that are not held to single values
    options: list[Any]  # single values, from `enum` and `const`
    takes_any_text: bool  # strings are among the types, and nothing restricts them
    is_conditional: bool  # all of this holds only in some of the schema's alternatives


def allowed_for(key: str | None, parameters: dict[str, Any]) -> Allowed:
    stated = _stated(key, _parts([parameters], parameters))
    types: set[str] = set()
    options: list[Any] = []
    parts = _parts(stated, parameters)
    for part in parts:
        if "const" in part or "enum" in part:
            options += [part["const"]] if "const" in part else as_list(part["enum"])
        elif "type" in part:
            types.update(name for name in as_list(part["type"]) if isinstance(name, str))
        else:
            types.update(name for name, keywords in _IMPLIED.items() if not keywords.isdisjoint(part))
        if part.get("nullable") is True:  # OpenAPI's spelling
            types.add("null")
    types.update(*(JSON_TYPES[type(one)] for one in options if isinstance(one, list | dict)))
    takes_any_text = "string" in types and all(map(_ONLY_FOR_STRINGS.isdisjoint, parts))
    always = _stated(key, _parts([parameters], parameters, with_alternatives=False))
    return Allowed(types, options, takes_any_text, not _mappings(always))


def _stated(key: str | None, objects: list[dict[str, Any]]) -> list[Any]:
    if listed := [one[key] for one in _mappings(part.get("properties") for part in objects) if key in one]:
        return listed
    # A client's pattern is not run, as it could take any time to match: every pattern's schema counts.
    patterns = _mappings(part.get("patternProperties") for part in objects)
    return [schema for one in patterns for schema in one.values()] + [
        part.get("additionalProperties") for part in objects
    ]


def _parts(schemas: list[Any], root: dict[str, Any], *, with_alternatives: bool = True) -> list[dict[str, Any]]:
    """The schemas, with all that they refer to or are composed of, each once."""
    found: dict[int, dict[str, Any]] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting += [target(schema.get("$ref"), root), *as_list(schema.get("allOf"))]
            if with_alternatives:
                waiting += [part for key in ("anyOf", "oneOf", "then", "else") for part in as_list(schema.get(key))]
    return list(found.values())


def target(reference: Any, root: dict[str, Any]) -> Any:
    """Only a pointer into the schema itself is followed; nothing is fetched."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _mappings(values: Iterable[Any]) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
