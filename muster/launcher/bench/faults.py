"""`muster bench faults`."""

import logging
import statistics
from typing import TYPE_CHECKING

import click
import msgspec
from rich import box
from rich.table import Table

from muster.configs.engine import EngineSettings
from muster.configs.health import HealthSettings
from muster.configs.layout import Layout
from muster.configs.model import ModelSettings
from muster.configs.settings import Settings
from muster.configs.wording import counted, in_units
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.terminal import err, out, show_log
from muster.launcher.signals import stop_signals

if TYPE_CHECKING:
    from muster.launcher.bench.faults_round import Injection, Outcome

_DEFAULTS = {
    "model": "demo",
    "dtype": "float32",
    "device": "cpu",
    "tp": 2,
    "max_total_tokens": 4096,
    "address": "local",  # it signals the ranks by their pids, so they must be on this machine
    "port": 0,
}


@click.command()
@setting_options(ModelSettings, Layout, EngineSettings, HealthSettings, leave_out={"max_restarts"}, defaults=_DEFAULTS)
@click.option("--faults", "count", type=click.IntRange(1), default=50, show_default=True, help="How many to cause.")
@click.option("--clients", type=click.IntRange(1, 256), default=4, show_default=True, help="Streams open at once.")
@click.option("--seed", type=int, default=0, show_default=True, help="Picks the prompts and the victims.")
@click.option(
    "--simulated-ranks",
    type=click.IntRange(1, 8192),
    metavar="N",
    help="Instead, measure what the heartbeats of N ranks cost the controller.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def faults(settings: Settings, count: int, clients: int, seed: int, simulated_ranks: int | None, as_json: bool) -> int:
    """Kill and freeze random ranks under streaming clients, and check every token.

    It starts a deployment of its own on this machine. Exits with 1 if a request is lost, a token is wrong, the wrong
    rank is named, a replica restarts without cause, or processes, descriptors or memory grow.
    """
    if simulated_ranks is not None:
        return _watch_simulated(simulated_ranks, as_json)
    from muster.launcher.api.deployment import start
    from muster.launcher.bench.faults_round import run_round
    from muster.launcher.cli.progress import StartProgress

    health = msgspec.structs.replace(settings.health, max_restarts=2 * count)  # a false alarm is counted, not fatal
    settings = msgspec.structs.replace(settings, health=health)
    with stop_signals():
        with StartProgress() as progress:
            deployment = start(settings, on_progress=progress)
        with deployment:
            show_log(logging.CRITICAL)  # each fault's report would bury the bench's own lines
            outcome = run_round(deployment, settings, count, clients, seed, _tell)
    if as_json:
        click.echo(msgspec.json.encode(outcome))
    else:
        _report(outcome)
    if outcome.failures:
        err.print(f"failed: {', '.join(outcome.failures)}; see `muster logs {deployment.name}`")
    return 1 if outcome.failures else 0


def _tell(number: int, injection: "Injection") -> None:
    err.print(
        f"Fault {number}: {injection.action} rank {injection.rank}; named after {injection.detection_s:.2f} s, "
        f"serving {injection.recovery_s:.2f} s later"
    )


def _report(outcome: "Outcome") -> None:
    def spread(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.2f} s / {max(seconds):.2f} s"

    times = Table("fault", "count", "named: median / worst", "serving again: median / worst", box=box.SIMPLE_HEAD)
    for action in ("kill", "freeze"):
        if done := [each for each in outcome.injections if each.action == action]:
            columns = spread([each.detection_s for each in done]), spread([each.recovery_s for each in done])
            times.add_row(action, str(len(done)), *columns)
    use = Table("", "processes", "descriptors", "memory, ranks aside", box=box.SIMPLE_HEAD)
    for label, each in (("after the first fault", outcome.before), ("after the last", outcome.after)):
        use.add_row(label, str(each.processes), str(each.descriptors), in_units(each.memory_bytes))
    out.print(times, use)
    slowest_s = max(each.recovery_s for each in outcome.injections)
    out.print(f"The ranks' first start took {outcome.first_start_s:.2f} s, the slowest recovery {slowest_s:.2f} s.")
    out.print(
        f"{counted(outcome.requests, 'request')}, {outcome.interrupted:,} of them open during a fault: "
        f"{outcome.lost:,} lost. {counted(outcome.tokens, 'token')}: {outcome.wrong_tokens:,} wrong."
    )


def _watch_simulated(ranks: int, as_json: bool) -> int:
    from muster.launcher.bench.faults_scale import measure_watching

    with stop_signals():
        cost = measure_watching(ranks)
    if as_json:
        click.echo(msgspec.json.encode(cost))
    else:
        out.print(
            f"{counted(cost.ranks, 'rank')} sent {cost.beats_per_s:,.0f} heartbeats a second. The controller used "
            f"{cost.cores:.1%} of a core, and {cost.cores_with_page:.1%} while /status was read once a second."
        )
    return 0
