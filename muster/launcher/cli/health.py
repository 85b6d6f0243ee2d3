"""`muster health`."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

import click
import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from muster.cluster.history import BREAKER_SHARE, clearing, open_incidents
from muster.configs.cluster import ClusterSettings
from muster.configs.wording import listed, quoted
from muster.diagnostics.check import Target, open_nodes
from muster.diagnostics.health.overview import GpuHealth, NodeHealth, Overview, take_overview
from muster.diagnostics.health.retest import LONGEST_S, retest
from muster.diagnostics.health.signals import fix_for
from muster.diagnostics.reach import InThreads, Reach, ask
from muster.errors import ClusterError, ConfigError, MusterError
from muster.launcher.api.drain import incident_log
from muster.launcher.cli.manage import jobs_url
from muster.launcher.cli.status_view import plain_table, plain_text
from muster.launcher.cli.terminal import err, out
from muster.protocol.health import Incident
from muster.system.printable import printable

_COLOURS = {"ok": "green", "suspect": "yellow", "retired": "red"}
_SHOWN = 20


@click.command()
@click.option("--address", metavar="TEXT", help="The Ray cluster; RAY_ADDRESS by default.")
@click.option("--retest", "tested", metavar="NODE[:GPU]", help="Test what is retired there, and clear what passes.")
@click.option("--clear", "cleared", metavar="NODE[:GPU]", help="Put it back in use without a test.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the whole history.")
def health(address: str | None, tested: str | None, cleared: str | None, as_json: bool) -> None:
    """Show each node's and GPU's state, and what has happened to them."""
    if tested and cleared:
        raise ConfigError("--retest clears what passes, and --clear needs no test; keep one")
    if "" in (tested, cleared):
        raise ConfigError("--retest and --clear take NODE or NODE:GPU, and this one is empty")
    if jobs_url(address):
        raise ConfigError("muster health needs the Ray cluster's own address, such as HOST:6379, on one of its nodes")
    with open_nodes(ClusterSettings(address=address)) as (reach, targets, _):
        if name := tested or cleared:
            _clear(reach, targets, name, tests=tested is not None)
        if as_json:
            click.echo(msgspec.json.encode(look(reach, targets)))
        elif not name:
            out.print(render_overview(look(reach, targets)))


def look(reach: Reach, targets: Mapping[str, Target]) -> Overview:
    drained: frozenset[str] = frozenset()
    if is_cluster := not isinstance(reach, InThreads):
        from muster.cluster.draining import marked_nodes  # imports Ray

        drained = marked_nodes()
    return take_overview(reach, targets, incident_log(of_cluster=is_cluster).read(), drained)


def render_overview(overview: Overview) -> RenderableType:
    table, parts = plain_table("node", "GPU", "state", "why"), list[RenderableType]()
    for node in overview.nodes:
        well = [gpu.gpu for gpu in node.gpus if gpu.state == "ok" and not gpu.readings]
        notes = [node.unread, "drained" if node.drained else None]
        table.add_row(plain_text(node.name), plain_text(", ".join(well) or "-"), *_condition(node, notes))
        for gpu in node.gpus:
            if gpu.state != "ok" or gpu.readings:
                table.add_row("", plain_text(gpu.gpu), *_condition(gpu, [f"now: {each}" for each in gpu.readings]))
    if overview.breaker_is_open:
        share = f"{BREAKER_SHARE:.0%}"
        parts.append(Text(f"The breaker is open: suspects stay in use, since only {share} may be retired.", "red"))
    history = [f"{_date(each.time)}  {each.describe()}" for each in overview.incidents[-_SHOWN:]]
    if len(overview.incidents) > _SHOWN:
        history.insert(0, f"The last {_SHOWN} of {len(overview.incidents):,} incidents; --json has all")
    return Group(*parts, table, Text(), *map(plain_text, history or ["No incident is known."]))


def _condition(part: NodeHealth | GpuHealth, notes: Sequence[str | None]) -> tuple[Text, Text]:
    if cause := part.cause:
        notes = [f"{_date(cause.time)}: it {cause.detail}", *notes, f"fix: {fix_for(cause.signal, cause.gpu)}"]
    return Text(part.state, _COLOURS[part.state]), plain_text("\n".join(filter(None, notes)))


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _clear(reach: Reach, targets: Mapping[str, Target], name: str, *, tests: bool) -> None:
    history = (log := incident_log(of_cluster=not isinstance(reach, InThreads))).read()
    still_open = open_incidents(history)
    if not (named := [each for each in still_open if name in (each.name, each.node, each.uuid)]):
        others = f"; these are: {listed([each.name for each in still_open], 50)}" if still_open else ""
        raise ConfigError(f"{quoted(name)} is neither retired nor suspect{others}")
    failures = []
    for incident in named:
        how = _test(reach, targets, incident) if tests else "no test was made"
        if isinstance(how, MusterError):
            failures.append(printable(f"{incident.name} is not cleared: {how}"))
        else:
            log.add(clearing(history, [incident], f"was cleared: {how}", time.time()))
            err.print(plain_text(f"{incident.name} is cleared: {how}."))
    if failures:
        raise ClusterError("\n".join([*failures, "--clear puts it back without a test"]))


def _test(reach: Reach, targets: Mapping[str, Target], incident: Incident) -> str | MusterError:
    if incident.node not in targets:
        return ClusterError("its node is not here; give --address, or run this on that node")
    with err.status(plain_text(f"testing {incident.name}")):
        return ask(reach, {incident.node: partial(retest, incident)}, LONGEST_S)[incident.node]
