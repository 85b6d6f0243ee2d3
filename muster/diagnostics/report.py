"""The document that `muster check-env --json` prints. It is a stored format: fields may be added, with defaults."""

from typing import Literal

import msgspec

SCHEMA = 1

Level = Literal["ok", "warning", "error"]


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """Unless a field says otherwise, None is a value that the machine does not tell."""


class System(Record, frozen=True, kw_only=True):
    os: str
    kernel: str
    machine: str
    cpu: str | None
    cpus: int  # those that this process may use
    numa_nodes: int | None
    memory_bytes: int
    available_bytes: int
    hypervisor: str | None  # None on bare metal
    container: str | None  # None outside one


class Limits(Record, frozen=True, kw_only=True):
    shm_bytes: int
    shm_free_bytes: int
    open_files: int | None  # the hard limit, to which Ray raises the soft one; None is unlimited
    locked_bytes: int | None  # None is unlimited


class Disk(Record, frozen=True, kw_only=True):
    use: str
    path: str
    total_bytes: int
    free_bytes: int


class Nic(Record, frozen=True, kw_only=True):
    name: str
    up: bool
    speed_mbps: int | None
    mtu: int
    addresses: tuple[str, ...]


class InfinibandPort(Record, frozen=True, kw_only=True):
    name: str  # as NCCL_IB_HCA spells it, such as mlx5_0:1
    state: str  # ACTIVE, INIT, DOWN, ...
    rate: str | None
    link_layer: str | None  # Ethernet means RoCE


class Verbs(Record, frozen=True, kw_only=True):
    """What a process needs to use those ports. A container shows its host's ports even where it lacks both."""

    devices: bool  # a /dev/infiniband/uverbs* can be opened
    library: bool  # libibverbs loads


class Package(Record, frozen=True, kw_only=True):
    version: str
    path: str  # the folder that it is installed in
    needs: dict[str, str] = {}  # the versions that it asks of torch, Triton and NCCL


class Software(Record, frozen=True, kw_only=True):
    python: str
    executable: str
    torch_cuda: str | None  # None for a build without CUDA
    packages: dict[str, Package]  # by distribution name; only those that are installed


class Toolkit(Record, frozen=True, kw_only=True):
    cuda_home: str | None
    nvcc: str | None
    nvcc_path: str | None


class Toolchain(Record, frozen=True, kw_only=True):
    """What Triton builds its launchers with."""

    compiler: str | None  # None where there is none
    python_headers: str  # the folder
    has_python_h: bool


class GpuUser(Record, frozen=True, kw_only=True):
    pid: int  # as the host numbers it, even inside a container
    memory_bytes: int | None


class MigInstance(Record, frozen=True, kw_only=True):
    uuid: str | None
    memory_bytes: int | None
    free_bytes: int | None
    device: str | None  # as for a Gpu


class Gpu(Record, frozen=True, kw_only=True):
    index: int  # as nvidia-smi counts
    device: str | None = None  # its entry in CUDA_VISIBLE_DEVICES; None where that hides it
    local_index: int | None = None  # as CUDA counts the visible ones
    fault: str | None = None  # why NVML cannot reach it
    name: str | None = None
    uuid: str | None = None
    bus_id: str | None = None
    capability: tuple[int, int] | None = None
    memory_bytes: int | None = None
    free_bytes: int | None = None
    ecc: bool | None = None
    uncorrected_ecc_errors: int | None = None  # since the driver was loaded
    row_remap: Literal["pending", "failed"] | None = None
    recovery_action: int | None = None  # NVML's; 0 is none
    slowed_by: tuple[str, ...] = ()  # its hardware, at that moment
    pcie_replays: int | None = None
    compute_mode: str | None = None
    nvlinks: int = 0  # active
    mig: tuple[MigInstance, ...] | None = None  # None outside MIG mode
    users: tuple[GpuUser, ...] = ()


class Nvidia(Record, frozen=True, kw_only=True):
    absent: str | None = None  # why the machine has no NVIDIA driver
    driver: str | None = None
    cuda: str | None = None  # the newest that the driver supports
    gpus: tuple[Gpu, ...] = ()
    matrix: tuple[tuple[str, ...], ...] = ()  # each pair's connection, in the words of `nvidia-smi topo -m`


class Torch(Record, frozen=True, kw_only=True):
    """What importing it showed."""

    version: str
    path: str
    cudnn: str | None = None
    nccl: str | None = None  # of the library that was loaded
    nccl_built_for: str | None = None
    libraries: dict[str, str] = {}  # the files that were loaded, such as {"nccl": "/usr/lib/libnccl.so.2"}
    architectures: tuple[str, ...] = ()
    cuda_error: str | None = None  # why a CUDA build can use no GPU


class Gap(Record, frozen=True, kw_only=True):
    """Why a part of a node's report is missing. `slow` ran out of time while still at work."""

    kind: Literal["failed", "hung", "slow"]
    reason: str


class NodeReport(Record, frozen=True, kw_only=True):
    """A part that is None has an entry in `gaps`, under its own name or, for the whole node, under "node"."""

    name: str
    address: str | None = None  # Ray's for it
    ray_gpus: int | None = None
    system: System | None = None
    limits: Limits | None = None
    disks: tuple[Disk, ...] | None = None
    nics: tuple[Nic, ...] | None = None
    infiniband: tuple[InfinibandPort, ...] | None = None
    verbs: Verbs | None = None
    software: Software | None = None
    toolkit: Toolkit | None = None
    toolchain: Toolchain | None = None
    nvidia: Nvidia | None = None
    torch: Torch | None = None
    backends: dict[str, str | None] | None = None  # None for one that can run, else the reason
    variables: dict[str, str] | None = None
    gaps: dict[str, Gap] = {}

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.nvidia.gpus if self.nvidia else ()

    @property
    def visible_gpus(self) -> tuple[Gpu, ...]:
        """Those that a process may use whole, in CUDA's order."""
        return tuple(sorted((gpu for gpu in self.gpus if gpu.device), key=lambda gpu: gpu.local_index or 0))

    @property
    def packages(self) -> dict[str, Package]:
        return self.software.packages if self.software else {}

    @property
    def active_ports(self) -> tuple[InfinibandPort, ...]:
        return tuple(port for port in self.infiniband or () if port.state == "ACTIVE")


class Link(Record, frozen=True, kw_only=True):
    """One way between two nodes, over one TCP connection."""

    source: str
    target: str
    error: str | None = None
    round_trip_us: float | None = None
    gbit_per_s: float | None = None


class Collective(Record, frozen=True, kw_only=True):
    """An all-reduce whose sum was checked."""

    backend: Literal["nccl", "gloo"]
    nodes: tuple[str, ...]
    ranks: int
    error: str | None = None
    transports: tuple[str, ...] = ()  # in NCCL's words, such as P2P and NET/IB
    gbyte_per_s: float | None = None  # bus bandwidth, as nccl-tests defines it


class AllReduceTime(Record, frozen=True, kw_only=True):
    """Between the GPUs of one node, by a method whose sums were right."""

    node: str
    method: str
    bytes: int
    us: float


class Matmul(Record, frozen=True, kw_only=True):
    node: str
    device: str
    error: str | None = None
    tflops: float | None = None  # bfloat16


class Network(Record, frozen=True, kw_only=True):
    links: tuple[Link, ...] = ()  # those that were measured, and all that failed
    link_rounds: int = 0
    collectives: tuple[Collective, ...] = ()  # the whole cluster's, then any that narrowed its failure
    matmuls: tuple[Matmul, ...] = ()
    all_reduce_times: tuple[AllReduceTime, ...] = ()


class Finding(Record, frozen=True, kw_only=True):
    level: Level
    node: str | None  # None for the cluster as a whole
    check: str
    message: str
    fix: str | None = None


class Report(Record, frozen=True, kw_only=True):
    schema: int = SCHEMA
    nodes: tuple[NodeReport, ...]
    network: Network | None = None  # with --network
    findings: tuple[Finding, ...]  # errors first, then warnings

    @property
    def ok(self) -> bool:
        """No finding is an error."""
        return all(finding.level != "error" for finding in self.findings)


def error(node: str | None, check: str, message: str, fix: str) -> Finding:
    return Finding(level="error", node=node, check=check, message=message, fix=fix)


def warning(node: str | None, check: str, message: str, fix: str) -> Finding:
    return Finding(level="warning", node=node, check=check, message=message, fix=fix)


def passed(node: str | None, check: str, message: str) -> Finding:
    return Finding(level="ok", node=node, check=check, message=message)
