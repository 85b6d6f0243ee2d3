"""What passes through the front to another engine, and what does not."""

import json

import httpx
import openai
import psutil
import pytest

from muster.errors import RequestError
from muster.front.backends.http.admin import is_admin
from tests.support.deployments import wait_for
from tests.support.fake_engine import as_text, following
from tests.support.relaying import MODEL, Fakes, client

KEY = "the-front-s-key"


@pytest.fixture(scope="module")
def fakes(tmp_path_factory):
    return Fakes(tmp_path_factory.mktemp("fakes"))


@pytest.fixture(scope="module")
def deployment(fakes):
    with fakes.deploy("command", dp=2, api_key=KEY, health_path="/up", max_body_bytes=10_000) as deployment:
        yield deployment


@pytest.fixture
def http(deployment):
    with client(deployment, headers={"Authorization": f"Bearer {KEY}"}) as http:
        yield http


def test_the_openai_client_is_served_and_unknown_fields_pass_both_ways(deployment, fakes):
    api = openai.OpenAI(base_url=f"{deployment.url}/v1", api_key=KEY, max_retries=0)
    reply = api.completions.create(model="any", prompt="Hi", max_tokens=3, extra_body={"new_knob": [1, {"a": None}]})
    assert reply.choices[0].text == as_text(following("Hi", 3)) and reply.unknown == {"kept": True}
    assert fakes.notes("request")[-1]["body"]["new_knob"] == [1, {"a": None}]
    chunks = api.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}], stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == as_text(following("Hi", 16))
    assert "return_token_ids" not in fakes.notes("request")[-1]["body"]  # an unknown server may refuse it
    assert [model.id for model in api.models.list()] == [MODEL]


def test_a_stream_s_bytes_are_the_engine_s(http, fakes):
    body = {"prompt": "Hi", "max_tokens": 5, "stream": True}
    relayed = http.post("/v1/completions", json=body).content
    host, port = next(note for note in fakes.notes("start") if note["pid"] == fakes.notes("request")[-1]["pid"])[
        "address"
    ]
    assert relayed == httpx.post(f"http://{host}:{port}/v1/completions", json=body, trust_env=False).content


@pytest.mark.parametrize(
    ("method", "target", "body"),
    [
        ("POST", "/v1/embeddings?x=%2F&y", b"\xff not JSON"),
        ("GET", "/a%20b/%C3%A9", b""),
        ("DELETE", "/v1/files/7", b""),
    ],
)
def test_unknown_routes_pass_with_their_status_and_headers(http, method, target, body):
    reply = http.request(method, target, content=body, headers={"X-Trace": "t1"})
    echo = reply.json()
    assert (reply.status_code, echo["method"], echo["target"], echo["body"]) == (418, method, target, body.hex())
    assert echo["headers"]["x-trace"] == "t1" and reply.headers["x-pid"].isdigit()


def test_the_key_and_the_size_limit_cover_every_route(deployment, http):
    with client(deployment) as stranger:
        for path in ("/v1/completions", "/v1/embeddings"):
            assert stranger.post(path, json={}).status_code == 401
            assert http.post(path, content=b"x" * 10_001).status_code == 413


def test_admin_routes_are_relayed_only_when_asked_for(http, tmp_path):
    refused = http.post("/update_weights_from_disk", json={})
    assert refused.status_code == 403 and "--relay-admin-routes" in refused.text
    with Fakes(tmp_path).deploy("sglang", relay_admin_routes=True) as deployment, client(deployment) as admin:
        assert admin.post("/update_weights_from_disk", json={}).json()["target"] == "/update_weights_from_disk"
        assert admin.get("/v1/models").json()["data"] == [{"id": MODEL, "owned_by": "fake"}]


def test_what_counts_as_an_admin_route():
    admin = "/flush_cache /get_server_info /sleep /v1/load_lora_adapter /start_profile /abort_request /collective_rpc"
    admin += " /dumper/configure /inference/v1/abort_requests /begin_weight_update /checkpoint/restore /weight_info"
    spellings = "//sleep /x/../sleep /SLEEP /v1/models/../../sleep"
    public = "/v1/embeddings /v1/rerank /tokenize /v1/responses/resp_1/cancel /v1/models/org/flora-7b /get_model_info"
    assert all(map(is_admin, f"{admin} {spellings}".split())) and not any(map(is_admin, public.split()))


def test_a_client_that_leaves_cancels_its_request(deployment, http, fakes):
    with http.stream("POST", "/v1/completions", json={"prompt": "Hi", "max_tokens": 10**5, "stream": True}) as reply:
        assert json.loads(next(reply.iter_lines()).removeprefix("data: "))["choices"]
    wait_for(lambda: fakes.notes("cancelled"))
    wait_for(lambda: deployment.status().running == 0)


def test_engines_listen_on_loopback_beside_their_front_and_are_listed_as_ranks(deployment, fakes):
    ranks = deployment.status().ranks
    assert [(rank.dp_rank, rank.state) for rank in ranks] == [(0, "serving"), (1, "serving")]
    assert {rank.pid for rank in ranks} == {note["pid"] for note in fakes.notes("start")}
    for rank in ranks:
        sockets = psutil.Process(rank.pid).net_connections()
        assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


def test_both_replicas_get_work_and_its_tokens_are_counted(deployment, http):
    before = deployment.status().generated_tokens
    replies = [http.post("/v1/completions", json={"prompt": f"{n}", "max_tokens": 2}) for n in range(4)]
    assert len({reply.headers["x-pid"] for reply in replies}) == 2
    assert deployment.status().generated_tokens == before + 8


def test_generate_says_to_use_an_openai_client(deployment):
    with pytest.raises(RequestError, match="use an OpenAI client"):
        deployment.generate("Hi")
