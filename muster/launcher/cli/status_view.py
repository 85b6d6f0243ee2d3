"""A deployment's status, for a terminal."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from muster.configs.wording import GIB, counted, listed
from muster.launcher.cli.census import Census
from muster.protocol.records import Record
from muster.protocol.spec import PREFILL
from muster.protocol.status import FaultKind, RankStatus, Status
from muster.system.printable import printable
from muster.version import __version__

_COLOURS = {"serving": "green", "stopped": "dim", "sleeping": "dim", "info": "", "scaled to zero": "dim"}
_COLOURS |= dict.fromkeys([*get_args(FaultKind), "failed", "given up", "error"], "red")
_MAX_ROWS = 32
_EVENTS = 8
_SAMPLES, _BARS = 40, "_▁▂▃▄▅▆▇█"


def render_status(status: Status, url: str | None = None) -> RenderableType:
    heading = plain_text(f"{status.name} is ", "bold") + _deployment_state(status.state, len(status.replicas))
    age = "after" if status.state in ("stopped", "failed") else "up"
    what = f"{status.model} at {url}" if url else status.model
    if status.revision > 1:
        what += f", revision {status.revision}"
    heading.append(printable(f": {what}, {age} {_duration(status.uptime_s)}"))
    parts: list[RenderableType] = [heading]
    if status.detail != status.state:
        parts.append(plain_text(status.detail))
    if status.owner:
        parts.append(plain_text(f"Owned by {_owner(status.owner, status.team)}"))
    if status.change:
        parts.append(plain_text(status.change, "yellow"))
    if versions := _versions(status):
        parts.append(plain_text(versions, "yellow"))
    if status.drained:
        parts.append(plain_text(f"Drained: {listed(status.drained, _MAX_ROWS)}", "yellow"))
    for state in ("retired", "suspect"):
        if names := [each.incident.name for each in status.unwell if each.state == state]:
            parts.append(plain_text(f"{state.capitalize()}: {listed(names, _MAX_ROWS)}; see `muster health`", "yellow"))
    parts += _load(status) if status.kind == "launch" else [Text(counted(status.restarts, "restart"))]
    if len(status.fronts) > 1:
        places = Counter(f"{front.node} ({front.url if front.pid else 'down'})" for front in status.fronts)
        fronts = [f"{count} on {place}" for place, count in places.items()]
        parts.append(plain_text(f"Fronts: {listed(fronts, _MAX_ROWS)}"))
    if 0 < len(_replica_ids(status)) <= _MAX_ROWS // 2:
        parts += [Text(), _replicas(status)]
    if status.ranks:
        parts += [Text(), render_ranks(status)]
    if status.events:
        events = Table.grid(padding=(0, 2))
        events.add_column(no_wrap=True, style="dim")
        events.add_column(overflow="fold")
        for event in status.events[-_EVENTS:]:
            clock = time.strftime("%m-%d %H:%M:%S", time.localtime(event.time))
            events.add_row(clock, plain_text(event.message, _COLOURS.get(event.level, "yellow")))
        parts += [Text(), events]
    if status.faults and status.state in ("failed", "degraded", "recovering", "pending"):
        parts += [Text(), Text(status.faults[-1].describe())]
    return Group(*parts)


def render_queued(status: Status) -> Text:
    name = status.name
    return plain_text(f"Queued {name}, which is {status.detail}\n`muster status {name}` shows when it starts.")


def render_ranks(status: Status) -> Table:
    """Of many ranks, those that most need a look."""
    table = plain_table("rank", "node", "GPU", "state", "pid", "steps", "CPU", "memory")
    if ids := _replica_ids(status):
        table.add_column("replica")
        table.collapse_padding = True  # so that a row still fits 80 columns
    ranks = list(status.ranks)
    if len(ranks) > _MAX_ROWS:
        counts = ", ".join(f"{count:,} {state}" for state, count in Counter(rank.state for rank in ranks).most_common())
        table.caption = f"{_MAX_ROWS} of {len(ranks):,} ranks ({counts}); --json has all"
        ranks.sort(
            key=lambda rank: (rank.state == "serving", rank.state == "waiting", _COLOURS.get(rank.state) != "red")
        )
    for rank in ranks[:_MAX_ROWS]:
        cells: list[RenderableType] = [
            str(rank.rank),
            plain_text(rank.node),
            plain_text(_gpu(rank)),
            _state(rank.state),
            str(rank.pid or "-"),
            f"{rank.steps}" + (f" ({rank.graph_steps} from graphs)" if rank.graph_steps else ""),
            "-" if rank.cpu_percent is None else f"{rank.cpu_percent:.0f}%",
            "-" if rank.memory_bytes is None else f"{rank.memory_bytes / GIB:.2f} GiB",
        ]
        if ids:
            cells.append(str(ids[rank.dp_rank]))
        table.add_row(*cells)
    return table


def render_deployments(records: Sequence[Record]) -> Table:
    table = plain_table("name", "model", "URL", "launched on", "up")
    table.columns[0].no_wrap = table.columns[2].no_wrap = True  # so that they can be copied
    for record in records:
        age = _duration(max(0, time.time() - record.started))
        table.add_row(*map(plain_text, (record.name, record.model, record.url, record.host, age)))
    return table


def render_census(census: Census) -> RenderableType:
    nodes = plain_table("node", "GPUs", "free", "holds")
    for node in census.nodes:
        counts = ((each.name, each.gpus.get(node.name)) for each in census.deployments)
        holds = [f"{name} ({count})" if count else name for name, count in counts if count is not None]
        name = plain_text(node.name)
        if node.drained:
            name.append(" drained", "yellow")
        nodes.add_row(name, str(node.gpus), str(node.free_gpus), plain_text(", ".join(holds) or "-"))
    deployments, notes = plain_table("name", "kind", "state", "replicas", "revision", "up", "owner"), []
    for each in census.deployments:
        age, replicas = _duration(max(0, time.time() - each.started)), f"{each.serving} of {each.replicas}"
        facts = replicas if each.replicas else "-", str(each.revision or "-"), age, _owner(each.owner or "-", each.team)
        deployments.add_row(
            plain_text(each.name), each.kind, _deployment_state(each.state, each.replicas), *map(plain_text, facts)
        )
        what = f"{each.model} at {each.url}" if each.url else each.model  # too wide for columns
        notes.append(f"{each.name}: {what}")
        notes += [f"{each.name}: {note}" for note in (each.detail, each.change) if note not in (None, each.state)]
    if ended := [f"{each.name} ({each.state})" for each in reversed(census.ended)]:
        notes.append(f"The last to end: {listed(ended)}")
    running = [deployments, Text()] if census.deployments else [Text("Nothing runs.")]
    return Group(nodes, Text(), *running, *map(plain_text, notes))


def _owner(owner: str, team: str | None) -> str:
    return owner if team in (None, owner) else f"{owner} of team {team}"


def _versions(status: Status) -> str:
    """Empty while all its processes run this command's version."""
    kinds = {"controller": [status.controller], "agent": status.agents, "front": status.fronts, "rank": status.ranks}
    found: dict[str, list[str]] = {}
    for kind, processes in kinds.items():
        for version, count in Counter(each.version for each in processes if each and each.version).items():
            found.setdefault(version, []).append(counted(count, kind))
    if found.keys() <= {__version__}:
        return ""
    return "; ".join(f"muster {version}: {listed(counts)}" for version, counts in found.items())


def _load(status: Status) -> list[Text]:
    used, size = (sum(getattr(each, name) for each in status.replicas) for name in ("kv_tokens_used", "kv_tokens"))
    facts = [f"{status.running:,} running", f"{status.waiting:,} waiting", f"{status.tokens_per_s:,.0f} tokens/s"]
    if size:
        facts.append(f"{used:,} of {size:,} KV tokens used")
    now = Text(", ".join([*facts, counted(status.restarts, "restart")]))
    samples = status.history[-_SAMPLES:]
    rates = [*(sample.tokens_per_s for sample in samples), status.tokens_per_s]
    if len(samples) < 2 or not (top := max(rates)):
        return [now]
    bars = "".join(_BARS[math.ceil((len(_BARS) - 1) * rate / top)] for rate in rates)
    span = _duration(samples[-1].time - samples[0].time)
    return [now, Text.assemble(f"Last {span}: ", (bars, "blue"), f" up to {top:,.0f} tokens/s")]


def _replica_ids(status: Status) -> dict[int, int]:
    """By `dp_rank`, which stored statuses have too. Empty for a run, and for a lone replica 0 that is not given up."""
    ids = {each.dp_rank: each.id for each in status.replicas}
    if status.kind == "run" or (ids == {0: 0} and status.replicas[0].state != "failed"):
        return {}
    if not any(ids.values()):  # 0.1 stored no ids
        return {dp_rank: dp_rank for dp_rank in ids}
    return ids


def _replicas(status: Status) -> Table:
    table = plain_table("replica", "revision", "state", "requests", "KV cache", "restarts")
    ids = _replica_ids(status)
    for each in status.replicas:
        cache = f"{each.kv_tokens_used / each.kv_tokens:.0%}" if each.kv_tokens else "-"
        counts = each.requests, cache, each.restarts
        state = "given up" if each.state == "failed" else each.state
        role = " (prefill)" if each.role == PREFILL else ""
        table.add_row(f"{ids[each.dp_rank]}{role}", str(each.revision), _state(state), *map(str, counts))
    return table


def plain_table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, caption_justify="left")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def plain_text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _state(state: str) -> Text:
    return Text(state, _COLOURS.get(state, "yellow"))


def _deployment_state(state: str, replicas: int) -> Text:
    return _state("scaled to zero" if state == "serving" and not replicas else state)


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
        if gpu.memory_used_bytes is not None:
            parts.append(f"{gpu.memory_used_bytes / GIB:.1f} GiB")
        if gpu.temperature_c is not None:
            parts.append(f"{gpu.temperature_c} C")
        if gpu.uncorrected_ecc_errors:
            parts.append(counted(gpu.uncorrected_ecc_errors, "ECC error"))
        parts += gpu.throttled
    return ", ".join(parts)
