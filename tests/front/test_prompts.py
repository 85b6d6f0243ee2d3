"""Any order of roles gives a prompt that ends in the assistant's turn, and that later prompts begin with."""

import random
import re
from itertools import pairwise
from pathlib import Path

import pytest

from tests.front.agents import BUILT_IN
from tests.front.test_conversation import calling, result
from tests.front.test_text import TOOLS, checkpoint, load, render

ASSISTANT = "<｜Assistant｜>"
# What opens the assistant's turn, and what does so after a tool's result where that differs.
OPENERS = {
    "chatml": ("<|im_start|>assistant\n", None),
    "deepseek-v3": (ASSISTANT, "<｜tool▁outputs▁end｜>"),
    "deepseek-v3.1": (ASSISTANT + "{think}", "<｜tool▁output▁end｜>"),
    "deepseek-v3.2": (ASSISTANT + "{think}", "</function_results>\n\n{think}"),
    "deepseek-v4": (ASSISTANT + "{think}", None),
    "glm-5": ("<|assistant|>{think}", None),
    "llama-3": ("<|start_header_id|>assistant<|end_header_id|>\n\n", None),
}
# Each has the habit of the published template that it is named after. All open the assistant's turn with <a>.
LOOP = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}"
OPEN = "{{ '<a>' if add_generation_prompt }}"
HABITS = {
    "DeepSeek-V3.1: system messages go to the top, and only a user is answered": (
        "{{ messages | selectattr('role', 'eq', 'system') | join(' ', 'content') }}"
        + LOOP.replace("in messages", "in messages if m.role != 'system'")
        + "{{ '<a>' if add_generation_prompt and messages[-1].role in ('user', 'tool') }}"
    ),
    "Qwen3.5: no later system message, and always a user": (
        "{{ raise_exception('too late') if messages[1:] | selectattr('role', 'eq', 'system') | list }}"
        "{{ raise_exception('no user') if messages | length == 1 and messages[0].role == 'system' }}" + LOOP + OPEN
    ),
    "DeepSeek-V3.2's encoder: a user's message opens the reply": (
        "{% for m in messages %}{{ m.content }}{{ '<a>' if m.role in ('user', 'tool') }}{% endfor %}"
    ),
    "Mistral: no two user messages in a row": (
        "{% for m in messages[1:] %}{{ raise_exception('twice') if m.role == messages[loop.index0].role == 'user' }}"
        "{% endfor %}" + LOOP + OPEN
    ),
}
SYSTEM = ("system", "developer")


def conversation(dice):
    """Its texts are item1., item2. and so on, and its reasoning is apart from those."""
    messages, numbers = [], iter(range(1, 100))

    def text():
        return f"item{next(numbers)}."

    for _ in range(dice.randrange(1, 9)):
        role = dice.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "tool"])
        thought = {"reasoning_content": "Hmm"} if dice.random() < 0.7 else {}
        if role == "calls":
            content = text() if dice.random() < 0.5 else None
            calls = {f"id{len(messages)}{number}": {"a": text()} for number in range(dice.randrange(1, 3))}
            messages.append(calling(content, **calls) | thought)
            if dice.random() < 0.2:
                messages.append({"role": "system", "content": text()})
            messages += [result(name, text()) for name in calls if dice.random() < 0.9]
        else:
            messages.append({"role": role, "content": text()} | (thought if role == "assistant" else {}))
    return messages


def items(text):
    return re.findall(r"item\d+\.", text)


def must_be_kept(prompt, template, thinks, added, has_tools):
    """All of a prompt, but for what the model's own form writes otherwise once more messages are `added`."""
    roles = [message["role"] for message in added]
    asks_again = "user" in roles
    if template == "deepseek-v3.2":  # which has a system message after an answer only as a user's
        asks_again |= any(first == "assistant" and second in SYSTEM for first, second in pairwise(roles))
    if template in ("deepseek-v3.2", "glm-5") and asks_again:  # the reasoning since the last question is dropped
        tools, end, turns = prompt.rpartition("</functions>")
        prompt = tools + end + turns.partition("<think>")[0]
    if template == "deepseek-v4" and not has_tools:  # all reasoning before the last turn is dropped
        return prompt.removesuffix("<think>")
    if template == "deepseek-v3.1" or (template == "glm-5" and "reasoning_content" not in added[0]):
        return prompt.removesuffix("<think>")  # a past turn is written without reasoning
    if template == "glm-5" and not thinks and not asks_again:
        return prompt.removesuffix("</think>")  # the turn has reasoning that was not asked for
    return prompt


@pytest.mark.parametrize("template", [*BUILT_IN, *HABITS])
def test_any_conversation(tmp_path, template):
    if template in HABITS:
        text = load(checkpoint(tmp_path, chat_template=HABITS[template]))
    else:
        text = load(checkpoint(tmp_path), chat_template=template)
    opener, after_result = OPENERS.get(template, ("<a>", None))
    dice, extended = random.Random(0), 0
    for _ in range(200):
        messages, thinks = conversation(dice), dice.random() < 0.5
        options = {"tools": dice.choice([TOOLS, []]), "variables": {"thinking": thinks}}
        prompt = render(text, messages, **options)
        assert items(prompt) == items(str(messages)), messages

        last = next((message["role"] for message in reversed(messages) if message["role"] not in SYSTEM), None)
        ending = after_result if after_result and last == "tool" else opener
        assert prompt.endswith(ending.format(think="<think>" if thinks else "</think>")), messages
        if template in OPENERS:  # and no other turn is left open, with someone else's words in it
            turns = sum(message["role"] == "assistant" for message in messages) + 1
            assert prompt.count(opener.removesuffix("{think}")) <= turns, messages

        for cut in range(1, len(messages)):
            shorter, added = messages[:cut], messages[cut:]
            answerable = template in OPENERS or any(message["role"] == "user" for message in shorter)
            if added[0]["role"] == "assistant" and shorter[-1]["role"] != "assistant" and answerable:
                before = render(text, shorter, **options)
                assert prompt.startswith(must_be_kept(before, template, thinks, added, bool(options["tools"]))), (
                    messages
                )
                if prompt.startswith(before):
                    extended += 1
    assert extended > 50


def test_every_built_in_template_is_covered():
    assert sorted(OPENERS) == BUILT_IN


def test_a_late_system_message_joins_the_turn_before_it(tmp_path):
    text = load(checkpoint(tmp_path), "deepseek_v32")
    asked = [{"role": role, "content": role[0]} for role in ("system", "developer", "user", "system")]
    first = render(text, asked, reasoning_effort="high")
    assert first.endswith("｜>s\n\nd<｜User｜>u\n\n<system-reminder>\ns\n</system-reminder><｜Assistant｜><think>")
    asked += [calling(None, A="{}") | {"reasoning_content": "R"}, result("A", "T"), {"role": "system", "content": "L"}]
    second = render(text, asked, reasoning_effort="high")
    assert second.startswith(first + "R</think>")
    assert second.endswith("T\n\n<system-reminder>\nL\n</system-reminder></result>\n</function_results>\n\n<think>")


def test_a_late_system_message_stays_one_where_the_template_allows(tmp_path):
    asked = [{"role": role, "content": role[0]} for role in ("system", "user", "system")]
    prompt = render(load(checkpoint(tmp_path), "glm_moe_dsa"), asked)
    assert prompt == "[gMASK]<sop><|system|>s<|user|>u<|system|>s<|assistant|><think>"


KIMI = "{% if tools %}{{ tools_ts_str or tools | tojson(separators=(',', ':')) }}{% endif %}"
SEARCH = {
    "name": "search",
    "description": "Finds files.\n\nQuickly.",
    "parameters": {
        "type": "object",
        "properties": {
            "text": {"type": "string", "description": "Größe", "minLength": 1, "maxLength": 9},
            "exact": {"type": "boolean", "default": False},
            "order": {"type": ["string", "null"], "enum": ["up", None], "default": "up"},
            "paths": {"type": "array", "items": {"type": "string", "description": "A path"}, "minItems": 1},
            "range": {"anyOf": [{"$ref": "#/$defs/Range"}, {"type": ["integer", "null"]}]},
        },
        "required": ["text"],
        "additionalProperties": False,
        "$defs": {"Range": {"type": "object", "description": "Lines", "properties": {"to": {"type": "integer"}}}},
    },
}
TREE = {"name": "tree", "parameters": {"properties": {"children": {"type": "array", "items": {"$ref": "#"}}}}}


def test_kimi_gets_its_tools_as_typescript(tmp_path):
    """The file is what Moonshot's own encoder writes for these tools."""
    text = load(checkpoint(tmp_path, chat_template=KIMI))
    tools = [{"type": "function", "function": function} for function in (SEARCH, TREE, {"name": "now"})]
    assert render(text, tools=tools) == Path(__file__).with_name("kimi_tools.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("schema", [{"oneOf": []}, {"$ref": "#/definitions/a"}, {"type": "string", "enum": [1]}, 7])
def test_kimi_gets_sorted_json_where_its_own_encoder_gives_up(tmp_path, schema):
    tools = [{"type": "function", "function": {"parameters": {"properties": {"a": schema}}, "name": "f"}}]
    prompt = render(load(checkpoint(tmp_path, chat_template=KIMI)), tools=tools)
    assert prompt.startswith('[{"function":{"name":"f","parameters":{"properties":{"a":')
