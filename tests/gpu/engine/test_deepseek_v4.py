"""DeepSeek-V4 on one GPU, from CUDA graphs."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch

from muster.configs.hf_config import parse_geometry
from muster.protocol.requests import Sampling, Submit, Token
from tests.gpu.engine.test_graphs import on_gpu, run_from_graphs, without_graphs
from tests.gpu.test_resident import post, serving
from tests.support import deepseek_v4 as tiny
from tests.support.deployments import wait_for
from tests.support.engines import ids, logprob_errors, median_error, random_requests, take_drafts_in_turn
from tests.support.tiers import Node

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

RANK = json.loads((Path(__file__).parents[3] / "benchmarks/models/deepseek-v4-flash-rank/config.json").read_text())
THREE_LAYERS = RANK | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
THREE_LAYERS |= {"n_routed_experts": 32, "vocab_size": 4096}
SMALL = {"max_running_requests": 4, "chunked_prefill_size": 384}
REQUESTS = random_requests([620, 113, 3, 250], tiny.VOCAB, max_tokens=40, logprobs=20)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("v4"), tiny.Weights(is_wide=True)
    published = tiny.WIDE | {"quantization_config": tiny.QUANTIZATION}
    return {
        "exact": tiny.write(folder / "exact", weights.exact, **tiny.WIDE),
        "published": tiny.write(folder / "published", weights.stored, **published),
        "dspark": tiny.write(folder / "dspark", tiny.Weights(True, is_wide=True).stored, **published, **tiny.DSPARK),
    }


@pytest.fixture(scope="module")
def error(checkpoints):
    """The median gap to transformers, which is given the same tokens."""
    oracle = tiny.oracle(checkpoints["exact"])

    def error(what, outputs):
        answers = []
        for request, tokens in zip(REQUESTS, ids(outputs), strict=True):
            rows = (
                oracle(torch.tensor([request.prompt + tokens[:-1]])).logits[0, -len(tokens) :].log_softmax(1).tolist()
            )
            answers.append(
                [Token(0, id, None, row[id], tuple(enumerate(row))) for id, row in zip(tokens, rows, strict=True)]
            )
        return median_error(what, logprob_errors(outputs, answers))

    return error


def test_float32_equals_transformers(checkpoints, error):
    assert error("float32", on_gpu(checkpoints["published"], dtype="float32", **SMALL).run(REQUESTS)) < 1e-4


@pytest.mark.parametrize(
    ("form", "options", "limit"),
    [("published", {}, 0.3), ("exact", {"attention_backend": "triton", "kv_cache_dtype": "bfloat16"}, 0.2)],
)
def test_graphs_stay_near_transformers(checkpoints, error, form, options, limit):
    engine = on_gpu(checkpoints[form], **SMALL, **options)
    for array in engine.runner.stage.kept("pages") + engine.runner.stage.kept("state"):
        array.fill_(255)
    outputs = run_from_graphs(engine, REQUESTS)
    assert error(form, outputs) < limit
    assert outputs == without_graphs(engine, checkpoints[form], **SMALL, **options).run(REQUESTS)
    assert error(f"{form}, from cached prefixes", run_from_graphs(engine, REQUESTS)) < limit
    assert max(each.cached for each in engine.scheduler.admitted) >= 576


@pytest.mark.parametrize("form", ["published", "dspark"])
def test_drafts_replay_from_graphs(checkpoints, error, form):
    options = SMALL | {"speculative_algorithm": "nextn", "speculative_num_steps": 3}
    graph = on_gpu(checkpoints[form], **options)
    same = without_graphs(graph, checkpoints[form], **options)
    for engine in (graph, same):
        take_drafts_in_turn(engine, (3, 3, 2, 0, 1))
    outputs = run_from_graphs(graph, REQUESTS)
    print(f"accepted {graph.scheduler.accepted} of {graph.scheduler.drafted}")
    assert error(f"{form}, with drafts", outputs) < 0.3
    assert outputs == same.run(REQUESTS)
    assert 0 < graph.scheduler.accepted == same.scheduler.accepted < graph.scheduler.drafted


def test_the_host_tier_gives_the_bits_that_the_device_does(checkpoints):
    with Node() as node:
        first, second = (on_gpu(checkpoints["published"], node=node, **SMALL) for _ in range(2))
        request = [Submit(0, REQUESTS[0].prompt, Sampling(max_tokens=8, logprobs=20))]
        first.run(request)
        assert first.run(request) == second.run(request)
    assert second.scheduler.admitted[-1].from_host == 576


@pytest.mark.parametrize("layout", [[], ["--tp", 2, "--ranks-per-gpu", 2]], ids=["alone", "nccl"])
def test_resident_weights_outlive_sleep_and_their_rank(checkpoints, layout):
    prompt = REQUESTS[1].prompt
    with serving(checkpoints["published"], "--enable-memory-saver", "--disable-prefix-cache", *layout) as launch:
        before = launch.greedy(prompt, 8)
        assert post(launch, "/sleep?level=1").json()["success"] and post(launch, "/wake_up").json()["success"]
        assert launch.greedy(prompt, 8) == before
        os.kill(launch.status()["ranks"][0]["pid"], signal.SIGKILL)
        wait_for(lambda: launch.status()["restarts"], 60)
        assert launch.greedy(prompt, 8) == before and launch.status()["ranks"][0]["mapped"]


def test_real_widths_serve_a_million_tokens():
    context, geometry = 1 << 20, parse_geometry(THREE_LAYERS, "rank")
    engine = on_gpu(geometry, max_total_tokens=context + 8192, max_running_requests=4)
    planned = engine.spec.plan.ranks[0]
    assert engine.ready.weight_bytes == pytest.approx(planned.weight_bytes, rel=0.001)
    cache_bytes = planned.kv_bytes_per_token * (context + 8192) + planned.state_bytes
    assert engine.ready.kv_bytes == pytest.approx(cache_bytes, rel=0.005)

    requests = random_requests([2040, context - 24], 4096, max_tokens=24, logprobs=20)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    outputs = run_from_graphs(engine, requests)
    print(f"work memory: {(torch.cuda.max_memory_allocated() - before) >> 20} MiB")
    assert torch.cuda.max_memory_allocated() - before < 2 << 30
    assert len(set(ids(outputs)[1])) > 4 and all(-8 < token.logprob < 0 for token in outputs[1])

    # The same positions once more, this time in a prefill after the cached prefix.
    again = [
        Submit(0, requests[1].prompt + ids(outputs)[1][:i], Sampling(max_tokens=1, logprobs=20)) for i in (5, 11, 23)
    ]
    errors = logprob_errors([engine.run([each])[0] for each in again], [[outputs[1][i]] for i in (5, 11, 23)])
    assert median_error("decode against prefill", errors) < 0.25
