"""The scheduler, the runner and the models together, on one rank."""

import pytest
from msgspec.structs import replace

from muster.errors import ModelError
from muster.protocol.requests import Sampling
from muster.workers.engine.graphs import graph_sizes
from muster.workers.engine.runner import Runner
from muster.workers.scheduling.steps import Chunk, Part, Step
from tests.support.checkpoints import NAMES, VOCAB, golden
from tests.support.engines import (
    LocalEngine,
    capture,
    greedy_requests,
    ids,
    logprob_errors,
    random_requests,
    teacher_forced,
)

DRAWN = {"temperature": 0.9, "top_p": 0.95, "top_k": 50, "frequency_penalty": 0.4, "repetition_penalty": 1.2}


@pytest.mark.parametrize("name", NAMES)
def test_tokens_and_log_probabilities_are_those_of_transformers(name):
    engine = LocalEngine(name, chunked_prefill_size=50)
    assert ids(engine.run(greedy_requests(name))) == [tokens for _, tokens in golden(name)]
    requests, answers = teacher_forced(name)
    assert max(logprob_errors(engine.run(requests[::7]), answers[::7])) < 1e-4


@pytest.mark.parametrize(("rounding", "limit"), [({"dtype": "bfloat16"}, 0.1), ({"kv_cache_dtype": "fp8_e4m3"}, 0.2)])
def test_fewer_bits_stay_near_float32(rounding, limit):
    requests, answers = teacher_forced("qwen3")
    assert 1e-4 < max(logprob_errors(LocalEngine("qwen3", **rounding).run(requests[:6]), answers[:6])) < limit


def mixed_requests():
    """With a common prefix of a page and more; every other one samples, with penalties."""
    prefix = golden("deepseek_v32")[2][0][:100]
    return [
        replace(
            r,
            prompt=prefix + r.prompt,
            sampling=Sampling(max_tokens=80, seed=r.request, **DRAWN) if r.request % 2 else r.sampling,
        )
        for r in random_requests([20, 15, 25, 10], VOCAB, max_tokens=80)
    ]


@pytest.fixture(scope="module")
def alone():
    engine = LocalEngine("deepseek_v32", disable_prefix_cache=True, max_running_requests=1)
    return ids(engine.run(mixed_requests()))


@pytest.mark.parametrize(
    ("prefix_cache", "kv_tokens", "preempts"), [(True, 2048, False), (True, 576, True), (False, 704, True)]
)
def test_batching_prefix_cache_and_preemption_change_no_token(alone, prefix_cache, kv_tokens, preempts):
    engine = LocalEngine("deepseek_v32", disable_prefix_cache=not prefix_cache, max_total_tokens=kv_tokens)
    assert ids(engine.run(mixed_requests())) == alone
    assert bool(engine.scheduler.preemptions) == preempts
    assert (engine.steps[0][0].parts[0].size(1) == 470 - 3 * 64) == prefix_cache


def test_linear_attention_is_right_under_preemption_repeated_prefixes_padding_and_resuming():
    def engine(**options):
        return LocalEngine("kimi_linear", **options)

    requests = mixed_requests()
    alone = [ids(engine().run([request]))[0] for request in requests]
    crowded = engine(max_total_tokens=640, chunked_prefill_size=50, max_running_requests=4)
    capture(crowded.runner, [2, 8, 48], [2, 4])
    assert ids(crowded.run(requests)) == alone and crowded.scheduler.preemptions
    resumed = [replace(request, generated=alone[request.request][:69]) for request in requests]
    assert ids(crowded.run(resumed)) == [tokens[69:] for tokens in alone]
    with pytest.raises(ModelError, match="this kimi_linear model has none"):
        engine(speculative_algorithm="nextn")


def test_a_resumed_request_goes_on_unchanged(alone):
    resumed = [replace(request, generated=alone[request.request][:69]) for request in mixed_requests()]
    outputs = LocalEngine("deepseek_v32").run(resumed)
    assert ids(outputs) == [tokens[69:] for tokens in alone]
    assert [token.finish for token in outputs[0]] == [None] * 10 + ["length"]


def test_a_stop_id_ends_its_request_alone_and_logprobs_come_only_where_asked():
    (_, first), (_, second), _ = golden("llama")
    stopped, reporting, _ = greedy_requests("llama")
    outputs = LocalEngine("llama").run(
        [
            replace(stopped, sampling=Sampling(max_tokens=16, stop_ids=(first[2],))),
            replace(reporting, sampling=Sampling(max_tokens=16, logprobs=0)),
        ]
    )
    assert ids(outputs) == [first[:3], second] and outputs[0][-1].finish == "stop"
    assert all(token.logprob is None for token in outputs[0])
    assert all(token.logprob < 0 and token.alternatives == () for token in outputs[1])


def test_padding_a_step_to_its_graph_changes_no_token(alone):
    engine = LocalEngine("deepseek_v32", chunked_prefill_size=100)
    capture(engine.runner, [2, 8, 96], [2, 8])
    requests = [
        replace(r, sampling=replace(r.sampling, max_tokens=(9, 16, 4, 12)[r.request])) for r in mixed_requests()
    ]
    assert ids(engine.run(requests)) == [alone[r.request][: r.sampling.max_tokens] for r in requests]
    replayed = {(len(step.parts[0].decodes), bool(step.parts[0].chunks)) for step, replayed in engine.steps if replayed}
    assert {(1, False), (2, False), (3, False), (4, False)} < replayed and not engine.steps[0][1]


@pytest.mark.parametrize("graphs", [False, True])
def test_a_group_runs_its_own_part_at_the_size_of_the_largest_even_if_it_is_empty(graphs):
    (short, tokens), (long, _), _ = golden("deepseek_v32")
    engine = LocalEngine("deepseek_v32")
    engine.runner.stage.peers.group = 1
    runner = Runner(engine.runner.stage, engine.spec.engine)
    if graphs:
        capture(runner, [2, 56], [2])
    other = Part(pages=[(0, 0, 0)], chunks=[Chunk(0, 0, long)])
    own = [Part(pages=[(0, 0, 0)], chunks=[Chunk(0, 0, short)]), Part(), Part(decodes=[(0, len(short) + 1)])]
    launched = [runner.launch(Step([other, part])) for part in own]
    assert [[run.tokens for run in each.outcome().runs] for each in launched] == [[tokens[:1]], [], [tokens[1:2]]]
    assert {(each.size, each.replayed) for each in launched} == {(len(long), graphs)}


def test_graph_sizes_end_at_the_largest():
    assert graph_sizes(1) == [1]
    assert graph_sizes(6) == [1, 2, 4, 6]
    assert graph_sizes(128) == [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128]
    assert graph_sizes(1300)[-7:] == [512, 640, 768, 896, 1024, 1280, 1300]
