"""What follows from the GPUs' compute capability: whether weights stay in FP8, and each rank's attention backends."""

import dataclasses
from functools import cache

from msgspec.structs import replace

from muster.configs.backends import NAMES, Demand, IndexerSizes, refusal, suited
from muster.configs.engine import EngineSettings
from muster.configs.geometry import INDEXED_RATIO, CompressedAttention, GroupedAttention
from muster.configs.gpus import FP8_CAPABILITY, Capability
from muster.configs.wording import quoted
from muster.errors import PlanError
from muster.topology.drafts import Draft, Problem
from muster.topology.fitting import Workload
from muster.topology.inventory import Gpu
from muster.topology.placement import runs_of
from muster.topology.shards import shard


def by_weight_format(problem: Problem) -> list[Problem]:
    """What to try in turn: FP8 weights on the GPUs that can multiply them, then dequantised weights on all."""
    workload = problem.workload
    gpus = [gpu for node in problem.nodes for gpu in node.gpus]
    if workload is None or not workload.precision.fp8_weights or all(map(_has_fp8, gpus)):
        return [problem]
    newer = tuple(replace(node, gpus=tuple(filter(_has_fp8, node.gpus))) for node in problem.nodes)
    dequantised = dataclasses.replace(workload, precision=replace(workload.precision, fp8_weights=False))
    first = [dataclasses.replace(problem, nodes=newer)] if any(map(_has_fp8, gpus)) else []
    return [*first, dataclasses.replace(problem, workload=dequantised)]


def _has_fp8(gpu: Gpu) -> bool:
    return gpu.capability is None or gpu.capability >= FP8_CAPABILITY


def attention_backends(
    chosen: Draft, workload: Workload, engine: EngineSettings, context: int
) -> list[tuple[str, ...] | None]:
    """For each rank; None where its GPU is not known. Raises PlanError if one that a flag names cannot serve."""
    overrides = engine.prefill_attention_backend, engine.decode_attention_backend
    wanted = tuple(dict.fromkeys(name or engine.attention_backend for name in overrides))
    for name in (engine.attention_backend, *wanted):
        if name not in ("auto", *NAMES):
            raise PlanError(f"there is no attention backend {quoted(name)}; choose from auto, {', '.join(NAMES)}")

    @cache
    def backends(capability: Capability | None, tp_rank: int) -> tuple[str, ...]:
        heads = len(shard(workload.geometry, chosen.mesh, tp_rank).heads)
        demand = _demand(workload, heads, engine.for_one_of(chosen.mesh.attn_dp_size), context)
        for name in wanted:
            if name != "auto" and (reason := refusal(name, capability, demand)):
                raise PlanError(f"the {name} attention backend cannot run: {reason}")
        return suited(capability, demand) if "auto" in wanted else wanted

    return [
        None if gpu and not gpu.capability else backends(gpu.capability if gpu else None, tp_rank)
        for group in runs_of(chosen.seats, chosen.mesh.tp)
        for tp_rank, (_, gpu) in enumerate(group)
    ]


def _demand(workload: Workload, heads: int, engine: EngineSettings, context: int) -> Demand:
    sizes, indexer, precision = workload.geometry.attention, workload.geometry.indexer, workload.precision
    limits = engine.step_tokens, min(context, engine.max_total_tokens or context)
    if isinstance(sizes, CompressedAttention):
        own = IndexerSizes(sizes.index_heads, sizes.index_dim, sizes.topk, INDEXED_RATIO)
        return Demand(precision.dtype, heads, sizes.head_dim, *limits, sizes.rope_dim, precision.fp8_cache, own, True)
    if isinstance(sizes, GroupedAttention):
        return Demand(precision.dtype, heads, sizes.head_dim, *limits)
    selects = None if indexer is None else IndexerSizes(indexer.heads, indexer.head_dim, indexer.picks, indexer.pool)
    return Demand(
        precision.dtype, heads, sizes.kv_lora_rank, *limits, sizes.cached_rope_dim, precision.fp8_cache, selects
    )
