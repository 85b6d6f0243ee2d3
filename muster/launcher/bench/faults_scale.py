"""A real controller watching simulated ranks: one other process keeps each rank's two sockets and sends its beats."""

import asyncio
import contextlib
import ctypes
import heapq
import multiprocessing
import os
import random
import resource
import time
import urllib.request
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection as Pipe
from typing import Self

import msgspec
import zmq

from muster.configs.options import load_settings
from muster.configs.settings import Settings
from muster.configs.source import ModelSource
from muster.configs.wording import GIB
from muster.errors import DeploymentError, PlanError
from muster.launcher.control.pool import Site
from muster.launcher.deployment import Deployment
from muster.launcher.network import LOOPBACK
from muster.launcher.processes import ProcessState
from muster.topology.described import equal_nodes
from muster.topology.planner import make_plan
from muster.workers.gauges import GpuReading, Reading
from muster.workers.heartbeat import Heartbeat, Pulse, beat_interval_s, heartbeat_name
from muster.workers.messages import Ready, ToRank, WorkerSpec
from muster.workers.vitals import Vitals
from muster.workers.wire import Connection, Endpoint, peer_name

_GPUS_A_NODE = 8
_MEASURE_S = 10
_READY = Ready(kv_tokens=4096, weight_bytes=0, kv_bytes=0, attention_backend="simulated", graph_batch_sizes=())
_GPU = GpuReading(memory_used_bytes=70 * GIB, memory_total_bytes=80 * GIB, utilization_percent=90, temperature_c=60)


class WatchingCost(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    ranks: int
    beats_per_s: float
    cores: float  # this whole process, ZeroMQ's encrypting thread included
    cores_with_page: float


class SimulatedRanks:
    """Both the Hosting and the RankPool."""

    controller_host = LOOPBACK

    def __init__(self, settings: Settings, source: ModelSource) -> None:
        layout = settings.layout
        nodes = -(-int(layout.tp) * int(layout.pp) * int(layout.dp) // _GPUS_A_NODE)
        self.plan = make_plan(settings, equal_nodes(nodes, _GPUS_A_NODE), source.geometry)
        self.endings: dict[int, asyncio.Future[str]] = {}  # a result ends that rank
        context = multiprocessing.get_context("spawn")
        orders, self._orders = context.Pipe(duplex=False)
        self.beats = context.RawValue(ctypes.c_longlong)
        arguments = (orders, self.beats, beat_interval_s(settings.health), len(self.plan.ranks))
        self._process = context.Process(target=_simulate, args=arguments, daemon=True)
        self._process.start()
        orders.close()

    def open_pool(self, announce: Callable[[str], None]) -> contextlib.nullcontext[Self]:
        return contextlib.nullcontext(self)

    def close(self) -> None:
        self._process.kill()
        self._process.join(10)
        self._orders.close()

    def site(self, rank: int) -> Site:
        return Site(LOOPBACK, None, 0)

    async def run(self, spec: WorkerSpec) -> str:
        self.endings[spec.rank] = ending = asyncio.get_running_loop().create_future()
        self._orders.send((spec.rank, spec.attempt, spec.controller))
        return await ending

    async def inspect(self, rank: int, timeout_s: float) -> ProcessState:
        return "busy" if self._process.is_alive() else "gone"

    async def stop(self, ranks: Collection[int], lost_nodes: Collection[str] = ()) -> dict[int, str]:
        return {}

    async def silent_nodes(self, nodes: Collection[str]) -> set[str]:
        return set()

    async def move(self, dp_rank: int, nodes: Collection[str], gpus: Collection[tuple[str, int]]) -> None:
        raise PlanError("the simulated nodes are all in use")


def simulated_deployment(ranks: int, **options: object) -> tuple[Deployment, SimulatedRanks]:
    """In replicas of up to 16 ranks."""
    tp = next(size for size in (8, 4, 2, 1) if ranks % size == 0)
    pp = 2 if ranks % (2 * tp) == 0 else 1
    layout = {"tp": tp, "pp": pp, "dp": ranks // (tp * pp), "device": "cuda"}
    pools = []

    def hosting(settings: Settings, source: ModelSource) -> SimulatedRanks:
        pools.append(SimulatedRanks(settings, source))
        return pools[0]

    return Deployment(load_settings({"model": "demo", "port": 0} | layout | options), hosting=hosting), pools[0]


def measure_watching(ranks: int) -> WatchingCost:
    deployment, pool = simulated_deployment(ranks)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def read_status() -> None:
        with direct.open(f"{deployment.url}/status", timeout=30) as reply:
            reply.read()

    def cores(each_second: Callable[[], None]) -> float:
        began, used_s = time.monotonic(), time.process_time()
        for _ in range(_MEASURE_S):
            each_second()
            time.sleep(1)
        return round((time.process_time() - used_s) / (time.monotonic() - began), 3)

    with deployment:
        began, beats = time.monotonic(), pool.beats.value
        alone, with_page = cores(lambda: None), cores(read_status)
        beats_per_s = (pool.beats.value - beats) / (time.monotonic() - began)
        status = deployment.status()
    if any(rank.state != "serving" for rank in status.ranks) or status.restarts:
        raise DeploymentError(f"the controller did not keep up with {ranks:,} ranks: {status.detail}")
    return WatchingCost(ranks=ranks, beats_per_s=round(beats_per_s), cores=alone, cores_with_page=with_page)


def _simulate(orders: Pipe, beats: ctypes.c_longlong, interval_s: float, size: int) -> None:
    """Beats are spread over the interval, as real ranks' are, so that the controller cannot take them in bulk."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    zmq.Context.instance().set(zmq.MAX_SOCKETS, 4 * size + 16)
    links: dict[int, tuple[Connection[Pulse], Connection[ToRank]]] = {}
    due: list[tuple[float, int]] = []
    reading, vitals = Reading(cpu_percent=100.0, memory_bytes=4 * GIB, gpu=_GPU), Vitals(phase="serving")

    def start(rank: int, attempt: int, controller: Endpoint) -> None:
        if rank not in links:
            heapq.heappush(due, (time.monotonic() + random.uniform(0, interval_s), rank))
        for old in links.get(rank, ()):
            old.close()
        heart: Connection[Pulse] = Connection(controller, heartbeat_name(rank, attempt), Pulse)
        links[rank] = heart, Connection(controller, peer_name(rank, attempt), ToRank)
        links[rank][1].send(_READY)

    with contextlib.suppress(EOFError, KeyboardInterrupt):  # its parent is gone
        while True:
            if not due or orders.poll():
                start(*orders.recv())
                continue
            at, rank = heapq.heapreplace(due, (due[0][0] + interval_s, due[0][1]))
            time.sleep(max(0, at - time.monotonic()))
            links[rank][0].send(Heartbeat(os.getpid(), vitals, None, reading))
            links[rank][0].receive()
            beats.value += 1
