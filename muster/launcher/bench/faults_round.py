"""One round of `muster bench faults`: streaming clients, random faults, and the count of what went wrong."""

import contextlib
import http.client
import json
import operator
import os
import random
import signal
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import Any, Literal

import msgspec
import psutil

from muster.configs.settings import Settings
from muster.configs.source import find_model
from muster.configs.wording import counted, in_units
from muster.errors import DeploymentError
from muster.launcher.api.deployment import Deployment
from muster.launcher.network import direct_opener
from muster.launcher.status import Status
from muster.workers.inbox import TOKENS_TO_CLEAR

_PROMPTS, _NEW_TOKENS = 8, 32
_POLL_S = 0.01
_CALM_S = (1.1, 1.5)  # between a recovery and the next fault; past a second, a restart does not back off
_SETTLE_S = 1.5
# Ray opens and closes a few connections of its own as it pleases, and allocators keep some of what is freed.
_DESCRIPTOR_SLACK, _MEMORY_SLACK = 8, 0.05

Body = dict[str, Any]


class Injection(msgspec.Struct, frozen=True):
    action: Literal["kill", "freeze"]
    rank: int
    named_rightly: bool
    detection_s: float  # from the signal
    recovery_s: float  # from its detection until the replica serves


class Usage(msgspec.Struct, frozen=True):
    """Of this process and all below it."""

    processes: int
    descriptors: int
    memory_bytes: int  # less the ranks', which faults replace and whose size depends on what they last served


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    first_start_s: float
    injections: list[Injection]
    requests: int
    interrupted: int
    lost: int
    tokens: int
    wrong_tokens: int
    before: Usage  # after the first fault, which loads what recovery needs
    after: Usage
    failures: list[str]


def run_round(
    deployment: Deployment,
    settings: Settings,
    count: int,
    clients: int,
    seed: int,
    on_fault: Callable[[int, Injection], None],
) -> Outcome:
    """The deployment's ranks must be on this machine, and it must allow `count` restarts."""
    rng = random.Random(seed)
    traffic = _Traffic(deployment, settings, clients, rng)
    actions: list[Literal["kill", "freeze"]] = ["kill", "freeze"] * (count // 2 + 1)
    rng.shuffle(actions := actions[:count])
    injections, usages = [], []
    for stretch in filter(None, (actions[:1], actions[1:])):
        with traffic.flowing():
            for action in stretch:
                traffic.let_flow(rng.uniform(*_CALM_S))
                traffic.faults += 1
                injections.append(_inject(deployment, settings, action, rng.randrange(len(deployment.plan.ranks))))
                on_fault(len(injections), injections[-1])
        usages.append(_settled_usage(deployment))
    misnamed = sum(not each.named_rightly for each in injections)
    counts = {
        "request": (traffic.lost, "lost"),
        "token": (traffic.wrong, "wrong"),
        "fault": (misnamed, "misnamed"),
        "restart": (deployment.status().restarts - count, "that no fault called for"),
    }
    return Outcome(
        first_start_s=deployment.status().uptime_s,
        injections=injections,
        requests=traffic.requests,
        interrupted=traffic.interrupted,
        lost=traffic.lost,
        tokens=traffic.tokens,
        wrong_tokens=traffic.wrong,
        before=usages[0],
        after=usages[-1],
        failures=[f"{counted(number, noun)} {what}" for noun, (number, what) in counts.items() if number]
        + growth(usages[0], usages[-1]),
    )


def growth(before: Usage, after: Usage) -> list[str]:
    found = []
    if after.processes > before.processes:
        found.append(f"processes grew from {before.processes} to {after.processes}")
    if after.descriptors > before.descriptors + _DESCRIPTOR_SLACK:
        found.append(f"descriptors grew from {before.descriptors} to {after.descriptors}")
    if after.memory_bytes > before.memory_bytes * (1 + _MEMORY_SLACK):
        found.append(f"memory grew from {in_units(before.memory_bytes)} to {in_units(after.memory_bytes)}")
    return found


class _Traffic:
    """Clients that repeat a few requests, greedy and seeded, and compare each answer with the undisturbed one."""

    def __init__(self, deployment: Deployment, settings: Settings, clients: int, rng: random.Random) -> None:
        self._url, self._clients, self._rng = deployment.url, clients, random.Random(rng.random())
        self._timeout_s = settings.health.load_timeout
        self._lock = threading.Lock()
        self.faults = self.requests = self.interrupted = self.lost = self.tokens = self.wrong = 0
        self._progress = [0] * clients  # each one's tokens; a lost request counts too, so that none is waited for
        vocab = range(find_model(settings.model).geometry.vocab)
        self._bodies: list[Body] = [
            {"prompt": rng.choices(vocab, k=rng.randrange(8, 100)), "temperature": number % 2, "seed": number}
            for number in range(_PROMPTS)
        ]
        with ThreadPoolExecutor(_PROMPTS) as pool:
            self._expected = list(pool.map(self._stream, self._bodies))
        if None in self._expected:
            raise DeploymentError("a request failed before any fault was caused")

    @contextlib.contextmanager
    def flowing(self) -> Iterator[None]:
        """On leaving, the open requests finish."""
        over = threading.Event()
        clients = [threading.Thread(target=self._repeat, args=(n, over), daemon=True) for n in range(self._clients)]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            over.set()
        for client in clients:
            client.join()  # bounded by the requests' own deadline

    def let_flow(self, seconds: float) -> None:
        """And until each client has moved on, since crashes without tokens between them are blamed on a request."""
        marks, deadline = [count + TOKENS_TO_CLEAR for count in self._progress], time.monotonic() + self._timeout_s
        time.sleep(seconds)
        while any(map(operator.lt, self._progress, marks)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def _repeat(self, client: int, over: threading.Event) -> None:
        def advance(tokens: int) -> None:
            self._progress[client] += tokens

        while not over.is_set():
            number, faults = self._rng.randrange(_PROMPTS), self.faults
            tokens = self._stream(self._bodies[number], advance)
            with self._lock:
                self.requests += 1
                self.interrupted += faults != self.faults
                self.lost += tokens is None
                if tokens is not None:
                    self.tokens += len(tokens)
                    self.wrong += sum(
                        ours != theirs for ours, theirs in zip_longest(tokens, self._expected[number] or ())
                    )
            if tokens is None:
                advance(TOKENS_TO_CLEAR)
                over.wait(0.1)

    def _stream(self, body: Body, on_tokens: Callable[[int], None] = lambda count: None) -> list[int] | None:
        """None if it fails."""
        fixed = {"max_tokens": _NEW_TOKENS, "ignore_eos": True, "return_token_ids": True, "stream": True}
        data, headers = json.dumps(body | fixed).encode(), {"Content-Type": "application/json"}
        tokens: list[int] = []
        request = urllib.request.Request(f"{self._url}/v1/completions", data, headers)
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            direct_opener().open(request, None, self._timeout_s) as reply,
        ):
            for event in (line.removeprefix(b"data: ").strip() for line in reply if line.strip()):
                if event == b"[DONE]":
                    return tokens
                if "error" in (chunk := json.loads(event)):
                    break
                tokens += (new := [token for choice in chunk["choices"] for token in choice["token_ids"]])
                on_tokens(len(new))
        return None


def _inject(deployment: Deployment, settings: Settings, action: Literal["kill", "freeze"], rank: int) -> Injection:
    before = deployment.status()
    pid = before.ranks[rank].pid
    if pid is None or before.state != "serving":
        raise DeploymentError(f"the deployment is {before.state} although no fault was caused: {before.detail}")
    began = time.time()
    os.kill(pid, signal.SIGKILL if action == "kill" else signal.SIGSTOP)
    after = _recovered(deployment, settings, before.restarts)
    fault = next(fault for fault in after.faults if fault.time >= began)
    return Injection(
        action=action,
        rank=rank,
        named_rightly=(fault.rank, fault.kind) == (rank, "dead" if action == "kill" else "frozen"),
        detection_s=round(fault.time - began, 3),
        recovery_s=round(time.time() - fault.time, 3),
    )


def _recovered(deployment: Deployment, settings: Settings, restarts: int) -> Status:
    health = settings.health
    deadline = time.monotonic() + 4 * health.heartbeat_timeout + health.load_timeout
    while (status := deployment.status()).state != "serving" or status.restarts == restarts:
        if status.state in ("failed", "stopped") or time.monotonic() > deadline:
            raise DeploymentError(f"the deployment did not recover: {status.detail}")
        time.sleep(_POLL_S)
    return status


def _settled_usage(deployment: Deployment) -> Usage:
    time.sleep(_SETTLE_S)  # for connections to close, and for Ray to reap its workers
    ranks, readings = {rank.pid for rank in deployment.status().ranks}, []
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            readings.append((process.num_fds(), 0 if process.pid in ranks else process.memory_info().rss))
    return Usage(len(readings), *map(sum, zip(*readings, strict=True)))
