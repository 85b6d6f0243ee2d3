"""Reports for a bug tracker. Whatever came from a machine is set as code, where no link, tag or mention can form."""

import re
from collections.abc import Sequence

from muster.diagnostics.report import Report
from muster.diagnostics.tables import TextTable, printable, remarks, tables, verdict


def report_markdown(report: Report) -> str:
    lines = ["## muster check-env", "", f"**{_code(verdict(report))}**", ""]
    for remark in remarks(report.findings):
        where = f" on {_code(', '.join(remark.nodes))}" if remark.nodes else ""
        lines.append(f"- **{remark.level}**, {_code(remark.check)}{where}: {_code(remark.message)}")
        lines += [f"  - fix: {_code(remark.fix)}"] if remark.fix else []
    return "\n".join([*lines, "", tables_markdown(tables(report))])


def tables_markdown(all_tables: Sequence[TextTable]) -> str:
    lines = []
    for table in all_tables:
        header = table.header or ("", "")
        lines += [f"### {table.title}", "", _row(header), _row(["---"] * len(header))]
        lines += [_row([_cell(cell) for cell in row]) for row in table.rows]
        lines.append("")
    return "\n".join(lines)


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(text: str) -> str:
    return "<br>".join(_code(line) for line in text.split("\n") if line.strip()).replace("|", "\\|")


def _code(text: str) -> str:
    text = printable(text).replace("\n", " ")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if len(fence) > 1 else ""
    return f"{fence}{space}{text}{space}{fence}"
