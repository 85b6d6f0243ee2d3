"""How many KV tokens a rank has room for."""

import psutil
import torch

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.errors import PlanError
from muster.protocol.rank import WorkerSpec
from muster.workers.models.stage import Stage

CPU_DEFAULT_TOKENS = 32768  # or one whole context, if that is more
_CPU_DEFAULT_SHARE = 0.5  # of the host's available memory
_MAX_PAGES = 2**31 // PAGE_TOKENS - 1  # a slot is an int32


def cache_tokens(spec: WorkerSpec, stage: Stage, mapped_bytes: int) -> int:
    """The tokens that this rank proposes, once its replica has loaded. Raises PlanError if too few fit."""
    device, page_bytes, context = stage.device, stage.page_bytes, stage.limits.max_context
    asked, on_gpu = spec.engine.max_total_tokens, device.type == "cuda"
    if on_gpu:
        room = _gpu_room(spec, device, mapped_bytes)
    else:
        node = spec.plan.ranks[spec.rank].node
        available = psutil.virtual_memory().available * (1 if asked else _CPU_DEFAULT_SHARE)
        room = int(available) // sum(rank.node == node for rank in spec.plan.ranks)
    fits = min((room := room - stage.state_bytes) // max(1, page_bytes), _MAX_PAGES) * PAGE_TOKENS

    needed = asked or PAGE_TOKENS
    if fits < needed:
        room, fits = max(room, 0), max(fits, 0)
        remedies = ["lower --max-total-tokens"] if asked else []
        remedies += ["lower --max-running-requests"] if stage.state_bytes else []
        remedies += ["raise --gpu-memory-utilization"] if on_gpu else []
        raise PlanError(
            f"a KV cache of {needed:,} tokens needs {pages_for(needed) * page_bytes / 2**30:,.2f} GiB on rank "
            f"{spec.rank}, which has {room / 2**30:,.2f} GiB for it, or {fits:,} tokens; "
            f"{', '.join([*remedies, 'or add stages with --pp']).removeprefix('or ')}"
        )
    if asked:
        return asked
    ever_held = spec.engine.max_running_requests * pages_for(context) * PAGE_TOKENS
    return min(fits, ever_held if on_gpu else max(CPU_DEFAULT_TOKENS, context))


def _gpu_room(spec: WorkerSpec, device: torch.device, mapped_bytes: int) -> int:
    """What --gpu-memory-utilization leaves out is for activations, graphs and the CUDA context."""
    own = spec.plan.ranks[spec.rank]
    sharers = [rank for rank in spec.plan.ranks if (rank.node, rank.gpu_id) == (own.node, own.gpu_id)]
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = spec.engine.gpu_share * total
    # Other replicas may not have loaded yet, or may have their caches already: the fair share covers the first case,
    # and what is really free covers the second, along with other programs.
    fair = allowed / len(sharers) - torch.cuda.memory_reserved(device) - mapped_bytes
    left = (free - (total - allowed)) / sum(rank.dp_rank == own.dp_rank for rank in sharers)
    return int(min(fair, left))
