import re
from functools import partial

import pytest
from rich.console import Console

from muster.configs.options import load_settings
from muster.errors import ConfigError, PlanError
from muster.launcher.plan_view import plan_json, render_plan
from muster.launcher.planning import plan_from
from muster.topology.host_cache import tier_limits
from muster.topology.inventory import Gpu, Node
from muster.topology.planner import make_plan
from muster.topology.pools import with_prefill
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import worker_spec

GIB = 1 << 30


def settings(**options):
    return load_settings({"model": str(tiny_checkpoint("llama"))} | options)


def planned(**options):
    nodes = tuple(Node(name=f"n{gib}", gpus=(Gpu(id=0, device="0"),), memory_bytes=gib * GIB) for gib in (10, 30))
    return make_plan(settings(pp=2, **options), nodes, worker_spec("llama").geometry)


def shown(plan):
    with (console := Console(width=200)).capture() as captured:
        console.print(render_plan(plan))
    return captured.get()


def test_on_gpus_it_is_on_unless_it_is_turned_off_and_leaves_room_for_sleeping_weights():
    for options in (
        {"device": "cpu", "nnodes": 2},
        {"host_cache_gib": 0},
        {"host_cache_gib": 4, "disable_prefix_cache": True},
    ):
        assert [rank.host_cache_bytes for rank in planned(**options).ranks] == [None, None]
    assert [rank.host_cache_bytes for rank in planned().ranks] == [5 * GIB, 15 * GIB]
    plan = planned(enable_memory_saver=True)
    assert [2 * rank.host_cache_bytes + rank.weight_bytes for rank in plan.ranks] == [10 * GIB, 30 * GIB]
    assert "Each node keeps up to 5.0 GiB to 15.0 GiB of the cache in host memory." in shown(plan)


def test_auto_takes_only_the_part_of_its_own_gpus_and_grows_with_the_replicas():
    gpus = tuple(Gpu(id=number, device=str(number)) for number in range(4))
    node = Node(name="shared", gpus=gpus, taken_gpus=4, memory_bytes=160 * GIB)
    geometry = worker_spec("llama").geometry
    two, one, given = (
        make_plan(settings(**options), (node,), geometry).ranks for options in ({"dp": 2}, {}, {"host_cache_gib": 7})
    )
    assert [rank.host_cache_bytes for rank in two] == [20 * GIB] * 2
    assert [tier_limits(ranks)["shared"] // GIB for ranks in (one, two + one, given * 2, two + given)] == [10, 30, 7, 7]
    pools = with_prefill(settings(dp=2, prefill_replicas=1), (node,), partial(make_plan, geometry=geometry))
    assert re.findall("keeps up to (.*) of the cache", shown(pools)) == ["30.0 GiB"]
    assert [rank.host_cache_bytes for rank in pools.all_ranks] == [30 * GIB] * 3


@pytest.mark.parametrize(("dp", "gib"), [(2, 2), (8, 8), (20, 8)])
def test_auto_takes_at_most_half_of_the_memory_for_any_number_of_cpu_ranks(dp, gib):
    node, wanted = Node(name="cpus", gpus=(), memory_bytes=16 * GIB), settings(dp=dp, host_cache_gib="auto")
    plan = make_plan(wanted, (node,), worker_spec("llama").geometry)
    assert {rank.host_cache_bytes for rank in plan.ranks} == {gib * GIB}


def test_a_tier_that_is_too_small_for_a_hand_over_is_warned_of():
    gib = 100 * plan_from(settings()).ranks[0].kv_bytes_per_token / GIB
    (warning,) = plan_from(settings(host_cache_gib=gib, prefill_replicas=1)).warnings
    assert "holds at most 100 tokens" in warning
    assert not plan_from(settings(host_cache_gib=gib)).warnings
    assert not plan_from(settings(host_cache_gib=gib, prefill_replicas=1, context_length=100)).warnings


def test_a_size_that_a_node_lacks_is_warned_of():
    plan = planned(host_cache_gib=20)
    assert [rank["host_cache_bytes"] for rank in plan_json(plan)["ranks"]] == [20 * GIB] * 2
    assert any("more than the free memory of n10 (10.0 GiB)" in warning for warning in plan.warnings)


def test_prefill_replicas_are_planned_on_what_the_others_leave():
    pools = {"gpus_per_node": 4, "dp": 2, "prefill_replicas": 1, "prefill_tp": 2}
    plan = plan_from(settings(**pools))
    assert [[rank.gpu_id for rank in each.ranks] for each in (plan, plan.prefill)] == [[0, 1], [2, 3]]
    assert (plan_json(plan)["prefill"]["tp"], plan.idle_gpus) == (2, 0) and "Prefill replicas" in shown(plan)
    apart = plan_from(settings(nnodes=2, device="cpu", prefill_replicas=1))
    assert apart.ranks[0].node != apart.prefill.ranks[0].node
    with pytest.raises(PlanError, match=r"--prefill-replicas 2 do not fit beside the others.*\n.*--prefill-tp"):
        plan_from(settings(**pools | {"prefill_replicas": 2}))
    with pytest.raises(PlanError, match=r"--nnodes 2 counts the prefill replicas' nodes too.* with --nnodes 1: "):
        plan_from(settings(tp=2, pp=2, nnodes=2, gpus_per_node=2, prefill_replicas=1))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"host_cache_gib": 0}, "which --host-cache-gib 0 turns off"),
        ({"disable_prefix_cache": True}, "which --disable-prefix-cache turns off"),
        ({"dp": "auto"}, "give --dp a number"),
        ({"engine": "sglang"}, "muster's own engine"),
    ],
)
def test_prefill_replicas_are_refused_where_they_cannot_work(options, said):
    with pytest.raises(ConfigError, match=said):
        settings(prefill_replicas=1, **options)
