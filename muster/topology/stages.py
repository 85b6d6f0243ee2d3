"""Which layers each pipeline stage holds."""

import math
import operator
from collections.abc import Callable, Sequence

from muster.configs.wording import GIB
from muster.topology.memory import Footprint

NOMINAL_BUDGET = 70 * GIB


def split_layers(footprint: Footprint, budgets: Sequence[int | None]) -> tuple[int, ...]:
    """The number of layers in each stage, given the bytes that a rank of each stage may use.

    All stages cache the same tokens, so memory is even when the tightest stage has room for as many as it can.
    Of the splits that reach that, the one with the most equal layer counts wins, which evens out step times.
    """
    layers, stages = footprint.layers, len(budgets)
    # A device of unknown size counts as the smallest known one, or else as one that the model fits with room to spare.
    roomy = max(NOMINAL_BUDGET, 3 * footprint.fixed_bytes(0, layers) // (2 * stages))
    unknown = min((budget for budget in budgets if budget is not None), default=roomy)
    sizes = [unknown if budget is None else budget for budget in budgets]

    def tightness(stage: int, start: int, stop: int) -> float:
        """The bytes by which the weights overflow; if they do not, minus the tokens that fit."""
        spare = sizes[stage] - footprint.fixed_bytes(start, stop)
        return -spare if spare < 0 else -(spare // max(1, footprint.kv_bytes_per_token(start, stop)))

    def unevenness(stage: int, start: int, stop: int) -> float:
        return (stop - start) ** 2 if tightness(stage, start, stop) <= limit else math.inf

    limit, _ = _cheapest_split(layers, stages, tightness, max)
    return _cheapest_split(layers, stages, unevenness, operator.add)[1]


def _cheapest_split(
    layers: int, stages: int, cost: Callable[[int, int, int], float], combine: Callable[[float, float], float]
) -> tuple[float, tuple[int, ...]]:
    """Dynamic programming over where each stage stops. In a tie, later stages get fewer layers."""
    best: dict[int, tuple[float, tuple[int, ...]]]
    best = {stop: (cost(0, 0, stop), (stop,)) for stop in range(1, layers - stages + 2)}
    for stage in range(1, stages):
        before, best = best, {}
        last_stop = layers - (stages - 1 - stage)
        for stop in range(layers if stage == stages - 1 else stage + 1, last_stop + 1):
            total, count = min(
                (combine(before[start][0], cost(stage, start, stop)), stop - start) for start in range(stage, stop)
            )
            best[stop] = (total, (*before[stop - count][1], count))
    return best[layers]
