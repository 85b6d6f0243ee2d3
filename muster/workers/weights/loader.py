"""Builds a rank's weights out of slices of named tensors."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from muster.configs.model import Precision
from muster.kernels.layers.interface import FP8_BLOCK, Weight, dequantize
from muster.topology.layers import Slice
from muster.workers.weights.sources import Source

READ_ELEMENTS = 1 << 23  # the most in one read, which bounds the memory that loading needs beside the weights
_READERS = 4


class _Piece(NamedTuple):
    """One read, and where it goes in a stack of matrices."""

    part: Slice
    matrix: int
    top: int


def _pieces(matrices: Sequence[Sequence[Slice]], block: int) -> Iterator[_Piece]:
    """A part is cut only at multiples of `block` rows."""
    for matrix, parts in enumerate(matrices):
        top = 0
        for part in parts:
            step = max(1, READ_ELEMENTS // part.shape[1] // block) * block
            for first in range(0, len(part.rows), step):
                yield _Piece(part._replace(rows=part.rows[first : first + step]), matrix, top + first)
            top += len(part.rows)


class Loader:
    def __init__(
        self,
        source: Source,
        precision: Precision,
        block: int | None,
        device: torch.device,
        on_progress: Callable[[int], None] = lambda loaded_bytes: None,
    ) -> None:
        self.dtype: torch.dtype = getattr(torch, precision.dtype)
        self.device = device
        self.loaded_bytes = 0
        self.token_modules = source.token_modules
        self._source = source
        self._block = block  # without it, a quantised matrix has a scale for each row
        self._keeps_fp8 = precision.fp8_weights and block == FP8_BLOCK
        self._on_progress = on_progress

    def vector(self, name: str, size: int, rows: range | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        rows = range(size) if rows is None else rows
        vector = torch.empty(len(rows), dtype=dtype, device=self.device)
        self._fill(vector, self._source.read(name, (size,), rows, range(1))[:, 0])
        return vector

    def plain(self, part: Slice) -> Tensor:
        """Dequantised, whatever the precision."""
        return self._stack([[part]], fp8=False).values[0]

    def linear(self, *parts: Slice, bias: bool = False) -> Weight:
        """One matrix with the rows of all `parts`, so that one matmul serves them all."""
        values, scale, _ = self.experts([parts])
        biases = [self.vector(f"{part.module}.bias", part.shape[0], part.rows, self.dtype) for part in parts if bias]
        return Weight(values[0], None if scale is None else scale[0], torch.cat(biases) if bias else None)

    def experts(self, matrices: Sequence[Sequence[Slice]]) -> Weight:
        """A stack of equally shaped matrices, each joined as by `linear`."""
        return self._stack(matrices, fp8=all(map(self.stays_fp8, matrices)))

    def stays_fp8(self, parts: Sequence[Slice]) -> bool:
        """Whether `linear` would keep these in FP8, for which they must join at the edges of blocks."""
        if not self._keeps_fp8:
            return False
        edges = [edge for part in parts for edge in (part.rows.start, part.columns.start)]
        edges += [len(part.rows) for part in parts[:-1]]
        return all(self._source.is_quantized(part.name) for part in parts) and not any(e % FP8_BLOCK for e in edges)

    def _stack(self, matrices: Sequence[Sequence[Slice]], *, fp8: bool) -> Weight:
        count, height, width = len(matrices), sum(len(part.rows) for part in matrices[0]), len(matrices[0][0].columns)
        values = torch.empty(count, height, width, dtype=torch.float8_e4m3fn if fp8 else self.dtype, device=self.device)
        scale = None
        if fp8:
            blocks = (len(self._blocks(range(size))) for size in (height, width))
            scale = torch.empty(count, *blocks, dtype=torch.float32, device=self.device)
        for piece, (read, scales) in self._read_ahead(_pieces(matrices, FP8_BLOCK if fp8 else 1)):
            if scale is not None and scales is not None:
                self._fill(scale[piece.matrix, piece.top // FP8_BLOCK :][: len(scales)], scales)
            elif scales is not None:
                read = self._dequantize(read, scales, piece.part)
            self._fill(values[piece.matrix, piece.top :][: len(read)], read)
        return Weight(values, scale)

    def _read_ahead(self, pieces: Iterable[_Piece]) -> Iterator[tuple[_Piece, tuple[Tensor, Tensor | None]]]:
        """Each piece with its values and scales. While the caller copies one to the device, threads read the next."""
        if not self._source.waits:
            yield from ((piece, self._read(piece.part)) for piece in pieces)
            return
        ahead: deque[tuple[_Piece, Future[tuple[Tensor, Tensor | None]]]] = deque()
        with ThreadPoolExecutor(_READERS, "reader") as readers:
            for piece in pieces:
                ahead.append((piece, readers.submit(self._read, piece.part)))
                if len(ahead) > _READERS:
                    yield ahead[0][0], ahead.popleft()[1].result()
            while ahead:
                yield ahead[0][0], ahead.popleft()[1].result()

    def _read(self, part: Slice) -> tuple[Tensor, Tensor | None]:
        source, blocks = self._source, self._blocks
        values = source.read(part.name, part.shape, part.rows, part.columns)
        if not source.is_quantized(part.name):
            return values, None
        name = part.name + source.scale_suffix
        if self._block is None:
            return values, source.read(name, (part.shape[0], 1), part.rows, range(1))
        shape = tuple(len(blocks(range(size))) for size in part.shape)
        return values, source.read(name, shape, blocks(part.rows), blocks(part.columns))

    def _dequantize(self, stored: Tensor, scales: Tensor, part: Slice) -> Tensor:
        if self._block is None:
            return stored.to(self.device).float() * scales.to(self.device)
        above, left = part.rows.start % self._block, part.columns.start % self._block
        aligned = torch.nn.functional.pad(stored.to(self.device).float(), (left, 0, above, 0))
        return dequantize(aligned, scales.to(self.device, torch.float32), self._block, self.dtype)[above:, left:]

    def _blocks(self, span: range) -> range:
        assert self._block is not None
        return range(span.start // self._block, -(-span.stop // self._block))

    def _fill(self, target: Tensor, values: Tensor) -> None:
        target.copy_(values)
        self.loaded_bytes += target.nbytes
        self._on_progress(self.loaded_bytes)
