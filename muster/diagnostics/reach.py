"""Running a function on each of some nodes, whether they are a Ray cluster's or this machine alone."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from muster.cluster.ray_internals import raylets_visible_gpus
from muster.errors import ClusterError, MusterError
from muster.system.children import describe

if TYPE_CHECKING:
    from muster.cluster.nodes import Cluster, Member

T = TypeVar("T")

Answers = dict[str, T | MusterError]  # by node; an error's message does not name the node


class Reach(Protocol):
    def start(self, calls: Mapping[str, Callable[[], T]]) -> Callable[[float], Answers[T]]:
        """Starts each call on its node. What it returns waits for the answers, for at most that many seconds."""


def ask(reach: Reach, calls: Mapping[str, Callable[[], T]], timeout_s: float) -> Answers[T]:
    return reach.start(calls)(timeout_s)


class OverRay:
    def __init__(self, cluster: "Cluster", members: Sequence["Member"]) -> None:
        self._cluster, self._members = cluster, {member.name: member for member in members}

    def start(self, calls: Mapping[str, Callable[[], T]]) -> Callable[[float], Answers[T]]:
        started = {
            self._members[node]: self._cluster.submit(self._members[node], _as_the_raylet, call)
            for node, call in calls.items()
        }

        def wait(timeout_s: float) -> Answers[T]:
            return {
                member.name: ClusterError(str(answer).removeprefix(f"node {member.name}").lstrip(": "))
                if isinstance(answer, MusterError)
                else answer
                for member, answer in self._cluster.collect(started, timeout_s).items()
            }

        return wait


def _as_the_raylet(call: Callable[[], T]) -> T:
    """Ray can be set to hide all GPUs from a worker that holds none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        if (devices := raylets_visible_gpus()) is None:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    return call()


class InThreads:
    """Every node is this process."""

    def start(self, calls: Mapping[str, Callable[[], T]]) -> Callable[[float], Answers[T]]:
        answers: Answers[T] = {}

        def run(node: str) -> None:
            try:
                answers[node] = calls[node]()
            except Exception as error:
                answers[node] = ClusterError(str(error) if isinstance(error, MusterError) else describe(error))

        threads = [threading.Thread(target=run, args=(node,), daemon=True) for node in calls]
        for thread in threads:
            thread.start()

        def wait(timeout_s: float) -> Answers[T]:
            deadline = time.monotonic() + timeout_s
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
            return {node: answers.get(node, ClusterError(f"did not answer within {timeout_s:g} s")) for node in calls}

        return wait
