"""Recording GPU work once, to replay it without the host."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from muster.workers.models.graph_breaks import breaking

_FINE_FROM = 512


def graph_sizes(largest: int) -> list[int]:
    """Powers of two; from 24 on the sizes halfway between them, and from 512 on those at each quarter."""
    powers = [1 << bit for bit in range(largest.bit_length())]
    sizes = {*powers, *(max(24, 3 * power) for power in powers)}
    sizes |= {power * quarters // 4 for power in powers if power >= _FINE_FROM for quarters in (5, 7)}
    return [*sorted(size for size in sizes if size < largest), largest]


class Recorder:
    """Its graphs share one pool of memory, so their results must go into tensors that were made beforehand."""

    def __init__(self) -> None:
        torch.cuda.empty_cache()  # once, where `torch.cuda.graph` would do it for every graph
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, work: Callable[[], None], in_pieces: bool = False) -> Callable[[], None]:
        """Does `work`, and returns a function that does it again. `in_pieces` ends a graph at each `outside_graph`."""
        work()  # compiles kernels and opens connections, neither of which can be captured
        torch.cuda.synchronize()
        graphs: list[torch.cuda.CUDAGraph] = []
        pieces: list[Callable[[], object]] = []

        def begin() -> None:
            graphs.append(graph := torch.cuda.CUDAGraph())
            pieces.append(graph.replay)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog polls events

        def leave_out(outside: Callable[..., object], tensors: tuple[Tensor, ...]) -> None:
            graphs[-1].capture_end()
            pieces.append(partial(outside, *map(_borrowed, tensors)))
            begin()

        def replay() -> None:
            for piece in pieces:
                piece()

        with torch.cuda.stream(self._stream), breaking(leave_out if in_pieces else None):
            begin()
            try:
                work()
            finally:
                graphs[-1].capture_end()
        return replay


class _Bytes:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        data = storage.data_ptr(), False
        self.__cuda_array_interface__ = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": data, "version": 2}


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without a claim on it. The pool keeps it, and later layers may use it for their own."""
    memory = torch.as_tensor(_Bytes(tensor.untyped_storage()), device=tensor.device)
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
