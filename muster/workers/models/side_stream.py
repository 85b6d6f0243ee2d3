"""A second stream, for short kernels that need not wait for one another."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from muster.workers.models.graph_breaks import is_breaking


class SideStream:
    """It acts only while a whole graph is recorded: other steps' kernels fill the GPU, or are bound by the host.

    Whatever the side's work reads must stay referenced until `join`, or the main stream could reuse its memory.
    """

    def __init__(self, device: torch.device, lane: int = 0) -> None:
        """The work of different lanes runs side by side too."""
        self._stream = _stream_of(device, lane) if device.type == "cuda" else None
        self._forked = False

    @contextmanager
    def fork(self, *, follows: bool = True) -> Iterator[None]:
        """What is queued inside runs beside what is queued afterwards, until `join`.

        Unless it `follows` the main stream, it only continues an earlier fork, and may read only what that could.
        """
        if self._stream is None or is_breaking() or not torch.cuda.is_current_stream_capturing():
            yield
            return
        if follows:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._forked = True
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        if self._stream is not None and self._forked:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._forked = False


@functools.cache
def _stream_of(device: torch.device, lane: int) -> torch.cuda.Stream:
    """One for all layers, since cuBLAS keeps a workspace for each. At its own priority it is never the graph's."""
    return torch.cuda.Stream(device, priority=-1)
