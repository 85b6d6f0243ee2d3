"""Fits a model into seated ranks: each rank's layers, weights, and room for the cache."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from muster.configs.engine import PAGE_TOKENS
from muster.configs.geometry import Geometry
from muster.configs.model import Precision
from muster.configs.wording import counted, in_units
from muster.errors import PlanError
from muster.topology.caches import state_rows
from muster.topology.memory import Footprint
from muster.topology.mesh import Mesh
from muster.topology.placement import Seat, runs_of
from muster.topology.shards import shard
from muster.topology.stages import split_layers

# Replicas whose GPUs differ by less than this share one layer split, so that a large cluster needs only a few.
BUDGET_GRAIN = 64 * 2**20


class DoesNotFit(PlanError):
    """The layout is sound, but its devices are too small."""


@dataclass(frozen=True)
class Workload:
    geometry: Geometry
    precision: Precision
    kv_tokens: int  # the least cache that is of any use
    gpu_share: float  # of a GPU's memory, for weights and cache
    pp_layers: tuple[int, ...] = ()  # a split by hand
    nextn: bool = False  # the last stage drafts with the NextN layer
    drafts: int = 0
    requests: int = 1  # that a replica runs at once

    def footprint(self, mesh: Mesh, tp_rank: int = 0) -> Footprint:
        requests = -(-self.requests // mesh.attn_dp_size)
        rows = state_rows(self.geometry, requests, self.drafts)
        return Footprint(self.geometry, shard(self.geometry, mesh, tp_rank), self.precision, self.nextn, rows)


class Holding(NamedTuple):
    """What one rank holds."""

    layers: tuple[int, int]
    weight_bytes: int
    kv_bytes_per_token: int
    kv_tokens: int | None = None
    nextn: bool | None = None
    state_bytes: int | None = None


def budget(seat: Seat, gpu_share: float) -> int | None:
    """The bytes for weights and cache on a seat's GPU or, without one, in its node. Ranks that sit there share them."""
    gpu = seat.gpu
    if gpu is None:
        return seat.node.memory_bytes
    if gpu.memory_bytes is None:
        return None
    used_by_others = 0 if gpu.free_bytes is None else gpu.memory_bytes - gpu.free_bytes
    return max(0, int(gpu.memory_bytes * gpu_share) - used_by_others)


def fit(workload: Workload, mesh: Mesh, seats: list[Seat]) -> list[Holding]:
    """One holding a rank. Raises DoesNotFit if any device is too small for its ranks."""
    sharing: dict[tuple[str, int | None], list[int]] = defaultdict(list)
    for rank, seat in enumerate(seats):
        sharing[seat.node.name, None if seat.gpu is None else seat.gpu.id].append(rank)
    devices = [(budget(seats[ranks[0]], workload.gpu_share), ranks) for ranks in sharing.values()]

    # Free host memory changes by the second, so it must not move layers: only GPUs' sizes steer the split.
    shares: list[int | None] = [None] * mesh.size
    for size, ranks in devices:
        if size is not None and seats[ranks[0]].gpu is not None:
            for rank in ranks:
                shares[rank] = size // len(ranks)
    holdings = _split(workload, mesh, shares)

    overflows = []
    for size, ranks in devices:
        if size is None:
            continue
        fixed = sum(holdings[rank].weight_bytes + (holdings[rank].state_bytes or 0) for rank in ranks)
        per_token = sum(holdings[rank].kv_bytes_per_token for rank in ranks)
        if (needed := fixed + workload.kv_tokens * per_token) > size:
            overflows.append((needed - size, needed, size, seats[ranks[0]]))
        for rank in ranks if per_token else ():
            tokens = (size - fixed) // per_token // PAGE_TOKENS * PAGE_TOKENS
            holdings[rank] = holdings[rank]._replace(kv_tokens=tokens)
    if overflows:
        _, needed, size, seat = max(overflows, key=lambda overflow: overflow[0])
        present = sum(size or 0 for size, _ in devices)
        raise DoesNotFit(_too_small(workload, mesh, holdings, present, len(devices), seat, needed, size))
    return holdings


def _split(workload: Workload, mesh: Mesh, shares: list[int | None]) -> list[Holding]:
    layers = workload.geometry.layers
    if mesh.pp > layers:
        raise PlanError(f"pp={mesh.pp} is more stages than the model's {counted(layers, 'layer')}; lower --pp")
    footprints = [workload.footprint(mesh, tp_rank) for tp_rank in range(mesh.tp)]
    known: dict[tuple[int | None, ...], list[Holding]] = {}
    holdings: list[Holding] = []
    for replica in runs_of(shares, mesh.replica_size):
        budgets = [_least(group) for group in runs_of(replica, mesh.tp)]
        key = tuple(size and size // BUDGET_GRAIN for size in budgets)
        if key not in known:
            counts = workload.pp_layers or split_layers(footprints[0], budgets)  # the first shard is the largest
            known[key] = [
                Holding(
                    span,
                    footprint.weight_bytes(*span),
                    footprint.kv_bytes_per_token(*span),
                    nextn=(workload.nextn and span[1] == footprint.layers) or None,
                    state_bytes=footprint.state_bytes(*span) or None,
                )
                for span in pairwise(accumulate(counts, initial=0))
                for footprint in footprints
            ]
        holdings += known[key]
    return holdings


def _least(sizes: Sequence[int | None]) -> int | None:
    return min((size for size in sizes if size is not None), default=None)


def _too_small(
    workload: Workload,
    mesh: Mesh,
    holdings: list[Holding],
    present: int,
    devices: int,
    tightest: Seat,
    needed_there: int,
    present_there: int,
) -> str:
    weights = sum(holding.weight_bytes for holding in holdings)
    cache = workload.kv_tokens * sum(holding.kv_bytes_per_token for holding in holdings)
    state = sum(holding.state_bytes or 0 for holding in holdings)
    for_state = f", {in_units(state)} of state for --max-running-requests {workload.requests}" if state else ""
    if tightest.gpu is None:
        offer, place = f"{in_units(present)} of host memory is free on {counted(devices, 'node')}", tightest.node.name
    else:
        offer = (
            f"{in_units(present)} is present on {counted(devices, 'GPU')} "
            f"at --gpu-memory-utilization {workload.gpu_share:g}"
        )
        place = f"GPU {tightest.gpu.id} of {tightest.node.name}"
    worst = f" The tightest is {place}, which needs {in_units(needed_there)} and has {in_units(present_there)}."
    return (
        f"the model does not fit {mesh}: it needs {in_units(weights + state + cache)} ({in_units(weights)} of weights"
        f"{for_state} and {in_units(cache)} to cache {workload.kv_tokens:,} tokens), and {offer}."
        f"{worst if devices > 1 else ''}"
    )
