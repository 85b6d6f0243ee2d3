"""Judging the nodes by each other: what must be the same on all, and which node is the odd one out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from muster.configs.wording import listed
from muster.diagnostics.report import Finding, NodeReport, error, warning
from muster.diagnostics.requirements import KERNELS, MUSTER

# Ranks exchange messages and collectives through these, so a difference breaks a launch.
_ESSENTIAL = (MUSTER, "Python", "ray", "torch", "NCCL")
# These change what a rank computes, or how fast.
_ADVISED = ("triton", "transformers", "pyzmq", "msgspec", "safetensors", *KERNELS)


class _Version(NamedTuple):
    number: str
    path: str | None = None


def by_value(values: Mapping[str, str]) -> list[tuple[str, list[str]]]:
    """Each value with the nodes that have it, the commonest first. In a tie, the first node's leads."""
    groups: dict[str, list[str]] = defaultdict(list)
    for node, value in values.items():
        groups[value].append(node)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def check_agreement(nodes: Sequence[NodeReport]) -> Iterator[Finding]:
    """A node that lacks a thing altogether, as a head lacks a driver, takes no part in its comparison."""
    versions = {node.name: _versions(node) for node in nodes}
    for what in dict.fromkeys(what for found in versions.values() for what in found):
        having = {name: found[what] for name, found in versions.items() if what in found}
        (usual, usual_nodes), *others = by_value({name: version.number for name, version in having.items()})
        for name in (name for _, names in others for name in names):
            number, path = having[name]
            where = f" ({path})" if path else ""
            message = f"{what} is {number} here{where}, and {usual} on {listed(usual_nodes)}"
            yield (error if what in _ESSENTIAL else warning)(name, "versions", message, _fix(what, usual))


def _versions(node: NodeReport) -> dict[str, _Version]:
    found = {
        name: _Version(package.version.partition("+")[0], package.path)  # a head may have torch's CPU build
        for name, package in node.packages.items()
        if name in (*_ESSENTIAL, *_ADVISED)
    }
    if node.software:
        found["Python"] = _Version(node.software.python.rpartition(".")[0], node.software.executable)
    cuda_major = (node.software.torch_cuda or "").partition(".")[0] if node.software else ""
    if node.torch:
        found["torch"] = _Version(node.torch.version.partition("+")[0], node.torch.path)
        if node.torch.nccl and node.gpus:
            found["NCCL"] = _Version(node.torch.nccl, node.torch.libraries.get("nccl"))
    elif node.gpus and (wheel := node.packages.get(f"nvidia-nccl-cu{cuda_major}")):
        found["NCCL"] = _Version(".".join(wheel.version.split(".")[:3]), wheel.path)
    if node.nvidia and node.nvidia.driver:
        found["the driver"] = _Version(node.nvidia.driver, node.torch.libraries.get("cuda") if node.torch else None)
    for nic in node.nics or ():
        if node.address in nic.addresses:
            found["the MTU"] = _Version(str(nic.mtu), nic.name)
    return found


def _fix(what: str, usual: str) -> str:
    return {
        "Python": f"start Ray there with Python {usual}",
        "NCCL": f"make that node load NCCL {usual}: check its nvidia-nccl wheel, LD_PRELOAD and LD_LIBRARY_PATH",
        MUSTER: f"install muster {usual} there",
        "the driver": f"install driver {usual} there",
        "the MTU": f"ip link set NIC mtu {usual}",
    }.get(what, f"on that node, pip install '{what}=={usual}'")
