"""Routing, the request log and the metrics, on one real deployment of two replicas and two fronts."""

import functools
import random
import re
import time
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from muster.launcher.cli.main import cli
from muster.launcher.controller.history import History
from muster.launcher.registry.journal import KEPT_LINES, Journal
from muster.system.processes import ProcessId
from tests.front.harness import posted
from tests.support import sabotage
from tests.support.deployments import wait_for
from tests.support.llama import llama
from tests.support.relaying import Fakes
from tests.support.streams import get

NAME = 'a/"b"'


@pytest.fixture(scope="module")
def deployment():
    options = {"name": "watched", "served_model_name": NAME, "speculative_algorithm": "ngram"}
    with llama(dp=2, fronts=2, **options) as deployment:
        yield deployment


def post(deployment, prompt, name=None, path="/v1/completions", **fields):
    """On a new connection, which either front may take."""
    body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "ignore_eos": True} | fields
    headers = {} if name is None else {"X-Request-Id": name}
    return httpx.post(deployment.url + path, json=body, headers=headers, timeout=120, trust_env=False, verify=False)


def fresh(length):
    return random.choices(range(3, 100), k=length)


def logs(*flags, of="watched"):
    return CliRunner().invoke(cli, ["logs", of, *flags], catch_exceptions=False).output


def logged(name, of="watched"):
    line = wait_for(lambda: re.search(rf"\[request\] POST \S+ (id={re.escape(name)} .*)", logs("--requests", of=of)))
    return dict(field.split("=", 1) for field in line[1].split())


def samples(deployment):
    families = text_string_to_metric_families(get(f"{deployment.url}/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_prompt_returns_to_its_replica_through_either_front_and_its_cached_tokens_are_counted(deployment):
    before, prompt, cached = samples(deployment), fresh(130), []
    for turn in range(8):  # any more, and the prompt is hot: then the least sign of load sends it to the other replica
        usage = post(deployment, prompt, f"turn-{turn}").json()["usage"]
        cached.append(usage["prompt_tokens_details"]["cached_tokens"])
        deployment.status()  # by then its front has told the controller
        deployment.status()  # and by then the other front has heard
    assert cached == [0, *[128] * 7] and len({logged(f"turn-{turn}")["replica"] for turn in range(8)}) == 1
    grown = {key: value - before.get(key, 0) for key, value in samples(deployment).items()}
    assert grown["muster_prefix_cache_hit_tokens_total", NAME] == 7 * 128
    assert grown["muster_prefix_cache_query_tokens_total", NAME] == grown["muster_prompt_tokens_total",] == 8 * 130
    assert grown["muster_queue_time_seconds_count", NAME] == grown["muster_request_duration_seconds_count", NAME] == 8
    sums = [("muster_queue_time_seconds_sum", NAME), ("muster_time_to_first_token_seconds_sum",)]
    assert 0 < grown[sums[0]] < grown[sums[1]] < grown["muster_request_duration_seconds_sum", NAME]


def test_a_request_is_logged_with_its_tokens_and_times(deployment):
    reply = post(deployment, fresh(70), "trace:1/a", n=2, stream=True, stream_options={"include_usage": True})
    assert reply.headers["x-request-id"] == "trace:1/a" and '"cached_tokens":0' in reply.text
    line = logged("trace:1/a")
    assert [line[key] for key in ("status", "prompt", "cached", "generated")] == ["200", "70", "0", "6"]
    assert 0 <= int(line["queue_ms"]) <= int(line["first_ms"]) <= int(line["total_ms"])
    assert "trace:1/a" in logs() and "[request]" not in logs("--no-requests") and "[muster]" not in logs("--requests")


@pytest.mark.parametrize("given", [None, "", "two words", "x" * 129, "[red]", "é".encode()])
def test_an_id_is_made_where_none_or_no_plain_one_is_given_and_no_text_is_logged(deployment, given):
    reply = post(deployment, "private words", given, path="/v1/completions?private=1")
    assert re.fullmatch("[0-9a-f]{32}", name := reply.headers["x-request-id"])
    assert logged(name).keys() == {"id", "status", "total_ms"} and logged(name)["status"] == "400"
    assert "private" not in logs() and "GET" not in logs("--requests")


def test_a_client_that_leaves_its_stream_is_logged_as_499(deployment):
    body = {"prompt": [[5]] * 64, "max_tokens": 200, "ignore_eos": True, "stream": True}
    with posted(("127.0.0.1", httpx.URL(deployment.url).port), "/v1/completions", body) as connection:
        name = re.search(rb"x-request-id: (\w+)", connection.recv(4096))[1].decode()
    assert logged(name)["status"] == "499"


def test_drafts_are_counted_and_outlast_a_restart(deployment):
    # A batch of a new size drafts however slow that is, and a text of one token always has a match.
    post(deployment, [[7] * 30] * 12, max_tokens=40, logit_bias={7: 100}).raise_for_status()
    before = wait_for(lambda: (counts := deployment.status().speculation).drafted and counts)
    for rank in deployment.status().ranks:
        ProcessId.of(rank.pid).find().kill()
    wait_for(lambda: (status := deployment.status()).restarts == 2 and status.state == "serving", 120)
    after = get(f"{deployment.url}/status").json()["speculation"]
    assert before.accepted <= after["accepted"] <= after["drafted"] >= before.drafted
    assert samples(deployment)["muster_drafted_tokens_total", NAME] == after["drafted"]


def test_relayed_requests_are_routed_by_prefix_and_have_the_engines_own_counts(tmp_path):
    with Fakes(tmp_path).deploy("command", name="relayed", served_model_name=NAME, dp=2) as deployment:
        prompt, streamed = "x" * 1000, {"stream": True, "stream_options": {"include_usage": True}}
        post(deployment, prompt, "whole", cached=64)
        post(deployment, prompt, "streamed", cached=128, **streamed)
        post(deployment, prompt, "uncounted", stream=True)
        assert post(deployment, prompt, "refused", path="/nowhere").status_code == 418
        lines = [logged(name, of="relayed") for name in ("whole", "streamed", "uncounted", "refused")]
        counts = samples(deployment)
    assert [[line.get(key) for key in ("status", "prompt", "cached", "generated")] for line in lines] == [
        ["200", "1000", "64", "3"],
        ["200", "1000", "128", "3"],
        ["200", None, None, "3"],
        ["418", None, None, "0"],
    ]
    assert ["first_ms" in line for line in lines] == [False, True, True, False]
    assert len({line["replica"] for line in lines}) == 1
    assert counts["muster_prefix_cache_query_tokens_total", NAME] == counts["muster_prompt_tokens_total",] == 2000
    assert counts["muster_prefix_cache_hit_tokens_total", NAME] == 192
    assert counts["muster_queue_time_seconds_count", NAME] == counts["muster_request_duration_seconds_count", NAME] == 3
    assert [counts["muster_requests_total", outcome] for outcome in ("finished", "failed")] == [3, 1]


def test_the_wait_for_a_first_replica_is_queue_time_and_with_no_cache_a_prefix_draws_nothing():
    slow = sabotage.while_loading(functools.partial(time.sleep, 1), rank=0)
    options = {"min_replicas": 0, "max_replicas": 2, "scale_down_delay": 1, "disable_prefix_cache": True}
    with llama(name="idle", before=slow, **options) as deployment:
        wait_for(lambda: not deployment.status().replicas, 120)
        post(deployment, fresh(5), "first")
        assert int(logged("first", of="idle")["queue_ms"]) >= 1000
        deployment.update(min_replicas=2)
        for turn in range(2):
            post(deployment, [5] * 200, f"turn-{turn}")
        assert logged("turn-0", of="idle")["replica"] != logged("turn-1", of="idle")["replica"]


def test_requests_crowd_no_other_line_out_of_the_log():
    journal = Journal()
    journal.printed(0, ["first"])
    journal.served(map(str, range(KEPT_LINES + 5)))
    journal.printed(0, ["last"])
    texts = [line.text for line in journal.lines_after(0, 10**6)]
    assert texts == ["first", *map(str, range(5, KEPT_LINES + 5)), "last"]


def test_the_history_keeps_each_intervals_peak_and_rate_for_five_minutes():
    second = 0
    history = History(SimpleNamespace(monotonic=lambda: second, time=lambda: second))
    for second in range(601):
        history.observe(requests=9 if second == 597 else 1, tokens=20 * second, replicas=2)
    assert [(each.requests, each.tokens_per_s) for each in history.samples] == [(1, 20)] * 59 + [(9, 20)]
