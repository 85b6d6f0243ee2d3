"""Where tensors come from. A source yields a part of one tensor, by the name that checkpoints give it."""

import math
import zlib
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from muster.configs.geometry import Geometry
from muster.errors import ModelError
from muster.workers.checkpoint_files import ITEM_BYTES, Stages, locate_tensors

SCALE_SUFFIX = "_scale_inv"

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
}


class Source(Protocol):
    def is_quantized(self, name: str) -> bool:
        """Whether the matrix is FP8, with its block scales under name + SCALE_SUFFIX."""

    def read(self, name: str, shape: tuple[int, ...], rows: range, columns: range) -> Tensor:
        """That part, as stored, of a tensor that must have `shape`. A vector counts as one column."""


def open_source(checkpoint: str | None, geometry: Geometry, layers: range, device: torch.device) -> Source:
    return Seeded(geometry, device) if checkpoint is None else Checkpoint(Path(checkpoint), geometry, layers)


class Checkpoint:
    """No mapping outlives a read, so host memory holds one part at a time, whatever the checkpoint's size."""

    def __init__(self, folder: Path, geometry: Geometry, layers: range | None = None) -> None:
        self._folder = folder
        self._prefix = geometry.weight_prefix
        self._block = geometry.fp8_block
        self._tensors = locate_tensors(folder, Stages.of(geometry, layers))

    def is_quantized(self, name: str) -> bool:
        stored = self._tensors.get(self._prefix + name)
        if stored is None or stored.dtype != "F8_E4M3":
            return False
        if self._block is None:
            raise ModelError(f"{name} in {stored.path} is FP8, but config.json has no quantization_config for it")
        return True

    def read(self, name: str, shape: tuple[int, ...], rows: range, columns: range) -> Tensor:
        name = self._prefix + name
        stored = self._tensors.get(name)
        if stored is None:
            raise ModelError(f"the checkpoint in {self._folder} has no tensor {name}, which its config.json calls for")
        if stored.shape != shape:
            raise ModelError(
                f"{name} in {stored.path} has shape {list(stored.shape)}, but config.json calls for {list(shape)}"
            )
        if stored.dtype not in _DTYPES:
            raise ModelError(f"{name} in {stored.path} is {stored.dtype}; muster reads {', '.join(_DTYPES)}")
        item = ITEM_BYTES[stored.dtype]
        row_bytes = math.prod(shape[1:]) * item
        start = stored.offset + rows.start * row_bytes
        try:
            if len(columns) * item == row_bytes:
                part = np.fromfile(stored.path, np.uint8, len(rows) * row_bytes, offset=start)
                part = part.reshape(len(rows), row_bytes)
            else:  # a mapping touches only the pages that hold these columns
                mapped = np.memmap(stored.path, np.uint8, "r", start, (len(rows), row_bytes))
                part = np.array(mapped[:, columns.start * item : columns.stop * item])
        except (OSError, ValueError) as error:
            raise ModelError(f"{stored.path} could not be read at {name}: {error}") from None
        return torch.from_numpy(part).view(_DTYPES[stored.dtype])


class Seeded:
    """Random weights that keep activations near unit size, so that routing and selection vary as in a real model.

    A tensor is drawn in bands of rows, each seeded by name and place, so every layout sees the same model.
    A CPU and a GPU draw different numbers.
    """

    _BAND_ELEMENTS = 1 << 24
    _FP8_SPREAD = 64  # the deviation of stored FP8 values: far from both underflow and the largest, 448
    _NEVER_QUANTIZED = ("embed_tokens", "lm_head", "mlp.gate.", "weights_proj")

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self._block = geometry.fp8_block
        self._random = torch.Generator(device)

    def is_quantized(self, name: str) -> bool:
        return self._block is not None and not any(part in name for part in self._NEVER_QUANTIZED)

    def read(self, name: str, shape: tuple[int, ...], rows: range, columns: range) -> Tensor:
        noise = self._noise(name, shape, rows)[:, columns.start : columns.stop]
        gain = 0.5 if "o_proj" in name or "down_proj" in name else 1.0
        if name.endswith(SCALE_SUFFIX):
            assert self._block is not None
            return (1 + 0.1 * noise) * (gain / self._FP8_SPREAD / math.sqrt(shape[1] * self._block))
        if name.endswith("bias"):
            return 0.01 * noise  # a router's bias must not outweigh its scores, or all tokens visit the same experts
        if len(shape) == 1:
            return 1 + 0.1 * noise
        if self.is_quantized(name):
            return noise.clamp_(-6, 6).mul_(self._FP8_SPREAD).to(torch.float8_e4m3fn)
        return noise.mul_(1 if "embed_tokens" in name else gain / math.sqrt(shape[1])).bfloat16()

    def _noise(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        width = math.prod(shape[1:])
        band = max(1, self._BAND_ELEMENTS // width)
        parts = []
        for start in range(rows.start // band * band, rows.stop, band):
            self._random.manual_seed(zlib.crc32(f"{name}/{start}".encode()))
            drawn = torch.randn(min(band, shape[0] - start), width, generator=self._random, device=self._random.device)
            parts.append(drawn[max(0, rows.start - start) : rows.stop - start])
        return parts[0] if len(parts) == 1 else torch.cat(parts)
