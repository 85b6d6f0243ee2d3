"""The `Child` that holds one Ray node of muster's own.

It is sent a `NodeSpec`, answers with the cluster's address, and ends if Ray fails, then or later. When its input
closes, which it does however its parent ends, it takes the node down and removes its folder.
"""

import contextlib
import os
import queue
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from muster.cluster.ray_internals import node_starter
from muster.errors import ClusterError
from muster.system.processes import ProcessId, end_processes, own_id
from muster.system.signals import block_slurms_sigterm

T = TypeVar("T")

NODE_RANK_LABEL = "muster-node-rank"
_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum; no tensor passes through it
_WATCH_S = 0.5


class NodeSpec(msgspec.Struct, frozen=True, kw_only=True):
    gpus: int
    host: str  # numeric; where other nodes reach this one. At 127.0.0.1, Ray listens on loopback alone
    head: str | None = None  # the address to join; None makes this the head
    node_rank: int | None = None


def main(folder: str) -> Iterator[str]:
    signal.signal(signal.SIGTERM, lambda *_: None)  # the parent alone decides when this ends
    block_slurms_sigterm()
    specs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    taking_down = threading.Lock()
    threading.Thread(target=_leave_with_parent, args=(folder, specs, taking_down), daemon=True).start()
    try:
        yield from _run_node(folder, specs)
    finally:
        with taking_down:
            _take_down(folder)


def _run_node(folder: str, specs: "queue.SimpleQueue[bytes]") -> Iterator[str]:
    start = node_starter()
    spec = msgspec.json.decode(specs.get(), type=NodeSpec)
    node = _until_started(
        lambda: start(
            gcs_address=spec.head,
            node_ip_address=spec.host,
            num_cpus=0,  # Ray would start an idle worker for each
            num_gpus=spec.gpus,
            labels={} if spec.node_rank is None else {NODE_RANK_LABEL: str(spec.node_rank)},
            object_store_memory=_OBJECT_STORE_BYTES,
            temp_dir=folder,
        )
    )
    yield node.address
    while not (dead := node.dead_processes()):
        time.sleep(_WATCH_S)
    raise ClusterError(", ".join(f"Ray's {name} ended with status {process.returncode}" for name, process in dead))


def _until_started(start: Callable[[], T]) -> T:
    """Ray gives each of its parts a fixed time to start, which a busy machine misses. The parent keeps the deadline."""
    while True:
        try:
            return start()
        except Exception as error:
            if not isinstance(error, TimeoutError) and "timed out" not in str(error).lower():
                raise
            print(f"Starting Ray again: {error}", file=sys.stderr, flush=True)
            _end_children()


def _leave_with_parent(folder: str, specs: "queue.SimpleQueue[bytes]", taking_down: threading.Lock) -> None:
    for line in sys.stdin.buffer:
        specs.put(line)
    with taking_down:
        _take_down(folder)
        os.killpg(0, signal.SIGKILL)  # its own session: itself, and whatever was orphaned on the way


def _take_down(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # at once, as this process may be killed in a moment
    _end_children()
    shutil.rmtree(folder, ignore_errors=True)


def _end_children() -> None:
    for _ in range(3):  # Ray may be in the middle of starting a process
        children = []
        for child in process.children() if (process := own_id().find()) else ():
            with contextlib.suppress(Exception):
                children.append(ProcessId.of(child.pid))
        if not any(child.find() for child in children):
            break
        end_processes(children, timeout_s=10)
        time.sleep(0.02)
