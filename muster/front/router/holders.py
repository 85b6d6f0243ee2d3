"""Whose host tiers may have what a replica has computed. A node's tier outlives its replicas, and serves them all."""

from collections import OrderedDict
from collections.abc import Mapping

from muster.protocol.fronts import Route, Start
from muster.protocol.wire import Endpoint

_MOST_STARTS = 4096
_MOST_ASKED = 2  # replicas whose nodes are asked for one request

Held = Mapping[Start, int]  # how many of a prompt's blocks each start was sent


class Holders:
    def __init__(self) -> None:
        self.tiers: Mapping[str, Endpoint] = {}  # by node, as in the routing table
        self.routes: OrderedDict[Start, Route] = OrderedDict()  # also of starts that are gone, the longest gone first

    def meet(self, route: Route) -> None:
        """Call it when a start comes, and when it goes."""
        self.routes[route.start] = route
        self.routes.move_to_end(route.start)
        if len(self.routes) > _MOST_STARTS:
            self.routes.popitem(last=False)

    def has_tiers(self, start: Start) -> bool:
        nodes = self._nodes(start)
        return bool(nodes) and all(node in self.tiers for node in nodes)

    def by_nodes(self, held: Held) -> dict[tuple[str, ...], int]:
        """The most blocks that any start on the same nodes was sent."""
        return {self._nodes(start): held[start] for start in sorted(filter(self.has_tiers, held), key=held.__getitem__)}

    def peers(self, route: Route, held: Held, last: Start | None) -> tuple[Endpoint, ...]:
        """The other nodes' tiers for a replica to ask. `last` is where the request has run so far."""
        by_nodes = self.by_nodes(held)
        least = by_nodes.get(route.nodes, 0)
        asked = sorted((nodes for nodes in by_nodes if by_nodes[nodes] >= least), key=lambda nodes: -by_nodes[nodes])
        if last is not None and self.has_tiers(last):
            asked.insert(0, self._nodes(last))
        others = [nodes for nodes in dict.fromkeys(asked) if nodes != route.nodes][:_MOST_ASKED]
        return tuple(dict.fromkeys(self.tiers[node] for nodes in others for node in nodes))

    def _nodes(self, start: Start) -> tuple[str, ...]:
        return self.routes[start].nodes if start in self.routes else ()
