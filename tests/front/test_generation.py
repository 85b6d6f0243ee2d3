import asyncio
import random

import pytest

from muster.errors import RequestError
from muster.front.generation import Generator
from muster.front.params import Params
from tests.front.harness import EOS, HANG, ScriptedEngine, geometry


def run(text, engine, prompts=("Hello",), **params):
    async def collect():
        generation = await Generator(engine, text, geometry()).start(prompts, Params(**params))
        deltas = []
        ends = await asyncio.wait_for(generation.collect(deltas.append), 10)
        for delta in deltas:
            ends[delta.index].tokens.extend(delta.tokens)
        return ends

    return asyncio.run(collect())


def test_stop_strings_cut_where_a_search_of_the_whole_text_would(smollm_text):
    tokenizer, draw = smollm_text.tokenizer, random.Random(0)
    pieces = [tokenizer.encode(piece) for piece in ("a", "b", "ab", "ba", " a", "\n", "🦀")]
    stopped = 0
    for _ in range(300):
        ids = [index for piece in draw.choices(pieces, k=12) for index in piece]
        stops = ["".join(draw.choices("ab \n🦀", k=draw.randint(2, 4))) for _ in range(3)]
        expected = tokenizer.decode(ids), len(ids), "length"
        for count in range(1, len(ids) + 1):
            text = tokenizer.decode(ids[:count])
            if places := [text.index(stop) for stop in stops if stop in text]:
                expected, stopped = (text[: min(places)], count, "stop"), stopped + 1
                break
        (got,) = run(smollm_text, ScriptedEngine(ids, batch=draw.randint(1, 5)), stop=stops, max_tokens=len(ids))
        assert (got.text, len(got.tokens), got.finish) == expected
    assert 50 < stopped < 250


def test_a_stop_string_ends_the_request_without_another_token(smollm_text):
    engine = ScriptedEngine([*smollm_text.tokenizer.encode("one two"), HANG])
    (got,) = run(smollm_text, engine, stop="e tw", include_stop_str_in_output=True)
    assert (got.text, got.matched, engine.open_streams) == ("one tw", "e tw", 0)


def test_a_character_cut_short_by_the_end_is_replaced(smollm_text):
    ids = smollm_text.tokenizer.encode("a🦀")[:-1]
    assert run(smollm_text, ScriptedEngine(ids), max_tokens=len(ids))[0].text == "a\ufffd"
    assert run(smollm_text, ScriptedEngine([*ids, EOS]))[0].text == "a\ufffd"


def test_special_tokens_are_skipped_unless_they_are_asked_for(smollm_text):
    engine = ScriptedEngine([*smollm_text.tokenizer.encode("a<|im_start|><filename>b"), EOS])
    assert run(smollm_text, engine)[0].text == "ab"
    assert run(smollm_text, engine, skip_special_tokens=False)[0].text == "a<|im_start|><filename>b"
    assert run(smollm_text, engine, shown_markers=("x<filename>y",))[0].text == "a<filename>b"


def test_any_integer_seeds_and_every_choice_has_its_own(smollm_text):
    def seeds(seed):
        engine = ScriptedEngine()
        run(smollm_text, engine, seed=seed, n=3)
        return [sampling.seed for _, sampling in engine.requests]

    asked = [0, 1, 2, -1, 2**63 - 1, 2**63, 2**64, -(10**5000)]
    given = [seeds(seed) for seed in asked]
    assert given == [seeds(seed) for seed in asked]
    every = [seed for three in [*given, seeds(None), seeds(None)] for seed in three]
    assert len(set(every)) == len(every)
    assert all(0 <= seed < 2**63 for seed in every)


@pytest.mark.parametrize("params", [{"temperature": 1e-300}, {"top_p": 0}, {"temperature": 0, "top_k": 10**30}])
def test_what_amounts_to_greedy_is_sent_as_greedy(smollm_text, params):
    engine = ScriptedEngine()
    run(smollm_text, engine, **params)
    ((_, sampling),) = engine.requests
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0.0, 1.0, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": float("nan")}, "temperature"),
        ({"presence_penalty": float("inf")}, "presence_penalty"),
        ({"max_tokens": 2.0}, "max_tokens"),
        ({"seed": "1"}, "seed"),
        ({"prompts": ["fine", "a\ud83d"]}, "lone surrogate at character 1"),
        ({"prompts": []}, "at least one prompt"),
        ({"prompts": [5, 6]}, "text or a list of token ids"),
    ],
)
def test_what_only_python_can_send_is_refused_too(smollm_text, options, message):
    engine = ScriptedEngine()
    with pytest.raises(RequestError, match=message):
        run(smollm_text, engine, **options)
    assert not engine.requests


def test_one_failed_choice_ends_the_others(smollm_text):
    engine = ScriptedEngine([HANG], [900, RequestError("refused")], [HANG])
    with pytest.raises(RequestError, match="refused"):
        run(smollm_text, engine, n=3)
    assert (len(engine.streams), engine.open_streams) == (3, 0)
