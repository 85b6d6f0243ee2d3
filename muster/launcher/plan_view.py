"""A plan for people, as a drawing of nodes by GPUs, and for programs, as JSON."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec
from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from muster.configs.wording import counted, in_units
from muster.topology.host_cache import tier_limits
from muster.topology.plan import Plan, RankPlan

STAGE_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "red")
MAX_ROWS = 24  # of nodes, and of stages; past it, repeats are folded
MAX_RANKS_DRAWN = 72  # of one node
MAX_NAME = 24
GAP = 2
STAGE_COLUMN = -1  # sorts before every GPU


def plan_json(plan: Plan) -> dict[str, Any]:
    """What is not known is left out, except `gpu_id`, which is null for a CPU rank."""
    ranks = [
        {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in msgspec.structs.asdict(rank).items()
            if value is not None or key == "gpu_id"
        }
        for rank in plan.ranks
    ]
    optional = {
        "choice": plan.choice,
        "precision": msgspec.to_builtins(plan.precision),
        "context_length": plan.context_length,
        "kv_tokens": plan.kv_tokens,
        "hint": plan.hint,
        "prefill": plan.prefill and plan_json(plan.prefill),
    }
    return {
        "schema": 1,
        "warnings": list(plan.warnings),
        "device": plan.device,
        **msgspec.structs.asdict(plan.mesh),
        "idle_gpus": plan.idle_gpus,
        **{key: value for key, value in optional.items() if value is not None},
        "ranks": ranks,
    }


def render_plan(plan: Plan, *, started: bool = False) -> RenderableType:
    """Once `started`, the warnings have been logged and the ranks have sized the cache, so both are left out.

    Names and warnings go in as Text, never as markup. Our own marks are ASCII, which every terminal can show.
    """
    parts = _pool(plan, started)
    if plan.prefill is not None:
        parts += [Text("\nPrefill replicas", "bold"), *_pool(plan.prefill, started), Text()]
    if sizes := tier_limits(plan.all_ranks).values():
        span = " to ".join(dict.fromkeys(in_units(size) for size in (min(sizes), max(sizes))))
        parts.append(Text(f"Each node keeps up to {span} of the cache in host memory."))
    if not started:
        parts += [Text.assemble("\n", ("warning: ", "bold yellow"), warning) for warning in plan.warnings]
    return Group(*parts)


def _pool(plan: Plan, started: bool) -> list[RenderableType]:
    nodes: dict[str, list[RankPlan]] = defaultdict(list)
    for rank in plan.ranks:
        nodes[rank.node].append(rank)
    parts: list[RenderableType] = [_heading(plan, len(nodes))]
    if plan.choice:
        parts.append(Text(f"Chose {plan.choice}."))
    parts += [Text(), _NodeGrid(plan, list(nodes.values()))]
    if plan.precision is not None:
        parts += [Text(), _stage_table(plan, started), Text(), _formats(plan)]
        parts += [] if started else [_forecast(plan)]
    return parts


def _heading(plan: Plan, nodes: int) -> Text:
    gpus = len({(rank.node, rank.gpu_id) for rank in plan.ranks})
    devices = counted(gpus, "GPU") if plan.device == "cuda" else "the CPUs"
    return Text.assemble(
        (str(plan.mesh), "bold"), f": {counted(plan.mesh.size, 'rank')} on {devices} of {counted(nodes, 'node')}"
    )


def _formats(plan: Plan) -> Text:
    assert plan.precision is not None
    weights: str = "FP8" if plan.precision.fp8_weights else plan.precision.foreign_weights or plan.precision.dtype
    if plan.precision.int4_experts:
        weights += " with 4-bit experts"
    cache = "FP8" if plan.precision.fp8_cache else plan.precision.dtype
    return Text(f"Weights in {weights}, cache in {cache}, context of {plan.context_length:,} tokens.")


def _forecast(plan: Plan) -> Text:
    backends = dict.fromkeys(rank.attention_backends[0] for rank in plan.ranks if rank.attention_backends)
    lines = [f"Attention backend: {', '.join(backends)}."] if backends else []
    if plan.kv_tokens is None:
        lines.append("Memory sizes are not known, so the fit is not checked.")
    else:
        groups = plan.attn_dp_size
        each = f", {plan.kv_tokens // groups:,} in each group" if groups > 1 else ""
        lines.append(f"A replica has room for about {plan.kv_tokens:,} tokens{each}.")
    return Text("\n".join([*lines, plan.hint] if plan.hint else lines))


def _colour(rank: RankPlan) -> str:
    return STAGE_COLOURS[rank.pp_rank % len(STAGE_COLOURS)]


class _NodeGrid:
    """A row a node and a column a GPU. Columns that are too many for the terminal continue in a block below."""

    def __init__(self, plan: Plan, nodes: list[list[RankPlan]]) -> None:
        self._plan, self._rows = plan, _folded(nodes)
        # A stage is written once for a node that has only one, which keeps a large cluster's rows narrow.
        self._mixes_stages = any(rank.pp_rank != ranks[0].pp_rank for ranks in nodes for rank in ranks)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        drawn = [row for row in self._rows if not isinstance(row, str)]
        cells = {row[0].node: self._cells(row) for row in drawn}
        columns = sorted({column for row in cells.values() for column in row})
        titles = {column: f"{'GPU' if self._plan.device == 'cuda' else 'local'} {column}" for column in columns}
        titles[STAGE_COLUMN] = "stage"
        width = max(*map(len, titles.values()), *(len(cell) for row in cells.values() for cell in row.values()))
        name_width = min(MAX_NAME, max(len("node"), *(Text(name).cell_len for name in cells)))
        per_block = max(1, (options.max_width - name_width) // (width + GAP))

        def line(name: str, texts: list[Text], style: str = "") -> Text:
            # Host names differ at their ends, so a long one loses its middle.
            head = Text(name if len(name) <= MAX_NAME else f"{name[:8]}..{name[10 - MAX_NAME :]}")
            head.align("left", name_width)
            for text in texts:
                text.align("left", width)
            joined = Text(" " * GAP, style=style).join([head, *texts])
            joined.rstrip()
            return joined

        for first in range(0, len(columns), per_block):
            block = columns[first : first + per_block]
            if first:
                yield Text()
            yield line("node", [Text(titles[column]) for column in block], "bold")
            for row in self._rows:
                if isinstance(row, str):
                    yield Text(row, style="dim")
                elif cells[name := row[0].node].keys() & block:
                    yield line(name, [cells[name].get(column) or Text(".", style="dim") for column in block])
        if any(len(row) > MAX_RANKS_DRAWN for row in drawn):
            yield Text(f"Only the first {MAX_RANKS_DRAWN} ranks of a node are drawn; see --json.", style="dim")
        marks = ["stage"] if self._mixes_stages else []
        if self._plan.attn_dp_size > 1:
            marks.append("attention group")
        if marks:
            yield Text(f"Each cell is a rank, then its {' and '.join(marks)}.", style="dim")

    def _cells(self, ranks: list[RankPlan]) -> dict[int, Text]:
        labels = defaultdict(list)
        if self._plan.mesh.pp > 1 and not self._mixes_stages:
            labels[STAGE_COLUMN].append(Text(f"s{ranks[0].pp_rank}", style=_colour(ranks[0])))
        for rank in ranks[:MAX_RANKS_DRAWN]:
            stage = f" s{rank.pp_rank}" if self._mixes_stages else ""
            group = "" if rank.attn_dp_rank is None else f" g{rank.attn_dp_rank}"
            column = rank.local_rank if rank.gpu_id is None else rank.gpu_id
            labels[column].append(Text(f"{rank.rank}{stage}{group}", style=_colour(rank)))
        return {column: Text(", ").join(texts) for column, texts in labels.items()}


def _folded(nodes: list[list[RankPlan]]) -> Sequence[list[RankPlan] | str]:
    """The nodes to draw, with a line in place of those that only repeat them."""
    if len(nodes) <= MAX_ROWS:
        return nodes

    def pattern(ranks: list[RankPlan]) -> tuple[object, ...]:
        return tuple((rank.gpu_id, rank.pp_rank, rank.tp_rank, rank.layers) for rank in ranks)

    first_with: dict[tuple[object, ...], int] = {}
    is_new = [first_with.setdefault(pattern(ranks), index) == index for index, ranks in enumerate(nodes)]
    shown = {*[index for index, new in enumerate(is_new) if new][: MAX_ROWS - 2], len(nodes) - 1}
    rows: list[list[RankPlan] | str] = []
    for is_shown, run in groupby(range(len(nodes)), key=shown.__contains__):
        indices = list(run)
        if is_shown or len(indices) == 1:
            rows += [nodes[index] for index in indices]
        else:
            kind = "see --json" if any(is_new[index] for index in indices) else "repeats of the above"
            ends = f"{nodes[indices[0]][0].node} to {nodes[indices[-1]][0].node}"
            rows.append(f"... {len(indices):,} more nodes, {ends}: {kind}")
    return rows


def _stage_table(plan: Plan, started: bool) -> Table:
    """For each stage, the figures of its fullest rank. Replicas that are split alike share their rows."""
    mesh = plan.mesh
    splits: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for dp_rank in range(mesh.dp):
        splits[tuple(plan.ranks[mesh.rank(dp_rank, stage, 0)].layers for stage in range(mesh.pp))].append(dp_rank)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    titles = ["stage", "layers", "weights a rank", "KV a token"]
    has_state = any(rank.state_bytes for rank in plan.ranks)
    shows_tokens = plan.kv_tokens is not None and not started
    if len(splits) > 1:
        titles.insert(0, "replicas")
    if has_state:
        titles.append("requests' state")
    if shows_tokens:
        titles.append("tokens that fit")
    for title in titles:
        table.add_column(title, justify="right")
    rows = [(replicas, stage) for replicas in splits.values() for stage in range(mesh.pp)]
    for number, (replicas, stage) in enumerate(rows):
        if len(rows) > MAX_ROWS and MAX_ROWS - 2 <= number < len(rows) - 1:
            if number == MAX_ROWS - 2:
                table.add_row("...", style="dim")
            continue
        ranks = [plan.ranks[mesh.rank(dp_rank, stage, tp_rank)] for dp_rank in replicas for tp_rank in range(mesh.tp)]
        start, stop = ranks[0].layers or (0, 0)
        tokens = min((rank.kv_tokens for rank in ranks if rank.kv_tokens is not None), default=None)
        cells = [
            Text(f"s{stage}", style=_colour(ranks[0])),
            Text(f"{start}-{stop - 1} ({stop - start})"),
            Text(in_units(max(rank.weight_bytes or 0 for rank in ranks))),
            Text(f"{max(rank.kv_bytes_per_token or 0 for rank in ranks):,} B"),
        ]
        if len(splits) > 1:
            label = f"{replicas[0]}" + (f" and {len(replicas) - 1} more" if len(replicas) > 1 else "")
            cells.insert(0, Text("" if stage else label))
        if has_state:
            cells.append(Text(in_units(max(rank.state_bytes or 0 for rank in ranks))))
        if shows_tokens and tokens is not None:
            cells.append(Text(f"{tokens:,}"))
        elif shows_tokens:
            cells.append(Text("unknown" if ranks[0].kv_bytes_per_token else "any"))
        table.add_row(*cells)
    return table
