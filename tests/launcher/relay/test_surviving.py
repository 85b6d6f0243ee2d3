"""Requests whose replica fails."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.deployments import wait_for
from tests.support.fake_engine import as_text, following
from tests.support.relaying import Fakes, client, recovered

TOKENS = 60
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def deployment_of(engine, *flags):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        fakes = Fakes(tmp_path_factory.mktemp(engine))
        with (
            fakes.deploy(engine, *flags, dp=2, max_restarts=50, heartbeat_timeout=2) as deployment,
            client(deployment) as http,
        ):
            yield fakes, deployment, http

    return fixture


sglang, vllm = deployment_of("sglang"), deployment_of("vllm", "--incremental-streaming-output")


def broken_stream(rig, path, body, kill_at=(5,), harm=None):
    """Its events. Its engine is killed, or else told of `harm`, after each of the given numbers of them."""
    fakes, deployment, http = rig
    restarts, lines = deployment.status().restarts, []
    with http.stream("POST", path, json=body | {"stream": True}) as reply:
        for line in filter(None, reply.iter_lines()):
            lines.append(line.removeprefix("data: "))
            if len(lines) in kill_at:
                killed = fakes.notes("request")[-1]["pid"]
                if harm:
                    fakes.tell(killed, harm)
                else:
                    fakes.kill_the_last_asked()
    assert lines.pop() == "[DONE]"
    recovered(deployment, restarts + len(kill_at))
    assert fakes.is_gone(killed)
    return list(map(json.loads, lines))


def test_a_completion_goes_on_through_two_failures_as_if_nothing_had_happened(sglang):
    body = {"prompt": "Hi", "max_tokens": 3 * TOKENS, "stream_options": {"include_usage": True}}
    *events, last = broken_stream(sglang, "/v1/completions", body, kill_at=(5, 90))
    assert "".join(event["choices"][0]["text"] for event in events) == as_text(following("Hi", 3 * TOKENS))
    assert last["usage"] == {"prompt_tokens": 2, "completion_tokens": 3 * TOKENS, "total_tokens": 3 * TOKENS + 2}
    assert len({event["id"] for event in events}) == 1 and "token_ids" not in json.dumps(events)
    assert isinstance(sglang[0].notes("request")[-1]["body"]["prompt"], list)


def test_vllm_s_chat_goes_on_with_one_opening_and_the_ids_that_the_client_asked_for(vllm):
    events = broken_stream(vllm, "/v1/chat/completions", CHAT | {"max_tokens": TOKENS, "return_token_ids": True})
    choices = [event["choices"][0] for event in events]
    assert [id for choice in choices for id in choice.get("token_ids", ())] == following("Hi", TOKENS)
    assert ["role" in choice["delta"] for choice in choices] == [True] + [False] * TOKENS
    assert ["prompt_token_ids" in event for event in events] == [True] + [False] * TOKENS


@pytest.mark.parametrize("prompt", [{"text": "Hi"}, {"input_ids": [72, 105]}])
def test_sglang_s_generate_goes_on_with_all_its_text_in_each_event(sglang, prompt):
    events = broken_stream(sglang, "/generate", prompt | {"sampling_params": {"max_new_tokens": TOKENS}})
    expected = following("Hi", TOKENS)
    assert [event["output_ids"] for event in events] == [expected[: count + 1] for count in range(TOKENS)]
    assert events[-1]["text"] == as_text(expected)
    assert (events[-1]["meta_info"]["prompt_tokens"], events[-1]["meta_info"]["completion_tokens"]) == (2, TOKENS)


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/completions", {"prompt": "Hi", "frequency_penalty": 0.5}), ("/v1/chat/completions", CHAT)],
    ids=["a request with state", "an engine that gives no ids"],
)
def test_a_stream_that_cannot_go_on_ends_with_an_error_event(sglang, path, body):
    asked = len(sglang[0].notes("request"))
    *events, last = broken_stream(sglang, path, body | {"max_tokens": 10**4})
    assert last["error"]["code"] == "replica_failed" and all("choices" in event for event in events)
    assert [note["body"] for note in sglang[0].notes("request")[asked:]] == [
        body | {"max_tokens": 10**4, "stream": True}
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_any_request_is_sent_again_before_its_first_byte(vllm, stream):
    fakes, deployment, http = vllm
    status, asked = deployment.status(), len(fakes.notes("request"))
    for rank in status.ranks:
        fakes.tell(rank.pid, "hang")
    with ThreadPoolExecutor() as pool:
        body = {"prompt": "Hi", "max_tokens": 1, "stop": ["x"], "stream": stream}
        reply = pool.submit(http.post, "/v1/completions", json=body)
        wait_for(lambda: len(fakes.notes("request")) > asked)
        fakes.kill_the_last_asked()
        for file in fakes.folder.glob("*.hang"):
            file.unlink()
        assert reply.result().status_code == 200 and as_text(following("Hi", 1)) in reply.result().text
    assert len(fakes.notes("request")) == asked + 2
    recovered(deployment, status.restarts + 1)


def test_a_request_that_crashes_its_engine_does_not_go_round_for_ever(vllm):
    fakes, deployment, http = vllm
    restarts = deployment.status().restarts
    reply = http.post("/v1/completions", json={"prompt": "crash"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "replica_failed")
    assert sum(note["body"].get("prompt") == "crash" for note in fakes.notes("request")) == 3
    assert "exited with status 7" in recovered(deployment, restarts + 3).faults[-1].detail


def test_a_dying_engine_s_errors_are_kept_from_the_client_and_a_sound_one_s_are_not(vllm):
    fakes, deployment, http = vllm
    events = broken_stream(vllm, "/v1/completions", {"prompt": "Hi", "max_tokens": TOKENS}, harm="sick")
    assert "".join(event["choices"][0]["text"] for event in events) == as_text(following("Hi", TOKENS))

    asked, own = len(fakes.notes("request")), http.post("/v1/completions", json={"input_ids": [], "stream": True})
    assert (own.status_code, own.json()) == (500, {"error": {"message": "'prompt'"}})
    assert len(fakes.notes("request")) == asked + 1

    status = deployment.status()
    for rank in status.ranks:
        fakes.tell(rank.pid, "sick")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(http.post, "/v1/completions", json={"prompt": "Hi"})
        wait_for(lambda: len(fakes.notes("request")) >= asked + 4 or reply.done(), 60, "a third try")
        for rank in status.ranks:  # so that their end finds it there, which is no further loss
            fakes.tell(rank.pid, "hang")
    assert reply.result().json()["choices"][0]["token_ids"] == following("Hi", 16)
    recovered(deployment, status.restarts + 2)
