"""What a model asks of its layer kernels. On a GPU none of them waits for the device, so all can be captured."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from muster.configs.geometry import Streams
from muster.kernels.attention.interface import Batch

FP8_BLOCK = 128
FP8_MAX = 448.0
L2_EPS = 1e-6  # under the root of a linear attention's norms
GREEDY_BELOW = 1e-5  # a temperature under this is taken for 0
LOGIT_LIMIT = 1e30  # logits are held within this, so that no penalty or temperature makes them infinite


class Weight(NamedTuple):
    """A matrix [out, in], or one for each expert. With `scale`, a block's true values are stored * scale.

    | stored | values | scale |
    |---|---|---|
    | FP8 in blocks | e4m3 | float32 [..., ceil(out / FP8_BLOCK), ceil(in / FP8_BLOCK)] |
    | FP8 by channel | e4m3 | float32 [..., out, 1] |
    | INT4, of experts | uint8 [..., out, in / 2], as `unpack` reads it | the model's dtype, [..., out, in / group] |
    | MXFP4, of experts | the same, as `unpack_fp4` reads it | e8m0 [..., out, in / 32] |
    | either, arranged | int32 [..., out, in / 8], in an order of the kernels' own | as above, in such an order |
    """

    values: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None

    @property
    def is_packed(self) -> bool:
        return self.values.dtype in (torch.uint8, torch.int32)

    @property
    def is_arranged(self) -> bool:
        return self.values.dtype == torch.int32

    @property
    def is_fp4(self) -> bool:
        return self.scale is not None and self.scale.dtype == torch.float8_e8m0fnu

    @property
    def is_by_channel(self) -> bool:
        return self.scale is not None and not self.is_packed and self.scale.shape[-2:] == (self.values.shape[-2], 1)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        assert self.scale is not None
        if self.is_packed or self.is_by_channel:
            per_value = 2 * self.values.itemsize if self.is_packed else 1
            return 1, self.values.shape[-1] * per_value // self.scale.shape[-1]
        return FP8_BLOCK, FP8_BLOCK

    @property
    def takes(self) -> torch.dtype:
        """The format of what it multiplies."""
        if self.is_fp4:
            return torch.bfloat16
        return self.scale.dtype if self.is_packed and self.scale is not None else self.values.dtype


class Arrange(Protocol):
    def __call__(self, part: Weight, matrix: Weight, top: int, gated: bool) -> None:
        """Writes packed rows into one expert's arranged matrix, from its row `top` on. A gated one is a `gate_up`."""


Arranger = Callable[[int, int, torch.device], Arrange | None]


class Normed(NamedTuple):
    """A block's input. Kernels that round activations keep their FP8 copy with it, so that one pass makes both."""

    values: Tensor
    rounded: tuple[Tensor, Tensor] | None = None  # e4m3, and a float32 scale for each FP8_BLOCK channels


class Mixer(NamedTuple):
    """float32. From all of a token's streams it makes the weights by which they are read, written and carried over."""

    projection: Tensor  # [weights * streams * hidden]
    base: Tensor  # [weights]
    scale: Tensor  # one for each of those three kinds. The mixer at a model's end has only the first.


class Residual(NamedTuple):
    """That of hyper-connections. A sublayer's update waits here, so that one pass merges it and weighs the result."""

    streams: Tensor  # [tokens, streams, hidden]
    # float32 [tokens, 1 + streams, streams], for the shares that the update and each stream have in each new stream
    logits: Tensor | None = None
    update: Tensor | None = None


@dataclass(frozen=True)
class Routing:
    active: int
    groups: int
    active_groups: int
    scaling: float
    normalize: bool
    held: range  # the routed experts of this rank
    shared: bool  # one more expert follows those, and every token visits it with weight 1
    softmax: bool = False  # over all experts, in place of each one's sigmoid
    softplus: bool = False  # its root, likewise


class Hashed(NamedTuple):
    """The experts of a layer in which a token's id names them."""

    experts: Tensor  # float32 [vocab, active]
    tokens: Tensor  # contiguous


class Route(NamedTuple):
    """Each token's visits: [tokens, active + shared], best first."""

    experts: Tensor  # int32, counted among this rank's experts; -1 for another rank's
    weights: Tensor  # float32


class SamplerState(NamedTuple):
    """The sampling settings of every running request, by row."""

    floats: Tensor  # float32 [rows, 5]: temperature, top-p, and the presence, frequency and repetition penalties
    integers: Tensor  # int64 [rows, 3]: seed, top-k (at least 1), and whether any penalty applies
    seen: Tensor  # int32 [rows, vocab], kept only under penalties: twice the times generated, plus 1 if in the prompt


class Entries(NamedTuple):
    """A step's tokens as the host describes them. Each is int64 [tokens], and all have one stride."""

    rows: Tensor
    columns: Tensor  # -1; or the token is that of its row's cursor (0) or a draft (1 on), and its position is relative
    tokens: Tensor
    positions: Tensor
    following: Tensor  # the token after each, where that is known


class Runs(NamedTuple):
    """A step's tokens as runs: the consecutive ones of each request."""

    positions: Tensor  # as in `Batch`
    rows: Tensor
    numbers: Tensor  # [tokens], ascending: even, and its own, for each run; odd for padding
    edges: Tensor  # [most runs, 2]: where each begins and ends. Those that are left over are empty.

    @classmethod
    def of(cls, positions: Tensor, rows: Tensor, most: int) -> "Runs":
        marks = rows.where(positions >= 0, -1)
        begins = (marks >= 0) & (marks.diff(prepend=marks[:1] - 1) != 0)
        numbers = 2 * begins.cumsum(0) + (marks < 0)
        wanted = torch.arange(2, 2 + 2 * min(most, len(rows)), device=rows.device)
        return cls(positions, rows, numbers, torch.searchsorted(numbers, wanted, out_int32=True).view(-1, 2))


class DeltaInput(NamedTuple):
    """A linear attention's projections, and the weights that lie between them and its recurrence."""

    qkv: Tensor  # [tokens, 3 * heads * width]
    taps: Tensor  # [3 * heads * width, taps], the oldest first
    decay: Tensor  # [tokens, heads * width], contiguous
    decay_bias: Tensor  # float32
    decay_rate: Tensor  # float32 [heads], as a logarithm
    strength: Tensor  # [tokens, heads]
    decay_floor: float | None = None


class DeltaState(NamedTuple):
    """By row. It may hold anything before a request's position 0."""

    matrices: Tensor  # float32 [rows, heads, width of values, width of keys]
    tails: Tensor  # [rows, taps - 1, 3 * heads * width]: the latest `qkv`, each at its position modulo that count


MoveBlocks = Callable[[Tensor, Tensor, bool], None]  # flat blocks, their slots, and whether the blocks are the target


class LayerKernels(Protocol):
    """The last dimension of every input is contiguous; the others may be strided."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """x is [tokens, width] or [tokens, heads, width]; weight is float32."""

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, reader: Weight | None = None
    ) -> Normed:
        """Adds `update` to `residual` in place, and returns the norm of the sum, ready to be multiplied by `reader`."""

    def merge_streams(self, residual: Residual, sizes: Streams) -> Tensor:
        """The streams with the update in them, if there is one.

        Sinkhorn's rounds bring the sums of the rows and columns of the streams' own shares near 1.
        """

    def read_streams(
        self, residual: Residual, mixer: Mixer, sizes: Streams, gain: Tensor, eps: float, reader: Weight | None = None
    ) -> tuple[Normed, Residual]:
        """The norm of the merged streams' weighted sum, ready for `reader`; and those streams, with new logits."""

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> None:
        """Turns `query` and `key` in place. Each is [tokens, heads, width].

        A row of `table` is a position's cosines, then its sines. A negative position counts as 0.
        """

    def linear(self, x: Tensor | Normed, weight: Weight) -> Tensor: ...

    def normed_linear(self, x: Tensor, gain: Tensor, eps: float, weight: Weight) -> Tensor:
        """`linear` of `rms_norm`."""

    def per_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Each head of x, [tokens, heads, in], through its own matrix, [heads, out, in]: [tokens, heads * out]."""

    def per_head_linear(self, x: Tensor, matrices: Tensor, weight: Weight) -> Tensor:
        """`linear` of `per_head`."""

    def mlp(self, x: Normed, gate_up: Weight, down: Weight, limit: float | None = None) -> Tensor:
        """down(silu(gate x) * up x), where the first half of the rows of `gate_up` is the gate.

        `limit` clamps gate x from above, and up x from both sides.
        """

    def scores(self, x: Tensor, weight: Tensor) -> Tensor:
        """A product in float32, for results that are ranked."""

    def route(
        self,
        x: Tensor,
        router: Tensor,
        bias: Tensor | None,
        routing: Routing,
        positions: Tensor | None = None,
        hashed: Hashed | None = None,
    ) -> Route:
        """By the `scores` of x and `router`, and `bias`, within the best groups. The lower id wins a tie.

        A token at a negative position is padding, and visits no expert. If the experts are `hashed`, the scores only
        weigh them. One that is named twice counts twice, and a visit of weight 0 takes the place that this frees.
        """

    def experts(
        self,
        x: Normed,
        route: Route,
        gate_up: Weight,
        down: Weight,
        limit: float | None = None,
        plus: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """The weighted sum of the gated MLPs that each token visits.

        `plus` gives one more term, contiguous. It is called last of all, so it may wait for another stream.
        """

    def arranger(self, height: int, depth: int, device: torch.device) -> Arrange | None:
        """If `experts` is faster where four-bit matrices of this shape are arranged."""

    def delta_rule(self, given: DeltaInput, runs: Runs, state: DeltaState) -> Tensor:
        """[tokens, heads, width], with zeros for padding. Moves the state of each run's row past its tokens.

        q, k and v are silu of their convolutions, k at length 1 and q at width^-0.5. For each token, the state S fades
        along its keys by exp(-exp(rate) softplus(decay + bias)), gains sigmoid(strength) (v - S k) k^T, and gives S q.
        With a `decay_floor`, it fades by exp(floor sigmoid(exp(rate) (decay + bias))).
        """

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        """One int32 token for each row of float32 `logits`, which are left as they are. Notes it in `state.seen`.

        A token is allowed if the likelier ones number under top-k and hold under top-p of the probability. Of those,
        the highest logit / temperature plus Gumbel noise wins. The noise is a hash of (seed, position, token) alone.
        """

    def lay_out(self, entries: Entries, cursors: Tensor, room: Tensor, tokens: Tensor, batch: Batch) -> None:
        """Completes `entries` from the rows' cursors (position, token, drafts), then fills `tokens` and `batch`.

        A missing draft is padding, as is a position from `room[row]` on. It becomes -1 in `entries`, and 0 in `tokens`.
        """

    def look_up(self, text: Tensor, rows: Tensor, ends: Tensor, lengths: range, count: int) -> Tensor:
        """int64 [rows, count]: what followed an earlier occurrence of the tokens up to `ends`, or -1 if there is none.

        The longest match within `lengths` wins, and then the latest. What runs into the end goes on as a repetition.
        """

    def block_mover(self, arrays: list[Tensor]) -> MoveBlocks:
        """For arrays of one type, each [slots, ...]. A block is one slot of them all, flattened, in their order."""


def unpack(packed: Tensor) -> Tensor:
    """int8 from INT4: a byte has two values, each plus 8, and the first in its low half."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2).view(torch.int8) - 8


def unpack_fp4(packed: Tensor) -> Tensor:
    """float32 from e2m1: a byte has two values, and the first in its low half."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=packed.device)
    return torch.cat([sizes, -sizes])[unpack(packed).int() + 8]


def dequantize(values: Tensor, scale: Tensor, block: tuple[int, int], corner: tuple[int, int] = (0, 0)) -> Tensor:
    """float32. `corner` is where the values begin within the first block."""
    for axis, (size, side, first) in enumerate(zip(values.shape, block, corner, strict=True)):
        scale = scale.index_select(axis, torch.arange(first, first + size, device=scale.device) // side)
    return values.float() * scale
