"""Which attention backends suit a GPU and a model. It is all arithmetic, so a plan decides it without torch."""

from typing import NamedTuple

from muster.configs.gpus import Capability

NAMES = ("torch", "triton", "hopper", "sgl-kernel", "flashinfer")
MIXED = "hopper with FlashMLA"  # only `auto` picks it

_MIXED_MIN_HEADS = 64
_HOPPER_MAX_CONTEXT = 1 << 20  # its top-k keeps a bit for each score in shared memory
_FLASHINFER_MAX_TOKENS = 8192  # its schedule has room for 16,384 pieces of work


class IndexerSizes(NamedTuple):
    heads: int
    head_dim: int
    topk: int
    ratio: int = 1  # tokens for each key


class Demand(NamedTuple):
    """What one rank asks of a backend."""

    dtype: str
    heads: int
    width: int  # of a head or, in latent attention, of the latent
    step_tokens: int
    context: int
    rope_dim: int | None = None  # None for grouped-query attention
    fp8_cache: bool = False
    indexer: IndexerSizes | None = None
    is_compressed: bool = False  # `width` is then an entry's, with its rope channels


def parts_of(name: str) -> tuple[str, ...]:
    return ("hopper", "sgl-kernel") if name == MIXED else (name,)


def suited(capability: Capability | None, demand: Demand) -> tuple[str, ...]:
    """The backends for `auto`, the fastest first. A capability of None is a CPU."""
    mixed = [MIXED] if demand.heads >= _MIXED_MIN_HEADS else []
    return tuple(name for name in (*mixed, "hopper", "triton", "torch") if not refusal(name, capability, demand))


def refusal(name: str, capability: Capability | None, demand: Demand) -> str | None:
    reasons = (device_refusal(part, capability) or _demand_refusal(part, demand) for part in parts_of(name))
    return next(filter(None, reasons), None)


def device_refusal(name: str, capability: Capability | None) -> str | None:
    if name == "torch":
        return None
    if capability is None:
        return "it needs an NVIDIA GPU"
    found = "this GPU has {}.{}".format(*capability)
    if capability < (8, 0):
        return f"it needs compute capability 8.0 or later, and {found}"
    if name in ("hopper", "sgl-kernel") and capability != (9, 0):
        return f"it needs compute capability 9.0, and {found}"
    return None


def _demand_refusal(name: str, demand: Demand) -> str | None:
    if name == "torch":
        return None
    if demand.dtype != "bfloat16":
        return f"it computes in bfloat16, not {demand.dtype}"
    if demand.rope_dim is None:
        if name == "hopper":
            return None if demand.width in (128, 256) else f"it needs a head width of 128 or 256, not {demand.width}"
        if name != "triton":
            return "it serves latent attention only"
        fits = demand.width % 16 == 0 and demand.width <= 256
        return None if fits else f"it needs a head width that is a multiple of 16 up to 256, not {demand.width}"
    if name == "triton":
        return _triton_refusal(demand.width, demand.rope_dim, demand.indexer)
    if demand.is_compressed and name != "hopper":
        return "it does not serve compressed attention"
    if demand.indexer and demand.indexer.ratio > 1 and name != "hopper":
        return "it does not serve an indexer with pools"
    if (demand.width, demand.rope_dim) != (512, 64):
        return f"it needs latent and rope widths of 512 and 64, not {demand.width} and {demand.rope_dim}"
    if name == "flashinfer":
        if demand.fp8_cache:
            return "FlashInfer's MLA wrapper cannot read the 656-byte FP8 cache; use a bfloat16 cache"
        if demand.step_tokens > _FLASHINFER_MAX_TOKENS:
            return f"it takes up to {_FLASHINFER_MAX_TOKENS} tokens a step; lower --chunked-prefill-size"
        return _triton_refusal(demand.width, demand.rope_dim, demand.indexer)
    indexer = demand.indexer
    if indexer and (indexer.heads not in (32, 64) or indexer.head_dim != 128):
        return f"it needs 32 or 64 indexer heads of width 128, not {indexer.heads} of width {indexer.head_dim}"
    if name == "sgl-kernel" and (indexer is None or indexer.topk != 2048 or demand.heads > 128):
        return "it serves sparse attention only, with a top-k of 2048 and up to 128 heads"
    if name == "hopper" and indexer and demand.context > _HOPPER_MAX_CONTEXT:
        return f"it takes contexts of up to {_HOPPER_MAX_CONTEXT} tokens"
    return None


def _triton_refusal(latent_dim: int, rope_dim: int, indexer: IndexerSizes | None) -> str | None:
    widths = [("latent", latent_dim, 16, 512), ("rope", rope_dim, 16, 128)]
    if indexer:
        widths.append(("indexer", indexer.head_dim, max(32, rope_dim), 128))
    for what, width, least, most in widths:
        if width & (width - 1) or not least <= width <= most:
            return f"it needs the {what} width to be a power of two from {least} to {most}, not {width}"
    if indexer and indexer.heads > 128:
        return f"it takes up to 128 indexer heads, not {indexer.heads}"
    return None
