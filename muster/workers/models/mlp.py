"""Dense and mixture-of-experts MLPs. Each returns this rank's term of a sum over the stage."""

from torch import Tensor

from muster.kernels.layers import reference
from muster.kernels.layers.interface import Normed, Routing
from muster.topology.layers import DenseWeights, MixtureWeights
from muster.workers.models.parts import Parts


class Dense:
    def __init__(self, parts: Parts, weights: DenseWeights) -> None:
        self._kernels = parts.kernels
        self.reader = parts.matrix(weights.gate_up)
        self.down = parts.matrix(weights.down._replace(bias=weights.down.bias and parts.adds_mlp_bias))

    def __call__(self, x: Normed, positions: Tensor | None = None) -> Tensor:
        return self._kernels.mlp(x, self.reader, self.down)


class Mixture:
    def __init__(self, parts: Parts, weights: MixtureWeights) -> None:
        sizes, held = weights.sizes, parts.shard.experts
        self._kernels = parts.kernels
        self._router = parts.matrix(weights.router).values
        self._router_bias = parts.vector(weights.router_bias) if weights.router_bias else None
        self._shared = Dense(parts, weights.shared) if weights.shared else None
        self._gate_up, self._down = parts.stack(weights.gate_up), parts.stack(weights.down)
        self.reader = self._gate_up
        choice = sizes.active, sizes.groups, sizes.active_groups, sizes.scaling, sizes.normalize
        self._routing = Routing(*choice, held, weights.down.size > len(held), sizes.softmax)

    def __call__(self, x: Normed, positions: Tensor | None = None) -> Tensor:
        route = self._kernels.route(x.values, self._router, self._router_bias, self._routing, positions)
        result = self._kernels.experts(x, route, self._gate_up, self._down)
        return result if self._shared is None else result.add_(self._shared(x))


class ClampedMixture(Mixture):
    """DeepSeek-V4's. Only the reference kernels clamp, and route in its ways."""

    def __init__(self, parts: Parts, weights: MixtureWeights) -> None:
        super().__init__(parts, weights)
        self._limit, ids = weights.sizes.limit, weights.expert_ids
        self._expert_ids = parts.vector(ids).view(-1, weights.sizes.active) if ids else None

    def __call__(self, x: Normed, positions: Tensor | None = None, tokens: Tensor | None = None) -> Tensor:
        picked = None if self._expert_ids is None else self._expert_ids[tokens].long()
        route = reference.softplus_route(x.values, self._router, self._router_bias, picked, self._routing, positions)
        result = reference.experts(x, route, self._gate_up, self._down, self._limit)
        if shared := self._shared:
            result += reference.mlp(x, shared.reader, shared.down, self._limit)
        return result
