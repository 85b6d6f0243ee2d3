"""Keys on one overloaded replica with real ranks, behind two fronts, as their clients see it."""

import asyncio
import bisect
import contextlib
import random
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import NamedTuple

import aiohttp
import msgspec

import muster
from benchmarks.keys.issuing import OWN_SECRET, bearer, issued
from muster.errors import DeploymentError
from muster.protocol.keys import Key

WIDTH, FLOOD, WEIGHT = 4, 48, 3
_PROBES = 40
_SETTLE_S = 3
_VOCABULARY = range(10, 200)


class Overload(NamedTuple):
    """Times are medians, to a first token."""

    alone_ms: float
    flooded_ms: float
    beyond_a_place_ms: float  # from when a request of the flood has next ended
    same_key_ms: float  # of one request of the flood itself
    ratio: float  # of the computed tokens of two busy keys


class _Timing(NamedTuple):
    sent: float
    first_token: float


class _Clients:
    def __init__(self, session: aiohttp.ClientSession, url: str, secrets: dict[str, str]) -> None:
        self._session, self._url, self._secrets, self._dice = session, url, secrets, random.Random(0)
        self.computed: Counter[str] = Counter()
        self.ends: list[float] = []

    async def ask(self, key: str, prompt: int, reply: int) -> _Timing:
        body = {"prompt": self._dice.choices(_VOCABULARY, k=prompt), "max_tokens": reply, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        headers, sent = bearer(self._secrets[key]), time.monotonic()
        async with self._session.post(f"{self._url}/v1/completions", json=body, headers=headers) as answer:
            events = await answer.content.readuntil(b"\n\n")
            first_token = time.monotonic()
            events += await answer.read()
        self.ends.append(time.monotonic())
        if "usage" not in (last := msgspec.json.decode(events.split(b"data: ")[-2])):
            raise DeploymentError(f"a stream failed: {last}")
        self.computed[key] += last["usage"]["total_tokens"] - last["usage"]["prompt_tokens_details"]["cached_tokens"]
        return _Timing(sent, first_token)

    async def probe(self, key: str, count: int) -> list[_Timing]:
        timings = []
        for _ in range(count):
            await asyncio.sleep(self._dice.uniform(0.05, 0.15))
            timings.append(await self.ask(key, 64, 1))
        return timings

    @contextlib.asynccontextmanager
    async def flooding(self, key: str, prompt: int, reply: int) -> AsyncIterator[None]:
        """Sizes vary by half around these."""

        async def client() -> None:
            while True:
                await self.ask(key, *(self._dice.randint(size // 2, size * 3 // 2) for size in (prompt, reply)))

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(client()) for _ in range(FLOOD)]
            await asyncio.sleep(_SETTLE_S)
            yield
            for task in tasks:
                task.cancel()


def measure_overload(model: str, seconds: float) -> Overload:
    weights = {"flood": 1, "calm": 1, "heavy": WEIGHT}
    keys = (Key(name=name, deployments=("shared",), weight=weight) for name, weight in weights.items())
    with (
        issued(keys) as secrets,
        muster.launch(
            model, name="shared", address="local", api_key=OWN_SECRET, fronts=2, max_running_requests=WIDTH
        ) as deployment,
    ):
        return asyncio.run(_measure(deployment.url, secrets, seconds))


async def _measure(url: str, secrets: dict[str, str], seconds: float) -> Overload:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)  # so that each request may meet either front
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        clients = _Clients(session, url, secrets)
        alone = await clients.probe("calm", _PROBES)
        async with clients.flooding("flood", 64, 32):
            flooded, same_key = await clients.probe("calm", _PROBES), await clients.probe("flood", 1)
            async with clients.flooding("heavy", 128, 16):
                clients.computed.clear()
                await asyncio.sleep(seconds)
                ratio = clients.computed["heavy"] / clients.computed["flood"]
    freed = [clients.ends[bisect.bisect(clients.ends, each.sent)] for each in flooded]
    beyond = [_Timing(min(at, each.first_token), each.first_token) for at, each in zip(freed, flooded, strict=True)]
    return Overload(_median_ms(alone), _median_ms(flooded), _median_ms(beyond), _median_ms(same_key), ratio)


def _median_ms(timings: list[_Timing]) -> float:
    return 1000 * statistics.median(each.first_token - each.sent for each in timings)
