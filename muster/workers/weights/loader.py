"""Lays a rank's weights out as slices of named tensors, and fills them: at its start, and again for new weights."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from muster.configs.checkpoint_files import EXPERT_IDS, PACKED, PER_WORD, is_fp4
from muster.configs.geometry import FP4_GROUP, WHOLE_ROW, Geometry
from muster.configs.model import Precision
from muster.errors import ModelError
from muster.kernels.attention.interface import Allocate
from muster.kernels.layers.interface import Arrange, Arranger, Weight, dequantize, unpack, unpack_fp4
from muster.topology.layers import Slice
from muster.workers.weights.sources import Index, Source

READ_ELEMENTS = 1 << 23  # the most in one read, which bounds the memory that loading needs beside the weights
_READERS = 4
_FP8_NAN = 0x7F  # without its sign; e4m3 has no infinity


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
    block_rows: int = 1  # that share a scale
    arrange: Arrange | None = None


class _Piece(NamedTuple):
    """One read, and where it goes."""

    read: Read
    stack: _Stack
    matrix: int
    top: int


class Loader:
    """The tensors that it hands out hold nothing until `fill`. `index` decides which of them stay quantised."""

    def __init__(
        self,
        index: Index,
        precision: Precision,
        geometry: Geometry,
        device: torch.device,
        allocate: Allocate | None = None,
    ) -> None:
        self.dtype: torch.dtype = getattr(torch, precision.dtype)
        self.device = device
        self.total_bytes = 0
        self.token_modules = index.token_modules
        self.unquantized: set[str] = set()  # of the matrices that could have stayed quantised
        self._index, self._is_fp4 = index, partial(is_fp4, geometry)
        self._precision, self._is_int4 = precision, bool(geometry.int4_group)
        self._experts = geometry.experts.routed if geometry.experts else 0
        self._block = geometry.scale_block or (1, WHOLE_ROW)
        self._allocate = allocate or (lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device))
        self._stacks: list[_Stack] = []

    def vector(self, name: str, size: int, factor: float = 1.0, part: range | None = None) -> Tensor:
        return self._vector([Read(name, (size,), part or range(size), range(1))], torch.float32, factor)

    def plain(self, part: Slice) -> Tensor:
        """Dequantised, whatever the precision."""
        return self.linear(part, plain=True).values

    def linear(self, *parts: Slice, bias: bool = False, plain: bool = False) -> Weight:
        """One matrix with the rows of all `parts`, so that one matmul serves them all."""
        values, scale, _ = self._stack([parts], quantized=not plain and self.stays_fp8(parts))
        biases = [Read(f"{part.module}.bias", part.shape[:1], part.rows, range(1)) for part in parts]
        return Weight(
            values[0], None if scale is None else scale[0], self._vector(biases, self.dtype) if bias else None
        )

    def experts(self, matrices: Sequence[Sequence[Slice]], arranger: Arranger | None = None) -> Weight:
        """A stack of equally shaped matrices, each joined as by `linear`. One of two parts is gated."""
        keeps = self._precision.int4_experts if self._is_packed(matrices[0][0].name) else self._precision.fp8_weights
        return self._stack(matrices, quantized=keeps and all(map(self._can_stay, matrices)), arranger=arranger)

    def stays_fp8(self, parts: Sequence[Slice]) -> bool:
        """Whether `linear` would keep these in FP8."""
        return self._precision.fp8_weights and self._can_stay(parts)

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
                raise ModelError(f"{piece.read.name} is not quantised, and cannot replace a matrix that is")
            reads += own
        return reads

    def fill(
        self, source: Source, names: Iterable[str] | None = None, on_copy: Callable[[int], None] = lambda size: None
    ) -> None:
        """Writes only final values, so that processes that share the memory may do so side by side."""
        for piece, (values, *scales) in self._checked_parts(source, self.names if names is None else names):
            stack = piece.stack
            if stack.scale is not None:
                on_copy(_write_quantized(piece, values, scales[0]))
                continue
            if scales:
                values = self._dequantize(values, scales[0], piece.read)
            values = values if stack.factor == 1 else values.float() * stack.factor
            on_copy(stack.values[piece.matrix, piece.top :][: len(values)].copy_(values).nbytes)

    def check_values(self, source: Source) -> Iterator[int]:
        """Reads all that `fill` would, and writes nothing. Yields the bytes of each part that is sound."""
        return (parts[0].nbytes for _, parts in self._checked_parts(source, self.names))

    def check_numbers(self, name: str, values: Tensor) -> None:
        """Raises ModelError for NaN, an infinity, a number past the model's dtype, or the id of no expert."""
        if not values.numel() or values.is_meta:
            return
        if name.endswith(EXPERT_IDS) and not 0 <= values.min() <= values.max() < self._experts:
            raise ModelError(f"{name} names experts outside 0 to {self._experts - 1}")
        if not values.is_floating_point():
            return
        if values.dtype == torch.float8_e8m0fnu:
            values = values.float()
        if values.dtype == torch.float8_e4m3fn:
            is_finite = int((values.view(torch.uint8) & _FP8_NAN).amax()) != _FP8_NAN
        else:
            is_finite = float(torch.stack(values.aminmax()).abs().amax()) <= torch.finfo(self.dtype).max
        if not is_finite:
            raise ModelError(f"{name} holds NaN, or numbers that are infinite in {self._precision.dtype}")

    def _checked_parts(self, source: Source, names: Iterable[str]) -> Iterator[tuple[_Piece, list[Tensor]]]:
        """On the device, which checks them far sooner than the host would."""
        for piece, stored in self._read_ahead(source, (piece for name in names for piece in self._pieces[name])):
            parts = [part.to(self.device) for part in stored]
            for part, suffix in zip(parts, ("", source.scale_suffix), strict=False):
                self.check_numbers(piece.read.name + suffix, part)
            held = piece.stack.scale
            is_narrowed = held is not None and held.dtype == torch.float8_e8m0fnu != parts[1].dtype
            if is_narrowed and not parts[1].is_meta and (parts[1].float().frexp().mantissa != 0.5).any():
                raise ModelError(f"{piece.read.name} is MXFP4, but has scales that are not powers of two")
            yield piece, parts

    def _can_stay(self, parts: Sequence[Slice]) -> bool:
        """To stay quantised, they must join at the edges of blocks."""
        rows = [part.rows.start for part in parts] + [len(part.rows) for part in parts[:-1]]
        columns = [part.columns.start for part in parts]
        if self._is_packed(parts[0].name):
            columns.append(len(parts[0].columns))
        unquantized = [part.name for part in parts if not self._index.is_quantized(part.name)]
        self.unquantized.update(unquantized)
        height, width = self._block_of(parts[0].name)
        is_cut = any(edge % height for edge in rows) or (width != WHOLE_ROW and any(edge % width for edge in columns))
        return not (unquantized or is_cut)

    def _vector(self, parts: Sequence[Read], dtype: torch.dtype, factor: float = 1.0) -> Tensor:
        values = self._allocate((1, sum(len(part.rows) for part in parts), 1), dtype)
        self._add(_Stack([parts], values, factor=factor))
        return values.view(-1)

    def _stack(
        self, matrices: Sequence[Sequence[Slice]], *, quantized: bool, arranger: Arranger | None = None
    ) -> Weight:
        count, height, width = len(matrices), sum(len(part.rows) for part in matrices[0]), len(matrices[0][0].columns)
        name = matrices[0][0].name
        block, arrange = self._block_of(name), None
        blocks = count, *_in_blocks((height, width), block)
        if not quantized:
            values, scale = self._allocate((count, height, width), self.dtype), None
        elif self._is_packed(name):
            arrange = arranger(height, width, self.device) if arranger else None
            word = torch.int32 if arrange else torch.uint8
            values = self._allocate((count, height, width // 2 // word.itemsize), word)
            scale = self._allocate(blocks, torch.float8_e8m0fnu if self._is_fp4(name) else self.dtype)
        else:
            values = self._allocate((count, height, width), torch.float8_e4m3fn)
            scale = self._allocate(blocks, torch.float32)
        self._add(_Stack(matrices, values, scale, block_rows=block[0] if quantized else 1, arrange=arrange))
        return Weight(values, scale)

    def _add(self, stack: _Stack) -> None:
        for parts in stack.matrices:
            for part in parts:
                self._index.check(*self._stored(self._index, Read(part.name, part.shape, part.rows, part.columns))[:2])
        self._stacks.append(stack)
        self.total_bytes += stack.values.nbytes + (0 if stack.scale is None else stack.scale.nbytes)

    @cached_property
    def _pieces(self) -> dict[str, list[_Piece]]:
        """By the name that they read. A part that stays quantised is cut only at the edges of blocks."""
        pieces = defaultdict(list)
        for stack in self._stacks:
            block = stack.block_rows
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
        read = piece.read
        if len(read.shape) == 1 or not source.is_quantized(read.name):
            return [read]
        return [self._stored(source, read), _coarser(read, source.scale_suffix, self._block_of(read.name))]

    def _is_packed(self, name: str) -> bool:
        return self._is_int4 or self._is_fp4(name)

    def _block_of(self, name: str) -> tuple[int, int]:
        return (1, FP4_GROUP) if self._is_fp4(name) else self._block

    def _stored(self, index: Index, read: Read) -> Read:
        if len(read.shape) == 1 or not index.is_quantized(read.name):
            return read
        if self._is_fp4(read.name):
            return _coarser(read, "", (1, 2))
        return _coarser(read, PACKED, (1, PER_WORD)) if self._is_int4 else read

    def _dequantize(self, values: Tensor, scales: Tensor, read: Read) -> Tensor:
        height, width = block = self._block_of(read.name)
        if self._is_fp4(read.name):
            values = unpack_fp4(values.view(torch.uint8))  # shards part at the edges of FP8 blocks
        elif self._is_int4:
            values = unpack(values.view(torch.uint8))[:, read.columns.start % PER_WORD :][:, : len(read.columns)]
        corner = read.rows.start % height, read.columns.start % width
        return dequantize(values, scales.float(), block, corner)


def _write_quantized(piece: _Piece, values: Tensor, scales: Tensor) -> int:
    """Returns the bytes written."""
    stack = piece.stack
    assert stack.scale is not None
    own_values, own_scales = stack.values[piece.matrix], stack.scale[piece.matrix]
    matrix, scales = Weight(own_values, own_scales), scales.to(own_scales.dtype)
    values = values.view(torch.uint8) if matrix.is_packed else values.to(own_values.dtype)
    if stack.arrange:
        stack.arrange(Weight(values, scales), matrix, piece.top, gated=len(stack.matrices[0]) == 2)
    else:
        own_values[piece.top :][: len(values)] = values
        own_scales[piece.top // stack.block_rows :][: len(scales)] = scales
    return values.nbytes + scales.nbytes


def _coarser(read: Read, suffix: str, block: tuple[int, int]) -> Read:
    """The same part of the tensor that has one entry for each block."""
    rows, columns = (
        range(span.start // side, -(-span.stop // side)) for span, side in zip(read[2:], block, strict=True)
    )
    return Read(read.name + suffix, _in_blocks(read.shape, block), rows, columns)


def _in_blocks(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return tuple(-(-size // side) for size, side in zip(shape, block, strict=True))
