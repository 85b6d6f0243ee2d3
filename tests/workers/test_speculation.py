"""Drafts may change how many tokens a step yields, and nothing else."""

from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from muster.configs.options import load_settings
from muster.errors import ConfigError
from muster.kernels.layers import reference
from muster.protocol.requests import Sampling, Submit
from muster.workers.sampling.drafters import NextNDrafter
from tests.front.harness import SMOLLM, client_for, smollm_folder
from tests.support.checkpoints import VOCAB, golden, tiny_checkpoint
from tests.support.deployments import deploy
from tests.support.engines import (
    LocalEngine,
    capture,
    ids,
    logprob_errors,
    over_http,
    random_requests,
    take_drafts_in_turn,
)
from tests.support.nextn import Oracle, with_nextn
from tests.support.sabotage import CURSE, on_curse, segfault

ALGORITHMS = ["nextn", "ngram"]
DRAWN = {"temperature": 0.3, "top_p": 0.95, "top_k": 50}
PENALTIES = {"presence_penalty": 0.05, "frequency_penalty": 0.2, "repetition_penalty": 1.05}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_nextn("deepseek_v32", tmp_path_factory.mktemp("nextn"))


def drafting(model, algorithm, counts=(3,), **options):
    engine = LocalEngine(model, speculative_algorithm=algorithm, speculative_ngram_min=1, **options)
    take_drafts_in_turn(engine, counts)
    return engine


def requests():
    """Greedy and drawn, with and without penalties, after a common prefix of a page and more."""
    prefix = golden("deepseek_v32")[2][0][:100]
    kinds = [{}, DRAWN | PENALTIES, PENALTIES, DRAWN]
    return [
        replace(r, prompt=prefix + r.prompt, sampling=Sampling(max_tokens=80, seed=r.request, logprobs=3, **kind))
        for r, kind in zip(random_requests([20, 15, 25, 10], VOCAB, max_tokens=1), kinds, strict=True)
    ]


@pytest.fixture(scope="module")
def plain(model):
    return LocalEngine(model).run(requests())


def assert_same(outputs, expected):
    assert [[(t.id, t.finish) for t in tokens] for tokens in outputs] == [
        [(t.id, t.finish) for t in tokens] for tokens in expected
    ]
    assert max(logprob_errors(outputs, expected)) < 1e-4
    chosen = [[token.logprob for tokens in side for token in tokens] for side in (outputs, expected)]
    assert chosen[0] == pytest.approx(chosen[1], abs=1e-4)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("case", ["chunks", "preemption", "graphs"])
def test_tokens_and_log_probabilities_are_those_of_a_plain_run(model, plain, algorithm, case):
    options = {"max_total_tokens": 512} if case == "preemption" else {"chunked_prefill_size": 50}
    engine = drafting(model, algorithm, (3, 3, 3, 2, 3, 3, 0, 1, 3), **options)
    if case == "graphs":
        capture(engine.runner, [4, 16, 32], [2, 8])
    assert_same(engine.run(requests()), plain)
    scheduler = engine.scheduler
    assert 40 < scheduler.accepted < scheduler.drafted - 40
    assert bool(scheduler.preemptions) == (case == "preemption")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_resumed_request_goes_on_unchanged_to_the_end_of_the_context(model, plain, algorithm):
    resumed = [replace(request, generated=ids(plain)[request.request][:60]) for request in requests()]
    engine = drafting(model, algorithm, context_length=125 + 80)
    assert_same(engine.run(resumed), [tokens[60:] for tokens in plain])
    assert engine.scheduler.accepted


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_stop_or_the_length_ends_a_request_inside_an_accepted_run(model, plain, algorithm):
    request, tokens = requests()[0], ids(plain)[0]
    engine, cut_short = drafting(model, algorithm), {"stop": 0, "length": 0}
    for place in range(62, 72):
        for finish, sampling in (("stop", {"stop_ids": (tokens[place],)}), ("length", {"max_tokens": place + 1})):
            resumed = replace(request, sampling=replace(request.sampling, **sampling), generated=tokens[:60])
            end = tokens.index(tokens[place], 60) if finish == "stop" else place
            engine.outcomes.clear()
            (output,) = engine.run([resumed])
            assert ids([output]) == [tokens[60 : end + 1]] and output[-1].finish == finish
            edges = torch.tensor([len(run.tokens) for outcome in engine.outcomes for run in outcome.runs]).cumsum(0)
            if len(output) not in edges:
                cut_short[finish] += 1
    assert all(cut_short.values())


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa_shared", "deepseek_v3", "glm4_moe"])
def test_the_logits_of_every_draft_are_those_of_transformers(name, tmp_path, monkeypatch):
    folder, made, draft = with_nextn(name, tmp_path), {}, NextNDrafter.draft
    engine, oracle = drafting(folder, "nextn", chunked_prefill_size=50), Oracle(folder)
    stage = engine.runner.stage

    def watched(drafter, samples, count):
        seen, logits = made.setdefault(len(engine.steps), []), stage.logits
        with monkeypatch.context() as patch:
            patch.setattr(stage, "logits", lambda hidden: seen.append(logits(hidden)) or seen[-1])
            draft(drafter, samples, count)

    monkeypatch.setattr(NextNDrafter, "draft", watched)
    # The first crosses a page's edge. The second shares a page with it, and the third only that page's tokens.
    text = golden(name)[2][0]
    for prompt in (text[:122], text[:70], [*text[:64], text[64] ^ 1, text[65]]):
        begun, known = len(engine.steps), len(prompt)
        (output,) = ids(engine.run([Submit(0, prompt, Sampling(max_tokens=14))]))
        for step, outcome in list(enumerate(engine.outcomes))[begun:]:
            known += sum(len(run.tokens) for run in outcome.runs)
            if step in made and known <= len(prompt) + len(output):
                expected = oracle.draft_logits((prompt + output)[:known], 3)
                torch.testing.assert_close(torch.cat(made.pop(step)), expected, atol=1e-4, rtol=0)
    assert len(made) <= 6 and 0 < engine.scheduler.accepted < engine.scheduler.drafted


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 3, 7, 7, 7, 1, 2, 3], [4, 5, 9]),  # the longest match wins
        ([2, 3, 4, 4, 4, 2, 3, 5, 6, 7, 2, 3], [5, 6, 7]),  # and then the latest
        ([8, 1, 2, 1, 2], [1, 2, 1]),
        ([3, 1, 2, 3], [-1] * 3),
        ([3], [-1] * 3),
    ],
)
def test_ngram_drafts_what_followed_before(text, drafts):
    padded, ends = torch.tensor([[*text, 1, 2, 3]]), torch.tensor([len(text) - 1])
    assert reference.look_up(padded, torch.tensor([0]), ends, range(2, 5), 3).tolist() == [drafts]


@pytest.mark.parametrize(
    ("algorithm", "tp", "pp"), [("nextn", 2, 2), pytest.param("ngram", 2, 3, marks=pytest.mark.thorough)]
)
def test_ranks_that_share_a_model_speculate_alike(model, algorithm, tp, pp):
    greedy = [replace(request, sampling=Sampling(max_tokens=40, logprobs=3)) for request in requests()[:3]]
    with deploy(model, tp=tp, pp=pp, speculative_algorithm=algorithm, chunked_prefill_size=64) as deployment:
        outputs = over_http(deployment, greedy)
    expected = LocalEngine(model).run(greedy)
    assert ids(outputs) == ids(expected) and max(logprob_errors(outputs, expected)) < 1e-4


@pytest.mark.thorough
def test_a_request_survives_the_death_of_the_rank_that_drafts(model):
    request = Submit(0, requests()[0].prompt + CURSE, Sampling(max_tokens=80, logprobs=3))
    dies = on_curse(segfault, ranks=[1], starts=1, steps_later=8)
    with deploy(model, pp=2, speculative_algorithm="nextn", before=dies) as deployment:
        outputs = over_http(deployment, [request])
        assert deployment.status().restarts == 1
    assert_same(outputs, [[replace(token, finish=None) for token in LocalEngine(model).run([request])[0]]])


@pytest.mark.thorough
def test_a_trained_model_streams_its_edit_up_to_a_stop_string_inside_a_run():
    code = (
        "def total_price(items):\n    total = 0\n    for item in items:\n        total += item.price\n    return total"
    )
    ask = {"model": SMOLLM, "prompt": f"{code}\n\n{code[:33]}", "temperature": 0, "max_tokens": 40, "stream": True}
    options = {"served_model_name": SMOLLM, "speculative_algorithm": "ngram", "max_total_tokens": 2048}
    with deploy(smollm_folder(), **options) as served, client_for(served.url) as client:
        for stop in ("item in", "in items", "items:"):
            chunks = [chunk.choices[0] for chunk in client.completions.create(stop=stop, **ask)]
            assert "".join(chunk.text for chunk in chunks) == code[33 : code.index(stop, 33)]
            assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == ["stop"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"speculative_ngram_min": 9}, "above --speculative-ngram-max of 8"),
        ({"decode_attention_backend": "flashinfer"}, "flashinfer attention backend cannot speculate"),
        ({"speculative_num_steps": 17}, "at most 16"),
    ],
)
def test_settings_that_cannot_speculate_are_refused(options, said):
    with pytest.raises(ConfigError, match=said):
        load_settings({"speculative_algorithm": "ngram"} | options)


@pytest.mark.parametrize(
    ("name", "said"), [("llama", "this llama model has none"), ("deepseek_v3", "no tensor model.layers.4.enorm.weight")]
)
def test_a_checkpoint_without_the_layer_is_refused_by_name(name, said):
    with pytest.raises(ConfigError, match=f"nextn needs a NextN layer.*{said}"):
        LocalEngine(tiny_checkpoint(name), speculative_algorithm="nextn")


@pytest.mark.parametrize("case", ["preemption", "graphs"])
def test_a_state_takes_in_only_the_drafts_that_are_accepted(case):
    """Each draft is made right or wrong, since a random model repeats nothing."""
    options = {"max_total_tokens": 384} if case == "preemption" else {"chunked_prefill_size": 50}
    asked = [replace(each, sampling=replace(each.sampling, max_tokens=60)) for each in requests()[:3]]
    plain = LocalEngine("kimi_linear", disable_prefix_cache=True).run(asked)
    texts = [torch.tensor(each.prompt + made + [0] * 9) for each, made in zip(asked, ids(plain), strict=True)]
    engine = drafting("kimi_linear", "ngram", (3, 3, 2, 3, 0, 1, 3), max_running_requests=4, **options)

    def look_up(text, rows, ends, lengths, count):
        drafts = torch.full((len(rows), count), -1)
        for guesses, row, end in zip(drafts, rows.tolist(), ends.tolist(), strict=True):
            if own := [whole for whole in texts if end and whole[: end + 1].equal(text[row, : end + 1].long())]:
                guesses.copy_(own[0][end + 1 : end + 1 + count])
                guesses[end % 5 :] = -1 if end % 7 == 0 else 1
        return drafts

    engine.runner._drafter._kernels = SimpleNamespace(look_up=look_up)
    if case == "graphs":
        capture(engine.runner, [4, 16, 32], [2, 4])
    assert_same(engine.run(asked), plain)
    scheduler = engine.scheduler
    assert 50 < scheduler.accepted < scheduler.drafted - 20 and bool(scheduler.preemptions) == (case == "preemption")
    assert engine.spec.plan.ranks[0].state_bytes == engine.runner.stage.state_bytes
