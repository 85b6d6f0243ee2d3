"""The serving benchmark's results, as tables and as a plot."""

from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

from rich import box
from rich.table import Table

from muster.launcher.cli.terminal import out

MOST_OPEN = 4096

_Measure = Literal["first_token_ms", "between_tokens_ms", "latency_ms"]
_MEASURES: dict[_Measure, str] = {
    "first_token_ms": "first token",
    "between_tokens_ms": "between tokens",
    "latency_ms": "whole reply",
}
_PERCENTILES: tuple[Literal["p50", "p90", "p99"], ...] = ("p50", "p90", "p99")


class Pace(NamedTuple):
    """One of the two is set."""

    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.rate:g} a second" if self.rate else f"{self.concurrency} at once"


class Latency(TypedDict):
    mean: float
    p50: float
    p90: float
    p99: float


class Failure(TypedDict):
    reason: str
    count: int


class Level(TypedDict):
    """Tokens, rates and latencies are those of the requests that succeeded. `duration_s` covers them all."""

    concurrency: int  # with a rate, the most that were open
    request_rate: float | None
    requests: int
    failed: int
    duration_s: float
    prompt_tokens: int | None
    cached_tokens: int | None  # of those, by the server's word
    output_tokens: int
    requests_per_s: float
    prompt_tokens_per_s: float | None
    output_tokens_per_s: float
    first_token_ms: Latency | None
    between_tokens_ms: Latency | None
    latency_ms: Latency | None
    failures: list[Failure]


class Replayed(TypedDict):
    name: str
    speed: float
    scale: float


class Report(TypedDict):
    schema: int
    muster: str
    url: str
    model: str
    prompt_tokens: int  # this and the next five as asked for
    new_tokens: int
    shared_prefix_tokens: int
    prefixes: int
    turns: int
    seed: int
    trace: Replayed | None  # with one, the lengths above are those of its largest request
    levels: list[Level]
    warnings: list[str]


def print_tables(report: Report) -> None:
    unit = _unit(report)
    rates = _table(unit, "requests", "failed", "requests/s", "prompt tokens/s", "cached", "output tokens/s")
    times = _table(unit, "milliseconds", "mean", *_PERCENTILES)
    times.columns[1].justify = "left"
    for level in report["levels"]:
        cached, prompts = level["cached_tokens"], level["prompt_tokens"]
        rates.add_row(
            *map(str, (_amount(level), level["requests"], level["failed"])),
            *map(_figure, (level["requests_per_s"], level["prompt_tokens_per_s"])),
            f"{cached / prompts:.0%}" if cached is not None and prompts else "-",
            _figure(level["output_tokens_per_s"]),
            style="red" if level["failed"] else None,
        )
        for place, (key, name) in enumerate(_MEASURES.items()):
            latency = level[key]
            values = [latency["mean"], *(latency[p] for p in _PERCENTILES)] if latency else [None] * 4
            times.add_row("" if place else _amount(level), name, *map(_figure, values))
    out.print(f"{report['model']} at {report['url']}\n{_load(report)}, seed {report['seed']}\n", soft_wrap=True)
    out.print(rates, "", times)
    remarks = [
        f"At {_amount(level)} {unit}, {failure['count']} of {level['requests']} failed: {failure['reason']}"
        for level in report["levels"]
        for failure in level["failures"]
    ]
    if remarks := remarks + report["warnings"]:
        out.print("\n" + "\n".join(remarks), soft_wrap=True)


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    levels = report["levels"]
    places = range(len(levels))
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    figure.suptitle(f"{report['model'][-80:]}\n{_load(report)}", parse_math=False)
    rates, *others = panels = figure.subplots(2, 2).flatten()
    colors = ["#c53030" if level["failed"] else "#2b6cb0" for level in levels]
    bars = rates.bar(places, [level["output_tokens_per_s"] for level in levels], 0.6, color=colors)
    rates.bar_label(bars, [_figure(level["output_tokens_per_s"]) for level in levels], fontsize=9)
    rates.set_title("Output tokens a second")
    for axes, (key, name) in zip(others, _MEASURES.items(), strict=True):
        for percentile, color, marker in zip(_PERCENTILES, ("#2b6cb0", "#d9822b", "#718096"), "os^", strict=True):
            values = [latency[percentile] if (latency := level[key]) else float("nan") for level in levels]
            axes.plot(places, values, marker=marker, color=color, label=percentile)
        axes.set_title(f"{name.capitalize()}, ms")
        axes.legend(fontsize=9, reverse=True)
    ticks = [_amount(each) + (f"\n{each['failed']} failed" if each["failed"] else "") for each in levels]
    for axes in panels:
        axes.set_xticks(places, ticks)
        axes.set(xlabel=f"requests {_unit(report)}", xlim=(-0.5, len(levels) - 0.5), axisbelow=True)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
        axes.grid(axis="y", alpha=0.3)
    figure.savefig(path, dpi=110)


def _load(report: Report) -> str:
    if trace := report["trace"]:
        return f"{trace['name']}, at {trace['scale']:g} times its lengths"
    text = f"{report['prompt_tokens']} tokens in and {report['new_tokens']} out"
    if report["turns"] > 1:
        text = f"{report['turns']} turns of {text}"
    if shared := report["shared_prefix_tokens"]:
        which = f"one of {report['prefixes']} prefixes" if report["prefixes"] > 1 else "a shared prefix"
        text += f", after {which} of {shared}"
    return text


def _unit(report: Report) -> str:
    return "a second" if report["levels"][0]["request_rate"] else "at once"


def _amount(level: Level) -> str:
    return f"{level['request_rate'] or level['concurrency']:g}"


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{2 if value < 10 else 1 if value < 1000 else 0}f}"
