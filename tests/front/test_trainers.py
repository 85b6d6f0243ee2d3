"""What trainers that are written for SGLang ask of a front."""

import base64
from array import array

import pytest

from muster.protocol.requests import NOT_FINITE, Token
from tests.front.harness import ScriptedStream

# As slime sends them.
ROLLOUT = {"temperature": 0.8, "top_p": 1.0, "top_k": -1, "max_new_tokens": 8, "stop": None, "stop_token_ids": None}
ROLLOUT |= {"skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False}
FROM_THE_ROUTER = dict.fromkeys(("background", "no_logs", "return_bytes", "return_entropy", "stream"), False)
FROM_THE_ROUTER |= {"log_metrics": True, "return_hidden_states": False}
NUCLEUS = {"custom_params": {"return_top_p_token_ids": True}}


def roll_out(front, **sampling):
    body = {"input_ids": [50], "sampling_params": ROLLOUT | sampling, "return_logprob": True}
    return front.http.post("/generate", json=body | FROM_THE_ROUTER)


def plays(monkeypatch, *tokens):
    async def play(_):
        yield list(tokens)

    monkeypatch.setattr(ScriptedStream, "__aiter__", play)


@pytest.mark.parametrize(
    ("sampling", "distribution"),
    [({}, "sampler"), ({"top_p": 0.9}, "sampler"), (NUCLEUS, "sampler"), (NUCLEUS | {"top_p": 0.9}, "nucleus")],
)
def test_generate_asks_for_sglangs_log_probabilities_and_completions_for_the_models(front, sampling, distribution):
    assert roll_out(front, **sampling).json()["meta_info"]["cached_tokens"] == 0
    front.complete(temperature=0.8, logprobs=1)
    assert [asked.logprobs_of for _, asked in front.engine.requests] == [distribution, "model"]


def test_a_limit_of_null_lets_a_reply_fill_the_context(front):
    roll_out(front, max_new_tokens=None)
    assert front.engine.requests[-1][1].max_tokens == front.engine.max_request_tokens - 1


def test_each_tokens_nucleus_comes_as_slime_reads_it(front, monkeypatch):
    first, second = array("i", [7, 900]).tobytes(), array("i", [8]).tobytes()
    plays(monkeypatch, Token(0, 7, None, -0.5, nucleus=first), Token(0, 8, "length", 0.0, nucleus=second))
    meta = roll_out(front, top_p=0.9, **NUCLEUS).json()["meta_info"]
    assert array("i", base64.b64decode(meta["top_p_token_ids"])).tolist() == [7, 900, 8]
    assert array("i", base64.b64decode(meta["top_p_token_offsets"])).tolist() == [0, 2, 3]
    assert "other" in roll_out(front, custom_params={"other": 1}).json()["error"]["message"]


def test_logits_that_are_not_finite_are_the_servers_error(front, monkeypatch):
    plays(monkeypatch, Token(0, 0, "stop", failure=NOT_FINITE))
    reply = roll_out(front)
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "logits_not_finite")
