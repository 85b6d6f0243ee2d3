"""Planning for GPUs that are known by name: their capability, filling them, and leaving them idle."""

from typing import get_args

import pytest

import muster
from muster.configs.backends import MIXED
from muster.configs.gpus import GPUS, GpuName
from muster.configs.options import load_settings
from muster.errors import ConfigError, PlanError
from muster.topology.described import read_cluster
from muster.topology.planner import might_gain_from_more_nodes
from tests.support.planning import node, nodes, plan, seats
from tests.topology.test_planner import LLAMA_70B


def cluster(tmp_path, *entries):
    (tmp_path / "c.yaml").write_text("nodes:\n" + "".join(f"  - {{{entry}}}\n" for entry in entries))
    return read_cluster(tmp_path / "c.yaml")


def homes(result):
    return [{rank.node for rank in result.ranks if rank.dp_rank == replica} for replica in range(result.dp)]


def test_every_name_has_its_figures():
    assert set(get_args(GpuName)) == set(GPUS)


def test_a100s_are_planned_with_dequantised_weights(tmp_path):
    assert muster.plan("deepseek-v3.2", tp=8, pp=2, gpu="h100").precision.fp8_weights
    real_size = r"1,2\d\d\.\d GiB of weights.*no FP8 matmul.*--tp 8 --pp 3 on 3 nodes"
    with pytest.raises(PlanError, match=real_size):
        muster.plan("deepseek-v3.2", tp=8, pp=2, gpu="a100")
    with pytest.raises(PlanError, match=real_size):
        plan(cluster(tmp_path, *["gpus: 8, gpu: A100"] * 2), "deepseek-v3.2", tp=8, pp=2)
    fitted = muster.plan("deepseek-v3.2", tp=8, pp=3, gpu="a100")
    assert not fitted.precision.fp8_weights and "dequantised" in fitted.warnings[0]


def test_fp8_is_kept_if_the_newer_gpus_of_a_cluster_suffice(tmp_path):
    mixed = cluster(tmp_path, *["gpus: 8, gpu: a100"] * 2, *["gpus: 8, gpu: h100"] * 2)
    kept = plan(mixed, "deepseek-v3.2", tp="auto", pp="auto")
    assert kept.precision.fp8_weights and homes(kept) == [{"node2", "node3"}]
    spread = plan(mixed, "deepseek-v3.2", tp=8, pp=4)
    assert not spread.precision.fp8_weights
    assert [rank.attention_backends[0] for rank in spread.ranks[::8]] == ["triton", "triton", "hopper", "hopper"]


def test_glm_5_fits_one_node_of_h200s_in_fp8_only():
    weights = sum(rank.weight_bytes for rank in muster.plan("glm-5-fp8", tp=8, gpu="h200").ranks)
    assert 744e9 < weights < 790e9  # 744 billion parameters, and what every rank holds a copy of
    with pytest.raises(PlanError, match="does not fit"):
        muster.plan("glm-5", tp=8, gpu="h200")


def test_a_size_overrides_that_of_the_kind(tmp_path):
    (only,) = cluster(tmp_path, "gpus: 1, gpu: a100, gpu_memory_gib: 40")
    assert (only.gpus[0].memory_bytes, only.gpus[0].capability) == (40 << 30, (8, 0))
    with pytest.raises(ConfigError, match=r"nodes\[0\]: gpu must be .*'h100'.*not 'h1000'"):
        cluster(tmp_path, "gpus: 1, gpu: h1000")


def test_a_flag_for_the_kind_keeps_the_files_nodes(tmp_path):
    (tmp_path / "my.yaml").write_text("gpus-per-node: 4\ngpu: a100")
    assert load_settings({"gpu": "h200"}, tmp_path / "my.yaml").inventory.gpus_per_node == 4
    assert load_settings({"address": "auto"}, tmp_path / "my.yaml").inventory.gpu is None


@pytest.mark.parametrize(
    ("model", "options", "backends"),
    [
        ("deepseek-v3.2", {"gpu": "h200", "tp": 8}, ("hopper", "triton", "torch")),
        ("deepseek-v3.2", {"gpu": "h200", "tp": 2, "pp": 4}, (MIXED, "hopper", "triton", "torch")),
        ("deepseek-v3.2", {"gpu": "b200", "tp": 8}, ("triton", "torch")),
        ("deepseek-v3.2", {"gpu": "h200", "tp": 8, "attention_backend": "triton"}, ("triton",)),
        ("demo", {"gpu": "h100"}, ("triton", "torch")),  # too few indexer heads for the Hopper kernels
        ("demo", {"gpu": "h100", "dtype": "float32"}, ("torch",)),
        ("demo", {"device": "cpu"}, ("torch",)),
        ("demo", {"gpus_per_node": 1}, None),
    ],
)
def test_the_attention_backends_follow_from_gpu_and_model(model, options, backends):
    assert {rank.attention_backends for rank in muster.plan(model, **options).ranks} == {backends}


def test_a_backend_that_cannot_run_is_refused_by_the_plan(tmp_path):
    with pytest.raises(PlanError, match=r"hopper attention backend cannot run: .* 9\.0, and this GPU has 8\.0"):
        plan(cluster(tmp_path, "gpus: 1, gpu: a100"), "demo", decode_attention_backend="hopper")


def test_auto_says_when_it_leaves_the_cluster_idle_and_dp_auto_fills_it():
    options = {"tp": "auto", "pp": "auto", "nnodes": 4}
    assert plan(nodes(4, 8, 80), LLAMA_70B, **options).warnings[-1].startswith("28 of 32 GPUs stay idle; --dp auto")
    filled = plan(nodes(4, 8, 80), LLAMA_70B, dp="auto", **options)
    assert (filled.tp, filled.pp, filled.dp, filled.idle_gpus, filled.warnings) == (4, 1, 8, 0, ())
    assert all(len(home) == 1 for home in homes(filled)) and len(set(seats(filled))) == 32


@pytest.mark.parametrize(
    ("hardware", "options", "idle"),
    [
        (nodes(1, 8), {"tp": 3}, 5),
        (nodes(1, 8), {"tp": 4}, None),
        (nodes(4, 8), {"tp": 8, "nnodes": 1}, None),
        (nodes(2, 8), {"tp": 4, "exclude": ["n1"]}, None),
        (nodes(1, 8), {"tp": 2, "base_gpu_id": 4}, None),
        (nodes(1, 8), {"device": "cpu"}, None),
    ],
)
def test_only_gpus_that_the_flags_allow_count_as_idle(hardware, options, idle):
    result = plan(hardware, **options)
    assert [warning.split()[0] for warning in result.warnings] == ([str(idle)] if idle else [])
    assert not might_gain_from_more_nodes(load_settings(options).layout, result)


@pytest.mark.parametrize(
    ("hardware", "model", "options", "dp", "widest"),
    [
        (nodes(4, 8), None, {"tp": 3}, 8, 1),
        (nodes(4, 8), None, {"pp": 3}, 8, 1),
        (nodes(4, 8), None, {"nnodes": 2}, 16, 1),
        (nodes(5, 8), None, {"tp": 8, "pp": 2}, 2, 2),
        (nodes(5, 8, 80), "deepseek-v3.2", {"tp": "auto", "pp": "auto"}, 2, 2),
        ([node("small", 8, 24), node("large", 6, 80), node("head", 0)], LLAMA_70B, {"tp": 2}, 3, 1),
        (nodes(3, 0), None, {"nnodes": 3}, 3, 1),
    ],
)
def test_dp_auto_adds_replicas_while_none_is_spread_wider(hardware, model, options, dp, widest):
    result = plan(hardware, model, dp="auto", **options)
    assert (result.dp, max(map(len, homes(result)))) == (dp, widest)
