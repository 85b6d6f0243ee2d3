"""Kimi-K2: its tiktoken tokenizer, its ids for calls, and a tiny model in its published form."""

import base64
import json
import random
import shutil

import openai
import pytest
import tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

from muster.errors import ModelError
from muster.front.text.encoders import KIMI_PIECES
from muster.front.text.tokenizer import load_tokenizer
from tests.front.test_conversation import calling, result
from tests.front.test_text import TOOLS, load, render
from tests.support.checkpoints import golden, tiny_checkpoint
from tests.support.deployments import deploy
from tests.support.engines import LocalEngine, greedy_requests, ids

WORDS = [
    "the",
    " Cat",
    "HTTPServer",
    "'LL",
    "'s",
    "汉字",
    "中文abc",
    "é",
    "Größe",
    "12345",
    "  ",
    "\n\n",
    " \r\n",
    "!?",
    "🦀",
]
SPECIAL = ["[BOS]", "[EOS]", "<|im_end|>"]
MARKUP = [f"<|tool_{name}|>" for name in ("calls_section_begin", "calls_section_end", "call_begin", "call_end")]
MARKUP += ["<|tool_call_argument_begin|>"]
# With the published template's habit: a call is written by its id alone.
TEMPLATE = (
    "{{ tools | tojson(separators=(',', ':')) if tools }}{% for m in messages %}"
    "{{ '## Return of ' + m.tool_call_id + ' ' if m.role == 'tool' }}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
)


def prose(seed):
    return "".join(random.Random(seed).choices(WORDS, k=60))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokens are learnt from whole texts, so many cross the places where Kimi cuts."""
    folder, learner = tmp_path_factory.mktemp("kimi"), tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = letters = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=letters.alphabet(), show_progress=False)
    learner.train_from_iterator(map(prose, range(50)), trainer)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = sorted((rank, bytes(map(byte_of.get, word))) for word, rank in learner.get_vocab().items())
    (folder / "tiktoken.model").write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(word), at) for at, word in ranks))
    added = {400 + at: {"content": text, "special": text in SPECIAL} for at, text in enumerate(SPECIAL + MARKUP)}
    config = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {}, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": added}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenization_kimi.py").write_text("raise SystemExit")
    return folder


def test_its_tokens_are_those_of_transformers_conversion(folder, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    ours, theirs = load_tokenizer(folder), TikTokenConverter(str(folder / "tiktoken.model"), KIMI_PIECES).converted()
    for text in map(prose, range(100, 200)):
        assert ours.encode(text) == theirs.encode(text).ids and ours.decode(ours.encode(text)) == text
    assert ours.encode("<|im_end|><|reserved_token_655|>") == [402, 655] and ours.bytes_of(656) == b""
    assert ours.eos_id == 401 and {402, 655} <= ours.special_ids() and 403 not in ours.special_ids()


@pytest.mark.parametrize("pieces", [["中文", "abc"], ["123", "45"], ["HTTPServer", "Cat's"], ["the", " ", " Cat"]])
def test_it_cuts_where_kimi_does(folder, pieces):
    encode = load_tokenizer(folder).encode
    assert encode("".join(pieces)) == [index for piece in pieces for index in encode(piece)]


@pytest.mark.parametrize("letter", " a汉")
def test_a_run_that_would_overflow_tiktoken_is_read(folder, letter):
    tokenizer, text = load_tokenizer(folder), letter * 1_100_000 + "."
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: data[:900], lambda data: b"", lambda data: b"version https://git-lfs"],
)
def test_a_damaged_file_is_named(folder, tmp_path, damage):
    file = shutil.copytree(folder, tmp_path / "copy") / "tiktoken.model"
    file.write_bytes(b"\xef\xbb\xbf" + (whole := file.read_bytes()).replace(b"\n", b"\r\n"))
    assert load_tokenizer(file.parent).encode(prose(1)) == load_tokenizer(folder).encode(prose(1))
    file.write_bytes(damage(whole))
    with pytest.raises(ModelError, match=r"cannot be loaded .* download it again"):
        load_tokenizer(file.parent)


def test_calls_in_the_history_get_the_ids_that_name_their_tools(folder):
    messages = [{"role": "user", "content": "U"}, calling(None, A="{}", B="{}"), result("B", "b"), result("A", "a")]
    messages += [calling(None, A='{"x": 1}'), result("unknown", "c")]
    prompt = render(load(folder, "kimi_k2"), messages, tools=TOOLS)
    assert "functions.f:0 a<|im_end|>## Return of functions.f:1 b" in prompt and "Return of functions.f:2 c" in prompt
    assert '<|tool_call_begin|>functions.f:2<|tool_call_argument_begin|>{"x": 1}' in prompt


def as_kimi(folder, **more):
    config = json.loads((tiny_checkpoint("deepseek_v3") / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2"} | more))
    return folder


def test_its_layers_are_deepseeks(tmp_path):
    engine = LocalEngine(as_kimi(shutil.copytree(tiny_checkpoint("deepseek_v3"), tmp_path / "model")))
    assert ids(engine.run(greedy_requests("deepseek_v3"))) == [tokens for _, tokens in golden("deepseek_v3")]


def test_the_openai_client_gets_a_forced_call(folder, tmp_path):
    model = as_kimi(shutil.copytree(folder, tmp_path / "model"), vocab_size=656)
    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tool = {"name": "lamp.set", "strict": True, "parameters": parameters | {"additionalProperties": False}}
    with deploy(model, load_format="dummy", max_total_tokens=1024) as deployment:
        api = openai.OpenAI(base_url=f"{deployment.url}/v1", api_key="unused")
        asked = {
            "messages": [{"role": "user", "content": "the Cat"}],
            "tools": [{"type": "function", "function": tool}],
        }
        with api.chat.completions.stream(
            model="", tool_choice="required", parallel_tool_calls=False, temperature=0, **asked
        ) as stream:
            (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.name == "lamp.set" and json.loads(call.function.arguments)["on"] in (True, False)
