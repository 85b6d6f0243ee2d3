"""This machine's hardware, from NVML and psutil. No CUDA context is made."""

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import pynvml

from muster.configs.gpus import Capability
from muster.topology.inventory import Gpu, Node
from muster.topology.numa import numa_node_of

CGROUP, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
SWITCH = "switch"  # stands for all of a node's NVSwitches, which form one fabric
T = TypeVar("T")


class _Device(NamedTuple):
    """A whole GPU, or a MIG instance."""

    handle: Any
    number: int  # NVML's index of the whole GPU
    uuid: str | None
    bus_id: str | None
    capability: Capability | None
    is_mig: bool = False


def local_node(visible: str | None = None) -> Node:
    """`visible` is a value of CUDA_VISIBLE_DEVICES, by default this process's own. Unset means all, empty none."""
    if visible is None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return Node(
        name=socket.gethostname(),
        gpus=_gpus(visible),
        memory_bytes=available_memory(),
        cpus=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count(),
    )


def available_memory(cgroup: Path = CGROUP, own: Path = OWN_CGROUPS) -> int:
    """Host memory that is free for the taking, within the limits of a container or a Slurm job."""
    available: int = psutil.virtual_memory().available
    for controller, limit_file, in_use in (
        ("", "memory.max", ("anon", "shmem")),
        ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        for group in _enclosing(own, controller):
            try:
                limit = int((cgroup / controller / group / limit_file).read_text())
                lines = (cgroup / controller / group / "memory.stat").read_text().splitlines()
            except (OSError, ValueError):  # the other version of cgroups, or a limit of "max"
                continue
            # Cached files are charged to the group too, but give way when memory is wanted.
            used = sum(int(size) for key, size in map(str.split, lines) if key in in_use)
            available = min(available, max(0, limit - used))
    return available


def _enclosing(own: Path, controller: str) -> list[Path]:
    """This process's cgroup, and those around it up to the root."""
    with contextlib.suppress(OSError):
        for line in own.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                return [group, *group.parents]
    return [Path()]


def _gpus(visible: str | None) -> tuple[Gpu, ...]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    try:
        devices = _devices()
        entries = _visible(devices, visible)
        islands = _nvlink_groups([device for device in devices if not device.is_mig])
        return tuple(_gpu(place, entry, device, islands) for place, (entry, device) in enumerate(entries))
    finally:
        _ask(pynvml.nvmlShutdown)


def _ask(query: Callable[..., T], *arguments: object) -> T | None:
    """NVML answers many questions with an error, depending on the GPU, the driver and the container."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _devices() -> list[_Device]:
    devices = []
    for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0):
        if (handle := _ask(pynvml.nvmlDeviceGetHandleByIndex, index)) is None:
            continue
        bus_id = _bus_id(_ask(pynvml.nvmlDeviceGetPciInfo, handle))
        capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        devices.append(_Device(handle, index, _ask(pynvml.nvmlDeviceGetUUID, handle), bus_id, capability))
        for slot in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
            if (instance := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)) is not None:
                uuid = _ask(pynvml.nvmlDeviceGetUUID, instance)
                devices.append(_Device(instance, index, uuid, bus_id, capability, is_mig=True))
    return devices


def _visible(devices: list[_Device], visible: str | None) -> list[tuple[str, _Device | None]]:
    """Each entry with its device. As in CUDA, the list ends before the first entry that names nothing."""
    whole = {str(device.number): device for device in devices if not device.is_mig}
    if visible is None:
        return list(whole.items())
    found: list[tuple[str, _Device | None]] = []
    for entry in map(str.strip, visible.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            matches = [device for device in devices if (device.uuid or "").startswith(entry)]
            device = matches[0] if len(matches) == 1 else None
        else:
            device = whole.get(entry)
        # Older drivers spell a MIG instance MIG-GPU-<uuid>/<gi>/<ci>, which passes through with nothing known of it.
        if device is None and not entry.startswith("MIG-GPU-"):
            break
        if any(entry == seen or (device is not None and device is other) for seen, other in found):
            return []  # CUDA refuses a list that names a GPU twice
        found.append((entry, device))
    return found


def _gpu(place: int, entry: str, device: _Device | None, islands: dict[int, int]) -> Gpu:
    if device is None:
        return Gpu(id=place, device=entry)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, device.handle)
    return Gpu(
        id=place,
        device=entry,
        memory_bytes=None if memory is None else memory.total,
        free_bytes=None if memory is None else memory.free,
        name=_ask(pynvml.nvmlDeviceGetName, device.handle),
        uuid=device.uuid,
        nvlink_group=None if device.is_mig else islands.get(device.number),
        numa_node=None if device.bus_id is None else numa_node_of(device.bus_id),
        capability=device.capability,
    )


def _nvlink_groups(gpus: list[_Device]) -> dict[int, int]:
    """For each GPU that reaches another over NVLink, by way of a switch or of other GPUs, the number of its group."""
    groups: list[set[str]] = []
    for gpu in gpus:
        if gpu.bus_id is not None:
            ends = {gpu.bus_id, *_link_ends(gpu.handle)}
            groups = [group for group in groups if not group & ends] + [ends.union(*(g for g in groups if g & ends))]
    members = sorted([gpu.number for gpu in gpus if gpu.bus_id in group] for group in groups)
    return {index: number for number, group in enumerate(g for g in members if len(g) > 1) for index in group}


def _link_ends(handle: Any) -> set[str]:
    ends = set()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if _ask(pynvml.nvmlDeviceGetNvLinkState, handle, link) != pynvml.NVML_FEATURE_ENABLED:
            continue
        # In a virtual machine a switch has no PCI address to show, so the kind of the far end is asked first.
        if _ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            ends.add(SWITCH)
        elif far_end := _bus_id(_ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)):
            ends.add(far_end)
    return ends


def _bus_id(pci: Any) -> str | None:
    if pci is None:
        return None
    return (pci.busId.decode() if isinstance(pci.busId, bytes) else pci.busId).lower()
