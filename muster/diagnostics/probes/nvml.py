"""The driver and its GPUs. No CUDA context is made."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from muster.diagnostics.report import Gpu, GpuUser, MigInstance, Nvidia
from muster.system.gauges import HARDWARE_SLOWDOWNS
from muster.topology import inventory
from muster.topology.probe import local_node

_NO_DRIVER = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
}
_COMPUTE_MODES = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: "default",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
}
_PCIE_PATHS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PIX",
    pynvml.NVML_TOPOLOGY_SINGLE: "PIX",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PXB",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PHB",
    pynvml.NVML_TOPOLOGY_NODE: "NODE",
    pynvml.NVML_TOPOLOGY_SYSTEM: "SYS",
}
_SWITCH = "switch"
# NVML's field ids, of which older bindings lack the names.
_RECOVERY_ACTION = 230
_NVLINK_ERRORS = (161, 162, 208, 215)  # replays and recoveries up to Hopper; receive errors and recoveries after it
_VALUE_MEMBERS = {1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal", 6: "usVal"}

_Visible = dict[str | None, inventory.Gpu]  # by UUID


def nvidia() -> Nvidia:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return Nvidia(absent=_NO_DRIVER[error.value])
        raise
    try:
        visible: _Visible = {gpu.uuid: gpu for gpu in local_node().gpus if gpu.uuid}
        cards = [_Card(index, visible) for index in range(pynvml.nvmlDeviceGetCount())]
        # The second form asks the CUDA library, and so knows of a forward-compatibility package.
        cuda = or_none(pynvml.nvmlSystemGetCudaDriverVersion_v2) or or_none(pynvml.nvmlSystemGetCudaDriverVersion)
        return Nvidia(
            driver=or_none(pynvml.nvmlSystemGetDriverVersion),
            cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
            gpus=tuple(card.gpu for card in cards),
            matrix=tuple(tuple(card.path_to(other) for other in cards) for card in cards),
        )
    finally:
        or_none(pynvml.nvmlShutdown)


def or_none(query: Callable[..., Any], *arguments: object) -> Any:
    with contextlib.suppress(pynvml.NVMLError):
        value = query(*arguments)
        return value.decode() if isinstance(value, bytes) else value
    return None


def health(handle: Any) -> dict[str, Any]:
    """The fields of a `Gpu` that the agent reads again and again."""
    try:
        pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            return {"fault": str(error)}
    _, _, pending, failed = or_none(pynvml.nvmlDeviceGetRemappedRows, handle) or (0, 0, 0, 0)
    reasons = or_none(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
    return {
        "uncorrected_ecc_errors": or_none(
            pynvml.nvmlDeviceGetTotalEccErrors,
            handle,
            pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            pynvml.NVML_VOLATILE_ECC,
        ),
        "row_remap": "failed" if failed else "pending" if pending else None,
        "recovery_action": next(iter(_fields(handle, [_RECOVERY_ACTION])), None),
        "slowed_by": tuple(name for bit, name in HARDWARE_SLOWDOWNS.items() if reasons & bit),
        "pcie_replays": or_none(pynvml.nvmlDeviceGetPcieReplayCounter, handle),
    }


def nvlinks(handle: Any) -> dict[int, bool]:
    """Whether each link is up, of those that tell."""
    states = {
        link: or_none(pynvml.nvmlDeviceGetNvLinkState, handle, link) for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
    }
    return {link: state != pynvml.NVML_FEATURE_DISABLED for link, state in states.items() if state is not None}


def nvlink_errors(handle: Any, links: Sequence[int]) -> int | None:
    counts = _fields(handle, [(field, link) for link in links for field in _NVLINK_ERRORS]) if links else []
    return sum(counts) if counts else None


def _fields(handle: Any, fields: Sequence[int | tuple[int, int]]) -> list[int]:
    """The values of those that the GPU has. A field may come with the number of a link."""
    return [
        getattr(each.value, _VALUE_MEMBERS[each.valueType])
        for each in or_none(pynvml.nvmlDeviceGetFieldValues, handle, fields) or ()
        if each.nvmlReturn == pynvml.NVML_SUCCESS and each.valueType in _VALUE_MEMBERS
    ]


class _Card:
    def __init__(self, index: int, visible: _Visible) -> None:
        self._visible = visible
        self._link_ends: list[str | None] = []  # of its active NVLinks: a bus id or a switch
        try:
            self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(self._handle)  # a lost GPU may still give out its handle
        except pynvml.NVMLError as error:
            self.gpu = Gpu(index=index, fault=str(error))
            return
        self._link_ends = [self._far_end(link) for link, is_up in nvlinks(self._handle).items() if is_up]
        memory, ecc = self._ask(pynvml.nvmlDeviceGetMemoryInfo), self._ask(pynvml.nvmlDeviceGetEccMode)
        self.gpu = Gpu(
            index=index,
            device=visible[uuid].device if uuid in visible else None,
            local_index=visible[uuid].id if uuid in visible else None,
            name=self._ask(pynvml.nvmlDeviceGetName),
            uuid=uuid,
            bus_id=_bus(self._ask(pynvml.nvmlDeviceGetPciInfo)),
            capability=self._ask(pynvml.nvmlDeviceGetCudaComputeCapability),
            memory_bytes=None if memory is None else memory.total,
            free_bytes=None if memory is None else memory.free,
            ecc=None if ecc is None else ecc[0] == pynvml.NVML_FEATURE_ENABLED,
            compute_mode=_COMPUTE_MODES.get(self._ask(pynvml.nvmlDeviceGetComputeMode)),
            nvlinks=len(self._link_ends),
            mig=self._mig(),
            users=tuple(
                GpuUser(pid=process.pid, memory_bytes=process.usedGpuMemory)
                for process in self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses_v3) or ()
            ),
            **health(self._handle),
        )

    def path_to(self, other: "_Card") -> str:
        if other is self:
            return "X"
        if self.gpu.fault or other.gpu.fault:
            return "?"
        direct = self._link_ends.count(other.gpu.bus_id) if other.gpu.bus_id else 0
        if links := direct + min(self._link_ends.count(_SWITCH), other._link_ends.count(_SWITCH)):
            return f"NV{links}"
        return _PCIE_PATHS.get(self._ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, other._handle), "?")

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        return or_none(query, self._handle, *arguments)

    def _far_end(self, link: int) -> str | None:
        if self._ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, link) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return _SWITCH
        return _bus(self._ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, link))

    def _mig(self) -> tuple[MigInstance, ...] | None:
        if (mode := self._ask(pynvml.nvmlDeviceGetMigMode)) is None or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return None
        instances = []
        for slot in range(self._ask(pynvml.nvmlDeviceGetMaxMigDeviceCount) or 0):
            if (handle := self._ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, slot)) is not None:
                uuid = or_none(pynvml.nvmlDeviceGetUUID, handle)
                memory = or_none(pynvml.nvmlDeviceGetMemoryInfo, handle)
                instances.append(
                    MigInstance(
                        uuid=uuid,
                        memory_bytes=None if memory is None else memory.total,
                        free_bytes=None if memory is None else memory.free,
                        device=self._visible[uuid].device if uuid in self._visible else None,
                    )
                )
        return tuple(instances)


def _bus(pci: Any) -> str | None:
    return None if pci is None else (pci.busId.decode() if isinstance(pci.busId, bytes) else pci.busId).upper()
