"""`muster check-env` on a real GPU. Run with -s to see the reports."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest
import torch

from muster.diagnostics.fabric.collectives import AllReduce
from muster.diagnostics.fabric.session import Session
from muster.diagnostics.reach import InThreads
from muster.diagnostics.report import Report
from tests.support.commands import muster

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

MIB = 2**20
PATIENT = ["--timeout", 60]  # the first import of torch on a fresh machine is slow


def smi(*arguments):
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60, check=True).stdout


def smi_rows(*fields):
    lines = smi(f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits").splitlines()
    return [dict(zip(fields, line.split(", "), strict=True)) for line in lines]


@pytest.fixture(scope="module")
def report():
    done = muster("check-env", "--network", "--json", *PATIENT, timeout=300)
    print(done.stdout, done.stderr)
    return msgspec.json.decode(done.stdout, type=Report)


def test_each_gpu_is_as_nvidia_smi_says(report):
    (node,) = report.nodes
    fields = ["index", "name", "uuid", "pci.bus_id", "compute_cap", "memory.total", "driver_version"]
    rows = smi_rows(*fields, "ecc.mode.current", "ecc.errors.uncorrected.volatile.total", "mig.mode.current")
    print(rows)
    assert len(node.gpus) == len(rows) == len(node.nvidia.matrix)
    for gpu, row in zip(node.gpus, rows, strict=True):
        ours = [gpu.index, gpu.name, gpu.uuid, gpu.bus_id, "{}.{}".format(*gpu.capability)]
        assert list(map(str, ours)) == [row[field] for field in fields[:5]]
        assert gpu.memory_bytes / MIB == pytest.approx(int(row["memory.total"]), abs=1)
        assert node.nvidia.driver == row["driver_version"]
        assert gpu.ecc == {"Enabled": True, "Disabled": False}.get(row["ecc.mode.current"])
        errors = row["ecc.errors.uncorrected.volatile.total"]
        assert gpu.uncorrected_ecc_errors == (int(errors) if errors.isdigit() else None)
        assert (gpu.mig is not None) == (row["mig.mode.current"] == "Enabled")
    assert len(node.visible_gpus) == torch.cuda.device_count()


def test_each_version_stands_under_its_own_label(report):
    (node,) = report.nodes
    assert node.gaps == {}
    assert node.nvidia.cuda == re.search(r"CUDA (?:UMD )?Version: ([\d.]+)", smi())[1]
    assert (node.software.torch_cuda, node.torch.version) == (torch.version.cuda, torch.__version__)
    major, minor, patch = map(int, node.torch.cudnn.split("."))
    assert major * 10_000 + minor * 100 + patch == torch.backends.cudnn.version()
    assert node.torch.nccl_built_for == ".".join(map(str, torch.cuda.nccl.version()[:3]))
    assert f"NCCL version {node.torch.nccl}+".encode() in Path(node.torch.libraries["nccl"]).read_bytes()
    assert Path(node.torch.libraries["cuda"]).exists()
    if shutil.which("nvcc"):
        said = subprocess.run([node.toolkit.nvcc_path, "--version"], capture_output=True, text=True, timeout=60)
        assert f"V{node.toolkit.nvcc}\n" in said.stdout


def test_a_healthy_gpu_gives_no_error(report):
    assert report.nodes[0].backends["triton"] is None
    # A test machine need not have the packages that only serving takes.
    assert [each for each in report.findings if each.level == "error" and each.check != "packages"] == []
    assert {"cuda", "compiler", "matmul", "collective"} <= {
        each.check for each in report.findings if each.level == "ok"
    }


def test_network_sums_over_nccl_and_multiplies_on_each_gpu(report):
    (collective,) = report.network.collectives
    assert (collective.backend, collective.ranks, collective.error) == ("nccl", torch.cuda.device_count(), None)
    assert collective.transports
    assert len(report.network.matmuls) == collective.ranks
    assert all(matmul.error is None and matmul.tflops > 0 for matmul in report.network.matmuls)


def test_two_nodes_sum_over_sockets_and_say_so(monkeypatch):
    """NCCL takes two ranks on one GPU for two hosts if each has its own NCCL_HOSTID."""
    monkeypatch.setattr("muster.cluster.environment._LOCAL_ENDINGS", ())  # which keeps that from travelling
    nodes, device = ("a", "b"), os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    shared = {"NCCL_IB_DISABLE": "1", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
    environments = {node: shared | {"NCCL_HOSTID": node} for node in nodes}
    with Session(InThreads(), dict.fromkeys(nodes), None, environments) as session:
        session.await_peers(30)
        print(session.await_testers(nodes, 120))
        all_reduce = AllReduce(session, dict.fromkeys(nodes, (device,)), timeout_s=15)
        findings = list(all_reduce.run(measure=True))
        (compared,) = session.run_tasks([nodes], dict.fromkeys(nodes, (device,)), 120, compare=True)["a"]
    print(*findings, *all_reduce.collectives, *all_reduce.matmuls, sep="\n")
    assert {finding.level for finding in findings} == {"ok"}
    (collective,) = all_reduce.collectives
    assert (collective.ranks, collective.transports) == (2, ("NET/Socket",))
    assert collective.gbyte_per_s > 0
    assert {name for name, _, us in compared.times if us > 0} >= {"NCCL", "one-shot", "two-shot"}, compared


def test_another_process_on_the_gpu_is_reported():
    held = torch.empty(4096 * MIB, dtype=torch.uint8, device="cuda")
    try:
        done = muster("check-env", "--network", *PATIENT, env={"COLUMNS": "120"}, timeout=300)
    finally:
        del held
        torch.cuda.empty_cache()
    print(done.stdout, done.stderr)
    assert smi_rows("uuid")[0]["uuid"] in done.stdout
    assert float(re.search(r"in use by others: GPU \d+ \(([\d.]+) GiB", done.stdout)[1]) >= 4
