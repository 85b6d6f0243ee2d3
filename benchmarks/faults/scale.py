"""What it costs a real controller to watch many simulated ranks."""

import time
from collections.abc import Callable

import msgspec

from benchmarks.faults.simulated_nodes import simulated_deployment
from muster.errors import DeploymentError
from muster.system.network import direct_opener

_MEASURE_S = 10


class WatchingCost(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    ranks: int
    beats_per_s: float
    cores: float  # this whole process, ZeroMQ's encrypting thread included
    cores_with_page: float


def measure_watching(ranks: int) -> WatchingCost:
    deployment, nodes = simulated_deployment(ranks)

    def read_status() -> None:
        with direct_opener().open(f"{deployment.url}/status", timeout=30) as reply:
            reply.read()

    def cores(each_second: Callable[[], None]) -> float:
        began, used_s = time.monotonic(), time.process_time()
        for _ in range(_MEASURE_S):
            each_second()
            time.sleep(1)
        return round((time.process_time() - used_s) / (time.monotonic() - began), 3)

    with deployment:
        began, beats = time.monotonic(), nodes.beats.value
        alone, with_page = cores(lambda: None), cores(read_status)
        beats_per_s = (nodes.beats.value - beats) / (time.monotonic() - began)
        status = deployment.status()
    if any(rank.state != "serving" for rank in status.ranks) or status.restarts:
        raise DeploymentError(f"the controller did not keep up with {ranks:,} ranks: {status.detail}")
    return WatchingCost(ranks=ranks, beats_per_s=round(beats_per_s), cores=alone, cores_with_page=with_page)
