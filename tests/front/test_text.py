"""Tokenizers and chat templates, with transformers as the oracle."""

import json
import logging
import random
import subprocess
import sys

import msgspec
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from muster.configs.server import ServerSettings
from muster.errors import ConfigError, ModelError, RequestError
from muster.front.replies.forms import FORMS
from muster.front.text.conversation import Conversation
from muster.front.text.history import Message
from muster.front.text.language import load_text
from muster.front.text.tokenizer import Detokenizer, load_tokenizer
from tests.front.harness import HELLO, geometry, smollm_folder

TOOLS = [{"type": "function", "function": {"name": "f", "description": "Größe <b>", "parameters": {"type": "object"}}}]
TOOL_ROUND = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U"},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "R",
        "tool_calls": [
            {"id": "1", "function": {"name": "f", "arguments": '{"a": "é", "b": [1]}'}},
            {"id": "2", "function": {"name": "f", "arguments": '{"a": "x"}'}},
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "T1"},
    {"role": "tool", "tool_call_id": "2", "content": "T2"},
]


def checkpoint(folder, added=(), **config):
    """A tokenizer in the manner of SentencePiece: word starts marked, and bytes for the rest."""
    pieces = ["<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(models.BPE(dict(map(reversed, enumerate(pieces))), [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>", "</s>", *added])
    backend.enable_truncation(2)
    backend.save(str(folder / "tokenizer.json"))
    named = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | config), encoding="utf-8-sig")
    return folder


def load(folder, model_type="llama", name="model", **settings):
    return load_text(folder, geometry(model_type), ServerSettings(**settings), name)


def render(text, messages=HELLO, **options):
    return Conversation(text, msgspec.convert(messages, list[Message]), **options).render()


def test_loading_imports_neither_transformers_nor_torch():
    script = (
        "import sys, pathlib, muster.front.app, muster.front.text.tokenizer as t\n"
        "assert t.load_tokenizer(pathlib.Path(sys.argv[1])).encode('Hello')\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, smollm_folder()], check=True, timeout=60)


def test_any_tokens_decode_as_the_tokenizer_itself_would(smollm_text):
    oracle, draw = tokenizers.Tokenizer.from_file(str(smollm_folder() / "tokenizer.json")), random.Random(0)
    tokenizer = smollm_text.tokenizer
    samples = [[draw.randrange(draw.choice([260, 49152])) for _ in range(30)] for _ in range(300)]
    for ids in [*samples, list(range(49200))]:  # the low ids are single bytes; the highest are past the vocabulary
        detokenizer = Detokenizer(tokenizer, tokenizer.special_ids())
        assert "".join(map(detokenizer.add, ids)) + detokenizer.flush() == oracle.decode(ids)


def test_a_sentencepiece_continuation_keeps_its_spaces_and_joins_its_bytes(tmp_path):
    tokenizer = load_tokenizer(checkpoint(tmp_path))
    detokenizer = Detokenizer(tokenizer, ())
    assert [detokenizer.add(index) for index in tokenizer.encode("a ab界")] == [" a", " a", "b", "", "", "界"]


def test_the_config_adds_a_beginning_token_and_tokens_of_its_own(tmp_path):
    added = {"262": {"content": "<new>", "special": True}}
    tokenizer = load_tokenizer(checkpoint(tmp_path, add_bos_token=True, added_tokens_decoder=added))
    assert (tokenizer.encode("a<new>"), tokenizer.encode("a", add_special_tokens=False)) == ([0, 5, 262], [5])
    assert (tokenizer.eos_id, tokenizer.special_ids()) == (1, {0, 1, 262})


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_file_is_named(tmp_path, name):
    file = checkpoint(tmp_path) / name
    file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(ModelError, match=str(tmp_path)):
        load(tmp_path)


def test_no_tokenizer(tmp_path):
    assert load(tmp_path).tokenizer is load(None).tokenizer is None
    with pytest.raises(ConfigError, match="needs a tokenizer"):
        load(tmp_path, chat_template="chatml")


def test_a_template_renders_as_in_transformers(tmp_path):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = (
        "{{ bos_token }}\n  {% for tool in tools %}\n{{ tool | tojson(indent=1) }}{{ tool | tojson }}\n {% endfor %}\n"
        "{% for m in messages %}{% if m.content == 'T' %}{% break %}{% endif %}"
        "{% generation %}{{ m.content }}{% endgeneration %}\n{% endfor %}{{ strftime_now('%%') }}{{ extra }}\n"
    )
    messages = [*HELLO, {"role": "user", "content": "T"}]
    (expected,), _ = render_jinja_template([messages], TOOLS, chat_template=source, bos_token="<s>", extra=1)
    text = load(checkpoint(tmp_path, chat_template=source))
    assert render(text, messages, tools=TOOLS, variables={"extra": 1}) == expected


def test_the_flag_wins_over_the_file_and_the_file_over_the_config(tmp_path):
    listed = [{"name": "default", "template": "config"}, {"name": "tool_use", "template": "{{ tools | length }}"}]
    checkpoint(tmp_path, chat_template=listed)
    assert (render(load(tmp_path)), render(load(tmp_path), tools=TOOLS)) == ("config", "1")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert render(load(tmp_path)) == "file"
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbfmine\r\n{{ messages[0].content }}\r\n")
    assert render(load(tmp_path, chat_template=str(tmp_path / "mine.jinja"))) == "mine\nHello"


@pytest.mark.parametrize(
    ("source", "message"), [(None, "one of chatml, deepseek-v3,"), ("{% for %}", "line 1"), ("notes", "never uses")]
)
def test_a_bad_template_is_refused_at_launch(tmp_path, source, message):
    if source:
        (tmp_path / "mine.jinja").write_text(source)
    with pytest.raises(ConfigError, match=message):
        load(checkpoint(tmp_path), chat_template=str(tmp_path / "mine.jinja"))


@pytest.mark.parametrize(
    ("source", "message"),
    [("{{ raise_exception('roles must alternate') }}", "roles must alternate"), ("{{ ''.__class__.mro() }}", "unsafe")],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_a_bad_request(tmp_path, source, message):
    with pytest.raises(RequestError, match=message):
        render(load(checkpoint(tmp_path, chat_template=source)))


@pytest.mark.parametrize(
    ("model_type", "name", "added", "template", "form", "reasons"),
    [
        ("deepseek_v4", "deepseek-ai/DeepSeek-V4-Flash", [], "deepseek-v4", "deepseekv4", True),
        ("deepseek_v32", "deepseek-ai/DeepSeek-V3.2", [], "deepseek-v3.2", "deepseekv32", True),
        ("deepseek_v32", "/experiments/weights", [], "deepseek-v3.2", "deepseekv32", True),
        ("deepseek_v32", "deepseek-ai/DeepSeek-V3.2-Exp", [], "deepseek-v3.1", "deepseekv31", True),
        ("deepseek_v3", "deepseek-ai/DeepSeek-V3.1-Terminus", [], "deepseek-v3.1", "deepseekv31", True),
        ("deepseek_v3", "deepseek-ai/DeepSeek-R1", [], "deepseek-v3", "deepseekv3", True),
        ("glm_moe_dsa", "zai-org/GLM-5", [], "glm-5", "glm", True),
        ("qwen2", "weights", [], "chatml", "qwen", False),
        ("llama", "weights", ["<|im_start|>"], "chatml", "qwen", False),
        ("llama", "weights", ["<|start_header_id|>"], "llama-3", "llama3", False),
    ],
)
def test_a_known_template_is_picked_and_logged(tmp_path, caplog, model_type, name, added, template, form, reasons):
    with caplog.at_level(logging.INFO):
        text = load(checkpoint(tmp_path, added), model_type, name)
    assert f"the built-in {template}," in caplog.text
    assert (text.tool_form, text.reasons) == (FORMS[form], reasons)
    # The form that reads a model's calls reads those that its template writes.
    history = render(text, TOOL_ROUND)
    calls = Conversation(text, [], tools=TOOLS).reader("").read(history, final=True).calls
    assert [(call.name, call.values) for call in calls] == [("f", {"a": "é", "b": [1]}), ("f", {"a": "x"})]
    assert "Größe <b>" in render(text, tools=TOOLS)


def test_an_unknown_model_gets_no_guessed_template(tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        render(load(checkpoint(tmp_path)))


def test_deepseek_v4_prompts(tmp_path):
    text, begin = load(checkpoint(tmp_path), "deepseek_v4"), "<｜begin▁of▁sentence｜>"
    talk = [*HELLO, {"role": "assistant", "content": "A", "reasoning_content": "R"}, {"role": "user", "content": "U"}]
    turns = "<｜User｜>Hello<｜Assistant｜></think>A<｜end▁of▁sentence｜><｜User｜>U<｜Assistant｜>"
    assert render(text, talk) == render(text, talk, reasoning_effort="none") == f"{begin}{turns}</think>"
    assert render(text, talk, reasoning_effort="minimal") == f"{begin}{turns}<think>"
    for effort, start, end in (("high", "Absolute", "unchecked"), ("xhigh", "Beyond", "undiscovered")):
        prompt = render(text, talk, reasoning_effort=effort)
        assert prompt.startswith(f"{begin}Reasoning Effort: {start}") and prompt.endswith(f"{end}.\n\n{turns}<think>")

    results_swapped = [*TOOL_ROUND[:3], *reversed(TOOL_ROUND[3:]), {"role": "user", "content": "V"}]
    head, tail = render(text, results_swapped, tools=TOOLS, variables={"thinking": True}).split("invoke tool calls.\n")
    assert head.startswith(f"{begin}S\n\n## Tools\n\nYou have access")
    assert f"Schemas\n\n{json.dumps(TOOLS[0]['function'], ensure_ascii=False)}\n\nYou MUST" in head
    assert tail == (
        "<｜User｜>U<｜Assistant｜><think>R</think>\n\n<｜DSML｜tool_calls>\n"
        '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="a" string="true">é</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="b" string="false">[1]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="a" string="true">x</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls><｜end▁of▁sentence｜>"
        "<｜User｜><tool_result>T1</tool_result>\n\n<tool_result>T2</tool_result>\n\nV<｜Assistant｜><think>"
    )


def test_deepseek_v32_prompts(tmp_path):
    text = load(checkpoint(tmp_path), "deepseek_v32")
    talk = [
        {"role": "user", "content": "hello"},
        {"role": "assistant", "content": "Hello! I am DeepSeek.", "reasoning_content": "thinking..."},
        {"role": "user", "content": "1+1=?"},
    ]
    published = (  # the example in the model card
        "<｜begin▁of▁sentence｜><｜User｜>hello<｜Assistant｜></think>Hello! I am DeepSeek.<｜end▁of▁sentence｜>"
        "<｜User｜>1+1=?<｜Assistant｜><think>"
    )
    for options in ({"variables": {"thinking": True}}, {"variables": {"enable_thinking": True}}):
        assert render(text, talk, **options) == published
    assert render(text, talk, reasoning_effort="high") == published
    assert render(text, talk) == render(text, talk, reasoning_effort="none") == published[:-7] + "</think>"
    with pytest.raises(RequestError, match="one of none, minimal"):
        render(text, talk, reasoning_effort="off")

    head, tail = render(text, TOOL_ROUND, tools=TOOLS, variables={"thinking": True}).split("\n</functions>\n")
    assert head.startswith("<｜begin▁of▁sentence｜>S\n\n## Tools\n\nYou have access")
    assert head.endswith("<functions>\n" + json.dumps(TOOLS[0]["function"], ensure_ascii=False))
    assert tail == (
        "<｜User｜>U<｜Assistant｜><think>R</think>\n\n<｜DSML｜function_calls>\n"
        '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="a" string="true">é</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="b" string="false">[1]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="a" string="true">x</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n"
        "<function_results>\n<result>T1</result>\n<result>T2</result>\n</function_results>\n\n<think>"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "deepseek-v3.1",
            "<｜begin▁of▁sentence｜>S<｜User｜>U<｜Assistant｜></think>A<｜end▁of▁sentence｜>"
            "<｜User｜>V<｜Assistant｜></think>",
        ),
        (
            "deepseek-v3",
            "<｜begin▁of▁sentence｜>S<｜User｜>U<｜Assistant｜>A<｜end▁of▁sentence｜><｜User｜>V<｜Assistant｜>",
        ),
        ("glm-5", "[gMASK]<sop><|system|>S<|user|>U<|assistant|></think>A<|user|>V<|assistant|><think>"),
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
            "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
        ),
        (
            "llama-3",
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_the_other_built_in_templates(tmp_path, template, expected):
    turns = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
    text = load(checkpoint(tmp_path), chat_template=template)
    assert render(text, [{"role": role, "content": content} for role, content in turns]) == expected


def test_a_template_in_deepseeks_manner_gets_its_arguments_as_json_and_its_tools_described(tmp_path):
    source = (
        "{% for m in messages %}{% if m['content'] is none %}{% for call in m['tool_calls'] %}"
        "{{ '<｜tool▁sep｜>```json' + call['function']['arguments'] + '```' }}"
        "{% endfor %}{% else %}{{ m['content'] }}{% endif %}{% endfor %}"
    )
    prompt = render(load(checkpoint(tmp_path, chat_template=source)), TOOL_ROUND, tools=TOOLS)
    assert 'U<｜tool▁sep｜>```json{"a": "é", "b": [1]}```' in prompt
    assert prompt.startswith("S\n\n## Tools")
    prompt = render(load(checkpoint(tmp_path, chat_template="<｜tool▁sep｜>")), tools=TOOLS)
    assert "### f\nDescription: Größe <b>\n\nParameters: " in prompt
