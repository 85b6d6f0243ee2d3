"""The host tier and the prefill pool, in real deployments."""

import contextlib
import os
import random
import signal
from pathlib import Path

import httpx
import psutil
import pytest
from msgspec.structs import astuple

from tests.support import sabotage
from tests.support.checkpoints import NEW_TOKENS, VOCAB
from tests.support.deployments import post, wait_for
from tests.support.llama import MODEL, llama
from tests.support.retrained import by_transformers, retrained

pytestmark = pytest.mark.thorough


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def sources(deployment, tokens, model=MODEL):
    """What a request adds to the totals: device, host, remote and computed. Its reply is checked."""
    before = astuple(deployment.status().cache)
    body = {"prompt": tokens, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    reply = post(deployment, "/v1/completions", **body).json()
    assert reply["choices"][0]["token_ids"] == by_transformers(model, tokens)
    added = tuple(now - then for now, then in zip(astuple(deployment.status().cache), before, strict=True))
    return added, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def kill_rank(deployment, rank):
    before = deployment.status()
    os.kill(before.ranks[rank].pid, signal.SIGKILL)
    wait_for(lambda: (now := deployment.status()).restarts > before.restarts and now.state == "serving", 120)


def tier_files(process):
    found = []
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "muster-cache" in str(descriptor.readlink()):
                found.append(descriptor.stat().st_blocks)
    return found


def test_it_outlives_sleep_a_rank_an_agent_and_a_layout_but_no_flush_or_new_weights(tmp_path):
    tokens, computed, hosted = prompt(460), ((0, 0, 0, 460), 0), ((0, 448, 0, 12), 448)
    with llama(host_cache_gib=0.25, enable_memory_saver=True) as served:
        assert served.plan.ranks[0].host_cache_bytes == 1 << 28
        assert sources(served, tokens) == computed
        assert sources(served, tokens) == ((448, 0, 0, 12), 448)
        served.sleep()
        served.wake()
        assert sources(served, tokens) == hosted
        assert 'muster_cache_tokens_total{source="host"} 448.0' in httpx.get(f"{served.url}/metrics").text

        watchdog = (agent := psutil.Process(served.status().agents[0].pid)).parent()
        agent.kill()
        wait_for(lambda: served.status().agents[0].pid != agent.pid, 120)
        kill_rank(served, 0)
        assert sources(served, tokens) == hosted
        served.update(tp=2, pp=2)
        assert sources(served, tokens) == hosted

        assert post(served, "/flush_cache").json()["success"]
        assert sources(served, tokens) == computed
        served.update_weights(new := retrained("llama", tmp_path / "new"))
        assert sources(served, tokens, new) == computed
        (blocks,), holders = tier_files(watchdog), [watchdog, *watchdog.children(recursive=True)]
        assert blocks
    wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in holders), 120)


def test_nothing_is_used_that_a_replica_with_wrong_answers_has_left(tmp_path):
    before = sabotage.miscomputes_while(wrong := tmp_path / "wrong", rank=0)
    with llama(host_cache_gib=0.25, before=before, self_check_interval=0.1, heartbeat_timeout=4) as served:
        sources(served, prompt(460))
        watchdog, steps = psutil.Process(served.status().agents[0].pid).parent(), served.status().ranks[0].steps
        wait_for(lambda: any(tier_files(watchdog)) and served.status().ranks[0].steps > steps + NEW_TOKENS + 6, 120)
        wrong.touch()
        wait_for(lambda: (now := served.status()).restarts and now.state == "serving", 120)
        assert sources(served, prompt(460)) == ((0, 0, 0, 460), 0)


def test_a_prefill_replica_computes_long_new_prompts_and_the_others_do_without_it():
    def steps():
        return [rank.steps for rank in served.status().ranks]

    with llama(prefill_replicas=1, prefill_pp=2, max_restarts=0, enable_trainer_routes=True) as served:
        assert [each.role for each in served.status().replicas] == ["main", "prefill"]
        assert (served.plan.pp, served.plan.prefill.pp) == (1, 2)
        assert sources(served, prompt(100, 1)) == ((0, 0, 0, 100), 0)
        assert sources(served, prompt(460)) == ((0, 448, 0, 460 + 13), 0)
        assert sources(served, prompt(460) + prompt(40, 2)) == ((448, 0, 0, 52), 448)
        wait_for(lambda: steps()[1:] == [1, 1])
        assert post(served, "/flush_cache").json()["success"]
        assert sources(served, prompt(460)) == ((0, 448, 0, 460 + 13), 0)

        os.kill(served.status().ranks[2].pid, signal.SIGKILL)
        wait_for(lambda: served.status().replicas[1].state == "failed", 120)
        assert sources(served, prompt(460, 3)) == ((0, 0, 0, 460), 0)
