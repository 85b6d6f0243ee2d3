"""The tools of the Responses API as the functions of a chat, and the way back from a call."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from muster.errors import RequestError
from muster.front.http.exchange import Json
from muster.front.routes.blocks import function_tool

_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search")
_CUSTOM_KEY = "input"  # a custom tool takes one text, which models know how to write only as an argument


class _InputFormat(msgspec.Struct):
    syntax: str = ""
    definition: str = ""


class Tool(msgspec.Struct):
    type: str = "function"
    name: Annotated[str, msgspec.Meta(max_length=128)] = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _InputFormat | None = None  # of a custom tool
    tools: "list[Tool]" = []  # of a namespace


class Offered(NamedTuple):
    """A tool that the client runs."""

    tool: Tool
    namespace: str | None = None

    def for_chat(self) -> Json:
        tool, name = self.tool, full_name(self.namespace, self.tool.name)
        if tool.type == "function":
            return function_tool(name, tool.description, tool.parameters, tool.strict)
        text = {"type": "string"}
        if tool.format and tool.format.definition:
            text["description"] = f"It must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
        parameters = {"type": "object", "properties": {_CUSTOM_KEY: text}, "required": [_CUSTOM_KEY]}
        return function_tool(name, tool.description, parameters)


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def offered_tools(tools: list[Tool]) -> dict[str, Offered]:
    """By the names that the model sees. Those that OpenAI would run are left out."""
    return {full_name(each.namespace, each.tool.name): each for each in _flattened(tools, None)}


def _flattened(tools: list[Tool], namespace: str | None) -> Iterator[Offered]:
    for tool in tools:
        if tool.type.startswith(_HOSTED):
            continue
        if tool.type not in ("function", "custom") and (tool.type != "namespace" or namespace):
            message = f"tools of type {tool.type[:50]!r} are not supported; send it as one of type 'function'"
            raise RequestError(message, param="tools", code="unsupported_parameter")
        if not tool.name:
            message = "each tool needs a name at its top; on this route it is not inside function"
            raise RequestError(message, param="tools")
        if tool.type != "namespace":
            yield Offered(tool, namespace)
        elif tool.tools:
            first, *others = tool.tools  # a chat has no other place for the namespace's description
            description = "\n\n".join(filter(None, (tool.description, first.description)))
            yield from _flattened([msgspec.structs.replace(first, description=description), *others], tool.name)


def custom_arguments(text: Any) -> Json:
    return {_CUSTOM_KEY: text}


def custom_input(arguments: str) -> str:
    """Arguments of another shape are passed on as they are, for the tool to refuse."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, str])[_CUSTOM_KEY]
    except (msgspec.DecodeError, KeyError):
        return arguments
