"""Real caches through a real host tier: the tokens are those of a run without any cache."""

import functools
import os
import random
import signal
import threading

import pytest
from msgspec.structs import replace

from muster.protocol.requests import Sampling, Submit
from muster.workers.cache import copier, staging, tiers
from muster.workers.scheduling import scheduler
from tests.support.checkpoints import FP8, VOCAB, tiny_checkpoint
from tests.support.engines import LocalEngine, ids
from tests.support.nextn import with_nextn
from tests.support.ranks import Ranks
from tests.support.tiers import Node

MODELS = ["deepseek_v32", "llama", "kimi_linear", "glm_moe_dsa_shared", "qwen3_moe", "deepseek_v3"]
# Where a rank may die: a function, which has just done its work.
POINTS = [
    (staging.Staging, "gather"),
    (tiers.Visit, "_write"),
    (tiers.Visit, "_ask"),
    (tiers.Visit, "fetch"),
    (staging.Staging, "scatter"),
]


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def ask(engine, tokens, peers=(), **sampling):
    """The reply, and where its prompt came from."""
    (reply,) = engine.run([Submit(0, tokens, Sampling(max_tokens=4, logprobs=0, **sampling), peers=peers)])
    admitted = engine.scheduler.admitted.pop()
    return [(token.id, token.logprob) for token in reply], (admitted.cached, admitted.from_host)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("deepseek_v32", {}),
        ("deepseek_v32", {"dtype": "bfloat16"}),
        (FP8, {"kv_cache_dtype": "fp8_e4m3"}),
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"kv_cache_dtype": "fp8_e4m3"}),
        ("kimi_linear", {}),
    ],
)
def test_each_format_comes_back_from_the_host_bit_for_bit(model, options, monkeypatch):
    monkeypatch.setattr(copier, "_PIECE_BYTES", 1)
    monkeypatch.setattr(copier, "_READ_BYTES", 1)
    monkeypatch.setattr(copier, "_GRACE_S", 600)
    monkeypatch.setattr(copier, "_SAVE_S", 600)
    with Node() as node:
        first, second = (LocalEngine(model, node, **options) for _ in range(2))
        assert ask(first, prompt(200))[1] == (0, 0)
        from_device, sources = ask(first, prompt(200))
        assert sources == (192, 0)
        assert ask(second, prompt(200)) == (from_device, (192, 192))
        assert ask(second, prompt(200), cache_salt=b"another")[1] == (0, 0)


def test_a_save_that_cannot_reach_the_tier_is_not_tried_at_every_step(monkeypatch):
    with Node() as node:
        engine, verbs = LocalEngine("llama", node, max_total_tokens=4096, context_length=4096), []
    start = engine.copier.start
    monkeypatch.setattr(engine.copier, "start", lambda copy: verbs.append(copy.verb) or start(copy))
    engine.run([Submit(0, prompt(2560), Sampling(max_tokens=100))])
    assert 0 < verbs.count("save") < 10


def test_another_model_or_format_finds_nothing():
    with Node() as node:
        ask(LocalEngine("llama", node), prompt(200))
        assert ask(LocalEngine("llama", node, dtype="bfloat16"), prompt(200))[1] == (0, 0)
        assert ask(LocalEngine("qwen3_moe", node), prompt(200))[1] == (0, 0)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_load_that_is_slower_than_computing_is_cut_short(is_remote, monkeypatch):
    with Node() as holder, Node() as other:
        expected = [token for token, _ in ask(LocalEngine("llama", holder), prompt(200))[0]]
        monkeypatch.setattr(copier, "_PIECE_BYTES" if is_remote else "_READ_BYTES", 1)
        monkeypatch.setattr(copier, "_GRACE_S", -1)
        reply, sources = ask(LocalEngine("llama", other if is_remote else holder), prompt(200), (holder.endpoint,))
    assert ([token for token, _ in reply], sources) == (expected, (64, 0 if is_remote else 64))


def test_without_its_agent_a_rank_computes():
    with Node() as node:
        expected = ask(LocalEngine("llama", node), prompt(200))
    assert ask(LocalEngine("llama", node), prompt(200)) == expected


def doomed(rank, point, calls, spec):
    """Copies go block by block, and replies leave snapshots soon."""
    copier._PIECE_BYTES, copier._READ_BYTES, scheduler._SNAPSHOT_TOKENS = 1, 1, 64
    owner, name = POINTS[point]
    work, left = getattr(owner, name), iter(range(calls, -1, -1))

    def mortal(*arguments, **keywords):
        result = work(*arguments, **keywords)
        if threading.current_thread().name.startswith("cache") and not next(left, 0):  # a start gathers too
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    if spec.rank == rank:
        setattr(owner, name, mortal)


def any_layout(dice, name):
    tp, pp = dice.choice([(1, 1), (2, 1), (1, 2), (2, 2), (3, 1)])
    groups = dice.choice([1, tp])
    layout = {"tp": tp, "pp": pp, "attn_dp_size": groups, "max_running_requests": 4 * groups}
    if dice.random() < 0.3:
        layout["speculative_algorithm"] = "ngram"
    return layout | {"max_total_tokens": dice.choice([320, 1024]), "chunked_prefill_size": dice.choice([100, 512])}


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(int(os.environ.get("SWEEP_SEEDS", 3))))
def test_a_seeded_sweep_of_layouts_nodes_and_kills(seed, tmp_path):
    """Replicas of any layout on any of three nodes take up the same requests, and all but the last may die."""
    dice, name = random.Random(seed), MODELS[seed % len(MODELS)]
    drafts = {"speculative_algorithm": "nextn"} if name == "deepseek_v32" and seed % 12 == 0 else {}
    model = with_nextn(name, tmp_path) if drafts else tiny_checkpoint(name)
    stem, sampling = (
        prompt(140, seed),
        Sampling(max_tokens=70, temperature=dice.choice([0, 0.8]), seed=seed, logprobs=0),
    )
    prompts = [stem[: dice.randint(60, 140)] + prompt(dice.randint(1, 80), number) for number in range(4)]
    requests = [Submit(number, tokens, sampling) for number, tokens in enumerate(prompts)]
    expected = LocalEngine(model, disable_prefix_cache=True).run(requests)
    made, admitted, kills, limit = [[] for _ in requests], [], 0, dice.choice([1 << 20, 1 << 26, 1 << 26])
    with Node(limit) as a, Node(limit) as b, Node(limit) as c:
        peers = tuple(node.endpoint for node in (a, b, c))
        for is_last in (False, False, True):
            layout = any_layout(dice, name) | drafts
            victim = -1 if is_last else dice.randrange(layout["tp"] * layout["pp"])
            doom = functools.partial(doomed, victim, dice.randrange(len(POINTS)), dice.randrange(8))
            made = [tokens if len(tokens) < sampling.max_tokens else tokens[:-9] for tokens in made]
            with Ranks(model, dice.sample([a, b, c], layout["pp"]), doom, **layout) as ranks:
                resumed = [replace(each, generated=ids(made)[each.request], peers=peers) for each in requests]
                if not is_last and seed % 5 in (1, 2):
                    resumed = [replace(each, hands_over=True) for each in resumed]
                made = [before + new for before, new in zip(made, ranks.run(resumed), strict=True)]
                admitted, kills = admitted + ranks.admitted, kills + ranks.has_lost_a_rank
            if dice.random() < 0.3:
                a.restart_agent()
            assert max(node.used_bytes for node in (a, b, c)) <= limit
    assert ids(made) == ids(expected)
    for ours, theirs in zip(made, expected, strict=True):
        assert [token.logprob for token in ours] == pytest.approx([token.logprob for token in theirs], abs=1e-3)
    found = {tier: sum(getattr(each, tier) for each in admitted) for tier in ("cached", "from_host", "from_remote")}
    print(f"seed {seed}, {name}: {kills} kills, {found}")
