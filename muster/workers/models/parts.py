"""What every layer of a stage is built from."""

from dataclasses import dataclass

from torch import Tensor

from muster.configs.geometry import Geometry
from muster.kernels.layers.interface import LayerKernels, Weight
from muster.topology.layers import Matrix, Slice, Stack, Vector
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
    layer: int = 0  # whose tensors the methods lay out

    def vector(self, vector: Vector) -> Tensor:
        return self.loader.vector(f"model.layers.{self.layer}.{vector.name}", vector.size)

    def matrix(self, matrix: Matrix) -> Weight:
        parts = self._named(matrix.parts)
        return Weight(self.loader.plain(*parts)) if matrix.plain else self.loader.linear(*parts, bias=matrix.bias)

    def stack(self, stack: Stack) -> Weight:
        return self.loader.experts([self._named(stack.parts(place)) for place in range(stack.size)])

    def stays_fp8(self, matrix: Matrix) -> bool:
        return self.loader.stays_fp8(self._named(matrix.parts))

    def _named(self, parts: tuple[Slice, ...]) -> list[Slice]:
        return [part._replace(module=f"model.layers.{self.layer}.{part.module}") for part in parts]


@dataclass
class Flow:
    """What passes from layer to layer beside the hidden states."""

    positions: Tensor
    rope_table: Tensor
    chosen: Tensor | None = None  # the latest selection
    sharers: Peers | None = None  # where its group's ranks each select for some of the tokens
