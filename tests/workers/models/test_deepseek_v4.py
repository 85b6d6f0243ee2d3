"""DeepSeek-V4 in its published form, against transformers."""

import functools
import os
import random
import signal

import pytest
import torch
from msgspec.structs import replace

from muster.configs.hf_config import parse_geometry, read_geometry
from muster.errors import ModelError
from muster.protocol.requests import Sampling, Submit
from muster.workers.cache import copier
from muster.workers.engine.runner import Runner
from tests.support import deepseek_v4 as tiny
from tests.support.commands import Background
from tests.support.deployments import wait_for
from tests.support.engines import LocalEngine, capture, ids, take_drafts_in_turn
from tests.support.ranks import Ranks
from tests.support.streams import Stream
from tests.support.tiers import Node

# The replies cross the ends of entries of both ratios, and the edges of pages.
LONG, SHORT = (random.Random(length).choices(range(tiny.VOCAB), k=length) for length in (620, 113))
REQUESTS = [Submit(number, prompt, Sampling(max_tokens=24, logprobs=0)) for number, prompt in enumerate((LONG, SHORT))]
FEW = {"max_running_requests": 4}


@pytest.fixture(scope="module")
def weights():
    return tiny.Weights()


@pytest.fixture(scope="module")
def published(weights, tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("v4") / "model", weights.stored, quantization_config=tiny.QUANTIZATION)


@pytest.fixture(scope="module")
def dspark_weights():
    return tiny.Weights(has_dspark=True)


@pytest.fixture(scope="module")
def with_dspark(dspark_weights, tmp_path_factory):
    """The same model, with other draft layers."""
    folder = tmp_path_factory.mktemp("v4") / "model"
    return tiny.write(folder, dspark_weights.stored, quantization_config=tiny.QUANTIZATION, **tiny.DSPARK)


@pytest.fixture(scope="module")
def oracle(weights, tmp_path_factory):
    return tiny.oracle(tiny.write(tmp_path_factory.mktemp("v4") / "exact", weights.exact))


@pytest.fixture(scope="module")
def check(oracle):
    @functools.cache
    def logprobs(tokens):
        return oracle(torch.tensor([tokens])).logits[0].log_softmax(1)

    def check(outputs, requests=REQUESTS):
        for request, reply in zip(requests, outputs, strict=True):
            assert len(reply) == request.sampling.max_tokens
            (tokens,) = ids([reply])
            best = logprobs((*request.prompt, *tokens[:-1]))[-len(tokens) :].max(1)
            assert tokens == best.indices.tolist()
            assert [token.logprob for token in reply] == pytest.approx(best.values.tolist(), abs=1e-4)

    return check


def dirty(engine):
    """What a request has not written may hold anything."""
    for array in engine.runner.stage.kept("pages") + engine.runner.stage.kept("state"):
        array.fill_(255)
    return engine


@pytest.mark.parametrize("chunk", [pytest.param(1024, marks=pytest.mark.thorough), 67])
def test_whole_and_chunked_and_then_from_a_cached_prefix(published, check, chunk):
    engine = dirty(LocalEngine(published, chunked_prefill_size=chunk, **FEW))
    assert engine.ready.warnings == ()
    check(engine.run(REQUESTS))
    check(engine.run(REQUESTS[:1]), REQUESTS[:1])
    assert engine.scheduler.admitted[-1].cached == 576  # in the middle of an entry of 128


@pytest.mark.thorough
def test_after_preemption_in_padded_steps(published, check):
    engine = dirty(LocalEngine(published, max_total_tokens=832, **FEW))
    capture(engine.runner, [4, 128], [2, 4])
    check(engine.run(REQUESTS))
    assert engine.scheduler.preemptions


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "algorithm"), [("with_dspark", "ngram"), ("published", "nextn"), ("with_dspark", "nextn")]
)
def test_drafts_change_nothing(request, check, model, algorithm):
    options = {"speculative_algorithm": algorithm, "speculative_num_steps": 16, "speculative_ngram_min": 1}
    engine = dirty(LocalEngine(request.getfixturevalue(model), chunked_prefill_size=200, **options, **FEW))
    assert engine.ready.warnings == ()
    capture(engine.runner, [4], [4])  # so that samples are padded
    take_drafts_in_turn(engine, [16, 3, 0, 1])
    check(engine.run(REQUESTS))
    check(engine.run(REQUESTS[:1]), REQUESTS[:1])
    assert engine.scheduler.admitted[-1].cached == 576
    runs = [run for outcome in engine.outcomes for run in outcome.runs]
    assert any(len(run.tokens) <= run.drafted for run in runs)
    assert algorithm == "ngram" or any(len(run.tokens) > 1 for run in runs)


@pytest.mark.thorough
def test_the_mtp_layer_drafts_as_its_reference(published, weights, oracle, tmp_path):
    engine = LocalEngine(published, speculative_algorithm="nextn", chunked_prefill_size=100, **FEW)
    take_drafts_in_turn(engine, [3])
    stage, seen = engine.runner.stage, []
    stage.logits = lambda hidden, logits=stage.logits: seen.append(logits(hidden)) or seen[-1]
    (reply,) = ids(engine.run([Submit(0, LONG[:150], Sampling(max_tokens=8))]))
    expected = tiny.draft_logits(oracle, weights.exact, tmp_path / "draft", LONG[:150] + reply[:2], 3)
    torch.testing.assert_close(torch.cat(seen[2:5]), expected, atol=1e-4, rtol=0)  # drafts follow the first decode


@pytest.mark.thorough
def test_dspark_drafts_as_its_reference(with_dspark, dspark_weights, oracle, tmp_path):
    engine = LocalEngine(with_dspark, speculative_algorithm="nextn", speculative_num_steps=5, **FEW)
    take_drafts_in_turn(engine, [5])
    stage, logits, calls = engine.runner.stage, [], []
    stage.logits = lambda hidden, work=stage.logits: logits.append(work(hidden)) or logits[-1]
    stage.dspark = lambda *given, work=stage.dspark: calls.append((given, work(*given), logits[-1])) or calls[-1][1]
    (reply,) = ids(engine.run([Submit(0, LONG[:150], Sampling(max_tokens=12))]))
    (_, start, _, _), guesses, block = calls[1]  # by when drafts have been verified
    known = (LONG[:150] + reply)[: int(start) + 1]
    expected, drafts = tiny.dspark_drafts(oracle, dspark_weights.exact, tmp_path / "draft", known)
    torch.testing.assert_close(block, expected, atol=1e-4, rtol=0)
    assert guesses.tolist() == [drafts]


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["save_pretrained", "state_dict"])
def test_it_loads_as_transformers_has_it(oracle, published, check, tmp_path, form):
    oracle.save_pretrained(tmp_path, save_original_format=form == "save_pretrained")
    assert read_geometry(tmp_path) == replace(read_geometry(published), fp8_block=None, fp4_experts=False)
    engine = LocalEngine(tmp_path, **FEW)
    assert engine.ready.warnings == ()
    check(engine.run(REQUESTS[1:]), REQUESTS[1:])


def _dies_in_the_reply(spec):
    forward, decodes = Runner.forward, iter(range(20, 0, -1))

    def mortal(runner, step):
        if step.parts[0].decodes and not next(decodes, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        return forward(runner, step)

    if spec.rank == 3:
        Runner.forward = mortal


@pytest.mark.thorough
def test_tp_2_by_pp_2_is_killed_and_attention_groups_go_on_with_dspark(with_dspark, check):
    layout = {"tp": 2, "pp": 2, "pp_layers": (2, 2), "chunked_prefill_size": 300, "max_running_requests": 8}
    with Node() as node:
        with Ranks(with_dspark, [node], _dies_in_the_reply, **layout) as ranks:
            before = ranks.run(REQUESTS)
            assert ranks.has_lost_a_rank
        resumed = [replace(each, generated=made) for each, made in zip(REQUESTS, ids(before), strict=True)]
        with Ranks(with_dspark, [node], attn_dp_size=2, ep=2, speculative_algorithm="nextn", **layout) as ranks:
            after = ranks.run(resumed)
    check([first + rest for first, rest in zip(before, after, strict=True)])


@pytest.mark.thorough
def test_the_command_serves_it_through_a_kill(published, oracle):
    flags = "--device", "cpu", "--port", 0, "--max-running-requests", 4, "--speculative-algorithm", "nextn"
    with Background("launch", published, *flags) as launch:
        (rank,) = launch.serving().status()["ranks"]
        stream = Stream(launch.url, LONG, 24).under_way(1)
        os.kill(rank["pid"], signal.SIGKILL)
        tokens = stream.result()
        wait_for(lambda: launch.status()["restarts"], 60)
        assert launch.greedy(LONG, 24) == tokens
    assert tokens == oracle(torch.tensor([LONG + tokens[:-1]])).logits[0, -24:].argmax(1).tolist()


@pytest.mark.thorough
def test_another_replica_takes_entries_and_a_snapshot_from_the_host_tier(published, check, monkeypatch):
    monkeypatch.setattr(copier, "_GRACE_S", 600)
    monkeypatch.setattr(copier, "_SAVE_S", 600)
    with Node() as node:
        LocalEngine(published, node, **FEW).run([Submit(0, LONG, Sampling(max_tokens=1))])
        second = dirty(LocalEngine(published, node, speculative_algorithm="ngram", **FEW))
        check(second.run(REQUESTS[:1]), REQUESTS[:1])
    assert second.scheduler.admitted[-1].from_host == 576


def test_an_fp8_cache_stays_near(published, oracle):
    request = Submit(0, LONG[:200], Sampling(max_tokens=8, logprobs=0))
    (reply,) = dirty(LocalEngine(published, kv_cache_dtype="fp8_e4m3", **FEW)).run([request])
    (tokens,) = ids([reply])
    exact = oracle(torch.tensor([request.prompt + tokens[:-1]])).logits[0, -8:].log_softmax(1)[range(8), tokens]
    assert 1e-4 < (torch.tensor([token.logprob for token in reply]) - exact).abs().median() < 0.1


def test_random_weights_run_in_bfloat16():
    geometry = parse_geometry(tiny.CONFIG | {"quantization_config": tiny.QUANTIZATION}, "tiny")
    (reply,) = LocalEngine(geometry, dtype="bfloat16", **FEW).run([Submit(0, LONG[:130], Sampling(max_tokens=3))])
    assert [token.finish for token in reply] == [None, None, "length"]


@pytest.mark.parametrize(("stated", "message"), [("fp8", "experts.0.*shape"), ("int4", "expert_dtype='int4'")])
def test_experts_in_another_format_than_is_stated_are_refused(weights, tmp_path, stated, message):
    folder = tiny.write(tmp_path / "model", weights.stored, quantization_config=tiny.QUANTIZATION, expert_dtype=stated)
    with pytest.raises(ModelError, match=message):
        LocalEngine(folder, **FEW)
