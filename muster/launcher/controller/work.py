"""The tasks that run beside the controller's loop."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from muster.launcher.controller.machine import Machine

T = TypeVar("T")


class Work:
    def __init__(self, machine: Machine, on_done: Callable[[asyncio.Task[Any]], None]) -> None:
        self._machine, self._on_done, self.call = machine, on_done, machine.call
        self._tasks: dict[asyncio.Task[Any], None] = {}  # an ordered set

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks[task := asyncio.create_task(coroutine)] = None
        task.add_done_callback(self._tasks.pop)
        task.add_done_callback(self._on_done)
        return task

    async def cancel(self, timeout_s: float) -> None:
        """Waits that long for the blocking calls, which must have been interrupted."""
        for task in list(self._tasks):
            task.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._machine.is_working or self._tasks:
                    await asyncio.sleep(0.01)


class Signal:
    """Wakes whoever waits for it. One that is sent while nobody does is kept for the next wait."""

    def __init__(self) -> None:
        self._is_sent = False
        self._waiter: asyncio.Future[None] | None = None

    def send(self) -> None:
        self._is_sent = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, timeout_s: float) -> None:
        """For one task at a time. It lets the loop turn in any case."""
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = loop.call_later(0 if self._is_sent else timeout_s, self.send)
        try:
            await self._waiter
        finally:
            timer.cancel()
            self._is_sent, self._waiter = False, None
