"""What is found wrong with one node, and with nodes that differ."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from muster.diagnostics.check import build_report
from muster.diagnostics.report import Disk, Gap, Nic, Nvidia, Package
from muster.diagnostics.requirements import MUSTER, REQUIRED
from tests.diagnostics.machines import GIB, SITE, h100, machine, port, problems

MIB = 2**20
DOCKERS_SHM = {"shm_bytes": 64 * MIB, "shm_free_bytes": 64 * MIB}
NO_CUDA = {"cuda_error": "Error 802: system not yet initialized", "architectures": ()}
OLD_DRIVER = {"driver": "550.54.15", "cuda": "12.4"}


def test_the_oldest_versions_are_the_ones_that_muster_declares():
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = {
        canonicalize_name(each.name): next(bound.version for bound in each.specifier if bound.operator == ">=")
        for each in map(Requirement, declared)
    }
    assert oldest == REQUIRED


@pytest.mark.parametrize(
    "node",
    [
        machine(),
        machine(packages={"nvidia-ml-py": None, "pynvml": "11.5.0"}),
        machine(packages={"torch": "2.11.0a0+git1234", "sglang-kernel": "0.4.2.post2", "ray": "custom"}),
        machine(nvidia={"cuda": "12.2"}, software={"torch_cuda": "12.8"}, toolkit={"nvcc": "12.4.131"}),
        machine(nvidia=OLD_DRIVER),  # torch runs on it, so a forward-compatibility package is at work
        machine(nvidia={"gpus": (h100(0, capability=(8, 9)),)}),
        machine(nvidia={"gpus": (h100(0, capability=(12, 0)),)}, torch={"architectures": ("sm_90", "compute_90")}),
        machine(infiniband=port("ACTIVE") + port("DOWN")),
    ],
)
def test_a_sound_node_has_only_ok_findings(node):
    report = build_report([node])
    assert problems(report.findings) == [] and report.ok
    assert {"packages", "gpus", "cuda", "shm", "limits", "disk"} <= {each.check for each in report.findings}


@pytest.mark.parametrize(
    ("changes", "level", "said", "fix"),
    [
        ({"packages": {"pyzmq": None}}, "error", "pyzmq is not installed", "pip install 'pyzmq>=26'"),
        ({"packages": {"ray": "2.9.0"}}, "error", "ray 2.9.0 is older than 2.61", "pip install"),
        ({"packages": {"sgl-kernel": "0.3.21"}}, "error", "built for torch==2.9.*, not 2.11.0+cu130", "uninstall"),
        (
            {"packages": {"sglang-kernel": Package(version="0.4.10", path=SITE, needs={"torch": "==2.14.1"})}},
            "error",
            "sglang-kernel 0.4.10 is built for torch==2.14.1",
            "built for this torch",
        ),
        ({"packages": {"nvidia-nccl-cu12": "2.27", "nvidia-nccl-cu13": "2.28"}}, "warning", "overwrite", "uninstall"),
        ({"nvidia": OLD_DRIVER, "torch": NO_CUDA}, "error", "up to 12.4, and torch is built for 13.0", "580 or later"),
        ({"torch": NO_CUDA}, "error", "Error 802", "fabricmanager"),
        ({"software": {"torch_cuda": None}, "torch": {"architectures": ()}}, "error", "without CUDA", "CUDA build"),
        ({"nvidia": {"gpus": (h100(0, capability=(10, 0)),)}}, "error", "no code for capability 10.0", "this GPU"),
        ({"toolkit": {"nvcc": "12.4.131"}}, "warning", "nvcc is 12.4.131 and torch's CUDA is 13.0", "CUDA_HOME"),
        ({"torch": {"nccl": "2.21.5", "libraries": {"nccl": "/old/libnccl.so"}}}, "warning", "from /old/", "LD_"),
        ({"limits": DOCKERS_SHM}, "error", "64.0 MiB free of 64.0 MiB", "--shm-size"),
        ({"limits": DOCKERS_SHM, "nvidia": {"gpus": (h100(0),)}}, "warning", "/dev/shm", "--shm-size"),
        ({"limits": DOCKERS_SHM, "variables": {"NCCL_SHM_DISABLE": "1"}}, "warning", "/dev/shm", "--shm-size"),
        ({"limits": {"shm_free_bytes": MIB}}, "error", "1.0 MiB free of 16.0 GiB", "remove what fills it"),
        ({"limits": {"open_files": 1024}}, "warning", "only 1,024 files", "ulimit -n"),
        ({"limits": {"locked_bytes": 65536}, "infiniband": port("ACTIVE")}, "warning", "64.0 KiB", "memlock=-1"),
        ({"toolchain": {"compiler": None}}, "error", "neither gcc nor clang is on the PATH", "install gcc"),
        ({"toolchain": {"compiler": None}, "variables": {"CC": "icc"}}, "error", "CC=icc is no program", "point CC"),
        ({"toolchain": {"has_python_h": False}}, "error", "Python.h, which is not in /usr/include", "python3-dev"),
        ({"infiniband": port("ACTIVE"), "verbs": {"devices": False}}, "warning", "will use sockets", "--device"),
        ({"infiniband": port("ACTIVE"), "verbs": {"library": False}}, "warning", "will use sockets", "rdma-core"),
        ({"infiniband": port("INIT")}, "warning", "no subnet manager", "opensm"),
        ({"infiniband": port("ACTIVE"), "variables": {"NCCL_IB_DISABLE": "1"}}, "warning", "is up", "unset"),
        ({"disks": (Disk(use="models", path="/m", total_bytes=GIB, free_bytes=GIB),)}, "warning", "/m has", "HF_HOME"),
        ({"ray_gpus": 4}, "warning", "Ray counts 4 GPUs, and the driver shows 2", "--num-gpus"),
        (
            {"nvidia": {"gpus": (h100(0, device=None),)}, "variables": {"CUDA_VISIBLE_DEVICES": ""}},
            "warning",
            "hides every GPU",
            "unset",
        ),
        ({"gaps": {"torch": Gap(kind="slow", reason="still at work")}}, "warning", "no reading of torch", "--timeout"),
        ({"gaps": {"nvidia": Gap(kind="slow", reason="still at work")}}, "error", "of nvidia", "nvidia-smi"),
    ],
)
def test_each_fault_gives_one_finding_with_its_fix(changes, level, said, fix):
    report = build_report([machine(**changes)])
    (finding,) = (each for each in report.findings if each.level != "ok")
    assert (finding.level, finding.node, report.ok) == (level, "a", level != "error")
    assert said in finding.message and fix in finding.fix


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    ("changes", "level", "said"),
    [
        ({"torch": {"nccl": "2.29.2", "libraries": {"nccl": "/x/libnccl.so"}}}, "error", "2.29.2 here (/x/libnccl.so)"),
        ({"torch": {"version": "2.12.0", "path": "/home/torch"}}, "error", "torch is 2.12.0 here (/home/torch)"),
        ({"packages": {MUSTER: "9.9"}}, "error", f"{MUSTER} is 9.9 here ({SITE})"),
        ({"software": {"python": "3.11.9"}}, "error", "Python is 3.11 here"),
        ({"nvidia": {"driver": "590.44"}}, "warning", "the driver is 590.44 here, and 580.65.06"),
        (
            {"nics": (Nic(name="e", up=True, speed_mbps=1, mtu=1500, addresses=("10.0.0.1",)),)},
            "warning",
            "MTU is 1500",
        ),
    ],
)
def test_the_odd_node_out_is_named_wherever_it_stands(place, changes, level, said):
    nodes = [machine("a"), machine("b")]
    nodes.insert(place, machine("odd", **changes))
    findings = build_report(nodes).findings
    assert problems(findings) == [(level, "odd", "versions")]
    assert said in findings[0].message and findings[0].message.endswith("on a, b")


def test_a_head_without_gpus_may_have_the_cpu_build_of_torch():
    head = machine(
        "head",
        packages={"torch": "2.11.0+cpu"},
        nvidia=Nvidia(absent="no driver"),
        software={"torch_cuda": None, "python": "3.12.9"},
        torch={"nccl": None, "architectures": ()},
    )
    assert problems(build_report([head, machine("a"), machine("b")]).findings) == []
    assert problems(build_report([head]).findings) == [("warning", "head", "gpus")]
