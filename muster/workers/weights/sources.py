"""Where tensors come from. A source yields a part of one tensor, by the name that checkpoints give it."""

import math
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from muster.configs.checkpoint_files import EMBEDDING, EXPERT_IDS, HEAD, PACKED, is_fp4, scale_suffix
from muster.configs.geometry import FP4_GROUP, Geometry
from muster.workers.weights.checkpoint import Checkpoint


class Index(Protocol):
    """What is known of the tensors without reading them."""

    @property
    def token_modules(self) -> tuple[str, str]:
        """That embed tokens and that score them; twice the same where they are tied."""

    def is_quantized(self, name: str) -> bool:
        """Whether the matrix is stored in the model's quantised format."""

    def check(self, name: str, shape: tuple[int, ...]) -> object:
        """Raises ModelError unless there is such a tensor."""


class Source(Index, Protocol):
    scale_suffix: str  # after a quantised matrix's name, for that of its scales
    waits: bool  # for a disk, so that reading in threads pays. Otherwise they only contend for the interpreter.

    def read(self, name: str, shape: tuple[int, ...], rows: range, columns: range) -> Tensor:
        """That part, as stored, of a tensor that must have `shape`. A vector counts as one column. Thread-safe."""

    def finish(self) -> list[str]:
        """Ends the reading. Returns a warning for each way in which what is stored disagrees with the config."""


def open_source(checkpoint: str | None, geometry: Geometry, layers: Collection[int], device: torch.device) -> Source:
    if checkpoint is None:
        return Seeded(geometry, device)
    return Checkpoint(Path(checkpoint), geometry, layers, pinned=device.type == "cuda")


class Seeded:
    """Random weights that keep activations near unit size, so that routing and selection vary as in a real model.

    A tensor is drawn in bands of rows, each seeded by name and place, so every layout sees the same model.
    A CPU and a GPU draw different numbers.
    """

    waits = False
    _BAND_ELEMENTS = 1 << 23
    _FP8_SPREAD = 64  # the deviation of stored FP8 values: far from both underflow and the largest, 448
    _INT4_SPREAD = 4.3  # that of evenly drawn nibbles
    _FP4_SPREAD = 3.4  # likewise, with what the scales' own spread adds
    _NEVER_QUANTIZED = ("embed_tokens", "lm_head", ".gate.", "router", "weights_proj", "conv1d", "vision", "projector")
    _COMPRESSORS = ("compressor.kv_proj", "compressor.gate_proj", "indexer.kv_proj", "indexer.gate_proj")

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.token_modules = EMBEDDING, EMBEDDING if geometry.tied_embeddings else HEAD
        self.scale_suffix = scale_suffix(geometry)
        self._geometry, self._device = geometry, device

    def is_quantized(self, name: str) -> bool:
        if self._geometry.int4_group:
            return ".experts." in name
        return self._geometry.is_fp8 and not any(part in name for part in self._NEVER_QUANTIZED + self._COMPRESSORS)

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        pass

    def read(self, name: str, shape: tuple[int, ...], rows: range, columns: range) -> Tensor:
        noise = self._noise(name, shape, rows)[:, columns.start : columns.stop]
        if not noise.is_floating_point():
            return noise
        if name.endswith(EXPERT_IDS) and (experts := self._geometry.experts):
            return (torch.special.ndtr(noise) * experts.routed).long() % experts.routed
        if name.endswith("fn"):  # the projection of a mixer of streams
            return noise / math.sqrt(self._geometry.hidden)
        gain = 0.5 if "o_proj" in name or "down_proj" in name else 1.0
        is_scale = name.endswith(f".weight{self.scale_suffix}")
        if is_scale and is_fp4(self._geometry, name):
            usual = math.log2(gain / self._FP4_SPREAD / math.sqrt(shape[1] * FP4_GROUP))
            return (127 + usual + 0.5 * noise).round_().to(torch.uint8).view(torch.float8_e8m0fnu)
        if is_scale:
            side = (group := self._geometry.int4_group) or self._geometry.fp8_block
            depth = shape[1] * side if side else self._geometry.hidden  # a channel's is not known
            return (1 + 0.1 * noise) * (gain / (self._INT4_SPREAD if group else self._FP8_SPREAD) / math.sqrt(depth))
        if name.endswith("bias"):
            return 0.01 * noise  # a router's bias must not outweigh its scores, or all tokens visit the same experts
        if len(shape) == 1:
            return 1 + 0.1 * noise
        if self.is_quantized(name):
            return noise.clamp_(-6, 6).mul_(self._FP8_SPREAD).to(torch.float8_e4m3fn)
        return noise.mul_(1 if "embed_tokens" in name else gain / math.sqrt(shape[1])).bfloat16()

    def finish(self) -> list[str]:
        return []

    def _noise(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        width = math.prod(shape[1:])
        band = max(1, self._BAND_ELEMENTS // width)
        parts = []
        for start in range(rows.start // band * band, rows.stop, band):
            random = torch.Generator(self._device).manual_seed(zlib.crc32(f"{name}/{start}".encode()))
            size = min(band, shape[0] - start), width
            if name.endswith(PACKED):
                drawn = torch.randint(-(2**31), 2**31, size, generator=random, device=self._device, dtype=torch.int32)
                drawn |= (
                    ~(drawn | drawn >> 1 | drawn >> 2 | drawn >> 3) & 0x11111111
                ) << 3  # -8 to 0, so the mean is 0
            elif is_fp4(self._geometry, name) and name.endswith(".weight"):
                drawn = torch.randint(-128, 128, size, generator=random, device=self._device, dtype=torch.int8)
            else:
                drawn = torch.randn(size, generator=random, device=self._device)
            parts.append(drawn[max(0, rows.start - start) : rows.stop - start])
        return parts[0] if len(parts) == 1 else torch.cat(parts)
