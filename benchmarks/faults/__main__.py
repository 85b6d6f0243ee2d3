"""`python -m benchmarks.faults`."""

import contextlib
import statistics
import time
from typing import TYPE_CHECKING

import click
import msgspec
from msgspec.structs import replace
from rich import box
from rich.table import Table

from muster.configs.engine import EngineSettings
from muster.configs.health import HealthSettings
from muster.configs.layout import Layout
from muster.configs.model import ModelSettings
from muster.configs.settings import Settings
from muster.configs.wording import counted, in_units
from muster.launcher.cli.main import main
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.terminal import err, out
from muster.protocol.status import Status
from muster.system.signals import stop_signals

if TYPE_CHECKING:
    from benchmarks.faults.changes import Change
    from benchmarks.faults.events import Injection, Target
    from benchmarks.faults.round import Outcome

_TARGETS = ("rank", "controller", "agent", "front")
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
@click.option("--changes", type=click.IntRange(0), help="Changes between them; a quarter as many by default.")
@click.option(
    "--target",
    "targets",
    type=click.Choice(_TARGETS),
    multiple=True,
    default=_TARGETS,
    help="A kind of process to kill and freeze; all by default. Only one that is spared can show a leak of its own.",
)
@click.option("--fronts", type=click.IntRange(1, 16), default=2, show_default=True, help="Processes that serve HTTP.")
@click.option("--clients", type=click.IntRange(1, 256), default=4, show_default=True, help="Streams open at once.")
@click.option(
    "--calm",
    type=click.FloatRange(1.1),
    default=10,
    show_default=True,
    help="The seconds before a first fault, and after a rank's; new spare processes need about 8.",
)
@click.option("--seed", type=int, default=0, show_default=True, help="Picks the prompts and the victims.")
@click.option(
    "--simulated-ranks",
    type=click.IntRange(1, 8192),
    metavar="N",
    help="Instead, measure what the heartbeats of N ranks cost the controller.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def faults(
    settings: Settings,
    count: int,
    changes: int | None,
    targets: tuple["Target", ...],
    fronts: int,
    clients: int,
    calm: float,
    seed: int,
    simulated_ranks: int | None,
    as_json: bool,
) -> int:
    """Kill and freeze a deployment's processes, and change it, under streaming clients that check every token.

    It starts a detached deployment of its own on this machine, and stops it. Exits with 1 if a request is lost whose
    own front was not killed, a token is wrong, the wrong rank is named, a change goes wrong, a replica restarts without
    cause, or processes, descriptors or memory grow.
    """
    if simulated_ranks is not None:
        return _watch_simulated(simulated_ranks, as_json)
    from benchmarks.faults.round import run_round
    from muster.launcher.api.deployment import start
    from muster.launcher.cli.progress import StartProgress

    settings = replace(
        settings,
        cluster=replace(settings.cluster, detach=True),
        health=replace(settings.health, max_restarts=2 * count),  # a false alarm is counted, not fatal
        server=replace(settings.server, fronts=fronts),
    )
    changes = count // 4 if changes is None else changes
    with stop_signals(), contextlib.ExitStack() as closers:
        with StartProgress() as progress:
            sightings = []  # of ranks that start

            def on_progress(status: Status) -> None:
                sightings.extend([time.monotonic()] if status.ranks else [])
                progress(status)

            deployment = start(settings, on_progress=on_progress)
            closers.callback(deployment.stop)
        outcome = run_round(
            deployment,
            settings,
            faults=count,
            changes=changes,
            targets=targets,
            clients=clients,
            seed=seed,
            calm_s=calm,
            on_event=_tell,
        )
    outcome = replace(outcome, first_start_s=round(sightings[-1] - sightings[0], 3))
    if as_json:
        click.echo(msgspec.json.encode(outcome))
    else:
        _report(outcome)
    for loss in outcome.losses:
        err.print(f"A request was lost: {loss}")
    if outcome.failures:
        err.print(f"failed: {', '.join(outcome.failures)}; see `muster logs {deployment.name}`")
    return 1 if outcome.failures else 0


def _tell(number: int, event: "Injection | Change") -> None:
    from benchmarks.faults.changes import Change

    head = f"Event {number}, overlapping" if event.overlapped else f"Event {number}"
    if isinstance(event, Change):
        err.print(f"{head}: {event.kind}; {event.problem or 'as it must be'} after {event.seconds:.2f} s")
        return
    victim = f"the {event.target}" if event.rank is None else f"rank {event.rank}"
    err.print(
        f"{head}: {event.action} {victim}; {'noticed' if event.named_rightly else 'misnamed'} after "
        f"{event.detection_s:.2f} s, back {event.recovery_s:.2f} s later"
    )


def _report(outcome: "Outcome") -> None:
    def spread(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.2f} s / {max(seconds):.2f} s"

    def named(fault: "Injection") -> str:
        name = f"{fault.target}: {fault.action}"
        return f"{name}, no spare" if fault.target == "rank" and not fault.had_spare else name

    times = Table("event", "count", "noticed: median / worst", "then over: median / worst", box=box.SIMPLE_HEAD)
    for name in sorted(set(map(named, outcome.injections))):
        done = [each for each in outcome.injections if named(each) == name]
        columns = spread([each.detection_s for each in done]), spread([each.recovery_s for each in done])
        times.add_row(name, str(len(done)), *columns)
    for kind in sorted({each.kind for each in outcome.changes}):
        seconds = [each.seconds for each in outcome.changes if each.kind == kind]
        times.add_row(kind, str(len(seconds)), "", spread(seconds))
    use = Table("", "processes", "descriptors", "memory, ranks aside", box=box.SIMPLE_HEAD)
    for label, each in (("after the first event", outcome.before), ("after the last", outcome.after)):
        use.add_row(label, str(each.processes), str(each.descriptors), in_units(each.memory_bytes))
    out.print(times, use)
    overlapped = sum(each.overlapped for each in outcome.injections)
    out.print(f"The ranks' first start took {outcome.first_start_s:.2f} s. {counted(overlapped, 'fault')} overlapped.")
    out.print(
        f"{counted(outcome.requests, 'request')}, {outcome.interrupted:,} of them open during an event: "
        f"{outcome.cut:,} cut with their own front, {outcome.lost:,} lost. "
        f"{counted(outcome.tokens, 'token')}: {outcome.wrong_tokens:,} wrong."
    )


def _watch_simulated(ranks: int, as_json: bool) -> int:
    from benchmarks.faults.scale import measure_watching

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


if __name__ == "__main__":
    main(faults, "python -m benchmarks.faults")
