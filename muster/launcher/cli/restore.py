"""`muster restore`."""

import contextlib

import click

from muster.errors import ConfigError, MusterError
from muster.launcher.cli.manage import jobs_url
from muster.launcher.cli.progress import ChangeProgress
from muster.launcher.cli.terminal import err
from muster.system.printable import printable


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--address", metavar="HOST:PORT", help="The Ray cluster, if it is no longer where each one's was.")
@click.option("--no-wait", is_flag=True, help="Return once each has begun to start.")
def restore(names: tuple[str, ...], address: str | None, no_wait: bool) -> int:
    """Start the detached deployments again that were wanted when this machine went down.

    Each keeps its revisions, weights, log and drained nodes. Its API key comes from MUSTER_API_KEY_<NAME>, or from
    MUSTER_API_KEY if that is the key that it had.
    """
    from muster.launcher.api import restore as api

    if address and jobs_url(address):
        raise ConfigError("restore needs the Ray cluster's own address, such as HOST:6379, on one of its nodes")
    if not (records := api.left_down(names)):
        err.print("Nothing to restore.")
    failed, clients, progress = False, [], ChangeProgress()
    with contextlib.ExitStack() as closers:
        for record in records:
            try:
                clients.append(closers.enter_context(contextlib.closing(api.restore(record, address))))
            except api.NotDown as news:
                err.print(printable(f"{record.name} {news}."), soft_wrap=True)
            except MusterError as error:
                failed = True
                click.echo(printable(f"error: {record.name}: {error}"), err=True)
        for client in [] if no_wait else clients:
            try:
                status = api.await_restored(client, progress)
            except MusterError as error:
                failed = True
                click.echo(printable(f"error: {error}"), err=True)
            else:
                why = "" if status.detail == status.state else f": {status.detail}"
                where = f" at {client.record.url}" if client.record.url else ""
                err.print(printable(f"{status.name} is {status.state}{where}{why}"), soft_wrap=True)
    return int(failed)
