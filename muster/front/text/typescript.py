"""Tools as the TypeScript declarations that Kimi-K2.5 was trained on.

Its template takes them as `tools_ts_str`, from code in the checkpoint that muster never runs. The text must equal that
code's, even where it is odd TypeScript.
"""

import json
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

VARIABLE = "tools_ts_str"

_INDENT = "  "
_MOST_LEVELS = 32  # each makes every line below it longer
_IN_A_UNION = {
    **{name: name for name in ("string", "number", "boolean", "null")},
    **{"integer": "number", "object": "{}", "array": "Array<any>"},
}
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_ENUM_TYPES: dict[str, Any] = {"string": str, "number": int | float, "integer": int, "boolean": bool}
_ROOT = "parameters"  # the name of a function's argument type, if that refers to itself


def tool_variables(tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """If any schema cannot be declared, there are no declarations, and the template writes all tools as JSON."""
    ordered = tools
    try:
        ordered = json.loads(json.dumps(tools, sort_keys=True))
        functions = "\n".join(_Function().declare(tool["function"]) for tool in ordered)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # a schema may hold any JSON
        return {"tools": ordered}
    return {"tools": ordered, VARIABLE: f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"}


class _Function:
    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False

    def declare(self, function: dict[str, Any]) -> str:
        schema = function.get("parameters") or {}
        argument, interfaces = self._object(schema, ""), ""
        if self._is_recursive:
            fields = [text for _, text in self._fields(schema, _INDENT)]
            argument, interfaces = _ROOT, f"interface {_ROOT} {_braced(fields, '')}\n"
        for name, definition in list(self._definitions.items()):
            interfaces += _comment(definition.get("description"), "")
            interfaces += f"interface {name} {self._type(definition, '')}\n"
        comment = _comment(function.get("description"), "")
        return f"{interfaces}{comment}type {function['name']} = (_: {argument}) => any;"

    def _type(self, schema: Any, indent: str) -> str:
        if len(indent) > _MOST_LEVELS * len(_INDENT):
            raise ValueError("the schema is too deep")
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return _enum(schema)
        match schema["type"]:
            case list(names):
                return " | ".join(_IN_A_UNION[name] for name in names)
            case "object":
                return self._object(schema, indent)
            case "array":
                items, inner = schema.get("items") or {}, indent + _INDENT
                if notes := _notes(items, inner):
                    return f"Array<\n{notes}{inner}{self._type(items, inner)}\n{indent}>"
                return f"Array<{self._type(items, indent)}>"
            case "integer":
                return "number"
            case name:
                return str(name)

    def _reference(self, target: str) -> str:
        if target == "#":
            self._is_recursive = True
            return _ROOT
        name = target.rpartition("/")[2]
        if not target.startswith("#/$defs/") or name not in self._definitions:
            raise ValueError(f"{target} is not among the definitions")
        return name

    def _object(self, schema: dict[str, Any], indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner = indent + _INDENT
        fields = [text for _, text in sorted(self._fields(schema, inner), key=itemgetter(0))]
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braced(fields, indent)

    def _fields(self, parent: dict[str, Any], indent: str) -> Iterator[tuple[bool, str]]:
        """Whether each is optional, and its text."""
        required = set(parent.get("required", ())) if "properties" in parent else ()
        for name, schema in parent.get("properties", {}).items():
            notes, optional = _notes(schema, indent), name not in required
            if isinstance(schema, dict) and (default := schema.get("default")) is not None:
                spelled = default if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
                notes += f"{indent}// Default: {spelled}\n"
            yield optional, f"{notes}{indent}{name}{'?' if optional else ''}: {self._type(schema, indent)}"


def _enum(schema: dict[str, Any]) -> str:
    stated = schema.get("type")
    if isinstance(stated, list):
        (stated,) = [name for name in stated if name != "null"] or stated
    kind = _ENUM_TYPES.get(stated or "", object)
    if not all(value is None or isinstance(value, kind) for value in schema["enum"]):
        raise ValueError(f"a value of the enum is no {stated}")
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])


def _braced(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    """The lines of comment above a type: its description, and its bounds."""
    if isinstance(schema, bool):
        return ""
    kind = schema.get("type")
    is_plain = isinstance(kind, str) and schema.keys().isdisjoint(("$ref", "anyOf", "enum"))
    bounds = ", ".join(f"{key}: {schema[key]}" for key in _BOUNDS.get(kind, ()) if key in schema) if is_plain else ""
    return _comment(schema.get("description"), indent) + (f"{indent}// {bounds}\n" if bounds else "")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
