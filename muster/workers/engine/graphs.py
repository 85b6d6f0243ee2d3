"""Recording GPU work once, to replay it without the host."""

from collections.abc import Callable

import torch


def graph_sizes(largest: int) -> list[int]:
    """Powers of two, and from 24 on the sizes halfway between them."""
    sizes = {size for bit in range(largest.bit_length()) for size in (1 << bit, max(24, 3 << bit))}
    return [*sorted(size for size in sizes if size < largest), largest]


class Recorder:
    """Its graphs share one pool of memory, so their results must go into tensors that were made beforehand."""

    def __init__(self) -> None:
        torch.cuda.empty_cache()  # once, where `torch.cuda.graph` would do it for every graph
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Does `work`, and returns a function that does it again."""
        work()  # compiles kernels and opens connections, neither of which can be captured
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog polls events
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay
