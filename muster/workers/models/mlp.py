"""Dense and mixture-of-experts MLPs. Each returns this rank's term of a sum over the stage."""

from functools import partial

from torch import Tensor

from muster.kernels.layers.interface import Hashed, Normed, Routing
from muster.topology.layers import DenseWeights, MixtureWeights
from muster.workers.models.parts import Parts
from muster.workers.models.side_stream import SideStream


class Dense:
    def __init__(self, parts: Parts, weights: DenseWeights) -> None:
        experts = parts.geometry.experts
        self._kernels, self._limit = parts.kernels, experts.limit if experts else None
        self.reader = parts.matrix(weights.gate_up)
        self.down = parts.matrix(weights.down._replace(bias=weights.down.bias and parts.adds_mlp_bias))

    def __call__(self, x: Normed, positions: Tensor | None = None, tokens: Tensor | None = None) -> Tensor:
        return self._kernels.mlp(x, self.reader, self.down, self._limit)


class Mixture:
    def __init__(self, parts: Parts, weights: MixtureWeights) -> None:
        sizes, held = weights.sizes, parts.shard.experts
        self._kernels, self._limit, self._side = parts.kernels, sizes.limit, SideStream(parts.loader.device)
        self._router = parts.matrix(weights.router).values
        self._router_bias = parts.vector(weights.router_bias) if weights.router_bias else None
        self._expert_ids = parts.vector(weights.expert_ids).view(-1, sizes.active) if weights.expert_ids else None
        self._shared = Dense(parts, weights.shared) if weights.shared else None
        self._gate_up, self._down = parts.stack(weights.gate_up), parts.stack(weights.down)
        self.reader = self._shared.reader if self._shared and self._gate_up.is_packed else self._gate_up
        choice = sizes.active, sizes.groups, sizes.active_groups, sizes.scaling, sizes.normalize
        self._routing = Routing(*choice, held, weights.down.size > len(held), sizes.softmax, sizes.softplus)

    def __call__(self, x: Normed, positions: Tensor | None = None, tokens: Tensor | None = None) -> Tensor:
        """A hashed layer needs the `tokens`."""
        hashed = plus = None
        if self._expert_ids is not None:
            assert tokens is not None
            hashed = Hashed(self._expert_ids, tokens.contiguous())
        if self._shared is not None:
            with self._side.fork():
                plus = partial(self._joined, self._shared(x))
        route = self._kernels.route(x.values, self._router, self._router_bias, self._routing, positions, hashed)
        return self._kernels.experts(x, route, self._gate_up, self._down, self._limit, plus)

    def _joined(self, shared: Tensor) -> Tensor:
        self._side.join()
        return shared
