import os
import subprocess
import sys

import pytest

from muster.errors import PlanError
from muster.topology.numa import numa_node_of
from muster.topology.probe import available_memory, local_node
from tests.support.fake_nvml import GIB, FakeGpu, bus_id, gpu_uuid, install, mig_uuid
from tests.support.planning import plan


@pytest.fixture(autouse=True)
def _all_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_no_nvml_means_no_gpus(monkeypatch):
    install(monkeypatch, [FakeGpu()], driver=None)
    node = local_node("0")
    assert node.gpus == () and node.memory_bytes > 0 and node.cpus > 0


def test_a_plan_gives_both_the_local_index_and_the_physical_gpu(monkeypatch):
    nvml = install(monkeypatch, [FakeGpu(used_bytes=index * GIB) for index in range(8)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    node = local_node()
    assert (node.gpus[2].uuid, node.gpus[2].free_bytes) == (gpu_uuid(6), 74 * GIB)
    (rank,) = plan([node], base_gpu_id=2).ranks
    assert (rank.gpu_id, rank.gpu_device) == (2, "6")
    assert nvml.open_count == 0


def test_a_live_gpus_capability_decides_the_weight_format(monkeypatch):
    install(monkeypatch, [FakeGpu(capability=(8, 0))] * 8)
    with pytest.raises(PlanError, match="no FP8 matmul"):
        plan([local_node()], "deepseek-v3.2", tp=8)
    assert plan([local_node()], "demo").ranks[0].attention_backends == ("triton", "torch")


@pytest.mark.parametrize(
    ("visible", "devices"),
    [
        (None, ["0", "1", "2"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2, 0", ["2", "0"]),
        ("0,7,1", ["0"]),
        ("1,1", []),
        (f"{gpu_uuid(2)},{gpu_uuid(0)[:12]}", [gpu_uuid(2), gpu_uuid(0)[:12]]),
        ("GPU-0000", []),
        (f"MIG-{gpu_uuid(0)}/1/0", [f"MIG-{gpu_uuid(0)}/1/0"]),
    ],
)
def test_visible_devices(monkeypatch, visible, devices):
    install(monkeypatch, [FakeGpu()] * 3)
    assert [(gpu.id, gpu.device) for gpu in local_node(visible).gpus] == list(enumerate(devices))


def test_a_mig_instance_has_its_own_memory_and_no_nvlink(monkeypatch):
    install(monkeypatch, [FakeGpu(mig_bytes=(10 * GIB, 40 * GIB)), FakeGpu(), FakeGpu()], switched=True)
    (gpu,) = local_node(mig_uuid(0, 1)).gpus
    assert (gpu.device, gpu.memory_bytes, gpu.nvlink_group) == (mig_uuid(0, 1), 40 * GIB, None)


@pytest.mark.parametrize(
    ("links", "groups"),
    [
        ({}, [None] * 5),
        ({"switched": True}, [0] * 5),
        ({"bridges": [(0, 2), (1, 3)]}, [0, 1, 0, 1, None]),
        ({"bridges": [(0, 4), (1, 3), (3, 4)]}, [0, 0, None, 0, 0]),
    ],
)
def test_nvlink_groups(monkeypatch, links, groups):
    install(monkeypatch, [FakeGpu()] * 5, **links)
    assert [gpu.nvlink_group for gpu in local_node().gpus] == groups


def test_a_lost_gpu_is_left_out(monkeypatch):
    install(monkeypatch, [FakeGpu(), FakeGpu(lost=True), FakeGpu()])
    assert [gpu.device for gpu in local_node().gpus] == ["0", "2"]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_a_containers_memory_limit_counts(tmp_path):
    write(tmp_path / "memory.stat", "anon 300\nfile 500\nshmem 100\n")
    write(tmp_path / "memory.max", "1000\n")
    assert available_memory(tmp_path) == 600
    write(tmp_path / "memory.max", "max\n")
    assert available_memory(tmp_path) > 1000


@pytest.mark.parametrize(
    ("line", "job", "limit", "stat"),
    [
        ("0::/slurm/job/step", "slurm/job", "memory.max", "anon 300\nfile 500\nshmem 100\n"),
        ("4:memory:/slurm/job/step", "memory/slurm/job", "memory.limit_in_bytes", "total_rss 400\ntotal_cache 9\n"),
    ],
)
def test_so_does_the_limit_of_a_job_around_this_process(tmp_path, line, job, limit, stat):
    write(tmp_path / "own", f"5:cpu,cpuacct:/other\n{line}\n")
    write(tmp_path / job / "memory.stat", stat)
    write(tmp_path / job / limit, "1000\n")
    assert available_memory(tmp_path, tmp_path / "own") == 600


def test_numa_node_of_a_gpu(tmp_path):
    write(tmp_path / "bus/pci/devices/0000:1a:00.0/numa_node", "1\n")
    write(tmp_path / "bus/pci/devices/0000:1b:00.0/numa_node", "-1\n")
    assert [numa_node_of(bus_id(index), tmp_path) for index in range(3)] == [1, None, None]


def test_binding_confines_every_thread_to_allowed_cpus(tmp_path):
    allowed = sorted(os.sched_getaffinity(0))
    write(tmp_path / "devices/system/node/node0/cpulist", "9000-9003\n")
    write(tmp_path / "devices/system/node/node1/cpulist", f"{allowed[-1]},9000-9003\n")
    program = """
import os, pathlib, sys, threading
from muster.topology.numa import bind_to_numa
other = threading.Thread(target=threading.Event().wait, daemon=True)
other.start()
for numa_node in (0, 7, 1):
    bind_to_numa(numa_node, pathlib.Path(sys.argv[1]))
    print(sorted(os.sched_getaffinity(0) | os.sched_getaffinity(other.native_id)))
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True, timeout=60)
    assert printed.splitlines() == [str(allowed), str(allowed), str(allowed[-1:])]
