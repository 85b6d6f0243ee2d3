"""The prompts and batches that `bench step` and `bench compare` time, so that their figures line up."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from muster.errors import ConfigError

LOAD_KINDS = ("greedy", "sampled", "tools", "schema", "logprobs")

# Short values and no end, so that random weights too pass through keys, strings, numbers and enums.
_FIELDS = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 150},
    "role": {"enum": ["owner", "editor", "viewer"]},
}
RECORD = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
RECORDS = {"type": "array", "items": RECORD, "minItems": 1000}


class Decode(NamedTuple):
    batch: int
    context: int

    @property
    def label(self) -> str:
        return f"decode step at {self.batch} x {self.context}, ms"


class Load(NamedTuple):
    """Clients that each send a request as soon as their last one ends. The sizes are means, in tokens."""

    clients: int
    prompt: int
    reply: int
    kind: str = "greedy"

    @property
    def label(self) -> str:
        return f"{self.clients} clients at {self.prompt} + {self.reply}, {self.kind}".removesuffix(", greedy")


class Conversations(NamedTuple):
    """Clients that each have a context, and add a turn to it as soon as their last reply ends."""

    clients: int
    context: int
    turn: int
    reply: int

    @property
    def label(self) -> str:
        return f"{self.clients} conversations of {self.context}, at {self.turn} + {self.reply}"


def first_token_label(prompt_tokens: int) -> str:
    return f"first token at {prompt_tokens}, ms"


def shape_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --prompt and --decode. Call `chosen_shapes` with their values."""
    prompt = click.option(
        "--prompt",
        "prompts",
        metavar="TOKENS",
        type=click.IntRange(1),
        multiple=True,
        help="Time the first token after a prompt of this length.  [default: 8192, 32768]",
    )
    decode = click.option(
        "--decode",
        "decodes",
        metavar="BATCHxCONTEXT",
        multiple=True,
        help="Time a decode step.  [default: 1x8192, 1x65536, 32x8192]",
    )
    return prompt(decode(command))


def chosen_shapes(
    prompts: tuple[int, ...], decodes: tuple[str, ...], loads: tuple[str, ...] = ()
) -> tuple[list[int], list[Decode]]:
    """The defaults apply only where no flag names a case."""
    if not prompts and not decodes and not loads:
        return [8192, 32768], [Decode(1, 8192), Decode(1, 65536), Decode(32, 8192)]
    return list(prompts), [_decode(text) for text in decodes]


def parse_load(text: str) -> Load:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,7})\+([1-9]\d{0,5})(?::(.*))?", text)):
        raise ConfigError(f"the load {text!r} is not CLIENTSxPROMPT+REPLY, such as 16x200+64")
    if (kind := match[4] or "greedy") not in LOAD_KINDS:
        raise ConfigError(f"the load {text!r} is of no kind that is known: {', '.join(LOAD_KINDS)}")
    return Load(int(match[1]), int(match[2]), int(match[3]), kind)


def parse_conversations(text: str) -> Conversations:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,7})\+([1-9]\d{0,7})\+([1-9]\d{0,5})", text)):
        raise ConfigError(f"--conversations {text!r} is not CLIENTSxCONTEXT+TURN+REPLY, such as 8x24000+900+80")
    return Conversations(*map(int, match.groups()))


def _decode(text: str) -> Decode:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,7})", text)):
        raise ConfigError(f"--decode {text!r} is not BATCHxCONTEXT, such as 32x8192")
    return Decode(int(match[1]), int(match[2]))
