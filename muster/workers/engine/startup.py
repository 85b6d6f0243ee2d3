"""From a rank's spec to a runner that is loaded, sized and warm."""

import msgspec
import torch
from msgspec.structs import replace

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.configs.gpus import FP8_CAPABILITY
from muster.errors import DeploymentError, PlanError
from muster.kernels.attention.interface import Limits
from muster.kernels.layers.registry import layer_kernels
from muster.protocol.rank import WorkerSpec
from muster.protocol.requests import Ready
from muster.protocol.vitals import Vitals
from muster.version import __version__
from muster.workers.cache.copier import Copier
from muster.workers.cache.size import cache_tokens
from muster.workers.distributed.collectives import Communicator
from muster.workers.engine.graphs import Recorder, graph_sizes
from muster.workers.engine.runner import Runner
from muster.workers.models.stage import Stage
from muster.workers.models.stream_stage import stage_type
from muster.workers.process.first_kernel import run_first_kernel
from muster.workers.scheduling.scheduler import Capacity
from muster.workers.scheduling.steps import Chunk, Part, Step
from muster.workers.weights.loader import Loader
from muster.workers.weights.resident import Resident

_GRAPH_TOKENS = 2048  # a larger step keeps a GPU busy for as long as the host takes to launch it
_MIXTURE_GRAPH_TOKENS = 4096  # likewise, where a layer has more launches and less arithmetic
_GROUP_GRAPH_TOKENS = 512  # for each of many attention groups, since few of them may have work


def start(spec: WorkerSpec, resident: Resident, peers: Communicator, vitals: Vitals) -> tuple[Runner, Capacity, Ready]:
    """Every rank of the replica calls this, and they return together."""
    spec = replace(spec, engine=spec.engine.for_one_of(peers.groups))
    stage, device = _load(spec, resident, peers, vitals), resident.device
    engine, limits = spec.engine, stage.limits
    runner = Runner(stage, engine)
    peers.least("weights")  # ranks that share memory measure it at the same point
    fitting = cache_tokens(spec, stage, resident.mapped_bytes)
    kv_tokens = peers.least("cache size", fitting)
    resident.allocate_cache(stage, pages_for(kv_tokens))

    # All ranks replay or none does, since a graph pads what it exchanges.
    wanted = device.type == "cuda" and stage.backend.supports_graphs and not engine.disable_cuda_graph
    batches = min(limits.max_requests, limits.max_tokens)
    prefill = bool(peers.least("prefill graphs", int(stage.backend.prefills_in_graphs)))
    most = max((_MIXTURE_GRAPH_TOKENS if spec.geometry.experts else _GRAPH_TOKENS) // peers.groups, _GROUP_GRAPH_TOKENS)
    tokens = min(max(most if prefill else 0, batches * (1 + engine.drafts)), limits.max_tokens)
    sizes = (graph_sizes(tokens), graph_sizes(batches)) if peers.least("graphs", int(wanted)) else ([], [])
    # Requests are waiting for a restart, and its first start has shown that all of this fits and compiles.
    is_hurried = spec.attempt > 0 and resident.all_were_mapped
    _warm_up(runner, min(kv_tokens, limits.max_context), *sizes, prefill, vitals, is_hurried)
    peers.least("warm-up")

    capacity = Capacity(
        kv_tokens=kv_tokens,
        context=spec.plan.context_length or spec.geometry.max_positions,
        requests=limits.max_requests,
        step_tokens=limits.max_tokens,
        vocab=spec.geometry.vocab,
        stages=spec.plan.mesh.pp,
        groups=peers.groups,
        prefix_cache=not engine.disable_prefix_cache,
        stall_s=engine.max_decode_stall,
        graph_sizes=tuple(runner.token_sizes) if prefill else (),
        drafts=engine.drafts,
        drafts_from_text=engine.speculative_algorithm == "ngram",
        lookahead=int(engine.speculative_algorithm == "nextn"),
        has_state=any(kept.kind == "state" for layer in stage.declared_cache for kept in layer),
        copiers=spec.plan.mesh.pp * peers.group_size if spec.has_host_cache else 0,
    )
    ready = Ready(
        kv_tokens=kv_tokens,
        weight_bytes=resident.loader.total_bytes,
        kv_bytes=pages_for(kv_tokens) * stage.page_bytes + stage.state_bytes,
        attention_backend=stage.backend.name,
        graph_batch_sizes=tuple(runner.batch_sizes),
        transports=peers.transports,
        warnings=tuple(resident.warnings),
        mapped=resident.was_mapped,
    )
    return runner, capacity, ready


def copier_for(spec: WorkerSpec, stage: Stage, resident: Resident) -> Copier | None:
    if not spec.has_host_cache:
        return None
    weights = spec.origin, spec.geometry, spec.plan.precision, spec.plan.device  # random ones differ by device
    encoded = msgspec.msgpack.encode([__version__, weights, spec.engine.speculative_algorithm == "nextn"])
    return Copier(stage, spec.agent.key, lambda: encoded + resident.cache_epoch)


def _load(spec: WorkerSpec, resident: Resident, peers: Communicator, vitals: Vitals) -> Stage:
    geometry, engine, precision, own = spec.geometry, spec.engine, spec.plan.precision, spec.plan.ranks[spec.rank]
    assert precision is not None and own.layers is not None, "the plan was made without a model"
    device, layers = resident.device, range(*own.layers)
    vitals.enter("loading")
    if engine.all_reduce != "nccl":
        nodes = {spec.plan.ranks[rank].node for rank in spec.plan.mesh.peers(spec.rank, "attn_tp")}
        like = torch.empty(0, dtype=getattr(torch, precision.dtype), device=device)
        peers.choose_all_reduce(like, one_node=len(nodes) == 1, required=engine.all_reduce == "symmetric")
    kernels = layer_kernels(device)
    run_first_kernel(kernels, device)
    if precision.fp8_weights and device.type == "cuda" and torch.cuda.get_device_capability(device) < FP8_CAPABILITY:
        raise PlanError(f"the plan keeps FP8 weights, but the GPU of rank {spec.rank} has no FP8 matmul; use --exclude")
    context = spec.plan.context_length or geometry.max_positions
    limits = Limits(engine.step_tokens, engine.max_running_requests, min(context, engine.max_total_tokens or context))

    def build(loader: Loader) -> Stage:
        return stage_type(geometry)(
            geometry,
            layers,
            loader,
            kernels,
            peers,
            limits=limits,
            engine=engine,
            fp8_cache=precision.fp8_cache,
            backends=own.attention_backends,
        )

    return resident.load(build, peers)


def _warm_up(
    runner: Runner,
    context: int,
    token_sizes: list[int],
    batch_sizes: list[int],
    prefill: bool,
    vitals: Vitals,
    is_hurried: bool,
) -> None:
    """Runs prefills of each kind, so that a first request meets neither a compiler nor a lack of memory.

    In a hurry it runs only the shortest, and leaves the graphs to be captured between steps.
    """
    on_gpu, step_tokens = runner.stage.device.type == "cuda", runner.stage.limits.max_tokens
    spans = [(min(2, step_tokens, context),) * 2]
    if on_gpu and not is_hurried:
        lengths = {min(length, step_tokens, context) for length in (PAGE_TOKENS, 8 * PAGE_TOKENS, step_tokens)}
        spans += [(length, length) for length in sorted(lengths)] + [(max(lengths), min(4 * step_tokens, context))]
    vitals.enter("capturing", len(spans) + len(token_sizes) + len(batch_sizes))

    def advance() -> None:
        if on_gpu:
            runner.stage.peers.drain()
        vitals.done += 1

    if on_gpu and not is_hurried and runner.stage.tower:
        runner.stage.tower.warm_up()
    random = torch.Generator().manual_seed(0)
    for count, length in spans:
        tokens = torch.randint(runner.stage.geometry.vocab, (count,), generator=random).tolist()
        pages = [(0, page, page) for page in range(pages_for(length))]
        part = Part(pages=pages, chunks=[Chunk(0, length - count, tokens)])
        launched = runner.launch(Step([part] * runner.stage.peers.groups))
        advance()
        # A chunk further on attends to pages that nothing has written.
        if count == length and runner.samples and (failure := launched.outcome().runs[0].failure):
            raise DeploymentError(failure)
    if token_sizes:
        runner.use_graphs(token_sizes, batch_sizes, Recorder(), prefill)
    while runner.uncaptured and not is_hurried:
        runner.capture_next()
        advance()
