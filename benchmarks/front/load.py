"""Measures a front from outside: what a streamed token costs it, and how long a request holds up the others."""

import contextlib
import http.client
import json
import selectors
import statistics
import sysconfig
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import psutil

from benchmarks.front.cases import CHAT, CONTEXT, HELLO, Case
from muster.errors import DeploymentError
from muster.protocol.sse import DONE, event_data

_PATIENCE_S = 120
_POLL_S = 0.02
_SETTLE_S = 0.3  # for the front to free what it held
_READ_BYTES = 1 << 20
_HEAD_BYTES = 1024  # a reply's first event begins within these
_FIRST_TOKENS = 300
_EARLIER_TURNS, _LATER_TURNS, _TURN_CHARS = 130, 20, 2400


class Subject(NamedTuple):
    """A front, with something behind it that streams a token at a time."""

    url: str
    process: psutil.Process


class Streaming(msgspec.Struct, frozen=True, kw_only=True):
    through: str
    streams: int
    tokens_per_event: float  # above 1, the front fell behind and its cost is understated
    cpu_us_per_token: float  # user and system time of all its threads


class FirstToken(msgspec.Struct, frozen=True, kw_only=True):
    """Medians."""

    pause_ms: float  # before each request
    direct_ms: float
    relayed_ms: float


class Turns(msgspec.Struct, frozen=True, kw_only=True):
    """The front's CPU time for a request of a long conversation."""

    prompt_tokens: int  # of the last
    first_ms: float
    later_ms: float


class Hold(msgspec.Struct, frozen=True, kw_only=True):
    request: str
    body_bytes: int
    status: int
    answer_bytes: int
    seconds: float
    stream_gap_s: float  # the longest between two events of another stream
    health_s: float  # the slowest answer of /health
    memory_growth_bytes: int  # at the peak


def measure_streaming(through: str, front: Subject, streams: int, tokens: int, **fields: object) -> Streaming:
    """Counts from when the last stream has begun until the first has ended."""
    with contextlib.ExitStack() as closers, selectors.DefaultSelector() as selector:
        replies = [closers.enter_context(_posted(front, CHAT, _chat(tokens, **fields))) for _ in range(streams)]
        for connection in replies:
            selector.register(connection.sock, selectors.EVENT_READ, bytearray())
        received = [key.data for key in selector.get_map().values()]
        marks: list[tuple[float, int]] = []
        while len(marks) < 2:
            if not (ready := selector.select(_PATIENCE_S)):
                raise DeploymentError(f"the front sent nothing for {_PATIENCE_S} s")
            for key, _ in ready:
                key.data.extend(data := key.fileobj.recv(_READ_BYTES))  # type: ignore[union-attr]
                if not data or b'"error"' in data:
                    raise DeploymentError(f"a stream failed: {key.data[-500:].decode(errors='replace')}")
            ended = any(DONE in key.data[-32:] for key, _ in ready)
            if ended or (not marks and all(_count_events(each[:_HEAD_BYTES]) for each in received)):
                marks.append((cpu_s(front.process), sum(map(_count_events, received))))
            if ended and len(marks) < 2:
                raise DeploymentError("a stream ended before the last had begun; ask for more tokens")
    whole = [each for each in received if DONE in each[-32:]]
    per_event = tokens * len(whole) / sum(_count_events(each) - 1 for each in whole)  # the first has the role
    (began_s, first), (ended_s, last) = marks
    return Streaming(
        through=through,
        streams=streams,
        tokens_per_event=round(per_event, 3),
        cpu_us_per_token=round((ended_s - began_s) / ((last - first) * per_event) * 1e6, 1),
    )


def _count_events(received: bytearray) -> int:
    return sum(event != DONE for event in event_data(bytes(received).splitlines()))


def measure_first_token(front: Subject, engine: Subject, pause_s: float) -> FirstToken:
    """Asks the two in turn, one request at a time, each over a connection that is kept."""
    body = _chat(1)

    def seconds(connection: http.client.HTTPConnection) -> float:
        time.sleep(pause_s)
        began = time.perf_counter()
        connection.request("POST", CHAT, body, {"Content-Type": "application/json"})
        first = (reply := connection.getresponse()).read1()
        taken_s = time.perf_counter() - began
        if not (whole := first + reply.read()).endswith(DONE + b"\n\n") or b'"error"' in whole:
            raise DeploymentError(f"a stream failed: {whole.decode(errors='replace')}")
        return taken_s

    with _connected(engine) as direct, _connected(front) as relayed:
        pairs = [(seconds(direct), seconds(relayed)) for _ in range(_FIRST_TOKENS)]
    direct_ms, relayed_ms = (round(1000 * statistics.median(each), 2) for each in zip(*pairs, strict=True))
    return FirstToken(pause_ms=1000 * pause_s, direct_ms=direct_ms, relayed_ms=relayed_ms)


def measure_turns(front: Subject) -> Turns:
    """A coding agent reads Python's standard library, a piece each turn."""
    source = "".join(file.read_text() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py")))
    tool = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}
    messages: list[dict[str, object]] = [{"role": "user", "content": "Read on."}]
    marks = [cpu_s(front.process)]
    for turn in range(_EARLIER_TURNS + _LATER_TURNS + 1):
        call = {"id": f"call{turn}", "type": "function", "function": {"name": "read", "arguments": f'{{"at": {turn}}}'}}
        piece = source[turn * _TURN_CHARS :][:_TURN_CHARS]
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": piece},
        ]
        if turn >= _EARLIER_TURNS:
            with _posted(front, CHAT, _chat(1, messages=messages, tools=[tool], stream=False)) as connection:
                answer = json.load(connection.getresponse())
            if "error" in answer:
                raise DeploymentError(f"a turn failed: {answer}")
            marks.append(cpu_s(front.process))
    return Turns(
        prompt_tokens=answer["usage"]["prompt_tokens"],
        first_ms=round(1000 * (marks[1] - marks[0])),
        later_ms=round(1000 * (marks[-1] - marks[1]) / _LATER_TURNS),
    )


def measure_hold(front: Subject, case: Case) -> Hold:
    body, over = msgspec.json.encode(case.body()), threading.Event()
    with _posted(front, CHAT, _chat(CONTEXT // 2)) as other, ThreadPoolExecutor(3) as pool:
        (events := other.getresponse()).readline()
        resting = peak = front.process.memory_info().rss
        try:
            gap, health = pool.submit(_longest_gap, events, over), pool.submit(_slowest_health, front, over)
            asked = pool.submit(_ask, front, case.path, body)
            while wait([asked], _POLL_S).not_done:
                peak = max(peak, front.process.memory_info().rss)
            time.sleep(_SETTLE_S)
        finally:
            over.set()
        status, answer_bytes, seconds = asked.result()
        return Hold(
            request=case.name,
            body_bytes=len(body),
            status=status,
            answer_bytes=answer_bytes,
            seconds=round(seconds, 3),
            stream_gap_s=round(gap.result(), 3),
            health_s=round(health.result(), 3),
            memory_growth_bytes=peak - resting,
        )


def _chat(tokens: int, **fields: object) -> bytes:
    return json.dumps({"messages": HELLO, "max_tokens": tokens, "stream": True} | fields).encode()


@contextlib.contextmanager
def _connected(front: Subject) -> Iterator[http.client.HTTPConnection]:
    with contextlib.closing(http.client.HTTPConnection(urlsplit(front.url).netloc, timeout=_PATIENCE_S)) as connection:
        try:
            yield connection
        except (OSError, http.client.HTTPException) as error:
            raise DeploymentError(f"a connection to the front failed: {error!r}") from None


@contextlib.contextmanager
def _posted(front: Subject, path: str, body: bytes) -> Iterator[http.client.HTTPConnection]:
    with _connected(front) as connection:
        connection.request("POST", path, body, {"Content-Type": "application/json"})
        yield connection


def _ask(front: Subject, path: str, body: bytes) -> tuple[int, int, float]:
    began, size, last = time.monotonic(), 0, b""
    with _posted(front, path, body) as connection:
        reply = connection.getresponse()
        while data := reply.read(_READ_BYTES):
            size, last = size + len(data), (last + data[-1024:])[-1024:]
    if b'data: {"error"' in last:
        raise DeploymentError(f"a stream failed: {last.decode(errors='replace')}")
    return reply.status, size, time.monotonic() - began


def _longest_gap(events: http.client.HTTPResponse, over: threading.Event) -> float:
    longest, heard_at = 0.0, time.monotonic()
    while not over.is_set():
        if not (data := events.read1()) or b'"error"' in data:
            raise DeploymentError(f"the other stream failed: {data.decode(errors='replace')}")
        longest, heard_at = max(longest, time.monotonic() - heard_at), time.monotonic()
    return longest


def _slowest_health(front: Subject, over: threading.Event) -> float:
    slowest = 0.0
    with _connected(front) as connection:
        while not over.wait(_POLL_S):
            began = time.monotonic()
            connection.request("GET", "/health")
            answer: Any = json.load(connection.getresponse())
            slowest = max(slowest, time.monotonic() - began)
            if answer["state"] != "serving":
                raise DeploymentError(f"/health answered {answer}")
    return slowest


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])
