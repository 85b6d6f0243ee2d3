"""The nodes of a Ray cluster, and running a function on them."""

import contextlib
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray

from muster.cluster.private import OwnNode, PrivateRay
from muster.cluster.ray_internals import HEAD_RESOURCE
from muster.cluster.ray_node import NODE_RANK_LABEL
from muster.cluster.session import abandon_session, ray_session
from muster.errors import ClusterError, MusterError

T = TypeVar("T")
Row = dict[str, Any]  # of `ray.nodes()`

NODE_ID_LABEL = "ray.io/node-id"
_NODE_GROUP_LABEL = "ray.io/node-group"  # on the nodes that KubeRay or Ray's cluster launcher started
CALL_S = 60  # a first call starts a Python on the node
_LINGER_S = 5  # after a caller's last answer, since calls come in runs
_LOOK_S = 0.25


@dataclass(frozen=True)
class Member:
    """A live node, as Ray lists it."""

    name: str  # its hostname, made unique
    id: str
    address: str
    gpus: int  # Ray's count, free or not
    hostname: str = ""
    node_rank: int | None = None  # in a cluster that muster formed
    is_head: bool = False
    is_managed: bool = False  # an autoscaler may have started it

    @property
    def is_reclaimable(self) -> bool:
        """Whether an autoscaler may take it back once it is idle."""
        return self.is_managed and not self.is_head

    @property
    def selector(self) -> dict[str, str]:
        return {NODE_ID_LABEL: self.id}


class Caller:
    """Runs functions on its node, side by side. It holds no resources, but Ray counts its node as busy."""

    def call(self, function: Callable[..., T], *args: object) -> T:
        return function(*args)


_CallerActor: Any = ray.remote(Caller)  # made once, since Ray stores each such class in the cluster for good


class _Line:
    """To one node's `Caller`."""

    def __init__(self, member: Member) -> None:
        options = {"num_cpus": 0, "max_concurrency": 64, "max_restarts": -1, "label_selector": member.selector}
        self._caller = _CallerActor.options(**options).remote()
        self._open: list[ray.ObjectRef[Any]] = []
        self.used_at = time.monotonic()

    def call(self, function: Callable[..., T], *args: object) -> "ray.ObjectRef[T]":
        self._forget_answered()
        self._open.append(call := self._caller.call.remote(function, *args))
        return call

    def idle_s(self) -> float:
        self._forget_answered()
        return time.monotonic() - self.used_at

    def close(self) -> None:
        ray.kill(self._caller)

    def _forget_answered(self) -> None:
        if self._open:
            self.used_at = time.monotonic()
            self._open = ray.wait(self._open, num_returns=len(self._open), timeout=0, fetch_local=False)[1]


class Cluster:
    def __init__(self, private: PrivateRay | None, interrupted: threading.Event | None = None) -> None:
        self.private, self.interrupted = private, interrupted or threading.Event()
        self.address: str = ray.get_runtime_context().gcs_address
        self.own_address: str = ray.util.get_node_ip_address()
        self._lines: dict[str, _Line] = {}  # by node id
        # By node id. A node keeps its name when a namesake comes or goes, and gets it back if it returns.
        self.names: dict[str, str] = {}
        self.former_names: Collection[str] = ()  # in a cluster that is formed anew, whose nodes call one by one
        self._replaced: set[str] = set()
        self._lock = threading.Lock()

    def members(self) -> list[Member]:
        """By --node-rank if they have one. Otherwise this process's own node first, then by name."""
        rows = sorted((row for row in ray.nodes() if row["Alive"]), key=lambda row: row["NodeID"])
        members = []
        with self._lock:
            rows = self._without_replaced(rows)
            hosts = Counter(row["NodeManagerHostname"] for row in rows)
            self.names = {row["NodeID"]: self.names[row["NodeID"]] for row in rows if row["NodeID"] in self.names}
            taken = set(self.names.values())
            for row in rows:
                host, node_id, address = row["NodeManagerHostname"], row["NodeID"], row["NodeManagerAddress"]
                label = row["Labels"].get(NODE_RANK_LABEL)
                if node_id not in self.names:
                    choices = [f"{host}@{each}" for each in (label or address, node_id[:8], node_id[-8:], node_id)]
                    if hosts[host] == 1 and choices[0] not in self.former_names:
                        choices.insert(0, host)
                    self.names[node_id] = next(name for name in choices if name not in taken)
                    taken.add(self.names[node_id])
                gpus, node_rank = int(row["Resources"].get("GPU", 0)), int(label) if label else None
                is_head, is_managed = HEAD_RESOURCE in row["Resources"], _NODE_GROUP_LABEL in row["Labels"]
                members.append(
                    Member(self.names[node_id], node_id, address, gpus, host, node_rank, is_head, is_managed)
                )
        return sorted(members, key=lambda one: (one.node_rank or 0, one.address != self.own_address, _order(one.name)))

    def _without_replaced(self, rows: list[Row]) -> list[Row]:
        """Ray lists a crashed node for a while. One that is started there meanwhile must get its name and its marks."""
        for new in (row for row in rows if row["NodeID"] not in {*self.names, *self._replaced}):
            for old in rows:
                if old is not new and old["NodeManagerAddress"] == new["NodeManagerAddress"]:
                    same_port = old["NodeManagerPort"] == new["NodeManagerPort"]
                    if (same_port and old["NodeID"] in self.names) or _refuses(old):
                        self._replaced.add(old["NodeID"])
        return [row for row in rows if row["NodeID"] not in self._replaced]

    def submit(self, member: Member, function: Callable[..., T], *args: object) -> "ray.ObjectRef[T]":
        """Runs `function(*args)` on the node. The reference is for `collect`."""
        self.check()
        with self._lock:
            return self._line(member).call(function, *args)

    def has_caller(self, member: Member) -> bool:
        """Otherwise the next call must start a Python there."""
        return member.id in self._lines

    def occupy(self, nodes: Collection[str]) -> None:
        """Keeps the autoscaler from taking these nodes back, and lets it have the others. Call it again and again.

        Ray knows nothing of muster's agents, fronts and controller. It does see a caller.
        """
        members = {member.id: member for member in self.members()}
        with self._lock:
            for member in members.values():
                if member.is_reclaimable and member.name in nodes:
                    self._line(member).used_at = time.monotonic()
            for node_id, line in list(self._lines.items()):
                if node_id not in members or (members[node_id].is_reclaimable and line.idle_s() > _LINGER_S):
                    self._lines.pop(node_id).close()

    def _line(self, member: Member) -> _Line:
        if member.id not in self._lines:
            self._lines[member.id] = _Line(member)
        return self._lines[member.id]

    def collect(
        self, calls: "Mapping[Member, ray.ObjectRef[T]]", timeout_s: float = CALL_S
    ) -> dict[Member, T | MusterError]:
        """Each node's answer. One that fails or is late has an error as its answer."""
        self.wait(list(calls.values()), timeout_s)
        answers: dict[Member, T | MusterError] = {}
        for member, call in calls.items():
            try:
                answers[member] = ray.get(call, timeout=0.01)
            except ray.exceptions.GetTimeoutError:
                answers[member] = ClusterError(f"node {member.name} did not answer within {timeout_s:g} s")
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None)
                unforeseen = ClusterError(f"node {member.name}: {describe_ray_error(error)}")
                answers[member] = cause if isinstance(cause, MusterError) else unforeseen
        return answers

    def ask(
        self, members: Sequence[Member], function: Callable[..., T], *args: object, timeout_s: float = CALL_S
    ) -> dict[Member, T | MusterError]:
        """Runs `function(*args)` on all these nodes at once."""
        return self.collect({member: self.submit(member, function, *args) for member in members}, timeout_s)

    def wait(self, calls: "list[ray.ObjectRef[T]]", timeout_s: float) -> "set[ray.ObjectRef[T]]":
        """Those that are done, once all are or the time is up."""
        deadline, left = time.monotonic() + timeout_s, calls
        while left:
            self.check()
            wait_s = max(0.0, min(_LOOK_S, deadline - time.monotonic()))
            left = ray.wait(left, num_returns=len(left), timeout=wait_s)[1]
            if not wait_s:
                break
        return set(calls) - set(left)

    def check(self) -> None:
        """Whatever waits on the cluster calls this often, so that a stop need not wait for it."""
        if self.interrupted.is_set():
            raise ClusterError("the deployment is stopping")

    def abandon(self) -> None:
        """Before `close`, if the head is down."""
        self._lines.clear()
        abandon_session()

    def close(self) -> None:
        with self._lock:
            for line in self._lines.values():
                line.close()
            self._lines.clear()


def _refuses(row: Row) -> bool:
    try:
        socket.create_connection((row["NodeManagerAddress"], row["NodeManagerPort"]), _LOOK_S).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _order(name: str) -> str:
    """Puts gpu2 before gpu10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def describe_ray_error(error: BaseException) -> str:
    """The line of a Ray error that says what happened."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if missing := next((line for line in lines if line.startswith(("ModuleNotFoundError", "ImportError"))), None):
        return f"its Python cannot load muster ({missing}); install the same muster there"
    return lines[-1] if lines else type(error).__name__


@contextlib.contextmanager
def open_cluster(address: str | OwnNode, interrupted: threading.Event | None = None) -> Iterator[Cluster]:
    """`address` is what `session.shared_address` gave, or a `PrivateRay` where that was None."""
    with ray_session(address) as private, contextlib.closing(Cluster(private, interrupted)) as cluster:
        yield cluster
