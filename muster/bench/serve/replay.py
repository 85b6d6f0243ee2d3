"""Sending a trace's requests: at their own times, or so many at once in their order."""

import asyncio
import contextlib
import functools
import heapq
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

from muster.bench.serve.client import Client
from muster.bench.serve.report import MOST_OPEN, Pace
from muster.bench.serve.requests import Form, Text
from muster.bench.serve.round import Round
from muster.bench.serve.trace import BLOCK_TOKENS, Trace

_KEPT_BLOCKS = 1 << 15
_LATE_S = 0.1


class Replay(Round):
    """Blocks with the same number get the same text, so prompts share prefixes just where the trace's did."""

    def __init__(
        self, client: Client, form: Form, trace: Trace, dice: random.Random, advance: Callable[[], None]
    ) -> None:
        super().__init__(client, form, (), dice, advance)
        self._trace, self._salt = trace, dice.random()
        self._block = functools.lru_cache(_KEPT_BLOCKS)(self._draw)
        sessions: dict[object, deque[int]] = defaultdict(deque)
        for place, entry in enumerate(trace.entries):
            sessions[(place,) if entry.session is None else entry.session].append(place)
        self._ready = [(turns.popleft(), turns) for turns in sessions.values()]  # a heap
        self._drawn: dict[int, Text] = {}

    async def run(self, pace: Pace) -> None:
        """The first prompts are drawn before the clock starts, since the server would idle meanwhile."""
        self._drawn = {place: self._prompt(place) for place, _ in self._ready[: pace.concurrency or 1]}
        await super().run(pace)

    async def _load(self, pace: Pace) -> None:
        entries, ready, began, ended = self._trace.entries, self._ready, time.perf_counter(), asyncio.Event()

        async def send(place: int, later: deque[int]) -> None:
            new_tokens = self._trace.scaled(entries[place].output_length)
            prompt = self._drawn.pop(place, None) or self._prompt(place)
            await self._send(replace(self._form, new_tokens=new_tokens), [prompt])
            if later:
                heapq.heappush(ready, (later.popleft(), later))
            self._open -= 1
            self._advance()
            ended.set()

        async with asyncio.TaskGroup() as users:
            while (ready or self._open) and not self._given_up:
                wait_s = None
                if ready and self._open < (pace.concurrency or MOST_OPEN):
                    due_s = (entries[ready[0][0]].timestamp - entries[0].timestamp) / 1000 / self._trace.speed
                    wait_s = 0 if pace.concurrency else began + due_s - time.perf_counter()
                if wait_s is not None and wait_s <= 0:
                    self._open, self.late = self._open + 1, self.late + (wait_s < -_LATE_S)
                    self.most_open = max(self.most_open, self._open)
                    users.create_task(send(*heapq.heappop(ready)))
                else:
                    ended.clear()
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(ended.wait(), wait_s)

    def _prompt(self, place: int) -> Text:
        """A last block that has no number is the request's own."""
        entry = self._trace.entries[place]
        starts = range(0, entry.input_length, BLOCK_TOKENS)
        blocks = zip([*entry.hash_ids, f"request {place}"], starts, strict=False)
        return self._form.joined(
            [self._block(name, min(BLOCK_TOKENS, entry.input_length - start)) for name, start in blocks]
        )

    def _draw(self, name: int | str, tokens: int) -> Text:
        length = max(1, round(tokens * self._trace.scale * self._form.words_a_token))
        return self._form.draw(random.Random(f"{self._salt} {name}"), length)
