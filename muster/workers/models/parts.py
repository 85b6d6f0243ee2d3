"""What every layer of a stage is built from."""

from dataclasses import dataclass

from torch import Tensor

from muster.configs.geometry import Geometry
from muster.kernels.layers.interface import LayerKernels
from muster.topology.shards import Shard
from muster.workers.collectives import Peers
from muster.workers.weights.loader import Loader


@dataclass(frozen=True)
class Parts:
    geometry: Geometry
    shard: Shard
    loader: Loader
    kernels: LayerKernels
    # A bias after a product that the ranks sum must come from one of them alone.
    adds_attention_bias: bool
    adds_mlp_bias: bool


@dataclass
class Flow:
    """What passes from layer to layer beside the hidden states."""

    positions: Tensor
    rope_table: Tensor
    chosen: Tensor | None = None  # the latest selection
    sharers: Peers | None = None  # where its group's ranks each select for some of the tokens
