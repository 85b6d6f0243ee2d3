"""What every layer of a stage is built from."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from muster.configs.geometry import Geometry
from muster.kernels.layers.interface import LayerKernels, Mixer, Runs, Weight
from muster.topology.layers import Matrix, MixerWeights, Slice, Stack, Vector
from muster.topology.shards import Shard
from muster.workers.distributed.collectives import Communicator
from muster.workers.models.trials import Trial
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
    prefix: str = ""  # before the names that the methods are given

    def of_layer(self, layer: int) -> "Parts":
        if self.geometry.dspark and layer >= self.geometry.layers:
            return replace(self, prefix=f"mtp.{layer - self.geometry.layers}.")
        return replace(self, prefix=f"model.layers.{layer}.")

    def vector(self, vector: Vector) -> Tensor:
        return self.loader.vector(self.prefix + vector.name, vector.size, part=vector.held)

    def matrix(self, matrix: Matrix) -> Weight:
        return self.loader.linear(*self._named(matrix.parts), bias=matrix.bias, plain=matrix.plain)

    def stack(self, stack: Stack) -> Weight:
        matrices = [self._named(stack.parts(place)) for place in range(stack.size)]
        return self.loader.experts(matrices, self.kernels.arranger)

    def mixer(self, weights: MixerWeights) -> Mixer:
        return Mixer(*map(self.vector, weights))

    def stays_fp8(self, matrix: Matrix) -> bool:
        return self.loader.stays_fp8(self._named(matrix.parts))

    def _named(self, parts: tuple[Slice, ...]) -> list[Slice]:
        return [part._replace(module=self.prefix + part.module) for part in parts]


@dataclass
class Flow:
    """What passes from layer to layer beside the hidden states."""

    positions: Tensor
    rope_table: Tensor
    sharers: Callable[[], Communicator | None]  # the ranks that each select for some of the planned step's tokens
    runs: Runs | None = None  # for linear attention
    trial: Trial | None = None  # likewise, with drafts
    chosen: Tensor | None = None  # the latest selection
    compressed_table: Tensor | None = None  # the rope of layers with compressed entries
    block_rows: Tensor | None = None  # if the tokens are not a step's, but a block of DSpark's for each of these rows

    def select(self, select: Callable[..., Tensor], query: Tensor, gates: Tensor) -> Tensor:
        """A backend's `select`, shared out if the planned step is worth it."""
        if (sharers := self.sharers()) is None:
            return select(query, gates)
        return sharers.join_rows(select(query, gates, sharers.own_rows(len(query))), len(query))

    def keep_chosen(self, chosen: Tensor) -> Tensor:
        """A copy, since what a graph hands out lasts only until the graph goes on."""
        self.chosen = chosen.clone()
        return chosen

    def kept_chosen(self) -> Tensor:
        assert self.chosen is not None
        return self.chosen.contiguous()
