"""What the caches hold, byte for byte, with PyTorch readers and writers. Every backend shares these layouts.

| cache | tensor | a token |
|---|---|---|
| grouped | [pages, 64, 2, kv_heads, head_dim] | its keys, then its values |
| FP8 grouped | uint8 [pages, 64, bytes] | the same in e4m3, then a float32 scale for each key and each value |
| latent | [pages, 64, latent + rope] | its latent, then its rope key |
| FP8 latent | uint8 [pages, 64, 656] | 512 e4m3, 4 float32 scales, 64 bfloat16 of rope key |
| FP8 index | uint8 [pages, 8448] | a page has 64 keys of 128 e4m3, then their 64 float32 scales |
| exact index | float32 [pages, 64, head_dim] | its key |
| entries, and windows | [pages or rows, entries, width] | its entry |
| FP8 entries | uint8 [pages or rows, entries, 592] | 448 e4m3, 64 float16 that rope turned, one float32 scale of all |

The byte counts are those of DeepSeek's widths, where the latent and index layouts are FlashMLA's and DeepGEMM's.

DeepSeek gives an entry a scale for each 64 channels. Scales are powers of two, so one scale rounds to the same values,
but for those under 2^-14 of the entry's largest.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from muster.configs.engine import PAGE_TOKENS, entries_in_a_page, fp8_entry_bytes
from muster.kernels.attention.interface import CompressedShape, GroupedShape, LatentShape, LayerCache

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_AMAX = 1e-4  # keeps the scale of an all-zero tile above zero
TILE = 128  # latent channels that share a scale
INDEX_NORM_EPS = 1e-6


def fp8_index(shape: LatentShape | CompressedShape) -> bool:
    """The indexer works in FP8, as DeepSeek's does, except in the exact mode."""
    return shape.fp8_cache or shape.dtype != torch.float32


def fp8_token_bytes(shape: LatentShape) -> int:
    return shape.latent_dim + 4 * -(-shape.latent_dim // TILE) + 2 * shape.rope_dim


def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each last-axis vector as e4m3, and its scale. Scales are powers of two, so bfloat16 holds the product exactly."""
    values = values.float()
    ratio = values.abs().amax(-1, keepdim=True).clamp(min=MIN_AMAX) * (1 / FP8_MAX)
    scale = ((ratio.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return (values / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def hadamard(values: Tensor) -> Tensor:
    """Spreads outliers over the last axis and keeps dot products. A width that is no power of two is left alone."""
    width = values.shape[-1]
    return values if width & (width - 1) else values @ _sylvester(width, values.device) * width**-0.5


@functools.cache
def _sylvester(width: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device)


def write_pairs(kv: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """No slot may be negative, here or below."""
    pairs = torch.stack([key, value], 1)
    if kv.dtype == torch.uint8:
        pairs = torch.cat([part.view(torch.uint8).flatten(1) for part in quantize(pairs)], 1)
    kv.flatten(0, 1)[slots, : pairs.shape[1]] = pairs.to(kv.dtype)


def read_pairs(kv: Tensor, slots: Tensor, shape: GroupedShape) -> Tensor:
    """float32 [*slots.shape, 2, kv_heads, head_dim]."""
    rows = gather(kv, slots)
    if kv.dtype != torch.uint8:
        return rows.float()
    size = 2 * shape.kv_heads * shape.head_dim
    scales = _reinterpret(rows[..., size : size + 8 * shape.kv_heads], torch.float32)
    return rows[..., :size].view(FP8).float().unflatten(-1, (2, shape.kv_heads, -1)) * scales.unflatten(-1, (2, -1, 1))


def write_latents(kv: Tensor, slots: Tensor, latent: Tensor, rope_key: Tensor) -> None:
    if kv.dtype == torch.uint8:
        values, scales = zip(*map(quantize, latent.split(TILE, -1)), strict=True)
        parts = [part.contiguous().view(torch.uint8) for part in (*values, *scales, rope_key.bfloat16())]
    else:
        parts = [latent.to(kv.dtype), rope_key.to(kv.dtype)]
    kv.flatten(0, 1)[slots] = torch.cat(parts, -1)


def read_latents(kv: Tensor, slots: Tensor, shape: LatentShape) -> Tensor:
    """float32 [*slots.shape, latent_dim + rope_dim]."""
    rows = gather(kv, slots)
    if kv.dtype != torch.uint8:
        return rows.float()
    width, rope_start = shape.latent_dim, kv.shape[-1] - 2 * shape.rope_dim
    scales = _reinterpret(rows[..., width:rope_start], torch.float32).repeat_interleave(TILE, -1)[..., :width]
    latent = rows[..., :width].view(FP8).float() * scales
    return torch.cat([latent, _reinterpret(rows[..., rope_start:], torch.bfloat16).float()], -1)


def index_layout(shape: LatentShape | CompressedShape) -> tuple[tuple[int, ...], torch.dtype]:
    """Of one page of an indexer's keys."""
    if shape.indexer is None:
        raise ValueError("a model without an indexer has no index cache")
    keys, width = entries_in_a_page(shape.indexer.ratio), shape.indexer.head_dim
    return ((keys * (width + 4),), torch.uint8) if fp8_index(shape) else ((keys, width), torch.float32)


def entry_layout(shape: CompressedShape) -> tuple[int, torch.dtype]:
    return (
        (fp8_entry_bytes(shape.width, shape.rope_dim), torch.uint8) if shape.fp8_cache else (shape.width, shape.dtype)
    )


def packed_entries(values: Tensor, shape: CompressedShape) -> Tensor:
    """From float32 [entries, width]."""
    if not shape.fp8_cache:
        return values.to(shape.dtype)
    rounded, scale = quantize(values)
    parts = rounded[:, : -shape.rope_dim], (values[:, -shape.rope_dim :] / scale).half(), scale
    packed = torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)
    return functional.pad(packed, (0, entry_layout(shape)[0] - packed.shape[1]))


def unpacked_entries(packed: Tensor, shape: CompressedShape) -> Tensor:
    if not shape.fp8_cache:
        return packed.float()
    plain, end = shape.width - shape.rope_dim, shape.width + shape.rope_dim
    parts = packed[..., :plain].view(FP8).float(), _reinterpret(packed[..., plain:end], torch.float16).float()
    return torch.cat(parts, -1) * _reinterpret(packed[..., end : end + 4], torch.float32)


def write_index_keys(index: Tensor, slots: Tensor, keys: Tensor, page_keys: int = PAGE_TOKENS) -> None:
    if index.dtype != torch.uint8:
        index.flatten(0, 1)[slots] = keys
        return
    where = slots // page_keys, slots % page_keys
    for part, values in zip(_index_parts(index, page_keys), quantize(keys), strict=True):
        part[where] = values.view(torch.uint8)


def read_index_keys(index: Tensor, slots: Tensor, page_keys: int = PAGE_TOKENS) -> Tensor:
    """float32 [*slots.shape, head_dim]."""
    if index.dtype != torch.uint8:
        return gather(index, slots)
    keys, scales = (part[slots // page_keys, slots % page_keys] for part in _index_parts(index, page_keys))
    return keys.view(FP8).float() * scales.view(torch.float32)


def bytes_by_head(cache: LayerCache, kv_heads: int, head_dim: int) -> list[Tensor]:
    """Views of all that a cache holds, each uint8 [pages, heads, ...]. With no `kv_heads`, it counts as one head."""
    kv = cache.kv.view(torch.uint8)
    if not kv_heads:
        return [part.view(torch.uint8)[:, None] for part in (cache.kv, cache.index) if part is not None]
    if cache.kv.dtype != torch.uint8:
        return [kv.movedim(3, 1)]
    size = 2 * kv_heads * head_dim
    parts = kv[..., :size], kv[..., size : size + 8 * kv_heads]
    return [part.unflatten(2, (2, kv_heads, -1)).movedim(3, 1) for part in parts]


def gather(cache: Tensor, slots: Tensor) -> Tensor:
    """The rows of a [pages, slots, ...] cache at `slots`."""
    return cache.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape)


def _index_parts(index: Tensor, page_keys: int) -> tuple[Tensor, Tensor]:
    keys, scales = index[:, : -4 * page_keys], index[:, -4 * page_keys :]
    return keys.unflatten(1, (page_keys, -1)), scales.unflatten(1, (page_keys, 4))


def _reinterpret(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return raw.clone(memory_format=torch.contiguous_format).view(dtype)  # a fresh copy is aligned for any dtype
