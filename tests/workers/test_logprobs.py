"""Log-probabilities under each distribution, against transformers' processors; and numbers that are not finite."""

from array import array

import pytest
import torch

from muster.errors import DeploymentError, ModelError, RequestError
from muster.front.scores import scored_tokens
from muster.protocol.requests import NOT_FINITE, Sampling, Submit
from tests.support.checkpoints import FP8, VOCAB, golden, oracle
from tests.support.engines import LocalEngine, capture, greedy_requests, ids, take_drafts_in_turn
from tests.support.retrained import retrained

PROMPT = [5, 9, 5, 9, 5, 9, 5]
CASES = [
    {"temperature": 0.5},
    {"temperature": 0.0},
    {"temperature": 1.5, "top_p": 0.7},
    {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.4},
    {"temperature": 0.8, "min_p": 0.05, "top_p": 0.9, "logit_bias": ((5, 15.0), (9, 15.0))},
]


def expected(model, text, distribution, temperature, top_p=1.0, top_k=0, min_p=0, repetition_penalty=1, logit_bias=()):
    import transformers

    text = torch.tensor([text])
    with torch.no_grad():
        logits = model(text).logits[:, -1]
    if distribution == "model":
        return logits[0].log_softmax(0)
    for token, bias in logit_bias:
        logits[0, token] += bias
    steps = [transformers.RepetitionPenaltyLogitsProcessor(float(repetition_penalty))]
    steps.append(transformers.TemperatureLogitsWarper(temperature or 1.0))
    if distribution == "nucleus":
        steps += [transformers.MinPLogitsWarper(min_p), transformers.TopPLogitsWarper(top_p)]
        steps.append(transformers.TopKLogitsWarper((top_k or VOCAB) if temperature else 1))
    return transformers.LogitsProcessorList(steps)(text, logits)[0].log_softmax(0)


@pytest.mark.parametrize("cases", [CASES[:3], CASES], ids=["replayed", "processed"])
def test_each_distribution_is_that_of_transformers_in_one_batch_with_drafts(cases):
    engine, model = LocalEngine("llama", speculative_algorithm="ngram", speculative_ngram_min=1), oracle("llama")
    take_drafts_in_turn(engine, (2, 0, 3))
    capture(engine.runner, [64], [16])
    asked = [(kind, case) for kind in ("model", "sampler", "nucleus") for case in cases]
    samplings = [Sampling(max_tokens=12, seed=3, logprobs=2, logprobs_of=kind, **case) for kind, case in asked]
    outputs = engine.run([Submit(number, PROMPT, one) for number, one in enumerate(samplings)])
    assert ids(outputs) == ids(outputs[: len(cases)]) * 3
    assert engine.scheduler.accepted or cases != CASES
    for (kind, case), tokens, written in zip(asked, outputs, ids(outputs), strict=True):
        for place, token in enumerate(tokens):
            right = expected(model, PROMPT + written[:place], kind, **case)
            assert token.logprob == pytest.approx(float(right[token.id]), abs=1e-3)
            assert token.alternatives[0] == pytest.approx((int(right.argmax()), float(right.max())), abs=1e-3)
            inside = right.isfinite().nonzero()[:, 0].tolist() if kind == "nucleus" else []
            assert array("i", token.nucleus).tolist() == inside


@pytest.mark.parametrize("extra", [{}, {"temperature": 1.0, "top_p": 0.5, "logprobs": 1, "logprobs_of": "nucleus"}])
def test_logits_that_are_not_finite_fail_their_request_alone(extra):
    engine, (sound, *_) = LocalEngine("llama"), greedy_requests("llama")
    cursed = min(set(range(VOCAB)) - {*sound.prompt, *golden("llama")[0][1]})
    engine.runner.stage._embedding[cursed] = torch.nan
    broken, whole = engine.run([Submit(9, [1, cursed, 2], Sampling(max_tokens=5, **extra)), sound])
    assert [token.failure for token in broken] == [NOT_FINITE]
    assert ids([whole]) == [golden("llama")[0][1]]


def test_a_prompts_score_that_is_not_a_number_fails_the_request():
    with pytest.raises(RequestError, match="not finite"):
        list(scored_tokens([1, 2], array("f", [torch.nan, 1]).tobytes()))


@pytest.mark.parametrize(
    ("model", "name", "value", "dtype"),
    [
        ("qwen3_moe", "model.layers.1.mlp.experts.7.up_proj.weight", torch.nan, "float32"),
        ("llama", "model.norm.weight", -torch.inf, "float32"),
        ("llama", "model.embed_tokens.weight", 3.4e38, "bfloat16"),
        (FP8, "model.layers.0.mlp.up_proj.weight", torch.nan, "float32"),
        (FP8, "model.layers.0.mlp.up_proj.weight_scale_inv", torch.inf, "float32"),
    ],
)
def test_one_weight_that_is_not_finite_fails_the_start_by_name(tmp_path, model, name, value, dtype):
    folder = retrained(model, tmp_path / "new", lambda tensors: tensors[name].view(-1)[-1:].fill_(value))
    with pytest.raises(ModelError, match=f"{name} holds NaN, or numbers that are infinite in {dtype}"):
        LocalEngine(folder, dtype=dtype)


def test_finite_weights_whose_logits_overflow_fail_the_start(tmp_path):
    with pytest.raises(DeploymentError, match="logits are not finite"):
        LocalEngine(retrained("llama", tmp_path / "new", lambda tensors: tensors["lm_head.weight"].fill_(3e38)))
