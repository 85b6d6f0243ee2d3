"""Moves blocks between a rank's cache and a buffer on the host, beside the steps. Only this file knows of CUDA."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def after_queued_work(device: torch.device) -> Callable[[], None]:
    """A function by which any thread waits for the work that this one has queued so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record()
    return event.synchronize


class Staging:
    """Hold `lock` to use it. Each call returns when its copy has ended."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._device, on_gpu = device, device.type == "cuda"
        # The model and the graphs take streams of the default priority, which torch hands out more than once.
        self._stream = torch.cuda.Stream(device, priority=-1) if on_gpu else None
        self._host = torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu)
        self.buffer, self.lock = self._host.numpy().data, threading.Lock()

    def gather(self, arrays: list[Tensor], slots: list[int]) -> memoryview:
        """The blocks of these slots, one after the other."""
        with self._on_stream():
            index, host = torch.tensor(slots, device=self._device), self._blocks(arrays, len(slots))
            staged = torch.empty_like(host, device=self._device) if self._stream else host
            for array, part in _parts(arrays, staged):
                part.copy_(array[index])
            host.copy_(staged, non_blocking=True)
        return self.buffer

    def scatter(self, arrays: list[Tensor], slots: list[int]) -> None:
        """The reverse."""
        with self._on_stream():
            index = torch.tensor(slots, device=self._device)
            for array, part in _parts(arrays, self._blocks(arrays, len(slots)).to(self._device, non_blocking=True)):
                array[index] = part

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
            after_queued_work(self._device)()

    def _blocks(self, arrays: list[Tensor], count: int) -> Tensor:
        width = sum(map(_width, arrays))
        return self._host.view(arrays[0].dtype)[: count * width].view(count, width)


def in_words(arrays: list[Tensor]) -> list[Tensor]:
    """Views of uint8 arrays in the widest type that suits all, since a copy kernel moves one element at a time."""
    sizes = (size for array in arrays for size in (array.shape[-1], array.storage_offset(), *array.stride()[:-1]))
    word = _WORDS[math.gcd(max(_WORDS), *sizes)]
    return [array.view(word) for array in arrays]


def _width(array: Tensor) -> int:
    return math.prod(array.shape[1:])


def _parts(arrays: list[Tensor], blocks: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for array, part in zip(arrays, blocks.split(list(map(_width, arrays)), 1), strict=True):
        yield array, part.unflatten(1, array.shape[1:])
