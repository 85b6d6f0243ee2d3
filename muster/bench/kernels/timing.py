"""Times each backend's stages and its whole chain, as replays of CUDA graphs over a cold L2.

The peers are called directly, with their schedules and tables made beforehand, so our adapters cost them nothing.
"""

import dataclasses
import functools
import importlib.metadata
import logging
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from muster.bench.kernels.cases import LAYERS, TOPK, Caches, Case, Step
from muster.bench.kernels.report import Report, Row
from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.errors import MusterError
from muster.kernels.attention import formats
from muster.kernels.attention.interface import LayerCache
from muster.kernels.attention.portable.cache import dequantize_pages
from muster.kernels.attention.reference import attend_chosen
from muster.kernels.attention.registry import backend_support, open_backend
from muster.kernels.attention.support import PACKAGES
from muster.kernels.card import Card

Stages = dict[str, Callable[[int], Any]]  # each takes the number of a layer

_NEEDED_GIB = 28


def measure(cases: list[Case]) -> Report:
    device = torch.device("cuda", torch.cuda.current_device())
    if (free_gib := torch.cuda.mem_get_info()[0] / 2**30) < _NEEDED_GIB:
        raise MusterError(f"the kernel benchmark needs {_NEEDED_GIB} GiB of GPU memory, and {free_gib:.0f} are free")
    skipped = {name: reason for name, reason in backend_support().items() if reason}
    packages = [package.name for name, group in PACKAGES.items() if name not in skipped for package in group]
    logging.getLogger(open_backend.__module__).setLevel(logging.WARNING)  # or `auto` names its pick for every case
    caches = Caches(device)
    target = torch.empty_like(caches.wide[0])
    # A kernel that reads and writes each byte. In a graph, `copy_` would go to the slower copy engine.
    copy_tb_s = 2 * target.nbytes / replay_us(lambda layer: torch.neg(caches.wide[layer], out=target)) / 1e6
    return Report(
        schema=1,
        gpu=torch.cuda.get_device_name(device),
        copy_tb_s=copy_tb_s,
        versions={name: importlib.metadata.version(name) for name in ("torch", *packages)},
        skipped=skipped,
        rows=[_row(Step(case, caches), skipped, copy_tb_s) for case in cases],
    )


def replay_us(call: Callable[[int], object], calls: int = LAYERS, replays: int = 15) -> float:
    """The median time of one call, from a graph of `calls` of them. L2 is overwritten before each replay."""
    call(0)
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for layer in range(calls):
            call(layer)
        graph.capture_end()
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(replays)]
    for start, end in events:
        flush.zero_()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3 / calls


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _row(step: Step, skipped: dict[str, str], copy_tb_s: float) -> Row:
    case = step.case
    names = [name for name in ("auto", "hopper", "triton") if name not in skipped]
    backends: dict[str, Any] = {name: open_backend(case.shape, case.limits, step.caches.device, name) for name in names}
    stages = {name: our_stages(step, backend) for name, backend in backends.items()}
    stages["auto"] = {"chain": stages["auto"]["chain"]}
    chosen, out = stages["auto"]["chain"](0)
    some = slice(None, None, max(1, len(chosen) // 32))
    wanted = attend_chosen(step.caches.kv[0], step.query[some], chosen[some], case.shape)[0]
    overlap = None
    if "sgl-kernel" not in skipped:
        stages["sgl-kernel"] = (sgl_prefill_stages if step.batch.spans else sgl_decode_stages)(step)
        theirs = stages["sgl-kernel"]["chain"](0)[0][some]
        theirs = step.token_table()[0, theirs] if step.batch.spans else theirs
        overlap = statistics.mean(
            torch.isin(*pair).float().mean().item() for pair in zip(chosen[some], theirs, strict=True)
        )
    if "flashinfer" not in skipped and step.batch.spans is None:
        stages["flashinfer"] = flashinfer_stages(step, stages["triton"]["scores"](0), chosen)
    repeats = (2, 5) if step.batch.spans else ()
    us = {name: {stage: replay_us(call, *repeats) for stage, call in calls.items()} for name, calls in stages.items()}
    torch.cuda.empty_cache()
    error = ((out[some] - wanted).norm() / wanted.norm()).item()
    floor_us = case.least_bytes / copy_tb_s / 1e6
    return Row(group=case.group, case=case.name, floor_us=floor_us, us=us, error=error, overlap=overlap)


def our_stages(step: Step, backend: Any) -> Stages:
    backend.plan(step.batch)
    kernels, caches, width = backend.kernels, step.caches, step.case.limits.max_context

    def score(layer: int) -> Tensor:
        return kernels.score(
            caches.index[layer], step.index_query, step.gates, step.batch, width, bool(step.batch.spans)
        )

    def chain(layer: int) -> tuple[Tensor, Tensor]:
        chosen = backend.select(LayerCache(caches.kv[layer], caches.index[layer]), step.index_query, step.gates)
        return chosen, backend.mix(caches.kv[layer], step.query, chosen)

    scores, chosen = score(0), chain(0)[0]
    return {
        "scores": score,
        "top-k": lambda _: kernels.top_k(scores, step.batch, chosen),
        "attention": lambda layer: backend.mix(caches.kv[layer], step.query, chosen),
        "chain": chain,
    }


def sgl_decode_stages(step: Step) -> Stages:
    import deep_gemm
    from sgl_kernel import fast_topk_transform_fused

    from muster.kernels.attention.peers.flash_mla import FlashMla, paged_scores

    caches, lengths, slots = step.caches, step.batch.positions + 1, step.token_table()
    starts = torch.arange(len(lengths) + 1, dtype=torch.int32, device=caches.device)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths[:, None], PAGE_TOKENS, deep_gemm.get_num_sms())
    query, flash_mla = step.index_query.view(formats.FP8)[:, None], FlashMla(step.case.shape)
    flash_mla.plan(step.batch)

    def score(layer: int) -> Tensor:
        pages, table = caches.index[layer].view(-1, PAGE_TOKENS, 1, 132), step.batch.page_table
        return paged_scores(query, pages, step.gates, lengths[:, None], table, schedule, slots.shape[1])

    return _chained(
        score,
        lambda scores: fast_topk_transform_fused(scores, lengths, slots, starts, TOPK),
        lambda layer, chosen: flash_mla(caches.kv[layer], step.query, chosen),
    )


def sgl_prefill_stages(step: Step) -> Stages:
    """The ragged route. Gathering the keys and dequantising the latents are left out, in the peers' favour."""
    from sgl_kernel import fast_topk_transform_ragged_fused

    from muster.kernels.attention.peers.flash_mla import FlashMla, packed_keys, packed_scores

    caches, lengths = step.caches, step.batch.positions + 1
    pages, zeros = step.batch.page_table[0, : pages_for(step.case.contexts[0])], torch.zeros_like(lengths)
    keys = [packed_keys(index, pages) for index in caches.index]
    latents = [dequantize_pages(kv, pages, step.case.shape, Card.of(caches.device))[0] for kv in caches.kv]
    query, flash_mla = step.index_query.view(formats.FP8), FlashMla(step.case.shape)
    return _chained(
        lambda layer: packed_scores(query, keys[layer], step.gates, zeros, lengths),
        lambda scores: fast_topk_transform_ragged_fused(scores, lengths, zeros, TOPK),
        lambda layer, chosen: flash_mla(latents[layer], step.query, chosen),
    )


def _chained(
    score: Callable[[int], Tensor], top_k: Callable[[Tensor], Tensor], attend: Callable[[int, Tensor], Tensor]
) -> Stages:
    def chain(layer: int) -> tuple[Tensor, Tensor]:
        chosen = top_k(score(layer))
        return chosen, attend(layer, chosen)

    scores, chosen = score(0), chain(0)[0]
    return {
        "scores": score,
        "top-k": lambda _: top_k(scores),
        "attention": lambda layer: attend(layer, chosen),
        "chain": chain,
    }


def flashinfer_stages(step: Step, scores: Tensor, chosen: Tensor) -> Stages:
    """Its attention reads a bfloat16 cache, the only kind that it shares with us."""
    from flashinfer import top_k_page_table_transform

    caches, lengths, slots = step.caches, step.batch.positions + 1, step.token_table()
    shape = dataclasses.replace(step.case.shape, fp8_cache=False)
    backend: Any = open_backend(shape, step.case.limits, caches.device, "flashinfer")
    backend.plan(step.batch)
    backend.mix(caches.wide[0], step.query, chosen)  # hands it the indices
    return {
        "top-k": lambda _: top_k_page_table_transform(scores, slots, lengths, TOPK),
        "attention": lambda layer: backend.kernels.run(caches.wide[layer].flatten(0, 1)[:, None], step.query),
    }
