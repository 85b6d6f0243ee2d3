"""Replicas of several real processes. A `before` hook runs in each rank, and gives it what only hardware would."""

import itertools
import time
from types import SimpleNamespace

import psutil
import pytest

from muster.configs.engine import PAGE_TOKENS
from muster.configs.presets import PRESETS
from muster.errors import ConfigError
from muster.workers.cache import size as cache_size
from muster.workers.engine import runner
from muster.workers.models.stage import Stage
from tests.support.checkpoints import golden, tiny_checkpoint
from tests.support.deployments import deploy, wait_for
from tests.support.engines import LocalEngine, greedy_requests, ids, logprob_errors, over_http, random_requests

LLAMA_STAGE_PAGE_BYTES = 2 * PAGE_TOKENS * 2 * 3 * 16 * 4  # layers, tokens, key and value, heads, width, float32


def lag_like_a_gpu(spec):
    """Steps seem to finish late, so that later ones are launched on top of them."""
    looks = itertools.count()
    runner.Launched.finished = lambda self: next(looks) % 3 == 2


def lag_and_disagree(spec):
    lag_like_a_gpu(spec)
    if spec.rank == 1:
        logits = Stage.logits
        Stage.logits = lambda self, hidden: -logits(self, hidden)


def room_for_100_and_80_pages(spec):
    available = (100, 80)[spec.rank] * LLAMA_STAGE_PAGE_BYTES * 2  # two ranks share the host
    available *= 1 if spec.engine.max_total_tokens else 2  # and take half of it unless told otherwise
    cache_size.psutil = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=available))


def test_all_ranks_go_on_with_the_token_that_one_of_them_sampled():
    with deploy(tiny_checkpoint("llama"), tp=2, before=lag_and_disagree) as deployment:
        assert ids(over_http(deployment, greedy_requests("llama"))) == [tokens for _, tokens in golden("llama")]


def test_seeded_weights_are_one_model_under_every_layout_and_idle_ranks_rest():
    requests = random_requests([90, 20, 5], 1024, max_tokens=6, logprobs=5)
    alone = LocalEngine(PRESETS["demo"]).run(requests)
    with deploy("demo", tp=3, pp=2, chunked_prefill_size=32, before=lag_like_a_gpu) as deployment:
        outputs = over_http(deployment, requests)
        assert ids(outputs) == ids(alone) and max(logprob_errors(outputs, alone)) < 1e-4

        def at_rest():
            status = deployment.status()
            (steps, *unequal) = {rank.steps for rank in status.ranks}
            busy = any(rank.step_age_s is not None or rank.collective for rank in status.ranks)
            return steps and not (unequal or busy or status.replicas[0].kv_tokens_used)

        wait_for(at_rest)
        ranks = [psutil.Process(rank.pid) for rank in deployment.status().ranks]

        def one_second_is_quiet():
            before = sum(sum(rank.cpu_times()[:2]) for rank in ranks)
            time.sleep(1)
            return sum(sum(rank.cpu_times()[:2]) for rank in ranks) - before < 0.25

        wait_for(one_second_is_quiet)
        listeners = [each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
        assert set(listeners) == {"127.0.0.1"}


def test_all_stages_use_the_cache_size_of_the_tightest():
    with deploy(tiny_checkpoint("llama"), pp=2, pp_layers=[2, 2], before=room_for_100_and_80_pages) as deployment:
        status = deployment.status()
    assert status.replicas[0].kv_tokens == 80 * PAGE_TOKENS
    assert [rank.kv_bytes for rank in status.ranks] == [80 * LLAMA_STAGE_PAGE_BYTES] * 2


def test_a_cache_that_does_not_fit_is_refused_with_the_numbers():
    with pytest.raises(ConfigError, match=r"5,121 tokens needs .* on rank 1, .* or 5,120 tokens; lower --max-total"):
        deploy(
            tiny_checkpoint("llama"), pp=2, pp_layers=[2, 2], max_total_tokens=5121, before=room_for_100_and_80_pages
        )
