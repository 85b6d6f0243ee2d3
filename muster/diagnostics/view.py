"""Reports on a terminal. The findings come last, where the eye is when the command ends."""

import socket
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from muster.configs.wording import listed
from muster.diagnostics.check import TIMEOUT_S, build_report
from muster.diagnostics.examine import examine
from muster.diagnostics.facts import GPU_MODELS, UNKNOWN, facts
from muster.diagnostics.report import Report
from muster.diagnostics.tables import TextTable, passed_checks, printable, remarks, tables, verdict

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}
_SUMMARY_PARTS = ("system", "limits", "software", "nvidia")  # none of them imports torch


def render_report(report: Report) -> RenderableType:
    heading = Text("Findings", "bold")
    ending = Text(printable(verdict(report)), "bold green" if report.ok else "bold red")
    return Group(render_tables(tables(report)), heading, _indented(_findings(report)), Text(), ending)


def render_tables(all_tables: Sequence[TextTable]) -> RenderableType:
    def parts() -> Iterator[RenderableType]:
        for table in all_tables:
            yield from (Text(table.title, "bold"), _indented(_draw(table)), Text())

    return Group(*parts())


def summary() -> RenderableType:
    """A few lines on this machine, in a fraction of a second."""
    report = build_report([examine(socket.gethostname(), TIMEOUT_S, _SUMMARY_PARTS)])
    known = {label: value for (_, label), value in facts(report.nodes[0]).items()}
    shown = ["Python", "torch", "ray", *(known.keys() & {"transformers"})]  # other engines and trainers use that
    versions = ", ".join(f"{name} {known.get(name, UNKNOWN)}" for name in shown)
    driver = f"; driver {known['driver']}" if report.nodes[0].gpus else ""
    lines = [
        known.get("OS", UNKNOWN),
        f"{known.get('CPU', UNKNOWN)}, {known.get('memory', UNKNOWN)}",
        f"GPUs: {known.get(GPU_MODELS[1], UNKNOWN)}{driver}",
        versions,
        f"{verdict(report)} `muster check-env` gives the whole report.",
    ]
    return Text(printable("\n".join(lines)))


def _indented(table: Table) -> RenderableType:
    return Padding(table, (0, 0, 0, 2), expand=False)


def _draw(table: TextTable) -> Table:
    if table.title.startswith("Packages"):  # many short rows
        table = table._replace(rows=_flowed(table.rows))
    drawn = Table(box=None, show_header=table.header is not None, header_style="dim", pad_edge=False)
    for number in range(len(table.rows[0])):
        label = table.header is None and number == 0 and len(table.rows[0]) > 1
        drawn.add_column(table.header[number] if table.header else "", overflow="fold", style="dim" if label else "")
    for number, row in enumerate(table.rows):
        drawn.add_row(*(Text(printable(cell)) for cell in row), style="yellow" if number in table.marked else None)
    return drawn


def _flowed(rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """One paragraph, with a line of its own for each entry that has more to say than a version."""
    brief = [f"{name}=={value}" for name, value in rows if " " not in value]
    missing = [name for name, value in rows if value == "not installed"]
    lines = [f"{name} {value}" for name, value in rows if " " in value and name not in missing]
    return [
        (line,)
        for line in (*lines, "  ".join(brief), f"not installed: {', '.join(missing)}" if missing else "")
        if line
    ]


def _findings(report: Report) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    if passed := passed_checks(report.findings):
        table.add_row(Text("ok", _STYLES["ok"]), Text(printable(", ".join(passed))))
    for level in ("warning", "error"):
        for remark in remarks([finding for finding in report.findings if finding.level == level]):
            where = f"{listed(remark.nodes, 8)}: " if remark.nodes and len(report.nodes) > 1 else ""
            text = Text.assemble((printable(where), "bold"), printable(remark.message))
            text += Text.assemble(("\nfix: ", "cyan"), printable(remark.fix or ""))
            table.add_row(Text(level, _STYLES[level]), text)
    return table
