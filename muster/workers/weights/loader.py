"""Lays a rank's weights out as slices of named tensors, and fills them: at its start, and again for new weights."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from muster.configs.model import Precision
from muster.errors import ModelError
from muster.kernels.attention.interface import Allocate
from muster.kernels.layers.interface import FP8_BLOCK, Weight, dequantize
from muster.topology.layers import Slice
from muster.workers.weights.sources import Index, Source

READ_ELEMENTS = 1 << 23  # the most in one read, which bounds the memory that loading needs beside the weights
_READERS = 4


class Read(NamedTuple):
    """The arguments of `Source.read`."""

    name: str
    shape: tuple[int, ...]
    rows: range
    columns: range


class _Stack(NamedTuple):
    """Matrices that each have the rows of several parts. A vector is one matrix of one column."""

    matrices: Sequence[Sequence[Slice | Read]]
    values: Tensor
    scale: Tensor | None = None
    factor: float = 1.0


class _Piece(NamedTuple):
    """One read, and where it goes."""

    read: Read
    stack: _Stack
    matrix: int
    top: int


class Loader:
    """The tensors that it hands out hold nothing until `fill`. `index` decides which of them stay in FP8."""

    def __init__(
        self,
        index: Index,
        precision: Precision,
        block: int | None,
        device: torch.device,
        allocate: Allocate | None = None,
    ) -> None:
        self.dtype: torch.dtype = getattr(torch, precision.dtype)
        self.device = device
        self.total_bytes = 0
        self.token_modules = index.token_modules
        self.unquantized: set[str] = set()  # of the matrices that could have stayed in FP8
        self._index = index
        self._block = block  # without it, a quantised matrix has a scale for each row
        self._keeps_fp8 = precision.fp8_weights and block == FP8_BLOCK
        self._allocate = allocate or (lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device))
        self._stacks: list[_Stack] = []

    def vector(self, name: str, size: int, factor: float = 1.0) -> Tensor:
        return self._vector([Read(name, (size,), range(size), range(1))], torch.float32, factor)

    def plain(self, part: Slice) -> Tensor:
        """Dequantised, whatever the precision."""
        return self._stack([[part]], fp8=False).values[0]

    def linear(self, *parts: Slice, bias: bool = False) -> Weight:
        """One matrix with the rows of all `parts`, so that one matmul serves them all."""
        values, scale, _ = self.experts([parts])
        biases = [Read(f"{part.module}.bias", part.shape[:1], part.rows, range(1)) for part in parts]
        return Weight(
            values[0], None if scale is None else scale[0], self._vector(biases, self.dtype) if bias else None
        )

    def experts(self, matrices: Sequence[Sequence[Slice]]) -> Weight:
        """A stack of equally shaped matrices, each joined as by `linear`."""
        return self._stack(matrices, fp8=all(map(self.stays_fp8, matrices)))

    def stays_fp8(self, parts: Sequence[Slice]) -> bool:
        """Whether `linear` would keep these in FP8, for which they must join at the edges of blocks."""
        if not self._keeps_fp8:
            return False
        edges = [edge for part in parts for edge in (part.rows.start, part.columns.start)]
        edges += [len(part.rows) for part in parts[:-1]]
        unquantized = [part.name for part in parts if not self._index.is_quantized(part.name)]
        self.unquantized.update(unquantized)
        return not unquantized and not any(edge % FP8_BLOCK for edge in edges)

    @property
    def names(self) -> Collection[str]:
        """Of the tensors that it reads, scales aside."""
        return self._pieces.keys()

    @property
    def layout(self) -> str:
        """Differs if its tensors, or their order, do."""
        stacks = [(each.matrices[0], each.values.shape, each.values.dtype, each.factor) for each in self._stacks]
        return hashlib.sha256(repr(stacks).encode()).hexdigest()

    def checked_reads(self, source: Source, names: Iterable[str]) -> list[Read]:
        """All that `fill` would read. Raises ModelError unless the source has it, in a form that suits."""
        reads = []
        for piece in (piece for name in names for piece in self._pieces[name]):
            for read in (own := self._reads(source, piece)):
                source.check(read.name, read.shape)
            if piece.stack.scale is not None and len(own) == 1:
                raise ModelError(f"{piece.read.name} is not FP8, and cannot replace a matrix that is")
            reads += own
        return reads

    def fill(
        self, source: Source, names: Iterable[str] | None = None, on_copy: Callable[[int], None] = lambda size: None
    ) -> None:
        """Writes only final values, so that processes that share the memory may do so side by side."""
        pieces = (piece for name in (self.names if names is None else names) for piece in self._pieces[name])
        for piece, (values, *scales) in self._read_ahead(source, pieces):
            stack, size = piece.stack, 0
            if stack.scale is not None:
                size = stack.scale[piece.matrix, piece.top // FP8_BLOCK :][: len(scales[0])].copy_(scales[0]).nbytes
            elif scales:
                values = self._dequantize(values, scales[0], piece.read)
            values = values if stack.factor == 1 else values.float() * stack.factor
            on_copy(size + stack.values[piece.matrix, piece.top :][: len(values)].copy_(values).nbytes)

    def _vector(self, parts: Sequence[Read], dtype: torch.dtype, factor: float = 1.0) -> Tensor:
        values = self._allocate((1, sum(len(part.rows) for part in parts), 1), dtype)
        self._add(_Stack([parts], values, factor=factor))
        return values.view(-1)

    def _stack(self, matrices: Sequence[Sequence[Slice]], *, fp8: bool) -> Weight:
        count, height, width = len(matrices), sum(len(part.rows) for part in matrices[0]), len(matrices[0][0].columns)
        values, scale = self._allocate((count, height, width), torch.float8_e4m3fn if fp8 else self.dtype), None
        if fp8:
            scale = self._allocate((count, *(len(self._blocks(range(n))) for n in (height, width))), torch.float32)
        self._add(_Stack(matrices, values, scale))
        return Weight(values, scale)

    def _add(self, stack: _Stack) -> None:
        for parts in stack.matrices:
            for part in parts:
                self._index.check(part.name, part.shape)
        self._stacks.append(stack)
        self.total_bytes += stack.values.nbytes + (0 if stack.scale is None else stack.scale.nbytes)

    @cached_property
    def _pieces(self) -> dict[str, list[_Piece]]:
        """By the name that they read. A part that stays in FP8 is cut only at the edges of blocks."""
        pieces = defaultdict(list)
        for stack in self._stacks:
            block = 1 if stack.scale is None else FP8_BLOCK
            for matrix, parts in enumerate(stack.matrices):
                top = 0
                for part in parts:
                    step = max(1, READ_ELEMENTS // (*part.shape, 1)[1] // block) * block
                    for first in range(0, len(part.rows), step):
                        read = Read(part.name, part.shape, part.rows[first : first + step], part.columns)
                        pieces[part.name].append(_Piece(read, stack, matrix, top + first))
                    top += len(part.rows)
        return dict(pieces)

    def _read_ahead(self, source: Source, pieces: Iterable[_Piece]) -> Iterator[tuple[_Piece, list[Tensor]]]:
        """Each piece with its values and scales. While the caller copies one to the device, threads read the next."""
        read = partial(self._read, source)
        if not source.waits:
            yield from ((piece, read(piece)) for piece in pieces)
            return
        ahead: deque[tuple[_Piece, Future[list[Tensor]]]] = deque()
        with ThreadPoolExecutor(_READERS, "reader") as readers:
            for piece in pieces:
                ahead.append((piece, readers.submit(read, piece)))
                if len(ahead) > _READERS:
                    yield ahead[0][0], ahead.popleft()[1].result()
            while ahead:
                yield ahead[0][0], ahead.popleft()[1].result()

    def _read(self, source: Source, piece: _Piece) -> list[Tensor]:
        return [source.read(*read) for read in self._reads(source, piece)]

    def _reads(self, source: Source, piece: _Piece) -> list[Read]:
        """Of its values, and of their scales if they have any."""
        read, blocks = piece.read, self._blocks
        if len(read.shape) == 1 or not source.is_quantized(read.name):
            return [read]
        name = read.name + source.scale_suffix
        if self._block is None:
            return [read, Read(name, (read.shape[0], 1), read.rows, range(1))]
        shape = tuple(len(blocks(range(size))) for size in read.shape)
        return [read, Read(name, shape, blocks(read.rows), blocks(read.columns))]

    def _dequantize(self, stored: Tensor, scales: Tensor, read: Read) -> Tensor:
        if self._block is None:
            return stored.to(self.device).float() * scales.to(self.device)
        above, left = read.rows.start % self._block, read.columns.start % self._block
        aligned = torch.nn.functional.pad(stored.to(self.device).float(), (left, 0, above, 0))
        return dequantize(aligned, scales.to(self.device, torch.float32), self._block, self.dtype)[above:, left:]

    def _blocks(self, span: range) -> range:
        assert self._block is not None
        return range(span.start // self._block, -(-span.stop // self._block))
