"""Reports of machines that the tests do not have."""

import msgspec

from muster.diagnostics.report import (
    Disk,
    Gpu,
    InfinibandPort,
    Limits,
    Nic,
    NodeReport,
    Nvidia,
    Package,
    Software,
    System,
    Toolchain,
    Toolkit,
    Torch,
    Verbs,
)
from muster.diagnostics.requirements import MUSTER, REQUIRED
from muster.version import __version__

GIB = 2**30
SITE = "/opt/venv/site-packages"


def h100(index, **changes):
    fields = {"name": "NVIDIA H100", "uuid": f"GPU-{index}", "capability": (9, 0), "ecc": True, "nvlinks": 18}
    fields |= {"device": str(index), "local_index": index, "memory_bytes": 80 * GIB, "free_bytes": 79 * GIB}
    return Gpu(index=index, **fields | changes)


def port(state):
    return (InfinibandPort(name="mlx5_0:1", state=state, rate="400 Gb/sec", link_layer="InfiniBand"),)


def machine(name="a", packages=(), **changes):
    """A healthy node with two GPUs. A change is a whole part or a dict of its fields; a package of None is absent."""
    versions = REQUIRED | {MUSTER: __version__, "torch": "2.11.0+cu130"} | dict(packages)
    installed = {
        key: Package(version=each, path=SITE) if isinstance(each, str) else each for key, each in versions.items()
    }
    node = NodeReport(
        name=name,
        address="10.0.0.1",
        system=System(
            os="Debian 12",
            kernel="6.1.0",
            machine="x86_64",
            cpu="EPYC",
            cpus=64,
            numa_nodes=2,
            memory_bytes=512 * GIB,
            available_bytes=500 * GIB,
            hypervisor=None,
            container="Docker",
        ),
        limits=Limits(shm_bytes=16 * GIB, shm_free_bytes=16 * GIB, open_files=65536, locked_bytes=None),
        disks=(Disk(use="models", path="/models", total_bytes=900 * GIB, free_bytes=800 * GIB),),
        nics=(Nic(name="eth0", up=True, speed_mbps=100_000, mtu=9000, addresses=("10.0.0.1",)),),
        infiniband=(),
        verbs=Verbs(devices=True, library=True),
        toolchain=Toolchain(compiler="/usr/bin/gcc", python_headers="/usr/include/python3.12", has_python_h=True),
        software=Software(
            python="3.12.3",
            executable="/opt/venv/bin/python",
            torch_cuda="13.0",
            packages={key: each for key, each in installed.items() if each},
        ),
        toolkit=Toolkit(cuda_home="/usr/local/cuda", nvcc="13.0.88", nvcc_path="/usr/local/cuda/bin/nvcc"),
        nvidia=Nvidia(driver="580.65.06", cuda="13.0", gpus=(h100(0), h100(1)), matrix=(("X", "NV18"), ("NV18", "X"))),
        torch=Torch(
            version=versions["torch"] or "",
            path=f"{SITE}/torch",
            cudnn="9.19.0",
            nccl="2.28.9",
            nccl_built_for="2.28.9",
            libraries={"nccl": f"{SITE}/nvidia/nccl/lib/libnccl.so.2"},
            architectures=("sm_80", "sm_90"),
        ),
        backends={"torch": None, "triton": None},
        variables={},
    )
    for part, change in changes.items():
        if isinstance(change, dict) and isinstance(getattr(node, part), msgspec.Struct):
            change = msgspec.structs.replace(getattr(node, part), **change)
        node = msgspec.structs.replace(node, **{part: change})
    return node


def problems(findings):
    return [(each.level, each.node, each.check) for each in findings if each.level != "ok"]
