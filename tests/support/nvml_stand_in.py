"""NVML and InfiniBand's sysfs for the processes of a whole host, steered through files.

`Machine.mounted` puts a module in pynvml's place on one host. It is the real one, with a call of `take_over`.
In the agent's watch, time passes a hundred times faster, so that signals which take minutes can be waited for.
"""

import contextlib
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml

SPEED_UP = 100
LINKS = 2
_sleep = time.sleep


class Machine:
    """The test's side. A GPU's keys are those that `StandIn` reads."""

    def __init__(self, folder, gpus):
        self.folder, self._gpus = folder, [{} for _ in range(gpus)]
        self.port = folder / "class/infiniband/mlx5_0/ports/1"
        (self.port / "counters").mkdir(parents=True)
        (self.port / "state").write_text("4: ACTIVE\n")
        self.count(link_downed=0, symbol_error=0, port_rcv_errors=0)
        self.heal()

    def set(self, gpu, **readings):
        self._gpus[gpu] |= readings
        _replace(self.folder / "gpus.json", json.dumps(self._gpus))

    def heal(self):
        self._gpus = [{} for _ in self._gpus]
        self.set(0)

    def xid(self, gpu, code):
        (self.folder / f"xid-{gpu}-{code}").touch()

    def await_sample(self, gpu):
        """Returns when a watch has begun and finished one."""
        for _ in range(2):
            (asked := self.folder / f"sample-{gpu}").touch()
            deadline = time.monotonic() + 120
            while asked.exists():
                assert time.monotonic() < deadline, "nothing watches the GPU"
                _sleep(0.02)

    def add(self, counter, amount):
        self.count(**{counter: int((self.port / "counters" / counter).read_text()) + amount})

    def count(self, **counters):
        for name, value in counters.items():
            _replace(self.port / "counters" / name, f"{value}\n")

    @contextlib.contextmanager
    def mounted(self, host):
        real, module = Path(pynvml.__file__), self.folder / "pynvml.py"
        root = str(Path(__file__).parents[2])
        module.write_text(
            f"{real.read_text()}\nimport runpy as _runpy\n"
            f"_runpy.run_path({root!r} + '/tests/support/nvml_stand_in.py')['take_over']({str(self.folder)!r})\n"
        )
        compiled, own = real.with_name("__pycache__"), self.folder / "__pycache__"  # or hosts would share one module
        compiled.mkdir(exist_ok=True)
        own.mkdir()
        with host.mounted(module, real), host.mounted(own, compiled), host.mounted(self.folder / "class", "/sys/class"):
            yield self


def _replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def _fail(code):
    raise pynvml.NVMLError(code)


class StandIn:
    """A handle is a GPU's index. `noisy_links` and `replaying` make a counter rise at each reading."""

    def __init__(self, folder):
        self._folder, self._readings = Path(folder), 0

    def _gpu(self, index):
        gpu = json.loads((self._folder / "gpus.json").read_text())[index]
        if gpu.get("hung"):
            _sleep(0.1)
            return self._gpu(index)
        return _fail(pynvml.NVML_ERROR_GPU_IS_LOST) if gpu.get("lost") else gpu

    def _rising(self, index, key):
        self._readings += 100
        return self._readings if self._gpu(index).get(key) else 0

    def nvmlInit(self):
        pass

    nvmlShutdown = nvmlInit

    def nvmlDeviceGetCount(self):
        return len(json.loads((self._folder / "gpus.json").read_text()))

    def nvmlDeviceGetHandleByIndex(self, index):
        return index

    def nvmlDeviceGetUUID(self, index):
        return f"GPU-{self._folder.name}-{index}"

    def nvmlDeviceGetTemperature(self, index, sensor):
        (self._folder / f"sample-{index}").unlink(missing_ok=True)
        return self._gpu(index).get("temperature", 40)

    def nvmlDeviceGetTotalEccErrors(self, index, *kind):
        return self._gpu(index).get("ecc", 0)

    def nvmlDeviceGetRemappedRows(self, index):
        return 0, 0, *self._gpu(index).get("remap", (0, 0))

    def nvmlDeviceGetCurrentClocksThrottleReasons(self, index):
        return self._gpu(index).get("clock_events", 0x4)

    def nvmlDeviceGetPcieReplayCounter(self, index):
        return self._rising(index, "replaying")

    def nvmlDeviceGetUtilizationRates(self, index):
        return SimpleNamespace(gpu=100, memory=self._gpu(index).get("memory_load", 30))

    def nvmlDeviceGetNvLinkState(self, index, link):
        if link >= LINKS:
            _fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return int(link >= self._gpu(index).get("links_down", 0))

    def nvmlDeviceGetFieldValues(self, index, fields):
        values = (pynvml.c_nvmlFieldValue_t * len(fields))()
        for value, field in zip(values, fields, strict=True):
            if field == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION:
                value.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT
                value.value.uiVal = self._gpu(index).get("recovery", 0)
            elif field == (pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY, 1):
                value.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
                value.value.ullVal = self._rising(index, "noisy_links")
            else:
                value.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED
        return values

    def nvmlEventSetCreate(self):
        return SimpleNamespace()

    def nvmlDeviceRegisterEvents(self, index, kinds, events):
        assert kinds == pynvml.nvmlEventTypeXidCriticalError
        events.gpu = index

    def nvmlEventSetWait_v2(self, events, timeout_ms):
        for path in self._folder.glob(f"xid-{events.gpu}-*"):
            path.unlink()
            return SimpleNamespace(eventData=int(path.name.rpartition("-")[2]))
        _sleep(timeout_ms / 1000 / SPEED_UP)
        return _fail(pynvml.NVML_ERROR_TIMEOUT)


def take_over(folder, replace=setattr):
    stand_in = StandIn(folder)
    for name in dir(pynvml):
        if name.startswith("nvml") and hasattr(stand_in, name):
            replace(pynvml, name, getattr(stand_in, name))
        elif name.startswith(("nvmlDeviceGet", "nvmlSystemGet")):
            replace(pynvml, name, lambda *_, **__: _fail(pynvml.NVML_ERROR_NOT_SUPPORTED))
    if "muster.diagnostics.health.watch" in sys.argv:
        time.sleep = lambda seconds: _sleep(max(0.05, seconds / SPEED_UP))
