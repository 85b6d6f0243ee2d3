"""The grammar of tool calls in a model's own form. It allows only what the reader turns into valid arguments."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from muster.front.constraints.constraint import Calls, Offer
from muster.front.constraints.lark import ANY_TEXT, Lark, either, literal, regex, text_without
from muster.front.replies.schemas import JSON_TYPES, ONLY_FOR_STRINGS, as_list, target
from muster.front.replies.syntax import Parameters

Schema = dict[str, Any]

_KEY = r"[\w.:-]{1,128}"
_COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "$dynamicRef", "$recursiveRef"}
_ACROSS_KEYS = {"patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"}
_ACROSS_KEYS |= {"dependencies", "dependentRequired", "dependentSchemas"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment"}
_NOT_STRINGS = {"null", "boolean", "integer", "number", "array", "object"}


def prose(lark: Lark, calls: Calls) -> str:
    """A terminal for text in which the reader finds no call."""
    names = "|".join(offer.name.replace(".", r"\.") for offer in calls.offers)
    sign = calls.syntax.sign.replace("NAME", f"(?:{names})")
    return lark.terminal(text_without(regex(sign) if sign else literal(calls.opener)))


def call_block(lark: Lark, calls: Calls, lead: str, *, all_strict: bool) -> str:
    """The terminal `lead`, and then calls."""
    syntax = calls.syntax
    number = regex(r":\d{1,6}") * syntax.numbered
    rests = {
        f"{literal(syntax.name[0] + offer.name)} {number} {literal(syntax.name[1])}": lark.rule(
            f"{_arguments(lark, calls, offer, offer.strict or all_strict)} {literal(syntax.end)}"
        )
        for offer in calls.offers
    }
    call = lark.rule(either(*(f"{lark.terminal(head)} {rest}" for head, rest in rests.items())))
    if syntax.sign:  # prose ends only with the name
        heads = {lark.terminal(f"{lead} {literal(calls.opener)} {head}"): rest for head, rest in rests.items()}
        first = either(*map(" ".join, heads.items()))
    else:
        first = f"{lark.terminal(f'{lead} {literal(calls.opener)}')} {call}"
    more = f"({literal(syntax.between)} {call})*" if calls.several else ""
    return f"{first} {more} {literal(syntax.last + calls.closer)}"


def _arguments(lark: Lark, calls: Calls, offer: Offer, strict: bool) -> str:
    form, schema = calls.syntax.parameters, offer.schema or {"additionalProperties": False}
    if form is None:
        return lark.json({**(schema if strict else {}), "type": "object"})
    writer = _Writer(lark, form, schema, (form.end, calls.syntax.end, calls.closer))
    try:
        return writer.stated() if strict else writer.free()
    except ValueError as error:
        raise ValueError(f"in the tool {offer.name}, {error}") from None


class _Writer:
    """For forms that have an element for each argument. `ends` are what a string without quotes must not hold."""

    def __init__(self, lark: Lark, form: Parameters, root: Schema, ends: tuple[str, ...]) -> None:
        self._lark, self._form, self._root, self._ends = lark, form, root, ends

    def free(self) -> str:
        one = self._parameter(regex(_KEY), {}, {})
        return f"({one} ({literal(self._form.between)} {one})*)?"

    def stated(self) -> str:
        """The schema's properties in its order, and no others."""
        root, rule = self._root, self._lark.rule
        if unfit := sorted(root.keys() & (_COMPOSING | _ACROSS_KEYS)):
            raise ValueError(
                f"{unfit[0]} cannot be enforced at the top of the parameters in this model's form of a call"
            )
        required, properties = root.get("required", []), root.get("properties", {})
        if unstated := [key for key in required if key not in properties]:
            raise ValueError(f"{unstated[0]} is required, but is not among the properties")
        first = later = '""'  # what may follow if no argument has been written yet, and if one has
        for key, schema in reversed(properties.items()):
            if not (self._form.text_key or re.fullmatch(_KEY, key)):
                raise ValueError(f"this model's form of a call has no way to write the parameter {key!r}")
            own = f"{self._parameter(literal(key), schema, self._standing_alone(key))} {later}"
            after = f"{literal(self._form.between)} {own}"
            first, later = (own, after) if key in required else (f"{own} | {first}", f"{after} | {later}")
            first, later = rule(first), rule(later)
        return first

    def _standing_alone(self, key: str) -> Schema:
        schema = self._root["properties"][key]
        if "$ref" not in json.dumps(schema):
            return {"allOf": [schema]}
        pointer = quote(key.replace("~", "~0").replace("/", "~1"))
        root = json.loads(json.dumps(self._root).replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return {"$defs": {"root": root}, "$ref": f"#/$defs/root/properties/{pointer}"}

    def _parameter(self, key: str, schema: Any, alone: Schema) -> str:
        lark, form = self._lark, self._form

        def named(around: tuple[str, str]) -> str:
            return lark.terminal(f"{literal(around[0])} {key} {literal(around[1])}")

        if form.text_key is None:
            return lark.rule(f"{named(form.key)} {lark.json(alone)} {literal(form.end)}")
        branches = list(self._branches(schema))
        strings = [branch for branch in branches if "string" in _types(branch)]
        others = set().union(*map(_types, branches)) & _NOT_STRINGS
        texts = either(*map(_strings, strings)) + " & " + text_without(*(literal(e.strip()) for e in self._ends if e))
        if form.text_key == form.key and any(_options(branch) is None for branch in strings):
            others &= {"null", "array", "object"}  # the reader would take a number for a string, and these never
            if others - {"null"}:
                texts += " & ~" + regex(r"\s*[\[{](?s:.*)")
        ways = [f"{named(form.text_key)} {lark.terminal(f'({texts}) {literal(form.end)}')}"] if strings else []
        if others:
            ways.append(f"{named(form.key)} {lark.json(alone | {'type': sorted(others)})} {literal(form.end)}")
        if not ways:
            raise ValueError(f"no value fits the parameter {key}")
        return lark.rule(either(*ways))

    def _branches(self, schema: Any) -> Iterator[Schema]:
        """Schemas with no `$ref` or `anyOf` at their top, of which a value must match one."""
        if not isinstance(schema, dict):
            yield from [{}] if schema is True else []
            return
        rest = {name: value for name, value in schema.items() if name not in _NOTES}
        if "$ref" in rest:
            inner = [target(rest.pop("$ref"), self._root)]
        elif "anyOf" in rest:
            inner = rest.pop("anyOf")
        elif len(rest.get("allOf", ())) == 1:
            inner = rest.pop("allOf")
        else:
            yield rest
            return
        for branch in (branch for one in inner for branch in self._branches(one)):
            if any(rest.get(name, value) != value for name, value in branch.items()):
                raise ValueError("a keyword cannot be given twice for one parameter in this model's form of a call")
            yield from self._branches(branch | rest)


def _options(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _types(schema: Schema) -> set[str]:
    """Those that are written for it. A schema that names none gets strings only if it speaks of nothing else."""
    if (options := _options(schema)) is not None:
        types = {name for option in options for name in JSON_TYPES.get(type(option), {"string"})}
        return types & set(as_list(schema.get("type", list(types))))
    if "type" in schema:
        return set(as_list(schema["type"]))
    return {"string"} if schema.keys() & ONLY_FOR_STRINGS else _NOT_STRINGS | (set() if schema else {"string"})


def _strings(schema: Schema) -> str:
    """A terminal's expression for its strings, without quotes or escapes."""
    if unfit := sorted(schema.keys() & ({"format"} | _COMPOSING - {"enum", "const"})):
        raise ValueError(f"{unfit[0]} cannot be enforced on a string that this model writes without quotes")
    demands = [ANY_TEXT]
    if (options := _options(schema)) is not None:
        demands.append(either(*(literal(option) or '""' for option in options if isinstance(option, str))))
    if schema.keys() & {"minLength", "maxLength"}:
        demands.append(regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"))
    if pattern := schema.get("pattern"):
        parts = re.fullmatch(r"(\^?)((?:\\.|[^\\])*?)(\$?)", pattern, re.DOTALL)
        start, middle, end = parts.groups() if parts else ("", pattern, "")
        demands.append(f"({'' if start else ANY_TEXT} {regex(middle)} {'' if end else ANY_TEXT})")
    return f"({' & '.join(demands)})"
