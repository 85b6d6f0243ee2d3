"""Telling a checkpoint's files from others by their content, so that copies on other nodes compare equal."""

import hashlib
import math
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from muster.configs.checkpoint_files import ITEM_BYTES, Stages, StoredTensor, locate_tensors
from muster.errors import ModelError

_SAMPLE_BYTES = 4096
_READERS = 16


def fingerprints(folder: Path, stages: Stages | None = None) -> dict[str, str]:
    """Of each file that `stages` need: its tensors' names and shapes, and the middle of each. Raises ModelError.

    Training changes all of a tensor, and reading a whole checkpoint would take as long as loading it.
    """
    by_file: dict[Path, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in locate_tensors(folder, stages).items():
        by_file[tensor.path][name] = tensor
    try:
        with ThreadPoolExecutor(_READERS) as readers:
            digests = list(readers.map(_fingerprint, by_file, by_file.values()))
    except OSError as error:
        raise ModelError(f"{error.filename or folder} cannot be read: {error.strerror}") from None
    return {str(path.relative_to(folder)): digest for path, digest in zip(by_file, digests, strict=True)}


def conflict(named: dict[str, str], found: dict[str, str]) -> str | None:
    """A file that both have, and that differs."""
    return next((file for file, digest in found.items() if named.get(file, digest) != digest), None)


def _fingerprint(path: Path, tensors: dict[str, StoredTensor]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    with path.open("rb", buffering=0) as file:
        for name, tensor in sorted(tensors.items()):
            size = math.prod(tensor.shape) * ITEM_BYTES.get(tensor.dtype, 1)
            sampled = min(size, _SAMPLE_BYTES)
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(os.pread(file.fileno(), sampled, tensor.offset + (size - sampled) // 2))
    return digest.hexdigest()
