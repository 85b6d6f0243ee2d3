"""Counting each request against its key's limits, and into its key's usage. A token itself costs nothing here."""

import itertools
import secrets
from collections.abc import Callable, Sequence

from muster.front.keys.call import CALL, HttpCall
from muster.front.keys.limits import Limits
from muster.front.metrics import Metrics
from muster.front.router.work import Work
from muster.protocol.fronts import UsageReport
from muster.protocol.keys import NO_USAGE, Key, Usage

_REJECTED = 429


class Meter:
    """`on_change` is called when the other fronts have something to learn."""

    def __init__(self, limits: Limits, metrics: Metrics, on_change: Callable[[], None] = lambda: None) -> None:
        self._limits, self._metrics, self._on_change = limits, metrics, on_change
        self._open: dict[HttpCall, Key] = {}
        self._source, self._changes = secrets.token_hex(8), 0
        self._usage: dict[str, tuple[int, Usage]] = {}  # each with the number of its last change, and in that order
        self.reported = 0  # the last change that the controller is known to have

    async def begin(self, call: HttpCall, key: Key) -> None:
        """Raises RequestError if the key is at a limit."""
        await self._limits.enter(key)
        self._open[call] = key
        self._on_change()

    def admit(self, works: Sequence[Work]) -> None:
        """They count for the HTTP request whose task this is called in, and so does its wait for a first replica.

        Raises RequestError if others have used up its key's tokens since it began.
        """
        if (call := CALL.get()) is None:
            return
        if key := self._open.get(call):
            self._limits.check_tokens(key)
        call.works.extend(works)
        for work in works:
            work.opened_at = call.began
        if key:
            self._spend(call, key)

    def end(self, call: HttpCall, status: int) -> None:
        """Of any request, whether it has begun or not."""
        if status == _REJECTED and call.key and not call.works:
            self._metrics.count("rejected")
            self._add(call.key, Usage(rejected=1))
        if key := self._open.pop(call, None):
            self._count(call, key)
            self._spend(call, key, is_over=True)
            self._limits.leave(key)
            self._on_change()

    def count_open(self) -> None:
        for call, key in self._open.items():
            self._count(call, key)
            self._spend(call, key)

    def report(self) -> UsageReport:
        latest_first = reversed(self._usage.items())
        unreported = itertools.takewhile(lambda each: each[1][0] > self.reported, latest_first)
        return UsageReport(self._source, self.reported, self._changes, {name: used for name, (_, used) in unreported})

    def _count(self, call: HttpCall, key: Key) -> None:
        if (usage := call.usage().joined(max, call.counted)) != call.counted:
            self._add(key, usage - call.counted)
            call.counted = usage

    def _spend(self, call: HttpCall, key: Key, *, is_over: bool = False) -> None:
        """In the end it has spent what its usage counts."""
        if key.tokens_per_minute is not None:
            tokens = call.counted.prompt_tokens + call.counted.generated_tokens if is_over else call.tokens()
            self._limits.spend(key, 0, tokens - call.spent)
            call.spent = tokens

    def _add(self, key: Key, more: Usage) -> None:
        self._changes += 1
        _, usage = self._usage.pop(key.name, (0, NO_USAGE))
        self._usage[key.name] = self._changes, usage + more
