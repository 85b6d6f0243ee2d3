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
from muster.front.routes.responses_tools import Offered, Tool, custom_arguments, full_name, offered_tools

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
    **dict.fromkeys(("client_metadata", "access_programs", "background_options", "storage_routing"), ANY_VALUE),
}
_WITH_TOOLS = ("additional_tools", "tool_search_output")
_PART_TYPES = {"input_text": "text", "output_text": "text", "input_image": "image_url"}


class _Part(msgspec.Struct):
    type: str = "text"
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
    name: str | None = None
    arguments: Any = None
    namespace: str | None = None
    input: Any = None
    output: str | list[_Part] | _Part | None = None
    tools: list[Tool] = []


class _NamedChoice(msgspec.Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _Format(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Text(msgspec.Struct, forbid_unknown_fields=True):
    format: _Format | None = None
    verbosity: str | None = None  # no template has a setting for it


class _Reasoning(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None
    summary: str | None = None  # the whole reasoning comes, and no summary
    generate_summary: str | None = None
    context: str | None = None  # the template decides which earlier reasoning is shown
    mode: Literal["standard"] | None = None


class _Body(msgspec.Struct, kw_only=True):
    input: str | list[_Item]
    instructions: str = ""
    max_output_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    include: list[str] = []  # reasoning comes in the clear, and the rest is of tools that OpenAI hosts
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)


def read_chat(served: Served, given: Json) -> tuple[Chat, dict[str, Offered]]:
    if stored := [name for name in _OF_STORAGE if given.get(name)]:
        raise unsupported(stored[0], _STATELESS)
    body = read_fields(given, _Body, _NEUTRAL)
    if "message.output_text.logprobs" in body.include:
        raise unsupported("include", "ask /v1/chat/completions for log-probabilities")
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    tools = offered_tools([*body.tools, *(tool for item in items if item.type in _WITH_TOOLS for tool in item.tools)])
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    choice, wanted = body.tool_choice, body.text.format or _Format()
    schema = None if wanted.schema is None else {"schema": wanted.schema}
    translated = {
        "messages": system + _messages(items),
        "max_tokens": body.max_output_tokens,
        "tools": [tool.for_chat() for tool in tools.values()],
        "tool_choice": choice if isinstance(choice, str) else function_tool(full_name(choice.namespace, choice.name)),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
        "response_format": {"type": wanted.type, "json_schema": schema},
    }
    return Chat(served, {name: given[name] for name in given.keys() & PASSED_ON.keys()} | translated), tools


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
            case "function_call" | "custom_tool_call", _:
                arguments = item.arguments if item.type == "function_call" else custom_arguments(item.input)
                function = {"name": full_name(item.namespace, item.name or ""), "arguments": arguments}
                models_turn()["tool_calls"].append({"id": item.call_id, "function": function})
            case "function_call_output" | "custom_tool_call_output", _:
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)})
            case "message", None:
                raise RequestError(f"input[{index}] has no role", param="input")
            # Earlier ones, such as a search that another server ran, are left out: the client cannot mend its history.
            case kind, _ if kind == "item_reference" or (index == len(items) - 1 and kind not in _WITH_TOOLS):
                message = f"input[{index}] is of type {kind[:50]!r}; muster takes messages, reasoning, "
                message += "calls and their outputs, and stores none that an item could refer to"
                raise RequestError(message, param="input", code="unsupported_parameter")
    return messages


def _parts(content: str | list[_Part] | _Part | None) -> list[Json]:
    """The chat deals with those that the model cannot read."""
    if isinstance(content, str):
        content = _Part("text", content)
    parts = [content] if isinstance(content, _Part) else content or []
    return [msgspec.structs.asdict(part) | {"type": _PART_TYPES.get(part.type, part.type)} for part in parts]
