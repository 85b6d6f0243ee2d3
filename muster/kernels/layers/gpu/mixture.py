"""Grouped experts. Every launch's size follows from the number of tokens alone, so it can be captured."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.layers.gpu.activation import operand
from muster.kernels.layers.gpu.matmul import expert_tile_rows, gated_matmul, matmul, needs_groups
from muster.kernels.layers.gpu.operands import ROOMY_REGISTERS, Groups
from muster.kernels.layers.interface import Normed, Route, Weight
from muster.kernels.overlap import follow_previous, overlaps
from muster.kernels.sizes import cdiv, next_power_of_2

_GROUP_BLOCKS = 512, 2048
_SUM_BLOCK = 1024


def experts(
    x: Normed,
    route: Route,
    gate_up: Weight,
    down: Weight,
    limit: float | None = None,
    plus: Callable[[], Tensor] | None = None,
) -> Tensor:
    (tokens, hidden), dtype, held = x.values.shape, x.values.dtype, len(gate_up.values)
    given = operand(x, gate_up)
    visits = route.experts.numel()
    rows = expert_tile_rows(tokens, visits / held, gate_up, down, dtype)
    if needs_groups(tokens, visits, gate_up, down):
        groups = _groups(route.experts, held, rows)
    else:
        groups = Groups(visits, rows, route.experts.flatten())
    inner = gated_matmul(given, gate_up, dtype, down.takes, limit, groups)
    results = matmul(inner, down, dtype, groups._replace(are_new=False), most_parts=1)
    out = results.new_empty(tokens, hidden)
    _sum_visits[tokens, cdiv(hidden, _SUM_BLOCK)](
        results, *route, plus() if plus else None, out, hidden, route.experts.shape[1], _SUM_BLOCK,
        maxnreg=ROOMY_REGISTERS, launch_pdl=overlaps(),
    )  # fmt: skip
    return out


def _groups(visited: Tensor, held: int, rows: int) -> Groups:
    tokens, visits = len(visited), visited.numel()
    block = _GROUP_BLOCKS[visits > _GROUP_BLOCKS[0]]
    programs = cdiv(visits, block)
    tiles = visited.new_empty(min(visits, held + visits // rows))
    counts = (visited.new_empty if programs == 1 else visited.new_zeros)(held + 1)
    members = visited.new_empty(held, tokens)  # a token visits an expert once at most
    _group[(programs,)](
        visited, tiles, counts, members, visits, len(tiles), tokens, rows, held, next_power_of_2(held), block,
        num_warps=8, launch_pdl=overlaps(),
    )  # fmt: skip
    return Groups(visits, rows, tiles, counts, members)


@triton.jit(do_not_specialize=["visits", "most_tiles", "capacity", "rows"])
def _group(
    visited: tl.tensor, tiles: tl.tensor, counts: tl.tensor, members: tl.tensor, visits: tl.tensor,
    most_tiles: tl.tensor, capacity: tl.tensor, rows: tl.tensor, HELD: tl.constexpr, HELD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The order within a group varies from run to run. No result does, as a row's product is the same in any tile.

    A lone program clears the counts itself. Of several, the last to finish lists the tiles; counts[HELD] tells which.
    """
    visit, each = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, HELD_BLOCK)
    follow_previous()
    expert = tl.load(visited + visit, visit < visits, -1)
    last = tl.num_programs(0) == 1
    if last:
        tl.store(counts + each, 0, each < HELD)
    tl.debug_barrier()
    place = tl.atomic_add(counts + expert, 1, expert >= 0, sem="relaxed")
    tl.store(members + expert * capacity + place, visit, expert >= 0)
    tl.debug_barrier()
    if not last:
        last = tl.atomic_add(counts + HELD, 1) == tl.num_programs(0) - 1
    if last:
        # An expert's tiles are neighbours, so they run together and its weights are read from memory once.
        needed = tl.cdiv(tl.load(counts + each, each < HELD, 0, volatile=True), rows)
        first = tl.cumsum(needed, 0) - needed
        for tile in range(tl.max(needed)):
            tl.store(tiles + first + tile, each * capacity + tile * rows, tile < needed)
        for unused in range(tl.sum(needed), most_tiles, HELD_BLOCK):
            tl.store(tiles + unused + each, -1, unused + each < most_tiles)


@triton.jit
def _sum_visits(
    results: tl.tensor, visited: tl.tensor, weights: tl.tensor, plus: tl.tensor, out: tl.tensor, width: tl.tensor,
    VISITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    follow_previous()
    total = tl.zeros((BLOCK,), tl.float32)
    if plus is not None:
        total += tl.load(plus + token * width + channel, channel < width)
    for place in tl.static_range(VISITS):
        visit = token * VISITS + place
        # Another rank's visit was never written. It is read all the same, so that no load waits for another.
        result = tl.load(results + visit * width + channel, channel < width).to(tl.float32)
        total += tl.where(tl.load(visited + visit) >= 0, result * tl.load(weights + visit), 0.0)
    tl.store(out + token * width + channel, total, channel < width)
