"""Nodes that are to be emptied: by `muster drain`, whose marks are in the head's store, or by Ray itself."""

from muster.cluster.nodes import Cluster
from muster.cluster.ray_internals import Store, draining_node_ids

_NAMESPACE = b"muster.drained"
_ANSWER_S = 3


def drained_nodes(cluster: Cluster) -> frozenset[str]:
    marked = Store(_NAMESPACE, timeout_s=_ANSWER_S).starting_with()
    leaving = draining_node_ids()
    return frozenset([*marked, *(member.name for member in cluster.members() if member.id in leaving)])


def mark(cluster: Cluster, node: str, *, drained: bool) -> set[str]:
    """Returns the names that can be marked, and does nothing for any other. A drained node may be away for repair."""
    store = Store(_NAMESPACE)
    known = {*store.starting_with(), *(member.name for member in cluster.members())}
    if node in known:
        store.put(node, b"-") if drained else store.delete(node)
    return known
