"""`muster check-env`."""

import json
from pathlib import Path

import click
import msgspec

from muster.configs.cluster import ClusterSettings
from muster.configs.settings import Settings
from muster.diagnostics import check
from muster.diagnostics.markdown import report_markdown, tables_markdown
from muster.diagnostics.report import SCHEMA
from muster.diagnostics.saved import changes_table, compare, read_report
from muster.diagnostics.view import render_report, render_tables
from muster.errors import ConfigError
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.terminal import err, out

_LONGEST_S = 3600


@click.command("check-env")
@setting_options(ClusterSettings, leave_out=set(ClusterSettings.__struct_fields__) - {"address", "nic"})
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

    with err.status("checking"):
        report = check.check_env(settings.cluster, network=network, all_pairs=all_pairs, timeout_s=timeout)
    if as_json:
        _print_json(report)
    elif markdown:
        click.echo(report_markdown(report))
    else:
        out.print(render_report(report))
    return 0 if report.ok else 1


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
