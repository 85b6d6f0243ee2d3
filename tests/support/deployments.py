"""Real deployments without Ray: the controller, an agent, a front and the ranks, forked with torch loaded."""

import contextlib
import functools
import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing.reduction import DupFd
from pathlib import Path

import httpx
import msgspec
import psutil

from muster.cluster.environment import network_environment
from muster.cluster.placement import Placement, Site, without
from muster.configs.options import load_settings
from muster.downloads import local_checkpoint
from muster.errors import PlanError
from muster.front.main import run_front
from muster.launcher.agent.reaper import spawn
from muster.launcher.agent.watchdog import keep_watch
from muster.launcher.api import deployment as api
from muster.launcher.controller.hosting import View
from muster.launcher.workloads.http import monitor
from muster.launcher.workloads.native.workload import Native
from muster.protocol.agent_link import await_spec
from muster.protocol.fronts import FrontSpec
from muster.protocol.rank import WorkerSpec
from muster.system.network import LOOPBACK
from muster.system.processes import ProcessId
from muster.topology.described import equal_nodes
from muster.topology.planner import make_plan
from muster.topology.probe import local_node
from muster.workers.process.rank import run_rank
from tests.support.logical_gpus import on_the_cpu

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["muster.workers.process.worker", "tests.support.sabotage", __name__])
NO_TLS = {"trust_env": False, "verify": False}  # for httpx: loading the certificates takes longer than most requests


def deploy(model, *, before=None, on_progress=lambda status: None, logical_gpus=0, **options):
    """A started Deployment, for use in `with`. `options` are flags. Each rank calls `before(spec)` ahead of serving.

    With `logical_gpus`, the ranks are planned onto that many GPUs and compute on the CPU all the same.
    """
    device = {"device": "cuda", "dtype": "float32"} if logical_gpus else {"device": "cpu"}
    settings = load_settings({"model": model and str(model), "port": 0} | device | options)
    return api.start(settings, hosting=lambda _: ProcessHosting(before, logical_gpus), on_progress=on_progress)


def held_gpus(deployment):
    return {int(device) for _, device in deployment._attached.controller.context.hosting.held}


def held_shards(deployment, count):
    """The files of shared memory that its watchdog holds, once they are that many."""
    watchdog, found = psutil.Process(deployment.status().agents[0].pid).ppid(), set()

    def are_there():
        found.clear()
        for descriptor in Path(f"/proc/{watchdog}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found.update([descriptor.stat().st_ino] if "muster-weights" in str(descriptor.readlink()) else [])
        return len(found) == count

    wait_for(are_there, what=f"{count} shards")
    return found


def post(deployment, path, *, headers=None, **body):
    return httpx.post(deployment.url + path, json=body or None, headers=headers, timeout=180, **NO_TLS)


def wait_for(condition, timeout_s=30, what=None):
    """Polls, less and less often, until `condition()` is true, and returns its value."""
    began = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout_s, f"after {timeout_s} s, still waiting for {what or condition}"
        time.sleep(min(0.02 + waited_s / 25, 0.2))
    return value


def _fork(before, logical, process, environment, descriptors):
    """In place of a new Python, which would import torch again."""
    if process.module in (None, monitor.__name__):
        return spawn(process, environment, descriptors)
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        for number, descriptor in enumerate(descriptors[:3]):
            os.dup2(descriptor, number)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        os.environ.clear()
        os.environ.update(environment)
        if process.listener:
            run_front(msgspec.msgpack.decode(process.spec, type=FrontSpec))
            os._exit(0)
        spec = msgspec.msgpack.decode(process.spec, type=WorkerSpec) if process.spec else await_spec(WorkerSpec)
        spec = on_the_cpu(spec) if logical else spec
        if before is not None:
            before(spec)
        run_rank(spec)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class _Inherited(int):
    """A descriptor, on its way through the fork server."""

    def __reduce__(self):
        return _detached, (DupFd(int(self)),)


def _detached(duplicate):
    return duplicate.detach()


class ProcessHosting:
    private = starts_ray = True

    def __init__(self, before=None, logical_gpus=0):
        self._spawn = functools.partial(_fork, before, bool(logical_gpus))
        self._nodes = equal_nodes(1, logical_gpus) if logical_gpus else (local_node(),)
        self.held, self._drained, self._incidents = set(), frozenset(), ()

    def daemonize(self, orders, ports, held):
        ports = {key: _Inherited(descriptor) for key, descriptor in ports.items()}
        process = FORKS.Process(target=keep_watch, args=(orders, ports, self._spawn), daemon=True)
        process.start()
        return ProcessId.of(process.pid)

    def connect(self, state, announce):
        return None

    def look(self):
        gpus = {node.name: len(node.gpus) for node in self._nodes}
        return View({name: name for name in gpus}, self._drained, gpus=gpus, incidents=self._incidents)

    def remember(self, incidents):
        self._incidents += tuple(incidents)

    def mark(self, node, *, drained):
        self._drained = self._drained | {node} if drained else self._drained - {node}

    def free_gpus(self):
        return {}

    def reserve(self, workload, request):
        nodes = without(self._nodes, request.without_gpus)
        if not (nodes := tuple(node for node in nodes if node.name not in request.without_nodes)):
            raise PlanError("no node is left")
        plan = make_plan(request.settings, nodes, workload.geometry)
        site = Site(address=LOOPBACK, variables=network_environment("lo", LOOPBACK))
        return Placement(plan, {place.node: site for place in plan.ranks})

    def prepare(self, workload, placement, announce, *, check):
        folder = local_checkpoint(workload.source, workload.settings.model) if isinstance(workload, Native) else None
        sites = {node: msgspec.structs.replace(site, checkpoint=folder) for node, site in placement.sites.items()}
        return Placement(placement.plan, sites)

    def hold(self, gpus):
        self.held = gpus
        return set()

    def _nothing(self, *_, **__):
        pass

    begin = await_gpus = interrupt = release = close = _nothing
