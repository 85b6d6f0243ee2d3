"""Each reading of a machine: this one, a fake NVML's, and trees of files as the kernel lays them out."""

import os
import subprocess
import sys

import pynvml
import pytest

from muster.diagnostics.examine import glance
from muster.diagnostics.probes import host, installed, nvml, runtime
from muster.diagnostics.report import GpuUser, Toolchain
from muster.diagnostics.rules import judge
from tests.support.fake_nvml import GIB, SWITCH_LINKS, gpu_uuid, mig_uuid
from tests.support.needs import need_program
from tests.support.nvml_health import WatchedGpu, install


@pytest.fixture(autouse=True)
def _all_gpus_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_gpus_on_a_switch(monkeypatch):
    busy = WatchedGpu(used_bytes=30 * GIB, processes=((41, 29 * GIB), (42, None)))
    fake = install(monkeypatch, [WatchedGpu(), busy], switched=True, driver="570.86.15", cuda=12080)
    found = nvml.nvidia()
    assert (found.driver, found.cuda, fake.open_count) == ("570.86.15", "12.8", 0)
    assert found.matrix == (("X", f"NV{SWITCH_LINKS}"), (f"NV{SWITCH_LINKS}", "X"))
    gpu = found.gpus[1]
    assert (gpu.uuid, gpu.capability, gpu.memory_bytes, gpu.free_bytes) == (gpu_uuid(1), (9, 0), 80 * GIB, 50 * GIB)
    assert (gpu.ecc, gpu.uncorrected_ecc_errors, gpu.compute_mode, gpu.mig) == (True, 0, "default", None)
    assert gpu.users == (GpuUser(pid=41, memory_bytes=29 * GIB), GpuUser(pid=42, memory_bytes=None))


def test_bridged_pairs_and_pcie_paths(monkeypatch):
    gpus = [WatchedGpu(), WatchedGpu(), WatchedGpu(), WatchedGpu(pci_switch=1), WatchedGpu(socket=1, ecc=None)]
    install(monkeypatch, gpus, bridges=[(0, 1), (0, 1)])
    found = nvml.nvidia()
    assert found.matrix[0] == ("X", "NV2", "PIX", "PHB", "SYS")
    assert (found.gpus[4].ecc, found.gpus[4].uncorrected_ecc_errors) == (None, None)


def test_both_numbers_of_a_gpu_that_the_variable_renumbers(monkeypatch):
    install(monkeypatch, [WatchedGpu() for _ in range(8)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    gpus = nvml.nvidia().gpus
    assert (gpus[6].device, gpus[6].local_index, gpus[0].device) == ("6", 2, None)


def test_mig_instances(monkeypatch):
    install(monkeypatch, [WatchedGpu(mig_bytes=(10 * GIB, 40 * GIB)), WatchedGpu()], switched=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mig_uuid(0, 1))
    node = glance("a", ["nvidia"])
    parts = [(part.uuid, part.memory_bytes, part.device) for part in node.gpus[0].mig]
    assert parts == [(mig_uuid(0, 0), 10 * GIB, None), (mig_uuid(0, 1), 40 * GIB, mig_uuid(0, 1))]
    assert (node.gpus[0].memory_bytes, node.nvidia.matrix[0][1]) == (None, "PIX")
    assert [finding.level for finding in judge(node)] == ["ok"]


@pytest.mark.parametrize(
    ("gpu", "level", "said"),
    [
        (WatchedGpu(lost=True), "error", "GPU 1 cannot be reached: GPU is lost"),
        (WatchedGpu(ecc_errors=2), "error", "GPU 1 has had 2 uncorrectable ECC errors"),
        (WatchedGpu(remap=(0, 1)), "error", "GPU 1 has no spare rows"),
        (WatchedGpu(remap=(1, 0)), "warning", "GPU 1 has faulty memory"),
        (WatchedGpu(compute_mode=pynvml.NVML_COMPUTEMODE_PROHIBITED), "error", "GPU 1 is set to refuse"),
        (WatchedGpu(links_down=1), "warning", "GPU 1 has 3 active NVLinks"),
        (WatchedGpu(used_bytes=9 * GIB), "warning", "in use by others: GPU 1 (9.0 GiB)"),
    ],
)
def test_a_gpus_trouble_is_pinned_on_it(monkeypatch, gpu, level, said):
    install(monkeypatch, [WatchedGpu(), gpu], switched=True)
    (finding,) = judge(glance("a", ["nvidia"]))
    assert finding.level == level and finding.message.startswith(said) and finding.fix


def test_no_driver_is_a_fact_but_a_broken_one_is_an_error(monkeypatch):
    install(monkeypatch, [], driver=None)
    assert nvml.nvidia().absent == "no NVIDIA driver is installed"

    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    (finding,) = judge(glance("a", ["nvidia"]))
    assert finding.level == "error" and "mismatch" in finding.message.lower()


def test_a_virtual_machine_with_infiniband(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    port = "sys/class/infiniband/mlx5_0/ports/1"
    files = {
        "proc/cpuinfo": "model name\t: Xeon 8480\nflags\t\t: fpu hypervisor avx\n",
        "sys/class/dmi/id/sys_vendor": "QEMU\n",
        "sys/devices/system/node/node0/cpulist": "",
        "sys/devices/system/node/node1/cpulist": "",
        "run/.containerenv": "",
        f"{port}/state": "4: ACTIVE\n",
        f"{port}/rate": "400 Gb/sec (4X NDR)\n",
        f"{port}/link_layer": "InfiniBand\n",
    }
    write(tmp_path, files)
    system, (found,) = host.system(tmp_path), host.infiniband(tmp_path)
    assert (system.cpu, system.hypervisor, system.container, system.numa_nodes) == ("Xeon 8480", "QEMU", "Podman", 2)
    assert (found.name, found.state, found.rate) == ("mlx5_0:1", "ACTIVE", "400 Gb/sec (4X NDR)")
    assert host.system(tmp_path / "bare").hypervisor is None


def test_limits_are_as_the_shell_says():
    script = "ulimit -Hn; ulimit -l; df -B1 --output=size /dev/shm | tail -1"
    files, locked_kib, shm = subprocess.check_output([need_program("bash"), "-c", script], text=True).split()
    limits = host.limits()
    assert (limits.open_files, limits.shm_bytes) == (int(files), int(shm))
    assert limits.locked_bytes == (None if locked_kib == "unlimited" else int(locked_kib) * 1024)


def test_packages_are_found_by_distribution_name_and_not_imported(tmp_path, monkeypatch):
    files = {
        "sglang_kernel-0.4.3.dist-info/METADATA": "Name: sglang-kernel\nVersion: 0.4.3\n\nRequires torch == 2.11.0\n",
        "sgl_kernel/__init__.py": "raise SystemExit",
        "flashinfer_python-0.7.8.dist-info/METADATA": "Version: 0.7.8\nRequires-Dist: torch>=2.9\n"
        "Requires-Dist: triton==1; extra == 'never'\nRequires-Dist: not a requirement\n",
        "torch-2.12.0.dist-info/METADATA": "Name: torch\nVersion: 2.12.0\n",
        "torch/__init__.py": "raise SystemExit",
        "torch/version.py": "cuda: Optional[str] = '12.8'\n",
        "ray-1.0.dist-info/RECORD": "",  # what an interrupted install leaves
    }
    write(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    found = installed.software()
    assert (found.torch_cuda, found.packages["torch"].path) == ("12.8", str(tmp_path))
    assert found.packages["sglang-kernel"].needs == {"torch": "==2.11.*"}
    assert found.packages["flashinfer-python"].needs == {"torch": ">=2.9"}
    assert found.packages["ray"].path != str(tmp_path) and "pyzmq" in found.packages
    assert not {"sgl_kernel", "torch"} & sys.modules.keys()


def test_nvcc_is_the_one_in_cuda_home(tmp_path, monkeypatch):
    write(tmp_path, {"bin/nvcc": "#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'"})
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert installed.toolkit().nvcc is None
    (tmp_path / "bin/nvcc").chmod(0o755)
    assert (installed.toolkit().nvcc, installed.toolkit().cuda_home) == ("12.4.131", os.environ["CUDA_HOME"])


def test_the_nccl_that_is_loaded_is_asked_for_its_version(tmp_path):
    library = tmp_path / "my libs" / "libnccl.so.2.27.3"
    library.parent.mkdir()
    source = "int ncclGetVersion(int *version) { *version = 22703; return 0; }"
    subprocess.run([need_program("cc"), "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True)
    maps = subprocess.check_output(["cat", "/proc/self/maps"], text=True)
    maps += f"7f00-7f01 r-xp 00000000 08:01 12    {library}\n7f01-7f02 r-xp 00000000 08:01 13    /lib/libnccl-net.so\n"
    assert runtime.loaded_libraries(maps) == {"nccl": str(library)}
    assert runtime._nccl_version(str(library)) == "2.27.3"


def test_the_toolchain_is_the_one_that_triton_would_use(tmp_path, monkeypatch):
    (clang := tmp_path / "clang").touch(0o755)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    assert installed.toolchain() == Toolchain(compiler=str(clang), python_headers=str(tmp_path), has_python_h=False)
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CC", "absent")
    assert installed.toolchain() == Toolchain(compiler=None, python_headers=str(tmp_path), has_python_h=True)


def test_a_container_sees_ports_that_it_has_no_device_for(tmp_path):
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    assert not host.verbs(tmp_path).devices
    (tmp_path / "dev/infiniband/uverbs0").touch()
    assert host.verbs(tmp_path).devices
