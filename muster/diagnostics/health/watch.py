"""The process in which an agent watches its node's GPUs and InfiniBand ports.

Each GPU has a thread of its own, so a call that hangs in the driver holds up the readings of that GPU alone.
"""

import contextlib
import itertools
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import pynvml

from muster.diagnostics.health.signals import GPU_TRENDS, PORT_TRENDS, Trend, at_a_look, of_xid
from muster.diagnostics.probes import host, nvml
from muster.diagnostics.report import Gpu
from muster.protocol.health import Alarm, NodeWatch, WatchedGpu

SAMPLE_S = 5
_REPORT_S = 1
_HUNG_S = 60
_KEPT_S = 600  # for a controller that is away
_NVLINK_S = 60  # these queries go to the GPU's firmware, and are the slow ones


class Sight(msgspec.Struct, frozen=True):
    watch: NodeWatch
    idle_s: dict[int, float]  # by GPU: for how long nothing has used its memory. A kernel that only waits does not.


class Alarms:
    """Any thread may raise one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[tuple[int | None, str], tuple[Alarm, float]] = {}  # each with when it was last seen

    def sound(self, gpu: int | None, signal: str, detail: str, *, lasts: bool = False) -> None:
        """A state that `lasts` keeps the time at which it was first seen."""
        now = time.time()
        with self._lock:
            before, seen_at = self._latest.get((gpu, signal), (None, -math.inf))
            since = before.time if before and lasts and now - seen_at < _HUNG_S else now
            self._latest[gpu, signal] = Alarm(signal, detail, since, gpu), now

    def recent(self) -> tuple[Alarm, ...]:
        with self._lock:
            return tuple(alarm for alarm, seen_at in self._latest.values() if time.time() - seen_at < _KEPT_S)


class Counters:
    """Of one GPU or port, sampled every SAMPLE_S."""

    def __init__(self, trends: Mapping[str, Trend]) -> None:
        self._trends, self._last = trends, dict[str, int]()
        self._rises = {name: deque[int](maxlen=trend.window_s // SAMPLE_S) for name, trend in trends.items()}

    def add(self, counts: Mapping[str, int | None]) -> Iterator[tuple[str, str]]:
        """Yields the signal and the detail of each that has just risen, and too fast. One may be reset, or unknown."""
        for name, trend in self._trends.items():
            rise = 0
            if (count := counts.get(name)) is not None:
                rise, self._last[name] = max(0, count - self._last.get(name, count)), count
            self._rises[name].append(rise)
            if rise and (total := sum(self._rises[name])) >= trend.rise:
                yield trend.signal, trend.detail.format(rise=total)


class GpuSampler:
    def __init__(self, index: int, handle: Any, alarms: Alarms) -> None:
        self.index, self._handle, self._alarms = index, handle, alarms
        self._counters, self._samples = Counters(GPU_TRENDS), itertools.count()
        self._counts = Counter(dict.fromkeys(("slowed_s", "nvlink_down_minutes", "nvlink_error_minutes"), 0))
        self._links_up: set[int] = set()  # ever
        self._link_errors: int | None = None
        self.sampled_at = time.monotonic()
        self.idle_s = 0.0

    def sample(self) -> None:
        gpu = Gpu(index=self.index, **nvml.health(self._handle))
        for signal, detail in at_a_look(gpu):
            self._alarms.sound(self.index, signal, detail, lasts=True)
        if gpu.slowed_by:
            self._counts["slowed_s"] += SAMPLE_S
        if next(self._samples) % (_NVLINK_S // SAMPLE_S) == 0:
            self._sample_links()
        for signal, detail in self._counters.add({**self._counts, "pcie_replays": gpu.pcie_replays}):
            self._alarms.sound(self.index, signal, detail)
        load = nvml.or_none(pynvml.nvmlDeviceGetUtilizationRates, self._handle)
        self.idle_s = self.idle_s + SAMPLE_S if load is not None and load.memory == 0 else 0.0
        self.sampled_at = time.monotonic()

    def _sample_links(self) -> None:
        states = nvml.nvlinks(self._handle)
        self._links_up.update(link for link, is_up in states.items() if is_up)
        if any(states.get(link) is False for link in self._links_up):
            self._counts["nvlink_down_minutes"] += 1
        before, self._link_errors = self._link_errors, nvml.nvlink_errors(self._handle, sorted(self._links_up))
        if before is not None and (self._link_errors or 0) > before:
            self._counts["nvlink_error_minutes"] += 1


class PortSampler:
    """A port that has never been active is one that the node does not use."""

    def __init__(self, alarms: Alarms, root: Path = Path("/")) -> None:
        self._alarms, self._root = alarms, root
        self._counters: dict[str, Counters] = defaultdict(lambda: Counters(PORT_TRENDS))

    def sample(self) -> None:
        for port in host.infiniband(self._root):
            if port.state == "ACTIVE" or port.name in self._counters:
                counts = host.port_counters(port.name, PORT_TRENDS, self._root)
                for signal, detail in self._counters[port.name].add(counts):
                    self._alarms.sound(None, signal, f"has a port, {port.name}, that {detail}")


def main() -> Iterator[Sight]:
    """As a `Child`. It ends at once on a node without NVML, and otherwise when nobody reads it any more."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return
    alarms, found = Alarms(), [gpu for gpu in nvml.nvidia().gpus if gpu.uuid]
    handles = {gpu.index: pynvml.nvmlDeviceGetHandleByIndex(gpu.index) for gpu in found}
    samplers = [GpuSampler(index, handle, alarms) for index, handle in handles.items()]
    for sample in (PortSampler(alarms).sample, *(each.sample for each in samplers)):
        threading.Thread(target=_repeat, args=[sample], daemon=True).start()
    for index, handle in handles.items():
        threading.Thread(target=_await_xids, args=[index, handle, alarms], daemon=True).start()
    gpus = tuple(
        WatchedGpu(gpu.index, str(gpu.uuid), tuple(part.uuid for part in gpu.mig or () if part.uuid)) for gpu in found
    )
    while True:
        for each in samplers:
            if time.monotonic() - each.sampled_at > _HUNG_S:
                alarms.sound(each.index, "nvml_hung", f"has not answered NVML for {_HUNG_S} s", lasts=True)
        yield Sight(NodeWatch(gpus, alarms.recent()), {each.index: each.idle_s for each in samplers})
        time.sleep(_REPORT_S)


def _repeat(sample: Callable[[], None]) -> None:
    while True:
        sample()
        time.sleep(SAMPLE_S)


def _await_xids(index: int, handle: Any, alarms: Alarms) -> None:
    """Returns if the driver, or a container, gives no events."""
    with contextlib.suppress(pynvml.NVMLError):
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
        while True:
            try:
                event = pynvml.nvmlEventSetWait_v2(events, 1000 * SAMPLE_S)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    time.sleep(SAMPLE_S)
            else:
                alarms.sound(index, *of_xid(event.eventData))
