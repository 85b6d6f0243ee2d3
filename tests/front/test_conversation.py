"""What reaches the prompt under templates that drop, refuse or ignore parts of a request."""

import logging

import msgspec
import pytest

from muster.errors import ConfigError, RequestError
from muster.front.replies.forms import FORMS
from muster.front.text.conversation import Conversation
from muster.front.text.history import Message
from tests.front.agents import BUILT_IN
from tests.front.harness import HELLO
from tests.front.test_text import TOOLS, checkpoint, load, render

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
# Each has the habit of the published template that it is named after.
HABITS = {
    "first DeepSeek-V3: calls only without text, and one system message": (
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
        "{% for m in messages if m.role != 'system' %}{% if m['content'] is none %}{% for c in m['tool_calls'] %}"
        "{{ '<｜tool▁sep｜>```json' + c.function.arguments }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    ),
    "DeepSeek-V3-0324: text beside calls only the first time": (
        "{% set ns = namespace(called=false) %}{% for m in messages %}"
        "{{ m.content if not (m.tool_calls and ns.called) }}{% for c in m.tool_calls %}{% set ns.called = true %}"
        "{{ '<｜tool▁sep｜>```json' + c.function.arguments }}{% endfor %}{% endfor %}"
    ),
    "Llama 3.1: one call a turn, and no text beside it": (
        "{% for m in messages %}<|start_header_id|>{% if 'tool_calls' in m %}"
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at once') }}{% endif %}"
        '{"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}'
        "{% endfor %}"
    ),
    "Qwen3.5: no second system message": (
        "{% for m in messages %}{{ raise_exception('too late') if m.role == 'system' and not loop.first }}"
        "{{ m.content }}{% endfor %}"
    ),
    "Qwen2: no tool role": "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}",
}
GLM_53 = "Effort: {{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}." + TURNS + "<think>"
GLM_52 = (
    "Effort: {{ 'high' if reasoning_effort == 'high' else 'max' }}."
    + TURNS
    + "<think>{{ '</think>' if enable_thinking is false }}"
)
STRICT = (
    "{% if reasoning_effort | default('low') not in ('low', 'xhigh') %}{{ raise_exception('bad effort') }}{% endif %}"
    "Effort: {{ reasoning_effort }}." + TURNS + "{{ '<think></think>' if enable_thinking is false }}"
)


@pytest.fixture(params=[*BUILT_IN, *HABITS])
def any_text(request, tmp_path):
    if request.param in HABITS:
        return load(checkpoint(tmp_path, chat_template=HABITS[request.param]))
    return load(checkpoint(tmp_path), chat_template=request.param)


def calling(content, **arguments):
    calls = [{"id": name, "function": {"name": "f", "arguments": value}} for name, value in arguments.items()]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def test_no_part_of_a_history_is_left_out(any_text):
    messages = [
        {"role": "system", "content": "item0"},
        {"role": "system", "content": "item1"},
        {"role": "user", "content": "item2"},
        calling("item3", A='{"a": "item4"}'),
        result("A", "item5"),
        calling(None, A='{"a": "item6"}', B={"a": "item7"}),
        result("A", "item8"),
        result("B", "item9"),
        calling("itemA", A="{}"),
        result("A", "itemB"),
    ]
    prompt = render(any_text, messages, tools=TOOLS)
    assert [piece[0] for piece in prompt.split("item")[1:]] == list("0123456789AB")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"text": "cut of', "cut of"), ("[4711]", "4711"), ([4711], "4711"), ('{"a": NaN}', "NaN"), ("null", None)],
)
def test_past_arguments_are_never_refused(any_text, arguments, shown):
    prompt = render(any_text, [*HELLO, calling(None, A=arguments), result("A", None)])
    if shown:
        assert shown in prompt
    else:
        assert prompt == render(any_text, [*HELLO, calling(None, A="{}"), result("A", "")])


@pytest.mark.parametrize("ids", ["CAB", "BCA", ["C", None, "B"], ["other", "C", "B"]])
def test_results_are_put_in_the_order_of_their_calls(any_text, ids):
    earlier = [calling(None, C="{}", A="{}"), result("A", "out1"), result("C", "out0")]
    results = [result(one, {"B": "out3", "C": "out4"}.get(one, "out2")) for one in ids]
    prompt = render(any_text, [*HELLO, *earlier, calling(None, A="{}", B="{}", C="{}"), *results])
    assert sorted(range(5), key=lambda number: prompt.index(f"out{number}")) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("ending", "asked", "continued", "reasoning"),
    [
        ("<think>\nOkay, so", "Hi", None, " a"),
        ("<think>\n", "Hi", None, "a"),
        ("", "Hi", "<think>3 x 4", " a"),
        ("", "What is <think> for?", None, ""),
        ("", "What is <think> for?", "It is", ""),
        ("<think>Okay", "Is </think> the end?", None, " a"),
        ("", "Hi", "<think>3 x 4</think>It is", ""),
    ],
)
def test_the_reply_begins_as_reasoning_where_its_own_turn_has_opened_it(tmp_path, ending, asked, continued, reasoning):
    text = load(checkpoint(tmp_path, chat_template=TURNS + ending), reasoning_parser="think")
    messages = [{"role": "user", "content": asked}]
    if continued:
        messages.append({"role": "assistant", "content": continued})
    talk = Conversation(text, msgspec.convert(messages, list[Message]), continue_final_message=bool(continued))
    parts = talk.reader(talk.render()).read(" a</think>b", final=True)
    assert (parts.reasoning, parts.content) == (reasoning, "b" if reasoning else " a</think>b")


@pytest.mark.parametrize(
    "options",
    [
        {"reasoning_effort": "none"},
        {"variables": {"reasoning_effort": "none"}},
        {"variables": {"enable_thinking": False}},
        {"variables": {"thinking": 0, "enable_thinking": None}},
    ],
)
def test_thinking_is_turned_off_or_the_request_is_refused(tmp_path, options):
    for source in (GLM_52, STRICT):
        assert render(load(checkpoint(tmp_path, chat_template=source)), **options).endswith("<think></think>")
    with pytest.raises(RequestError) as refusal:
        render(load(checkpoint(tmp_path, chat_template=GLM_53)), **options)
    assert refusal.value.code == "unsupported_parameter"
    assert render(load(checkpoint(tmp_path, chat_template=TURNS)), **options) == "<user>Hello<assistant>"


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        (GLM_53, "low low high high max max"),
        (GLM_52, "high high high high max max"),
        (STRICT, "low low low xhigh xhigh xhigh"),
        ("Effort: {{ reasoning_effort | default('medium') }}." + TURNS, "minimal low medium high xhigh max"),
        ("Effort: {{ 'hard' if reasoning_effort == 'high' else 'usual' }}.", "usual usual usual hard usual usual"),
    ],
)
def test_an_effort_becomes_the_nearest_level_that_the_template_knows(tmp_path, source, levels):
    text = load(checkpoint(tmp_path, chat_template=source))
    prompts = [render(text, reasoning_effort=one) for one in ("minimal", "low", "medium", "high", "xhigh", "max")]
    assert [prompt.removeprefix("Effort: ").partition(".")[0] for prompt in prompts] == levels.split()


@pytest.mark.parametrize(
    ("call", "is_read"),
    [
        ("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}", False),
        ("<｜DSML｜tool_calls>{{ c.function.arguments }}", False),
        ("[{{ c.function.name }}(a={{ c.function.arguments.a | tojson }})]", True),
    ],
)
def test_a_form_of_calls_that_cannot_be_read_is_named_and_plain_chat_goes_on(tmp_path, call, is_read):
    source = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}" + call + "{% endfor %}{% endfor %}"
    text = load(checkpoint(tmp_path, chat_template=source))
    assert render(text) == "Hello"
    if is_read:
        assert text.tool_form is FORMS["pythonic"] and "Größe" in render(text, tools=TOOLS)
    else:
        with pytest.raises(RequestError, match="tools are not supported with this model"):
            render(text, tools=TOOLS)
        assert "Größe" in render(load(tmp_path, tool_call_parser="qwen"), tools=TOOLS)


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("tiktoken.model", "", "tiktoken.model"),
        ("qwen.tiktoken", "", "qwen.tiktoken"),
        ("vocab.json", "{}", "vocab.json"),
        ("tokenizer.model", "", "tokenizer.model"),
        ("tekken.json", "{}", "tekken.json"),
        ("tokenizer_config.json", '{"tokenizer_class": "TikTokenTokenizer", "auto_map": {}}', "TikTokenTokenizer"),
    ],
)
def test_a_tokenizer_in_another_format_is_named(tmp_path, caplog, file, content, named):
    (tmp_path / file).write_text(content)
    with caplog.at_level(logging.WARNING):
        text = load(tmp_path)
    assert f"not supported ({named})" in caplog.text
    with pytest.raises(RequestError, match=named):
        render(text)
    with pytest.raises(ConfigError, match=named):
        load(tmp_path, chat_template="chatml")
