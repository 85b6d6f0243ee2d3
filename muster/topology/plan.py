"""The result of planning. Workers are handed it and decide nothing again."""

import msgspec

from muster.configs.layout import Device
from muster.configs.model import Precision
from muster.topology.mesh import Mesh


class RankPlan(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    dp_rank: int
    pp_rank: int
    tp_rank: int
    node: str
    node_rank: int
    local_rank: int
    gpu_id: int | None  # Gpu.id; None on a CPU
    gpu_device: str | None = None  # Gpu.device
    numa_node: int | None = None
    # With a model:
    layers: tuple[int, int] | None = None  # half-open
    weight_bytes: int | None = None
    kv_bytes_per_token: int | None = None
    kv_tokens: int | None = None  # an estimate of what fits beside the weights, where memory is known
    # Those that suit its GPU, where that is known. It runs the first whose packages its node has.
    attention_backends: tuple[str, ...] | None = None
    nextn: bool | None = None  # True if it also holds the NextN layer
    attn_dp_rank: int | None = None  # its attention group, where there are several
    state_bytes: int | None = None  # that its linear attention keeps, for --max-running-requests together
    host_cache_bytes: int | None = None  # the limit of its node's host tier
    host_cache_part_bytes: int | None = None  # what it adds to that limit, where that grows with the node's replicas

    @property
    def loaded_layers(self) -> range:
        """As a checkpoint numbers them: the NextN layer follows the last."""
        start, stop = self.layers or (0, 0)
        return range(start, stop + 1 if self.nextn else stop)


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    mesh: Mesh
    device: Device
    ranks: tuple[RankPlan, ...]  # sorted by rank
    ranks_per_gpu: int = 1
    warnings: tuple[str, ...] = ()
    choice: str | None = None  # why this layout, if a size was `auto`
    idle_gpus: int = 0  # that the flags would have let it use
    # With a model:
    precision: Precision | None = None
    context_length: int | None = None
    kv_tokens: int | None = None  # an estimate of what fits in the tightest replica, where memory is known
    hint: str | None = None  # at a setting that would hold more
    prefill: "Plan | None" = None  # of the prefill replicas, in a plan that is only shown

    @property
    def all_ranks(self) -> tuple[RankPlan, ...]:
        return self.ranks + self.prefill.ranks if self.prefill else self.ranks

    @property
    def is_mostly_idle(self) -> bool:
        return self.idle_gpus > len({(rank.node, rank.gpu_id) for rank in self.ranks})

    @property
    def tp(self) -> int:
        return self.mesh.tp

    @property
    def pp(self) -> int:
        return self.mesh.pp

    @property
    def dp(self) -> int:
        return self.mesh.dp

    @property
    def attn_dp_size(self) -> int:
        return self.mesh.attn_dp_size

    @property
    def ep(self) -> int:
        return self.mesh.ep
