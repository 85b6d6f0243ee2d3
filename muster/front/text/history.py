"""From OpenAI's messages to those that a chat template is given, in a shape of which it leaves nothing out."""

import re
from collections.abc import Callable, Sequence
from itertools import count, groupby, islice
from operator import itemgetter
from typing import Any, Literal

import msgspec

from muster.errors import RequestError
from muster.front.images.request_images import RequestImages, left_out
from muster.front.replies.calls import Call
from muster.front.replies.forms import ToolForm
from muster.front.text import probes, roles
from muster.front.text.chat_template import ChatTemplate
from muster.front.text.roles import Plain

# Claude Code begins its system prompt with this. It is meant for Anthropic's servers, and differs between requests.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_REFUSED_IN_A_MESSAGE = {
    "function_call": "send tool_calls",
    "audio": "muster takes no audio",
    "prefix": "send continue_final_message: true with the request",
    "partial": "send continue_final_message: true with the request",
    "tools": "send tools with the request",
}


class CalledFunction(msgspec.Struct):
    name: str
    arguments: Any = None


class ToolCall(msgspec.Struct):
    function: CalledFunction
    id: str | None = None


class ImageUrl(msgspec.Struct):
    url: str


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    # Clients add keys of their own to a message, so unknown ones pass. These would change the prompt, and are refused.
    function_call: Any = None
    audio: Any = None
    prefix: Any = None
    partial: Any = None
    tools: Any = None


def plain_messages(
    messages: Sequence[Message], template: ChatTemplate, form: ToolForm, images: RequestImages | str
) -> list[Plain]:
    """In place of the images, the reason why there can be no images."""
    converted, question = [], _question(messages)
    for index, message in enumerate(messages):
        where, strict = f"messages[{index}]", index == question or (index == 0 and message.role == "system")
        content = _content(message.content or message.refusal, where, images, strict)
        converted.append(_plain(message, where, content, template, form))
    plain: list[Plain] = []
    placed = roles.with_system_messages_placed(converted, template)
    calls = (message.tool_calls or [] for message in messages if message.role == "assistant")
    answered: list[ToolCall] = []
    for role, group in groupby(placed, key=itemgetter("role")):
        run = list(group)
        if role == "assistant":
            *_, answered = islice(calls, len(run))
        elif role == "tool":
            run = _in_order_of(answered, run)
            run = run if probes.shows_results(template) else [roles.joined("user", run)]
        plain += run
    if form.call_id is not None:
        _rename_calls(plain, form.call_id)
    return roles.with_user_messages_joined(plain, template)


def _question(messages: Sequence[Message]) -> int | None:
    """The place of the message that the user has just written, if the conversation ends in one.

    Only there is a part that the model cannot read refused. Earlier it would fail every later turn, and a client
    cannot take back what a tool has returned. Agents put a result's files in a user message right after it.
    """
    turns = [index for index, message in enumerate(messages) if message.role in ("user", "tool", "assistant")]
    while turns and messages[turns[-1]].role == "assistant":
        turns.pop()
    return None if not turns or any(messages[index].role == "tool" for index in turns[-2:]) else turns[-1]


def _rename_calls(messages: list[Plain], call_id: Callable[[str, int], str]) -> None:
    """Gives calls the ids that the model would have written. Results are in the order of their calls by now."""
    numbers, unanswered = count(), list[tuple[str | None, str]]()
    for message in messages:
        if message["role"] == "assistant":
            unanswered = []
            for call in message.get("tool_calls", ()):
                unanswered.append((call["id"], new := call_id(call["function"]["name"], next(numbers))))
                call["id"] = new
        elif message["role"] == "tool" and unanswered:
            place = next((at for at, (old, _) in enumerate(unanswered) if old == message.get("tool_call_id")), 0)
            message["tool_call_id"] = unanswered.pop(place)[1]


def _in_order_of(calls: list[ToolCall], results: list[Plain]) -> list[Plain]:
    """Few templates write ids, so a model pairs by position. A result that names no call takes the next one free."""
    places = {call.id: place for place, call in enumerate(calls) if call.id}
    if len(places) < len(calls):
        return results
    claimed = {places.get(result.get("tool_call_id", "")) for result in results}
    free = (place for place in count() if place not in claimed)
    return sorted(results, key=lambda one: places[key] if (key := one.get("tool_call_id")) in places else next(free))


def _plain(message: Message, where: str, content: str, template: ChatTemplate, form: ToolForm) -> Plain:
    """A message as templates expect it: its content one string, and no key that has no value."""
    for key, remedy in _REFUSED_IN_A_MESSAGE.items():
        if getattr(message, key):
            text = f"{where}.{key} is not supported; {remedy}"
            raise RequestError(text, param="messages", code="unsupported_parameter")
    if message.content is None and message.role not in ("assistant", "tool"):
        raise RequestError(f"{where} has no content", param="messages")
    role = "system" if message.role == "developer" and "developer" not in template.source else message.role
    plain: Plain = {"role": role, "content": _BILLING_LINE.sub("", content) if role == "system" else content}
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
    }
    plain |= {key: value for key, value in optional.items() if value}
    calls = [(call, _arguments(call.function.arguments)) for call in message.tool_calls or ()]
    if not calls:
        return plain
    beside = probes.content_beside_calls(template, text=bool(plain["content"]), several=len(calls) > 1)
    if beside is None:
        plain["content"] += form.write([Call(call.function.name, str(arguments)) for call, arguments in calls])
        return plain
    plain["tool_calls"] = [
        {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
        for call, arguments in calls
    ]
    return plain | ({"content": None} if beside == "none" else {})


def _arguments(given: Any) -> probes.Arguments:
    """A model wrote them, and the client cannot mend its history: what is no object is shown, never refused."""
    try:
        value = msgspec.json.decode(given.strip() or "null") if isinstance(given, str) else given
    except (msgspec.DecodeError, ValueError, RecursionError):
        value = given
    return probes.Arguments(value if isinstance(value, dict) else {} if value is None else {"unparsed": given})


def _content(content: str | list[Part] | None, where: str, images: RequestImages | str, strict: bool) -> str:
    """Neighbouring texts are joined by a line end. A part that cannot be read is refused if `strict`, or else named."""
    if not isinstance(content, list):
        return content or ""

    def read(part: Part) -> str:
        if (fault := _fault(part, images)) is None:
            if isinstance(images, RequestImages) and (image := part.image_url) and part.type == "image_url":
                return images.show(image if isinstance(image, str) else image.url, strict)
            return getattr(part, part.type)
        if strict:
            message = f"{where} has a part of type {part.type[:50]!r}, but {fault}"
            raise RequestError(message, param="messages", code="unsupported_parameter")
        return left_out("image" if part.type == "image_url" else part.type[:50], fault)

    runs = groupby(content, lambda part: part.type == "image_url" and _fault(part, images) is None)
    return "".join(("" if shown else "\n").join(map(read, run)) for shown, run in runs)


def _fault(part: Part, images: RequestImages | str) -> str | None:
    if part.type in ("text", "refusal"):
        return f"it has no {part.type}" if getattr(part, part.type) is None else None
    if isinstance(images, str):
        return images
    if part.type != "image_url":
        return "this model reads only text and image_url"
    return None if part.image_url else "it has neither a URL nor data, and muster keeps no files"
