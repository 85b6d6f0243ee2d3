"""A front's CPU time with many keys, beside that of a front with none. Both get the same load at the same time."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks.front.cases import CHAT, HELLO
from benchmarks.front.load import Subject, cpu_s
from benchmarks.front.rig import scripted_front
from benchmarks.keys.issuing import OWN_SECRET, bearer, issued
from muster.protocol.keys import Key

_CLIENTS = 80
_TOKENS = 250  # in a stream
_STREAM_ROUNDS = 6
_FAR = 10**12  # a limit that is checked and never reached


class Cost(NamedTuple):
    unit: str
    without_us: float
    with_us: float


def measure_cost(model: str, count: int) -> list[Cost]:
    """Each request has the next key, so all have been used before the streams begin."""
    keys = (
        Key(
            name=f"k{at}", deployments=("keyed",), requests_per_minute=_FAR, tokens_per_minute=_FAR, max_concurrent=_FAR
        )
        for at in range(count)
    )
    with issued(keys) as secrets, contextlib.ExitStack() as closers:
        fronts = [
            closers.enter_context(scripted_front(model, name=name, api_key=OWN_SECRET)) for name in ("plain", "keyed")
        ]
        callers = list(zip(fronts, (itertools.repeat(OWN_SECRET), itertools.cycle(secrets.values())), strict=True))
        asyncio.run(_load(callers, 3, 1))  # so that both have warmed up
        rounds = max(50, count // _CLIENTS)
        requests = [spent / rounds / _CLIENTS for spent in asyncio.run(_load(callers, rounds, 1))]
        streams = asyncio.run(_load(callers, _STREAM_ROUNDS, _TOKENS))
    tokens = [spent / _STREAM_ROUNDS / _CLIENTS / _TOKENS for spent in streams]
    return [Cost("a request", *requests), Cost("a token", *tokens)]


async def _load(callers: list[tuple[Subject, Iterator[str]]], rounds: int, tokens: int) -> list[float]:
    """The microseconds of CPU that each front has spent."""

    async def ask(front: Subject, secret: str) -> None:
        body = {"messages": HELLO, "max_tokens": tokens, "stream": True}
        async with session.post(front.url + CHAT, json=body, headers=bearer(secret)) as reply:
            await reply.read()

    processes: list[psutil.Process] = [front.process for front, _ in callers]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:
        before = list(map(cpu_s, processes))
        for number in range(rounds):
            order = callers if number % 2 else callers[::-1]
            await asyncio.gather(*(ask(front, next(secrets)) for _ in range(_CLIENTS) for front, secrets in order))
    return [1e6 * (cpu_s(process) - began) for process, began in zip(processes, before, strict=True)]
