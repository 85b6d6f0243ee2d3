"""The gated delta rule, for any mix of decodes and chunks, in two launches whose sizes follow from the step's alone.

The step is cut into tiles of 16 tokens, whichever runs they belong to. The first launch solves each tile's own
recurrence, all tiles at once, which leaves the state S as the only unknown. The second walks each run's tiles:

    written = values - probes S;  out = queries S + overlaps written;  S = fades S + keys^T written
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.layers.interface import L2_EPS, DeltaInput, DeltaState, Runs
from muster.kernels.overlap import follow_previous, overlaps
from muster.kernels.sizes import cdiv

_TILE = tl.constexpr(16)
_EPS = tl.constexpr(L2_EPS)
_COLUMNS = 32  # of a head's state, for one program


def delta_rule(given: DeltaInput, runs: Runs, state: DeltaState) -> Tensor:
    (tokens, heads), width, taps = given.strength.shape, state.matrices.shape[-1], given.taps.shape[1]
    solved, out = given.qkv.new_empty(3, tokens, heads, width), given.qkv.new_empty(tokens, heads, width)
    fades, overlap = out.new_empty(out.shape, dtype=torch.float32), out.new_empty(tokens, heads, _TILE.value)
    _solve[cdiv(tokens, _TILE.value), heads](
        *given, given.qkv.stride(0), given.strength.stride(0), runs.numbers, runs.positions, runs.rows, state.tails,
        *solved, out, fades, overlap, tokens, heads, width, taps, launch_pdl=overlaps(),
    )  # fmt: skip
    columns = min(width, _COLUMNS)
    _walk[heads * width // columns, len(runs.edges)](
        given.qkv, given.qkv.stride(0), runs.edges, runs.positions, runs.rows, *state, *solved, out, fades, overlap,
        heads, width, taps, columns, num_stages=2, launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _solve(
    qkv: tl.tensor, taps: tl.tensor, decay: tl.tensor, decay_bias: tl.tensor, decay_rate: tl.tensor,
    strength: tl.tensor, FLOOR: tl.constexpr, qkv_stride: tl.tensor, strength_stride: tl.tensor, numbers: tl.tensor,
    positions: tl.tensor, rows: tl.tensor, tails: tl.tensor, queries_out: tl.tensor, keys_out: tl.tensor,
    probes_out: tl.tensor, values_out: tl.tensor, fades_out: tl.tensor, overlaps_out: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    head, line = tl.program_id(1), tl.arange(0, _TILE)
    token, channel = (tl.program_id(0) * _TILE + line).to(tl.int64), head * WIDTH + tl.arange(0, WIDTH)[None, :]
    follow_previous()
    inside = token < tokens
    position, number = tl.load(positions + token, inside, -1), tl.load(numbers + token, inside, -1)
    real = position >= 0
    CHANNELS: tl.constexpr = HEADS * WIDTH
    tail = tails + tl.load(rows + token, inside, 0).to(tl.int64)[:, None] * ((TAPS - 1) * 3 * CHANNELS)
    where = qkv, qkv_stride, taps, tail, numbers, number, token, position
    query = _convolved(where, channel, 3 * CHANNELS, TAPS)
    key = _convolved(where, CHANNELS + channel, 3 * CHANNELS, TAPS)
    value = _convolved(where, 2 * CHANNELS + channel, 3 * CHANNELS, TAPS)
    query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + _EPS) * WIDTH)
    key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + _EPS)
    beta = tl.sigmoid(tl.load(strength + token * strength_stride + head, real, 0.0).to(tl.float32))[:, None]
    at = token[:, None] * CHANNELS + channel
    raw = tl.load(decay + at, real[:, None], 0.0).to(tl.float32) + tl.load(decay_bias + channel)
    rate = tl.exp(tl.load(decay_rate + head))
    logs = -rate * tl.where(raw > 20, raw, tl.log(1 + tl.exp(raw))) if FLOOR is None else FLOOR * tl.sigmoid(rate * raw)

    itself = line[:, None] == line[None, :]
    same = (number[:, None] == number[None, :]) & real[:, None]
    earlier = same & (line[None, :] < line[:, None])
    dtype: tl.constexpr = values_out.dtype.element_ty
    overlap = tl.where(itself, tl.sum(query * key, 1, keep_dims=True), 0.0)
    if tl.max(earlier.to(tl.int32)) == 0:  # only decodes
        fade = tl.exp(logs)
        probe, value = beta * key * fade, beta * value
    else:
        total = tl.dot((earlier | itself).to(tl.float32), logs, input_precision="ieee")
        rest = tl.dot(tl.trans(earlier).to(tl.float32), logs, input_precision="ieee")
        # A pair's decay is a quotient of two that may both underflow. So it is split at a token between them: for the
        # pairs that first differ in one bit of their lines, the last token before that bit is set.
        inverse = itself.to(tl.float32)
        for level in tl.static_range(4):
            block, upper = line >> level, (line >> level & 1) == 1
            since = (block[:, None] == block[None, :]) & tl.where(upper[:, None], earlier | itself, tl.trans(earlier))
            scale = tl.exp(tl.dot(since.to(tl.float32), logs, input_precision="tf32x3"))
            scaled = tl.trans((key * scale).to(dtype))
            wanted = earlier & upper[:, None] & (block[:, None] == block[None, :] + 1)
            overlap += tl.where(wanted, tl.dot((query * scale).to(dtype), scaled, input_precision="ieee"), 0.0)
            coupling = tl.where(wanted, beta * tl.dot(tl.trans(scaled), scaled, input_precision="ieee"), 0.0)
            inverse -= tl.dot(tl.dot(inverse, coupling, input_precision="ieee"), inverse, input_precision="ieee")
        fade = tl.exp(total)
        probe = tl.dot(inverse.to(dtype), (beta * key * fade).to(dtype), input_precision="ieee")
        value = tl.dot(inverse.to(dtype), (beta * value).to(dtype), input_precision="ieee")
        key *= tl.exp(rest)
    tl.store(queries_out + at, query * fade, real[:, None])
    tl.store(keys_out + at, key, real[:, None])
    tl.store(probes_out + at, probe, real[:, None])
    tl.store(values_out + at, value, inside[:, None])
    ends = (tl.load(numbers + token + 1, token + 1 < tokens, -1) != number) | (line == _TILE - 1)
    tl.store(fades_out + at, fade, (real & ends)[:, None])
    tl.store(overlaps_out + (token[:, None] * HEADS + head) * _TILE + line[None, :], overlap, real[:, None])


@triton.jit
def _convolved(where: tl.tuple, channel: tl.tensor, CHANNELS: tl.constexpr, TAPS: tl.constexpr) -> tl.tensor:
    """A run's first tokens reach back into its request's tail. Padding gives zeros."""
    qkv, stride, taps, tail, numbers, number, token, position = where
    total = tl.zeros((_TILE, channel.shape[1]), tl.float32)
    for back in tl.static_range(TAPS):
        exists = position >= back
        in_step = exists & (tl.load(numbers + token - back, exists & (token >= back), -1) == number)
        kept = tail + ((position - back) % (TAPS - 1))[:, None] * CHANNELS
        source = tl.where(in_step[:, None], qkv + (token - back)[:, None] * stride, kept)
        tap = tl.load(taps + channel * TAPS + TAPS - 1 - back).to(tl.float32)
        total += tl.load(source + channel, exists[:, None], 0.0).to(tl.float32) * tap
    return total * tl.sigmoid(total)


@triton.jit
def _walk(
    qkv: tl.tensor, qkv_stride: tl.tensor, edges: tl.tensor, positions: tl.tensor, rows: tl.tensor,
    matrices: tl.tensor, tails: tl.tensor, queries: tl.tensor, keys: tl.tensor, probes: tl.tensor, values: tl.tensor,
    fades: tl.tensor, overlap: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`values` becomes the output."""
    head, own = tl.program_id(0) * COLUMNS // WIDTH, tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    line, channel = tl.arange(0, _TILE), head * WIDTH + tl.arange(0, WIDTH)
    CHANNELS: tl.constexpr = HEADS * WIDTH
    follow_previous()
    first, end = tl.load(edges + 2 * tl.program_id(1)), tl.load(edges + 2 * tl.program_id(1) + 1)
    if first == end:
        return
    row, position = tl.load(rows + first).to(tl.int64), tl.load(positions + first)
    place = matrices + (row * CHANNELS + own[None, :]) * WIDTH + tl.arange(0, WIDTH)[:, None]
    state = tl.load(place, position > 0, 0.0)
    dtype: tl.constexpr = values.dtype.element_ty
    for start in range(first // _TILE * _TILE, end, _TILE):
        token = (start + line)[:, None].to(tl.int64)
        inside, at, rounded = (token >= first) & (token < end), token * CHANNELS, state.to(dtype)
        written = tl.load(values + at + own[None, :], inside, 0.0)
        written -= tl.dot(tl.load(probes + at + channel[None, :], inside, 0.0), rounded, input_precision="ieee")
        written = written.to(dtype)
        out = tl.dot(tl.load(queries + at + channel[None, :], inside, 0.0), rounded, input_precision="ieee")
        within = tl.load(overlap + (token * HEADS + head) * _TILE + line[None, :], inside, 0.0)
        tl.store(values + at + own[None, :], tl.dot(within, written, out, input_precision="ieee"), inside)
        state *= tl.load(fades + (tl.minimum(start + _TILE, end) - 1).to(tl.int64) * CHANNELS + channel)[:, None]
        key = tl.load(keys + at + channel[None, :], inside, 0.0)
        state = tl.dot(tl.trans(key), written, state, input_precision="ieee")
    tl.store(place, state)

    for kept in tl.static_range(3 * (TAPS - 1)):
        last, column = end - 1 - kept // 3, kept % 3 * CHANNELS + own
        tail = tails + (row * (TAPS - 1) + (position + last - first) % (TAPS - 1)) * (3 * CHANNELS)
        tl.store(tail + column, tl.load(qkv + last.to(tl.int64) * qkv_stride + column, last >= first), last >= first)
