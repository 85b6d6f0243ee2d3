"""`python -m benchmarks.front`."""

import os
from typing import TYPE_CHECKING

import click
import msgspec
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from muster.configs.wording import counted, in_units
from muster.errors import ConfigError
from muster.launcher.cli.main import main
from muster.launcher.cli.terminal import err, out
from muster.system.signals import stop_signals

if TYPE_CHECKING:
    from benchmarks.front.load import Hold, Streaming

_PAUSES_S = (0.001, 0.02)  # a core that has rested is slower at first


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--streams", type=click.IntRange(1, 256), default=80, show_default=True, help="Open at once.")
@click.option("--tokens", type=click.IntRange(50, 50_000), default=500, show_default=True, help="In each stream.")
@click.option("--only", metavar="WORDS", default="", help="Of the hard requests, those with these words in their name.")
@click.option("--relay", is_flag=True, help="Measure a front that relays to another engine instead.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def front(model: str, streams: int, tokens: int, only: str, relay: bool, as_json: bool) -> int:
    """Measure a front's CPU time for a token and for a long turn, and how long the hardest requests hold up others.

    A scripted lead stands in for the ranks, so MODEL gives only its tokenizer and chat template. Exits with 1 if a
    request gets the wrong status or a process is started again.
    """
    from benchmarks.front.cases import CASES
    from benchmarks.front.load import measure_hold, measure_streaming, measure_turns
    from benchmarks.front.rig import scripted_front

    if relay:
        return _relay(streams, tokens, as_json)
    if not (cases := [case for case in CASES if only in case.name]):
        raise ConfigError(f"--only {only} matches none of these: {'; '.join(case.name for case in CASES)}")
    holds = []
    with stop_signals(), scripted_front(model) as subject:
        streaming = [measure_streaming("a lead", subject, streams, tokens)]
        turns = measure_turns(subject)
        for case in cases:
            err.print(f"Sending {case.name}")
            holds.append(measure_hold(subject, case))
    summary = (
        f"A conversation of up to {turns.prompt_tokens:,} tokens: {turns.first_ms:g} ms of CPU for its first request, "
        f"{turns.later_ms:g} ms for each later one"
    )
    _report(streaming, {"turns": turns, "holds": holds}, Group(_holds_table(holds), summary), as_json)
    wrong = [(case, hold) for case, hold in zip(cases, holds, strict=True) if hold.status != case.status]
    for case, hold in wrong:
        err.print(f"failed: {case.name} got a {hold.status}, not a {case.status}")
    return 1 if wrong else 0


def _relay(streams: int, tokens: int, as_json: bool) -> int:
    from benchmarks.front.load import measure_first_token, measure_streaming
    from benchmarks.front.rig import relaying_front

    with stop_signals(), relaying_front() as (subject, engine):
        firsts = [measure_first_token(subject, engine, pause_s) for pause_s in _PAUSES_S]
        streaming = [
            measure_streaming("an engine, untouched", subject, streams, tokens, stop=["a request with state"]),
            measure_streaming("an engine, keeping its ids", subject, streams, tokens),
        ]
    summary = "\n".join(
        f"First token, {each.pause_ms:g} ms after the last request: {each.direct_ms:.2f} ms from the engine, "
        f"{each.relayed_ms:.2f} ms through the front"
        for each in firsts
    )
    _report(streaming, {"first_tokens": firsts}, summary, as_json)
    return 0


def _holds_table(holds: list["Hold"]) -> Table:
    columns = "request", "body", "status", "answer", "took", "other stream", "/health", "memory"
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for hold in holds:
        times = [f"{seconds:.2f} s" for seconds in (hold.seconds, hold.stream_gap_s, hold.health_s)]
        sizes = [in_units(size) for size in (hold.body_bytes, hold.answer_bytes, hold.memory_growth_bytes)]
        table.add_row(hold.request, sizes[0], str(hold.status), sizes[1], *times, f"+{sizes[2]}")
    return table


def _report(streaming: list["Streaming"], results: dict[str, object], shown: RenderableType, as_json: bool) -> None:
    cpus, load = os.cpu_count() or 1, round(os.getloadavg()[0], 1)
    if as_json:
        click.echo(msgspec.json.encode({"schema": 1, "cpus": cpus, "load": load, "streaming": streaming} | results))
        return
    out.print(shown)
    for each in streaming:
        out.print(
            f"{counted(each.streams, 'stream')} from {each.through}: {each.cpu_us_per_token:.1f} microseconds of CPU "
            f"a token, at {each.tokens_per_event:.2f} tokens an event"
        )
    out.print(f"{counted(cpus, 'core')}, load {load}")


if __name__ == "__main__":
    main(front, "python -m benchmarks.front")
