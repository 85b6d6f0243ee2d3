"""The host tier's copies on a GPU: beside graphs and running steps, in every cache format, and through a restart."""

import os
import random
import signal

import pytest
import torch
from msgspec.structs import replace

from tests.gpu.engine.test_graphs import SMALL, on_gpu, run_from_graphs
from tests.gpu.test_resident import post, serving
from tests.support.checkpoints import FP8, VOCAB, tiny_checkpoint
from tests.support.deployments import wait_for
from tests.support.engines import logprob_errors, median_error, random_requests
from tests.support.tiers import Node

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("cache", ["bfloat16", "fp8_e4m3"])
@pytest.mark.parametrize("name", ["hopper", "llama", "hybrid"])
def test_pages_from_the_host_give_the_bits_that_the_devices_own_do(name, cache):
    requests = random_requests([1500], 1024, max_tokens=8, logprobs=20)
    with Node() as node:
        first, second = (on_gpu(SMALL[name], node=node, kv_cache_dtype=cache) for _ in range(2))
        first.run(requests)
        assert first.run(requests) == second.run(requests)
    assert (first.scheduler.admitted[-1].cached, second.scheduler.admitted[-1].from_host) == (1472, 1472)


def test_copies_beside_decodes_and_preemptions_spoil_nothing():
    requests = random_requests([900, 1000, 700, 1100, 800, 950], 1024, max_tokens=300, logprobs=20)
    requests += [replace(request, request=10 + request.request) for request in requests]
    with Node() as node:
        engine = on_gpu(SMALL["qwen3"], node=node, max_total_tokens=3072, max_running_requests=32)
        outputs = engine.run(requests)
    assert engine.scheduler.preemptions and any(each.from_host for each in engine.scheduler.admitted)
    wanted = on_gpu(SMALL["qwen3"], max_total_tokens=32768).run(requests)
    assert median_error("beside copies", logprob_errors(outputs, wanted)) < 0.03


@pytest.mark.parametrize("layout", [[], ["--tp", 2, "--ranks-per-gpu", 2]], ids=["alone", "nccl"])
def test_it_outlives_sleep_and_a_rank_that_then_captures_its_graphs(layout):
    prompt = random.Random(0).choices(range(VOCAB), k=460)
    with serving(tiny_checkpoint(FP8), "--enable-memory-saver", "--host-cache-gib", 1, *layout) as launch:
        launch.greedy(prompt, 16)
        expected = launch.greedy(prompt, 1)  # a cached prefix changes the rounding
        assert post(launch, "/sleep?level=1").json()["success"] and post(launch, "/wake_up").json()["success"]
        assert launch.greedy(prompt, 1) == expected
        os.kill(launch.status()["ranks"][-1]["pid"], signal.SIGKILL)
        wait_for(lambda: launch.status()["restarts"], 60)
        assert launch.greedy(prompt, 1) == expected
        assert launch.status()["cache"]["host_tokens"] == 2 * 448


def test_linear_attention_speculates_from_graphs():
    requests = [
        replace(each, prompt=each.prompt * 5) for each in random_requests([9, 40], 64, max_tokens=99, logprobs=20)
    ]
    engine = on_gpu(SMALL["hybrid"], speculative_algorithm="ngram", speculative_ngram_min=1)
    errors = logprob_errors(run_from_graphs(engine, requests), on_gpu(SMALL["hybrid"]).run(requests))
    assert engine.scheduler.drafted and median_error("drafts over a state", errors) < 0.03
