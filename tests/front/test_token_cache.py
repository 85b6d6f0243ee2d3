"""A text that is tokenized in parts gets the ids that the library gives the whole."""

import asyncio
import random

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from muster.front.generation import Generator
from muster.front.keys.call import CALL, HttpCall
from muster.front.params import Params
from muster.front.text import token_cache
from muster.front.text.encoders import Tokenizers
from muster.front.text.language import Text
from muster.front.text.token_cache import TokenCache
from muster.front.text.tokenizer import Tokenizer
from muster.protocol.keys import Key
from tests.front.harness import ScriptedEngine, geometry, smollm_folder

MARKS = ["<a>", "<a>>", "</a>", "[b]", "a<", ">[", "<", " <a>", "b]<a", "ab", "  "]
PRE_TOKENIZERS = [
    None,
    pre_tokenizers.Metaspace(prepend_scheme="first"),
    pre_tokenizers.Metaspace(prepend_scheme="always", split=False),
    pre_tokenizers.ByteLevel(add_prefix_space=True),
]
NORMALIZERS = [None, normalizers.Prepend("▁"), normalizers.Strip(), normalizers.Lowercase()]


class Counting(Tokenizers):
    chars = 0

    def encode(self, text, add_special_tokens):
        self.chars += len(text)
        return super().encode(text, add_special_tokens)


def any_backend(dice):
    merges = [("▁", "a"), ("Ġ", "a"), ("a", "b"), ("b", "<"), (" ", "<"), (">", "a")]
    pieces = [*"abA<>/[] ▁Ġ", *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.normalizer = dice.choice(PRE_TOKENIZERS), dice.choice(NORMALIZERS)
    for mark in dice.sample(MARKS[:-1], dice.randint(1, 4)):
        flags = {name: dice.random() < 0.2 for name in ("lstrip", "rstrip", "single_word", "normalized", "special")}
        backend.add_tokens([AddedToken(mark, **flags)])
    return backend


def test_any_tokenizer_gives_the_ids_of_the_whole_text(monkeypatch):
    monkeypatch.setattr(token_cache, "_LEAST_CHARS", 1)
    dice, were_cut = random.Random(0), 0
    for _ in range(1000):
        backend = any_backend(dice)
        cache, text = TokenCache(encoder := Tokenizers(backend, {}), most_tokens=60), ""
        were_cut += encoder.cuts is not None
        for _ in range(5):
            text += "".join(dice.choices([*MARKS, *"abA "], k=8))
            assert cache.encode(text, "one") == backend.encode(text, add_special_tokens=False).ids, backend.to_str()
    assert were_cut > 200


@pytest.fixture
def encoder():
    return Counting(tokenizers.Tokenizer.from_file(str(smollm_folder() / "tokenizer.json")), {})


def conversation(turns):
    return "".join(f"<|im_start|>user\n{f'Grüße {turn}! ' * 300}<|im_end|>\n" for turn in range(turns))


def test_a_later_turn_costs_only_what_it_adds_and_keys_and_salts_share_nothing(encoder):
    async def chars_tokenized(text, key, salt):
        CALL.set(HttpCall(key=Key(name=key)))
        wanted, encoder.chars = encoder.encode(text, False), 0
        with await generator.start([text], Params(add_special_tokens=False, cache_salt=salt)):
            assert engine.requests[-1][0] == wanted
        return encoder.chars

    engine, first, second = ScriptedEngine(), conversation(20), conversation(21)
    engine.max_request_tokens = 100_000
    generator = Generator(engine, Text(Tokenizer(encoder, {})), geometry())
    turns = (first, "one", ""), (second, "one", ""), (second, "another", ""), (second, "one", "salt")
    spent = [asyncio.run(chars_tokenized(*turn)) for turn in turns]
    assert spent == [len(first), len(second) - len(first) + len("<|im_end|>\n"), len(second), len(second)]


def test_the_longest_unused_make_room(encoder):
    wanted = encoder.encode(text := conversation(4), False)
    cache, were_forgotten = TokenCache(encoder, most_tokens=2 * len(wanted)), []
    for owner in "abacab":
        encoder.chars = 0
        assert cache.encode(text, owner) == wanted
        were_forgotten.append(encoder.chars == len(text))
    assert were_forgotten == [True, True, False, True, False, True]
