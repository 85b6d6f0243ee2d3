"""The exchanges between the ranks of one replica, which is a torch.distributed world of its own."""

import ctypes
import os
import platform
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]
from torch.nn import functional

from muster.configs.health import HealthSettings
from muster.errors import DeploymentError
from muster.protocol.vitals import Vitals
from muster.system.nccl import FIRST_ALL_REDUCE, NVLS_ADVICE, nccl_transports, open_log, read_log
from muster.topology.mesh import Axis, Mesh
from muster.workers.distributed.all_reduce import Method, fastest_all_reduce, plain_all_reduce

# A peer may load for as long as it makes progress. The controller judges that, and ends the replica if it stalls.
START_TIMEOUT = timedelta(days=1)
QUEUED = "exchanges queued on the GPU"
# torch 2.13 renamed these, and warns at the names that 2.11 has.
_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def peer_timeout_s(health: HealthSettings) -> float:
    """A last resort. It is longer than the controller's deadlines, since only the controller can name the culprit."""
    return 2 * max(health.step_timeout, health.load_timeout)


def host_store(host: str) -> TCPStore:
    """Left to bind by itself, a store would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    address, port = listener.getsockname()[:2]
    with _without_dns():
        return TCPStore(
            address, port, None, True, START_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def join_store(host: str, port: int, size: int | None = None, timeout: timedelta = START_TIMEOUT) -> TCPStore:
    address = str(socket.getaddrinfo(host, port)[0][4][0])
    with _without_dns():
        return TCPStore(address, port, size, timeout=timeout)


def join_world(store: Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
    """From torch 2.15, NCCL groups ignore `set_device` and take the GPU that LOCAL_RANK names, inherited or not.

    `device_id` would name it too, but makes the older backend put all sends and receives on one communicator.
    """
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)
    else:
        _stop_preempting()
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _stop_preempting() -> None:
    """For this thread and those that it starts. Gloo's would preempt the holder of a lock, and then spin on that."""
    with suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def _without_dns() -> Iterator[None]:
    """Makes this thread's DNS queries fail unsent, where the C library is glibc 2, whose ABI fixes the fields below.

    A store asks the name server about every address, loopback too, only to word its log lines. That is traffic out of a
    private launch, and a stall where the server is slow. After one such failure torch stops asking for good.
    """
    library, version = platform.libc_ver()
    if library != "glibc" or not version.startswith("2."):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.__res_init()
    libc.__res_state.restype = ctypes.POINTER(ctypes.c_int)
    settings = libc.__res_state()  # resolv.h: the timeout, then the number of attempts
    attempts, settings[1] = settings[1], 0
    try:
        yield
    finally:
        settings[1] = attempts


class Communicator:
    """One rank's view of its replica. On a GPU an exchange is only queued, so it can be captured in a graph.

    Its group is its attention group within its stage, which without such groups is the whole stage.
    """

    def __init__(self, mesh: Mesh, rank: int, vitals: Vitals) -> None:
        _, self.pp_rank, self.tp_rank = at = mesh.coordinates(rank)
        self.group, self.group_rank = mesh.in_group(at.tp_rank)
        self.pp, self.groups, self.group_size = mesh.pp, mesh.attn_dp_size, mesh.group_size
        self.mesh = replace(mesh, dp=1)
        self._rank = self.mesh.rank(0, at.pp_rank, at.tp_rank)
        self._vitals = vitals
        self.transports: tuple[str, ...] = ()  # as NCCL names them, once connected
        self._store: Store | None = None
        self._within: dist.ProcessGroup | None = None  # its group
        self._across: dist.ProcessGroup | None = None  # a rank of each group of its stage
        self._pipeline: dist.ProcessGroup | None = None  # a rank of each stage
        self._fast_sum: Method | None = None

    def connect(self, store: Store, device: torch.device, timeout_s: float) -> None:
        """A replica of one rank needs no connection."""
        mesh, timeout = self.mesh, timedelta(seconds=timeout_s)
        self._store = store
        if mesh.size == 1:
            return
        log = open_log() if device.type == "cuda" else None
        with self._vitals.in_collective("rendezvous"):
            join_world(store, self._rank, mesh.size, device, timeout)
            self._within = self._along("attn_tp", timeout)
            self._across = self._along("attn_dp", timeout)
            self._pipeline = self._along("pp", timeout)
        store.set_timeout(START_TIMEOUT)
        self._try_exchanges(device)
        self.least("first exchanges")
        self.transports = nccl_transports(read_log(log)) if device.type == "cuda" else ("gloo",)

    def _along(self, axis: Axis, timeout: timedelta) -> dist.ProcessGroup | None:
        lines = dict.fromkeys(self.mesh.peers(rank, axis) for rank in range(self.mesh.size))
        if len(lines) == self.mesh.size:
            return None
        return dist.new_subgroups_by_enumeration(list(map(list, lines)), timeout=timeout)[0]

    def _try_exchanges(self, device: torch.device) -> None:
        """NCCL connects at its first use, which would otherwise come only after the weights have loaded."""

        def exchange(name: str, call: Callable[[Tensor], object], value: int, expected: int) -> None:
            advice = "run `muster check-env --network`"
            if name == FIRST_ALL_REDUCE and dist.get_backend() == "nccl":
                advice += f"; {NVLS_ADVICE}"
            try:
                with self._vitals.in_collective(name):
                    call(tensor := torch.tensor([value], device=device))
                    found = tensor.item()
            except dist.DistBackendError as error:
                cause = str(error).strip().splitlines()[-1]  # torch ends with NCCL's own last words
                raise DeploymentError(f"{name} failed ({cause}); {advice}") from error
            if found != expected:
                raise DeploymentError(f"{name} gave {found} instead of {expected}; {advice}")

        def round_trip(tensor: Tensor) -> None:
            tensor.copy_(_scattered(_gathered(tensor, self._across), self._across))

        rank, mesh, size = self._rank, self.mesh, self.group_size
        if size > 1:
            total = size * (size + 1) // 2
            exchange(FIRST_ALL_REDUCE, partial(dist.all_reduce, group=self._within), self.group_rank + 1, total)
        if self.groups > 1:
            exchange("its first exchange between attention groups", round_trip, rank + 1, (rank + 1) * self.groups)
        self._vitals.done += 1
        if self.pp_rank > 0:
            source = mesh.rank(0, self.pp_rank - 1, self.tp_rank)
            exchange("its first receive from the previous stage", partial(dist.recv, src=source), -1, source)
        if self.pp_rank < mesh.pp - 1:
            target = mesh.rank(0, self.pp_rank + 1, self.tp_rank)
            exchange("its first send to the next stage", partial(dist.send, dst=target), rank, rank)
        if mesh.pp > 1:
            exchange("its first tokens from the last stage", lambda t: self.send_back(t)(), self.pp_rank, mesh.pp - 1)
        self._vitals.done += 1

    def choose_all_reduce(self, like: Tensor, *, one_node: bool, required: bool) -> None:
        if self._within is not None:
            with self._vitals.in_collective("its choice of an all-reduce"):
                self._fast_sum = fastest_all_reduce(self._within, like, one_node=one_node, required=required)

    def least(self, topic: str, value: int = 0) -> int:
        """Waits until every rank has named its value for `topic`. For the start only, as it may wait very long."""
        if self._store is None:
            return value
        keys = [f"muster/{topic}/{rank}" for rank in range(self.mesh.size)]
        with self._vitals.in_collective(f"wait for {topic}"):
            self._store.set(keys[self._rank], str(value))
            return min(int(self._store.get(key)) for key in keys)

    def drain(self) -> None:
        """Waits for the GPU, whose queue may in turn be waiting for a peer."""
        with self._vitals.in_collective(QUEUED) if self.mesh.size > 1 else nullcontext():
            torch.cuda.synchronize()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Within its group. `tensor` may be overwritten."""
        if self.group_size > 1:
            with self._vitals.in_collective("all-reduce"):
                return self._fast_sum(tensor) if self._fast_sum else plain_all_reduce(self._within, tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """The tensor of every rank of its group, along a new first dimension."""
        gathered = tensor.new_empty(self.group_size, *tensor.shape)
        with self._vitals.in_collective("all-gather"):
            dist.all_gather(list(gathered), tensor, group=self._within)
        return gathered

    def own_rows(self, count: int) -> slice:
        """This rank's share of rows that all ranks of its group have. The last shares may be short, or empty."""
        each = -(-count // self.group_size)
        return slice(min(self.group_rank * each, count), min((self.group_rank + 1) * each, count))

    def join_rows(self, own: Tensor, count: int) -> Tensor:
        """All `count` rows of a matrix, from each rank's `own_rows`."""
        if lacking := -(-count // self.group_size) - len(own):
            own = functional.pad(own, (0, 0, 0, lacking))
        with self._vitals.in_collective("all-gather"):
            return _gathered(own, self._within)[:count]

    def gather_groups(self, rows: Tensor) -> Tensor:
        """The rows of all groups, end to end. Each has equally many."""
        with self._vitals.in_collective("all-gather between attention groups"):
            return _gathered(rows, self._across)

    def scatter_groups(self, rows: Tensor) -> Tensor:
        """Of rows in the order of `gather_groups`, this group's own, summed over one rank of each group."""
        with self._vitals.in_collective("reduce-scatter between attention groups"):
            return _scattered(rows, self._across)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From its group's first rank."""
        if self.group_size > 1:
            with self._vitals.in_collective("broadcast"):
                dist.broadcast(tensor, group=self._within, group_src=0)
        return tensor

    def send_on(self, tensor: Tensor) -> None:
        with self._vitals.in_collective("send to the next stage"):
            dist.send(tensor, self.mesh.rank(0, self.pp_rank + 1, self.tp_rank))

    def send_back(self, tensor: Tensor) -> Callable[[], None]:
        """Starts a copy from the last stage to the others, beside their work. The result waits for it."""
        work = dist.broadcast(tensor, group=self._pipeline, group_src=self.pp - 1, async_op=True)

        def wait() -> None:
            with self._vitals.in_collective("tokens from the last stage"):
                work.wait()

        return wait

    def receive(self, tensor: Tensor) -> Tensor:
        with self._vitals.in_collective("receive from the previous stage"):
            dist.recv(tensor, self.mesh.rank(0, self.pp_rank - 1, self.tp_rank))
        return tensor


def _gathered(rows: Tensor, ranks: dist.ProcessGroup | None) -> Tensor:
    result = rows.new_empty(dist.get_world_size(ranks) * len(rows), *rows.shape[1:])
    _ALL_GATHER(result, rows.contiguous(), group=ranks)
    return result


def _scattered(rows: Tensor, ranks: dist.ProcessGroup | None) -> Tensor:
    result = rows.new_empty(len(rows) // dist.get_world_size(ranks), *rows.shape[1:])
    _REDUCE_SCATTER(result, rows.contiguous(), group=ranks)
    return result
