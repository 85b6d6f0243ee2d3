"""Reading one streamed OpenAI reply: when its tokens came, how many there were, and whether it ended well."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from muster.protocol.sse import DONE, event_data

_MAX_LINE_BYTES = 16 * 2**20
_BAD_ENDINGS = ("abort", "error", "cancelled")


class RequestFailed(Exception):
    """`status` is the HTTP status, where one came that explains it."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


class Arrival(NamedTuple):
    after_s: float  # since the request began
    tokens: float  # so far; a fraction where the server gave only the total


@dataclass(frozen=True)
class Reply:
    arrivals: list[Arrival]
    latency_s: float
    tokens: int
    prompt_tokens: int | None
    cached_tokens: int | None
    text: str  # without reasoning
    token_ids: list[int]  # from a server that sends them
    counted: bool  # whether the server told the number of tokens; if not, a chunk stands for one
    per_chunk: bool  # whether it told them for each chunk

    @property
    def gaps_s(self) -> list[float]:
        """One for each token after the first chunk. Tokens that came together share the wait for them."""
        gaps = []
        for before, after in pairwise(self.arrivals):
            tokens = after.tokens - before.tokens
            gaps += [(after.after_s - before.after_s) / tokens] * max(1, round(tokens))
        return gaps


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        delta = self.delta or {}
        parts = ("content", "reasoning_content", "reasoning", "tool_calls", "refusal")
        return bool(self.text or self.token_ids or any(delta.get(part) for part in parts))


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_EVENTS = msgspec.json.Decoder(_Event)


class _Chunk(NamedTuple):
    after_s: float
    has_output: bool
    tokens: int | None  # so far, by the server's count


class StreamReader:
    def __init__(self, max_tokens: int) -> None:
        self.done = False
        self._max_tokens = max_tokens
        self._unfinished = b""
        self._chunks: list[_Chunk] = []
        self._texts: list[str] = []
        self._ids: list[int] = []
        self._usage = _Usage()
        self._finish: str | None = None
        self._last_s = 0.0

    def feed(self, data: bytes, after_s: float) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > _MAX_LINE_BYTES:
            raise RequestFailed("the reply is no stream of events")
        for event in event_data(lines):
            if not self.done:
                self._last_s = after_s
                self._read(event)

    def reply(self) -> Reply:
        self.feed(b"\n", self._last_s)
        if not self._chunks:
            raise RequestFailed("the reply had no streamed choice")
        if not self.done and not self._finish:
            raise RequestFailed("the stream ended before the reply did")
        # A model without a tokenizer, or one that writes only special tokens, sends chunks with no text.
        chunks = [chunk for chunk in self._chunks if chunk.has_output] or self._chunks
        total = self._usage.completion_tokens or (self._max_tokens if self._finish == "length" else None)
        if total and total > 2 * self._max_tokens + 8:
            raise RequestFailed(f"the server did not keep to a limit of {self._max_tokens} tokens", status=200)
        per_chunk = all(chunk.tokens and total and chunk.tokens <= total for chunk in chunks)
        if per_chunk:
            counts = [Arrival(chunk.after_s, chunk.tokens) for chunk in self._chunks if chunk.tokens]
        else:
            each = (total or len(chunks)) / len(chunks)
            counts = [Arrival(chunk.after_s, each * place) for place, chunk in enumerate(chunks, 1)]
        details = self._usage.prompt_tokens_details
        return Reply(
            arrivals=_rising(counts),
            latency_s=self._last_s,
            tokens=total or len(chunks),
            prompt_tokens=self._usage.prompt_tokens or None,
            cached_tokens=details.cached_tokens if details else None,
            text="".join(self._texts),
            token_ids=self._ids,
            counted=total is not None,
            per_chunk=per_chunk or total in (None, len(chunks)),
        )

    def _read(self, data: bytes) -> None:
        if data == DONE:
            self.done = True
            return
        try:
            event = _EVENTS.decode(data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise RequestFailed(f"an event is not in OpenAI's form: {complaint(data)}") from None
        if event.error or event.object == "error":
            raise RequestFailed(f"an error in the stream: {complaint(data)}", status=200)
        self._usage = event.usage or self._usage
        if event.choices:
            choice = event.choices[0]
            self._finish = choice.finish_reason or self._finish
            if self._finish in _BAD_ENDINGS:
                raise RequestFailed(f"the reply ended with the finish reason {self._finish!r}")
            if isinstance(text := choice.text or (choice.delta or {}).get("content"), str):
                self._texts.append(text)
            self._ids += choice.token_ids or ()
            tokens = event.usage.completion_tokens if event.usage else None
            self._chunks.append(_Chunk(self._last_s, choice.has_output, tokens))


def _rising(counts: list[Arrival]) -> list[Arrival]:
    """Without those that add no token, and with those that were read at one moment as one."""
    kept: list[Arrival] = []
    for arrival in counts:
        if kept and arrival.tokens <= kept[-1].tokens:
            continue
        if kept and arrival.after_s == kept[-1].after_s:
            kept.pop()
        kept.append(arrival)
    return kept


def complaint(body: bytes) -> str:
    """The message in an error's body, which each kind of server puts in a place of its own."""
    try:
        value = msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError):
        value = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(value, dict):
            value = value.get(key) or value
    return " ".join(str(value).split())
