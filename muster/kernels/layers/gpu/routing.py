"""The router: its product, and each token's choice of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.layers.gpu.matmul import matmul
from muster.kernels.layers.gpu.operands import ROOMY_REGISTERS, Operand
from muster.kernels.layers.interface import Hashed, Route, Routing, Weight
from muster.kernels.overlap import follow_previous, overlaps
from muster.kernels.sizes import next_power_of_2

_MOST_PARTS = 16  # a router is narrow and deep


def route(
    x: Tensor,
    router: Tensor,
    bias: Tensor | None,
    routing: Routing,
    positions: Tensor | None = None,
    hashed: Hashed | None = None,
) -> Route:
    parts = matmul(Operand(x), Weight(router), torch.float32, most_parts=_MOST_PARTS)
    visits = routing.active + 1 if routing.shared else routing.active
    group_size = len(router) // routing.groups
    result = Route(parts.new_empty(len(x), visits, dtype=torch.int32), parts.new_empty(len(x), visits))
    _route[(len(x),)](
        parts, bias, positions, *(hashed or (None, None)), *result, len(parts), routing.held.start, len(routing.held),
        routing.scaling, routing.groups, group_size, routing.active_groups, routing.active, visits, routing.normalize,
        routing.softmax, routing.softplus, 1 if len(parts) == 1 else _MOST_PARTS,
        *map(next_power_of_2, (routing.groups, group_size)), num_warps=1, maxnreg=ROOMY_REGISTERS,
        launch_pdl=overlaps(),
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["count", "first_held", "held"])
def _route(
    parts: tl.tensor, bias: tl.tensor, positions: tl.tensor, table: tl.tensor, ids: tl.tensor, experts_out: tl.tensor,
    weights_out: tl.tensor, count: tl.tensor, first_held: tl.tensor, held: tl.tensor, scaling: tl.tensor,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, ACTIVE_GROUPS: tl.constexpr, ACTIVE: tl.constexpr, VISITS: tl.constexpr,
    NORMALIZE: tl.constexpr, SOFTMAX: tl.constexpr, SOFTPLUS: tl.constexpr, MOST: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, group, member = tl.program_id(0), tl.arange(0, GROUP_BLOCK), tl.arange(0, SIZE_BLOCK)[None, :]
    expert, real = group[:, None] * SIZE + member, (group[:, None] < GROUPS) & (member < SIZE)
    lift = 0.0 if bias is None else tl.load(bias + expert, real, 0.0)
    follow_previous()
    visits = True if positions is None else tl.load(positions + token) >= 0
    score = tl.zeros(expert.shape, tl.float32)
    for part in tl.static_range(MOST):
        at = (part * tl.num_programs(0) + token) * (GROUPS * SIZE) + expert
        score += tl.load(parts + at, real & (part < count), 0.0)
    if SOFTMAX:
        chance = tl.where(real, tl.exp(score - tl.max(tl.where(real, score, float("-inf")))), 0.0)
        chance /= tl.sum(chance)
    elif SOFTPLUS:
        small = tl.exp(-tl.abs(score))  # 1 + small would lose the digits of a very low score
        chance = tl.sqrt(tl.maximum(score, 0.0) + tl.where(small < 3e-3, small - small * small / 2, tl.log(1 + small)))
    else:
        chance = tl.sigmoid(score)
    rank = chance + lift
    if table is not None:
        rank = tl.zeros_like(chance)
        for place in tl.static_range(ACTIVE):
            rank += tl.where(expert == tl.load(table + tl.load(ids + token) * ACTIVE + place).to(tl.int32), 1.0, 0.0)
        chance *= rank
    # Whatever the scores, NaN too, the visits must be distinct experts: later kernels index by them.
    rank = tl.where(real, tl.where(rank > -1e30, rank, -1e30), float("-inf"))

    if ACTIVE_GROUPS < GROUPS:
        strength = tl.max(rank, 1)
        if SIZE > 1:
            best = tl.min(tl.where(rank == strength[:, None], member, SIZE_BLOCK), 1)
            strength += tl.max(tl.where(member == best[:, None], float("-inf"), rank), 1)
        other, own = strength[None, :], strength[:, None]
        ahead = (other > own) | ((other == own) & (group[None, :] < group[:, None]))
        rank = tl.where(tl.sum(ahead.to(tl.int32), 1)[:, None] < ACTIVE_GROUPS, rank, tl.minimum(rank, -1e35))

    # As integers in the same order, which a warp reduces in one instruction.
    bits = rank.to(tl.int32, bitcast=True)
    key, visit = bits ^ (bits >> 31 & 0x7FFFFFFF), tl.full(expert.shape, -1, tl.int32)
    for place in tl.static_range(ACTIVE):
        picked = real & (expert == tl.min(tl.where(key == tl.max(key), expert, GROUPS * SIZE)))
        key, visit = tl.where(picked, -0x80000000, key), tl.where(picked, place, visit)
    if NORMALIZE:
        chance /= tl.sum(tl.where(visit >= 0, chance, 0.0)) + 1e-20
    own_number = tl.where((expert >= first_held) & (expert < first_held + held) & visits, expert - first_held, -1)
    tl.store(experts_out + token * VISITS + visit, own_number, visit >= 0)
    tl.store(weights_out + token * VISITS + visit, chance * scaling, visit >= 0)
    if VISITS > ACTIVE:
        tl.store(experts_out + token * VISITS + ACTIVE, tl.where(visits, held, -1))
        tl.store(weights_out + token * VISITS + ACTIVE, 1.0)
