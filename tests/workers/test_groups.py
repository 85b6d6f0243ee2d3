"""Attention groups and expert parallelism, in real rank processes."""

import functools
import json
import random

import pytest
import torch
from msgspec.structs import replace

from muster.configs.hf_config import read_geometry
from muster.kernels.attention import reference
from muster.protocol.requests import Sampling, Submit
from muster.workers.distributed.collectives import Communicator
from muster.workers.scheduling.scheduler import Scheduler
from tests.support import sabotage
from tests.support.checkpoints import FP8, VOCAB, oracle, tiny_checkpoint
from tests.support.deployments import deploy, wait_for
from tests.support.engines import LocalEngine, as_one_batch, ids, logprob_errors, over_http, random_requests
from tests.support.nextn import with_nextn
from tests.support.sabotage import CURSE, on_curse, segfault

SMALL = {"max_total_tokens": 192, "chunked_prefill_size": 150, "max_decode_stall": 3600}
MODELS = ["deepseek_v32", "glm_moe_dsa_shared", "deepseek_v3", FP8, "llama", "qwen3_moe", "glm4_moe", "granitemoe"]
MODELS += ["kimi_linear"]
APART = {"disable_sliced_sends": True, "disable_shared_indexer": True}
EVERYTHING = {"tp": 4, "attn_dp_size": 2, "ep": 4, "pp_layers": [2, 2]}


def watched(log, graphs, spec):
    """The lead notes each step's sizes and the preemptions so far. With `graphs`, steps are padded as on a GPU."""
    next_step = Scheduler.next_step

    def noting(scheduler):
        if step := next_step(scheduler):
            with log.open("a") as file:
                print(json.dumps([[part.size(step.width) for part in step.parts], scheduler.preemptions]), file=file)
        return step

    Scheduler.next_step = noting
    if graphs:
        sabotage.rerun_as_graphs()(spec)


def crowd(groups):
    """Two requests for each group and one more. A group's second takes the last page, which its first soon needs."""
    lengths = [46, 44, 47, 45][:groups] + [62, 63, 61, 62, 59][: groups + 1]
    return random_requests(lengths, VOCAB, max_tokens=28, logprobs=5)


def assert_as_transformers(name, requests, outputs):
    model = oracle(name)
    for request, tokens, chosen in zip(requests, outputs, ids(outputs), strict=True):
        assert len(tokens) == request.sampling.max_tokens
        with torch.no_grad():
            logits = model(torch.tensor([request.prompt + chosen[:-1]])).logits[0, len(request.prompt) - 1 :]
        expected = logits.log_softmax(1)
        assert [token.logprob for token in tokens] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
        for token, row in zip(tokens, expected.tolist(), strict=True):
            assert all(abs(row[id] - value) < 1e-4 for id, value in token.alternatives)


def swept(seed):
    """Each model comes twice, the second time with the work that ranks can share."""
    dice, name = random.Random(seed), MODELS[seed % len(MODELS)]
    tp = dice.choice([2, 3] if name == FP8 else [2, 3, 4, 4, 6])
    groups, ep = (dice.choice([size for size in range(least, 5) if tp % size == 0]) for least in (2, 1))
    if name == "llama":
        ep = 1
    elif ep > 1 and tp < 5 and name != FP8 and dice.random() < 0.2:
        groups = 1
    layout = {"tp": tp, "attn_dp_size": groups, "ep": ep, "pp": dice.choice([1, 2]) if tp < 5 else 1}
    return name, layout if seed >= len(MODELS) else layout | APART, dice.random() < 0.5


@pytest.mark.parametrize(
    ("name", "layout", "graphs"),
    [
        ("deepseek_v32", {"tp": 2, "attn_dp_size": 2, "ep": 2}, True),
        pytest.param("glm_moe_dsa_shared", EVERYTHING, True, marks=pytest.mark.thorough),
        *(pytest.param(*swept(seed), marks=pytest.mark.thorough) for seed in range(2 * len(MODELS))),
    ],
    ids=str,
)
def test_idle_uneven_and_preempted_groups_equal_transformers(tmp_path, name, layout, graphs):
    groups, log = layout["attn_dp_size"], tmp_path / "steps"
    lone, many = random_requests([139], VOCAB, max_tokens=6, logprobs=5), crowd(groups)
    with deploy(tiny_checkpoint(name), before=functools.partial(watched, log, graphs), **SMALL, **layout) as deployment:
        outputs = over_http(deployment, lone) + as_one_batch(deployment, many)
        steps = len(log.read_text().splitlines())
        wait_for(lambda: all(rank.steps >= steps for rank in deployment.status().ranks))  # heartbeats lag
        wait_for(lambda: not deployment.status().replicas[0].kv_tokens_used)
        status = deployment.status()
    assert_as_transformers(name, lone + many, outputs)
    assert status.replicas[0].kv_tokens == groups * 192
    assert all(0 < rank.graph_steps < rank.steps if graphs else not rank.graph_steps for rank in status.ranks)
    sizes, preemptions = zip(*map(json.loads, log.read_text().splitlines()), strict=True)
    whole = 128 if name == "kimi_linear" else 139  # a prompt stops at its last full page, for a snapshot
    assert preemptions[-1] and min(whole, most := -(-150 // groups)) <= max(map(max, sizes)) <= most
    assert groups == 1 or (any(0 in step for step in sizes) and any(0 < min(step) < max(step) for step in sizes))


def counting(folder, spec):
    """Each rank notes the rows that it sends on, and the tokens that it scores."""
    send_on, index_scores = Communicator.send_on, reference.index_scores

    def note(what, count):
        with (folder / f"{what} {spec.rank}").open("a") as file:
            print(count, file=file)

    Communicator.send_on = lambda peers, matrix: note("sent", len(matrix)) or send_on(peers, matrix)
    reference.index_scores = lambda query, *rest: note("scored", query.shape[:2].numel()) or index_scores(query, *rest)


@pytest.mark.parametrize(
    ("tp", "groups"),
    [(2, 1), pytest.param(4, 1, marks=pytest.mark.thorough), pytest.param(4, 2, marks=pytest.mark.thorough)],
)
def test_a_groups_ranks_together_send_and_score_each_token_once(tmp_path, tp, groups):
    """The second stage begins with a layer that reuses a selection. A last chunk of 5 leaves a rank of 4 nothing."""
    name, requests = "glm_moe_dsa_shared", random_requests([139], VOCAB, max_tokens=1, logprobs=5)
    options = {"chunked_prefill_size": 67 * groups}
    with deploy(
        tiny_checkpoint(name),
        tp=tp,
        attn_dp_size=groups,
        pp_layers=[2, 2],
        before=functools.partial(counting, tmp_path),
        **options,
    ) as deployment:
        for file in tmp_path.iterdir():  # of the warm-up
            file.unlink()
        assert_as_transformers(name, requests, over_http(deployment, requests))

    def counts(what):
        return [sum(map(int, (tmp_path / f"{what} {rank}").read_text().split())) for rank in range(tp // groups)]

    assert sum(counts("sent")) == 2 * 139 and sum(counts("scored")) == 139
    assert max(counts("scored")) <= 139 * groups // tp + 3


def assert_as_one_rank(outputs, alone):
    assert ids(outputs) == ids(alone) and max(logprob_errors(outputs, alone)) < 1e-4


@pytest.mark.thorough
def test_replicas_of_uneven_groups_add_each_bias_once(tmp_path):
    config = json.loads((tiny_checkpoint("llama") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"attention_bias": True, "mlp_bias": True}))
    requests = random_requests([90, 20, 5, 70, 33, 8], VOCAB, max_tokens=6, logprobs=5)
    with deploy(tmp_path, load_format="dummy", tp=4, attn_dp_size=2, dp=2, **SMALL) as deployment:
        assert_as_one_rank(over_http(deployment, requests), LocalEngine(read_geometry(tmp_path)).run(requests))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("algorithm", "tp", "pp", "graphs"), [("nextn", 4, 1, True), ("nextn", 2, 2, False), ("ngram", 2, 2, True)]
)
def test_groups_speculate_and_find_their_prefixes(tmp_path, algorithm, tp, pp, graphs):
    model, first = (
        with_nextn("deepseek_v32", tmp_path),
        random_requests([135, 131, 9], VOCAB, max_tokens=40, logprobs=3),
    )
    again = [replace(request, prompt=[*request.prompt, 1]) for request in first[1::-1]]
    options = {"speculative_algorithm": algorithm, "speculative_ngram_min": 1, "max_total_tokens": 512}
    log = tmp_path / "steps"
    with deploy(
        model, tp=tp, pp=pp, attn_dp_size=2, ep=2, before=functools.partial(watched, log, graphs), **options
    ) as deployment:
        outputs = over_http(deployment, first)
        log.unlink()
        outputs += [tokens for request in again for tokens in over_http(deployment, [request])]
        wait_for(lambda: deployment.status().speculation.accepted)
    assert_as_one_rank(outputs, LocalEngine(model).run(first) + LocalEngine(model).run(again))
    assert max(max(json.loads(line)[0]) for line in log.read_text().splitlines()) <= 136 - 128


@pytest.mark.thorough
def test_the_death_of_one_groups_rank_loses_no_request_of_any_group():
    requests = random_requests([70, 20, 45], VOCAB, max_tokens=40, logprobs=3)
    requests.append(Submit(3, [1, 2, *CURSE], Sampling(max_tokens=40, logprobs=3)))
    dies = on_curse(segfault, ranks=[3], starts=1, steps_later=8)
    with deploy(tiny_checkpoint("deepseek_v32"), tp=2, pp=2, attn_dp_size=2, ep=2, before=dies) as deployment:
        outputs = over_http(deployment, requests)
        status = deployment.status()
    assert status.restarts == 1 and [(fault.rank, fault.kind) for fault in status.faults] == [(3, "dead")]
    assert_as_one_rank(outputs, LocalEngine("deepseek_v32").run(requests))
