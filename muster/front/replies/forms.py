"""The forms in which model families write tool calls: how a block of calls is found, read and written."""

# ruff: noqa: RUF001  (DeepSeek spells its markers with full-width bars)

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

from muster.front.replies import pythonic
from muster.front.replies.calls import Call, Schemas
from muster.front.replies.schemas import JSON_TYPES, allowed_for
from muster.front.replies.syntax import Parameters, Syntax

_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_BEGIN, _SEPARATOR, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DSML = "｜DSML｜"
_CODER_KEY, _GLM_KEY = ("<parameter=", ">\n"), ("<arg_key>", "</arg_key><arg_value>")
_CODER_VALUE, _DSML_VALUE = ("<parameter=", "</parameter>"), (f"<{_DSML}parameter", f"</{_DSML}parameter>")
_KIMI_BEGIN, _KIMI_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_KIMI_CALL, _KIMI_ARGUMENTS, _KIMI_CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_KIMI = Syntax(name=(f"{_KIMI_CALL}functions.", _KIMI_ARGUMENTS), numbered=True, end=_KIMI_CALL_END)
_JSON_STRINGS = {'"': '"'}


@dataclass(frozen=True, kw_only=True)
class ToolForm:
    opener: str
    closer: str
    # Set where the opener is a mere bracket, which prose has too: what must follow it, and every start of that.
    # Such brackets nest, and their calls count only if they name a tool on offer.
    head: tuple[re.Pattern[str], re.Pattern[str]] | None = None
    quotes: Mapping[str, str]  # the starts and ends of values, in which a closer closes nothing
    escapes: bool = False  # whether a backslash takes the meaning from the end of a value
    separators: str = ""  # besides white space, what may stand between blocks
    tags: tuple[str, ...] = ()  # its other markup
    read: Callable[[str, Schemas], list[Call]]  # given what is between opener and closer; raises ValueError
    write: Callable[[Sequence[Call]], str]
    syntax: Syntax
    call_id: Callable[[str, int], str] | None = None  # from its name and number, where a template writes only the id

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, *self.quotes, *self.quotes.values(), *self.tags


def _loads(text: str) -> Any:
    return json.loads(text, strict=False)  # models write line breaks into strings as they are


def _split(text: str, closer: str, value: tuple[str, str]) -> list[str]:
    """At each `closer` that is not between the start and the end of a `value`."""
    pieces, start, in_value = [], 0, False
    for found in re.finditer("|".join(map(re.escape, (closer, *value))), text):
        if found[0] != closer:
            in_value = found[0] == value[0]
        elif not in_value:
            pieces.append(text[start : found.start()])
            start = found.end()
    return [*pieces, text[start:]]


def _elements(text: str, opener: str, closer: str, value: tuple[str, str] | None = None) -> Iterator[str]:
    """What is inside each of a row of elements, which only white space may part."""
    *elements, rest = _split(text, closer, value) if value else text.split(closer)
    for element in elements:
        before, found, inside = element.partition(opener)
        if before.strip() or not found:
            raise ValueError(f"expected {opener}")
        yield inside
    if rest.strip():
        raise ValueError(f"expected {closer}")


def _cut(text: str, separator: str) -> tuple[str, str]:
    before, after = text.split(separator, 1)
    return before, after


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def typed(text: str, schema: dict[str, Any] | None, key: str | None, *, no_string: bool = False) -> Any:
    """Where strings go unquoted, only the schema tells the postcode "10115" from a number.

    A `key` of None stands for any that the schema does not list.
    """
    types, options, takes_any_text, is_conditional = allowed_for(key, schema or {})
    try:
        value = _loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    is_allowed = value in options or not types.isdisjoint(JSON_TYPES.get(type(value), ()))
    is_allowed |= is_conditional and (no_string or "string" not in types)
    if no_string and is_allowed:
        return value
    if text in options:
        return text
    if takes_any_text:  # so it gives way only to what no one means as text
        return value if is_allowed and (text == "null" or isinstance(value, list | dict)) else text
    if "string" in types:
        return value if is_allowed and not isinstance(value, str) else text
    return value if is_allowed or not any(isinstance(option, str) for option in options) else text


def _read_json(text: str, _: Schemas) -> list[Call]:
    value = _loads(text)
    if not isinstance(value, dict):
        raise ValueError("expected an object")
    arguments = value.get("arguments", value.get("parameters", {}))
    return [Call.of(value.get("name"), _loads(arguments) if isinstance(arguments, str) else arguments)]


def _write_json(call: Call, key: str) -> str:
    return f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "{key}": {call.arguments}}}'


def _read_deepseek(text: str, _: Schemas) -> list[Call]:
    """V3 writes `function<sep>NAME` and a fenced JSON block; V3.1 writes `NAME<sep>JSON`."""
    calls = []
    for element in _elements(text, _CALL_BEGIN, _CALL_END):
        name, arguments = _cut(element, _SEPARATOR)
        if name.strip() == "function" and not arguments.lstrip().startswith("{"):
            name, fenced = _cut(arguments, "```")
            arguments = fenced.removeprefix("json").rstrip().removesuffix("```")
        calls.append(Call.of(name, _loads(arguments.strip() or "{}")))
    return calls


def _deepseek(before_name: str, after_name: str, after_arguments: str, between: str) -> ToolForm:
    syntax = Syntax(name=(_CALL_BEGIN + before_name, after_name), end=after_arguments + _CALL_END, between=between)

    def write(calls: Sequence[Call]) -> str:
        written = (call.name.join(syntax.name) + call.arguments + syntax.end for call in calls)
        return _CALLS_BEGIN + between.join(written) + _CALLS_END

    return ToolForm(
        opener=_CALLS_BEGIN,
        closer=_CALLS_END,
        quotes=_JSON_STRINGS,
        escapes=True,
        tags=(_CALL_BEGIN, _SEPARATOR, _CALL_END),
        read=_read_deepseek,
        write=write,
        syntax=syntax,
    )


def _kimi_id(name: str, number: int) -> str:
    return f"functions.{name}:{number}"


def _read_kimi(text: str, _: Schemas) -> list[Call]:
    pairs = (_cut(element, _KIMI_ARGUMENTS) for element in _elements(text, _KIMI_CALL, _KIMI_CALL_END))
    return [
        Call.of(_KIMI.tool_named(written.strip().removeprefix("functions.")), _loads(arguments.strip() or "{}"))
        for written, arguments in pairs
    ]


def _write_kimi(calls: Sequence[Call]) -> str:
    written = (
        f"{_KIMI_CALL}{_kimi_id(call.name, number)}{_KIMI_ARGUMENTS}{call.arguments}{_KIMI_CALL_END}"
        for number, call in enumerate(calls)
    )
    return _KIMI_BEGIN + "".join(written) + _KIMI_END


def _read_dsml(text: str, schemas: Schemas) -> list[Call]:
    calls = []
    for invoke in _elements(text, f'<{_DSML}invoke name="', f"</{_DSML}invoke>", _DSML_VALUE):
        name, inside = _cut(invoke, '">')
        if inside.lstrip().startswith("{"):  # the model sometimes writes JSON in place of parameters
            calls.append(Call.of(name, _loads(inside)))
            continue
        arguments = {}
        for parameter in _elements(inside, f'<{_DSML}parameter name="', f"</{_DSML}parameter>"):
            attributes, value = _cut(parameter, '">')
            key, is_string = _cut(attributes, '" string="')
            arguments[key] = value if is_string == "true" else typed(value, schemas.get(name), key, no_string=True)
        calls.append(Call.of(name, arguments))
    return calls


def _write_dsml(block: str, calls: Sequence[Call]) -> str:
    lines = [f"<{_DSML}{block}>"]
    for call in calls:
        lines.append(f'<{_DSML}invoke name="{call.name}">')
        for key, value in call.values.items():
            is_string = json.dumps(isinstance(value, str))
            lines.append(f'<{_DSML}parameter name="{key}" string="{is_string}">{_spell(value)}</{_DSML}parameter>')
        lines.append(f"</{_DSML}invoke>")
    return "\n".join([*lines, f"</{_DSML}{block}>"])


def _dsml(block: str) -> ToolForm:
    return ToolForm(
        opener=f"<{_DSML}{block}>",
        closer=f"</{_DSML}{block}>",
        quotes=dict([_DSML_VALUE]),
        read=_read_dsml,
        write=partial(_write_dsml, block),
        syntax=Syntax(
            name=(f'\n<{_DSML}invoke name="', '">'),
            parameters=Parameters(
                key=(f'\n<{_DSML}parameter name="', '" string="false">'),
                text_key=(f'\n<{_DSML}parameter name="', '" string="true">'),
                end=f"</{_DSML}parameter>",
            ),
            end=f"\n</{_DSML}invoke>",
            last="\n",
            on_new_lines=(f"\n</{_DSML}invoke>",),  # an empty line stands for no arguments
        ),
    )


def _read_glm(text: str, schemas: Schemas) -> list[Call]:
    name = text.partition("<")[0]
    arguments = {}
    for pair in _elements(text[len(name) :], "<arg_key>", "</arg_value>"):
        key, rest = _cut(pair, "</arg_key>")
        arguments[key.strip()] = typed(_cut(rest, "<arg_value>")[1], schemas.get(name.strip()), key.strip())
    return [Call.of(name, arguments)]


def _write_glm(call: Call) -> str:
    pairs = (f"<arg_key>{key}</arg_key><arg_value>{_spell(value)}</arg_value>" for key, value in call.values.items())
    return call.name + "".join(pairs)


def _read_qwen_coder(text: str, schemas: Schemas) -> list[Call]:
    calls = []
    for function in _elements(text, "<function=", "</function>", _CODER_VALUE):
        name, inside = map(str.strip, _cut(function, ">"))
        pairs = (_cut(parameter, ">") for parameter in _elements(inside, "<parameter=", "</parameter>"))
        values = {key: value.removeprefix("\n").removesuffix("\n") for key, value in pairs}
        calls.append(Call.of(name, {key: typed(value, schemas.get(name), key) for key, value in values.items()}))
    return calls


def _write_qwen_coder(call: Call) -> str:
    parameters = (f"<parameter={key}>\n{_spell(value)}\n</parameter>\n" for key, value in call.values.items())
    return f"\n<function={call.name}>\n{''.join(parameters)}</function>\n"


def _write_pythonic(calls: Sequence[Call]) -> str:
    written = (f"{call.name}({', '.join(starmap(pythonic.write_argument, call.values.items()))})" for call in calls)
    return f"[{', '.join(written)}]"


def _in_tags(write_call: Callable[[Call], str], between: str) -> Callable[[Sequence[Call]], str]:
    return lambda calls: between.join(f"<tool_call>{write_call(call)}</tool_call>" for call in calls)


FORMS = {
    "pythonic": ToolForm(
        opener="[",
        closer="]",
        head=(re.compile(r"\s{0,32}[\w.:-]{1,128} ?\("), re.compile(r"\s{0,32}(?:[\w.:-]{1,128} ?)?")),
        quotes={quote: quote for quote in ("'", '"', "'''", '"""')},
        escapes=True,
        read=lambda text, _: pythonic.read_calls(f"[{text}]"),
        write=_write_pythonic,
        syntax=Syntax(
            name=("", "("),
            parameters=Parameters(key=("", "="), between=", "),
            end=")",
            between=", ",
            sign=r"\[\s*NAME ?\(",
        ),
    ),
    "llama3": ToolForm(
        opener="{",
        closer="}",
        head=(re.compile(r'\s{0,32}"(?:name|type|parameters)"'), re.compile(r'\s{0,32}(?:"[a-z]{0,10})?')),
        quotes=_JSON_STRINGS,
        escapes=True,
        separators=";,",
        read=lambda text, schemas: _read_json(f"{{{text}}}", schemas),
        write=lambda calls: "; ".join(_write_json(call, "parameters") for call in calls),
        syntax=Syntax(name=('"name": "', '", "parameters": '), between="}; {", sign=r'"name"\s*:\s*"NAME"'),
    ),
    "qwen": ToolForm(
        opener="<tool_call>",
        closer="</tool_call>",
        quotes=_JSON_STRINGS,
        escapes=True,
        read=_read_json,
        write=_in_tags(lambda call: f"\n{_write_json(call, 'arguments')}\n", "\n"),
        syntax=Syntax(name=('\n{"name": "', '", "arguments": '), end="}\n", between="</tool_call>\n<tool_call>"),
    ),
    "qwen3_coder": ToolForm(
        opener="<tool_call>",
        closer="</tool_call>",
        quotes=dict([_CODER_VALUE]),
        read=_read_qwen_coder,
        write=_in_tags(_write_qwen_coder, "\n"),
        syntax=Syntax(
            name=("\n<function=", ">\n"),
            parameters=Parameters(key=_CODER_KEY, text_key=_CODER_KEY, end="\n</parameter>\n"),
            end="</function>\n",
            between="</tool_call>\n<tool_call>",
        ),
    ),
    "glm": ToolForm(
        opener="<tool_call>",
        closer="</tool_call>",
        quotes={"<arg_value>": "</arg_value>"},
        tags=("<arg_key>", "</arg_key>"),
        read=_read_glm,
        write=_in_tags(_write_glm, ""),
        syntax=Syntax(
            name=("", ""),
            parameters=Parameters(key=_GLM_KEY, text_key=_GLM_KEY, end="</arg_value>"),
            between="</tool_call><tool_call>",
            on_new_lines=("<arg_key>", "<arg_value>", "<tool_call>", "</tool_call>"),  # GLM-4.5 and GLM-4.6
        ),
    ),
    "kimi_k2": ToolForm(
        opener=_KIMI_BEGIN,
        closer=_KIMI_END,
        quotes=_JSON_STRINGS,
        escapes=True,
        tags=(_KIMI_CALL, _KIMI_ARGUMENTS, _KIMI_CALL_END),
        read=_read_kimi,
        write=_write_kimi,
        syntax=_KIMI,
        call_id=_kimi_id,
    ),
    "deepseekv3": _deepseek(f"function{_SEPARATOR}", "\n```json\n", "\n```", "\n"),
    "deepseekv31": _deepseek("", _SEPARATOR, "", ""),
    "deepseekv32": _dsml("function_calls"),
    "deepseekv4": _dsml("tool_calls"),
}

# A template shows the form that its model was trained on. The first row whose signs are all in it decides.
_SIGNS = (
    ("deepseekv32", [_DSML, "function_calls"]),
    ("deepseekv4", [_DSML, "tool_calls>", "invoke"]),
    ("deepseekv3", [_SEPARATOR, "```json"]),
    ("deepseekv31", [_SEPARATOR]),
    ("kimi_k2", [_KIMI_BEGIN]),
    ("glm", ["<arg_key>"]),
    ("qwen3_coder", ["<tool_call>", "<function="]),
    ("qwen", ["<tool_call>"]),
    ("llama3", ["<|start_header_id|>", '"parameters"']),
)


def form_of_template(source: str) -> str | None:
    return next((name for name, signs in _SIGNS if all(sign in source for sign in signs)), None)
