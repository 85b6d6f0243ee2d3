"""Links and collectives between nodes that are all this machine, and NCCL's answers as its logs give them."""

import contextlib

import pytest
import torch

from muster.diagnostics.check import build_report
from muster.diagnostics.fabric import tcp, tester
from muster.diagnostics.fabric.collectives import AllReduce
from muster.diagnostics.fabric.session import Session
from muster.diagnostics.fabric.task import DONE, GPU_STAGES, RankResult
from muster.diagnostics.fabric.whole import survey_network
from muster.diagnostics.markdown import report_markdown
from muster.diagnostics.reach import InThreads
from muster.diagnostics.report import InfinibandPort, Nvidia
from muster.system.nccl import nccl_complaint, nccl_transports
from muster.system.network import LOOPBACK, Address
from tests.diagnostics.machines import GIB, h100, machine, problems

# Loaded by a tester at its start. What it does to the node's all-reduce is read from a file before each.
SABOTAGE = """
import os, pathlib, time, torch.distributed as dist
sound = dist.all_reduce
def all_reduce(tensor):
    fault = pathlib.Path(os.environ["FAULT"]).read_text()
    if fault == "hang" and dist.get_world_size() > 1:
        time.sleep(60)
    if fault == "crash":
        os.abort()
    tensor[7] += fault == "flip"
    sound(tensor)
dist.all_reduce = all_reduce
"""


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fabric")
    (folder / "sitecustomize.py").write_text(SABOTAGE)
    environments = {"a": {}, "b": {"PYTHONPATH": str(folder), "FAULT": str(folder / "fault")}, "c": {}}
    with Session(InThreads(), dict.fromkeys("abc"), None, environments) as session:
        session.await_peers(60)
        assert all(isinstance(store, Address) for store in session.await_testers("abc", 120).values())
        yield session, folder / "fault"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("flip", "on b alone: while summing: ArithmeticError: 1 of 65,536 sums are wrong"),
        ("crash", "on b alone: while summing: crashed (Aborted)"),
        ("hang", "whenever b takes part"),
    ],
)
def test_a_real_collective_that_fails_is_pinned_on_its_node(three_nodes, fault, said):
    session, file = three_nodes
    file.write_text(fault)
    all_reduce = AllReduce(session, dict.fromkeys("abc", (None,)), timeout_s=4 if fault == "hang" else 40)
    (finding,) = all_reduce.run(measure=False)
    assert (finding.level, finding.node) == ("error", "b") and said in finding.message


def test_the_nodes_sum_rightly_once_the_fault_is_gone(three_nodes):
    session, file = three_nodes
    file.write_text("")
    all_reduce = AllReduce(session, {"a": (None, None), "b": (None,), "c": (None,)}, timeout_s=40)
    assert [finding.message for finding in all_reduce.run(measure=True)] == [
        "4 ranks on 3 nodes summed rightly over gloo"
    ]
    assert all_reduce.collectives[0].gbyte_per_s > 0


def test_a_responder_serves_only_its_own_test_and_stops_when_closed():
    with contextlib.closing(tcp.Responder(LOOPBACK, b"ours")) as responder:
        targets = {"b": responder.address}
        assert tcp.try_links("a", targets, b"ours")[0].error is None
        assert tcp.try_links("a", targets, b"else")[0].error is not None
    assert "refused" in tcp.try_links("a", targets, b"ours")[0].error


def test_one_wrong_entry_of_a_product_is_caught(monkeypatch):
    monkeypatch.setattr(tester, "_seconds_each", lambda *_: 1e-6)
    assert tester.matmul_tflops(torch.device("cpu"), 300) == 54  # 2 x 300**3 operations

    def faulty(left, right):
        product = left @ right
        product[3, 5] += 1
        return product

    monkeypatch.setattr(torch, "matmul", faulty)
    with pytest.raises(ArithmeticError, match="1 of 300 rows"):
        tester.matmul_tflops(torch.device("cpu"), 300)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["Using network IB", "Channel 00/0 : 1[1] -> 0[0] via P2P/CUMEM/read"], ("P2P",)),
        (["Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/3/GDRDMA", "0 -> 1 via SHM/direct"], ("NET/IB/GDRDMA", "SHM")),
        (["Channel 01/0 : 1[0] -> 0[0] [receive] via NET/Socket/0"], ("NET/Socket",)),
        (["Channel 01/0 : 1[0] -> 0[0] [send] via NET/AWS Libfabric/2/GDRDMA"], ("NET/AWS Libfabric/GDRDMA",)),
        (["Assigned NET plugin Socket to comm", "Using network Socket"], ("NET/Socket",)),
    ],
)
def test_nccls_transport_is_read_from_its_log(lines, expected):
    log = "".join(f"host:7:9 [0] NCCL INFO {line}\n" for line in lines)
    assert (nccl_transports(log), nccl_complaint(log)) == (expected, None)
    assert nccl_complaint(log + "\nshm.cc:88 NCCL WARN No space left\n") == "No space left"


class GpuSession:
    """Stands for nodes with GPUs: `answer(node, device)` is each rank's result, and `compared` a node's second."""

    def __init__(self, nodes, answer, compared):
        self.nodes, self.lost, self._answer, self._compared = nodes, {}, answer, compared
        self.addresses = dict.fromkeys(nodes, Address(LOOPBACK, 1))

    def await_testers(self, nodes, timeout_s):
        return {node: self.addresses[node] for node in nodes}

    def try_links(self, targets):
        return []

    measure_links = try_links

    def run_tasks(self, groups, devices, timeout_s, measure=False, compare=False):
        if compare:
            return {node: [self._compared.get(node, RankResult(stage=DONE))] for (node,) in groups}
        return {node: [self._answer(node, device) for device in devices[node]] for group in groups for node in group}


def survey(nodes, answer, **compared):
    return survey_network(GpuSession([node.name for node in nodes], answer, compared), nodes, 20, all_pairs=False)


def test_each_node_times_its_all_reduces_or_says_why_not(three_nodes):
    three_nodes[1].write_text("")
    on_cpus = three_nodes[0].run_tasks([("a",)], {"a": (None, None)}, 40, compare=True)["a"][0]
    network, findings = survey(
        [machine(name) for name in "abc"],
        lambda node, device: RankResult(stage=DONE, tflops=700),
        a=RankResult(stage=DONE, times=[("NCCL", 16384, 21.0), ("one-shot", 16384, 7.2), ("NCCL", 65536, 23.0)]),
        b=on_cpus,
        c=RankResult(stage="comparing all-reduces", error="no end after 60 s"),
    )
    assert problems(findings) == [("warning", "c", "symmetric")]
    assert "all-reduces will stay with NCCL: the ranks have no GPUs" in [finding.message for finding in findings]
    markdown = report_markdown(build_report([machine("a")], network)).replace("`", "")
    assert "| a | NCCL | 21 | 23 |" in markdown and "| a | one-shot | 7 |  |" in markdown


def test_infiniband_that_is_up_but_unused_and_a_slow_gpu_are_warned_of():
    def answer(node, device):
        return RankResult(stage=DONE, transports=("NET/Socket", "P2P"), tflops=200 if node + device == "a1" else 700)

    ports = (InfinibandPort(name="mlx5_0:1", state="ACTIVE", rate=None, link_layer="InfiniBand"),)
    head = machine("head", nvidia=Nvidia(absent="no driver"))
    network, findings = survey([head, machine("a"), machine("b", infiniband=ports)], answer)
    assert problems(findings) == [("warning", "b", "infiniband"), ("warning", "a", "matmul")]
    (collective,) = network.collectives
    assert (collective.backend, collective.nodes, collective.ranks) == ("nccl", ("a", "b"), 4)


def test_a_gpu_that_miscomputes_is_named_and_a_full_one_is_left_alone():
    def answer(node, device):
        assert (node, device) != ("a", "0")
        if (node, device) == ("b", "1"):
            return RankResult(stage=GPU_STAGES[1], error="2 of 4,096 rows of a product are wrong")
        return RankResult(stage="meeting its peers", error="no end after 60 s", tflops=700)

    _, findings = survey([machine("a", nvidia={"gpus": (h100(0, free_bytes=GIB), h100(1))}), machine("b")], answer)
    assert problems(findings) == [("warning", "a", "collective"), ("error", "b", "matmul")]
    assert findings[-1].message.startswith("GPU 1 failed while multiplying matrices")
