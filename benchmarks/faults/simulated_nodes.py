"""Nodes for a real controller: another process plays their agents, their ranks' beats and a lead."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection as Pipe

import msgspec
import zmq

from benchmarks.front.scripted_lead import ScriptedLead
from muster.cluster.placement import GpuKey, Placement, Site
from muster.configs.options import load_settings
from muster.configs.wording import GIB
from muster.launcher.agent.start import Daemonize, daemonize
from muster.launcher.api.deployment import Deployment, start
from muster.launcher.controller.hosting import PlacementRequest, View
from muster.launcher.controller.state import AgentState
from muster.launcher.workloads.base import Workload
from muster.protocol.agents import (
    AgentAddress,
    AgentReport,
    Assignment,
    End,
    Ended,
    Exit,
    Orders,
    Posts,
    ProcessReport,
    Start,
    ToAgent,
)
from muster.protocol.heartbeat import Heartbeat, Rendezvous
from muster.protocol.requests import Ready
from muster.protocol.vitals import Vitals
from muster.protocol.wire import Listener
from muster.system.gauges import GpuReading, Reading
from muster.system.network import LOOPBACK
from muster.system.processes import ProcessId, raise_descriptor_limit
from muster.topology.described import equal_nodes
from muster.topology.planner import make_plan

_GPUS_A_NODE = 8
_READY = Ready(kv_tokens=1 << 20, weight_bytes=0, kv_bytes=0, attention_backend="simulated", graph_batch_sizes=())
_GPU = GpuReading(memory_used_bytes=70 * GIB, memory_total_bytes=80 * GIB, utilization_percent=90, temperature_c=60)


class SimulatedNodes:
    """A `Hosting`. Only the front, and its agent, are real."""

    private, starts_ray = False, True
    daemonize: Daemonize

    def __init__(self, ranks: int, script: Sequence[int]) -> None:
        count = math.ceil(ranks / _GPUS_A_NODE)
        self._nodes, self.daemonize = equal_nodes(count, min(ranks, _GPUS_A_NODE)), daemonize
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.beats = context.RawValue(ctypes.c_longlong)
        self._process = context.Process(target=_simulate, args=(theirs, self.beats, count, script), daemon=True)
        self._process.start()
        theirs.close()
        self._endpoints = dict(zip((node.name for node in self._nodes), self._pipe.recv(), strict=True))

    def kill(self, process: str, cause: str) -> None:
        self._pipe.send((process, cause))

    def connect(self, *_: object) -> None:
        return None

    def look(self) -> View:
        return View({node.name: node.name for node in self._nodes})

    def occupy(self, nodes: object) -> None:
        """No autoscaler takes them."""

    def remember(self, incidents: object) -> None:
        """Its nodes have none."""

    def free_gpus(self) -> dict[str, int]:
        return {}

    def reserve(self, workload: Workload, request: PlacementRequest) -> Placement:
        plan = make_plan(request.settings, self._nodes, workload.geometry)
        return Placement(plan, {place.node: Site(address=LOOPBACK) for place in plan.ranks})

    def prepare(self, workload: Workload, placement: Placement, *_: object, check: bool) -> Placement:
        return placement

    def hold(self, gpus: set[GpuKey]) -> set[GpuKey]:
        return set()

    def start_agent(self, node: str, orders: Orders, name: str | None) -> AgentState:
        watchdog = ProcessId.of(self._process.pid or 0)
        return AgentState(address=AgentAddress(self._endpoints[node], watchdog), hostname=node)

    def is_running(self, node: str, process: ProcessId, timeout_s: float) -> bool:
        return self._process.is_alive()

    def close(self, *_: object, head_is_down: bool) -> None:
        self._process.kill()
        self._process.join(10)
        self._pipe.close()

    def await_gpus(self, *_: object) -> bool:
        return False

    def mark(self, node: str, *, drained: bool) -> None:
        """No node is drained."""

    def _nothing(self, *_: object) -> None:
        """There is no Ray."""

    begin = interrupt = release = _nothing


def simulated_deployment(
    ranks: int, script: Sequence[int] = (0,), **options: object
) -> tuple[Deployment, SimulatedNodes]:
    """In replicas of up to 16 ranks."""
    tp = next(size for size in (8, 4, 2, 1) if ranks % size == 0)
    pp = 2 if ranks % (2 * tp) == 0 else 1
    layout = {"tp": tp, "pp": pp, "dp": ranks // (tp * pp), "device": "cuda"}
    nodes = SimulatedNodes(ranks, script)
    return start(load_settings({"model": "demo", "port": 0} | layout | options), hosting=lambda _: nodes), nodes


class _Node:
    def __init__(self, beat: bytes, due: float) -> None:
        self.listener: Listener[ToAgent] = Listener(LOOPBACK, ToAgent)
        self._beat, self._due = beat, due
        self._controller, self._term, self._reports = b"", 0, 0
        self.processes: dict[str, ProcessReport] = {}

    def receive(self) -> None:
        for self._controller, message in self.listener.receive():  # noqa: B020
            match message:
                case Start():
                    self.processes.setdefault(message.process.name, ProcessReport(os.getpid()))
                case Assignment():
                    self._term = message.term
                    self.processes = {name: each for name, each in self.processes.items() if name in message.signals}
                    for name in filter(message.signals.get, self.processes):
                        self.end(name, Exit(-message.signals[name], 0, told_to_stop=True))
                case End():
                    self.listener.send(self._controller, Ended())

    def end(self, name: str, exit: Exit) -> None:
        if name in self.processes and not self.processes[name].gone:
            self.processes[name] = ProcessReport(os.getpid(), exit, gone=True)

    def send_if_due(self, now: float) -> int:
        """A report each half second and a beat a rank each second, in messages of their own as real ranks' come."""
        if now < self._due:
            return 0
        self._due, self._reports = self._due + 0.5, self._reports + 1
        self.listener.send(self._controller, AgentReport(self._term, os.getpid(), now, self.processes, {}, 0, []))
        beating = [name for name, each in self.processes.items() if not each.gone][self._reports % 2 :: 2]
        for name in beating:
            self.listener.send(self._controller, Posts([(name, self._beat)]))
        return len(beating)


def _simulate(pipe: Pipe, beats: ctypes.c_longlong, count: int, script: Sequence[int]) -> None:
    raise_descriptor_limit()
    lead, poller = ScriptedLead(script), zmq.Poller()
    reading, meeting = (
        Reading(cpu_percent=100.0, memory_bytes=4 * GIB, gpu=_GPU),
        Rendezvous("", 0, *[lead.inbox.endpoint] * 2),
    )
    beat = msgspec.msgpack.encode(Heartbeat(os.getpid(), Vitals(phase="serving"), None, reading, meeting, _READY))
    nodes = {
        (node := _Node(beat, time.monotonic() + number / count / 2)).listener.socket: node for number in range(count)
    }
    for socket in nodes:
        poller.register(socket, zmq.POLLIN)
    pipe.send([node.listener.endpoint for node in nodes.values()])
    with contextlib.suppress(EOFError, KeyboardInterrupt):  # its parent is gone
        while True:
            for socket, _ in poller.poll(math.ceil(lead.step_if_due() * 1000)):
                nodes[socket].receive()
            name, cause = pipe.recv() if pipe.poll() else ("", "")
            for node in nodes.values():
                node.end(name, Exit(-9, 0, trouble=cause))
                beats.value += node.send_if_due(time.monotonic())
