"""From a request in the shape of OpenAI's Responses API to a chat."""

from typing import Annotated, Any, Literal

import msgspec

from muster.errors import RequestError
from muster.front.generation import Served
from muster.front.http.exchange import Json
from muster.front.routes.blocks import PASSED_ON, function_tool
from muster.front.routes.bodies import ANY_VALUE, Neutral, read_fields, unsupported
from muster.front.routes.chat_request import Chat
from muster.front.routes.openai import NEUTRAL_OPENAI

_STATELESS = "muster stores no responses. Leave it out, and send the whole conversation as input"
_OF_STORAGE = ("store", "previous_response_id", "conversation", "background", "prompt")
_NEUTRAL: Neutral = {
    **NEUTRAL_OPENAI,
    **PASSED_ON,
    **dict.fromkeys(_OF_STORAGE, (False,)),
    "stream_options": ANY_VALUE,  # only has padding, which muster never adds
    "max_tool_calls": ANY_VALUE,  # counts only tools that OpenAI hosts
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "include": ([], ["reasoning.encrypted_content"]),  # reasoning comes in the clear, and can be sent back so
}
_PART_TYPES = {"input_text": "text", "output_text": "text", "input_image": "image_url"}


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None


class _Item(msgspec.Struct):
    """Of any type, so that one which is not known can be refused by name."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str = ""
    arguments: Any = None
    output: str | list[_Part] | None = None


class _Tool(msgspec.Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _NamedChoice(msgspec.Struct):
    type: Literal["function"]
    name: str


class _Format(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Text(msgspec.Struct, forbid_unknown_fields=True):
    format: _Format | None = None
    verbosity: Literal["medium"] | None = None


class _Reasoning(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None
    summary: str | None = None  # the whole reasoning comes, and no summary


class _Body(msgspec.Struct, kw_only=True):
    input: str | list[_Item]
    instructions: str = ""
    max_output_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)


def read_chat(served: Served, given: Json) -> Chat:
    if stored := [name for name in _OF_STORAGE if given.get(name)]:
        raise unsupported(stored[0], _STATELESS)
    body = read_fields(given, _Body, _NEUTRAL)
    if hosted := [tool.type for tool in body.tools if tool.type != "function"]:
        message = f"tools of type {hosted[0][:50]!r} are not supported; only those of type 'function' are"
        raise RequestError(message, param="tools", code="unsupported_parameter")
    if not all(tool.name for tool in body.tools):
        raise RequestError("each tool needs a name at its top; on this route it is not inside function", param="tools")
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    choice, wanted = body.tool_choice, body.text.format or _Format()
    schema = None if wanted.schema is None else {"schema": wanted.schema}
    translated = {
        "messages": system + _messages(items),
        "max_tokens": body.max_output_tokens,
        "tools": [function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in body.tools],
        "tool_choice": choice if isinstance(choice, str) else function_tool(choice.name),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
        "response_format": {"type": wanted.type, "json_schema": schema},
    }
    return Chat(served, {name: given[name] for name in given.keys() & PASSED_ON.keys()} | translated)


def _messages(items: list[_Item]) -> list[Json]:
    """The model's reasoning, text and calls are items of their own. In a chat, those in a row are one message."""
    messages: list[Json] = []

    def models_turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": [], "reasoning": ""})
        return messages[-1]

    for index, item in enumerate(items):
        match item.type, item.role:
            case "message", "assistant":
                models_turn()["content"] += _parts(item.content)
            case "message", str(role):
                messages.append({"role": role, "content": _parts(item.content)})
            case "reasoning", _:
                thoughts = _parts(item.content or item.summary)
                models_turn()["reasoning"] += "\n".join(part["text"] or "" for part in thoughts)
            case "function_call", _:
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                models_turn()["tool_calls"].append(call)
            case "function_call_output", _:
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)})
            case "message", None:
                raise RequestError(f"input[{index}] has no role", param="input")
            case _:
                message = f"input[{index}] is of type {item.type[:50]!r}; muster takes messages, reasoning, "
                message += "function calls and their outputs, and stores none that an item could refer to"
                raise RequestError(message, param="input", code="unsupported_parameter")
    return messages


def _parts(content: str | list[_Part] | None) -> list[Json]:
    """The chat refuses those that the model cannot read."""
    parts = [_Part("text", content)] if isinstance(content, str) else content or []
    return [msgspec.structs.asdict(part) | {"type": _PART_TYPES.get(part.type, part.type)} for part in parts]
