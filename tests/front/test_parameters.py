"""Parameters on their way to the engine, and the routes beside those that generate."""

import json

import pytest

from muster.configs.server import ServerSettings
from muster.errors import ModelError, RequestError
from muster.front.text.language import load_text
from tests.front.harness import HELLO, Front, error_of, geometry, smollm_folder


def sampling_of(front, path, body):
    response = front.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return front.engine.requests[-1][1]


def test_they_reach_the_engine_from_each_route(front):
    shared, top = {"logit_bias": {"5": -3, "6": 0}, "min_p": 0.25}, {"priority": -2, "cache_salt": "mine"}
    samplings = [
        sampling_of(front, "/v1/completions", {"prompt": "a", "min_tokens": 3} | shared | top),
        sampling_of(front, "/v1/chat/completions", {"messages": HELLO, "min_tokens": 3} | shared | top),
        sampling_of(front, "/generate", {"text": "a", "sampling_params": {"min_new_tokens": 3} | shared} | top),
    ]
    assert {(one.logit_bias, one.min_p, one.min_tokens, one.priority) for one in samplings} == {
        (((5, -3),), 0.25, 3, -2)
    }
    salts = [sampling_of(front, "/v1/completions", {"prompt": "a", "cache_salt": s}).cache_salt for s in ("x", None)]
    assert len({one.cache_salt for one in samplings} | {*salts}) == 3


def test_no_token_may_be_asked_for(front):
    front.say("Something")
    completion, chat = front.complete("One", max_tokens=0, echo=True), front.chat(max_completion_tokens=0)
    assert (completion.choices[0].text, chat.choices[0].message.content) == ("One", "")
    assert {(one.choices[0].finish_reason, one.usage.completion_tokens) for one in (completion, chat)} == {
        ("length", 0)
    }
    assert not front.engine.open_streams


def test_thinking_is_the_templates_switch():
    text = load_text(smollm_folder(), geometry(), ServerSettings(chat_template="deepseek-v3.1"), "model")
    with Front(text) as front:
        for name, on, off in (
            ("thinking", {"type": "enabled"}, {"type": "disabled"}),
            ("enable_thinking", True, False),
        ):
            front.chat(extra_body={name: on})
            assert front.last_prompt.endswith("<think>")
            front.chat(extra_body={name: off})
            assert front.last_prompt.endswith("</think>")


def test_a_checkpoints_defaults_apply_unless_turned_off_and_only_to_what_is_left_out(tmp_path):
    def text_with(config, **settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
        return load_text(tmp_path, geometry(), ServerSettings(**settings), "model")

    config = {"temperature": 0.6, "top_k": 20, "top_p": None, "do_sample": True}
    assert not text_with(config, sampling_defaults="openai").defaults
    with Front(text_with(config)) as front:
        front.engine.reset([1] * 128)  # with no tokenizer, no token ends a reply
        for path, body, temperature in (
            ("/v1/completions", {"prompt": [1], "top_k": 5, "temperature": None}, 0.6),
            ("/generate", {"input_ids": [1], "sampling_params": {"top_k": 5}}, 1),  # as in SGLang
        ):
            sampling = sampling_of(front, path, body)
            assert (sampling.temperature, sampling.top_k, sampling.top_p) == (temperature, 5, 1)
    with pytest.raises(ModelError, match=r"generation_config\.json of model, top_p"):
        text_with({"top_p": "high"})


def test_tokenize_gives_what_a_request_would_run_and_detokenize_undoes_it(front):
    text = "Grüße 🎉<|im_end|>" + " long" * 5000
    answer = front.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert answer["count"] == len(answer["tokens"]) == len(answer["token_strs"]) > answer["max_model_len"]
    assert front.http.post("/detokenize", json={"tokens": answer["tokens"]}).json()["prompt"] == text
    bare = front.http.post("/v1/detokenize", json={"tokens": answer["tokens"], "skip_special_tokens": True}).json()
    assert bare["text"] == text.replace("<|im_end|>", "")
    front.chat()
    assert front.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == front.engine.requests[-1][0]
    assert error_of(front.http.post("/detokenize", json={"tokens": [49152]}))["param"] == "tokens"
    assert error_of(front.http.post("/tokenize", json={"prompt": "a" * 5_000_000}))["param"] == "prompt"


def test_sglangs_routes(front):
    assert front.http.get("/health_generate").status_code == 200
    assert front.engine.requests[-1][1].max_tokens == 1
    front.engine.refusal = RequestError("it has failed", status=503)
    error_of(front.http.get("/health_generate"), 503)


def test_only_an_allowed_origin_may_ask_from_a_browser_and_it_needs_the_key(front, smollm_text):
    def preflight(front, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization, content-type, x-stainless-os"
        return front.http.options("/v1/completions", headers=headers).headers.get("access-control-allow-origin")

    app = "https://app.example"
    assert preflight(front, app) is None
    with Front(smollm_text, allowed_origins=(app,), api_key="key") as front:
        assert (preflight(front, app), preflight(front, "https://other.example")) == (app, None)
        for key, status in (("key", 200), ("wrong", 401)):
            headers = {"Origin": app, "Authorization": f"Bearer {key}"}
            response = front.http.post("/v1/completions", json={"prompt": "a", "stream": True}, headers=headers)
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, app)
