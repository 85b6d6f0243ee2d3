"""From a request in Anthropic's shape to a chat."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from muster.errors import RequestError
from muster.front.generation import Served
from muster.front.http.exchange import Json
from muster.front.routes.blocks import PASSED_ON, function_tool
from muster.front.routes.bodies import ANY_VALUE, Neutral, read_fields, unsupported
from muster.front.routes.chat_request import Chat

_NEUTRAL: Neutral = {
    **PASSED_ON,
    **dict.fromkeys(("metadata", "service_tier", "cache_control", "inference_geo"), ANY_VALUE),
    "mcp_servers": ([],),
}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Source(msgspec.Struct):
    data: Any = None
    url: str | None = None


class _Block(msgspec.Struct):
    """Of any type, so that one which is not known can be refused by name."""

    type: str
    text: str | None = None
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None
    source: _Source | str | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"]


class _Format(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: _Format | None = None


class _Edit(msgspec.Struct):
    type: str
    keep: Any = None


class _ContextManagement(msgspec.Struct):
    edits: list[_Edit] = []


class _Body(msgspec.Struct, kw_only=True):
    messages: list[_Message]
    system: str | list[_Block] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] = []
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _Output = msgspec.field(default_factory=_Output)
    context_management: _ContextManagement = msgspec.field(default_factory=_ContextManagement)


def read_chat(served: Served, given: Json) -> Chat:
    body = read_fields(given, _Body, _NEUTRAL)
    if any(edit.keep != "all" for edit in body.context_management.edits):
        raise unsupported("context_management", "muster never shortens a conversation, so leave it out")
    if hosted := [tool.type for tool in body.tools if tool.type not in (None, "custom")]:
        message = f"tools of type {hosted[0][:50]!r} are not supported; give each tool an input_schema"
        raise RequestError(message, param="tools", code="unsupported_parameter")
    messages = [{"role": "system", "content": _parts(body.system)}] if body.system else []
    messages += [turn for message in body.messages for turn in _turns(message)]
    choice, wanted = body.tool_choice, body.output_config.format
    translated = {
        "messages": messages,
        "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "tools": [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in body.tools],
        "tool_choice": _CHOICES.get(choice.type) or function_tool(choice.name),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "thinking": body.thinking and body.thinking.type != "disabled",
        "reasoning_effort": body.output_config.effort,
        "response_format": wanted and {"type": "json_schema", "json_schema": {"schema": wanted.schema}},
    }
    return Chat(served, {name: given[name] for name in given.keys() & PASSED_ON.keys()} | translated)


def _turns(message: _Message) -> Iterator[Json]:
    """A chat has each tool's result as a message of its own."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    calls, thoughts, rest, results = [], [], [], 0
    for block in message.content:
        match message.role, block.type:
            case "assistant", "tool_use":
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
            case "assistant", "thinking" | "redacted_thinking":
                thoughts.append(block.thinking)
            case "user", "tool_result":
                results += 1
                content = _parts("Error:") * bool(block.is_error) + _parts(block.content or [])
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            case _:
                rest.append(block)
    if rest or not results:
        yield {"role": message.role, "content": _parts(rest), "tool_calls": calls, "reasoning": "".join(thoughts)}


def _parts(content: str | list[_Block]) -> list[Json]:
    return list(map(_part, [_Block("text", content)] if isinstance(content, str) else content))


def _part(block: _Block) -> Json:
    """The chat refuses one that the model cannot read."""
    if block.type == "image" and isinstance(source := block.source, _Source):
        return {"type": "image_url", "image_url": f"data:;base64,{source.data}" if source.data else source.url}
    return {"type": block.type, "text": block.text}
