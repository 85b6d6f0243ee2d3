"""The search for tp, pp and dp: for `auto`, and for the layouts that a refusal offers instead."""

import bisect
import dataclasses
import math
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from muster.configs.layout import MAX_RANKS, Layout
from muster.configs.wording import counted
from muster.errors import PlanError
from muster.topology.drafts import Draft, Problem, draft
from muster.topology.inventory import Node
from muster.topology.mesh import Mesh
from muster.topology.placement import Reach, check_node_count, place_on_gpus, runs_of
from muster.topology.usable import usable_gpus

MAX_IMAGINED_NODES = 64


def choose(problem: Problem, roomy_tokens: int) -> tuple[Draft, str | None]:
    """The layout and, where a size is `auto`, why. A cache of `roomy_tokens` is preferred to the least one."""
    layout = problem.layout
    if problem.device == "cpu" and "auto" in (layout.tp, layout.pp, layout.dp):
        mesh = _one_rank_a_node(problem)
        return draft(problem, mesh), f"{mesh}: CPU ranks share their node's cores, so a node needs no more than one"
    if layout.dp == "auto":
        return _filled(problem, roomy_tokens)
    if layout.tp == "auto" or layout.pp == "auto":
        best, why = _best_replicas(problem, roomy_tokens)
        return best, f"{best.mesh}: {why}"
    return draft(problem, problem.mesh(layout.tp, layout.pp)), None


def idle_gpus(problem: Problem, chosen: Draft) -> int:
    """Of those that the flags leave to choose from."""
    used = {(node.name, gpu.id) for node, gpu in chosen.seats if gpu is not None}
    return max(0, sum(_rooms(problem)) // problem.layout.ranks_per_gpu - len(used)) if used else 0


def _filled(problem: Problem, roomy_tokens: int) -> tuple[Draft, str]:
    """The best single replica, as many times as it fits with none spread more widely than that one."""
    layout, nodes = problem.layout, problem.nodes
    if layout.nnodes is not None:  # it counts the nodes to fill, not those that a replica must span
        check_node_count(nodes, layout.nnodes)
        largest = sorted(nodes, key=lambda node: -len(usable_gpus(node, layout)))[: layout.nnodes]
        names = {node.name for node in largest}
        nodes = tuple(node for node in nodes if node.name in names)
    problem = dataclasses.replace(problem, nodes=nodes, layout=replace(layout, nnodes=None, dp=1))
    one, why = choose(problem, roomy_tokens)
    if one.node_count() == 1:
        whole = tuple(_for_whole_replicas(node, one.mesh, problem.layout) for node in nodes)
        problem = dataclasses.replace(problem, nodes=whole)

    def copies(dp: int) -> Draft | None:
        many = _tried(problem, replace(one.mesh, dp=dp))
        if many is None or (max(many.reaches()) == Reach.BETWEEN_NODES > max(one.reaches())):
            return None
        homes = ({seat.node.name for seat in replica} for replica in runs_of(many.seats, one.mesh.size))
        return None if one.node_count() == 1 and any(len(home) > 1 for home in homes) else many

    most = min(sum(_rooms(problem)), MAX_RANKS) // one.mesh.size
    best = copies(most) or copies(bisect.bisect(range(2, most), False, key=lambda dp: copies(dp) is None) + 1) or one
    each = f", each with {why.partition(': ')[2]}" if why and one.kv_tokens() else ""
    return best, f"{best.mesh}: as many replicas as fit{each}"


def _for_whole_replicas(node: Node, replica: Mesh, layout: Layout) -> Node:
    """Less the GPUs that are left over, with which placement would chain a pipeline across nodes to save one."""
    count = len(usable_gpus(node, layout)) * layout.ranks_per_gpu // replica.size
    used = {gpu for _, gpu in place_on_gpus(replace(replica, dp=count), (node,), layout)} if count else set()
    return replace(node, gpus=tuple(gpu for gpu in node.gpus if gpu in used))


def _best_replicas(problem: Problem, roomy_tokens: int) -> tuple[Draft, str]:
    layout, workload = problem.layout, problem.workload
    if workload is None or None in problem.gpu_budgets():
        unknown = "no model is given" if workload is None else "the GPUs' memory is not known"
        if filling := list(_largest(problem)):
            free_pp = layout.pp == "auto"
            best = min(filling, key=lambda one: (max(one.reaches()) if free_pp else 0, -one.mesh.size, one.mesh.pp))
            return best, f"{unknown}, so this uses the most GPUs{_links(best)}"
    else:
        for tokens in dict.fromkeys((max(roomy_tokens, workload.kv_tokens), workload.kv_tokens)):
            if fitting := _smallest(
                dataclasses.replace(problem, workload=dataclasses.replace(workload, kv_tokens=tokens))
            ):
                best = fitting[0]
                return best, (
                    f"the fewest nodes, then stages, then GPUs that hold the weights and a cache of "
                    f"{tokens:,} tokens{_links(best)}"
                )

    # Nothing works. The layout that comes nearest says why, by raising.
    tp = next(reversed(_tp_choices(problem)), _least_tp(problem)) if layout.tp == "auto" else layout.tp
    nearest = draft(problem, problem.mesh(tp, _most_stages(problem, tp)))
    return nearest, "the only layout found"


def alternatives(problem: Problem) -> str:
    """A sentence on the layouts that would fit: on these nodes or, failing that, on more like the largest of them."""
    assert problem.workload is not None
    if problem.device == "cpu":
        return (
            "Use GPUs, more nodes or --dtype bfloat16; to plan for other hardware, pass --cluster FILE to muster plan."
        )
    layout = replace(problem.layout, tp="auto", pp="auto", nnodes=None)
    free = Problem(problem.nodes, layout, problem.device, dataclasses.replace(problem.workload, pp_layers=()))
    if None in free.gpu_budgets():
        return "Raise --tp or --pp."
    if fitting := _smallest(free):
        return f"These would fit: {_flags(fitting)}."
    largest = max(problem.nodes, key=lambda node: sum(gpu.memory_bytes or 0 for gpu in node.gpus))
    copies = tuple(replace(largest, name=str(index)) for index in range(MAX_IMAGINED_NODES))
    if fitting := _smallest(dataclasses.replace(free, nodes=copies, layout=replace(layout, dp=1))):
        each = "each replica" if problem.dp > 1 else "it"
        return f"No layout fits this cluster. With more nodes like {largest.name}, {each} would fit {_flags(fitting)}."
    return "No layout fits GPUs of this size."


def _smallest(problem: Problem) -> list[Draft]:
    """For each tp, the fewest stages that fit; the best first."""
    assert problem.workload is not None
    workload, layout = problem.workload, problem.layout
    largest_gpu = max((size or 0 for size in problem.gpu_budgets()), default=0)
    layers, widest_node = workload.geometry.layers, max(_rooms(problem))
    found: list[Draft] = []
    for tp in _tp_choices(problem):
        footprint = workload.footprint(problem.mesh(tp))
        needs = [
            footprint.fixed_bytes(*span) + workload.kv_tokens * footprint.kv_bytes_per_token(*span)
            for span in ((layer, layer + 1) for layer in range(layers))
        ]
        lightest = workload.footprint(problem.mesh(tp), tp - 1).fixed_bytes(0, layers)
        if max(needs) > largest_gpu:
            continue
        fewest = -(-lightest // largest_gpu) if layout.pp == "auto" else layout.pp
        drafts = []
        for pp in range(fewest, _most_stages(problem, tp) + 1):
            if fitted := _tried(problem, problem.mesh(tp, pp)):
                drafts.append(fitted)
                # Only the equal runs of --nnodes can cut a TP group that more stages would leave whole.
                if layout.nnodes is None or tp > widest_node or max(fitted.reaches()) < Reach.BETWEEN_NODES:
                    break
        found += sorted(drafts, key=_cost)[:1]
    return sorted(found, key=_cost)


def _cost(one: Draft) -> tuple[int, ...]:
    return max(one.reaches()), one.node_count(), one.mesh.pp, one.mesh.tp


def _largest(problem: Problem) -> Iterator[Draft]:
    """For each tp, the most stages; and the most that keep TP groups inside nodes."""
    layout = problem.layout
    for tp in _tp_choices(problem):
        most = _most_stages(problem, tp)
        inside = sum(room // tp for room in _rooms(problem)) // problem.dp
        for pp in dict.fromkeys((most, min(most, inside) if layout.pp == "auto" else most)):
            if pp and (placed := _tried(problem, problem.mesh(tp, pp))):
                yield placed


def _tried(problem: Problem, mesh: Mesh) -> Draft | None:
    try:
        return draft(problem, mesh)
    except PlanError:
        return None


def _rooms(problem: Problem) -> list[int]:
    """The ranks that each node can take, of the nodes that may be used together."""
    layout = problem.layout
    rooms = sorted((len(usable_gpus(node, layout)) * layout.ranks_per_gpu for node in problem.nodes), reverse=True)
    return rooms[: layout.nnodes]


def _tp_choices(problem: Problem) -> list[int]:
    """Ascending: powers of two, and the sizes of nodes, NVLink groups and the whole cluster, where the model allows."""
    layout = problem.layout
    if layout.tp != "auto":
        return [layout.tp]
    rooms = _rooms(problem)
    most = min(sum(rooms), MAX_RANKS) // (problem.dp * (1 if layout.pp == "auto" else layout.pp))
    islands = Counter((node.name, gpu.nvlink_group) for node in problem.nodes for gpu in node.gpus)
    sizes = {_least_tp(problem) << power for power in range(most.bit_length())} | {most, *rooms, *islands.values()}
    return [tp for tp in sorted(sizes) if 0 < tp <= most and _can_shard(problem, tp)]


def _least_tp(problem: Problem) -> int:
    mesh = problem.mesh(1)
    return math.lcm(mesh.attn_dp_size, mesh.ep)


def _can_shard(problem: Problem, tp: int) -> bool:
    try:
        if problem.workload is not None:
            problem.workload.footprint(problem.mesh(tp))
    except PlanError:
        return False
    return True


def _most_stages(problem: Problem, tp: int) -> int:
    if problem.layout.pp != "auto":
        return problem.layout.pp
    most = max(1, min(sum(_rooms(problem)), MAX_RANKS) // (problem.dp * tp))
    return most if problem.workload is None else min(most, problem.workload.geometry.layers)


def _one_rank_a_node(problem: Problem) -> Mesh:
    """Of the sizes that are `auto`, the first of dp, pp and tp grows."""
    layout = problem.layout
    least = problem.mesh(
        _least_tp(problem) if layout.tp == "auto" else layout.tp, 1 if layout.pp == "auto" else layout.pp
    )
    growing = next(axis for axis in ("dp", "pp", "tp") if getattr(layout, axis) == "auto")
    return replace(least, **{growing: getattr(least, growing) * -(-(layout.nnodes or 1) // least.size)})


def _links(best: Draft) -> str:
    if best.mesh.tp == 1:
        return ""
    return ", with no TP group across nodes" if max(best.reaches()) < Reach.BETWEEN_NODES else ""


def _flags(fitting: list[Draft]) -> str:
    return ", or ".join(
        f"--tp {one.mesh.tp} --pp {one.mesh.pp} on {counted(one.node_count(), 'node')}" for one in fitting[:3]
    )
