"""The agent's side of its watch over the node's GPUs. That is a process apart, since NVML may hang or crash."""

import math
import time

import msgspec

from muster.diagnostics.health import watch
from muster.protocol.health import Alarm, NodeWatch
from muster.system.children import Child, NoAnswer

_SILENCE_S = 120
_AGAIN_S = 60
_LINE_S = 1


class GpuWatch:
    def __init__(self) -> None:
        self.seen: NodeWatch | None = None
        self._idle_s: dict[int, float] = {}
        self._child: Child | None = None
        self._start_at, self._silence_s = 0.0, 0.0

    def tick(self, elapsed_s: float, *, has_gpu_work: bool) -> None:
        """It begins with the first process that has a GPU."""
        if self._child is None and has_gpu_work and time.monotonic() >= self._start_at:
            self._start_at = time.monotonic() + _AGAIN_S
            try:
                self._child, self._silence_s = Child(watch.__name__), 0.0
            except OSError:
                return
        if self._child is not None:
            self._listen(self._child, elapsed_s)

    def are_idle(self, devices: list[str]) -> bool:
        """Whether the last two samples have found nothing that uses their memory. Any thread may ask."""
        gpus = [gpu for gpu in (self.seen.gpus if self.seen else ()) if any(map(gpu.is_called, devices))]
        return min((self._idle_s.get(gpu.index, 0) for gpu in gpus), default=0) >= 2 * watch.SAMPLE_S

    def _listen(self, child: Child, elapsed_s: float) -> None:
        before_s, self._silence_s = self._silence_s, self._silence_s + elapsed_s
        try:
            while child.has_news:
                sight = msgspec.convert(child.receive(time.monotonic() + _LINE_S), watch.Sight, str_keys=True)
                self.seen, self._idle_s, self._silence_s = sight.watch, sight.idle_s, 0.0
        except (NoAnswer, msgspec.ValidationError) as end:  # it may be of a muster that was installed since
            child.close()
            lacks_nvml = isinstance(end, NoAnswer) and end.status == 0
            self._child, self._idle_s = None, {}
            self._start_at = math.inf if lacks_nvml else time.monotonic() + _AGAIN_S
        if before_s <= _SILENCE_S < self._silence_s:  # a second one would only hang beside it
            alarm = Alarm("nvml_hung", f"has a driver that has not answered NVML for {_SILENCE_S} s", time.time())
            self.seen, self._idle_s = NodeWatch(self.seen.gpus if self.seen else (), (alarm,)), {}
