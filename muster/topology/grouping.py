"""What attention groups would make of a layout's ranks: for `--attn-dp-size auto`, and for a hint."""

import contextlib

from msgspec.structs import replace

from muster.configs.geometry import GroupedAttention
from muster.errors import PlanError
from muster.topology.drafts import Draft
from muster.topology.fitting import Workload, fit
from muster.topology.placement import runs_of

_WORTHWHILE = 1.25  # times the tokens. Groups add exchanges to every layer, which a small gain would not pay for.


def best_grouping(plain: Draft, workload: Workload, group_tokens: int) -> Draft:
    """The same seats, in the groups that cache most together while each holds `group_tokens`."""
    best = plain
    for groups in range(2, plain.mesh.tp + 1) if plain.kv_tokens() else ():
        with contextlib.suppress(PlanError):
            mesh = replace(plain.mesh, attn_dp_size=groups)
            tried = Draft(mesh, plain.seats, fit(workload, mesh, plain.seats))
            if (tried.kv_tokens() or 0) >= group_tokens and _total(tried) >= _WORTHWHILE * _total(best):
                best = tried
    return best


def grouping_hint(plain: Draft, workload: Workload, group_tokens: int) -> str | None:
    """Only the tightest replica is fitted again, which keeps a large plan quick."""
    if isinstance(workload.geometry.attention, GroupedAttention) or not (plain.holdings and plain.kv_tokens()):
        return None
    one = replace(plain.mesh, dp=1)
    replicas = zip(runs_of(plain.seats, one.size), runs_of(plain.holdings, one.size), strict=True)
    tightest = min((Draft(one, list(seats), list(held)) for seats, held in replicas), key=_total)
    best = best_grouping(tightest, workload, group_tokens)
    if best is tightest:
        return None
    return f"With --attn-dp-size {best.mesh.attn_dp_size} it would have room for about {_total(best):,}."


def _total(one: Draft) -> int:
    return (one.kv_tokens() or 0) * one.mesh.attn_dp_size
