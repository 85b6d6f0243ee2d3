"""The lightning indexer: its preparation in one launch, and its scores over the paged FP8 keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.kernels.attention import formats
from muster.kernels.attention.interface import Batch, IndexerInput, IndexerShape
from muster.kernels.attention.portable.fp8 import PAGE, quantize, widen
from muster.kernels.card import Card
from muster.kernels.overlap import follow_previous, overlaps
from muster.kernels.sizes import cdiv, next_power_of_2

_EPS = tl.constexpr(formats.INDEX_NORM_EPS)
_PREPARE_ROWS = 16
_PREFILL_COLUMNS = 128  # heads times queries that share a load of keys


def prepare(index: Tensor, given: IndexerInput, batch: Batch, sizes: IndexerShape) -> tuple[Tensor, Tensor]:
    tokens = len(batch.positions)
    query = index.new_empty(tokens, sizes.heads, sizes.head_dim)
    gates = index.new_empty(tokens, sizes.heads, dtype=torch.float32)
    programs = cdiv(tokens, _PREPARE_ROWS) + cdiv(tokens * sizes.heads, _PREPARE_ROWS)
    _prepare[(programs,)](
        given.query, *given.query.stride()[:2], given.key, given.key.stride(0), given.gates, *given.gates.stride(),
        given.norm_weight, given.norm_bias, given.rope_table, batch.positions, batch.slots, index, query, gates, tokens,
        sizes.heads, sizes.head_dim, given.rope_table.shape[1], sizes.rope_interleaved, _PREPARE_ROWS,
        launch_pdl=overlaps(),
    )  # fmt: skip
    return query, gates


def score(
    index: Tensor,
    query: Tensor,
    gates: Tensor,
    batch: Batch,
    width: int,
    sizes: IndexerShape,
    one_request: bool,
    card: Card,
) -> Tensor:
    tokens, heads, head_dim = query.shape
    scores = gates.new_empty(tokens, pages_for(width) * PAGE_TOKENS)
    padded = max(16, next_power_of_2(heads))
    queries = max(1, _PREFILL_COLUMNS // padded) if one_request else 1
    blocks = cdiv(tokens, queries)
    splits = min(cdiv(8 * card.multiprocessors, blocks), pages_for(width))
    _score[blocks, splits](
        index, query, gates, batch.positions, batch.rows, batch.page_table, batch.page_table.stride(0), scores,
        scores.stride(0), tokens, sizes.topk, heads, head_dim, padded, queries, card.native_fp8, sizes.ratio,
        num_stages=4, launch_pdl=overlaps(),
    )  # fmt: skip
    return scores


@triton.jit
def _rotate(
    values: tl.tensor, partners: tl.tensor, angles: tl.tensor, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """Rope, then the Hadamard transform. `angles` points at each row's line of the rope table."""
    WIDTH: tl.constexpr = values.shape[1]
    channel = tl.arange(0, WIDTH)
    pair = channel // 2 if INTERLEAVED else channel % (ROPE // 2)
    leads = channel % 2 == 0 if INTERLEAVED else channel < ROPE // 2
    cos = tl.load(angles[:, None] + pair, (channel < ROPE)[None, :], 1.0)
    sin = tl.load(angles[:, None] + ROPE // 2 + pair, (channel < ROPE)[None, :], 0.0)
    return hadamard(values * cos + partners * tl.where(leads[None, :], -sin, sin))


@triton.jit
def hadamard(values: tl.tensor) -> tl.tensor:
    """Of each row. Each turn replaces channels that are some power of two apart by their sum and difference."""
    ROWS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    is_first = tl.arange(0, 2)[None, :, None] == 0
    for bit in tl.static_range(_bits(WIDTH)):
        pairs = tl.reshape(values, ROWS * WIDTH >> (bit + 1), 2, 1 << bit)
        values = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - tl.where(is_first, 0.0, 2 * pairs), ROWS, WIDTH)
    return values * WIDTH**-0.5


@triton.constexpr_function
def _bits(power: int) -> int:
    return power.bit_length() - 1


@triton.jit
def store_keys(index: tl.tensor, slot: tl.tensor, raw: tl.tensor, scale: tl.tensor, KEYS: tl.constexpr) -> None:
    """Each row at its slot, unless that is negative. A page has KEYS."""
    WIDTH: tl.constexpr = raw.shape[1]
    page = index + slot // KEYS * (KEYS * (WIDTH + 4))
    tl.store((page + slot % KEYS * WIDTH)[:, None] + tl.arange(0, WIDTH), raw, (slot >= 0)[:, None])
    tl.store((page + KEYS * WIDTH).to(tl.pointer_type(tl.float32)) + slot % KEYS, scale, slot >= 0)


@triton.jit(do_not_specialize=["tokens", "gates_token", "gates_head"])
def _prepare(
    query: tl.tensor, query_token: tl.tensor, query_head: tl.tensor, key: tl.tensor, key_token: tl.tensor,
    gates: tl.tensor, gates_token: tl.tensor, gates_head: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    rope_table: tl.tensor, positions: tl.tensor, slots: tl.tensor, index: tl.tensor,
    query_out: tl.tensor, gates_out: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs take keys and the others take query heads, so the two branches run side by side."""
    channel = tl.arange(0, WIDTH)
    partner = channel ^ (1 if INTERLEAVED else ROPE // 2)
    key_programs = tl.cdiv(tokens, ROWS)
    is_key = tl.program_id(0) < key_programs
    row = tl.where(is_key, tl.program_id(0), tl.program_id(0) - key_programs).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token = tl.where(is_key, row, row // HEADS)
    real = token < tokens
    follow_previous()
    if is_key:
        source = key + token[:, None] * key_token
        values = tl.load(source + channel, real[:, None], 0.0).to(tl.float32)
        partners = tl.load(source + partner, real[:, None], 0.0).to(tl.float32)
        mean = tl.sum(values, 1)[:, None] / WIDTH
        inverse = tl.rsqrt(tl.sum((values - mean) * (values - mean), 1) / WIDTH + _EPS)[:, None]
        values = (values - mean) * inverse * tl.load(weight + channel) + tl.load(bias + channel)
        partners = (partners - mean) * inverse * tl.load(weight + partner) + tl.load(bias + partner)
    else:
        heads = query + (token * query_token + row % HEADS * query_head)[:, None]
        values = tl.load(heads + channel, real[:, None], 0.0).to(tl.float32)
        partners = tl.load(heads + partner, real[:, None], 0.0).to(tl.float32)
    angles = rope_table + tl.maximum(tl.load(positions + token, real, 0), 0) * ROPE
    raw, scale = quantize(_rotate(values, partners, angles, ROPE, INTERLEAVED))
    if is_key:
        store_keys(index, tl.load(slots + token, real, -1).to(tl.int64), raw, scale, PAGE)
    else:
        tl.store(query_out + row[:, None] * WIDTH + channel, raw, real[:, None])
        gate = tl.load(gates + token * gates_token + row % HEADS * gates_head, real).to(tl.float32)
        tl.store(gates_out + row, gate * (HEADS * WIDTH) ** -0.5 * scale, real)


@triton.jit(do_not_specialize=["gates", "positions", "rows", "tokens"])
def _score(
    index: tl.tensor, query: tl.tensor, gates: tl.tensor, positions: tl.tensor, rows: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, scores: tl.tensor, scores_stride: tl.tensor,
    tokens: tl.tensor, topk: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, QUERIES: tl.constexpr, NATIVE: tl.constexpr,
    RATIO: tl.constexpr,
) -> None:  # fmt: skip
    """One program scores a share of the keys, RATIO pages at a time, for QUERIES consecutive tokens of a request."""
    KEYS: tl.constexpr = PAGE // RATIO
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    follow_previous()
    length = (tl.load(positions + tl.minimum(first + QUERIES, tokens) - 1) + 1) // RATIO
    pages = tl.cdiv(length, PAGE)
    share = tl.maximum(tl.cdiv(pages, tl.num_programs(1)), 2)
    begin = tl.program_id(1) * share
    if (length > topk) & (begin < pages):
        column = tl.arange(0, QUERIES * PADDED)
        real = (column % PADDED < HEADS) & (first + column // PADDED < tokens)
        head = (first + column // PADDED).to(tl.int64) * HEADS + column % PADDED
        channel = tl.arange(0, WIDTH)
        queries = tl.load(query + head[None, :] * WIDTH + channel[:, None], real[None, :], 0)
        queries = queries.to(tl.float8e4nv, bitcast=True) if NATIVE else widen(queries, NATIVE)
        gate = tl.load(gates + head, real, 0.0)
        table += tl.load(rows + first) * table_stride
        offset = tl.arange(0, PAGE)
        token = first + tl.arange(0, QUERIES)
        target = scores + token[None, :].to(tl.int64) * scores_stride + offset[:, None]
        for step in range(begin, tl.minimum(begin + share, pages)):
            number = step if RATIO == 1 else tl.minimum(step * RATIO + offset // KEYS, table_stride - 1)
            page = index + tl.load(table + number).to(tl.int64) * (KEYS * (WIDTH + 4))
            keys = tl.load((page + offset % KEYS * WIDTH)[:, None] + channel)
            keys = keys.to(tl.float8e4nv, bitcast=True) if NATIVE else widen(keys, NATIVE)
            scale = tl.load((page + KEYS * WIDTH).to(tl.pointer_type(tl.float32)) + offset % KEYS)
            gated = tl.maximum(tl.dot(keys, queries), 0.0) * gate
            total = tl.sum(tl.reshape(gated, PAGE, QUERIES, PADDED), 2) * scale[:, None]
            tl.store(target + step * PAGE, total, (token < tokens)[None, :])
