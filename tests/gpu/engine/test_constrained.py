"""Grammars and the other logit processors, between graphs."""

import math
import re
from array import array

import pytest
import torch

from muster.configs.hf_config import parse_geometry
from muster.front.scores import scored_tokens
from muster.protocol.requests import NOT_FINITE, Sampling, Submit
from tests.support.engines import LocalEngine, ids, take_drafts_in_turn
from tests.support.schemas import END, byte_vocabulary, grammar_of, spelled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

VOCAB, PATTERN = 128256, r"(ab[0-9]{2},){20}é"
SIZES = {"vocab_size": VOCAB, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4096, "model_type": "llama"}


@pytest.fixture(scope="module")
def engine():
    limits = {"max_running_requests": 4, "max_total_tokens": 4096, "chunked_prefill_size": 64}
    drafts = {"speculative_algorithm": "ngram", "speculative_ngram_min": 1, "speculative_num_steps": 2}
    engine = LocalEngine(parse_geometry(SIZES, "llama"), device="cuda", **limits, **drafts)
    engine.runner.grammars.take(byte_vocabulary(VOCAB))
    return engine


@pytest.mark.parametrize("drafts", [(0,), (2, 2, 1, 2, 0)])
def test_processed_requests_keep_their_rules_while_the_forward_pass_replays(engine, drafts):
    take_drafts_in_turn(engine, drafts)
    held = {"max_tokens": 120, "stop_ids": (END,), "grammar": grammar_of("regex", PATTERN)}
    samplings = [
        Sampling(**held),
        Sampling(**held, temperature=1.0, top_p=0.9, min_p=0.05, frequency_penalty=0.1, logprobs=2),
        Sampling(max_tokens=60, min_tokens=30, stop_ids=(END,), logit_bias=((END, 100.0), (7, 60.0))),
        Sampling(max_tokens=50, temperature=1.0, min_p=1.0, logprobs=1),
    ]
    engine.steps.clear()
    accepted = engine.scheduler.accepted
    *matched, biased, best = engine.run([Submit(n, [3, 4, 5 + n], one) for n, one in enumerate(samplings)])
    assert all(re.fullmatch(PATTERN, spelled(tokens).decode()) and not tokens[-1].failure for tokens in matched)
    assert ids([biased]) == [[7] * 30 + [END]]
    assert [token.logprob for token in best] == [token.alternatives[0][1] for token in best]
    assert (engine.scheduler.accepted > accepted) == any(drafts)
    assert all(replayed for step, replayed in engine.steps if not step.parts[0].chunks)


def test_a_prompts_scores_are_those_that_its_tokens_were_sampled_with(engine):
    (written,) = engine.run([Submit(0, [3, 4], Sampling(max_tokens=150, temperature=1.0, logprobs=0))])
    text = [3, 4, *ids([written])[0]]
    ((first,),) = engine.run([Submit(1, text, Sampling(max_tokens=1, prompt_logprobs=2))])
    scores = [token.logprob for token, _ in scored_tokens(text, first.scores)]
    assert scores[2:] == pytest.approx([token.logprob for token in written], abs=0.15)


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_log_probabilities_within_the_nucleus_add_up_and_follow_the_temperature(engine, penalty):
    shared = {"max_tokens": 20, "temperature": 0.5, "top_k": 5, "logprobs": 5, "repetition_penalty": penalty}
    kinds = ("model", "sampler", "nucleus")
    model, sampler, nucleus = engine.run(
        [Submit(number, [3, 4], Sampling(**shared, logprobs_of=kind)) for number, kind in enumerate(kinds)]
    )
    for token in nucleus:
        assert token.id in array("i", token.nucleus) and 5 <= len(token.nucleus) // 4 <= 8  # bfloat16 logits may tie
        assert 0.6 < sum(math.exp(value) for _, value in token.alternatives) < 1.001
    before, after = (tokens[0].alternatives[0][1] - tokens[0].alternatives[4][1] for tokens in (model, sampler))
    assert after == pytest.approx(2 * before, abs=0.1)


def test_logits_that_are_not_finite_fail_their_request_alone(engine):
    engine.runner.stage._embedding[VOCAB - 1] = torch.nan
    broken, sound = engine.run([Submit(n, [3, last], Sampling(max_tokens=9)) for n, last in enumerate((VOCAB - 1, 4))])
    assert [token.failure for token in broken] == [NOT_FINITE]
    assert [token.failure for token in sound] == [None] * 9
