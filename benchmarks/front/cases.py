"""The requests that ask the most of a front. Some are served, and some are past a limit and must be refused as fast."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from muster.configs.server import ServerSettings
from muster.front.params import MAX_CHOICES, MAX_STOP_CHARS, MAX_STOPS

CONTEXT = 131_072
CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
HELLO = [{"role": "user", "content": "Hello"}]
PROSE = (
    'The harbour lay quiet at dawn, and 37 boats rocked at their moorings. "Is the café open?" asked the pilot, who '
    "had sailed since midnight.\nNobody answered; a gull took her bread and flew north over the grey water. "
)
_FULL = ServerSettings().max_body_bytes - 4096
_PROMPT = CONTEXT - 16


class Case(NamedTuple):
    name: str
    path: str
    status: int
    body: Callable[[], Any]  # made when its turn comes, as it is large


def _stops(number: int) -> list[str]:
    return [f"{number} {each} ".ljust(MAX_STOP_CHARS - 8, "e") for each in range(MAX_STOPS)]


def _ids(count: int) -> list[int]:
    return random.Random(0).choices(range(1000, 10_000), k=count)


def _tool(parameters: Any) -> dict[str, Any]:
    return {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}


def _tool_of_integers(digits: int) -> dict[str, Any]:
    """As text, since encoding them would hold the GIL for seconds, and stall the controller in this process."""
    return _tool({"enum": [msgspec.Raw(b"1".ljust(digits, b"0"))] * (_FULL // (digits + 1))})


def _called(arguments: str) -> dict[str, Any]:
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]}


_ONE = {"max_tokens": 1}
_LOGPROBS = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
_REPEATING = {"text": "Hello", "stream": True, "return_logprob": True, "top_logprobs_num": 20}

CASES = [
    Case(
        "128 choices with log-probabilities", CHAT, 200, lambda: _LOGPROBS | {"n": 128, "max_tokens": 600, "top_k": 4}
    ),
    Case(
        "the same, streamed", CHAT, 200, lambda: _LOGPROBS | {"n": 128, "max_tokens": 600, "top_k": 4, "stream": True}
    ),
    Case("a whole context of them", CHAT, 200, lambda: _LOGPROBS | {"max_tokens": CONTEXT - 64, "top_k": 512}),
    Case(
        "events that repeat them",
        GENERATE,
        200,
        lambda: _REPEATING | {"sampling_params": {"max_new_tokens": _PROMPT, "top_k": 1024}},
    ),
    Case(
        "1,024 prompts, each with its own stops",
        GENERATE,
        200,
        lambda: {
            "text": ["Hello"] * MAX_CHOICES,
            "sampling_params": [{"stop": _stops(each), "max_new_tokens": 16} for each in range(MAX_CHOICES)],
        },
    ),
    Case("a body of token ids", COMPLETIONS, 200, lambda: _ONE | {"prompt": [[7] * _PROMPT] * (_FULL // 2 // _PROMPT)}),
    Case(
        "ids echoed 128 times",
        COMPLETIONS,
        200,
        lambda: _ONE | {"prompt": [_ids(_PROMPT)] * 2, "n": 64, "echo": True, "return_token_ids": True},
    ),
    Case("a body of text", COMPLETIONS, 200, lambda: _ONE | {"prompt": [PROSE * (_FULL // 256 // 230)] * 256}),
    Case("a conversation that fills the context", CHAT, 200, lambda: _ONE | {"messages": HELLO * (CONTEXT // 7)}),
    Case("a body of messages", CHAT, 400, lambda: {"messages": HELLO * (_FULL // 34)}),
    Case("a body of one message", CHAT, 400, lambda: {"messages": [{"role": "user", "content": "\\" * (_FULL // 2)}]}),
    Case("a body of empty lists", COMPLETIONS, 400, lambda: {"prompt": "Hello", "metadata": [[]] * (_FULL // 3)}),
    Case("a body of keys", COMPLETIONS, 400, lambda: {f"{key:x}": None for key in range(_FULL // 14)}),
    Case("a body of empty stops", COMPLETIONS, 400, lambda: {"prompt": "Hello", "n": 8, "stop": [""] * (_FULL // 3)}),
    Case("a list in place of an id", COMPLETIONS, 400, lambda: {"prompt": [7, [7] * (_FULL // 2)]}),
    Case("a tool of fractions", CHAT, 400, lambda: _tool({"enum": [1 / 3] * (_FULL // 19)})),
    Case("a tool of huge integers", CHAT, 400, lambda: _tool_of_integers(4001)),
    Case("a call of empty lists", CHAT, 400, lambda: _called('{"a":[' + "[]," * (_FULL // 3) + "[]]}")),
]
