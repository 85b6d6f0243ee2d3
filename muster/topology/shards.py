"""Which part of each layer a tensor-parallel rank holds. The loader and the memory estimate both ask here."""

import math
from dataclasses import dataclass

from muster.configs.geometry import CompressedAttention, Geometry, GroupedAttention, LatentAttention
from muster.configs.wording import counted
from muster.errors import PlanError
from muster.topology.mesh import Mesh

ALIGNED_ROWS = 16  # matmul kernels are slower on sizes that are no multiple of this


@dataclass(frozen=True)
class Shard:
    heads: range
    kv_heads: range  # grouped attention only; `heads` is an equal, whole multiple of them
    mlp: range  # channels of a dense MLP
    experts: range  # ids of the routed experts
    expert_width: range  # channels of each of them
    shared_width: range  # channels of the shared experts; may be empty
    vocab: range
    delta_heads: range
    sees: bool  # if its stage is the first, it holds the vision tower for its attention group


def shard(geometry: Geometry, mesh: Mesh, tp_rank: int) -> Shard:
    """Rank `tp_rank`'s part. Where parts are unequal, earlier ranks hold more.

    Heads and vocabulary are dealt out within an attention group, and the MLPs over the whole stage.
    If the mesh cannot work, every rank gets the same PlanError.
    """
    tp, block, moe = mesh.tp, geometry.fp8_block, geometry.experts
    assert 0 <= tp_rank < tp
    for flag, runs in (("--attn-dp-size", mesh.attn_dp_size), ("--ep", mesh.ep)):
        if tp % runs:
            raise PlanError(f"{flag} {runs} does not divide tp={tp}, whose ranks it cuts into equal runs")
    if mesh.ep > (routed := moe.routed if moe else 0) and mesh.ep > 1:
        raise PlanError(f"--ep {mesh.ep} is too many: the model has {counted(routed, 'routed expert')}")

    _, place = mesh.in_group(tp_rank)
    try:
        if isinstance(geometry.attention, GroupedAttention):
            heads, kv_heads = _grouped_heads(geometry.attention, block, mesh.group_size, place)
        elif isinstance(sizes := geometry.attention, CompressedAttention):
            _need(sizes.groups, "groups of attention heads", mesh.group_size)
            heads, kv_heads = deal(sizes.heads, mesh.group_size, place, sizes.heads // sizes.groups), range(0)
        else:
            heads, kv_heads = _latent_heads(sizes, block, mesh.group_size, place), range(0)
        delta_heads = range(0)
        if delta := geometry.delta:
            _need_heads(delta.heads, unit := _heads_per_cut(block, delta.head_dim), "linear heads", mesh.group_size)
            delta_heads = deal(delta.heads, mesh.group_size, place, unit)
    except PlanError as error:
        where = "in each attention group, " if mesh.attn_dp_size > 1 else ""
        raise PlanError(f"{where}{error}, or raise --attn-dp-size") from None

    if moe is None or not all(moe.moe_layers):
        _need(_units(geometry.mlp_width, block or 1), "FP8 blocks in its MLP" if block else "MLP channels", tp)
    _need(geometry.vocab, "tokens in its vocabulary", tp)

    experts = expert_width = shared_width = range(0)
    if moe is not None:
        shared_width, slices = _rows(moe.shared_width, block, tp, tp_rank), tp // mesh.ep
        expert_block = block or geometry.int4_group
        if _units(moe.width, expert_block or 1) < slices:
            _need(moe.routed, "experts, each too narrow to cut that often", tp)
            slices = 1
        experts = deal(moe.routed, tp // slices, tp_rank // slices)
        expert_width = _rows(moe.width, expert_block, slices, tp_rank % slices)
    return Shard(
        heads=heads,
        kv_heads=kv_heads,
        mlp=_rows(geometry.mlp_width, block, tp, tp_rank),
        experts=experts,
        expert_width=expert_width,
        shared_width=shared_width,
        vocab=_rows(geometry.vocab, None, mesh.group_size, place),
        delta_heads=delta_heads,
        sees=geometry.vision is not None and place == 0,
    )


def deal(size: int, parts: int, part: int, unit: int = 1) -> range:
    """One of `parts` consecutive runs that cover range(size), cut at multiples of `unit`. Longer runs come first."""
    each, extra = divmod(_units(size, unit), parts)
    start, stop = (min((index * each + min(index, extra)) * unit, size) for index in (part, part + 1))
    return range(start, stop)


def _rows(size: int, block: int | None, tp: int, tp_rank: int) -> range:
    return deal(size, tp, tp_rank, block or (ALIGNED_ROWS if size >= ALIGNED_ROWS * tp else 1))


def _latent_heads(attention: LatentAttention, block: int | None, tp: int, tp_rank: int) -> range:
    unit = _heads_per_cut(block, attention.nope_dim + attention.rope_dim, attention.v_dim)
    _need_heads(attention.heads, unit, "attention heads", tp)
    return deal(attention.heads, tp, tp_rank, unit)


def _grouped_heads(attention: GroupedAttention, block: int | None, tp: int, tp_rank: int) -> tuple[range, range]:
    group = attention.heads // attention.kv_heads
    unit = _heads_per_cut(block, attention.head_dim)
    if tp <= attention.kv_heads or unit > 1:
        _need_heads(attention.kv_heads, unit, "KV heads", tp)
        kv_heads = deal(attention.kv_heads, tp, tp_rank, unit)
        return range(kv_heads.start * group, kv_heads.stop * group), kv_heads

    # Several ranks copy one KV head and share out its query heads. Those with fewer copies come first.
    _need(attention.heads, "attention heads", tp)
    copies, extra = divmod(tp, attention.kv_heads)
    plain = attention.kv_heads - extra
    if tp_rank < plain * copies:
        kv_head, copy = divmod(tp_rank, copies)
    else:
        kv_head, copy = divmod(tp_rank + plain, copies + 1)
        copies += 1
    within = deal(group, copies, copy)
    return range(kv_head * group + within.start, kv_head * group + within.stop), range(kv_head, kv_head + 1)


def _heads_per_cut(block: int | None, *head_widths: int) -> int:
    """The fewest heads that end on a block's edge in each of the matrices that are cut by head."""
    return math.lcm(*(block // math.gcd(block, width) for width in head_widths)) if block else 1


def _need_heads(heads: int, unit: int, what: str, tp: int) -> None:
    _need(_units(heads, unit), what if unit == 1 else f"runs of {unit} {what} that end on an FP8 block's edge", tp)


def _need(count: int, what: str, tp: int) -> None:
    if count < tp:
        raise PlanError(f"tp={tp} is too many: the model has only {count} {what}; lower tp, and add stages with --pp")


def _units(size: int, unit: int) -> int:
    return -(-size // unit)
