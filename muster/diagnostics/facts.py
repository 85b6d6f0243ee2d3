"""A node's report in words. The same labels serve the terminal, Markdown and every comparison."""

from collections import Counter
from collections.abc import Iterable, Iterator

from muster.configs.wording import GIB, counted, in_units
from muster.diagnostics.report import Gpu, Nic, NodeReport
from muster.diagnostics.requirements import MUSTER, OPTIONAL, REQUIRED

Facts = dict[tuple[str, str], str]  # by section and label

SECTIONS = ("System", "Network", "GPUs", "CUDA", "Packages", "Attention backends", "Variables")
GPU_MODELS = ("GPUs", "models")
UNKNOWN = "unknown"

_SECTION_OF_PART = {
    "system": "System",
    "limits": "System",
    "disks": "System",
    "nics": "Network",
    "infiniband": "Network",
    "verbs": "Network",
    "nvidia": "GPUs",
    "toolchain": "CUDA",
    "toolkit": "CUDA",
    "torch": "CUDA",
    "software": "Packages",
    "backends": "Attention backends",
}
_NOT_INSTALLED = "not installed"
_ALWAYS_LISTED = (MUSTER, *REQUIRED, "triton", "sglang-kernel", "flashinfer-python")


def facts(node: NodeReport) -> Facts:
    """What nodes of one kind have in common, and what stays the same from day to day."""
    sections = (_system, _network, _gpus, _cuda, _packages, _backends, _variables)
    found = {
        (section, label): value for section, read in zip(SECTIONS, sections, strict=True) for label, value in read(node)
    }
    gaps = {
        (_SECTION_OF_PART[part], f"{part} probe"): gap.reason
        for part, gap in node.gaps.items()
        if part in _SECTION_OF_PART
    }
    return found | gaps


def absent(node: NodeReport, section: str) -> str:
    """What to show for a label that another node has in this section, and this one has not."""
    if any(_SECTION_OF_PART.get(part) in (section, None) for part in node.gaps):
        return UNKNOWN
    if section == "CUDA" and node.toolchain is None:  # a report from before that was probed
        return UNKNOWN
    return {"Packages": _NOT_INSTALLED, "Variables": "not set"}.get(section, "none")


def location(node: NodeReport, section: str, label: str) -> str | None:
    """Where a thing is loaded from, which explains a difference but is none itself."""
    libraries = node.torch.libraries if node.torch else {}
    if section == "Packages" and label in node.packages:
        return node.torch.path if label == "torch" and node.torch else node.packages[label].path
    return {
        ("System", "Python"): node.software.executable if node.software else None,
        ("CUDA", "driver"): libraries.get("cuda"),
        ("CUDA", "nvcc"): node.toolkit.nvcc_path if node.toolkit else None,
        ("CUDA", "torch's CUDA"): libraries.get("cudart"),
        ("CUDA", "cuDNN"): libraries.get("cudnn"),
        ("CUDA", "NCCL"): libraries.get("nccl"),
    }.get((section, label))


def nic_text(nic: Nic) -> str:
    speed = f"{nic.speed_mbps / 1000:g} Gbit/s" if nic.speed_mbps else "speed unknown"
    return f"{speed}, MTU {nic.mtu}" if nic.up else "down"


def gpu_model(gpu: Gpu) -> str:
    if gpu.fault:
        return f"unreachable ({gpu.fault})"
    traits = [gpu.name or "GPU"]
    traits += ["capability {}.{}".format(*gpu.capability)] if gpu.capability else []
    traits += [in_units(gpu.memory_bytes)] if gpu.memory_bytes else []
    traits += [] if gpu.ecc is None else [f"ECC {'on' if gpu.ecc else 'off'}"]
    traits += [] if gpu.mig is None else [counted(len(gpu.mig), "MIG instance")]
    return ", ".join(traits)


def tally(texts: Iterable[str]) -> str:
    return "\n".join(f"{count} x {text}" for text, count in Counter(texts).items()) or "none"


def _system(node: NodeReport) -> Iterator[tuple[str, str]]:
    if system := node.system:
        yield "OS", f"{system.os}, kernel {system.kernel}, {system.machine}"
        numa = f", {counted(system.numa_nodes, 'NUMA node')}" if system.numa_nodes else ""
        yield "CPU", f"{system.cpu or 'unknown'}, {counted(system.cpus, 'logical core')}{numa}"
        yield "memory", f"{system.memory_bytes / GIB:,.0f} GiB"  # equal machines differ by a few MiB
        yield "hypervisor", system.hypervisor or "none"
        yield "container", system.container or "none"
    if node.software:
        yield "Python", node.software.python
    if limits := node.limits:
        yield "/dev/shm", in_units(limits.shm_bytes)
        yield "open files", "unlimited" if limits.open_files is None else f"{limits.open_files:,}"
        yield "locked memory", "unlimited" if limits.locked_bytes is None else in_units(limits.locked_bytes)


def _network(node: NodeReport) -> Iterator[tuple[str, str]]:
    if node.nics is not None:
        yield "NICs", tally(nic_text(nic) for nic in node.nics if nic.up)
    if node.infiniband is not None:
        ports = [f"{port.name} {port.state}, {port.rate}, {port.link_layer}" for port in node.infiniband]
        yield "InfiniBand", "\n".join(ports) or "none"


def _gpus(node: NodeReport) -> Iterator[tuple[str, str]]:
    if nvidia := node.nvidia:
        yield GPU_MODELS[1], f"none: {nvidia.absent}" if nvidia.absent else tally(map(gpu_model, nvidia.gpus))
        if len(nvidia.matrix) > 1:
            rows = [["", *map(str, range(len(nvidia.matrix)))]]
            rows += [[str(index), *row] for index, row in enumerate(nvidia.matrix)]
            yield "connections", "\n".join(" ".join(f"{cell:<4}" for cell in row).rstrip() for row in rows)


def _cuda(node: NodeReport) -> Iterator[tuple[str, str]]:
    if node.nvidia:
        yield "driver", node.nvidia.driver or "none"
        yield "driver's CUDA", node.nvidia.cuda or "none"
    if node.toolkit:
        yield "nvcc", node.toolkit.nvcc or "none"
        yield "CUDA_HOME", node.toolkit.cuda_home or "none"
    if node.toolchain:
        yield "C compiler", node.toolchain.compiler or "none"
        yield "Python.h", "found" if node.toolchain.has_python_h else "none"
    if node.software:
        yield "torch's CUDA", node.software.torch_cuda or "none"
    if node.torch:
        yield "cuDNN", node.torch.cudnn or "none"
        yield "NCCL", node.torch.nccl or "none"


def _packages(node: NodeReport) -> Iterator[tuple[str, str]]:
    if node.software:
        for name in dict.fromkeys((MUSTER, *REQUIRED, *OPTIONAL, *node.packages)):
            if name == "torch" and node.torch:
                yield name, node.torch.version  # what is loaded, whatever the metadata says
            elif name in node.packages:
                yield name, node.packages[name].version
            elif name in _ALWAYS_LISTED:
                yield name, _NOT_INSTALLED


def _backends(node: NodeReport) -> Iterator[tuple[str, str]]:
    for name, reason in (node.backends or {}).items():
        yield name, "can run" if reason is None else f"cannot run: {reason}"


def _variables(node: NodeReport) -> Iterator[tuple[str, str]]:
    for name, value in (node.variables or {}).items():
        yield name, value or "(empty)"
