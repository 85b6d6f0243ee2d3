"""Which streams can be continued, and from where."""

import asyncio
import json

import pytest

from muster.front.backends.http.resume import Diverged, resumable


def opened(path="/v1/completions", engine="vllm", **fields):
    return resumable(engine, path, json.dumps({"prompt": "Hi", "stream": True} | fields).encode())


def events(*values):
    return b"".join(b"data: %b\n\n" % json.dumps(value).encode() for value in values)


def chunk(text, ids, **more):
    return {"id": "a", "choices": [{"text": text, "token_ids": ids} | more]}


def rest(stream):
    assert stream.can_go_on
    return asyncio.run(stream.rest(None))[1]


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ["x"]},
        {"n": 2},
        {"seed": 0},
        {"logprobs": 0},
        {"echo": True},
        {"presence_penalty": 0.1},
        {"response_format": {"type": "json_object"}},
        {"a_field_of_tomorrow": 1},
        {"prompt": ["a", "b"]},
        {"max_tokens": "7"},
        {"stream": False},
    ],
    ids=str,
)
def test_a_request_that_may_have_state_is_left_as_it_is(fields):
    assert opened(**fields) is None


def test_neutral_values_are_no_state():
    assert opened(n=1, stop=[], frequency_penalty=0.0, tools=None, echo=False, seed=3, temperature=0)


@pytest.mark.parametrize("raw", [b'{"stream": true, "prompt": "\xff"}', b'["stream"]', b'{"stream":' + b"[" * 10**5])
def test_a_body_that_cannot_be_read_is_the_engine_s_to_refuse(raw):
    assert resumable("vllm", "/v1/completions", raw) is None


def test_half_a_character_is_generated_again():
    stream = opened()
    shown = stream.follow(events(chunk("a", [5], prompt_token_ids=[1, 2]), chunk("", [6])))
    assert b"token_ids" not in shown
    assert rest(stream).items() >= {"prompt": [1, 2, 5], "max_tokens": 15}.items()


def test_a_completion_whose_limit_is_null_ends_where_it_would_have():
    stream = opened(max_tokens=None)
    stream.follow(events(chunk("a", [5], prompt_token_ids=[1, 2])))
    assert rest(stream)["max_tokens"] == 15


@pytest.mark.parametrize(("limit", "left"), [({}, 97), ({"max_completion_tokens": 9}, 8)])
def test_a_chat_goes_on_as_a_completion_once_it_has_text_and_still_reads_as_a_chat(limit, left):
    async def tokenize(_):
        return {"max_model_len": 100}

    def said(delta, **more):
        return {"id": "a", "object": "chat.completion.chunk", "choices": [{"delta": delta} | more]}

    stream = opened("/v1/chat/completions", prompt=None, messages=[{}], tools=[], top_p=0.5, **limit)
    stream.follow(opening := events(said({"role": "assistant"}) | {"prompt_token_ids": [1, 2]}))
    assert asyncio.run(stream.rest(tokenize)) == ("/v1/chat/completions", stream.body)
    again = stream.follow(opening + events(said({"content": "a"}, token_ids=[5])))
    assert json.loads(again[6:]) == said({"content": "a"})

    body = {"prompt": [1, 2, 5], "stream": True, "top_p": 0.5, "return_token_ids": True, "max_tokens": left}
    assert asyncio.run(stream.rest(tokenize)) == ("/v1/completions", body)
    going_on = chunk("b", [6], prompt_token_ids=[1, 2, 5]) | {"id": "other", "object": "text_completion"}
    assert json.loads(stream.follow(events(going_on))[6:]) == said({"content": "b"})


def test_an_engine_that_withholds_ids_or_ignores_them_is_noticed():
    older = opened(engine="sglang")
    assert older.follow(plain := events({"choices": [{"text": "a"}]})) == plain and not older.can_go_on
    stream = opened()
    stream.follow(events(chunk("a", [5], prompt_token_ids=[1, 2])))
    rest(stream)
    with pytest.raises(Diverged):
        stream.follow(events(chunk("b", [6], prompt_token_ids=[1, 2])))


def test_generate_goes_on_where_its_events_hold_only_what_is_new():
    def event(ids, count, prompt_tokens):
        meta = {"id": "a", "prompt_tokens": prompt_tokens, "completion_tokens": count}
        return {"text": "x", "output_ids": ids, "meta_info": meta}

    stream = opened("/generate", "sglang", prompt=None, input_ids=[1, 2])
    stream.follow(events(event([5], 1, 2), event([6], 2, 2)))
    assert rest(stream).items() >= {"input_ids": [1, 2, 5, 6], "sampling_params": {"max_new_tokens": 126}}.items()
    assert json.loads(stream.follow(events(event([7], 1, 4)))[6:]) == event([7], 3, 2)
