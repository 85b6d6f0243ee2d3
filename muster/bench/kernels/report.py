"""The kernel benchmark's results, as tables and as a plot."""

import re
import statistics
from pathlib import Path
from typing import TypedDict

from rich import box
from rich.console import Console
from rich.table import Table

STAGES = ("scores", "top-k", "attention")
PEERS = ("sgl-kernel", "flashinfer")


class Row(TypedDict):
    group: str
    case: str
    floor_us: float  # the bytes that must be read, at the card's measured copy rate
    us: dict[str, dict[str, float]]  # by backend, then by stage or "chain"
    error: float  # of auto's chain, against float32 attention over its selection
    overlap: float | None  # the share of auto's selection that the peers also made


class Report(TypedDict):
    schema: int
    gpu: str
    copy_tb_s: float
    versions: dict[str, str]
    skipped: dict[str, str]  # why a backend is missing
    rows: list[Row]


def speedup(row: Row) -> float | None:
    peer = row["us"].get("sgl-kernel")
    return peer["chain"] / row["us"]["auto"]["chain"] if peer else None


def best_peer_us(row: Row, stage: str) -> float | None:
    return min((row["us"][peer][stage] for peer in PEERS if stage in row["us"].get(peer, {})), default=None)


def print_tables(report: Report) -> None:
    console = Console(width=140, markup=False, highlight=False)
    console.print(f"{report['gpu']}, copying at {report['copy_tb_s']:.2f} TB/s. Microseconds a layer.")
    console.print(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    console.print("The peer chain is DeepGEMM, sgl-kernel and FlashMLA. A stage shows ours / the fastest peer's.")
    for name, reason in report["skipped"].items():
        console.print(f"Without {name}: {reason}")
    for group, rows in _groups(report).items():
        ratios = [ratio for row in rows if (ratio := speedup(row))]
        mean = f": {statistics.geometric_mean(ratios):.2f}x in the geometric mean" if ratios else ""
        table = Table("case", box=box.MARKDOWN)
        for name in ("auto", "peer chain", "ratio", "floor", *STAGES, "hopper", "triton", "error"):
            table.add_column(name, justify="right")
        for row in rows:
            chains = {name: _figure(times.get("chain")) for name, times in row["us"].items()}
            ours, ratio = row["us"].get("hopper") or row["us"]["triton"], speedup(row)
            table.add_row(
                row["case"], chains["auto"], chains.get("sgl-kernel", "-"), f"{ratio:.2f}x" if ratio else "-",
                _figure(row["floor_us"]),
                *(f"{_figure(ours.get(stage))} / {_figure(best_peer_us(row, stage))}" for stage in STAGES),
                chains.get("hopper", "-"), chains["triton"], f"{row['error']:.1e}",
            )  # fmt: skip
        console.print(f"\n{group}{mean}")
        console.print(table)


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = _groups(report)
    figure = Figure(figsize=(12, 2.8 * -(-len(groups) // 2)), layout="constrained")
    figure.suptitle(f"Scores, top-k and sparse attention on {report['gpu']}: microseconds a layer, less is better")
    for place, (group, rows) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(-(-len(groups) // 2), 2, place)
        series = {
            "DeepGEMM + sgl-kernel + FlashMLA": [row["us"].get("sgl-kernel", {}).get("chain", 0) for row in rows],
            "muster": [row["us"]["auto"]["chain"] for row in rows],
            "memory floor": [row["floor_us"] for row in rows],
        }
        for i, ((label, times), color) in enumerate(
            zip(series.items(), ("#d9822b", "#2b6cb0", "#b8b8b8"), strict=True)
        ):
            bars = axes.bar([x + 0.28 * (i - 1) for x in range(len(rows))], times, 0.28, label=label, color=color)
            axes.bar_label(bars, fmt="%.0f", fontsize=7)
        axes.set_xticks(range(len(rows)), [re.sub(r", | (?=for )", "\n", row["case"]) for row in rows], fontsize=8)
        axes.set_title(group, fontsize=10)
        axes.margins(y=0.12)
        if place == 1:
            axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def _groups(report: Report) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in report["rows"]:
        groups.setdefault(row["group"], []).append(row)
    return groups


def _figure(us: float | None) -> str:
    return "-" if us is None else f"{us:.1f}" if us < 1000 else f"{us:.0f}"
