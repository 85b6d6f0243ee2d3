"""Holding each key to its limits. Each front has the whole allowance, and takes off what the others say they spent."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Mapping

from muster.configs.wording import counted
from muster.errors import RequestError
from muster.protocol.fronts import Spent
from muster.protocol.keys import Key

_MINUTE_S = 60
# A client may have had its last byte before this front has heard that the request is over, so the next one waits.
_PLACE_S, _LOOK_S = 0.5, 0.02


class _Allowances:
    """One for each key. It fills steadily, up to a minute's worth, and can be overdrawn."""

    def __init__(self, unit: str, clock: Callable[[], float]) -> None:
        self._unit, self._clock = unit, clock
        self._used: dict[str, tuple[float, float]] = {}  # by key: how much, and when

    def spend(self, name: str, amount: int, limit: int) -> None:
        now = self._clock()
        self._used[name] = self._used_at(now, name, limit) + amount, now

    def check(self, name: str, limit: int) -> None:
        """That one more may be spent."""
        if (lacking := self._used_at(self._clock(), name, limit) + 1 - limit) > 0:
            raise _over(name, f"{counted(limit, self._unit)} a minute", math.ceil(lacking * _MINUTE_S / limit))

    def _used_at(self, now: float, name: str, limit: int) -> float:
        used, then = self._used.get(name, (0, now))
        used -= (now - then) * limit / _MINUTE_S
        return used if used > 0 else 0


class Limits:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._requests, self._tokens = _Allowances("request", clock), _Allowances("token", clock)
        self._waiting: Counter[str] = Counter()  # for a place
        self._news: dict[str, Spent] = {}
        self.open: dict[str, int] = {}  # HTTP requests of the keys that have a limit on those
        self.open_elsewhere: Mapping[str, int] = {}

    async def enter(self, key: Key) -> None:
        """Raises RequestError. Otherwise `leave` must follow."""
        name, most = key.name, key.max_concurrent
        if most is not None and self._count_open(name) >= most:
            await self._await_place(name, most)
        self.check_tokens(key)
        if key.requests_per_minute is not None:
            self._requests.check(name, key.requests_per_minute)
            self.spend(key, 1, 0)
        if most is not None:
            self.open[name] = self.open.get(name, 0) + 1

    def leave(self, key: Key) -> None:
        if key.max_concurrent is not None and (left := self.open.pop(key.name) - 1):
            self.open[key.name] = left

    def check_tokens(self, key: Key) -> None:
        if key.tokens_per_minute is not None:
            self._tokens.check(key.name, key.tokens_per_minute)

    def spend(self, key: Key, requests: int, tokens: int) -> None:
        self.learn(key, requests, tokens)
        before = self._news.get(key.name, (0, 0))
        self._news[key.name] = before[0] + requests, before[1] + tokens

    def learn(self, key: Key, requests: int, tokens: int) -> None:
        """What any front has spent."""
        if requests and key.requests_per_minute is not None:
            self._requests.spend(key.name, requests, key.requests_per_minute)
        if tokens and key.tokens_per_minute is not None:
            self._tokens.spend(key.name, tokens, key.tokens_per_minute)

    def take_news(self) -> dict[str, Spent]:
        """For the other fronts to learn."""
        news, self._news = self._news, {}
        return news

    def _count_open(self, name: str) -> int:
        return self.open.get(name, 0) + self.open_elsewhere.get(name, 0)

    async def _await_place(self, name: str, most: int) -> None:
        deadline = self._clock() + _PLACE_S
        while self._count_open(name) >= most:
            if self._waiting[name] >= most or self._clock() > deadline:
                raise _over(name, f"{most:,} at once", 1)
            self._waiting[name] += 1
            try:
                await asyncio.sleep(_LOOK_S)
            finally:
                self._waiting[name] -= 1


def _over(name: str, limit: str, wait_s: int) -> RequestError:
    message = f"The key {name} is at its limit of {limit}. Try again in {wait_s} s."
    return RequestError(message, status=429, code="rate_limit_exceeded", retry_after_s=wait_s)
