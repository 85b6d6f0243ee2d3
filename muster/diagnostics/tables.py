"""A report as titled tables of plain text, which the terminal and Markdown each draw in their own way."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from muster.configs.wording import counted, in_units, listed
from muster.diagnostics.agreement import by_value
from muster.diagnostics.facts import GPU_MODELS, SECTIONS, absent, facts, location, nic_text
from muster.diagnostics.report import Finding, Gpu, Level, Network, NodeReport, Report

_MOST_ROWS = 16  # of nodes, GPUs or links; beyond it only the notable ones are listed
_ABOUT_GPUS = {"GPUs", "CUDA", "Attention backends"}
_LOCATED = {"Python", "nvcc", "NCCL", "torch"}


class TextTable(NamedTuple):
    title: str
    header: tuple[str, ...] | None  # None for rows of a label and a value
    rows: list[tuple[str, ...]]
    marked: frozenset[int] = frozenset()  # the rows that deserve a look


class Remark(NamedTuple):
    """Findings that differ only in their node."""

    level: Level
    nodes: list[str]
    check: str
    message: str
    fix: str | None


def printable(text: str) -> str:
    """Escapes what could move a terminal's cursor or turn text around. Line breaks stay."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def remarks(findings: Sequence[Finding]) -> list[Remark]:
    nodes: dict[tuple[Level, str, str, str | None], list[str]] = defaultdict(list)
    for finding in findings:
        nodes[finding.level, finding.check, finding.message, finding.fix] += filter(None, [finding.node])
    return [Remark(level, names, check, message, fix) for (level, check, message, fix), names in nodes.items()]


def passed_checks(findings: Sequence[Finding]) -> list[str]:
    """The checks that gave nothing but ok, on any node."""
    troubled = {finding.check for finding in findings if finding.level != "ok"}
    return list(dict.fromkeys(finding.check for finding in findings if finding.check not in troubled))


def verdict(report: Report) -> str:
    problems = [remark for remark in remarks(report.findings) if remark.level != "ok"]
    errors = [remark for remark in problems if remark.level == "error"]
    warnings = counted(len(problems) - len(errors), "warning")
    if not errors:
        return f"Ready: no errors and {warnings} on {counted(len(report.nodes), 'node')}."
    nodes = list(dict.fromkeys(node for remark in errors for node in remark.nodes))
    return f"Not ready: {counted(len(errors), 'error')}{f' (see {listed(nodes)})' if nodes else ''} and {warnings}."


def tables(report: Report) -> list[TextTable]:
    answering = [node for node in report.nodes if "node" not in node.gaps]
    found = [*_fact_tables(answering), _nodes(report.nodes), _gpus(answering)]
    found += _network(report.network) if report.network else ()
    return [table for table in found if table.rows]


def _fact_tables(nodes: Sequence[NodeReport]) -> Iterator[TextTable]:
    """What the nodes share, once, and then only what differs."""
    known = {node.name: facts(node) for node in nodes}
    # A head without GPUs differs in that, and not again in all that follows from it.
    with_gpus = [node for node in nodes if node.gpus or node.nvidia is None] or nodes
    differences: list[tuple[str, ...]] = []
    odd: set[int] = set()
    for section in SECTIONS:
        peers, shared = with_gpus if section in _ABOUT_GPUS else nodes, []
        for label in dict.fromkeys(label for node in peers for where, label in known[node.name] if where == section):
            among = nodes if (section, label) == GPU_MODELS else peers
            groups = by_value(
                {each.name: known[each.name].get((section, label), absent(each, section)) for each in among}
            )
            for number, (value, names) in enumerate(groups):
                place = _common_location([node for node in among if node.name in names], section, label)
                if len(groups) == 1:
                    shared.append((label, value + place if label in _LOCATED else value))
                    continue
                outnumbered = len(names) < len(groups[0][1])
                odd |= {len(differences)} if outnumbered else set()
                who = listed(names, 8) + (" (odd one out)" if outnumbered and len(names) == 1 else "")
                differences.append((f"{section}: {label}" if number == 0 else "", who, value + place))
        where = counted(len(peers), "node" if len(peers) == len(nodes) else "GPU node")
        yield TextTable(f"{section}, on {where}" if len(nodes) > 1 else section, None, [*shared])
    yield TextTable("Differences", ("what", "nodes", "value"), differences, frozenset(odd))


def _common_location(nodes: Sequence[NodeReport], section: str, label: str) -> str:
    path, *others = {location(node, section, label) for node in nodes}
    return f" ({path})" if path and not others else ""


def _nodes(nodes: Sequence[NodeReport]) -> TextTable:
    title = "Nodes"
    if len(nodes) > _MOST_ROWS:
        title = "Nodes with the least memory free (--json lists all)"
        nodes = sorted(nodes, key=lambda node: node.system.available_bytes if node.system else 0)[:_MOST_ROWS]
    rows: list[tuple[str, ...]] = []
    for node in nodes:
        free = [f"memory {in_units(node.system.available_bytes)}"] if node.system else []
        free += [f"/dev/shm {in_units(node.limits.shm_free_bytes)}"] if node.limits else []
        disks = [f"{disk.use} {in_units(disk.free_bytes)}" for disk in node.disks or ()]
        nics = [
            " ".join([nic.name, *nic.addresses[:1]]) + f": {nic_text(nic)}"
            for nic in node.nics or ()
            if nic.up or nic.addresses
        ]
        room = "\n".join(filter(None, [", ".join(free), ", ".join(disks)]))
        rows.append((node.name, "no report" if "node" in node.gaps else room, "\n".join(nics)))
    silent = frozenset(number for number, node in enumerate(nodes) if "node" in node.gaps)
    return TextTable(title, ("node", "free", "NICs"), rows, silent)


def _gpus(nodes: Sequence[NodeReport]) -> TextTable:
    gpus = [(node.name, gpu) for node in nodes for gpu in node.gpus]
    title = "Each GPU"
    if len(gpus) > _MOST_ROWS:
        title, gpus = "GPUs that are in use (--json lists all)", [(name, gpu) for name, gpu in gpus if gpu.users]
    rows: list[tuple[str, ...]] = []
    for name, gpu in gpus:
        users = ", ".join(f"pid {user.pid}" for user in gpu.users) or "none"
        rows.append((name, _gpu_number(gpu), gpu.uuid or gpu.fault or "", _size(gpu.free_bytes), users))
        rows += [("", "MIG", part.uuid or "", _size(part.free_bytes), "") for part in gpu.mig or ()]
    header = ("node", "GPU", "UUID", "free", "users")
    return TextTable(title, header, rows) if len(nodes) > 1 else TextTable(title, header[1:], [row[1:] for row in rows])


def _gpu_number(gpu: Gpu) -> str:
    if gpu.local_index == gpu.index or gpu.mig or gpu.fault:
        return str(gpu.index)
    return f"{gpu.index} ({'hidden' if gpu.local_index is None else f'cuda:{gpu.local_index}'})"


def _size(size: int | None) -> str:
    return "" if size is None else in_units(size)


def _network(network: Network) -> Iterator[TextTable]:
    links = sorted(network.links, key=lambda link: (link.source, link.target))
    title = f"Links, by one TCP stream in {counted(network.link_rounds, 'round')}"
    if len(links) > _MOST_ROWS:
        speeds = [link.gbit_per_s for link in links if link.gbit_per_s is not None] or [0]
        title += f": the worst of {len(links):,}, whose median is {statistics.median(speeds):.3g} Gbit/s"
        links = sorted(links, key=lambda link: link.gbit_per_s or 0)[:_MOST_ROWS]
    rows: list[tuple[str, ...]] = [
        (
            link.source,
            link.target,
            link.error or f"{link.gbit_per_s:.3g} Gbit/s, round trip {link.round_trip_us:,.0f} us",
        )
        for link in links
    ]
    yield TextTable(title, ("from", "to", "result"), rows, frozenset(at for at, link in enumerate(links) if link.error))

    rows = []
    for each in network.collectives:
        speed = "" if each.gbyte_per_s is None else f", {each.gbyte_per_s:.3g} GB/s bus bandwidth"
        over = " ".join([each.backend, *each.transports])
        rows.append((listed(each.nodes), str(each.ranks), over, each.error or f"right sum{speed}"))
    failed = frozenset(at for at, each in enumerate(network.collectives) if each.error)
    yield TextTable("All-reduce", ("nodes", "ranks", "over", "result"), rows, failed)

    by_method: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for timing in network.all_reduce_times:
        by_method[timing.node, timing.method][timing.bytes] = f"{timing.us:.0f}"
    sizes = sorted({timing.bytes for timing in network.all_reduce_times})
    rows = [(*key, *(times.get(size, "") for size in sizes)) for key, times in by_method.items()]
    titles = ("node", "method", *(f"{size >> 10:,} KiB" for size in sizes))
    yield TextTable("All-reduce within a node, in microseconds", titles, rows)

    by_node: dict[str, list[str]] = defaultdict(list)
    for matmul in network.matmuls:
        by_node[matmul.node].append("failed" if matmul.tflops is None else f"{matmul.tflops:.0f}")
    rows = [(node, ", ".join(speeds)) for node, speeds in by_node.items()]
    yield TextTable("Checked matmul, in bfloat16 TFLOP/s on each GPU", None, rows)
