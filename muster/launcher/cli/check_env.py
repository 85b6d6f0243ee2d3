"""`muster check-env`."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import msgspec

from muster.cluster.access import ClusterAccess
from muster.cluster.forming.roster import find_roster
from muster.configs.cluster import ClusterSettings
from muster.configs.layout import Layout
from muster.configs.settings import Settings
from muster.diagnostics import check
from muster.diagnostics.markdown import report_markdown, tables_markdown
from muster.diagnostics.report import SCHEMA
from muster.diagnostics.saved import changes_table, compare, read_report
from muster.diagnostics.view import render_report, render_tables
from muster.errors import ConfigError, MusterError
from muster.launcher.cli.follow import follow
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.terminal import err, out

_LONGEST_S = 3600
_SETTINGS = {"address", "nic", "nnodes", "node_rank", "dist_init_addr", "cluster_timeout"}


@click.command("check-env")
@setting_options(
    ClusterSettings, Layout, leave_out={*ClusterSettings.__struct_fields__, *Layout.__struct_fields__} - _SETTINGS
)
@click.option("--network", is_flag=True, help="Also test the links, an all-reduce, and a matmul on each GPU.")
@click.option("--all-pairs", is_flag=True, help="As --network, but measure every pair of nodes.")
@click.option(
    "--timeout",
    type=float,
    default=check.TIMEOUT_S,
    show_default=True,
    metavar="SECONDS",
    help="How long a node's probes may take.",
)
@click.option("--compare", "saved", nargs=2, metavar="A.json B.json", help="Show what changed between saved reports.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, which --compare reads.")
@click.option("--markdown", is_flag=True, help="Print Markdown, for a bug report.")
def check_env(
    settings: Settings,
    network: bool,
    all_pairs: bool,
    timeout: float,
    saved: tuple[str, str] | None,
    as_json: bool,
    markdown: bool,
) -> int:
    """Report on this machine, or on every node of a cluster, and say what is wrong and how to mend it.

    Under srun, or with --node-rank on each node, the nodes form a cluster and node 0 reports.
    Exits with 1 if any finding is an error. Secrets are masked.
    """
    if as_json and markdown:
        raise ConfigError("--json and --markdown each choose the output; keep one")
    if not 1 <= timeout <= _LONGEST_S:
        raise ConfigError(f"--timeout must be from 1 to {_LONGEST_S} seconds, not {timeout:g}")
    if saved:
        if network or all_pairs or settings.cluster.address:
            raise ConfigError("--compare reads saved reports and checks nothing; leave out --address and --network")
        _show_changes(*map(Path, saved), as_json=as_json, markdown=markdown)
        return 0

    if (status := follow(settings)) is not None:
        return status

    with err.status("checking") as spinner, _formed_if_asked(settings, spinner.update):
        report = check.check_env(settings.cluster, network=network, all_pairs=all_pairs, timeout_s=timeout)
    if as_json:
        _print_json(report)
    elif markdown:
        click.echo(report_markdown(report))
    else:
        out.print(render_report(report))
    return 0 if report.ok else 1


@contextlib.contextmanager
def _formed_if_asked(settings: Settings, announce: Callable[[str], None]) -> Iterator[None]:
    """On node 0 of several, this process is connected to their cluster meanwhile."""
    if find_roster(settings) is None:
        yield
        return
    access = ClusterAccess(settings)
    with contextlib.ExitStack() as closers:
        closers.callback(access.close)
        access.begin()
        status, reason = 1, ""
        try:
            closers.enter_context(access.open(announce, threading.Event()))
            yield
            status = 0
        except MusterError as error:
            status, reason = error.exit_status, str(error)
            raise
        finally:
            access.dismiss(status, reason)


def _show_changes(before: Path, after: Path, *, as_json: bool, markdown: bool) -> None:
    changes = compare(read_report(before), read_report(after))
    if as_json:
        _print_json({"schema": SCHEMA, "changes": changes})
    elif not changes:
        click.echo("Nothing changed.")
    elif markdown:
        click.echo(tables_markdown([changes_table(changes)]))
    else:
        out.print(render_tables([changes_table(changes)]))


def _print_json(document: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(document), indent=2))  # ASCII alone, which no console's code page garbles
