"""Putting messages in an order of roles that a template can write.

Nothing moves far, so a longer conversation keeps the shorter one's prompt as its prefix.
"""

from itertools import groupby, takewhile
from typing import Any

from muster.front.text import probes
from muster.front.text.chat_template import ChatTemplate

Plain = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")


def joined(role: str, messages: list[Plain]) -> Plain:
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages)}


def with_system_messages_placed(messages: list[Plain], template: ChatTemplate) -> list[Plain]:
    opening = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    rest = messages[len(opening) :]
    if len(opening) > 1 and not all(probes.shows_two(template, message["role"]) for message in opening):
        opening = [joined("system", opening)]
    turns: list[tuple[Plain, list[Plain]]] = []  # each message, and those whose texts it will hold
    waiting: list[Plain] = []  # those that follow the assistant's turn, which nothing may be added to
    for message in rest:
        if message["role"] in SYSTEM_ROLES and not probes.keeps_in_place(template, message["role"]):
            # As a user's message it would end a round of calls, and templates would drop that round's reasoning.
            last, texts = turns[-1]
            reminder = {"content": f"<system-reminder>\n{message['content']}\n</system-reminder>"}
            (waiting if last["role"] == "assistant" else texts).append(reminder)
            continue
        if waiting and message["role"] == "assistant":
            turns.append(({"role": "user"}, waiting))
            waiting = []
        turns.append((message, [*waiting, message]))
        waiting = []
    if waiting:
        turns.append(({"role": "user"}, waiting))
    return opening + [turn if texts == [turn] else turn | joined(turn["role"], texts) for turn, texts in turns]


def with_user_messages_joined(messages: list[Plain], template: ChatTemplate) -> list[Plain]:
    if probes.shows_two(template, "user"):
        return messages
    result = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        result += [joined(role, run)] if role == "user" and len(run) > 1 else run
    return result


def ready_for_a_reply(messages: list[Plain], template: ChatTemplate) -> list[Plain]:
    """Some templates open the assistant's turn only after a user or a tool, so they get an empty user message."""
    role = messages[-1]["role"]
    if role == "assistant" or all(message["role"] in SYSTEM_ROLES for message in messages):
        return messages if probes.replies_after(template, role) else [*messages, {"role": "user", "content": ""}]
    return messages
