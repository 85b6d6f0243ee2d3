"""Grammars, biases, `min_tokens`, `min_p`, priorities, salts and the prompt's scores, through scheduler and runner."""

import itertools
import json
import math
import re
import threading
import time
from functools import partial

import jsonschema
import llguidance.numpy
import pytest
import torch
from msgspec.structs import replace

from muster.front.scores import scored_tokens
from muster.protocol.requests import Abort, Refused, Sampling, Submit
from muster.workers.sampling.grammars import Compile, Compiled, Gate
from tests.support.checkpoints import VOCAB, golden, golden_logits
from tests.support.engines import LocalEngine, capture, ids, random_requests, take_drafts_in_turn
from tests.support.nextn import with_nextn
from tests.support.schemas import END, TO_THE_END, byte_vocabulary, grammar_of, random_schema, spelled

LINES = r"(ab[0-9]{2},){30}é"


def engine_for(model="llama", **options):
    engine = LocalEngine(model, **options)
    engine.runner.grammars.take(byte_vocabulary(VOCAB))
    return engine


def constrained(number, grammar, **sampling):
    wanted = {"max_tokens": 250, "temperature": 1.0, "seed": number, "stop_ids": (END,), "grammar": grammar}
    return Submit(number, [1 + number % 200, 5, 9], Sampling(**wanted | sampling))


def test_every_reply_that_ends_by_itself_is_valid_for_200_schemas():
    schemas = [random_schema(seed) for seed in range(200)]
    requests = [constrained(n, grammar_of("json", one), logit_bias=TO_THE_END) for n, one in enumerate(schemas)]
    outputs = engine_for(max_total_tokens=32768).run(requests)
    ended = [(one, tokens) for one, tokens in zip(schemas, outputs, strict=True) if tokens[-1].finish == "stop"]
    assert len(ended) > 170
    for schema, tokens in ended:
        assert not tokens[-1].failure
        jsonschema.validate(json.loads(spelled(tokens)), schema)


def mixed_requests():
    grammar = grammar_of("regex", LINES)
    return [
        constrained(0, grammar, temperature=0.0, logprobs=2),
        constrained(1, None, max_tokens=100, stop_ids=()),
        constrained(2, grammar, temperature=0.3, top_k=4, frequency_penalty=0.1, min_p=0.2),
        constrained(3, None, max_tokens=90, min_tokens=70, logit_bias=((END, 50.0), (7, 9.0))),
    ]


@pytest.mark.parametrize("case", ["graphs", "preemption", pytest.param("nextn", marks=pytest.mark.thorough)])
def test_drafts_preemption_and_graphs_change_no_token(case, tmp_path):
    model = with_nextn("deepseek_v32", tmp_path) if case == "nextn" else "llama"
    plain = engine_for(model).run(mixed_requests())
    assert all(re.fullmatch(LINES, spelled(plain[number]).decode()) for number in (0, 2))
    assert (len(plain[3]), plain[3][-1].finish) == (71, "stop")

    options = {"speculative_algorithm": "nextn" if case == "nextn" else "ngram", "speculative_ngram_min": 1}
    engine = engine_for(model, **options, max_total_tokens=320 if case == "preemption" else 2048)
    take_drafts_in_turn(engine, (3, 3, 2, 3, 0, 1, 3))
    if case == "graphs":
        capture(engine.runner, [4, 16, 32], [2, 8])
    assert ids(engine.run(mixed_requests())) == ids(plain)
    assert engine.scheduler.drafted > engine.scheduler.accepted >= (0 if case == "nextn" else 50)
    assert bool(engine.scheduler.preemptions) == (case == "preemption")


def test_a_resumed_request_goes_on_as_it_would_have_and_a_neighbour_is_not_disturbed():
    engine, requests = engine_for(), mixed_requests()
    whole = ids(engine.run(requests))
    resumed = [replace(request, generated=tokens[:43]) for request, tokens in zip(requests, whole, strict=True)]
    assert ids(engine.run(resumed)) == [tokens[43:] for tokens in whole]
    assert ids(engine.run(requests[1:2])) == whole[1:2]


def test_a_grammar_that_cannot_be_followed_fails_its_request_alone():
    request = constrained(0, grammar_of("regex", "a{9}"))
    broken, sound = engine_for().run([replace(request, generated=[ord("b")]), replace(request, request=1)])
    assert "could not be followed" in broken[-1].failure
    assert spelled(sound) == b"a" * 9


def test_a_lexer_that_one_request_has_exhausted_fails_no_other(monkeypatch):
    monkeypatch.setattr("muster.workers.sampling.grammars._MOST_BUILDS", 1)
    monkeypatch.setattr(llguidance, "LLParserLimits", partial(llguidance.LLParserLimits, max_lexer_states=150))
    engine, grammar = engine_for(), grammar_of("regex", "y[0-9]{60}|n[a-z]{240}")
    short, long = (constrained(n, grammar, logit_bias=((ord(first), 99.0),)) for n, first in enumerate("yn"))
    failed, beside = engine.run([replace(long, generated=list(b"n" + b"a" * 200)), short])
    (after,) = engine.run([short])
    assert "too many states" in failed[-1].failure
    assert re.fullmatch(rb"y\d{60}", spelled(beside)) and ids([after]) == ids([beside])


def test_a_slow_mask_delays_only_its_own_request(monkeypatch):
    engine, requests = engine_for(), mixed_requests()[:2]
    expected = ids(engine.run(requests))
    fill, commit, free_ended = llguidance.numpy.fill_next_token_bitmask_par, engine.scheduler.commit, threading.Event()
    calls = itertools.count()

    def slow_fill(*arguments):
        """Quick at first, then slow in a step, and then stuck until the other request has ended."""
        call = next(calls)
        if call == 5:
            time.sleep(0.05)
        elif call > 5 and threading.current_thread() is not threading.main_thread():
            assert free_ended.wait(60)
        fill(*arguments)

    def note(outcome):
        tokens = commit(outcome)
        if any(token.request == 1 and token.finish for token in tokens):
            assert next(calls) < 10
            free_ended.set()
        return tokens

    monkeypatch.setattr(llguidance.numpy, "fill_next_token_bitmask_par", slow_fill)
    monkeypatch.setattr(engine.scheduler, "commit", note)
    assert ids(engine.run(requests)) == expected and free_ended.is_set()


def test_a_grammar_ends_in_spite_of_min_tokens_and_reports_the_models_own_log_probabilities():
    request = constrained(0, grammar_of("choice", ["x"]), min_tokens=9, logprobs=VOCAB)
    tokens, free = engine_for().run(
        [request, replace(request, request=1, sampling=Sampling(max_tokens=1, logprobs=VOCAB))]
    )
    assert ids([tokens]) == [[ord("x"), END]]
    assert tokens[0].logprob == pytest.approx(dict(free[0].alternatives)[ord("x")], abs=1e-5)


def test_min_p_keeps_the_tokens_that_transformers_keeps():
    from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

    prompt, logits = golden("llama")[0][0], golden_logits("llama")[0][:1]
    prompt_ids = torch.tensor([prompt])
    scores = RepetitionPenaltyLogitsProcessor(1.5)(prompt_ids, logits.clone()) / 2
    min_p = math.exp(sum(scores.topk(6).values[0, 4:].tolist()) / 2 - scores.max())
    kept = MinPLogitsWarper(min_p)(prompt_ids, scores)[0].isfinite().nonzero().flatten().tolist()
    wanted = {"max_tokens": 1, "temperature": 2.0, "min_p": min_p, "repetition_penalty": 1.5}
    outputs = engine_for().run([Submit(seed, prompt, Sampling(seed=seed, **wanted)) for seed in range(100)])
    assert sorted({tokens[0].id for tokens in outputs}) == kept


@pytest.mark.parametrize("start", [0, 70])
def test_a_prompts_scores_are_transformers_with_chunks_a_warm_cache_and_preemption(start, monkeypatch):
    monkeypatch.setattr("muster.workers.engine.runner._SCORED_ROWS", 7)
    (prompt, tokens), expected = golden("llama")[2], golden_logits("llama")[2].log_softmax(1)
    text, engine = prompt + tokens, LocalEngine("llama", chunked_prefill_size=16)
    request = Submit(0, text, Sampling(max_tokens=2, prompt_logprobs=2, scored_from=start + 1))
    engine.run([replace(request, sampling=Sampling(max_tokens=1))])
    scheduler, launch = engine.scheduler, engine.runner.launch

    def preempt_once(step):
        if (chunks := step.parts[0].chunks) and chunks[0].start == 80 and not scheduler.preemptions:
            scheduler.preemptions, victim = 1, scheduler._requests[0]
            scheduler._evict(victim)
            scheduler._waiting.add(victim)
        return launch(step)

    monkeypatch.setattr(engine.runner, "launch", preempt_once)
    ((first, second),) = engine.run([request])
    scored = list(scored_tokens(text[start:], first.scores))[-len(tokens) :]
    begun = [each for each in scheduler.admitted if not each.was_preempted]
    assert scheduler.preemptions and not second.scores and begun[-1].cached == start // 64 * 64
    assert [token.logprob for token, _ in scored] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    assert [[id for id, _ in token.alternatives] for token, _ in scored] == expected.topk(2).indices.tolist()
    assert {rank for _, rank in scored} == {1}


def test_pages_are_shared_only_within_a_salt():
    engine, (request,) = LocalEngine("llama"), random_requests([130], VOCAB, max_tokens=1)
    for salt in (b"", b"a", b"b", b"a", b""):
        engine.run([replace(request, sampling=Sampling(max_tokens=1, cache_salt=salt))])
    assert [admitted.cached for admitted in engine.scheduler.admitted] == [0, 0, 0, 128, 128]


def test_a_lower_priority_goes_first():
    engine = LocalEngine("llama", max_running_requests=4, chunked_prefill_size=4)
    engine.run([Submit(n, [1] * 4, Sampling(max_tokens=1, priority=p)) for n, p in enumerate([0, 5, -1, 0])])
    assert [admitted.request for admitted in engine.scheduler.admitted] == [2, 0, 3, 1]


def test_a_constrained_request_waits_for_every_rank_and_no_other_does():
    told, free = [], constrained(9, None)
    gate, (first, second, third) = Gate(2, told.append), (constrained(n, "g") for n in range(3))
    assert gate.let_through([first, second, third, free, Compiled(0, None), Abort(2)]) == [free, Abort(2)]
    assert told == [Compile(n, "g") for n in range(3)]
    answers = [Compiled(1, "no"), Compiled(1, None), Compiled(2, None), Compiled(2, None), Compiled(0, None)]
    assert gate.let_through(answers) == [Refused(1, "no"), first]
