"""Emptying a node of every deployment's replicas, and giving it back."""

import contextlib
import time
from collections.abc import Callable, Iterator

from muster.cluster.history import undraining
from muster.configs.wording import did_you_mean, listed, quoted
from muster.errors import ConfigError, DeploymentError, MusterError
from muster.launcher.api import changes
from muster.launcher.api.changes import POLL_S
from muster.launcher.registry.client import Client
from muster.launcher.registry.incidents import IncidentLog
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.records import Registry, entries
from muster.protocol.status import Status


def drain(
    registry: Registry, node: str, *, wait: bool = True, on_progress: Callable[[Status], None] = lambda status: None
) -> None:
    """Raises DeploymentError if anything stays there. The node stays drained even then."""
    with _clients(registry) as clients:
        problems = _mark(registry, clients, node, drained=True)
        waiting = [each for each in clients if each.record.name not in problems and wait]
        while waiting:
            for client in list(waiting):
                try:
                    if _has_left(client, node, on_progress):
                        waiting.remove(client)
                except MusterError as error:
                    waiting.remove(client)
                    if client.still_runs():
                        problems[client.record.name] = str(error)
            time.sleep(POLL_S)
    if problems:
        lines = [f"{node} is not empty. It gets no new replica until `muster undrain {node}`", *problems.values()]
        raise DeploymentError("\n  ".join(lines))


def undrain(registry: Registry, node: str) -> None:
    log = incident_log(of_cluster=not isinstance(registry, LocalRegistry))
    log.add(undraining(log.read(), node, time.time()))
    with _clients(registry) as clients:
        if problems := _mark(registry, clients, node, drained=False):
            raise DeploymentError("\n  ".join([f"{node} is undrained, but not all have heard", *problems.values()]))


def incident_log(*, of_cluster: bool) -> IncidentLog:
    """That of the cluster which this process is connected to, or else this machine's."""
    if not of_cluster:
        return IncidentLog()
    from muster.cluster.nodes import Cluster  # imports Ray

    return IncidentLog.of(Cluster(None))


@contextlib.contextmanager
def _clients(registry: Registry) -> Iterator[list[Client]]:
    with contextlib.ExitStack() as closers:
        running = [entry for entry in entries(registry) if entry.running]
        yield [closers.enter_context(contextlib.closing(Client(registry, entry))) for entry in running]


def _mark(registry: Registry, clients: list[Client], node: str, *, drained: bool) -> dict[str, str]:
    """Returns what went wrong, by deployment. Those in this machine's records may each have a cluster of their own."""
    known: set[str] = set()
    if not isinstance(registry, LocalRegistry):
        known = _mark_on_cluster(node, drained=drained)
    problems = {}
    for client in clients:
        try:
            known.update(nodes := changes.progress(client).nodes)
            if node in nodes or (not drained and node in known):
                changes.drain(client, node, drained=drained)
        except MusterError as error:
            if client.still_runs():
                problems[client.record.name] = str(error)
    if node not in known:
        hint = did_you_mean(node, known) or (f", only {listed(sorted(known), 16)}" if known else "; give --address")
        raise ConfigError("\n  ".join([f"there is no node {quoted(node)} {registry.where}{hint}", *problems.values()]))
    return problems


def _mark_on_cluster(node: str, *, drained: bool) -> set[str]:
    """Later launches go by this mark. Returns the names that can be given."""
    from muster.cluster.draining import mark, marked_nodes  # imports Ray
    from muster.cluster.nodes import Cluster

    known = {*marked_nodes(), *(member.name for member in Cluster(None).members())}  # one may be away for repair
    if node in known:
        mark(node, drained=drained)
    return known


def _has_left(client: Client, node: str, on_progress: Callable[[Status], None]) -> bool:
    name = client.record.name
    answer = changes.progress(client)
    if all(rank.node != node for rank in answer.status.ranks):
        return True
    on_progress(answer.status)
    if node not in answer.status.drained:
        raise DeploymentError(f"{name} stays, as the node was undrained meanwhile")
    if answer.obstacle is not None:
        raise DeploymentError(f"{name} serves on there until it can be moved: {answer.obstacle.message}")
    return False
