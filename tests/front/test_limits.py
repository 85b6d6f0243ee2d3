"""The largest requests: each is served in turns with the others, or refused at a stated limit."""

import asyncio
import json
import random

import pytest

from muster.front import params
from muster.front.generation import Generator
from muster.front.http.encoding import PART_BYTES, GrowingList, in_parts
from muster.front.params import Params
from muster.front.routes import bodies
from muster.front.routes.bodies import MAX_VALUES
from tests.front.harness import EOS, HELLO, ScriptedEngine, error_of, events, geometry

CHAT = "/v1/chat/completions"
LOGPROBS = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}


def test_an_answer_that_is_sure_to_be_too_large_is_refused_before_it_begins(front):
    error = error_of(front.http.post(CHAT, json=LOGPROBS | {"n": 128, "max_tokens": 1489, "ignore_eos": True}))
    assert (error["code"], front.engine.requests) == ("answer_too_large", [])
    assert "4000000 log-probabilities" in error["message"]
    assert front.http.post(CHAT, json=LOGPROBS | {"n": 128, "max_tokens": 1489}).status_code == 200  # it may end sooner


def test_an_answer_that_grows_too_large_is_ended_unless_it_is_streamed(front, monkeypatch):
    monkeypatch.setattr(params, "MAX_KEPT_LOGPROBS", 21 * 10)
    front.engine.reset([900] * 100)
    assert front.http.post(CHAT, json=LOGPROBS | {"n": 2, "max_tokens": 5}).status_code == 200
    assert error_of(front.http.post(CHAT, json=LOGPROBS | {"n": 2, "max_tokens": 6}))["code"] == "answer_too_large"
    assert front.engine.open_streams == 0
    assert len(events(front.http.post(CHAT, json=LOGPROBS | {"max_tokens": 100, "stream": True}))) == 101


def test_an_answer_that_goes_out_in_parts_is_what_its_stream_adds_up_to(front):
    front.engine.reset([*range(900, 1300), EOS], batch=150)
    body = LOGPROBS | {"n": 4, "return_token_ids": True}
    response, chunks = front.http.post(CHAT, json=body), events(front.http.post(CHAT, json=body | {"stream": True}))
    assert "content-length" not in response.headers
    assert [choice["index"] for choice in response.json()["choices"]] == [0, 1, 2, 3]
    for whole in response.json()["choices"]:
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == whole["index"]][1:]
        assert whole["token_ids"] == [*range(900, 1300), EOS]
        assert whole["message"]["content"] == "".join(part["delta"].get("content") or "" for part in parts)
        assert whole["logprobs"]["content"] == [entry for part in parts for entry in part["logprobs"]["content"]]


def test_a_long_list_is_never_copied_whole():
    numbers = GrowingList()
    numbers.extend(items := list(range(500_000)))
    parts = list(in_parts({"choices": iter([{"logprobs": {"content": numbers}}])}))
    assert max(map(len, parts)) == PART_BYTES
    assert json.loads(b"".join(parts)) == {"choices": [{"logprobs": {"content": items}}]}


def test_an_event_that_goes_out_in_parts_is_whole(front, monkeypatch):
    monkeypatch.setattr("muster.front.http.encoding.PART_BYTES", 100)
    front.engine.reset([*range(900, 1000), EOS], batch=30)
    body = {"text": "a", "return_logprob": True, "top_logprobs_num": 2}
    whole, last = (
        front.http.post("/generate", json=body).json(),
        events(front.http.post("/generate", json=body | {"stream": True}))[-1],
    )
    assert last["output_ids"] == [*range(900, 1000), EOS]
    assert last["meta_info"]["output_top_logprobs"] == whole["meta_info"]["output_top_logprobs"]


@pytest.mark.parametrize("choices", [1, 2])
def test_a_backlog_is_worked_off_in_turns_with_other_work(smollm_text, monkeypatch, choices):
    monkeypatch.setattr("muster.front.http.turns._TURN_S", -1)

    async def tokens_between_turns():
        engine, seen = ScriptedEngine([900] * 4000, batch=4000), [0]
        generation = await Generator(engine, smollm_text, geometry()).start(["a"], Params(n=choices, max_tokens=4000))
        collecting = asyncio.create_task(generation.collect(lambda delta: None))
        while not collecting.done():
            await asyncio.sleep(0)
            seen.append(generation.completion_tokens)
        assert seen[-1] == 4000 * choices
        return max(map(int.__sub__, seen[1:], seen))

    assert asyncio.run(tokens_between_turns()) == 64


def test_many_prompts_with_the_longest_stops_each_stop_at_their_own(front):
    stops = [[f"{prompt} {each} ".ljust(256, "e") for each in range(64)] for prompt in range(200)]
    front.say(*(f"Hello{own[prompt % 64]} and more" for prompt, own in enumerate(stops)))
    asked = [{"stop": own, "max_new_tokens": 300} for own in stops]
    answers = front.http.post("/generate", json={"text": ["a"] * 200, "sampling_params": asked}).json()
    assert [(each["text"], each["meta_info"]["finish_reason"]["matched"]) for each in answers] == [
        ("Hello", own[prompt % 64]) for prompt, own in enumerate(stops)
    ]


def test_a_body_may_hold_so_many_values_but_any_number_of_token_ids(front):
    assert front.complete(extra_body={"metadata": [[]] * (MAX_VALUES // 2 - 10)}).choices
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * (MAX_VALUES // 2)})}}
    for path, body in [
        ("/v1/completions", {"prompt": "a", "metadata": [[]] * (MAX_VALUES // 2)}),
        (CHAT, {"messages": HELLO, "metadata": [7] * MAX_VALUES}),
        (CHAT, {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]}),
    ]:
        assert error_of(front.http.post(path, json=body))["code"] == "too_many_values"
    assert front.http.post("/v1/completions", json={"prompt": [[7] * 4000] * 200}).status_code == 200


def test_the_limit_of_a_request_id(front):
    assert front.http.post("/generate", json={"text": "a", "rid": "a" * 4096}).json()["meta_info"]["id"] == "a" * 4096
    assert error_of(front.http.post("/generate", json={"text": "a", "rid": "a" * 4097}))["param"] == "rid"


@pytest.mark.parametrize("seed", range(5))
def test_marks_in_strings_are_not_counted_wherever_a_slice_ends(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(bodies, "_SLICE_BYTES", 1 + seed)
    texts = ["".join(rng.choices('\\",:[{a', k=rng.randrange(8))) for _ in range(300)]
    assert bodies._count_values(json.dumps(texts).encode(), with_ids=False) == len(texts)
