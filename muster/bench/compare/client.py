"""Timing a server from outside. Prompts are fresh random ids: a prefix cache helps only conversations."""

import http.client
import itertools
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from muster.bench.serve.requests import WORDS
from muster.bench.shapes import RECORD, RECORDS, Conversations, Load
from muster.errors import DeploymentError
from muster.protocol.sse import DONE, event_data
from muster.system.network import Address

_REPLY_S = 300
_SETTLE_TOKENS = 8
_TURNS = 6  # requests for each client of a load
_TOOLS = [{"type": "function", "function": {"name": name, "parameters": RECORD}} for name in ("add", "find", "remove")]


class Arrival(NamedTuple):
    time: float
    tokens: int  # generated so far


class _Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


class _Call(NamedTuple):
    route: str
    body: str


class Throughput(NamedTuple):
    tokens_per_s: float
    p99_gap_ms: float  # between two events of a stream


class Client:
    def __init__(self, address: Address, vocab: int) -> None:
        self._address, self._vocab = address, vocab

    def first_token_ms(self, prompt_tokens: int) -> float:
        began, (stream,) = self._generate(1, [[_Request(self._ids(prompt_tokens), 1)]])
        return (stream[0].time - began) * 1e3

    def step_ms(self, batch: int, prompt_tokens: int, new_tokens: int) -> float:
        jobs = [[_Request(self._ids(prompt_tokens), new_tokens)] for _ in range(batch)]
        return full_batch_step_ms(self._generate(batch, jobs)[1])

    def throughput(self, load: Load | Conversations) -> Throughput:
        """Sizes run from half of the load's to one and a half times them, and are the same for every server.

        The contexts that conversations begin with are sent beforehand, and are not timed.
        """
        dice = random.Random(7)

        def request(before: list[int], added: int) -> _Request:
            added, reply = (max(2, round(mean * dice.uniform(0.5, 1.5))) for mean in (added, load.reply))
            return _Request(before + self._ids(added), reply)

        if isinstance(load, Load):
            jobs = [[request([], load.prompt)] for _ in range(_TURNS * load.clients)]
        else:
            jobs = [[_Request(self._ids(load.context), 1)] for _ in range(load.clients)]
            self._generate(load.clients, jobs)
            for job in jobs:
                for _ in range(_TURNS):
                    job.append(request(job[-1].prompt, load.turn))
                del job[0]
        began, streams = self._generate(load.clients, jobs, load.kind if isinstance(load, Load) else "greedy")
        seconds = max(stream[-1].time for stream in streams) - began
        gaps = sorted(b.time - a.time for stream in streams for a, b in itertools.pairwise(stream)) or [0.0]
        return Throughput(sum(stream[-1].tokens for stream in streams) / seconds, gaps[len(gaps) * 99 // 100] * 1e3)

    def _ids(self, count: int) -> list[int]:
        return random.choices(range(self._vocab), k=count)

    def _generate(
        self, clients: int, jobs: list[list[_Request]], kind: str = "greedy"
    ) -> tuple[float, list[list[Arrival]]]:
        """A client takes a job, and sends its requests in turn.

        Bodies are made before the clock starts and events parsed after it stops, to keep this process out of it.
        """
        bodies = [[_call(request, kind) for request in job] for job in jobs]
        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as threads:
            replies = list(threads.map(lambda own: list(map(self._post, own)), bodies))
        streams = [
            [Arrival(at, tokens) for at, event in reply if (tokens := _tokens_in(event))]
            for reply in itertools.chain(*replies)
        ]
        for stream, request in zip(streams, itertools.chain(*jobs), strict=True):
            if not stream or stream[-1].tokens != request.new_tokens:
                raise DeploymentError(f"a reply ended before its {request.new_tokens} tokens")
        return began, streams

    def _post(self, call: _Call) -> list[tuple[float, bytes]]:
        connection = http.client.HTTPConnection(*self._address, timeout=_REPLY_S)
        try:
            connection.request("POST", call.route, call.body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            if reply.status == http.HTTPStatus.SERVICE_UNAVAILABLE:
                raise ConnectionError("the server is not ready")
            if reply.status != http.HTTPStatus.OK:
                raise DeploymentError(
                    f"{call.route} answered {reply.status}: {reply.read(500).decode(errors='replace')}"
                )
            return [(time.perf_counter(), event) for event in event_data(reply) if event != DONE]
        except http.client.HTTPException as error:
            raise ConnectionError(f"the reply broke off: {error!r}") from error
        finally:
            connection.close()


def _call(request: _Request, kind: str) -> _Call:
    sampling: dict[str, object] = {"temperature": 0.0, "ignore_eos": True}
    if kind == "tools":  # a word stands for each token
        text = " ".join(WORDS[token % len(WORDS)] for token in request.prompt)
        chat = {"messages": [{"role": "user", "content": text}], "tools": _TOOLS, "max_tokens": request.new_tokens}
        counting = {"include_usage": True, "continuous_usage_stats": True}
        return _Call("/v1/chat/completions", json.dumps(chat | sampling | {"stream": True, "stream_options": counting}))
    sampling["max_new_tokens"] = request.new_tokens
    body = {"input_ids": request.prompt, "sampling_params": sampling, "stream": True}
    if kind == "sampled":
        sampling |= {"temperature": 0.7, "top_p": 0.95}
    elif kind == "schema":
        sampling |= {"json_schema": json.dumps(RECORDS), "ignore_eos": False}
    elif kind == "logprobs":
        body |= {"return_logprob": True, "top_logprobs_num": 5}
    return _Call("/generate", json.dumps(body))


def _tokens_in(event: bytes) -> int:
    """0 for a chat's event that does not count them."""
    try:
        parsed = json.loads(event)
        if "choices" in parsed:
            return (parsed.get("usage") or {}).get("completion_tokens", 0)
        return parsed["meta_info"]["completion_tokens"]
    except (ValueError, KeyError):
        raise DeploymentError(f"the server sent {event[:500].decode(errors='replace')}") from None


def full_batch_step_ms(streams: list[list[Arrival]]) -> float:
    """The median time a token, over the stretch in which every stream is past its prefill and none has ended."""
    opens = max(
        next((each.time for each in stream if each.tokens >= _SETTLE_TOKENS), stream[-1].time) for stream in streams
    )
    closes = min(stream[-1].time for stream in streams)
    stretches = [[each for each in stream if opens <= each.time <= closes] for stream in streams]
    if any(len(stretch) < 2 or stretch[-1].tokens == stretch[0].tokens for stretch in stretches):
        raise DeploymentError(
            "the requests never decoded all at once; raise --new-tokens, or the server's batch or cache"
        )
    return statistics.median((s[-1].time - s[0].time) / (s[-1].tokens - s[0].tokens) for s in stretches) * 1e3
