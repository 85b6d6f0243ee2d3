"""Moves blocks between a rank's cache and a buffer on the host, beside the steps. Only this file knows of CUDA."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from muster.kernels.layers.interface import LayerKernels

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def after_queued_work(device: torch.device) -> Callable[[], None]:
    """A function by which any thread waits for the work that this one has queued so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record()
    return event.synchronize


class Arrays:
    """All of one kind, in the widest type that suits them, since a copy moves one element at a time."""

    def __init__(self, arrays: list[Tensor], kernels: LayerKernels) -> None:
        """They are given as uint8."""
        sizes = (size for each in arrays for size in (each.shape[-1], each.storage_offset(), *each.stride()[:-1]))
        self.word, self.size = _WORDS[math.gcd(max(_WORDS), *sizes)], sum(array[0].nbytes for array in arrays)
        self.move = kernels.block_mover([array.view(self.word) for array in arrays])


class Staging:
    """Hold `lock` to use it. Each call returns when its copy has ended."""

    def __init__(self, device: torch.device, size: int, stream: torch.cuda.Stream | None) -> None:
        self._device, self._stream = device, stream
        self._host = torch.empty(size, dtype=torch.uint8, pin_memory=stream is not None)
        self.buffer, self.lock = self._host.numpy().data, threading.Lock()

    def gather(self, arrays: Arrays, slots: list[int]) -> memoryview:
        """The blocks of these slots, one after the other."""
        with self._on_stream():
            host = self._blocks(arrays, len(slots))
            staged = torch.empty_like(host, device=self._device) if self._stream else host
            arrays.move(staged, torch.tensor(slots, device=self._device), True)
            host.copy_(staged, non_blocking=True)
        return self.buffer

    def scatter(self, arrays: Arrays, slots: list[int]) -> None:
        """The reverse."""
        with self._on_stream():
            index = torch.tensor(slots, device=self._device)
            arrays.move(self._blocks(arrays, len(slots)).to(self._device, non_blocking=True), index, False)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
            after_queued_work(self._device)()

    def _blocks(self, arrays: Arrays, count: int) -> Tensor:
        return self._host[: count * arrays.size].view(arrays.word)


def stagings(device: torch.device, size: int, count: int) -> list[Staging]:
    """They share a stream, and with it the device's memory that a copy passes through."""
    # The model and the graphs take streams of the default priority, which torch hands out more than once.
    stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
    return [Staging(device, size, stream) for _ in range(count)]
