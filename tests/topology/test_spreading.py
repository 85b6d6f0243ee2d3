from collections import Counter

import pytest
from msgspec.structs import replace

from tests.support.planning import node, nodes, plan

SERVER = {"engine": "command", "engine_args": ["server", "{port}"]}


def ranks_by_node(inventory, model=None, **options):
    return dict(Counter(rank.node for rank in plan(inventory, model, **options).ranks))


def reclaimable(inventory):
    return [replace(each, is_reclaimable=True) for each in inventory]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({"dp": 2}, {"n0": 1, "n1": 1}),
        ({"dp": 4, "tp": 2}, {"n0": 4, "n1": 2, "n2": 2}),
        ({"dp": 2, "tp": 2, "pp": 2}, {"n0": 4, "n1": 4}),
        ({"dp": 2, "nnodes": 1}, {"n0": 2}),
    ],
)
def test_replicas_spread_over_free_nodes(layout, expected):
    assert ranks_by_node(nodes(3, 8), **SERVER, **layout) == expected


def test_a_models_replicas_spread_and_a_programs_ranks_do_not():
    assert ranks_by_node(nodes(3, 8, 80), "demo", dp=2) == {"n0": 1, "n1": 1}
    assert ranks_by_node(nodes(3, 8, 80), dp=2) == {"n0": 2}


def test_a_further_replica_goes_where_the_others_are_not():
    assert ranks_by_node([node("a", 7, own_ranks=1), node("b", 8)], **SERVER) == {"b": 1}


def test_no_node_is_kept_from_the_autoscaler_for_the_sake_of_spreading():
    assert ranks_by_node(reclaimable(nodes(3, 8)), **SERVER, dp=2) == {"n0": 2}
    assert ranks_by_node(reclaimable([node("a", 8), node("b", 7, own_ranks=1)]), **SERVER) == {"b": 1}
    assert ranks_by_node([*reclaimable(nodes(1, 8)), node("a", 8), node("b", 8)], **SERVER, dp=2) == {"a": 1, "b": 1}


def test_spreading_costs_neither_a_link_nor_cache():
    linked = node("linked", 4, nvlink=[range(4)])
    assert ranks_by_node([linked, node("split", 2, nvlink=[[0], [1]])], **SERVER, dp=2, tp=2) == {"linked": 4}
    assert ranks_by_node([linked, node("pcie", 2)], **SERVER, dp=2, tp=2) == {"linked": 4}
    assert ranks_by_node([node("large", 2, 80), node("small", 2, 24)], "demo", dp=2) == {"large": 2}
