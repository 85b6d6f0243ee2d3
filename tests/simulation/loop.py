"""An event loop on a clock of its own, which jumps to whatever is due next."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

EPOCH = 1_800_000_000


class _Handle:
    __slots__ = ("arguments", "context", "function")

    def __init__(self, function, arguments, context):
        self.function, self.arguments, self.context = function, arguments, context

    def cancel(self):
        self.function = None


class Loop(asyncio.AbstractEventLoop):
    """An exception in any callback ends `run`."""

    def __init__(self):
        self.now, self._ready, self._timers, self._order = 1000.0, deque(), [], itertools.count()
        self.tasks = []  # each with the value that `owner` had

    owner = contextvars.ContextVar("owner", default=None)

    def time(self):
        return self.now

    def call_soon(self, function, *arguments, context=None):
        self._ready.append(handle := _Handle(function, arguments, context))
        return handle

    def call_at(self, when, function, *arguments, context=None):
        heapq.heappush(self._timers, (when, next(self._order), handle := _Handle(function, arguments, context)))
        return handle

    def call_later(self, delay, function, *arguments, context=None):
        return self.call_at(self.now + delay, function, *arguments, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        self.tasks.append((task := asyncio.Task(coroutine, loop=self, **options), self.owner.get()))
        return task

    def cancel_tasks(self, owner):
        for task, its in self.tasks:
            if its is owner:
                task.cancel()

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        pass

    def run(self, coroutine):
        asyncio._set_running_loop(self)
        try:
            main = self.create_task(coroutine)
            self._run_until(main.done)
            return main.result()
        finally:
            while unfinished := [task for task, _ in self.tasks if not task.done()]:
                for task in unfinished:
                    task.cancel()
                self._run_until(lambda: not self._ready)
            asyncio._set_running_loop(None)

    def _run_until(self, is_over):
        ready, timers, stalled = self._ready, self._timers, 0
        while not is_over():
            if ready:
                handle = ready.popleft()
                assert (stalled := stalled + 1) < 20_000, "the clock stands still, as something never waits"
            else:
                when, _, handle = heapq.heappop(timers)
                if when > self.now:
                    self.now, stalled = when, 0
            if handle.function is None:
                continue
            if handle.context is None:
                handle.function(*handle.arguments)
            else:
                handle.context.run(handle.function, *handle.arguments)


class Clock:
    def __init__(self, loop):
        self._loop, self.monotonic = loop, loop.time

    def time(self):
        return EPOCH + self._loop.now
