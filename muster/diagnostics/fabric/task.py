"""What one node is asked to do in one run of a collective, and what its ranks answer."""

import msgspec

from muster.system.network import Address


class CollectiveTask(msgspec.Struct, frozen=True, kw_only=True):
    store: Address  # on the node of rank 0
    first_rank: int
    world: int
    devices: tuple[str | None, ...]  # one a rank here: an entry for CUDA_VISIBLE_DEVICES, or None for gloo
    measure: bool  # also time the all-reduce, and check and time a matmul on each GPU
    timeout_s: float
    compare: bool = False  # also time the methods that --all-reduce auto chooses among


class RankResult(msgspec.Struct, kw_only=True):
    stage: str = "starting"  # the last that it entered
    error: str | None = None
    tflops: float | None = None
    gbyte_per_s: float | None = None
    transports: tuple[str, ...] = ()
    times: list[tuple[str, int, float]] = []  # a method, bytes and microseconds
    unavailable: str | None = None  # why there are none


GPU_STAGES = ("opening its GPU", "multiplying matrices")  # these involve no peer
DONE = "done"
