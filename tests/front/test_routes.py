"""What each route answers, as its usual client sees it."""

import json

import openai
import pytest

from muster.front.text.language import Text
from tests.front.harness import EOS, HELLO, MODEL, Front, error_of, events

WIDE = "Grüße, 世界! 🦀🧬 naïve"  # several of these characters span tokens


def test_a_completion_has_text_usage_and_a_finish_reason(front):
    front.say(" there, world")
    result = front.complete("Hello")
    assert (result.object, result.model) == ("text_completion", MODEL)
    assert [(c.index, c.text, c.finish_reason) for c in result.choices] == [(0, " there, world", "stop")]
    assert (result.usage.prompt_tokens, result.usage.completion_tokens, result.usage.total_tokens) == (1, 4, 5)
    cut = front.complete("Hello", max_tokens=2).choices[0]
    assert (cut.text, cut.finish_reason) == (" there,", "length")


def test_a_stream_never_splits_a_character(front):
    front.say(WIDE)
    *chunks, last = front.complete(max_tokens=99, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == WIDE
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], len(chunks))
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_choices_are_numbered_prompt_by_prompt(front, stream):
    replies = ["a a a a", "b", "c c c", "d d"]
    front.say(*replies)
    result = front.complete(["one", "two two"], n=2, echo=True, stream=stream)
    texts = [""] * 4
    for choice in [chunk.choices[0] for chunk in result] if stream else result.choices:
        texts[choice.index] += choice.text
    assert texts == ["onea a a a", "oneb", "two twoc c c", "two twod d"]
    assert stream or (result.usage.prompt_tokens, result.usage.completion_tokens) == (3, 14)


def test_token_ids_go_in_and_come_out(front):
    front.engine.reset([7, EOS, 900, 901])
    extra = {"ignore_eos": True, "return_token_ids": True}
    choice = front.complete([50, 60], max_tokens=4, extra_body=extra).choices[0]
    assert (choice.prompt_token_ids, choice.token_ids, choice.finish_reason) == ([50, 60], [7, EOS, 900, 901], "length")
    assert choice.text == front.text.tokenizer.decode([900, 901])  # 7 and EOS are special
    chunks = front.complete([[50, 60]], max_tokens=4, stream=True, extra_body=extra)
    assert [chunk.choices[0].token_ids for chunk in chunks] == [[7], [EOS], [900], [901]]


def test_sampling_settings_reach_the_engine(front):
    extra = {"top_k": 5, "repetition_penalty": 1.25, "stop_token_ids": [9]}
    front.complete(temperature=0.5, top_p=0.75, seed=3, presence_penalty=1, frequency_penalty=-0.5, extra_body=extra)
    ((_, got),) = front.engine.requests
    assert (got.temperature, got.top_p, got.top_k, got.seed, got.max_tokens) == (0.5, 0.75, 5, 3, 16)
    assert (got.presence_penalty, got.frequency_penalty, got.repetition_penalty) == (1.0, -0.5, 1.25)
    assert got.stop_ids == (EOS, 9)


def test_completion_logprobs(front):
    front.say("Hi there")
    logprobs = front.complete(logprobs=2).choices[0].logprobs
    best = [front.text.tokenizer.decode([index]) for index in (100, 101)]
    assert logprobs.tokens == ["Hi", " there", "<|im_end|>"]
    assert (logprobs.token_logprobs, logprobs.text_offset) == ([-0.25, -0.5, -0.75], [0, 2, 8])
    assert logprobs.top_logprobs[1] == {best[0]: -1.0, best[1]: -2.0, " there": -0.5}


def test_chat_logprobs_carry_the_bytes_of_part_characters(front):
    front.say("🦀")
    *entries, _ = front.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert len(entries) > 1
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "🦀"
    assert entries[0].token.startswith("bytes:\\xf0")
    assert [one.logprob for one in entries[0].top_logprobs] == [-1.0, -2.0, -3.0]


def test_chat_takes_content_parts_and_the_developer_role(front):
    front.say("Fine.")
    parts = [{"type": "text", "text": "How"}, {"type": "text", "text": "are you?"}]
    choice = front.chat([{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]).choices[0]
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Fine.", "stop")
    assert front.last_prompt == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHow\nare you?<|im_end|>\n<|im_start|>assistant\n"
    )
    ((prompt, sampling),) = front.engine.requests
    assert len(prompt) + sampling.max_tokens == front.engine.max_request_tokens


def test_max_completion_tokens_wins_over_max_tokens(front):
    front.say("one two three")
    assert front.chat(max_tokens=1, max_completion_tokens=2).choices[0].message.content == "one two"


def test_the_final_message_can_be_continued(front):
    front.chat([*HELLO, {"role": "assistant", "content": "Well, "}], extra_body={"continue_final_message": True})
    assert front.last_prompt.endswith("<|im_start|>assistant\nWell, ")


def test_the_client_assembles_a_chat_stream_with_several_choices(front):
    front.say(WIDE, "Short. STOP and more")
    options = {"n": 2, "stop": "STOP", "stream_options": {"include_usage": True}}
    with front.client.chat.completions.stream(model=MODEL, messages=HELLO, **options) as stream:
        result = stream.get_final_completion()
    assert [(c.message.role, c.message.content, c.finish_reason) for c in result.choices] == [
        ("assistant", WIDE, "stop"),
        ("assistant", "Short. ", "stop"),
    ]
    assert result.usage.prompt_tokens == len(front.engine.requests[0][0])


def test_models(front):
    (model,) = front.client.models.list()
    assert (model.id, model.max_model_len) == (MODEL, 4096)
    assert front.client.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.NotFoundError, match="org/model"):
        front.complete(model="other")


def test_generate_answers_in_sglangs_shape(front):
    front.say("one two three")
    body = {"text": "Hello", "sampling_params": {"temperature": 0, "stop": " three"}, "rid": "mine"}
    result = front.http.post("/generate", json=body | {"return_logprob": True, "top_logprobs_num": 1}).json()
    ids, meta = front.text.tokenizer.encode("one two three"), result["meta_info"]
    assert (result["text"], result["output_ids"]) == ("one two", ids)
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", 1, 3)
    assert meta["finish_reason"] == {"type": "stop", "matched": " three"}
    assert meta["output_token_logprobs"][0] == [-0.25, ids[0], None]
    assert meta["output_top_logprobs"] == [[[-1.0, 100, None]]] * 3


def test_generate_streams_all_the_text_so_far(front):
    front.say("one two three")
    body = {"input_ids": [50], "sampling_params": {"max_new_tokens": 3}, "stream": True}
    streamed = events(front.http.post("/generate", json=body))
    assert [event["text"] for event in streamed] == ["one", "one two", "one two three"]
    assert [event["meta_info"]["finish_reason"] for event in streamed] == [None, None, {"type": "length", "length": 3}]


def test_generate_takes_a_batch_with_settings_for_each(front):
    front.say("one two three")
    body = {"text": ["a", "b"], "sampling_params": [{"max_new_tokens": 1}, {"max_new_tokens": 2}]}
    assert [result["text"] for result in front.http.post("/generate", json=body).json()] == ["one", "one two"]
    assert {event["index"] for event in events(front.http.post("/generate", json=body | {"stream": True}))} == {0, 1}
    assert len(front.http.post("/generate", json={"text": ["a"]}).json()) == 1


def test_without_a_tokenizer_only_ids_are_served():
    with Front(Text()) as front:
        front.engine.reset([5, 6, 7])
        choice = front.complete([1, 2], max_tokens=3, logprobs=0).choices[0]
        assert (choice.text, choice.token_ids, choice.logprobs.tokens[0]) == ("", [5, 6, 7], "token_id:5")
        for path, body in [
            ("/v1/completions", {"prompt": "Hello"}),
            ("/v1/completions", {"prompt": [1], "stop": "."}),
            ("/v1/completions", {"prompt": [1], "echo": True}),
            ("/v1/chat/completions", {"messages": HELLO}),
            ("/generate", {"text": "Hello"}),
        ]:
            assert "no tokenizer" in error_of(front.http.post(path, json=body))["message"]


def test_neutral_values_and_nulls_are_accepted(front):
    neutral = {"logit_bias": {}, "user": "me", "min_p": 0.0, "stop": None, "seed": None, "never_heard_of": None}
    completion = {"prompt": "a", "best_of": 1, "suffix": "", "echo": False, "stream_options": None}
    chat = {"messages": HELLO, "response_format": {"type": "text"}, "tools": [], "tool_choice": "none", "store": False}
    chat |= {"prompt_cache_options": {"mode": "implicit"}, "stream_options": {"include_obfuscation": False}}
    assert front.http.post("/v1/completions", json=neutral | completion).status_code == 200
    assert front.http.post("/v1/chat/completions", json=neutral | chat).status_code == 200
    assert front.http.post("/v1/completions", content=b'\xef\xbb\xbf{"prompt": "a"}\r\n').status_code == 200


TOOL = {"type": "function", "function": {"name": "f"}}
BAD_FOR_BOTH = [
    *[("temperature", value) for value in (-0.1, 2.5, "hot", True, 10**400)],
    *[("max_tokens", value) for value in (-1, 1.5, "3")],
    *[("n", value) for value in (0, 129, 10**30)],
    *[("stop", value) for value in (3, [3], ["x"] * 65, "x" * 257)],
    ("top_p", 1.5),
    ("top_k", -2),
    ("seed", 1.5),
    ("presence_penalty", 3),
    ("frequency_penalty", -3),
    ("repetition_penalty", 0),
    ("stop_token_ids", [49152]),
    ("stream", "yes"),
    *[("logit_bias", value) for value in ({"5": 101}, {"a": 1}, {"49152": 1}, dict.fromkeys(range(1025), 1))],
    ("min_p", 1.1),
    ("min_tokens", -1),
    ("prompt_logprobs", 1),
    ("priority", 2**70),
    ("cache_salt", "x" * 1025),
    ("response_format", {"type": "structural_tag"}),
    ("temprature", 0),
    ("stream_options", {"include_usge": True}),
]
BAD_COMPLETIONS = [
    *[("prompt", value) for value in (None, "", [], [[]], ["a", ""], 5, {}, [-1], [49152], [2**70], [1.0], [True])],
    *[("prompt", value) for value in ([1, "a"], ["a", 1], [[[1]]], [None], [1] * 4081, ["a"] * 1025)],
    ("logprobs", 21),
    ("best_of", 3),
    ("suffix", "end"),
]
BAD_CHATS = [
    *[("messages", value) for value in (None, [], "Hello", [{"content": "a"}], [{"role": "user"}])],
    ("messages", [{"role": "king", "content": "a"}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    ("messages", [{"role": "user", "content": [{"type": "text"}]}]),
    ("messages", [{"role": "user", "content": "word " * 5000}]),
    ("messages", HELLO * 5000),
    *[
        ("messages", [*HELLO, {"role": "assistant", "content": "a", key: value}])
        for key, value in {"prefix": True, "partial": True, "audio": {"id": "1"}, "function_call": {"a": 1}}.items()
    ],
    ("messages", [{"role": "system", "content": "a", "tools": [TOOL]}, *HELLO]),
    ("chat_template_kwargs", {"enable_thinking": "false"}),
    ("max_completion_tokens", -1),
    ("top_logprobs", 2),
    ("tool_choice", "required"),
    ("tool_choice", TOOL),
    ("tools", [{"type": "function", "function": {"name": "two words"}}]),
    ("tools", [{"type": "function", "function": {"name": "f", "strict": True, "parameters": {"not": {}}}}]),
    ("thinking", {"type": "maybe"}),
    ("tools", [{"type": "web_search"}]),
    ("functions", [TOOL["function"]]),
    ("reasoning_effort", "hard"),
    ("chat_template", "{{ 1 }}"),
    ("chat_template_kwargs", {"messages": []}),
]


@pytest.mark.parametrize(
    ("path", "good", "cases"),
    [
        ("/v1/completions", {"prompt": "a"}, BAD_FOR_BOTH + BAD_COMPLETIONS),
        ("/v1/chat/completions", {"messages": HELLO}, BAD_FOR_BOTH + BAD_CHATS),
    ],
)
def test_a_bad_field_is_refused_by_name_and_never_reaches_the_engine(front, path, good, cases):
    for name, value in cases:
        error = error_of(front.http.post(path, json=good | {"stream": True, name: value}))
        assert (error["param"], error["type"]) == (name, "invalid_request_error"), (value, error)
    assert not front.engine.requests


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "text"),
        ({"text": "a", "input_ids": [1]}, "text"),
        ({"input_ids": [-1]}, "input_ids"),
        ({"input_ids": []}, "input_ids"),
        ({"text": "a", "sampling_params": {"max_new_tokens": -1}}, "max_new_tokens"),
        ({"text": "a", "sampling_params": {"json_schema": "[]"}}, "json_schema"),
        ({"text": "a", "sampling_params": [{}, {}]}, "sampling_params"),
        ({"text": "a", "return_logprob": True, "logprob_start_len": -2}, "logprob_start_len"),
        ({"text": "a", "image_data": "data:,"}, "image_data"),
    ],
)
def test_generate_refuses_by_name(front, body, param):
    assert error_of(front.http.post("/generate", json=body))["param"] == param


@pytest.mark.parametrize(
    ("path", "body", "remedy"),
    [
        ("/v1/completions", {"prompt": "a", "temprature": 0}, "did you mean temperature?"),
        ("/v1/completions", {"prompt": "a", "max_new_tokens": 3}, "did you mean max_tokens?"),
        ("/v1/completions", {"prompt": "a", "top_a": 1}, "leave it out"),
        ("/v1/completions", {"messages": HELLO}, "to /v1/chat/completions"),
        ("/v1/chat/completions", {"prompt": "a"}, "to /v1/completions"),
        ("/v1/completions", {"prompt": "a", "thinking": True}, "/v1/chat/completions"),
        ("/generate", {"text": "a", "temperature": 0}, "in sampling_params"),
        ("/generate", {"text": "a", "sampling_params": {"max_tokens": 3}}, "did you mean max_new_tokens?"),
    ],
)
def test_a_misspelt_or_misplaced_field_is_shown_its_place(front, path, body, remedy):
    assert remedy in error_of(front.http.post(path, json=body))["message"]


def test_a_base_url_without_v1_is_shown_the_routes(front):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        front.client.with_options(base_url=front.server.url).chat.completions.create(model=MODEL, messages=HELLO)


def test_a_reply_can_be_sent_back_as_the_client_gave_it_and_a_refusal_is_its_text(front):
    front.say("Fine.")
    front.chat([*HELLO, front.chat().choices[0].message.model_dump(), {"role": "assistant", "refusal": "No."}])
    assert "assistant\nFine.<|im_end|>\n<|im_start|>assistant\nNo.<|im_end|>" in front.last_prompt


def test_the_context_limit_is_exact_and_stated(front):
    assert front.complete([5] * 4000, max_tokens=96).usage.prompt_tokens == 4000
    with pytest.raises(openai.BadRequestError, match=r"4096.*4000.*97") as refusal:
        front.complete([5] * 4000, max_tokens=97)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/generate"])
def test_a_body_that_is_no_json_object_is_a_400(front, path):
    bodies = [b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"prompt": "\xff"}', b"[" * 100_000, b'{"n": 1e999}']
    bodies += [json.dumps(value).encode() for value in ({"temperature": float("nan")}, {"prompt": "a\ud83d"})]
    for body in [*bodies, b'{"seed": %b}' % (b"9" * 5000)]:
        assert "JSON" in error_of(front.http.post(path, content=body))["message"]


def test_no_value_in_any_place_of_a_body_makes_the_server_fail(front):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "tool_calls": [call]},
    ]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}
    bodies = {
        "/v1/completions": {"prompt": [[1]], "stop": ["a"], "seed": 1, "stream_options": {"include_usage": True}},
        "/v1/chat/completions": {"messages": messages, "tools": [tool], "chat_template_kwargs": {"thinking": True}},
        "/generate": {"text": ["a"], "sampling_params": [{"top_k": 1}], "return_logprob": True, "top_logprobs_num": 1},
    }

    def variants(value):
        yield from (None, -(10**30), 0.5, "", "\0", [], {}, [[None]], {"a": []})
        if isinstance(value, dict):
            yield from (value | {key: other} for key in value for other in variants(value[key]))
        if isinstance(value, list):
            yield from ([*value[:i], new, *value[i + 1 :]] for i, old in enumerate(value) for new in variants(old))

    for path, good in bodies.items():
        assert front.http.post(path, json=good).status_code == 200
        for body in variants(good):
            assert front.http.post(path, json=body).status_code in (200, 400), body
