"""Blocking work beside the controller's event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Work:
    """Unlike `asyncio.to_thread`, it never holds up the process's exit: a call into Ray may not return at all."""

    def __init__(self, on_done: Callable[[asyncio.Task[Any]], None]) -> None:
        self._on_done = on_done
        self._tasks: set[asyncio.Task[Any]] = set()
        self._threads: set[threading.Thread] = set()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(self._on_done)
        return task

    async def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()

        def settle(method: Callable[[Any], None], value: object) -> None:
            if not future.done():
                method(value)

        def run() -> None:
            try:
                outcome: tuple[Callable[[Any], None], object] = future.set_result, function(*arguments, **keywords)
            except Exception as error:
                outcome = future.set_exception, error
            self._threads.discard(thread)
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(settle, *outcome)

        self._threads.add(thread := threading.Thread(target=run, name="muster work", daemon=True))
        thread.start()
        return await future

    async def cancel(self, timeout_s: float) -> None:
        """Waits that long for the threads, which must have been interrupted."""
        for task in list(self._tasks):
            task.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._threads or self._tasks:
                    await asyncio.sleep(0.01)
