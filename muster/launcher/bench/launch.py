"""`muster bench launch`: the time from the command to the ranks' first all-reduce, beside torchrun's."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import click
from rich import box
from rich.table import Table

from muster.configs.wording import counted
from muster.errors import DeploymentError
from muster.launcher.cli.terminal import err, out

_RUN_S = 300
DONE = "all-reduce done"
PROGRAM = f"""\
import os, torch, torch.distributed as dist
on_gpu = os.environ["BENCH_DEVICE"] == "cuda" and torch.cuda.is_available()
if on_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if on_gpu else "gloo")
total = torch.ones(1, device="cuda" if on_gpu else "cpu")
dist.all_reduce(total)
assert total.item() == dist.get_world_size()
os.write(1, b"{DONE}\\n")
dist.destroy_process_group()
"""


class Contender(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str]


@click.command()
@click.option("--ranks", type=click.IntRange(1, 64), default=4, show_default=True)
@click.option("--repeats", type=click.IntRange(1, 100), default=5, show_default=True, help="The median is reported.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--address", help="The running Ray cluster to use; by default one is started here beforehand.")
@click.option("--json", "as_json", is_flag=True, help="Print every time as JSON.")
def launch(ranks: int, repeats: int, device: str, address: str | None, as_json: bool) -> None:
    """Time ranks to their first all-reduce under torchrun and `muster run`, turn by turn."""
    from muster.launcher.processes import with_muster

    with tempfile.TemporaryDirectory() as folder, _running_cluster(address) as (address, credentials):
        plain = {name: value for name, value in with_muster().items() if name != "RAY_ADDRESS"}
        plain |= {"OMP_NUM_THREADS": "1", "BENCH_DEVICE": device}
        python = [sys.executable, "-c", PROGRAM]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        run = [sys.executable, "-m", "muster", "run", f"--dp={ranks}", f"--device={device}", f"--log-dir={folder}"]
        run += ["--env=BENCH_DEVICE"]
        joining, joined = [*run, f"--address={address}"], plain | credentials
        contenders = [
            Contender("torchrun", [*torchrun, f"--nproc-per-node={ranks}", "--no-python", *python], plain),
            Contender("muster run, running cluster", [*joining, "--", *python], joined),
            Contender("the same, --skip-preflight", [*joining, "--skip-preflight", "--", *python], joined),
            Contender("muster run, private Ray", [*run, "--", *python], plain),
        ]
        times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        for turn in range(repeats):
            first = turn % len(contenders)  # so that none always follows the same other
            for contender in contenders[first:] + contenders[:first]:
                times[contender.name].append(time_to_all_reduce(contender, ranks))
                err.print(f"{contender.name}: {times[contender.name][-1]:.2f} s")

    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    rows = [
        {"launcher": name, "median_s": medians[name], "ratio": medians[name] / medians["torchrun"], "seconds": seconds}
        for name, seconds in times.items()
    ]
    cpus, load = os.cpu_count() or 1, os.getloadavg()[0]
    if as_json:
        click.echo(json.dumps({"schema": 1, "ranks": ranks, "device": device, "cpus": cpus, "results": rows}))
        return
    table = Table("launcher", "median", "range", "x torchrun", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, seconds in times.items():
        spread = f"{min(seconds):.2f} to {max(seconds):.2f} s"
        table.add_row(name, f"{medians[name]:.2f} s", spread, f"{medians[name] / medians['torchrun']:.2f}")
    out.print(table)
    out.print(
        f"{counted(ranks, 'rank')} on {device}, {counted(repeats, 'turn')}; {counted(cpus, 'core')}, load {load:.1f}"
    )


@contextlib.contextmanager
def _running_cluster(address: str | None) -> Iterator[tuple[str, dict[str, str]]]:
    """Its address, and the variables that it takes to join it."""
    if address is not None:
        yield address, {}
        return
    from muster.launcher.cluster.private import PrivateRay
    from muster.topology.probe import local_node

    with contextlib.closing(PrivateRay(len(local_node().gpus))) as ray:
        yield ray.address(), ray.credentials | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # it is on loopback


def time_to_all_reduce(contender: Contender, ranks: int) -> float:
    """Until the last rank's word of it has reached us. The launcher then gets to finish, off the clock."""
    started, times, lines = time.monotonic(), [], []
    with subprocess.Popen(
        contender.command,
        env=contender.environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        deadline = threading.Timer(_RUN_S, process.terminate)
        deadline.start()
        try:
            for line in process.stdout or ():
                lines.append(line)
                if line.rstrip().endswith(DONE):
                    times.append(time.monotonic() - started)
        except KeyboardInterrupt:
            process.terminate()
            raise
        finally:
            deadline.cancel()
    if process.returncode or len(times) != ranks:
        raise DeploymentError(f"{contender.name} failed with status {process.returncode}:\n{''.join(lines[-15:])}")
    return times[-1]
