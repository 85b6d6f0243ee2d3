"""`muster bench serve`: the throughput and latency of any OpenAI-compatible server."""

import asyncio
import math
import re
import secrets
from pathlib import Path

import click
from click.core import ParameterSource

from muster.bench.reporting import Outputs, output_options
from muster.bench.serve.report import MOST_OPEN, Pace, plot, print_tables
from muster.bench.serve.trace import Trace, read_entries
from muster.configs.wording import counted
from muster.errors import ConfigError, DeploymentError

_MAX_RATE = 10_000
_RATE_S = 20  # of arrivals in a level, by default
_MAX_REQUESTS = 1_000_000
_MAX_TOKENS = 100_000_000  # of one level, whose prompts and timings are held in memory


@click.command()
@click.argument("url")
@click.option(
    "--concurrency",
    "concurrencies",
    metavar="N[,N...]",
    multiple=True,
    help="Keep this many requests open; several levels run one after the other.  [default: 1,8,32]",
)
@click.option(
    "--request-rate",
    "rates",
    metavar="N[,N...]",
    multiple=True,
    help="Instead, send this many requests a second, at random times and whether or not the server keeps up.",
)
@click.option(
    "--requests",
    metavar="N",
    type=click.IntRange(1, _MAX_REQUESTS),
    help="For each level.  [default: for each turn, 4 times its concurrency or 20 times its rate, and at least 16]",
)
@click.option(
    "--prompt", metavar="TOKENS", type=click.IntRange(1), default=512, show_default=True, help="Each prompt's length."
)
@click.option(
    "--new-tokens", metavar="N", type=click.IntRange(1), default=128, show_default=True, help="Each reply's length."
)
@click.option(
    "--shared-prefix",
    metavar="TOKENS",
    type=click.IntRange(0),
    default=0,
    help="Put a text of this length, which requests share, before each prompt.",
)
@click.option("--prefixes", metavar="N", type=click.IntRange(1), help="How many such texts there are.  [default: 1]")
@click.option(
    "--turns",
    metavar="N",
    type=click.IntRange(1, 1000),
    default=1,
    help="Hold conversations of this many requests, each with all the prompts and replies before it.",
)
@click.option(
    "--trace",
    "trace_file",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Replay a trace in Mooncake's form at its own times, or with --concurrency in its order.",
)
@click.option("--speed", metavar="X", type=float, default=1.0, help="Replay the trace this many times as fast.")
@click.option("--scale", metavar="X", type=float, default=1.0, help="Multiply the trace's lengths by this.")
@click.option("--chat", is_flag=True, help="Use /v1/chat/completions instead of /v1/completions.")
@click.option("--token-ids", is_flag=True, help="Send prompts as token ids, so that no tokenizer is timed.")
@click.option("--model", metavar="NAME", help="[default: the one that /v1/models lists]")
@click.option("--api-key", metavar="KEY", envvar="OPENAI_API_KEY", default="", help="[default: $OPENAI_API_KEY]")
@click.option("--seed", type=int, help="Of the prompts.  [default: a new one, so that no earlier run has cached them]")
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 86400),
    default=300,
    show_default=True,
    help="A request that takes longer has failed.",
)
@output_options
def serve(
    url: str,
    concurrencies: tuple[str, ...],
    rates: tuple[str, ...],
    requests: int | None,
    prompt: int,
    new_tokens: int,
    shared_prefix: int,
    prefixes: int | None,
    turns: int,
    trace_file: Path | None,
    speed: float,
    scale: float,
    chat: bool,
    token_ids: bool,
    model: str | None,
    api_key: str,
    seed: int | None,
    timeout: int,
    outputs: Outputs,
) -> None:
    """Load an OpenAI-compatible server, and report its throughput and latency.

    URL is the server's, such as http://127.0.0.1:30000. The exit status is 1 if any request fails.
    """
    from muster.bench.serve.client import parse_target
    from muster.bench.serve.load import Load, measure
    from muster.bench.serve.requests import Shape

    target, trace = parse_target(url, chat), None
    _refuse(["token_ids"] if target.chat else [], "needs /v1/completions, as a chat is text")
    if trace_file is None:
        _refuse(["speed", "scale"], "needs --trace")
        levels = _paces(concurrencies, rates, requests, turns)
        if prefixes and not shared_prefix:
            raise ConfigError("--prefixes needs their length: add --shared-prefix TOKENS")
        tokens = max(levels.values()) * (shared_prefix + prompt + new_tokens)
    else:
        _refuse(
            ["rates", "prompt", "new_tokens", "shared_prefix", "prefixes", "turns"], "and --trace exclude each other"
        )
        _refuse(["speed"] if concurrencies else [], "and --concurrency exclude each other")
        trace = _trace(trace_file, requests, speed, scale)
        levels = _trace_paces(trace, concurrencies)
        largest = max(trace.entries, key=lambda entry: entry.input_length + entry.output_length)
        prompt, new_tokens = trace.scaled(largest.input_length), trace.scaled(largest.output_length)
        tokens = prompt + sum(trace.scaled(entry.output_length) for entry in trace.entries)  # prompts are not kept
    if tokens > _MAX_TOKENS:
        raise ConfigError(f"a level may have {_MAX_TOKENS:,} tokens, not {tokens:,}; lower --requests or the lengths")
    seed = secrets.randbelow(10**9) if seed is None else seed
    shape = Shape(
        prompt_tokens=prompt,
        new_tokens=new_tokens,
        shared_tokens=shared_prefix,
        prefixes=prefixes or 1,
        turns=turns,
        as_ids=token_ids,
        if_too_long=" (that is the trace's largest request; --scale shrinks them all)" if trace else "",
    )
    load = Load(paces=levels, shape=shape, seed=seed, trace=trace)
    report = asyncio.run(measure(target, api_key.strip(), model, load, timeout))
    outputs.publish(report, print_tables, plot)
    if failed := sum(level["failed"] for level in report["levels"]):
        raise DeploymentError(f"{failed} of {sum(levels.values())} requests failed; the figures are of the others")


def _refuse(names: list[str], why: str) -> None:
    """Any of these parameters that was given."""
    context = click.get_current_context()
    for parameter in context.command.params:
        if parameter.name in names and context.get_parameter_source(parameter.name) is ParameterSource.COMMANDLINE:
            raise ConfigError(f"{parameter.opts[0]} {why}")


def _trace(file: Path, requests: int | None, speed: float, scale: float) -> Trace:
    for flag, value, least, most in (("--speed", speed, 0.001, 1_000_000), ("--scale", scale, 0.01, 16)):
        if not least <= value <= most:
            raise ConfigError(f"{flag} takes a number from {least} to {most:,}, not {value:g}")
    entries = read_entries(file, requests or _MAX_REQUESTS + 1)
    if len(entries) > _MAX_REQUESTS:
        raise ConfigError(f"{file} has over {_MAX_REQUESTS:,} requests; take its first with --requests")
    return Trace(file.name, entries, speed, scale)


def _trace_paces(trace: Trace, concurrencies: tuple[str, ...]) -> dict[Pace, int]:
    """At its own times, its one level has its mean rate."""
    count, span_ms = len(trace.entries), trace.entries[-1].timestamp - trace.entries[0].timestamp
    if concurrencies:
        levels = _levels(concurrencies)
        if count < levels[-1]:
            raise ConfigError(
                f"{counted(count, 'request')} of the trace cannot keep {levels[-1]} open at once; lower --concurrency"
            )
        return {Pace(level): count for level in levels}
    if not span_ms:
        return {Pace(min(count, MOST_OPEN)): count}
    return {Pace(rate=float(f"{1000 * count * trace.speed / span_ms:.3g}")): count}


def _paces(concurrencies: tuple[str, ...], rates: tuple[str, ...], requests: int | None, turns: int) -> dict[Pace, int]:
    """In rising order, each with its number of requests."""
    if rates and concurrencies:
        raise ConfigError("--request-rate and --concurrency exclude each other")
    if rates:
        paces = _numbers("--request-rate", rates, r"[0-9]{0,9}\.?[0-9]{1,9}", 0.01, _MAX_RATE, "0.5,2,8")
        return {Pace(rate=rate): requests or turns * max(16, round(_RATE_S * rate)) for rate in paces}
    levels = _levels(concurrencies or ("1,8,32",))
    if requests is not None and math.ceil(requests / turns) < levels[-1]:
        within = f" in {turns} turns" if turns > 1 else ""
        raise ConfigError(f"--requests {requests}{within} cannot keep {levels[-1]} open at once; lower --concurrency")
    return {Pace(level): requests or turns * max(16, 4 * level) for level in levels}


def _levels(concurrencies: tuple[str, ...]) -> list[int]:
    return list(map(int, _numbers("--concurrency", concurrencies, "[0-9]{1,9}", 1, MOST_OPEN, "1,8,32")))


def _numbers(flag: str, given: tuple[str, ...], pattern: str, least: float, most: int, example: str) -> list[float]:
    words = [word.strip() for word in ",".join(given).split(",")]
    for word in words:
        if not re.fullmatch(pattern, word) or not least <= float(word) <= most:
            raise ConfigError(f"{flag} takes numbers from {least} to {most}, as in {example}, not {word!r}")
    return sorted(set(map(float, words)))
