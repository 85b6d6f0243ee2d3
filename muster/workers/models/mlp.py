"""Dense and mixture-of-experts MLPs. Each returns this rank's term of a sum over the stage."""

from torch import Tensor

from muster.configs.geometry import Experts
from muster.kernels.layers.interface import Routing
from muster.workers.models.parts import Parts
from muster.workers.weights.loader import Slice, cut


class Dense:
    def __init__(self, parts: Parts, name: str, width: int, held: range) -> None:
        gate, up, down = _slices(name, parts.geometry.hidden, width, held)
        self._kernels = parts.kernels
        self._gate_up = parts.loader.linear(gate, up, bias=parts.geometry.mlp_bias)
        self._down = parts.loader.linear(down, bias=parts.geometry.mlp_bias and parts.adds_mlp_bias)

    def __call__(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        return self._kernels.mlp(x, self._gate_up, self._down)


class Mixture:
    def __init__(self, parts: Parts, name: str, sizes: Experts) -> None:
        load, shard, hidden = parts.loader, parts.shard, parts.geometry.hidden
        self._kernels = parts.kernels
        self._router = load.plain(cut(f"{name}.gate", sizes.routed, hidden))
        self._router_bias = load.vector(f"{name}.gate.e_score_correction_bias", sizes.routed)

        experts = [_slices(f"{name}.experts.{i}", hidden, sizes.width, shard.expert_width) for i in shard.experts]
        # Where it has their shape, the shared expert rides along in the routed experts' matmuls.
        rides = len(shard.shared_width) == len(shard.expert_width)
        self._shared = None
        if rides:
            experts.append(_slices(f"{name}.shared_experts", hidden, sizes.shared_width, shard.shared_width))
        elif shard.shared_width:
            self._shared = Dense(parts, f"{name}.shared_experts", sizes.shared_width, shard.shared_width)
        self._gate_up = load.experts([(gate, up) for gate, up, _ in experts])
        self._down = load.experts([(down,) for _, _, down in experts])
        self._routing = Routing(
            sizes.active, sizes.groups, sizes.active_groups, sizes.scaling, sizes.normalize, shard.experts, rides
        )

    def __call__(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        """The rows that `padding` marks, [tokens, 1], visit no expert."""
        route = self._kernels.route(x, self._router, self._router_bias, self._routing)
        if padding is not None:
            route.experts.masked_fill_(padding, -1)
        result = self._kernels.experts(x, route, self._gate_up, self._down)
        return result if self._shared is None else result.add_(self._shared(x))


def _slices(name: str, hidden: int, width: int, held: range) -> tuple[Slice, Slice, Slice]:
    return (
        cut(f"{name}.gate_proj", width, hidden, rows=held),
        cut(f"{name}.up_proj", width, hidden, rows=held),
        cut(f"{name}.down_proj", hidden, width, columns=held),
    )
