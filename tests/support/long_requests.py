"""What may befall a long request to a model with a state. Each must leave it with transformers' greedy tokens."""

import functools
import os
import random
import signal

import pytest
import torch
from msgspec.structs import replace

from muster.protocol.requests import Sampling, Submit
from muster.workers.cache import copier
from muster.workers.engine.runner import Runner
from tests.support.engines import LocalEngine, capture, ids, take_drafts_in_turn
from tests.support.ranks import Ranks
from tests.support.tiers import Node

# The replies cross the ends of entries and pools of 4 and of 128 tokens, and the edges of pages.
LONG, SHORT = (random.Random(length).choices(range(256), k=length) for length in (620, 113))
REQUESTS = [Submit(number, prompt, Sampling(max_tokens=24, logprobs=0)) for number, prompt in enumerate((LONG, SHORT))]
FEW = {"max_running_requests": 4}


def checker(oracle):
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


def _twice(engine, check):
    assert engine.ready.warnings == ()
    check(engine.run(REQUESTS))
    check(engine.run(REQUESTS[:1]), REQUESTS[:1])
    assert engine.scheduler.admitted[-1].cached == 576  # in the middle of an entry of 128


def in_chunks_and_then_from_a_cached_prefix(folder, check, chunk):
    _twice(dirty(LocalEngine(folder, chunked_prefill_size=chunk, **FEW)), check)


def preempted_in_padded_steps(folder, check):
    engine = dirty(LocalEngine(folder, max_total_tokens=832, **FEW))
    capture(engine.runner, [4, 128], [2, 4])
    check(engine.run(REQUESTS))
    assert engine.scheduler.preemptions


def with_drafts(folder, check, algorithm):
    options = {"speculative_algorithm": algorithm, "speculative_num_steps": 16, "speculative_ngram_min": 1}
    engine = dirty(LocalEngine(folder, chunked_prefill_size=200, **options, **FEW))
    capture(engine.runner, [4], [4])  # so that samples are padded
    take_drafts_in_turn(engine, [16, 16, 16, 16, 3, 0, 1])  # a step verifies no more than it goes on to draft
    _twice(engine, check)
    runs = [run for outcome in engine.outcomes for run in outcome.runs]
    assert any(len(run.tokens) <= run.drafted for run in runs)
    assert algorithm == "ngram" or any(len(run.tokens) > 1 for run in runs)
    assert algorithm == "ngram" or engine.spec.geometry.dspark or any(run.drafted == 16 for run in runs)


def nextn_drafts_as(folder, draft_logits):
    """`draft_logits` takes the tokens so far, and a number of drafts."""
    engine = LocalEngine(folder, speculative_algorithm="nextn", chunked_prefill_size=100, **FEW)
    take_drafts_in_turn(engine, [3])
    stage, seen = engine.runner.stage, []
    stage.logits = lambda hidden, logits=stage.logits: seen.append(logits(hidden)) or seen[-1]
    (reply,) = ids(engine.run([Submit(0, LONG[:150], Sampling(max_tokens=8))]))
    expected = draft_logits(LONG[:150] + reply[:2], 3)
    torch.testing.assert_close(torch.cat(seen[2:5]), expected, atol=1e-4, rtol=0)  # drafts follow the first decode


def _dies_in_the_reply(spec):
    forward, decodes = Runner.forward, iter(range(20, 0, -1))

    def mortal(runner, step):
        if step.parts[0].decodes and not next(decodes, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        return forward(runner, step)

    if spec.rank == 3:
        Runner.forward = mortal


def killed_at_tp_2_by_pp_2_and_resumed_by_groups_with_drafts(folder, check):
    layout = {"tp": 2, "pp": 2, "pp_layers": (2, 2), "chunked_prefill_size": 300, "max_running_requests": 8}
    with Node() as node:
        with Ranks(folder, [node], _dies_in_the_reply, **layout) as ranks:
            before = ranks.run(REQUESTS)
            assert ranks.has_lost_a_rank
        resumed = [replace(each, generated=made) for each, made in zip(REQUESTS, ids(before), strict=True)]
        with Ranks(folder, [node], attn_dp_size=2, ep=2, speculative_algorithm="nextn", **layout) as ranks:
            after = ranks.run(resumed)
    check([first + rest for first, rest in zip(before, after, strict=True)])


def from_another_replicas_host_tier(folder, check, monkeypatch):
    monkeypatch.setattr(copier, "_GRACE_S", 600)
    monkeypatch.setattr(copier, "_SAVE_S", 600)
    with Node() as node:
        LocalEngine(folder, node, **FEW).run([Submit(0, LONG, Sampling(max_tokens=1))])
        second = dirty(LocalEngine(folder, node, speculative_algorithm="ngram", **FEW))
        check(second.run(REQUESTS[:1]), REQUESTS[:1])
    assert second.scheduler.admitted[-1].from_host == 576


def with_an_fp8_cache(folder, oracle):
    request = Submit(0, LONG[:200], Sampling(max_tokens=8, logprobs=0))
    (reply,) = dirty(LocalEngine(folder, kv_cache_dtype="fp8_e4m3", **FEW)).run([request])
    (tokens,) = ids([reply])
    exact = oracle(torch.tensor([request.prompt + tokens[:-1]])).logits[0, -8:].log_softmax(1)[range(8), tokens]
    assert 1e-4 < (torch.tensor([token.logprob for token in reply]) - exact).abs().median() < 0.1
