"""A rank from its first message to its last step."""

import contextlib
import gc
import importlib
import time
from collections.abc import Iterator
from typing import NoReturn

import torch
from packaging.specifiers import SpecifierSet
from torch.distributed import Store  # type: ignore[attr-defined]

from muster.errors import DeploymentError
from muster.kernels.layers.registry import layer_kernels
from muster.protocol.heartbeat import Heart, Rendezvous
from muster.protocol.inbox import Inbox
from muster.protocol.rank import WorkerSpec
from muster.protocol.wire import Connection, Listener
from muster.workers.distributed.collectives import Communicator, host_store, join_store, peer_timeout_s
from muster.workers.engine import loops
from muster.workers.engine.startup import copier_for, start
from muster.workers.process.directives import DirectiveHandler
from muster.workers.process.fixed_prompt import ask_now_and_then
from muster.workers.process.self_checks import CheckedSteps, SelfChecks
from muster.workers.process.stopwatch import TimedVitals
from muster.workers.scheduling.scheduler import Capacity, Scheduler
from muster.workers.scheduling.steps import Joined
from muster.workers.weights.resident import Resident

_TRITON_KEY_IN = SpecifierSet(">=3.6,<3.8")  # the releases that are known to have this function of their own


def preload_kernels() -> None:
    """For a spare: the slow part of a first kernel that needs no GPU. If it fails, so will the rank, and say why."""
    if not torch.version.cuda:
        return
    with contextlib.suppress(ImportError):
        layer_kernels(torch.device("cuda"))
        _hash_triton()


def _hash_triton() -> None:
    """Triton hashes all of its own files once, to name the kernels in its cache."""
    if importlib.import_module("triton").__version__ in _TRITON_KEY_IN:
        importlib.import_module("triton.runtime.cache").triton_key()


def serve(spec: WorkerSpec, vitals: TimedVitals, heart: Heart) -> NoReturn:
    """Runs on the rank's compute thread until it raises or the process ends."""
    vitals.enter("connecting")
    first, *others = spec.plan.mesh.replica(spec.plan.ranks[spec.rank].dp_rank)
    try:
        if spec.rank == first:
            _lead(spec, vitals, heart, [_peer_name(rank) for rank in others])
        _follow(spec, vitals, heart)
    except torch.OutOfMemoryError as error:
        raise DeploymentError(
            f"the GPU ran out of memory while {vitals.phase}; lower --gpu-memory-utilization or "
            f"--chunked-prefill-size, or use more GPUs. {'. '.join(str(error).split('. ')[1:3])}."
        ) from error


def _lead(spec: WorkerSpec, vitals: TimedVitals, heart: Heart, followers: list[bytes]) -> NoReturn:
    store = host_store(spec.host)
    steps: Listener[loops.FromFollower] = Listener(spec.host, loops.FromFollower)
    inbox = Inbox(spec.host, silence_s=2 * spec.health.orphan_timeout)
    heart.publish(Rendezvous(spec.host, store.port, steps.endpoint, inbox.endpoint))
    absent = set(followers)
    with vitals.in_collective("rendezvous"):
        patience = _patience(spec, "the replica's other ranks")
        while absent:
            absent -= {peer for peer, _ in steps.receive(next(patience))}
    flight, capacity, directives = _start(spec, vitals, heart, store)
    ask_now_and_then(spec, inbox.endpoint, vitals)
    with contextlib.closing(inbox):  # so that fronts learn of a failure even if there is no controller to tell them
        loops.lead(Scheduler(capacity), flight, inbox, steps, followers, directives)


def _follow(spec: WorkerSpec, vitals: TimedVitals, heart: Heart) -> NoReturn:
    with vitals.in_collective("rendezvous"):
        meeting = next(filter(None, (heart.await_rendezvous(wait_s) for wait_s in _patience(spec, "its lead"))))
        leader: Connection[loops.ToFollower] = Connection(meeting.steps, _peer_name(spec.rank), loops.ToFollower)
        leader.send(Joined())
        store = join_store(meeting.host, meeting.store_port)
    flight, _, directives = _start(spec, vitals, heart, store)
    loops.follow(flight, leader, directives)


def _start(
    spec: WorkerSpec, vitals: TimedVitals, heart: Heart, store: Store
) -> tuple[loops.InFlightSteps, Capacity, DirectiveHandler]:
    device, mesh, timeout_s = torch.device("cpu"), spec.plan.mesh, peer_timeout_s(spec.health)
    if spec.plan.device == "cuda":
        device = torch.device("cuda", spec.cuda_device)
        torch.cuda.set_device(device)
    peers = Communicator(mesh, spec.rank, vitals)
    peers.connect(store, device, timeout_s)
    resident = Resident(spec, device, vitals)
    runner, capacity, ready = start(spec, resident, peers, vitals)
    copier = copier_for(spec, runner.stage, resident)
    gc.freeze()  # or a full collection would walk all of torch's objects between two steps
    vitals.enter("serving")
    directives = DirectiveHandler(spec, resident, vitals, heart)
    checks = SelfChecks(runner, resident, vitals, heart)
    heart.report_ready(ready)
    flight = CheckedSteps(checks, runner, vitals, copier, alone=mesh.replica_size == 1, timeout_s=timeout_s)
    return flight, capacity, directives


def _peer_name(rank: int) -> bytes:
    return b"rank %d" % rank


def _patience(spec: WorkerSpec, awaited: str) -> Iterator[float]:
    """Yields the seconds that are left to wait, and raises once there are none."""
    timeout_s = peer_timeout_s(spec.health)
    deadline = time.monotonic() + timeout_s
    while (left_s := deadline - time.monotonic()) > 0:
        yield min(left_s, loops.IDLE_S)
    raise DeploymentError(f"rank {spec.rank} heard nothing from {awaited} in {timeout_s:g} s")
