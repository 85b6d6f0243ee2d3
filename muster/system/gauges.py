"""A rank's readings of its own process and GPU."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import psutil
import pynvml

log = logging.getLogger(__name__)

# NVML's clock-event bits that mean the card is being held back. Idling and application clocks are left out.
HARDWARE_SLOWDOWNS = {0x8: "hardware slowdown", 0x40: "hardware thermal", 0x80: "power brake"}
_THROTTLES = {0x4: "power cap", 0x20: "thermal"} | HARDWARE_SLOWDOWNS


class GpuReading(msgspec.Struct, frozen=True, kw_only=True):
    """None is a value that this card does not report."""

    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    utilization_percent: int | None = None
    temperature_c: int | None = None
    uncorrected_ecc_errors: int | None = None  # since the driver was loaded
    throttled: tuple[str, ...] = ()


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    cpu_percent: float = 0.0  # of one core
    memory_bytes: int = 0  # resident
    gpu: GpuReading | None = None


class Gauges:
    def __init__(self, gpu_device: str | None) -> None:
        self._process = psutil.Process()
        self._gpu = None if gpu_device is None else _open_gpu(gpu_device)

    def read(self) -> Reading:
        return Reading(
            cpu_percent=self._process.cpu_percent(),
            memory_bytes=self._process.memory_info().rss,
            gpu=None if self._gpu is None else self._read_gpu(),
        )

    def _read_gpu(self) -> GpuReading:
        def ask(query: Callable[..., Any], *args: int) -> Any:
            with contextlib.suppress(pynvml.NVMLError):
                return query(self._gpu, *args)

        memory, load = ask(pynvml.nvmlDeviceGetMemoryInfo), ask(pynvml.nvmlDeviceGetUtilizationRates)
        reasons = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        return GpuReading(
            memory_used_bytes=None if memory is None else memory.used,
            memory_total_bytes=None if memory is None else memory.total,
            utilization_percent=None if load is None else load.gpu,
            temperature_c=ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            uncorrected_ecc_errors=ask(
                pynvml.nvmlDeviceGetTotalEccErrors, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
            ),
            throttled=tuple(name for bit, name in _THROTTLES.items() if reasons & bit),
        )


class LatestGauges:
    """Reads the GPU on a thread of its own, so that a call which hangs in the driver holds up no heartbeat."""

    def __init__(self, gpu_device: str | None, interval_s: float) -> None:
        self._process = Gauges(None)
        self._gpu: GpuReading | None = None
        if gpu_device is not None:
            threading.Thread(target=self._follow, args=[gpu_device, interval_s], name="gauges", daemon=True).start()

    def read(self) -> Reading:
        return msgspec.structs.replace(self._process.read(), gpu=self._gpu)

    def _follow(self, gpu_device: str, interval_s: float) -> None:
        gauges = Gauges(gpu_device)
        while (reading := gauges.read().gpu) is not None:
            self._gpu = reading
            time.sleep(interval_s)


def _open_gpu(device: str) -> Any:
    try:
        pynvml.nvmlInit()
        if device.isdigit():
            return pynvml.nvmlDeviceGetHandleByIndex(int(device))
        return pynvml.nvmlDeviceGetHandleByUUID(device)
    except pynvml.NVMLError as error:
        log.warning("NVML cannot read GPU %s: %s", device, error)
        return None
