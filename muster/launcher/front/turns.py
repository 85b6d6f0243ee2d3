"""Sharing the front's one event loop, so that no request holds up another."""

import asyncio
import time

_TURN_S = 0.005


class Turn:
    """In long work, `if turn.is_over: await turn.next()`."""

    def __init__(self) -> None:
        self._ends = time.monotonic() + _TURN_S

    @property
    def is_over(self) -> bool:
        return time.monotonic() > self._ends

    async def next(self) -> None:
        await asyncio.sleep(0)
        self._ends = time.monotonic() + _TURN_S
