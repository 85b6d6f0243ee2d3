"""What a model with a state must do on one GPU. `error` is what `error_against` makes."""

import os
import signal

import pytest
import torch

from muster.protocol.requests import Sampling, Submit, Token
from tests.gpu.engine.test_graphs import on_gpu, run_from_graphs, without_graphs
from tests.gpu.test_resident import post, serving
from tests.support.deployments import wait_for
from tests.support.engines import ids, logprob_errors, median_error, random_requests, take_drafts_in_turn
from tests.support.long_requests import dirty
from tests.support.tiers import Node

SMALL = {"max_running_requests": 8, "chunked_prefill_size": 384}  # snapshots need rows that no request uses
REQUESTS = random_requests([620, 113, 3, 250], 256, max_tokens=40, logprobs=20)


def error_against(oracle, requests=REQUESTS):
    """The median gap to transformers, which is given the same tokens."""

    def error(what, outputs):
        answers = []
        for request, tokens in zip(requests, ids(outputs), strict=True):
            logits = oracle(torch.tensor([request.prompt + tokens[:-1]], device=oracle.device)).logits
            rows = zip(tokens, logits[0, -len(tokens) :].log_softmax(1).tolist(), strict=True)
            answers.append([Token(0, id, None, row[id], tuple(enumerate(row))) for id, row in rows])
        return median_error(what, logprob_errors(outputs, answers))

    return error


def in_float32(folder, error):
    assert error("float32", on_gpu(folder, dtype="float32", **SMALL).run(REQUESTS)) < 1e-4


def from_graphs_and_then_from_cached_prefixes(folder, error, limit, requests=REQUESTS, **options):
    engine = dirty(on_gpu(folder, **SMALL, **options))
    outputs = run_from_graphs(engine, requests)
    assert error(folder.name, outputs) < limit
    assert outputs == without_graphs(engine, folder, **SMALL, **options).run(requests)
    assert error(f"{folder.name}, from cached prefixes", run_from_graphs(engine, requests)) < limit
    assert max(each.cached for each in engine.scheduler.admitted) >= 576


def with_drafts(folder, error, limit):
    options = SMALL | {"speculative_algorithm": "nextn", "speculative_num_steps": 3}
    graph = on_gpu(folder, **options)
    same = without_graphs(graph, folder, **options)
    for engine in (graph, same):
        take_drafts_in_turn(engine, (3, 3, 2, 0, 1))
    outputs = run_from_graphs(graph, REQUESTS)
    print(f"accepted {graph.scheduler.accepted} of {graph.scheduler.drafted}")
    assert error(f"{folder.name}, with drafts", outputs) < limit
    assert outputs == same.run(REQUESTS)
    assert 0 < graph.scheduler.accepted == same.scheduler.accepted < graph.scheduler.drafted


def from_the_host_tier(folder):
    with Node() as node:
        first, second = (on_gpu(folder, node=node, **SMALL) for _ in range(2))
        request = [Submit(0, REQUESTS[0].prompt, Sampling(max_tokens=8, logprobs=20))]
        first.run(request)
        assert first.run(request) == second.run(request)
    assert second.scheduler.admitted[-1].from_host == 576


def through_sleep_and_a_kill(folder, *layout):
    prompt = REQUESTS[1].prompt
    with serving(folder, "--enable-memory-saver", "--disable-prefix-cache", *layout) as launch:
        before = launch.greedy(prompt, 8)
        assert post(launch, "/sleep?level=1").json()["success"] and post(launch, "/wake_up").json()["success"]
        assert launch.greedy(prompt, 8) == before
        os.kill(launch.status()["ranks"][0]["pid"], signal.SIGKILL)
        wait_for(lambda: launch.status()["restarts"], 60)
        assert launch.greedy(prompt, 8) == before and launch.status()["ranks"][0]["mapped"]


def of_a_million_tokens(geometry):
    context = 1 << 20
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
