"""Work that a recorded step leaves out of its graphs, and launches afresh at each replay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

Break = Callable[[Callable[..., object], tuple[Tensor, ...]], None]  # takes the work, and the tensors that it is given

_break: ContextVar[Break | None] = ContextVar("graph break", default=None)


@contextmanager
def breaking(handler: Break | None) -> Iterator[None]:
    token = _break.set(handler)
    try:
        yield
    finally:
        _break.reset(token)


def is_breaking() -> bool:
    return _break.get() is not None


def outside_graph(work: Callable[..., Tensor], *tensors: Tensor, place: Tensor) -> Tensor:
    """`work(*tensors)`, which may depend on what is planned for the step. In a graph, its result goes to `place`."""
    if (handler := _break.get()) is None:
        return work(*tensors)
    handler(lambda target, *given: target.copy_(work(*given)), (place, *tensors))
    return place
