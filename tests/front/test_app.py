"""Failures, limits, the API key, and clients that misbehave."""

import json
import socket
import threading
import urllib.error
import urllib.request

import openai
import pytest
from starlette.responses import Response

import muster
from muster.errors import ConfigError, RequestError
from muster.front.http import connections, exchange
from muster.front.text.language import Text
from tests.front.harness import EOS, HANG, HELLO, MODEL, Front, error_of, events
from tests.support.deployments import wait_for

ROUTES = [
    ("/v1/completions", {"prompt": ["a", "b"]}),
    ("/v1/chat/completions", {"messages": HELLO}),
    ("/generate", {"text": "a"}),
]


def test_unknown_routes_and_methods_answer_in_openais_shape(front):
    for path in ("/v1/embeddings", "/docs", "/redoc", "/openapi.json", "/%ff"):
        assert "Not Found" in error_of(front.http.get(path), 404)["message"]
    response = front.http.get("/v1/completions")
    assert "GET /v1/completions" in error_of(response, 405)["message"]
    assert response.headers["allow"] == "POST"


@pytest.mark.parametrize(("status", "raised"), [(429, openai.RateLimitError), (503, openai.InternalServerError)])
def test_the_engines_refusal_is_the_status_even_of_a_stream(front, status, raised):
    front.engine.refusal = RequestError("not now", status=status)
    with pytest.raises(raised, match="not now") as refusal:
        front.chat(stream=True)
    assert (refusal.value.status_code, refusal.value.response.headers["retry-after"]) == (status, "1")


def test_the_client_raises_on_a_failure_in_mid_stream(front):
    front.engine.reset([900, RequestError("rank 1 died", status=500)])
    stream = front.complete(stream=True)
    assert next(stream).choices[0].text
    with pytest.raises(openai.APIError, match="rank 1 died"):
        next(stream)


@pytest.mark.parametrize(("path", "body"), ROUTES)
def test_a_bug_is_logged_and_not_shown(front, caplog, path, body):
    front.engine.reset([900, KeyError("private")], [900, HANG])
    streamed = events(front.http.post(path, json=body | {"stream": True}))[-1]["error"]
    assert front.engine.open_streams == 0
    front.engine.reset([900, KeyError("private")], [900, HANG])
    assert error_of(front.http.post(path, json=body), 500) == streamed
    assert (streamed["type"], front.engine.open_streams) == ("server_error", 0)
    assert "private" not in streamed["message"]
    wait_for(lambda: caplog.text.count("KeyError: 'private'") == 2, 10)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), ROUTES)
def test_a_client_that_leaves_frees_its_request_without_waiting_for_a_token(front, caplog, path, body, stream):
    front.engine.reset([HANG])
    with front.posted(path, body | {"stream": stream}):
        wait_for(lambda: front.engine.open_streams, 10)
    wait_for(lambda: not front.engine.open_streams, 10)
    assert not caplog.records


def test_a_client_that_leaves_in_mid_body_is_no_error(front, caplog):
    with socket.create_connection(front.address) as connection:
        connection.sendall(b'POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"te')
    assert front.complete().choices[0].finish_reason == "stop"
    assert not caplog.records


def test_a_body_that_never_arrives_is_a_408(front, monkeypatch):
    monkeypatch.setattr(exchange, "BODY_TIMEOUT_S", 0.05)
    with socket.create_connection(front.address, timeout=10) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


FLOOD = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20}  # about 1 kB a token


def test_a_reader_that_stalls_holds_up_nobody(front):
    front.engine.reset([900] * 50_000, [EOS], batch=500)
    front.engine.max_request_tokens = 50_000
    with front.posted("/v1/chat/completions", FLOOD):
        wait_for(lambda: front.engine.streams, 10)
        for _ in range(30):
            assert front.complete().choices[0].finish_reason == "stop"
        assert front.engine.open_streams == 1  # had its output been buffered, it would have ended by now
    wait_for(lambda: not front.engine.open_streams, 10)


def test_a_reader_that_stalls_for_good_is_given_up(front, monkeypatch):
    monkeypatch.setattr(connections, "STALL_TIMEOUT_S", 0.05)
    front.engine.reset([*[900] * 50_000, HANG], batch=500)
    front.engine.max_request_tokens = 60_000
    with front.posted("/v1/chat/completions", FLOOD):
        wait_for(lambda: front.engine.streams and not front.engine.open_streams, 10)


def test_others_are_served_while_a_long_prompt_is_tokenised(front, monkeypatch):
    began, served, encode = threading.Event(), threading.Event(), front.text.tokenizer.encode

    def slow_if_long(text, **options):
        if len(text) > 5000:
            began.set()
            served.wait(30)
        return encode(text, **options)

    monkeypatch.setattr(front.text.tokenizer, "encode", slow_if_long)
    with front.posted("/v1/completions", {"prompt": "word " * 2000}) as connection:
        assert began.wait(10)
        assert front.complete(timeout=10).choices[0].finish_reason == "stop"
        served.set()
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_a_prompt_far_too_long_is_refused_from_its_beginning(front, monkeypatch):
    sizes, encode = [], front.text.tokenizer.encode
    monkeypatch.setattr(front.text.tokenizer, "encode", lambda text, **_: sizes.append(len(text)) or encode(text))
    error = error_of(front.http.post("/v1/completions", json={"prompt": "word " * 2_000_000}))
    assert error["code"] == "context_length_exceeded"
    assert sum(sizes) < 100_000


def test_the_body_limit():
    with Front(Text(), max_body_bytes=1000) as front:
        front.engine.reset([5] * 16)
        body = json.dumps({"prompt": [1]}).encode().ljust(1000)
        assert front.http.post("/v1/completions", content=body).status_code == 200
        for content in (body + b" ", iter([body, b" "]), body * 4000):  # the second has no stated length
            assert "1000 bytes" in error_of(front.http.post("/v1/completions", content=content), 413)["message"]
        with socket.create_connection(front.address, timeout=10) as connection:
            connection.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1001\r\n\r\n")
            assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("path", "key", "status"),
    [("/v1/completions", "key", 413), ("/v1/completions", "wrong", 401), ("/none", "key", 404)],
)
def test_a_client_that_reads_only_after_sending_a_large_body_gets_its_refusal(path, key, status):
    with Front(Text(), api_key="key") as front:
        request = urllib.request.Request(front.server.url + path, bytes(17 << 20), {"Authorization": f"Bearer {key}"})
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
        with refusal.value as response:
            assert response.status == status and json.load(response)["error"]["message"]


def test_the_key_guards_every_route_but_the_probes():
    with Front(Text(), api_key="se:cret") as front:
        for path in ("/health", "/live", "/status"):
            front.app.add_route(path, Response("ok"))
        assert [front.http.get(path).status_code for path in ("/health", "/live")] == [200, 200]
        for path in ("/status", "/v1/models", "/v1/completions", "/nowhere", "/health/", "/health%3F/../status"):
            assert error_of(front.http.get(path), 401)["code"] == "invalid_api_key"
        for header in (b"Bearer wrong", b"Bearer se:cre", b"Bearer", b"se:cret", b"Basic se:cret", b"Bearer \xff"):
            response = front.http.get("/status", headers={b"Authorization": header})
            assert (response.status_code, response.headers["www-authenticate"][:6]) == (401, "Basic ")
        assert front.http.get("/status", auth=("se:cret", "")).status_code == 401
        assert front.http.get("/status", auth=("anyone", "se:cret")).status_code == 200
        assert front.http.get("/status", headers={"Authorization": "bearer se:cret"}).status_code == 200
        assert front.client.models.list().data


def test_an_empty_key_is_a_mistake_not_an_open_door():
    with pytest.raises(ConfigError, match="api_key must be one line of text"):
        muster.launch("demo", api_key="")


def test_a_model_answers_to_each_of_its_names(smollm_text):
    with Front(smollm_text, served_model_aliases=("short",)) as front:
        assert [model.id for model in front.client.models.list()] == [MODEL, "short"]
        assert front.client.models.retrieve("short").id == "short"
        assert front.complete(model="short").model == MODEL
