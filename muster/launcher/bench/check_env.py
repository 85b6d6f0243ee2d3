"""`muster bench check-env`: the local report beside torch's own, and what the preflight adds to a launch."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping

import click

from muster.configs.wording import counted
from muster.errors import DeploymentError
from muster.launcher.cli.terminal import err, out
from muster.launcher.diagnostics.preflight import ACTIVITY
from muster.launcher.processes import with_muster

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MUSTER = [sys.executable, "-m", "muster"]
_OURS, _TORCHS = "muster check-env", "python -m torch.utils.collect_env"
_CHECKED, _SKIPPED, _ITSELF = "launch", "launch --skip-preflight", "the preflight within that launch"
_RUN_S = 600


@click.command("check-env", context_settings={"ignore_unknown_options": True})
@click.option("--repeats", type=click.IntRange(1, 100), default=5, show_default=True, help="The median is reported.")
@click.option("--model", default=_MODEL, show_default=True, help="The model to launch.")
@click.option("--no-launch", is_flag=True, help="Time the report alone.")
@click.option("--json", "as_json", is_flag=True, help="Print every time as JSON.")
@click.argument("launch_flags", nargs=-1, type=click.UNPROCESSED)
def check_env(repeats: int, model: str, no_launch: bool, as_json: bool, launch_flags: tuple[str, ...]) -> None:
    """Time the report beside torch's collect_env, and a launch with and without the preflight.

    Other flags, such as --tp 2, go to the launches.
    """
    times: dict[str, list[float]] = {}
    reports = {
        _OURS: lambda: _time_report([*_MUSTER, "check-env", "--address", "local"], "Findings"),
        _TORCHS: lambda: _time_report([sys.executable, "-m", "torch.utils.collect_env"], "PyTorch version"),
    }
    times |= _take_turns(reports, repeats)
    ratios = {"report": _median_ratio(times, _OURS, _TORCHS)}
    if not no_launch:
        command, own = [*_MUSTER, "launch", model, "--port", "0", *launch_flags], []

        def checked() -> float:
            total_s, preflight_s = _time_launch(command)
            if not preflight_s:
                raise DeploymentError("the launch made no preflight; leave out --skip-preflight")
            own.append(preflight_s)
            return total_s

        launches = {_CHECKED: checked, _SKIPPED: lambda: _time_launch([*command, "--skip-preflight"])[0]}
        times |= _take_turns(launches, repeats) | {_ITSELF: own[1:]}
        ratios |= {
            "launch": _median_ratio(times, _CHECKED, _SKIPPED),
            "preflight": _median_ratio(times, _ITSELF, _SKIPPED),
        }

    if as_json:
        click.echo(json.dumps({"schema": 1, "cpus": os.cpu_count(), "seconds": times, "ratios": ratios}))
        return
    for name, seconds in times.items():
        out.print(f"{name:<36}{statistics.median(seconds):6.2f} s   ({min(seconds):.2f} to {max(seconds):.2f})")
    out.print(f"The report takes {ratios['report']:.2f} times as long as collect_env.")
    if not no_launch:
        out.print(f"The preflight takes {ratios['preflight']:.1%} of a launch.")
        out.print(f"With it and without, whole launches differ by {ratios['launch'] - 1:+.1%}.")
    out.print(f"{counted(repeats, 'turn')}; {counted(os.cpu_count() or 1, 'core')}, load {os.getloadavg()[0]:.1f}")


def _take_turns(contenders: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """Each goes first in every other turn. A first turn warms the caches and does not count."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(repeats + 1):
        for name in reversed(times) if turn % 2 else times:
            times[name].append(contenders[name]())
            err.print(f"{name}: {times[name][-1]:.2f} s")
    return {name: seconds[1:] for name, seconds in times.items()}


def _median_ratio(times: Mapping[str, list[float]], one: str, other: str) -> float:
    return statistics.median(times[one]) / statistics.median(times[other])


def _time_report(command: list[str], sign_of_a_report: str) -> float:
    began = time.monotonic()
    done = subprocess.run(command, env=with_muster(), capture_output=True, errors="replace", timeout=_RUN_S)
    if sign_of_a_report not in done.stdout:
        raise DeploymentError(f"{' '.join(command[1:])} gave no report:\n{done.stderr[-2000:]}")
    return time.monotonic() - began


def _time_launch(command: list[str]) -> tuple[float, float]:
    """The seconds until it serves, and those of them that it spends in the preflight."""
    lines = [(time.monotonic(), "")]
    with subprocess.Popen(
        command, env=with_muster(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        deadline = threading.Timer(_RUN_S, process.terminate)
        deadline.start()
        try:
            for line in process.stdout or ():
                lines.append((time.monotonic(), line))
                if line.startswith("Serving "):
                    break
            else:
                raise DeploymentError("the launch failed:\n" + "".join(line for _, line in lines[-15:]))
        finally:
            deadline.cancel()
            process.terminate()
            process.communicate(timeout=_RUN_S)
    steps = [(at, line) for at, line in lines if line.startswith("[")]  # a line for each step of the start
    preflight_s = sum(end - start for (start, line), (end, _) in itertools.pairwise(steps) if ACTIVITY in line)
    return lines[-1][0] - lines[0][0], preflight_s
