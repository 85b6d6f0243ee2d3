import pytest

from muster.cluster.environment import device_environment
from muster.configs.options import load_settings
from muster.errors import ConfigError, PlanError
from muster.launcher.workloads.program.program import Program, Rendezvous, check_per_node, commands_of, read_variables
from muster.system.network import Address
from muster.topology.inventory import Gpu, Node
from muster.topology.planner import make_plan


def plan_on(gpus, **layout):
    nodes = [
        Node(name=f"n{index}", gpus=tuple(Gpu(id=id, device=f"GPU-{index}{id}") for id in range(count)))
        for index, count in enumerate(gpus)
    ]
    return make_plan(load_settings(layout), tuple(nodes), None)


def started(program, plan, master="10.0.0.1"):
    addresses = {place.node: f"10.0.0.{place.node_rank + 1}" for place in plan.ranks}
    meeting = Rendezvous("job", Address(master, 4242), addresses, restarts=1, max_restarts=3)
    return commands_of(
        program, plan, meeting, lambda place, gpus: device_environment(plan, place, gpus) | {"OMP_NUM_THREADS": "4"}
    )


@pytest.mark.parametrize(
    ("gpus", "layout"),
    [
        ((4, 2), {"dp": 6}),
        ((3, 3, 1), {"tp": 2, "dp": 3}),
        ((8,), {"tp": 2, "pp": 2, "gpu_id_step": 2}),
        ((4, 4), {"pp": 3, "dp": 2, "base_gpu_id": 1}),
        ((2,), {"dp": 4, "ranks_per_gpu": 2}),
    ],
)
def test_local_rank_indexes_the_planned_gpu(gpus, layout):
    plan = plan_on(gpus, **layout)
    for place, process in zip(plan.ranks, started(Program(("train",)), plan), strict=True):
        variables = process.environment
        visible = variables["CUDA_VISIBLE_DEVICES"].split(",")
        assert visible[int(variables["LOCAL_RANK"])] == place.gpu_device
        assert len(visible) == len(set(visible))
        assert int(variables["LOCAL_WORLD_SIZE"]) == sum(other.node == place.node for other in plan.ranks)
        assert (process.node, int(variables["RANK"])) == (place.node, place.rank)
        assert (int(variables["GROUP_RANK"]), int(variables["WORLD_SIZE"])) == (place.node_rank, len(plan.ranks))
        dp, pp, tp = (int(variables[f"MUSTER_{axis}_RANK"]) for axis in ("DP", "PP", "TP"))
        assert plan.mesh.rank(dp, pp, tp) == place.rank
        assert variables["TORCHELASTIC_RESTART_COUNT"] == "1"


def test_the_users_variables_win_over_defaults():
    (process,) = started(Program(("train", "{tp}"), {"OMP_NUM_THREADS": "9"}), plan_on((1,)))
    assert process.environment["OMP_NUM_THREADS"] == "9"
    assert process.arguments == ["train", "{tp}"]  # filled in only with --per-node


def test_per_node_fills_its_placeholders_and_no_other_braces():
    untouched = ['{"a": {"b": 1}}', "{other}", "${tp}", "{{tp}}", "{}", "{ tp }", "{", "{TP}"]
    command = ("serve", "--tp={tp}", "{pp}/{nnodes}/{node_rank}", "{dist_init_addr}", '{"tp":{tp}}', "{headless}")
    program = Program((*command, *untouched), {"HOST_IP": "{node_addr}"}, per_node=True)
    first, second = started(program, plan_on((4, 4), tp=4, pp=2), master="fd00::1")
    assert first.arguments == ["serve", "--tp=4", "2/2/0", "[fd00::1]:4242", '{"tp":4}', *untouched]
    assert second.arguments == ["serve", "--tp=4", "2/2/1", "[fd00::1]:4242", '{"tp":4}', "--headless", *untouched]
    assert second.environment["HOST_IP"] == "10.0.0.2"
    assert second.environment["CUDA_VISIBLE_DEVICES"] == "GPU-10,GPU-11,GPU-12,GPU-13"
    assert "RANK" not in second.environment


@pytest.mark.parametrize(
    ("gpus", "layout", "cause"),
    [
        ((4, 2), {"tp": 2, "pp": 3}, r"unequal numbers of ranks \(4 on n0, 2 on n1\)"),
        ((4, 4), {"tp": 2, "pp": 3, "nnodes": 2}, "neither whole TP groups"),  # SGLang would never start stage 2
    ],
)
def test_a_plan_that_an_engine_cannot_follow(gpus, layout, cause):
    plan = plan_on(gpus, **layout)
    with pytest.raises(PlanError, match=cause):
        check_per_node(Program(("serve", "--tp={tp}"), per_node=True), plan)
    assert "cannot follow" in check_per_node(Program(("other", "{node_rank}"), per_node=True), plan)


@pytest.mark.parametrize("layout", [{"tp": 8}, {"tp": 4, "pp": 2}, {"tp": 2, "pp": 4}])
def test_a_plan_that_an_engine_can_follow(layout):
    assert check_per_node(Program(("serve", "{tp}"), per_node=True), plan_on((4, 4), **layout)) is None


def test_reading_variables():
    assert read_variables(["A=1=2", "B=", "C"], {"C": "here"}) == {"A": "1=2", "B": "", "C": "here"}
    with pytest.raises(ConfigError, match="--env RANK"):
        read_variables(["RANK=3"], {})
    for entry in ("hf_hunter2", "=hunter2", "A B=hunter2"):
        with pytest.raises(ConfigError, match="--env number 2") as refusal:
            read_variables(["A=1", entry], {})
        assert "hunter2" not in str(refusal.value)
