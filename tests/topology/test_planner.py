import itertools
import random
import re

import msgspec
import pytest

from muster.configs.hf_config import parse_geometry
from muster.configs.model import Precision
from muster.configs.presets import PRESETS
from muster.errors import PlanError
from muster.topology.memory import Footprint
from muster.topology.mesh import Mesh
from muster.topology.shards import shard
from muster.topology.stages import split_layers
from tests.support.planning import GIB, layer_counts, node, nodes, plan, seats

V32 = "deepseek-v3.2"
LLAMA_70B = parse_geometry(
    {
        "model_type": "llama",
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
    },
    "test",
)


@pytest.mark.parametrize("gib", [None, 80, 141])
@pytest.mark.parametrize("tp", [2, 8])
def test_61_layers_over_8_stages(gib, tp):
    counts = layer_counts(plan(nodes(8, 8, gib), V32, tp=tp, pp=8))
    assert sum(counts) == 61 and max(counts) == 8


def test_a_split_by_hand():
    assert layer_counts(plan(nodes(3, 8, 80), V32, tp=8, pp_layers="20,21,20")) == [20, 21, 20]
    assert layer_counts(plan(nodes(3, 8, 80), V32, tp="auto", pp="auto", pp_layers="30,31")) == [30, 31]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp": 62}, "more stages than the model's 61 layers"),
        ({"pp_layers": "30,30"}, "adds up to 60, but the model has 61"),
        ({"pp": 3, "pp_layers": "30,31"}, "lists 2 stages, but pp=3"),
        ({"tp": 65}, "only 64 runs of 2 attention heads"),
        ({"context_length": 163841}, "limit of 163840"),
        ({"dtype": "float32", "kv_cache_dtype": "bfloat16"}, "needs --dtype bfloat16"),
    ],
)
def test_layouts_that_the_model_cannot_take(options, message):
    with pytest.raises(PlanError, match=message):
        plan(nodes(16, 8), V32, **options)


def test_larger_gpus_get_more_layers():
    result = plan([node("large", 8, 141), node("small", 8, 48)], V32, tp=8, pp=2)
    assert layer_counts(result) == [46, 15]


def test_dense_layers_count_for_less_when_memory_is_tight():
    assert layer_counts(plan(nodes(2, 8, 48), V32, tp=8, pp=2)) == [32, 29]


def test_replicas_on_different_gpus_get_their_own_splits():
    cluster = [node("a", 8, 141), node("b", 8, 141), node("c", 8, 141), node("d", 8, 48)]
    result = plan(cluster, V32, tp=8, pp=2, dp=2, nnodes=4)
    assert (layer_counts(result, 0), layer_counts(result, 1)) == ([31, 30], [46, 15])


def test_no_other_split_leaves_room_for_more_tokens():
    rng, fitted = random.Random(0), 0
    short = parse_geometry({"model_type": "glm_moe_dsa", "num_hidden_layers": 8, "index_topk_freq": 3}, "test")
    footprint = Footprint(short, shard(short, Mesh(), 0), Precision("bfloat16", True, False))

    def tokens(budgets, edges):
        return min(
            (budget - footprint.weight_bytes(*span)) // footprint.kv_bytes_per_token(*span)
            for budget, span in zip(budgets, itertools.pairwise(edges), strict=True)
        )

    for _ in range(100):
        budgets = [rng.choice([8, 24, 48, 80]) * GIB for _ in range(rng.randint(2, 5))]
        best = max(tokens(budgets, (0, *cut, 8)) for cut in itertools.combinations(range(1, 8), len(budgets) - 1))
        if best >= 0:
            assert tokens(budgets, itertools.accumulate(split_layers(footprint, budgets), initial=0)) == best
            fitted += 1
    assert fitted > 30


def test_small_gpus_are_passed_over_when_the_model_needs_large_ones():
    cluster = [node("small", 8, 16), node("a", 2, 80), node("b", 2, 80)]
    assert {name for name, _ in seats(plan(cluster, "demo", tp=2, pp=2))} == {"small"}
    assert {name for name, _ in seats(plan(cluster, LLAMA_70B, tp=2, pp=2))} == {"a", "b"}


def test_a_gpu_that_another_program_fills_is_passed_over():
    idle = node("a", 2, 80)
    busy = msgspec.structs.replace(idle.gpus[0], free_bytes=GIB)
    assert seats(plan([msgspec.structs.replace(idle, gpus=(busy, idle.gpus[1]))], "demo")) == [("a", 1)]


def test_ranks_on_one_gpu_share_its_memory():
    alone, shared = (plan(nodes(1, 2, 1), "demo", tp=2, ranks_per_gpu=count).kv_tokens for count in (1, 2))
    assert shared == pytest.approx(alone / 2, rel=0.02)


@pytest.mark.parametrize("cluster_nodes", [1, 4])
def test_a_model_that_does_not_fit_is_refused_with_sizes_and_layouts_that_do(cluster_nodes):
    with pytest.raises(PlanError, match=r"needs 643\.\d GiB .* 563\.2 GiB is present on 8 GPUs") as refusal:
        plan(nodes(cluster_nodes, 8, 80), V32, tp=8)
    assert ("No layout fits this cluster" in str(refusal.value)) == (cluster_nodes == 1)
    offers = re.findall(r"--tp (\d+) --pp (\d+) on (\d+) node", str(refusal.value))
    assert offers[0] == ("8", "2", "2")
    for tp, pp, count in offers:
        assert plan(nodes(int(count), 8, 80), V32, tp=tp, pp=pp).kv_tokens >= 4096


def test_a_model_that_does_not_fit_host_memory_is_refused():
    with pytest.raises(PlanError, match=r"64\.0 GiB of host memory is free"):
        plan([node("a", 0, memory_bytes=64 * GIB)], LLAMA_70B, tp=2)


def test_a_cache_size_that_was_asked_for_must_fit_and_a_default_one_is_warned_of():
    cluster = nodes(1, 2, 80)
    result = plan(cluster, LLAMA_70B, tp=2)
    assert f"only about {result.kv_tokens:,} tokens" in result.warnings[0]
    for setting in ("max_total_tokens", "context_length"):
        assert not plan(cluster, LLAMA_70B, tp=2, **{setting: result.kv_tokens}).warnings
        with pytest.raises(PlanError, match="does not fit"):
            plan(cluster, LLAMA_70B, tp=2, **{setting: result.kv_tokens + 1})


@pytest.mark.parametrize(
    ("cluster", "model", "options", "tp", "pp"),
    [
        (nodes(4, 8, 80), V32, {}, 8, 2),
        (nodes(4, 8, 141), V32, {}, 8, 1),
        (nodes(4, 8, 80), V32, {"nnodes": 4}, 4, 4),
        (nodes(4, 8, 80), V32, {"tp": 4}, 4, 3),
        (nodes(4, 8, 80), V32, {"pp": 1}, 16, 1),
        (nodes(4, 8, 80), "glm-5", {}, 8, 3),
        (nodes(4, 8, 80), "demo", {}, 1, 1),
        (nodes(1, 8, 80), LLAMA_70B, {}, 4, 1),
        (nodes(1, 2, 80), LLAMA_70B, {}, 2, 1),
        ([node("a", 4, 80, [[0, 1], [2, 3]])], LLAMA_70B, {}, 2, 2),
        (nodes(2, 8), V32, {}, 8, 2),
        (nodes(2, 8), None, {"dp": 4}, 4, 1),
        ([node("a", 8), node("b", 4)], None, {}, 4, 3),
        (nodes(3, 0), "demo", {"nnodes": 3}, 1, 3),
    ],
)
def test_auto(cluster, model, options, tp, pp):
    result = plan(cluster, model, **{"tp": "auto", "pp": "auto"} | options)
    assert (result.mesh.tp, result.mesh.pp) == (tp, pp)
    assert result.choice.startswith(f"tp={tp} x pp={pp}")


def test_auto_says_why_nothing_works():
    with pytest.raises(PlanError, match=r"does not fit tp=8 x pp=1.*--tp 8 --pp 2 on 2 nodes"):
        plan(nodes(1, 8, 80), V32, tp="auto", pp="auto")
    with pytest.raises(PlanError, match="needs 16 GPUs, but the cluster has 8"):
        plan(nodes(1, 8, 80), V32, tp="auto", pp="auto", dp=16)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (V32, {}, Precision("bfloat16", True, True)),
        (V32, {"kv_cache_dtype": "bfloat16"}, Precision("bfloat16", False, True)),
        (V32, {"dtype": "float32"}, Precision("float32", False, False)),
        (LLAMA_70B, {"kv_cache_dtype": "fp8_e4m3"}, Precision("bfloat16", True, False)),
        (V32, {"dtype": "float32", "kv_cache_dtype": "fp8_e4m3"}, Precision("float32", True, False)),
        (V32, {"device": "cpu"}, Precision("float32", False, False)),
        (V32, {"device": "cpu", "dtype": "bfloat16"}, Precision("bfloat16", False, False)),
        ("glm-5", {}, Precision("bfloat16", True, False)),
        (msgspec.structs.replace(PRESETS[V32], indexer=None), {}, Precision("bfloat16", False, True)),
        (LLAMA_70B, {}, Precision("bfloat16", False, False)),
    ],
)
def test_precision(model, options, expected):
    assert plan(nodes(1, 1), model, **options).precision == expected
