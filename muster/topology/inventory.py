"""The hardware that a plan may use."""

import msgspec

from muster.configs.gpus import Capability


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    id: int  # its place among the node's visible GPUs; --base-gpu-id and --exclude count in these
    device: str  # its entry in CUDA_VISIBLE_DEVICES, which is also Ray's name for it: a physical index, UUID or MIG id
    memory_bytes: int | None = None  # None where it is not known, as for a logical GPU that NVML cannot see
    free_bytes: int | None = None
    name: str | None = None
    uuid: str | None = None
    nvlink_group: int | None = None  # equal among the GPUs of a node that are linked to each other
    numa_node: int | None = None
    capability: Capability | None = None


class Node(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # unique in an inventory
    gpus: tuple[Gpu, ...] = ()  # only those that are free to use, so ids may have gaps
    memory_bytes: int | None = None  # available host memory
    cpus: int | None = None
    taken_gpus: int = 0  # held by others, and so not in `gpus`; a full GPU cluster must not pass for a CPU one
    own_ranks: int = 0  # of the deployment's other replicas
    is_reclaimable: bool = False  # an autoscaler may take it back while it is empty


Inventory = tuple[Node, ...]
