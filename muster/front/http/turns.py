"""Sharing the front's one event loop, so that no request holds up another."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

T = TypeVar("T")

_TURN_S = 0.005


class Turn:
    """In long work, `if turn.is_over: await turn.next()`."""

    def __init__(self) -> None:
        self.begin()

    @property
    def is_over(self) -> bool:
        return time.monotonic() > self._ends

    def begin(self) -> None:
        self._ends = time.monotonic() + _TURN_S

    async def next(self) -> None:
        await asyncio.sleep(0)
        self.begin()


async def aside(work: Callable[[], T], *, unless: bool, threads: Executor | None = None) -> T:
    """Runs `work` in a thread, `unless` it is so small that it would be done before one had started.

    The loop still waits for each single call into C that keeps the interpreter lock, so those must be short.
    """
    return work() if unless else await asyncio.get_running_loop().run_in_executor(threads, work)
