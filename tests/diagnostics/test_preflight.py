"""What the preflight makes of nodes with GPUs. tests/cluster/test_check_env.py runs it on a live cluster."""

import pytest

from muster.diagnostics.preflight import collective_ranks, judge_plan, planned_peers
from muster.diagnostics.rdma import socket_fallback
from muster.diagnostics.report import Gap, NodeReport, Nvidia
from muster.diagnostics.requirements import MUSTER
from muster.topology.mesh import Mesh
from muster.topology.plan import Plan, RankPlan
from tests.diagnostics.machines import GIB, h100, machine, port, problems

DOCKERS_SHM = {"shm_bytes": 64 << 20, "shm_free_bytes": 64 << 20}


def plan(seats="a0 a1 b0 b1", **sizes):
    mesh = Mesh(**sizes or {"tp": 2, "pp": 2})
    ranks = tuple(
        RankPlan(
            rank=rank,
            **mesh.coordinates(rank)._asdict(),
            node=node,
            node_rank=0,
            local_rank=0,
            gpu_id=int(gpu),
            gpu_device=gpu,
            weight_bytes=60 * GIB,
        )
        for rank, (node, gpu) in enumerate(seats.split())
    )
    return Plan(mesh=mesh, device="cuda", ranks=ranks)


def glanced(name, **changes):
    return machine(name, torch=None, **changes)


@pytest.mark.parametrize(
    ("changes", "check", "for_a_program"),
    [
        ({"packages": {"torch": "2.12.0"}}, "versions", "warning"),
        ({"packages": {MUSTER: "9.9"}}, "versions", "error"),
        ({"limits": DOCKERS_SHM}, "shm", "warning"),
        ({"toolchain": {"compiler": None}}, "compiler", "warning"),
        ({"toolchain": {"has_python_h": False}}, "compiler", "warning"),
        ({"software": {"torch_cuda": "14.0"}}, "cuda", "warning"),
        ({"nvidia": {"gpus": (h100(0), h100(1, uncorrected_ecc_errors=1))}}, "gpus", "error"),
    ],
)
def test_what_stops_a_launch_and_what_of_it_stops_any_program(changes, check, for_a_program):
    nodes = [glanced("a"), glanced("b", **changes)]
    assert problems(judge_plan(plan(), nodes, serving=True)) == [("error", "b", check)]
    assert problems(judge_plan(plan(), nodes, serving=False)) == [(for_a_program, "b", check)]


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"limits": {"locked_bytes": 8 << 20}}, "limits"),
        ({"verbs": {"devices": False}}, "infiniband"),
        ({"verbs": {"library": False}}, "infiniband"),
        ({"variables": {"NCCL_IB_DISABLE": "1"}}, "infiniband"),
        ({"infiniband": port("INIT")}, "infiniband"),
    ],
)
def test_what_keeps_nccl_off_infiniband_is_found_where_a_replica_crosses_nodes(changes, check):
    nodes = [glanced("a", infiniband=port("ACTIVE")), glanced("b", **{"infiniband": port("ACTIVE")} | changes)]
    assert problems(judge_plan(plan(), nodes, serving=True)) == [("warning", "b", check)]
    assert problems(judge_plan(plan(tp=2, dp=2), nodes, serving=True)) == []


def test_sockets_between_nodes_are_named():
    assert "TCP sockets on b," in socket_fallback({"a": {"P2P", "NET/IB"}, "b": {"P2P", "NET/Socket"}})
    assert socket_fallback({"a": {"NET/IB/GDRDMA"}, "b": {"NET/IB/GDRDMA"}}) is None
    assert socket_fallback({"a": {"NET/Socket"}}) is None  # ranks that share a GPU


def test_nccl_is_compared_by_the_wheel_that_torch_uses():
    wheels = [{"nvidia-nccl-cu13": "2.28.9", "nvidia-nccl-cu12": "2.21.5"}, {"nvidia-nccl-cu13": "2.29.2"}]
    (finding,) = judge_plan(plan(), [glanced("a", packages=wheels[0]), glanced("b", packages=wheels[1])], serving=True)
    assert finding.message.startswith("NCCL is 2.29.2 here") and finding.message.endswith("2.28.9 on a")


def test_memory_that_was_taken_since_the_plan_stops_it():
    nodes = [glanced("a"), glanced("b", nvidia={"gpus": (h100(0), h100(1, free_bytes=50 * GIB))})]
    *_, finding = judge_plan(plan(), nodes, serving=True)
    assert (finding.level, finding.node) == ("error", "b")
    assert finding.message == "GPU 1 has 50.0 GiB free, and its weights alone take 60.0 GiB"


def test_a_node_that_stops_answering_stops_it():
    nodes = [glanced("a"), NodeReport(name="b", gaps={"node": Gap(kind="hung", reason="did not answer")})]
    assert problems(judge_plan(plan(), nodes, serving=True)) == [("error", "b", "node")]


def test_what_the_plan_does_not_use_stops_nothing():
    gpus = (h100(0), h100(1), h100(2, uncorrected_ecc_errors=5, free_bytes=0))
    node = glanced("a", nvidia={"gpus": gpus}, packages={"sgl-kernel": "0.3.21"}, limits=DOCKERS_SHM)
    assert problems(judge_plan(plan("a0 a1", dp=2), [node], serving=True)) == [("warning", "a", "shm")]


def test_only_the_planned_links_are_tried():
    replicas = plan("a0 b0 c0 d0", dp=2, pp=2)
    assert planned_peers(replicas, serving=True) == {"a": {"b"}, "b": {"a"}, "c": {"d"}, "d": {"c"}}
    assert planned_peers(replicas, serving=False)["a"] == {"b", "c", "d"}


def test_a_programs_collective_runs_on_its_gpus_or_else_over_gloo():
    assert collective_ranks(plan(), [glanced("a"), glanced("b")]) == {"a": ("0", "1"), "b": ("0", "1")}
    logical = [glanced(name, nvidia=Nvidia(absent="no driver")) for name in "ab"]
    assert collective_ranks(plan(), logical) == {"a": (None,), "b": (None,)}
    assert collective_ranks(plan(), [glanced("a"), glanced("b", packages={"torch": None})]) == {}
    assert collective_ranks(plan("a0", tp=1), [glanced("a")]) == {}


def test_a_node_with_a_newer_muster_is_not_told_to_go_back():
    (finding,) = judge_plan(plan(), [glanced("a"), glanced("b", packages={MUSTER: "9.9"})], serving=True)
    assert "muster upgrade" in finding.fix
