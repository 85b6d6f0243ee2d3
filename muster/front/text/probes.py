"""What a chat template does with each kind of message, found by rendering samples: its source does not tell."""

import json
import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Literal

from muster.front.replies.reader import open_reasoning
from muster.front.text.chat_template import ChatTemplate

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")  # of reasoning effort, ascending
SWITCHES = ("thinking", "enable_thinking")  # DeepSeek's name, and that of GLM and Qwen

_TEXT = re.compile(r"sample\d")
_USER = {"role": "user", "content": "?"}
_TOOL = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}


class Arguments(dict[str, Any]):
    """Most templates take a call's arguments as a mapping, but DeepSeek's join them to strings as JSON."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, other: str) -> str:
        return str(self) + other

    def __radd__(self, other: str) -> str:
        return other + str(self)


@cache
def content_beside_calls(template: ChatTemplate, *, text: bool, several: bool) -> Literal["string", "none"] | None:
    """The type of content with which a message's text and calls are all shown, if there is one."""
    first_round = _calling("sample0", 1)
    second_round = [{"role": "tool", "tool_call_id": "call00000", "content": "!"}, _calling("sample9", 1)[1]]
    if _shows(template, first_round) and not _shows(template, first_round + second_round):
        return None  # DeepSeek-V3-0324's opens a turn of calls only once
    calls = 2 if several else 1
    with_string = _shows(template, _calling("sample0" if text else "", calls))
    # DeepSeek's templates open the turn only where the content is none.
    if not text and (not with_string or "['content'] is none" in template.source):
        return "none" if _shows(template, _calling(None, calls)) else "string" if with_string else None
    return "string" if with_string else None


def sample_call(template: ChatTemplate) -> str | None:
    """A prompt that ends in a call of `f`, if the template writes calls."""
    content = content_beside_calls(template, text=False, several=False)
    return content and _render(template, _calling("" if content == "string" else None, 1))


@cache
def shows_results(template: ChatTemplate) -> bool:
    result = {"role": "tool", "tool_call_id": "call00000", "content": "sample0"}
    return "sample0" in (_render(template, [*_calling("", 1), result]) or "")


@cache
def shows_two(template: ChatTemplate, role: str) -> bool:
    """Whether it takes two first messages with this role, and writes both."""
    return {"sample0", "sample1"} <= set(_TEXT.findall(_prompt(template, (role, role, "user"))))


@cache
def keeps_in_place(template: ChatTemplate, role: str) -> bool:
    """Whether a later system or developer message stays where it is, and the assistant's turn opens after it."""
    roles = ("system", "user", role, "assistant", role, "user", role)
    prompt = _prompt(template, roles)
    in_order = _TEXT.findall(prompt) == [f"sample{number}" for number in range(len(roles))]
    return in_order and prompt.endswith(_opener(template))


@cache
def replies_after(template: ChatTemplate, role: str) -> bool:
    """Whether the assistant's turn opens after one of its own, or after a lone system or developer message."""
    return _prompt(template, ("user", role) if role == "assistant" else (role,)).endswith(_opener(template))


def round_an_image(template: ChatTemplate, token: str) -> tuple[str, str] | None:
    """What it writes before and after `token` for an image. None if it shows no images."""
    texts = [{"type": "text", "text": f"sample{number}"} for number in range(2)]
    content = [texts[0], {"type": "image_url", "image_url": {"url": ""}}, texts[1]]
    prompt = _render(template, [{"role": "user", "content": content}]) or ""
    before, found, after = prompt.partition("sample0")[2].partition("sample1")[0].partition(token)
    return (before, after) if found else None


@cache
def effort_levels(template: ChatTemplate) -> tuple[str, ...]:
    """The levels that may be passed on. Others would be refused, or taken for the template's default."""
    otherwise = _opening(template, reasoning_effort="unheard-of")
    prompts = {level: prompt for level in LEVELS if (prompt := _opening(template, reasoning_effort=level))}
    alike = [level for level, prompt in prompts.items() if prompt == otherwise]
    default = [level for level in alike if re.search(rf"\b{level}\b", template.source, re.IGNORECASE)]
    return tuple(level for level in prompts if level in default or level not in alike or not default)


@cache
def knows_no_effort(template: ChatTemplate) -> bool:
    prompt = _opening(template, reasoning_effort="none")
    return prompt is not None and prompt != _opening(template, reasoning_effort="unheard-of")


@cache
def always_thinks(template: ChatTemplate) -> bool:
    """Whether it opens the reasoning even when told not to."""
    effort = {"reasoning_effort": "none"} if knows_no_effort(template) else {}
    prompt = _opening(template, **dict.fromkeys(SWITCHES, False), **effort) or ""
    return bool(open_reasoning(prompt.rpartition("sample0")[2]))


def _calling(content: str | None, count: int) -> list[dict[str, Any]]:
    calls = [
        {
            "id": f"call0000{i}",
            "type": "function",
            "function": {"name": "f", "arguments": Arguments(a=f"sample{i + 1}")},
        }
        for i in range(count)
    ]
    return [_USER, {"role": "assistant", "content": content, "tool_calls": calls}]


def _shows(template: ChatTemplate, messages: list[dict[str, Any]]) -> bool:
    return set(_TEXT.findall(str(messages))) <= set(_TEXT.findall(_render(template, messages) or ""))


def _prompt(template: ChatTemplate, roles: Sequence[str], *, opened: bool = True) -> str:
    messages = [{"role": role, "content": f"sample{number}"} for number, role in enumerate(roles)]
    render = partial(_render, template, messages, add_generation_prompt=opened)
    return render(tools=None) or render() or ""  # a template that is only for tools may need some


def _opener(template: ChatTemplate) -> str:
    """What it writes to open the assistant's turn. Some write that with each user message, asked or not."""
    closed, opened = (_prompt(template, ["user"], opened=flag).partition("sample0")[2] for flag in (False, True))
    return opened.removeprefix(closed) or opened


def _opening(template: ChatTemplate, **variables: Any) -> str | None:
    asked = [{"role": "user", "content": "sample0"}]
    return _render(template, asked, **dict.fromkeys(SWITCHES, True) | variables, add_generation_prompt=True, tools=None)


def _render(template: ChatTemplate, messages: list[dict[str, Any]], **variables: Any) -> str | None:
    defaults = {"tools": [{"type": "function", "function": _TOOL}], "add_generation_prompt": False}
    try:
        return template.render(defaults | variables | {"messages": messages})
    except Exception:  # a template is a program, and may fail in any way on messages it does not expect
        return None
