"""Testing a retired GPU, or a node's ports, on the machine where this runs."""

import contextlib
import time
from collections.abc import Iterator

from muster.diagnostics.check import TIMEOUT_S
from muster.diagnostics.examine import examine
from muster.diagnostics.health.signals import SIGNALS, at_a_look
from muster.diagnostics.health.watch import SAMPLE_S, Alarms, PortSampler
from muster.diagnostics.probes import host
from muster.diagnostics.rules import check_nvlinks
from muster.errors import ClusterError
from muster.protocol.health import Incident
from muster.system.children import Child, NoAnswer

LONGEST_S = 180
_MATMUL_S = 120


def retest(incident: Incident) -> str:
    """Returns what it has passed, or raises ClusterError."""
    return _test_ports() if incident.gpu is None else _test_gpu(incident)


def main() -> Iterator[float]:
    """As a `Child` that sees one GPU."""
    import torch

    from muster.diagnostics.fabric.tester import MATMUL_SIDE, matmul_tflops

    yield matmul_tflops(torch.device("cuda"), MATMUL_SIDE)


def _test_gpu(incident: Incident) -> str:
    node = examine(incident.node, TIMEOUT_S, ["nvidia"])
    found = [gpu for gpu in node.gpus if gpu.uuid == incident.uuid or (gpu.fault and str(gpu.index) == incident.gpu)]
    if not found:
        raise ClusterError("NVML does not show it")
    (gpu, *_) = found
    troubles = [f"it {detail}" for signal, detail in at_a_look(gpu) if SIGNALS[signal].retires]
    troubles += [f"it is held back: {reason}" for reason in gpu.slowed_by]
    troubles += [finding.message for finding in check_nvlinks(node, [gpu])]
    if troubles:
        raise ClusterError("; ".join(troubles))
    child = Child(__name__, lifetime_s=_MATMUL_S, environment={"CUDA_VISIBLE_DEVICES": gpu.uuid})
    with contextlib.closing(child):
        try:
            tflops = child.receive(time.monotonic() + _MATMUL_S)
        except NoAnswer as error:
            raise ClusterError(f"its matmul {error}") from None
    return f"its readings are sound, and it multiplies rightly at {tflops:.0f} TFLOP/s"


def _test_ports() -> str:
    alarms = Alarms()
    sampler = PortSampler(alarms)
    sampler.sample()
    time.sleep(SAMPLE_S)
    sampler.sample()
    troubles = [f"it {alarm.detail}" for alarm in alarms.recent()]
    for port in host.infiniband():
        if port.state != "ACTIVE" and any(host.port_counters(port.name, ["link_downed"]).values()):
            troubles.append(f"its port {port.name} is still {port.state}")
    if troubles:
        raise ClusterError("; ".join(troubles))
    return f"its ports are up, and have been sound for {SAMPLE_S} s"
