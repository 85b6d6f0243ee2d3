"""Holding each key to its limits. Each front has the whole allowance, and takes off what the others say they spent."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from muster.configs.wording import counted
from muster.errors import RequestError
from muster.protocol.fronts import Spent
from muster.protocol.keys import Key

_MINUTE_S = 60
# A client may have had its last byte before this front has heard that the request is over, so the next one waits.
_PLACE_S, _LOOK_S = 0.5, 0.02


class _Allowance:
    """It fills steadily, up to a minute's worth, and can be overdrawn."""

    def __init__(self) -> None:
        self._used = self._at = 0.0

    def spend(self, amount: int, limit: int, now: float) -> None:
        self._used = max(0, max(0, self._used - (now - self._at) * limit / _MINUTE_S) + amount)
        self._at = now

    def wait_s(self, limit: int, now: float) -> float:
        """Until one more may be spent."""
        self.spend(0, limit, now)
        return (self._used + 1 - limit) * _MINUTE_S / limit


class Limits:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._requests: dict[str, _Allowance] = defaultdict(_Allowance)
        self._tokens: dict[str, _Allowance] = defaultdict(_Allowance)
        self._waiting: Counter[str] = Counter()  # for a place
        self._news: dict[str, Spent] = {}
        self.open: Counter[str] = Counter()  # HTTP requests of the keys that have a limit on those
        self.open_elsewhere: Mapping[str, int] = {}

    async def enter(self, key: Key) -> None:
        """Raises RequestError. Otherwise `leave` must follow."""
        if key.max_concurrent is not None:
            await self._await_place(key, key.max_concurrent)
        self._check(key)
        if key.max_concurrent is not None:
            self.open[key.name] += 1
        self.spend(key, Spent(requests=1))

    def leave(self, key: Key) -> None:
        if key.max_concurrent is not None:
            self.open[key.name] -= 1
            if not self.open[key.name]:
                del self.open[key.name]

    def check_tokens(self, key: Key) -> None:
        if key.tokens_per_minute is not None:
            self._check_allowance(key, self._tokens[key.name], key.tokens_per_minute, "token")

    def spend(self, key: Key, spent: Spent) -> None:
        if key.requests_per_minute is not None or key.tokens_per_minute is not None:
            self.learn(key, spent)
            before = self._news.get(key.name, Spent())
            self._news[key.name] = Spent(before.requests + spent.requests, before.tokens + spent.tokens)

    def learn(self, key: Key, spent: Spent) -> None:
        """Of any front."""
        if key.requests_per_minute is not None:
            self._requests[key.name].spend(spent.requests, key.requests_per_minute, self._clock())
        if key.tokens_per_minute is not None:
            self._tokens[key.name].spend(spent.tokens, key.tokens_per_minute, self._clock())

    def take_news(self) -> dict[str, Spent]:
        """For the other fronts to learn."""
        news, self._news = self._news, {}
        return news

    def _check(self, key: Key) -> None:
        self.check_tokens(key)
        if key.requests_per_minute is not None:
            self._check_allowance(key, self._requests[key.name], key.requests_per_minute, "request")

    def _check_allowance(self, key: Key, allowance: _Allowance, limit: int, unit: str) -> None:
        if (wait_s := allowance.wait_s(limit, self._clock())) > 0:
            raise _over(key, f"{counted(limit, unit)} a minute", math.ceil(wait_s))

    async def _await_place(self, key: Key, most: int) -> None:
        name, deadline = key.name, self._clock() + _PLACE_S
        while self.open[name] + self.open_elsewhere.get(name, 0) >= most:
            if self._waiting[name] >= most or self._clock() > deadline:
                raise _over(key, f"{most:,} at once", 1)
            self._waiting[name] += 1
            try:
                await asyncio.sleep(_LOOK_S)
            finally:
                self._waiting[name] -= 1


def _over(key: Key, limit: str, wait_s: int) -> RequestError:
    message = f"The key {key.name} is at its limit of {limit}. Try again in {wait_s} s."
    return RequestError(message, status=429, code="rate_limit_exceeded", retry_after_s=wait_s)
