"""Exact top-k, fused with the look-up of cache slots.

A program holds a chunk of a row's scores in registers, and bisects for the k-th. A row longer than one chunk goes
through rounds, each a launch: every chunk hands on its k best, until what is left is one chunk.
"""

import triton
import triton.language as tl
from torch import Tensor

from muster.kernels.attention.interface import Batch
from muster.kernels.attention.portable.fp8 import PAGE
from muster.kernels.overlap import follow_previous, overlaps
from muster.kernels.sizes import cdiv, next_power_of_2

_CHUNK = 8192
_LINE = tl.constexpr(16)  # neighbouring scores, which are read together and marked in one word
_ABSENT = tl.constexpr(-(2**31))


def top_k(scores: Tensor, batch: Batch, out: Tensor, ratio: int) -> None:
    """The rows of `scores` are padded to whole pages."""
    tokens, k = out.shape
    chunk, given, rounds = max(_CHUNK, 4 * next_power_of_2(k)), out, 0
    while True:
        chunks = cdiv(scores.shape[1], chunk)
        kept, kept_scores = out, scores
        if chunks > 1:
            kept = out.new_empty(tokens, cdiv(chunks * k, _LINE.value) * _LINE.value)
            kept_scores = scores.new_empty(kept.shape)
        _select[tokens, chunks](
            scores, given, scores.stride(0), kept_scores, kept, kept.stride(0), batch.positions, batch.rows,
            batch.page_table, batch.page_table.stride(0), out, rounds, k, next_power_of_2(k),
            chunk.bit_length() - 1, ratio, num_warps=8, launch_pdl=overlaps(),
        )  # fmt: skip
        if chunks == 1:
            return
        scores, given, rounds = kept_scores, kept, rounds + 1


@triton.jit(do_not_specialize=["given", "kept", "kept_stride", "positions", "rows", "table_stride", "out", "rounds"])
def _select(
    scores: tl.tensor, given: tl.tensor, stride: tl.tensor, kept_scores: tl.tensor, kept: tl.tensor,
    kept_stride: tl.tensor, positions: tl.tensor, rows: tl.tensor, table: tl.tensor, table_stride: tl.tensor,
    out: tl.tensor, rounds: tl.tensor, K: tl.constexpr, K_BLOCK: tl.constexpr, CHUNK_BITS: tl.constexpr,
    RATIO: tl.constexpr,
) -> None:  # fmt: skip
    """After the first round, `given` holds the position of each score. A row's last round writes `out`, not `kept`."""
    CHUNK: tl.constexpr = 1 << CHUNK_BITS
    token, begin = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK
    follow_previous()
    length = (tl.load(positions + token) + 1) // RATIO
    for _ in range(rounds):
        length = tl.where(length <= CHUNK, -1, length // CHUNK * K + tl.minimum(length % CHUNK, K))
    if (length < 0) | (begin >= tl.maximum(length, 1)):
        return
    table += tl.load(rows + token) * table_stride
    scores += token * stride

    place = tl.arange(0, K_BLOCK)
    at, taken = begin + place, place < tl.minimum(length - begin, K)
    if length - begin > K:
        at = begin + _nth_marked(_mark_best(scores + begin, length - begin, K, CHUNK), place, CHUNK_BITS)
    position = tl.where(rounds > 0, tl.load(given + token * stride + at, taken & (rounds > 0), 0), at)
    if length <= CHUNK:
        KEYS: tl.constexpr = PAGE // RATIO
        slot = tl.load(table + position // KEYS, taken, 0) * KEYS + position % KEYS
        tl.store(out + token * K + place, tl.where(taken, slot, -1), place < K)
    else:
        kept_at = token * kept_stride + tl.program_id(1) * K + place
        tl.store(kept + kept_at, position, taken)
        tl.store(kept_scores + kept_at, tl.load(scores + at, taken), taken)


@triton.jit
def _mark_best(scores: tl.tensor, length: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Ones at the K best, [lines, _LINE]. Of equal scores the earlier wins, and the two zeros are equal."""
    starts = tl.arange(0, CHUNK // _LINE)[:, None] * _LINE
    at = starts + tl.arange(0, _LINE)[None, :]
    score = tl.load(scores + at, starts < length, 0.0)
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    key = tl.where(at < length, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _ABSENT + 1), _ABSENT)

    # The highest floor that K keys reach, found a bit at a time. Most rows reach exactly K well before the last bit.
    floor, reaching = tl.full((), _ABSENT, tl.int32), tl.full((), K + 1, tl.int32)
    bit = tl.full((), 2**31, tl.uint32)
    while (reaching > K) & (bit > 0):
        trial = floor ^ bit.to(tl.int32, bitcast=True)
        count = tl.sum((key >= trial).to(tl.int32))
        floor, reaching = tl.where(count >= K, trial, floor), tl.where(count >= K, count, reaching)
        bit >>= 1
    marks = (key >= floor).to(tl.int32)
    if reaching > K:
        tied = (key == floor).to(tl.int32)
        in_line = tl.sum(tied, 1)
        number = (tl.cumsum(in_line, 0) - in_line)[:, None] + tl.cumsum(tied, 1)
        marks = tl.where(number > tl.sum(in_line) - (reaching - K), marks - tied, marks)
    return marks


@triton.jit
def _nth_marked(marks: tl.tensor, n: tl.tensor, CHUNK_BITS: tl.constexpr) -> tl.tensor:
    """Each n searches for its line, and then through that line's word. Scattering every score would cost far more."""
    words, counts = tl.sum(marks << tl.arange(0, _LINE)[None, :], 1), tl.sum(marks, 1)
    before, line = tl.cumsum(counts, 0) - counts, tl.zeros_like(n)
    for level in tl.static_range(CHUNK_BITS - 4):
        further = line + (words.shape[0] >> level + 1)
        line = tl.where(tl.gather(before, further, 0) <= n, further, line)
    word, at = tl.gather(words, line, 0), line * _LINE
    n -= tl.gather(before, line, 0)
    for each in tl.static_range(_LINE - 1):
        n -= word >> each & 1
        at += (n >= 0).to(tl.int32)
    return at
