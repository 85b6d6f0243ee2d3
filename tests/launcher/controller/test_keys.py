"""Named keys on a deployment with two fronts. A test picks a front by suspending the other while it connects."""

import functools
import json
import os
import re
import signal
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import click
import psutil
import pytest

from muster.errors import ConfigError
from muster.system.paths import state_folder
from tests.support.commands import suspended
from tests.support.deployments import post, wait_for
from tests.support.keys import add_key, bearer, command, usage_of
from tests.support.llama import EXPECTED, PROMPT, llama
from tests.support.relaying import Fakes
from tests.support.sabotage import slow_steps
from tests.support.streams import Stream, get

NAME = "shared"
OWN = bearer("sesame")


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    """Steps are slow while this file is not there."""
    (path := tmp_path_factory.mktemp("steps") / "fast").touch()
    return path


@pytest.fixture(scope="module")
def deployment(fast):
    options = {"name": NAME, "api_key": "sesame", "fronts": 2, "enable_memory_saver": True, "heartbeat_timeout": 60}
    with llama(before=slow_steps(0.3, until=fast), **options) as deployment:
        yield deployment


@pytest.fixture
def slow(fast):
    """Gives what ends that."""
    fast.unlink()
    yield fast.touch
    fast.touch()


def ask(deployment, headers, prompt=PROMPT, **body):
    return post(deployment, "/v1/completions", headers=headers, prompt=prompt, **{"max_tokens": 2} | body)


def only_front(deployment, number):
    return suspended(psutil.Process(deployment.status().fronts[1 - number].pid))


def let_fronts_talk():
    """Each answers a new key with all its news, and has heard the other's by the time of a second."""
    for _ in range(2):
        add_key(uuid.uuid4().hex, NAME)


def metrics_with(deployment, line):
    return wait_for(lambda: line in (text := get(f"{deployment.url}/metrics", headers=OWN).text) and text, what=line)


def at_each_front(deployment, headers):
    statuses = []
    for number in (0, 1):
        with only_front(deployment, number):
            statuses.append(ask(deployment, headers).status_code)
    return statuses


def test_a_key_counts_at_once_for_its_deployments_and_inference_alone_until_it_is_revoked(deployment):
    key, stranger = add_key("alice", f"{NAME}, later"), add_key("stranger", "later")
    assert (at_each_front(deployment, key), at_each_front(deployment, stranger)) == ([200, 200], [401, 401])
    assert get(f"{deployment.url}/v1/models", headers=key).status_code == 200
    for path in ("/status", "/metrics", "/", "/v1/loads", "/server_info", "/health_generate", "/flush_cache"):
        assert get(deployment.url + path, headers=key).status_code == 403
    for path in ("/sleep", "/update_weights_from_disk", "/abort_request"):
        assert "is for inference alone" in post(deployment, path, headers=key).text
    assert post(deployment, "/muster/call", headers=key).status_code == 401
    command("keys", "update", "stranger", "--deployments", NAME, "--weight", 2)
    assert ask(deployment, stranger).status_code == 200
    command("keys", "revoke", "alice")
    assert at_each_front(deployment, key) == [401, 401]
    listed = {each["name"]: each for each in json.loads(command("keys", "list", "--json"))["keys"]}
    assert "alice" not in listed and listed["stranger"]["weight"] == 2
    assert ask(deployment, add_key("alice", NAME)).status_code == 200 and ask(deployment, key).status_code == 401

    metrics = metrics_with(deployment, 'muster_key_requests_total{key="alice"} 3.0')
    log = command("logs", NAME)
    assert "status=200 key=alice prompt=" in log and "Keys withdrawn: alice" in log
    files = [path.read_text(errors="replace") for path in state_folder().rglob("*") if path.is_file()]
    secret = stranger["Authorization"].rpartition("-")[2]
    assert not any(secret in text for text in (metrics, log, command("keys", "list"), *files))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("add own --deployments shared", "stands for a deployment's own key"),
        ("add a/b --deployments shared", "letters, digits"),
        ("add a --deployments ../shared", "letters, digits"),
        ("add a --deployments ,", "name at least one"),
        ("add a --deployments shared --weight nan", "is not a number from"),
        ("add a --deployments shared --max-concurrent 0", "is not in the range"),
        ("add a --deployments shared --expires 3months", "is not a duration"),
        ("add taken --deployments shared", "there is a key taken on this machine already"),
        ("revoke takn", "did you mean 'taken'"),
        ("update taken", "give a setting to change"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(words, complaint, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    add_key("taken", "other")
    before = command("keys", "list", "--json")
    with pytest.raises((ConfigError, click.UsageError), match=complaint):
        command("keys", *words.split())
    assert command("keys", "list", "--json") == before


def test_limits_hold_at_the_other_front(deployment, slow):
    def refusal_after(first, key):
        with only_front(deployment, 0):
            first(key)
        let_fronts_talk()
        with only_front(deployment, 1):
            reply = ask(deployment, key)
        assert reply.status_code == 429
        return reply.json()["error"]["message"], int(reply.headers["Retry-After"])

    def stream(key):
        streams.append(Stream(deployment.url, PROMPT, 300, headers=key).under_way(1))

    streams, one, once = [], add_key("one", NAME, "--max-concurrent", 1), functools.partial(ask, deployment)
    message, wait_s = refusal_after(stream, one)
    assert "limit of 1 at once" in message and wait_s == 1
    slow()
    message, wait_s = refusal_after(once, add_key("rare", NAME, "--requests-per-minute", 1))
    assert "limit of 1 request a minute" in message and wait_s <= 60
    message, wait_s = refusal_after(once, add_key("poor", NAME, "--tokens-per-minute", 1))
    assert "limit of 1 token a minute" in message and wait_s > 60
    assert len(streams[0].result()) == 300
    let_fronts_talk()
    assert ask(deployment, one).status_code == 200
    assert [usage_of(NAME)[name]["rejected"] for name in ("one", "rare", "poor")] == [1, 1, 1]
    metrics_with(deployment, 'muster_requests_total{outcome="rejected"} 3.0')


def test_usage_is_what_the_clients_counted_across_a_ranks_kill_and_no_prefix_is_shared(deployment, slow):
    keys, counted = {name: add_key(name, NAME) for name in ("left", "right")}, {"left": Counter(), "right": Counter()}

    def count(name, **body):
        reply = ask(deployment, keys[name], list(range(3, 133)), ignore_eos=True, **body).json()["usage"]
        cached = reply["prompt_tokens_details"]["cached_tokens"]
        counts = {"prompt_tokens": reply["prompt_tokens"], "generated_tokens": reply["completion_tokens"]}
        counted[name].update(counts, requests=1, rejected=0, cached_tokens=cached)
        return cached

    assert [count(name, max_tokens=0) for name in ("left", "right", "left")] == [0, 0, 128]
    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(count, name, max_tokens=150, n=n) for name, n in (("left", 1), ("right", 2))]
        wait_for(lambda: all(usage_of(NAME).get(name, {}).get("generated_tokens") for name in keys), 120)
        os.kill(deployment.status().ranks[0].pid, signal.SIGKILL)
        slow()
        assert [each.result(180) for each in asked] == [128, 128]
    assert deployment.status().restarts == 1
    wait_for(lambda: {name: usage_of(NAME)[name] for name in keys} == counted)
    os.kill(pid := deployment.status().fronts[0].pid, signal.SIGKILL)
    wait_for(lambda: deployment.status().fronts[0].pid not in (None, pid))
    with only_front(deployment, 0):
        count("left")
    wait_for(lambda: {name: usage_of(NAME)[name] for name in keys} == counted)


def test_its_own_key_changes_under_an_open_request(deployment, slow, monkeypatch):
    before, key = deployment.status(), add_key("steady", NAME)
    stream = Stream(deployment.url, PROMPT, len(EXPECTED), headers=OWN).under_way(1)
    monkeypatch.setenv("MUSTER_API_KEY", "another's")
    command("update", NAME, "--max-queued-requests", 99)
    assert get(f"{deployment.url}/v1/models", headers=OWN).status_code == 200
    try:
        command("update", NAME, "--api-key", "another's")
        slow()
        statuses = [at_each_front(deployment, each) for each in (OWN, bearer("another's"), key)]
        assert statuses == [[401, 401], [200, 200], [200, 200]] and stream.result() == EXPECTED
        with pytest.raises(ConfigError, match="cannot be taken away"):
            command("update", NAME, "--reset", "api-key")
    finally:
        deployment.update(api_key="sesame")
    assert at_each_front(deployment, OWN) == [200, 200]
    assert (deployment.status().fronts, deployment.status().revision) == (before.fronts, 1)
    assert "api-key: changed" in (log := command("logs", NAME)) and "another's" not in log


def test_another_engine_gets_a_salt_and_neither_the_secret_nor_a_priority(tmp_path):
    fakes = Fakes(tmp_path)
    with fakes.deploy("vllm", name="relayed", relay_admin_routes=True) as deployment:
        with pytest.raises(ConfigError, match="relayed has no key of its own"):
            add_key("guest", "relayed")
        deployment.update(api_key="sesame")
        assert ask(deployment, None, "Hi").status_code == 401
        key, other = add_key("guest", "relayed", "--requests-per-minute", 4), add_key("other", "relayed")
        for headers, body in ((key, {"cached": 1}), (key, {"cache_salt": "mine"}), (other, {}), (OWN, {})):
            assert ask(deployment, headers, "Hello", priority=-1, **body).status_code == 200
        *named, own = [note["body"] for note in fakes.notes("request")[-4:]]
        assert len({body["cache_salt"] for body in named}) == 3 and not any("priority" in body for body in named)
        assert own == {"prompt": "Hello", "max_tokens": 2, "priority": -1}
        assert len(Stream(deployment.url, "12345678", 5, headers=key, stream_options={}).result()) == 5
        echo = post(deployment, "/v1/embeddings", headers=key | {"X-Vllm-Priority": "-1"}, input="a").json()
        assert not re.search("authorization|priority", " ".join(echo["headers"]), re.IGNORECASE)
        for path in ("/sleep", "/nowhere", "/v1/models/%2e%2e/%2e%2e/sleep"):
            assert post(deployment, path, headers=key).status_code == 403
        command("keys", "update", "guest", "--reset", "requests-per-minute", "--tokens-per-minute", 1)
        assert [ask(deployment, key, "Hello").status_code for _ in range(2)] == [200, 429]
        wait_for(lambda: usage_of("relayed").get("guest", {}).get("rejected"))
    counts = {"requests": 5, "rejected": 1, "prompt_tokens": 3 * 5 + 2, "cached_tokens": 1, "generated_tokens": 11}
    assert usage_of("relayed")["guest"] == counts
