"""The environment variables that a rank gets from the driver and from its place in the plan."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from muster.system.nccl import with_files
from muster.system.network import Interface, is_loopback
from muster.topology.plan import Plan, RankPlan

_FORWARDED = ("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "TRITON_", "HF_", "HUGGING_FACE_", "CUDA_LAUNCH_BLOCKING")
# These may differ from node to node, so a node's own value wins over the launcher's.
_INTERFACES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY")
_ADAPTERS = ("NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_IB_ADDR_RANGE")
# These hold on one machine alone, and are never passed on.
_LOCAL_ENDINGS = ("_HOSTID", "_COMM_ID", "_IFNAME", "_DIR", "_PATH", "_FILE")
# These describe a machine's installation, so nobody expects them to travel.
_INSTALLATION_ENDINGS = ("_HOME", "_CACHE", "_ROOT", "_VERSION", "_ARCH_LIST")


class NodeEnvironment(NamedTuple):
    variables: dict[str, str]  # on top of the node's own
    unused: dict[str, str]  # the launcher's settings that do not hold on the node, and why


def launcher_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The NCCL, torch and hub settings where the command runs."""
    return {
        name: value
        for name, value in environ.items()
        if name.startswith(_FORWARDED) and not name.endswith(_INSTALLATION_ENDINGS)
    }


def forwarded(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Those of the launcher's settings that hold on any node."""
    return {name: value for name, value in launcher_variables(environ).items() if not _is_per_node(name)}


def own_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """On a node: its own values for the settings that differ from node to node, those in NCCL's files too."""
    return {name: value for name, value in launcher_variables(with_files(environ)).items() if _is_per_node(name)}


def node_environment(
    launcher: Mapping[str, str],
    own: Mapping[str, str],
    interfaces: Sequence[Interface],
    interface: Interface,
    *,
    pinned: bool,
) -> NodeEnvironment:
    """For what differs between nodes, the node's own value wins, then the launcher's, then muster's choice.

    `interface` is that choice. It is `pinned` by --nic, and to loopback where nothing may listen elsewhere.
    """
    variables, unused = {}, {}
    for name, value in launcher.items():
        if not _is_per_node(name):
            variables[name] = value
        elif own.get(name) == value or name.startswith("HF_") or (pinned and name in _INTERFACES):
            continue  # a download finds its own way to the hub's cache and token
        elif name in own:
            unused[name] = f"the node has its own value, {own[name]}"
        elif name not in (*_INTERFACES, *_ADAPTERS):
            unused[name] = "it holds for one machine alone"
        elif name.endswith("_IFNAME") and not _selects_any(name, value, interfaces):
            unused[name] = "the node has no such interface that others can reach"
        else:
            variables[name] = value
    chosen = network_environment(*interface)
    if not pinned:
        given = {**own, **variables}
        if "NCCL_SOCKET_IFNAME" in given:  # whose family is not ours to guess
            del chosen["NCCL_SOCKET_FAMILY"]
        chosen = {name: value for name, value in chosen.items() if name not in given}
    return NodeEnvironment(variables | chosen, unused)


def _is_per_node(name: str) -> bool:
    return name in (*_INTERFACES, *_ADAPTERS) or name.endswith(_LOCAL_ENDINGS)


def _selects_any(name: str, value: str, interfaces: Sequence[Interface]) -> bool:
    """gloo takes a list of names. NCCL takes prefixes, or names after "=", and leaves them out after "^"."""
    present = {each.name for each in interfaces if not is_loopback(each.address)}
    if name == "GLOO_SOCKET_IFNAME":
        return set(value.split(",")) <= present
    listing = value.removeprefix("^")
    entries = tuple(listing.removeprefix("=").split(","))
    matching = {each for each in present if (each in entries if listing.startswith("=") else each.startswith(entries))}
    return bool(present - matching if value.startswith("^") else matching)


def visible_devices(plan: Plan, place: RankPlan) -> list[str]:
    """The GPUs of the rank's replica on its node. NCCL can use NVLink only between GPUs that a process can see."""
    neighbours = (plan.ranks[rank] for rank in plan.mesh.replica(place.dp_rank))
    return list(dict.fromkeys(each.gpu_device for each in neighbours if each.node == place.node and each.gpu_device))


def network_environment(interface: str, address: str) -> dict[str, str]:
    """Points gloo and NCCL at one interface. The "=" keeps NCCL from taking eth1 as a prefix of eth10."""
    family = "AF_INET6" if ":" in address else "AF_INET"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}", "NCCL_SOCKET_FAMILY": family}


def device_environment(plan: Plan, place: RankPlan, devices: list[str]) -> dict[str, str]:
    """Shows a rank `devices`, numbered as NVML and Ray number them."""
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(devices), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if plan.ranks_per_gpu > 1:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        environment["NCCL_HOSTID"] = f"{place.node}-rank-{place.rank}"
    return environment
