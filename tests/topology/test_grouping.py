"""Planning with attention groups and whole experts."""

import pytest

import muster
from muster.errors import PlanError
from muster.launcher.plan_view import plan_json
from tests.support.planning import nodes, plan
from tests.topology.test_planner import LLAMA_70B

TWO_NODES = {"gpu": "h100", "tp": 8, "pp": 2}


def test_groups_hold_over_five_times_the_tokens_and_a_plain_plan_says_so():
    plain, grouped = (muster.plan("deepseek-v3.2", attn_dp_size=size, **TWO_NODES) for size in (1, "auto"))
    assert grouped.attn_dp_size == 8 and grouped.kv_tokens > 5 * plain.kv_tokens and grouped.hint is None
    assert grouped.kv_tokens == 8 * min(rank.kv_tokens for rank in grouped.ranks)
    assert "--attn-dp-size 8" in plain.hint and f"{grouped.kv_tokens:,}" in plain.hint and not plain.warnings


def test_deepseek_v4_is_pointed_to_groups_too():
    assert "--attn-dp-size 8" in plan(nodes(1, 8, 80), "deepseek-v4-flash", tp=8).hint
    with pytest.raises(PlanError, match=r"only 8 groups of attention heads.*--attn-dp-size"):
        plan(nodes(2, 8, 80), "deepseek-v4-flash", tp=16)


def test_auto_leaves_each_group_room_for_what_was_asked():
    result = muster.plan("deepseek-v3.2", attn_dp_size="auto", max_total_tokens=1_100_000, **TWO_NODES)
    assert result.attn_dp_size == 4 and result.kv_tokens >= 4 * 1_100_000


@pytest.mark.parametrize(("model", "gib"), [(LLAMA_70B, 80), ("deepseek-v3.2", None)])
def test_auto_makes_no_groups_without_a_known_gain(model, gib):
    result = plan(nodes(2, 8, gib), model, tp=8, pp=2, attn_dp_size="auto")
    assert result.attn_dp_size == 1 and plan(nodes(2, 8, gib), model, tp=8, pp=2).hint is None


@pytest.mark.parametrize(
    ("hardware", "options", "sizes"),
    [
        (nodes(6, 8, 80), {"attn_dp_size": "auto", "pp": "auto", "dp": "auto"}, (8, 2, 3, 8)),
        (nodes(3, 8, 80), {"attn_dp_size": 3, "ep": 2, "pp": "auto"}, (6, 2, 1, 3)),
        (nodes(1, 0), {"attn_dp_size": 2, "ep": 4, "model": "demo"}, (4, 1, 1, 2)),
    ],
)
def test_other_sizes_can_be_auto_too(hardware, options, sizes):
    result = plan(hardware, **{"model": "deepseek-v3.2", "tp": "auto"} | options)
    assert (result.tp, result.pp, result.dp, result.attn_dp_size) == sizes


def test_the_json_names_each_ranks_group():
    found = plan_json(plan(nodes(1, 8), "demo", tp=4, pp=2, attn_dp_size=2, ep=4))
    assert (found["attn_dp_size"], found["ep"]) == (2, 4)
    assert [rank["attn_dp_rank"] for rank in found["ranks"]] == [0, 0, 1, 1] * 2


@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        ("demo", {"tp": 4, "attn_dp_size": 3}, "--attn-dp-size 3 does not divide tp=4"),
        ("demo", {"ep": 2}, "--ep 2 does not divide tp=1"),
        (LLAMA_70B, {"tp": 2, "ep": 2}, "--ep 2 is too many: the model has 0 routed experts"),
        (LLAMA_70B, {"tp": 130, "attn_dp_size": 2}, "in each attention group, tp=65 is too many"),
        (None, {"tp": 2, "attn_dp_size": 2}, "need a model"),
    ],
)
def test_groups_that_cannot_work_are_refused(model, options, said):
    with pytest.raises(PlanError, match=said):
        plan(nodes(17, 8), model, **options)
