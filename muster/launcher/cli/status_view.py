"""A deployment's status, for a terminal."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from muster.configs.wording import GIB, counted
from muster.launcher.printable import printable
from muster.launcher.registry.records import Record
from muster.launcher.status import FaultKind, RankStatus, Status

_COLOURS = {"serving": "green", "stopped": "dim", "info": "", "failed": "red", "error": "red"}
_COLOURS |= dict.fromkeys(get_args(FaultKind), "red")
_MAX_ROWS = 32
_EVENTS = 8


def render_status(status: Status, url: str | None = None) -> RenderableType:
    heading = _text(f"{status.name} is ", "bold") + _state(status.state)
    age = "after" if status.state in ("stopped", "failed") else "up"
    heading.append(printable(f": {status.model}{f' at {url}' if url else ''}, {age} {_duration(status.uptime_s)}"))
    parts: list[RenderableType] = [heading]
    if status.detail != status.state:
        parts.append(_text(status.detail))
    used, size = (sum(getattr(each, name) for each in status.replicas) for name in ("kv_tokens_used", "kv_tokens"))
    parts.append(
        Text(
            f"{status.running:,} running, {status.waiting:,} waiting, {status.tokens_per_s:,.0f} tokens/s, "
            f"{used:,} of {size:,} KV tokens used, {counted(status.restarts, 'restart')}"
        )
    )
    if status.ranks:
        parts += [Text(), render_ranks(status)]
    if status.events:
        events = Table.grid(padding=(0, 2))
        events.add_column(no_wrap=True, style="dim")
        events.add_column(overflow="fold")
        for event in status.events[-_EVENTS:]:
            clock = time.strftime("%H:%M:%S", time.localtime(event.time))
            events.add_row(clock, _text(event.message, _COLOURS.get(event.level, "yellow")))
        parts += [Text(), events]
    if status.faults and status.state in ("failed", "degraded", "recovering"):
        parts += [Text(), Text(status.faults[-1].describe())]
    return Group(*parts)


def render_ranks(status: Status) -> Table:
    """Of many ranks, those that most need a look."""
    table = _table("rank", "node", "GPU", "state", "pid", "steps", "CPU", "memory")
    ranks = list(status.ranks)
    if len(ranks) > _MAX_ROWS:
        counts = ", ".join(f"{count:,} {state}" for state, count in Counter(rank.state for rank in ranks).most_common())
        table.caption = f"{_MAX_ROWS} of {len(ranks):,} ranks ({counts}); --json has all"
        ranks.sort(
            key=lambda rank: (rank.state == "serving", rank.state == "waiting", _COLOURS.get(rank.state) != "red")
        )
    for rank in ranks[:_MAX_ROWS]:
        table.add_row(
            str(rank.rank),
            _text(rank.node),
            _text(_gpu(rank)),
            _state(rank.state),
            str(rank.pid or "-"),
            f"{rank.steps}" + (f" ({rank.graph_steps} from graphs)" if rank.graph_steps else ""),
            "-" if rank.cpu_percent is None else f"{rank.cpu_percent:.0f}%",
            "-" if rank.memory_bytes is None else f"{rank.memory_bytes / GIB:.2f} GiB",
        )
    return table


def render_deployments(records: Sequence[Record]) -> Table:
    table = _table("name", "model", "URL", "launched on", "up")
    for record in records:
        age = _duration(max(0, time.time() - record.started))
        table.add_row(*map(_text, (record.name, record.model, record.url, record.host, age)))
    return table


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, caption_justify="left")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _state(state: str) -> Text:
    return Text(state, _COLOURS.get(state, "yellow"))


def _duration(seconds: float) -> str:
    for unit_s, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit_s:
            return f"{seconds // unit_s:.0f} {unit}"
    return f"{seconds:.0f} s"


def _gpu(rank: RankStatus) -> str:
    if rank.gpu_id is None:
        return "-"
    parts = [str(rank.gpu_id)]
    if gpu := rank.gpu:
        parts += [f"{gpu.memory_used_bytes / GIB:.1f} GiB"] if gpu.memory_used_bytes is not None else []
        parts += [f"{gpu.temperature_c} C"] if gpu.temperature_c is not None else []
        parts += [counted(gpu.uncorrected_ecc_errors, "ECC error")] if gpu.uncorrected_ecc_errors else []
        parts += gpu.throttled
    return ", ".join(parts)
