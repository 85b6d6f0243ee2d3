"""From a request in Anthropic's shape to a chat."""

import json
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from muster.errors import RequestError
from muster.front.generation import Served
from muster.front.http.exchange import Json
from muster.front.routes.blocks import PASSED_ON, function_tool
from muster.front.routes.bodies import ANY_VALUE, Neutral, read_fields, unsupported
from muster.front.routes.chat_request import Chat
from muster.front.text import probes

_NEUTRAL: Neutral = {
    **PASSED_ON,
    **dict.fromkeys(("metadata", "service_tier", "cache_control", "inference_geo", "speed"), ANY_VALUE),
    **dict.fromkeys(("diagnostics", "billing_policy", "fallbacks", "server_timeout_minutes"), ANY_VALUE),
    "container": ANY_VALUE,  # for tools that Anthropic hosts
    "mcp_servers": ([],),
}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_HOSTED_TOOLS = ("web_search_", "web_fetch_", "code_execution_", "tool_search_", "advisor_")  # each with a date


class _Source(msgspec.Struct):
    type: str = ""
    data: Any = None
    url: str | None = None


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def for_chat(self) -> Json:
        return function_tool(self.name, self.description, self.input_schema, self.strict)


class _ChangedTool(msgspec.Struct):
    name: str = ""
    definition: _Tool | None = None


class _Block(msgspec.Struct):
    """Of any type, so that one which is not known can be named."""

    type: str
    text: str | None = None
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[_Block] | _Block | None" = None
    is_error: bool | None = None
    source: _Source | str | None = None
    tool_name: str = ""
    tool: _ChangedTool | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block] | None = None
    clear_at: str | None = None


class _ToolChoice(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _Format(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None
    format: _Format | None = None
    task_budget: Any = None  # advice that only Anthropic's models were trained to take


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
    edits = body.context_management.edits  # the template decides which thinking is kept
    if any(edit.keep != "all" and not edit.type.startswith("clear_thinking_") for edit in edits):
        raise unsupported("context_management", "muster never shortens a conversation, so leave it out")
    tools, unlisted = _tools(body)
    undescribed = {tool.name: tool for tool in tools if tool.name in unlisted}
    messages = [{"role": "system", "content": _parts(body.system, undescribed)}] if body.system else []
    messages += [turn for message in _shown(body.messages) for turn in _turns(message, undescribed)]
    choice, wanted = body.tool_choice, body.output_config.format
    translated = {
        "messages": messages,
        "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "tools": [tool.for_chat() for tool in tools],
        "tool_choice": _CHOICES.get(choice.type) or function_tool(choice.name),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "thinking": _thinks(served, body.thinking),
        "reasoning_effort": body.output_config.effort,
        "response_format": wanted and {"type": "json_schema", "json_schema": {"schema": wanted.schema}},
    }
    passed_on = {name: given[name] for name in given.keys() & PASSED_ON.keys()}
    # This API needs a max_tokens, so clients send a large one whatever the context.
    return Chat(served, passed_on | translated, unlisted=unlisted, fit_reply=True)


def _thinks(served: Served, thinking: _Thinking | None) -> bool | None:
    """Claude Code turns thinking off for its small requests, which must not fail on a model that always thinks."""
    template = served.generator.text.template
    if thinking is None or (template and probes.always_thinks(template)):
        return None
    return thinking.type != "disabled"


def _tools(body: _Body) -> tuple[list[_Tool], set[str]]:
    """Those that the client runs, and the names of those that a message describes when it loads them.

    Listing such a tool at the top would change the start of the prompt, and nothing would be cached.
    """
    blocks = (block for message in body.messages if isinstance(message.content, list) for block in message.content)
    added = [block.tool.definition for block in blocks if block.tool and block.tool.definition]
    tools = [tool for tool in (*body.tools, *added) if not (tool.type or "").startswith(_HOSTED_TOOLS)]
    if schemaless := [tool.type for tool in tools if tool.type not in (None, "custom")]:
        message = f"tools of type {schemaless[0][:50]!r} are not supported; give each tool an input_schema"
        raise RequestError(message, param="tools", code="unsupported_parameter")
    can_load = not any((tool.type or "").startswith("tool_search_") for tool in body.tools)
    listed = {tool.name for tool in body.tools if not (tool.defer_loading and can_load)}
    return tools, {tool.name for tool in tools} - listed


def _shown(messages: list[_Message]) -> Iterator[_Message]:
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        is_cleared = message.clear_at == "next_user_message" and index < last_user
        if message.role != "system" or (message.content and not is_cleared):
            yield message


def _turns(message: _Message, tools: dict[str, _Tool]) -> Iterator[Json]:
    """A chat has each tool's result as a message of its own."""
    if not isinstance(message.content, list):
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
                content = _parts(block.content or [], tools)
                if block.is_error:
                    content.insert(0, _text("Error:"))
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            case _:
                rest.append(block)
    if rest or not results:
        content = _parts(rest, tools)
        yield {"role": message.role, "content": content, "tool_calls": calls, "reasoning": "".join(thoughts)}


def _parts(content: str | list[_Block] | _Block, tools: dict[str, _Tool]) -> list[Json]:
    if isinstance(content, str):
        return [_text(content)]
    return [_part(block, tools) for block in (content if isinstance(content, list) else [content])]


def _part(block: _Block, tools: dict[str, _Tool]) -> Json:
    """A tool is described once, and then leaves `tools`. The chat deals with a part that the model cannot read."""
    match block:
        case _Block(type="image", source=_Source() as source):
            return {"type": "image_url", "image_url": f"data:;base64,{source.data}" if source.data else source.url}
        case _Block(type="document", source=_Source(type="text", data=str(text))):
            return _text(text)
        case _Block(type="tool_reference"):
            return _loaded(tools.pop(block.tool_name, _Tool(block.tool_name)))
        case _Block(type="tool_addition", tool=_ChangedTool() as tool):
            return _loaded(tool.definition or tools.pop(tool.name, _Tool(tool.name)))
        case _Block(type="tool_removal", tool=_ChangedTool() as tool):
            return _text(f"The tool {tool.name} can no longer be called.")
    return {"type": block.type, "text": block.text}


def _loaded(tool: _Tool) -> Json:
    return _text(f"This tool can now be called: {json.dumps(tool.for_chat()['function'], ensure_ascii=False)}")


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
