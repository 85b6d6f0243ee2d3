"""Nodes that are to be emptied: by `muster drain`, whose marks are in the head's store, or by Ray itself."""

from collections.abc import Sequence

from muster.cluster.nodes import Cluster, Member
from muster.cluster.ray_internals import Store, draining_node_ids

_NAMESPACE = b"muster.drained"
_ANSWER_S = 3


def drained_nodes(cluster: Cluster) -> frozenset[str]:
    return marked_nodes() | leaving_nodes(cluster.members())


def marked_nodes() -> frozenset[str]:
    return frozenset(Store(_NAMESPACE, timeout_s=_ANSWER_S).starting_with())


def leaving_nodes(members: Sequence[Member]) -> frozenset[str]:
    ids = draining_node_ids()
    return frozenset(member.name for member in members if member.id in ids)


def mark(node: str, *, drained: bool) -> None:
    if drained:
        Store(_NAMESPACE).put(node, b"-")
    else:
        Store(_NAMESPACE).delete(node)
