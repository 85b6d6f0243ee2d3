"""`muster status`, `muster logs` and `muster stop`."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import TypeVar

import click
import msgspec
from rich.console import RenderableType

from muster.errors import ConfigError, DeploymentError
from muster.launcher.cli.census import as_recorded, take_census
from muster.launcher.cli.status_view import render_census, render_deployments, render_status
from muster.launcher.cli.terminal import err, out
from muster.launcher.cli.watching import WATCH_S, showing
from muster.launcher.registry.client import Client, choose, open_registry
from muster.protocol.records import Entry, LogLine, Registry, entries
from muster.system.printable import printable

T = TypeVar("T")

force_option = click.option("--force", is_flag=True, help="Go ahead although the deployment is another user's.")


def _names_a_deployment(command: Callable[..., None]) -> Callable[..., None]:
    help = "The Ray cluster that it runs on, or the URL that it was submitted to; RAY_ADDRESS by default."
    return click.argument("name", required=False)(click.option("--address", metavar="TEXT", help=help)(command))


@click.command()
@_names_a_deployment
@click.option("--all", "everything", is_flag=True, help="Show every node, its free GPUs, and every launch and run.")
@click.option("--watch", is_flag=True, help="Show it again every second, until it ends.")
@click.option("--json", "as_json", is_flag=True, help="Print the JSON of /status; with --watch, a line each time.")
def status(name: str | None, address: str | None, everything: bool, watch: bool, as_json: bool) -> None:
    """Show a deployment's state, ranks and recent events.

    Without NAME, shows the only one that runs, or lists them.
    """
    if everything and name is not None:
        raise ConfigError("--all shows every deployment, and so takes no NAME")
    if url := jobs_url(address):
        from muster.launcher.cli.jobs import show_status

        if everything:
            raise ConfigError("--all needs the Ray cluster's own address, such as HOST:6379, on one of its nodes")
        return show_status(url, name, as_json=as_json, watch=watch)
    with open_registry(address) as registry:
        if everything:
            return _show(lambda: take_census(registry), render_census, watch, as_json, lambda: True)
        if name is None and len(running := _running(registry)) > 1 and not watch:
            return _list(running, as_json)
        with _chosen(registry, name) as one:
            return _show(
                one.status, lambda now: render_status(now, one.record.url), watch, as_json, lambda: one.running
            )


@click.command()
@_names_a_deployment
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="Only what this rank printed.")
@click.option("--requests/--no-requests", default=None, help="Only the request log, or all but that.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the deployment ends.")
def logs(name: str | None, address: str | None, rank: int | None, requests: bool | None, follow: bool) -> None:
    """Print what a deployment's controller and ranks have logged, and its requests, also after it has ended.

    Without NAME, takes the only one that runs or, if none does, the last that ran.
    """
    if requests and rank is not None:
        raise ConfigError("--requests and --rank exclude each other: requests are logged by the fronts")
    if url := jobs_url(address):
        from muster.launcher.cli.jobs import show_logs

        if requests:
            raise ConfigError("a job's output has no request log; give the Ray cluster's address, such as HOST:6379")
        return show_logs(url, name, rank=rank, follow=follow)
    with open_registry(address) as registry, _chosen(registry, name, or_last=True) as deployment:
        if rank is not None and (deployment.running or deployment.record.final):
            count = len(deployment.status().ranks)  # 0 until it is planned
            if 0 < count <= rank:
                raise ConfigError(f"--rank {rank}: {deployment.record.name} has ranks 0 to {count - 1}")
        with contextlib.suppress(KeyboardInterrupt):
            for lines in deployment.lines(follow=follow):
                wanted = (line for line in lines if rank in (None, line.rank) and requests in (None, line.request))
                click.echo("".join(map(LogLine.shown, wanted)), nl=False)
    return None


@click.command()
@_names_a_deployment
@force_option
def stop(name: str | None, address: str | None, force: bool) -> None:
    """Let a deployment's open requests finish, end it, and wait until its GPUs are free.

    Without NAME, takes the only one that runs.
    """
    if url := jobs_url(address):
        from muster.launcher.cli.jobs import stop_job

        return stop_job(url, name, force=force)
    with open_registry(address) as registry, _chosen(registry, name, force=force) as deployment:
        was_running = deployment.running or (deployment.record.detached and deployment.record.final is None)
        deployment.stop()
        final = deployment.record.final
        if was_running and final is not None and final.state == "failed":
            raise DeploymentError(f"{final.name} failed before it could stop: {printable(final.detail)}")
        err.print(f"{deployment.record.name} {'is stopped' if was_running else 'had already ended'}.")
    return None


def jobs_url(address: str | None) -> str | None:
    address = address or os.environ.get("RAY_ADDRESS") or ""
    return address if address.startswith(("http://", "https://")) else None


def _running(registry: Registry) -> list[Entry]:
    return [entry for entry in entries(registry) if entry.running]


def _chosen(
    registry: Registry, name: str | None, *, or_last: bool = False, force: bool = False
) -> contextlib.closing[Client]:
    return contextlib.closing(Client(registry, choose(registry, name, or_last=or_last), force=force))


def _list(running: list[Entry], as_json: bool) -> None:
    records = [entry.record for entry in running]
    if as_json:
        click.echo(msgspec.json.encode({"schema": 1, "deployments": list(map(as_recorded, records))}))
    else:
        out.print(render_deployments(records))


def _show(
    look: Callable[[], T],
    render: Callable[[T], RenderableType],
    watch: bool,
    as_json: bool,
    goes_on: Callable[[], bool],
) -> None:
    until_ctrl_c = contextlib.suppress(KeyboardInterrupt) if watch else contextlib.nullcontext()
    with showing(render, watch=watch, as_json=as_json) as show, until_ctrl_c:
        while True:
            show(look())
            if not (watch and goes_on()):
                return
            time.sleep(WATCH_S)
