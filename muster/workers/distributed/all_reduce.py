"""All-reduces through torch's symmetric memory, for the sizes at which they beat NCCL on these very GPUs.

Every rank of the group makes the same calls here, and each verdict is agreed over NCCL, so that all choose alike.
"""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from muster.configs.wording import first_line
from muster.errors import DeploymentError
from muster.workers.engine.graphs import Recorder

Method = Callable[[Tensor], Tensor]  # it may overwrite its argument
Result = TypeVar("Result")

NCCL = "NCCL"
SIZES = tuple(16 << 10 << 2 * power for power in range(6))  # in bytes, from 16 KiB to 16 MiB
_ALIGNMENT = 16  # bytes
_TIMED_CALLS = 10
_ROUNDING = 0.04  # for each rank, in a sum of unit normals in bfloat16

log = logging.getLogger(__name__)


class Unavailable(Exception):
    pass


def plain_all_reduce(ranks: dist.ProcessGroup | None, tensor: Tensor) -> Tensor:
    dist.all_reduce(tensor, group=ranks)
    return tensor


def fastest_all_reduce(ranks: dist.ProcessGroup, like: Tensor, *, one_node: bool, required: bool) -> Method:
    """For tensors of the type and device of `like`. With `required`, NCCL takes only those that nothing else can."""
    plain = partial(plain_all_reduce, ranks)
    try:
        if not one_node:
            raise Unavailable("the ranks are on several nodes")
        methods = sound_methods(ranks, like)
    except Unavailable as reason:
        if required:
            raise DeploymentError(f"--all-reduce symmetric cannot run: {reason}; use auto or nccl") from None
        log.info("All-reduces stay with %s: %s", NCCL, reason)
        return plain
    if required:
        del methods[NCCL]

    chosen = {}
    for size, times in timed(methods, ranks, like).items():
        best = min(times, key=times.__getitem__)
        chosen[size] = methods[best]
        table = ", ".join(f"{name} {spent * 1e6:.1f}" for name, spent in times.items())
        log.info("All-reduces of up to %d KiB use %s (microseconds: %s)", size >> 10, best, table)

    def all_reduce(tensor: Tensor) -> Tensor:
        if tensor.dtype != like.dtype or tensor.nbytes % _ALIGNMENT:
            return plain(tensor)
        return next((method for size, method in chosen.items() if tensor.nbytes <= size), plain)(tensor)

    return all_reduce


def sound_methods(ranks: dist.ProcessGroup, like: Tensor) -> dict[str, Method]:
    """NCCL's, and the symmetric ones whose sums are right. Raises Unavailable if there is none of those."""
    sound: dict[str, Method] = {}
    for name, method in symmetric_methods(ranks, like).items():
        try:
            for size in SIZES:
                _check(method, size - _ALIGNMENT, ranks, like)
            sound[name] = method
        except Unavailable as reason:
            log.warning("The %s all-reduce is not used: %s", name, reason)
    if not sound:
        raise Unavailable("no symmetric all-reduce works")
    return {NCCL: partial(plain_all_reduce, ranks), **sound}


def timed(methods: dict[str, Method], ranks: dist.ProcessGroup, like: Tensor) -> dict[int, dict[str, float]]:
    """The slowest rank's seconds, by size and method."""
    tensors = {size: like.new_zeros(size // like.itemsize) for size in SIZES}
    return {
        size: {name: _most(_seconds_or_never(method, tensor), ranks, like) for name, method in methods.items()}
        for size, tensor in tensors.items()
    }


def symmetric_methods(ranks: dist.ProcessGroup, like: Tensor) -> dict[str, Method]:
    if not like.is_cuda:
        raise Unavailable("the ranks have no GPUs")
    from torch.distributed import _symmetric_memory as symmetric

    own = like.device.index
    devices = torch.zeros(ranks.size(), dtype=torch.int64, device=like.device)
    devices[ranks.rank()] = own
    others = set(plain_all_reduce(ranks, devices).tolist()) - {own}
    if _most(not all(torch.cuda.can_device_access_peer(own, other) for other in others), ranks, like):
        raise Unavailable("the GPUs cannot reach each other's memory")
    elements, name = SIZES[-1] // like.itemsize, ranks.group_name
    buffer = _on_all(lambda: symmetric.empty(elements, dtype=like.dtype, device=like.device), ranks, like)
    handle = _on_all(lambda: symmetric.rendezvous(buffer, name), ranks, like)

    def staged(tensor: Tensor) -> Tensor:
        return buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    ops = torch.ops.symm_mem
    methods: dict[str, Method] = {
        "one-shot": lambda tensor: ops.one_shot_all_reduce(staged(tensor), "sum", name),
        "two-shot": lambda tensor: tensor.copy_(ops.two_shot_all_reduce_(staged(tensor), "sum", name)),
    }
    if not _most(not handle.multicast_ptr, ranks, like):
        methods["multimem"] = lambda tensor: tensor.copy_(ops.multimem_all_reduce_(staged(tensor), "sum", name))
    return methods


def seconds(method: Method, tensor: Tensor) -> float:
    """Of one call from a graph, as a step makes it."""

    def calls() -> None:
        for _ in range(_TIMED_CALLS):
            method(tensor)

    replay, least = Recorder().record(calls), math.inf
    for _ in range(3):  # the first also waits for the other ranks
        began = time.perf_counter()
        replay()
        torch.cuda.synchronize()
        least = min(least, time.perf_counter() - began)
    return least / _TIMED_CALLS


def _seconds_or_never(method: Method, tensor: Tensor) -> float:
    try:
        return seconds(method, tensor)
    except RuntimeError:  # it cannot be captured
        return math.inf


def _check(method: Method, size: int, ranks: dist.ProcessGroup, like: Tensor) -> None:
    """All ranks must also get the same bits, or at a near tie they would route a token to different experts."""
    random = torch.Generator(like.device).manual_seed(size + ranks.rank())
    terms = torch.randn(size // like.itemsize, generator=random, device=like.device).to(like.dtype)
    expected = plain_all_reduce(ranks, terms.to(torch.float32, copy=True))
    found = _on_all(lambda: method(terms).float(), ranks, like)
    dist.all_reduce(highest := found.clone(), dist.ReduceOp.MAX, group=ranks)
    right = torch.allclose(found, expected, rtol=0, atol=_ROUNDING * ranks.size()) and torch.equal(found, highest)
    if _most(not right, ranks, like):
        raise Unavailable(f"its sum of {size:,} bytes is wrong, or differs between ranks")


def _on_all(work: Callable[[], Result], ranks: dist.ProcessGroup, like: Tensor) -> Result:
    """Raises on every rank if `work` does on any."""
    try:
        result = work()
    except RuntimeError as error:
        _most(True, ranks, like)
        raise Unavailable(first_line(error)) from None
    if _most(False, ranks, like):
        raise Unavailable("it failed on another rank")
    return result


def _most(value: float, ranks: dist.ProcessGroup, like: Tensor) -> float:
    values = torch.tensor([value], dtype=torch.float32, device=like.device)
    dist.all_reduce(values, dist.ReduceOp.MAX, group=ranks)
    return values.item()
