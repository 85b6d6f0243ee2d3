"""The layer kernels in plain PyTorch. They serve the CPU, and the Triton kernels are judged against them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from muster.configs.engine import PAGE_TOKENS
from muster.kernels.attention.interface import Batch
from muster.kernels.layers import streams
from muster.kernels.layers.interface import (
    GREEDY_BELOW,
    L2_EPS,
    LOGIT_LIMIT,
    DeltaInput,
    DeltaState,
    Entries,
    Hashed,
    MoveBlocks,
    Normed,
    Route,
    Routing,
    Runs,
    SamplerState,
    Weight,
    dequantize,
    unpack,
    unpack_fp4,
)

_WORD = 0xFFFFFFFF
_BAND_ROWS = 512  # of a matrix that is widened to float32 on the way: few enough to stay in a CPU's cache

merge_streams, read_streams = streams.merge_streams, streams.read_streams


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)


def add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, reader: Weight | None = None
) -> Normed:
    return Normed(rms_norm(residual if update is None else residual.add_(update), weight, eps))


def rope(query: Tensor, key: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> None:
    cos, sin = table[positions.clamp(min=0), None].chunk(2, -1)
    for source in (query, key):
        a, b = (source[..., 0::2], source[..., 1::2]) if interleaved else source.chunk(2, -1)
        source.copy_(torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2))


def linear(x: Tensor | Normed, weight: Weight) -> Tensor:
    x = x.values if isinstance(x, Normed) else x
    values, scale, bias = weight
    if scale is not None:
        if weight.is_packed:
            values = unpack_fp4(values) if weight.is_fp4 else unpack(values)
        values = dequantize(values, scale.float(), weight.block).to(x.dtype)
    return functional.linear(x, values, bias)


def normed_linear(x: Tensor, gain: Tensor, eps: float, weight: Weight) -> Tensor:
    return linear(rms_norm(x, gain, eps), weight)


def per_head(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(x.transpose(0, 1), matrices.mT).transpose(0, 1).flatten(1)


def per_head_linear(x: Tensor, matrices: Tensor, weight: Weight) -> Tensor:
    return linear(per_head(x, matrices), weight)


def mlp(x: Normed, gate_up: Weight, down: Weight, limit: float | None = None) -> Tensor:
    gate, up = linear(x, gate_up).float().chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return linear((functional.silu(gate) * up).to(x.values.dtype), down)


def scores(x: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32:
        return functional.linear(x, weight)
    return torch.cat([functional.linear(x.float(), band.float()) for band in weight.split(_BAND_ROWS)], 1)


def route(
    x: Tensor,
    router: Tensor,
    bias: Tensor | None,
    routing: Routing,
    positions: Tensor | None = None,
    hashed: Hashed | None = None,
) -> Route:
    if routing.softplus:
        chances = functional.softplus(scores(x, router)).sqrt()
    else:
        chances = scores(x, router).softmax(1) if routing.softmax else scores(x, router).sigmoid()
    ranks = chances if bias is None else chances + bias
    if routing.active_groups < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        strengths = grouped.topk(min(2, grouped.shape[2])).values.sum(2)
        dropped = torch.ones_like(strengths, dtype=torch.bool).scatter_(1, _best(strengths, routing.active_groups), 0)
        ranks = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    if hashed is not None:
        named = hashed.experts[hashed.tokens].long()
        ranks = torch.zeros_like(chances).scatter_add_(1, named, chances.new_ones(named.shape))
        chances = chances * ranks
    picked = _best(ranks, routing.active)
    weights = chances.gather(1, picked)
    if routing.normalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    weights *= routing.scaling
    held = routing.held
    picked = torch.where((picked >= held.start) & (picked < held.stop), picked - held.start, -1).int()
    if routing.shared:
        picked, weights = functional.pad(picked, (0, 1), value=len(held)), functional.pad(weights, (0, 1), value=1)
    return Route(picked if positions is None else picked.where(positions[:, None] >= 0, -1), weights)


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def experts(
    x: Normed,
    route: Route,
    gate_up: Weight,
    down: Weight,
    limit: float | None = None,
    plus: Callable[[], Tensor] | None = None,
) -> Tensor:
    total = torch.zeros_like(x.values, dtype=torch.float32)
    for expert in route.experts[route.experts >= 0].unique().tolist():
        tokens, visits = (route.experts == expert).nonzero(as_tuple=True)
        first, second = (
            Weight(w.values[expert], w.scale if w.scale is None else w.scale[expert]) for w in (gate_up, down)
        )
        result = mlp(Normed(x.values[tokens]), first, second, limit)
        total.index_add_(0, tokens, result * route.weights[tokens, visits, None])
    return (total if plus is None else total + plus()).to(x.values.dtype)


def arranger(height: int, depth: int, device: torch.device) -> None:
    return None


def delta_rule(given: DeltaInput, runs: Runs, state: DeltaState) -> Tensor:
    (_, heads, _, width), kept = state.matrices.shape, state.tails.shape[1]
    out = given.qkv.new_zeros(len(given.qkv), heads, width)
    decay = (given.decay.float() + given.decay_bias).unflatten(1, (heads, 1, width))
    rate, floor = given.decay_rate.exp()[:, None, None], given.decay_floor
    logs = -rate * functional.softplus(decay) if floor is None else floor * (rate * decay).sigmoid()
    fades, strengths = logs.exp(), given.strength.float().sigmoid()
    for first, end in (edges for edges in runs.edges.tolist() if edges[0] < edges[1]):
        row, position = int(runs.rows[first]), int(runs.positions[first])
        matrix, tail = state.matrices[row], state.tails[row]
        if position == 0:
            matrix.zero_()
            tail.zero_()
        inputs = torch.cat([tail.roll(-position, 0), given.qkv[first:end]])
        tail.copy_(inputs[-kept:].roll(position + end - first, 0))
        convolved = functional.silu((inputs.float().unfold(0, kept + 1, 1) * given.taps).sum(2))
        queries, keys, values = convolved.unflatten(1, (3, heads, width, 1)).unbind(1)
        queries, keys = (each * (each.square().sum(2, keepdim=True) + L2_EPS).rsqrt() for each in (queries, keys))
        for token, query, key, value in zip(range(first, end), queries, keys, values, strict=True):
            matrix *= fades[token]
            matrix.baddbmm_((value - matrix @ key) * strengths[token, :, None, None], key.mT)
            out[token] = (matrix @ query)[..., 0] * width**-0.5
    return out


def sample(logits: Tensor, rows: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
    tokens = []
    for values, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        temperature, top_p, presence, frequency, repetition = state.floats[row].tolist()
        seed, top_k, penalized = state.integers[row].tolist()
        if penalized:
            values = penalize(values, state.seen[row], presence, frequency, repetition)
        values = values.nan_to_num(-LOGIT_LIMIT).clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
        if temperature >= GREEDY_BELOW:
            values = (values - values.max()) / temperature
            allowed = values >= _least_allowed(values, top_k, top_p)
            values = (values + _gumbel(seed, position, values)).where(allowed, -torch.inf)
        tokens.append(int(values.argmax()))
        if penalized:
            state.seen[row, tokens[-1]] += 2
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def penalize(
    logits: Tensor, seen: Tensor, presence: Tensor | float, frequency: Tensor | float, repetition: Tensor | float
) -> Tensor:
    logits = logits.where(seen == 0, torch.where(logits > 0, logits / repetition, logits * repetition))
    return logits - (seen >> 1) * frequency - (seen > 1) * presence


def _least_allowed(values: Tensor, top_k: int, top_p: float) -> float:
    if top_k >= len(values) and top_p >= 1:
        return -torch.inf
    best = values.topk(min(top_k, len(values))).values
    if top_p < 1:
        mass = best.double().exp().cumsum(0) / values.double().exp().sum()
        best = best[: int((mass < top_p).sum()) + 1]
    return float(best[-1])


def _gumbel(seed: int, position: int, like: Tensor) -> Tensor:
    low, high = torch.tensor([seed & _WORD, seed >> 32], device=like.device)
    first = _scramble(_scramble(low) + position & _WORD)
    second = _scramble(_scramble(high) + first + position & _WORD)
    bits = _scramble(_scramble(torch.arange(len(like), device=like.device) ^ first) + second & _WORD)
    # Winners have a uniform near 0, where float32 resolves all 32 bits.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _scramble(word: Tensor) -> Tensor:
    """A bijection of 32-bit words in which every input bit reaches every output bit."""
    word = (word ^ word >> 16) * 0x21F0AAAD & _WORD
    word = (word ^ word >> 15) * 0x735A2D97 & _WORD
    return word ^ word >> 15


def lay_out(entries: Entries, cursors: Tensor, room: Tensor, tokens: Tensor, batch: Batch) -> None:
    rows, relative = entries.rows, entries.columns >= 0
    found = cursors[rows, 1 + entries.columns].where(relative, entries.tokens)
    positions = entries.positions.add_(cursors[rows, 0] * relative)
    real = (found >= 0) & (positions < room[rows])
    pages = batch.page_table[rows * real, positions * real // PAGE_TOKENS]
    entries.tokens.copy_(found.where(real, -1))
    tokens[: len(rows)] = found * real
    batch.positions.copy_(positions.where(real, -1))
    batch.slots.copy_((pages * PAGE_TOKENS + positions % PAGE_TOKENS).where(real, -1))
    batch.rows.copy_(rows * real)


def look_up(text: Tensor, rows: Tensor, ends: Tensor, lengths: range, count: int) -> Tensor:
    drafts = torch.full((len(rows), count), -1, device=text.device)
    for guesses, row, end in zip(drafts, rows.tolist(), ends.tolist(), strict=True):
        line = text[row, : end + 1]
        matches = torch.arange(end, device=text.device)  # where each ends
        for length in range(1, min(lengths[-1], end) + 1):
            matches = matches[(matches >= length - 1) & (line[matches - length + 1] == line[-length])]
            if not len(matches):
                break
            if length in lengths:
                followed = line[int(matches[-1]) + 1 :]
                guesses.copy_(followed[torch.arange(count, device=text.device) % len(followed)])
    return drafts


def block_mover(arrays: list[Tensor]) -> MoveBlocks:
    widths = [array[0].numel() for array in arrays]

    def move(blocks: Tensor, slots: Tensor, gathers: bool) -> None:
        for array, flat in zip(arrays, blocks.view(len(slots), -1).split(widths, 1), strict=True):
            part = flat.unflatten(1, array.shape[1:])
            if gathers:
                part.copy_(array[slots])
            else:
                array[slots] = part

    return move
