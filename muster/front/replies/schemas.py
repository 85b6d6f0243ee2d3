"""What a tool's JSON schema says of an argument. A client's schema may be of any shape, and may refer to itself."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

ONLY_FOR_STRINGS = frozenset(("pattern", "format", "minLength", "maxLength"))
JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


class Allowed(NamedTuple):
    types: set[str]  # the JSON types of which any value will do
    options: list[Any]  # single values, from `enum` and `const`


def allowed_for(key: str, parameters: dict[str, Any]) -> Allowed:
    objects = _parts([parameters], parameters)
    stated = [one[key] for one in _mappings(part.get("properties") for part in objects) if key in one]
    if not stated:
        # A client's pattern is not run, as it could take any time to match: every pattern's schema counts.
        patterns = _mappings(part.get("patternProperties") for part in objects)
        stated = [schema for one in patterns for schema in one.values()]
        stated += [part.get("additionalProperties") for part in objects]
    allowed = Allowed(set(), [])
    for part in _parts(stated, parameters):
        if "const" in part or "enum" in part:
            allowed.options.extend([part["const"]] if "const" in part else as_list(part["enum"]))
        elif "type" in part:
            allowed.types.update(name for name in as_list(part["type"]) if isinstance(name, str))
        elif not ONLY_FOR_STRINGS.isdisjoint(part):
            allowed.types.add("string")
        if part.get("nullable") is True:  # OpenAPI's spelling
            allowed.types.add("null")
    return allowed


def _parts(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas, with all that they refer to or are composed of, each once."""
    found: dict[int, dict[str, Any]] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting += [target(schema.get("$ref"), root), schema.get("then"), schema.get("else")]
            waiting += [part for key in ("anyOf", "oneOf", "allOf") for part in as_list(schema.get(key))]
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
