"""Settings, hardware and a model in; a Plan out. `muster plan`, `launch` and `run` all come through here."""

import contextlib
from collections import Counter
from typing import Any, Literal

from msgspec.structs import replace

from muster.configs.engine import PAGE_TOKENS, EngineSettings
from muster.configs.geometry import Geometry
from muster.configs.layout import Device, Layout
from muster.configs.model import Precision
from muster.configs.settings import Settings
from muster.configs.wording import all_of, counted, listed
from muster.errors import ModelError, PlanError
from muster.topology.capability import attention_backends, by_weight_format
from muster.topology.drafts import Draft, Problem
from muster.topology.fitting import DoesNotFit, Workload
from muster.topology.grouping import best_grouping, grouping_hint
from muster.topology.host_cache import with_host_cache
from muster.topology.inventory import Inventory
from muster.topology.placement import Reach, runs_of
from muster.topology.plan import Plan, RankPlan
from muster.topology.sizing import alternatives, choose, idle_gpus
from muster.topology.spreading import spread
from muster.topology.usable import is_pinned, without_excluded

LEAST_KV_TOKENS = 4096  # with no size asked for, a smaller cache than this counts as not fitting
_UNCHECKED = (
    "muster cannot size this model as the engine will run it, so it is placed by GPU count: its fit is not checked"
)
_DEQUANTISED = (
    "GPUs before compute capability 8.9 have no FP8 matmul, so the weights are dequantised to twice their size"
)


def make_plan(settings: Settings, inventory: Inventory, geometry: Geometry | None) -> Plan:
    """The same input always gives the same plan. Raises PlanError, with the reason, where there is none."""
    layout = _with_stage_count(settings.layout, geometry)
    device = _device(layout, inventory)
    nodes, warnings = without_excluded(inventory, layout.exclude)
    if warnings and (settings.inventory.cluster or settings.inventory.gpus_per_node):
        raise PlanError(warnings[0])  # only a live cluster can have lost the node since the flag was written
    if not nodes:
        raise PlanError("--exclude leaves no node" if inventory else "the cluster has no node")

    workload = context = None
    is_relayed = settings.workload.is_relayed
    if is_relayed and geometry is None and settings.model.model is not None:
        warnings.append(_UNCHECKED)
    wanted_tokens = 0
    if geometry is None and (layout.attn_dp_size, layout.ep) != (1, 1):
        raise PlanError("--attn-dp-size and --ep need a model")
    if geometry is not None:
        if refusals := settings.model.refusals(geometry):
            raise PlanError(all_of(refusals))
        context = settings.model.context_length or geometry.max_positions
        asked = settings.engine.max_total_tokens or settings.model.context_length
        wanted_tokens = asked or context
        workload = Workload(
            geometry=geometry,
            precision=_precision(settings, geometry, device, nodes),
            kv_tokens=-(-(asked or min(context, LEAST_KV_TOKENS)) // PAGE_TOKENS) * PAGE_TOKENS,
            gpu_share=settings.engine.gpu_share,
            pp_layers=layout.pp_layers,
            nextn=_drafts_with_nextn(settings.engine, geometry),
            drafts=settings.engine.drafts,
            requests=settings.engine.max_running_requests,
        )

    problem = Problem(nodes, layout, device, workload)
    chosen, choice, workload = _solve(problem, wanted_tokens)
    if workload != problem.workload:
        warnings.append(_DEQUANTISED)
    if device == "cuda" and (geometry is not None or is_relayed):  # a program's ranks fail together anyway
        chosen = spread(chosen, nodes, layout, workload)
    hint = None
    if workload and layout.attn_dp_size == "auto":
        chosen = best_grouping(chosen, workload, wanted_tokens) if device == "cuda" else chosen
        grouping = f"attn-dp-size={chosen.mesh.attn_dp_size}, by the tokens that fit"
        choice = f"{choice}; then {grouping}" if choice else grouping
    elif workload and layout.attn_dp_size == 1 and device == "cuda" and not is_relayed:
        hint = grouping_hint(chosen, workload, wanted_tokens)
    backends = None
    if workload and context and not is_relayed:
        backends = attention_backends(chosen, workload, settings.engine, context)

    kv_tokens, groups = chosen.kv_tokens(), chosen.mesh.attn_dp_size
    if device == "cuda":
        warnings += _link_warnings(chosen, layout)
    elif is_pinned(layout) or layout.ranks_per_gpu > 1:
        warnings.append("--base-gpu-id, --gpu-id-step and --ranks-per-gpu have no effect on CPU ranks")
    if kv_tokens is not None and kv_tokens < wanted_tokens:
        where = " of an attention group" if groups > 1 else ""
        warnings.append(
            f"only about {kv_tokens:,} tokens fit in the cache{where}, fewer than "
            f"the model's context of {context:,}; longer requests will be refused"
        )
    ranks = _rank_plans(chosen, backends)
    if context and not is_relayed:
        ranks, short = with_host_cache(ranks, inventory, settings, min(wanted_tokens, context))
        warnings += short
    plan = Plan(
        mesh=chosen.mesh,
        device=device,
        ranks=ranks,
        ranks_per_gpu=layout.ranks_per_gpu if device == "cuda" else 1,
        warnings=tuple(warnings),
        choice=choice,
        idle_gpus=idle_gpus(problem, chosen),
        precision=None if workload is None else workload.precision,
        context_length=context,
        kv_tokens=kv_tokens and kv_tokens * groups,
        hint=hint,
    )
    return replace(plan, warnings=(*warnings, _idle_warning(plan, layout))) if plan.is_mostly_idle else plan


def might_gain_from_more_nodes(layout: Layout, plan: Plan) -> bool:
    """Whether a size is `auto`, or the plan has a warning other than that of idle GPUs."""
    return "auto" in (layout.tp, layout.pp, layout.dp) or len(plan.warnings) > plan.is_mostly_idle


def _solve(problem: Problem, wanted_tokens: int) -> tuple[Draft, str | None, Workload | None]:
    """With the workload as the chosen GPUs will hold it."""
    *preferred, last = by_weight_format(problem)
    for option in preferred:
        with contextlib.suppress(PlanError):
            return *choose(option, wanted_tokens), option.workload
    try:
        return *choose(last, wanted_tokens), last.workload
    except DoesNotFit as error:
        cause = "" if last is problem else f" {_DEQUANTISED}."
        raise PlanError(f"{error}{cause} {alternatives(last)}") from None


def _idle_warning(plan: Plan, layout: Layout) -> str:
    advice = "no further replica fits them" if layout.dp == "auto" else "--dp auto fills the cluster with replicas"
    total = plan.idle_gpus + len({(rank.node, rank.gpu_id) for rank in plan.ranks})
    return f"{plan.idle_gpus:,} of {total:,} GPUs stay idle; {advice}"


def _with_stage_count(layout: Layout, geometry: Geometry | None) -> Layout:
    """Checks --pp-layers, which also settles a pp of `auto`."""
    counts = layout.pp_layers
    if not counts:
        return layout
    if geometry is None:
        raise PlanError("--pp-layers needs a model")
    if layout.pp not in ("auto", len(counts)):
        raise PlanError(f"--pp-layers lists {counted(len(counts), 'stage')}, but pp={layout.pp}")
    if sum(counts) != geometry.layers:
        raise PlanError(f"--pp-layers adds up to {sum(counts)}, but the model has {counted(geometry.layers, 'layer')}")
    return replace(layout, pp=len(counts))


def _device(layout: Layout, inventory: Inventory) -> Device:
    if layout.device != "auto":
        return layout.device
    return "cuda" if any(node.gpus or node.taken_gpus for node in inventory) else "cpu"


def _precision(settings: Settings, geometry: Geometry, device: Device, nodes: Inventory) -> Precision:
    model, engine = settings.model, settings.workload.engine
    default: Literal["float32", "bfloat16"] = "bfloat16" if device == "cuda" else "float32"
    dtype = default if model.dtype == "auto" else model.dtype
    if model.kv_cache_dtype == "bfloat16" and dtype != "bfloat16":
        raise PlanError("--kv-cache-dtype bfloat16 needs --dtype bfloat16")
    fast = device == "cuda" and dtype == "bfloat16"
    fp8_by_default = model.kv_cache_dtype == "auto" and fast and geometry.selected_tokens > 0
    if engine != "muster":  # vLLM never chooses FP8 by itself, and SGLang only from Blackwell on
        capabilities = (gpu.capability or (0, 0) for node in nodes for gpu in node.gpus)
        fp8_by_default &= engine == "sglang" and min(capabilities, default=(0, 0)) >= (10, 0)
    return Precision(
        dtype=dtype,
        fp8_cache=model.kv_cache_dtype == "fp8_e4m3" or fp8_by_default,
        fp8_weights=fast and geometry.is_fp8,
        int4_experts=fast and bool((geometry.int4_group or geometry.fp4_experts) and geometry.experts),
        foreign_weights=geometry.foreign.name if geometry.foreign else None,
    )


def _drafts_with_nextn(engine: EngineSettings, geometry: Geometry) -> bool:
    if engine.speculative_algorithm == "nextn" and not (geometry.has_nextn or geometry.dspark):
        raise ModelError(
            f"--speculative-algorithm nextn needs a NextN layer, and this {geometry.model_type} model has none "
            "(num_nextn_predict_layers); ngram needs none"
        )
    return engine.speculative_algorithm == "nextn"


def _link_warnings(chosen: Draft, layout: Layout) -> list[str]:
    if layout.nnodes is not None and layout.dp != "auto":
        cause = f"--nnodes {layout.nnodes} deals out ranks in equal runs"
    elif is_pinned(layout):
        cause = "--base-gpu-id and --gpu-id-step fix the GPUs"
    else:
        cause = "no placement on these GPUs avoids it"
    groups, reaches = runs_of(chosen.seats, chosen.mesh.tp), chosen.reaches()
    warnings = []
    for slow, parts, link in (
        (Reach.BETWEEN_NODES, "nodes", "the network"),
        (Reach.BETWEEN_NVLINK_GROUPS, "NVLink groups", "PCIe"),
    ):
        split = [group for group, found in zip(groups, reaches, strict=True) if found == slow]
        if split:
            names = list(dict.fromkeys(seat.node.name for group in split for seat in group))
            warnings.append(
                f"{len(split):,} of {counted(len(groups), 'TP group')} will span {parts} (on {listed(names)}), so "
                f"every layer's all-reduce crosses {link}: {cause}. A smaller --tp with more stages is likely faster"
            )
    if layout.ranks_per_gpu > 1:
        warnings.append(f"--ranks-per-gpu {layout.ranks_per_gpu} is for testing: ranks that share a GPU are slow")
    return warnings


def _rank_plans(chosen: Draft, backends: list[tuple[str, ...] | None] | None) -> tuple[RankPlan, ...]:
    node_ranks: dict[str, int] = {}
    seated: Counter[str] = Counter()
    ranks = []
    for rank, (node, gpu) in enumerate(chosen.seats):
        at = chosen.mesh.coordinates(rank)
        held: dict[str, Any] = chosen.holdings[rank]._asdict() if chosen.holdings else {}
        ranks.append(
            RankPlan(
                rank=rank,
                dp_rank=at.dp_rank,
                pp_rank=at.pp_rank,
                tp_rank=at.tp_rank,
                node=node.name,
                node_rank=node_ranks.setdefault(node.name, len(node_ranks)),
                local_rank=seated[node.name],
                gpu_id=None if gpu is None else gpu.id,
                gpu_device=None if gpu is None else gpu.device,
                numa_node=None if gpu is None else gpu.numa_node,
                attention_backends=backends[rank] if backends else None,
                attn_dp_rank=chosen.mesh.in_group(at.tp_rank)[0] if chosen.mesh.attn_dp_size > 1 else None,
                **held,
            )
        )
        seated[node.name] += 1
    return tuple(ranks)
