"""Reading parts of tensors from a checkpoint's files, and noticing what is in them beyond the config."""

import math
import mmap
import os
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from muster.configs.checkpoint_files import (
    EMBEDDING,
    HEAD,
    ITEM_BYTES,
    TORCH_NAMES,
    Stages,
    StoredTensor,
    as_published,
    dtypes_for,
    folds_into,
    is_needless,
    is_of_tower,
    is_quantized,
    layer_of,
    locate_tensors,
    scale_suffix,
    stored_name,
)
from muster.configs.geometry import Geometry
from muster.configs.wording import counted, listed
from muster.errors import ModelError
from muster.workers.weights.thirds import JoinsThirds

_COMPARED_ROWS = 1024
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


class Checkpoint(JoinsThirds):
    """Each file stays open until `finish`. No mapping outlives a read, so host memory holds only the parts in hand."""

    waits = True

    def __init__(
        self, folder: Path, geometry: Geometry, layers: Collection[int] | None = None, *, pinned: bool = False
    ) -> None:
        """With `pinned`, parts are read into memory that a GPU copies from directly, and that torch uses again."""
        self._pinned = pinned
        self._folder, self._geometry = folder, geometry
        self._stages = Stages.of(geometry, layers)
        self._tensors = as_published(geometry, locate_tensors(folder, self._stages))
        self._wanted: set[str] = set()
        self._warnings: list[str] = []
        self._files = {path: path.open("rb", buffering=0) for path in {each.path for each in self._tensors.values()}}
        self.scale_suffix = scale_suffix(geometry)
        self.token_modules = EMBEDDING, HEAD
        if geometry.tied_embeddings and (self._stages is None or self._stages.head):
            self.token_modules = self._tied_modules()

    def is_quantized(self, name: str) -> bool:
        return is_quantized(self._geometry, stored_name(self._geometry, name), self._dtype_of)

    def _has(self, name: str) -> bool:
        return name in self._tensors

    def _check_stored(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        name = stored_name(self._geometry, name)
        stored = self._tensors.get(name)
        if stored is None:
            raise ModelError(f"the checkpoint in {self._folder} has no tensor {name}, which its config.json calls for")
        if not folds_into(stored.shape, shape):
            raise ModelError(
                f"{name} in {stored.path} has shape {list(stored.shape)}, but config.json calls for {list(shape)}"
            )
        if stored.dtype not in (dtypes := dtypes_for(self._geometry, name)):
            raise ModelError(f"{name} in {stored.path} is {stored.dtype}; muster reads {', '.join(dtypes)}")
        self._wanted.add(name)
        return stored._replace(shape=shape)

    def _read_stored(self, name: str, shape: tuple[int, ...], rows: range, columns: range) -> Tensor:
        stored, name = self._check_stored(name, shape), stored_name(self._geometry, name)
        size = len(rows), len(columns) * ITEM_BYTES[stored.dtype]
        if self._pinned:
            part = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        else:  # torch's aligned allocations would fragment the threads' heaps
            part = torch.from_numpy(np.empty(size, np.uint8))
        try:
            if part.numel():
                self._fill(part.numpy(), stored, rows, columns)
        except (OSError, ValueError) as error:
            raise ModelError(f"{stored.path} could not be read at {name}: {error}") from None
        return part.view(getattr(torch, TORCH_NAMES[stored.dtype]))

    def surplus(self) -> list[str]:
        """What was neither checked nor read. Right only on a stage's first rank, which alone has the biases of sums."""
        kinds = set(map(self._kind, self._wanted))
        return sorted(name for name in self._tensors if self._is_ours(name) and self._kind(name) not in kinds)

    def finish(self) -> list[str]:
        for file in self._files.values():
            file.close()
        if unread := self.surplus():
            self._warnings.append(
                f"the checkpoint has {counted(len(unread), 'tensor')} that its config.json does not call for, "
                f"so the model may not be the one that was saved. Not read: {listed(unread, 8)}"
            )
        return self._warnings

    def _dtype_of(self, name: str) -> str | None:
        return self._tensors[name].dtype if name in self._tensors else None

    def _fill(self, target: np.ndarray, stored: StoredTensor, rows: range, columns: range) -> None:
        descriptor, item = self._files[stored.path].fileno(), ITEM_BYTES[stored.dtype]
        row_bytes = math.prod(stored.shape[1:]) * item
        start, size = stored.offset + rows.start * row_bytes, len(rows) * row_bytes
        if size == target.size:
            left = target.reshape(-1).data
            while left:
                if not (count := os.preadv(descriptor, [left], start + size - len(left))):
                    raise ValueError("it has become shorter")
                left = left[count:]
            return
        skip = start % mmap.ALLOCATIONGRANULARITY  # a mapping copies only these columns out of the page cache
        with mmap.mmap(descriptor, skip + size, access=mmap.ACCESS_READ, offset=start - skip) as mapped:
            strides, first = (row_bytes, 1), skip + columns.start * item
            np.copyto(target, np.ndarray(target.shape, np.uint8, mapped, first, strides))

    def _tied_modules(self) -> tuple[str, str]:
        """As in transformers: one stored matrix serves as both, and two that differ are not tied after all."""
        prefix = self._geometry.weight_prefix
        stored = [module for module in (EMBEDDING, HEAD) if f"{prefix}{module}.weight" in self._tensors]
        if len(stored) < 2:
            only = stored[0] if stored else EMBEDDING
            return only, only
        shape = vocab, hidden = self._geometry.vocab, self._geometry.hidden
        for first in range(0, vocab, _COMPARED_ROWS):
            rows = range(vocab)[first : first + _COMPARED_ROWS]
            one, other = (self.read(f"{module}.weight", shape, rows, range(hidden)).float() for module in stored)
            if not torch.equal(one, other):
                self._warnings.append(
                    f"config.json has tie_word_embeddings, but the checkpoint has a different {HEAD}.weight, which is "
                    "used. The plan does not count its memory; set tie_word_embeddings to false"
                )
                return EMBEDDING, HEAD
        return EMBEDDING, EMBEDDING

    def _is_ours(self, name: str) -> bool:
        """Whether these stages answer for the tensor. The last does for layers past the model's own."""
        geometry, stages, layer = self._geometry, self._stages, layer_of(name)
        if is_needless(geometry, name):
            return False
        if stages is None:
            return True
        if layer is not None and layer < geometry.layers:
            return layer in stages.layers
        return stages.tower if is_of_tower(name) else stages.last and EMBEDDING not in name

    def _kind(self, name: str) -> str:
        """The same for all of the model's routed experts, as a rank may hold only some."""
        routed = self._geometry.experts.routed if self._geometry.experts else 0
        return _EXPERT.sub(lambda found: ".experts." if int(found[1]) < routed else found[0], name)
