"""`check_env`: gather every node's report, test the network if asked, and judge it all."""

import contextlib
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from muster.cluster.environment import launcher_variables
from muster.cluster.ray_internals import died_unexpectedly
from muster.cluster.session import shared_address
from muster.configs.cluster import ClusterSettings
from muster.diagnostics.agreement import check_agreement
from muster.diagnostics.examine import examine
from muster.diagnostics.fabric.session import Session
from muster.diagnostics.fabric.whole import survey_network
from muster.diagnostics.reach import InThreads, OverRay, Reach
from muster.diagnostics.report import Finding, Gap, Network, NodeReport, Report, warning
from muster.diagnostics.rules import judge, or_passed
from muster.errors import MusterError
from muster.system.masking import Masker

TIMEOUT_S = 20.0

_SHARE_TO_GREET = 0.75  # of the timeout; a node that hangs must leave time to test the others' links
_SLACK_S = 5
_LEVELS = ("error", "warning", "ok")


class Target(NamedTuple):
    """A node to check. Without Ray, both are None."""

    address: str | None = None
    ray_gpus: int | None = None


def check_env(
    cluster: ClusterSettings, *, network: bool = False, all_pairs: bool = False, timeout_s: float = TIMEOUT_S
) -> Report:
    """Checks the cluster that the settings name, or this machine. Raises only if the cluster cannot be joined."""
    try:
        with open_nodes(cluster) as (reach, targets, findings):
            began = time.monotonic()
            environments = dict.fromkeys(targets, launcher_variables())
            addresses = {name: target.address for name, target in targets.items()}
            testing = network or all_pairs
            with Session(reach, addresses, cluster.nic, environments) if testing else contextlib.nullcontext() as test:
                nodes, tested = gather(reach, targets, timeout_s), None
                if test is not None:
                    test.await_peers(max(0.5, began + timeout_s * _SHARE_TO_GREET - time.monotonic()))
                    for node in nodes:
                        if "node" in node.gaps:
                            test.leave_out(node.name)
                    tested, more = survey_network(test, nodes, timeout_s, all_pairs=all_pairs)
                    findings += more
    except MusterError as error:
        raise type(error)(Masker().text(str(error))) from None
    return build_report(nodes, tested, findings)


def build_report(nodes: Sequence[NodeReport], network: Network | None = None, more: Iterable[Finding] = ()) -> Report:
    findings = [finding for node in nodes for finding in judge(node)]
    if len(compared := [node for node in nodes if node.software]) > 1:
        findings += or_passed(check_agreement(nodes), None, "versions", f"{len(compared)} nodes agree")
    if all(node.nvidia and not node.gpus and not node.ray_gpus for node in nodes):
        reason = nodes[0].nvidia and nodes[0].nvidia.absent
        fix = "for GPUs, install NVIDIA's driver and start a container with --gpus all"
        message = f"no GPU, so ranks run on the CPU: {reason or 'the driver shows none'}"
        findings.append(warning(nodes[0].name if len(nodes) == 1 else None, "gpus", message, fix))
    ordered = sorted([*findings, *more], key=lambda finding: _LEVELS.index(finding.level))
    return Masker().record(Report(nodes=tuple(nodes), network=network, findings=tuple(ordered)))


@contextlib.contextmanager
def open_nodes(settings: ClusterSettings) -> Iterator[tuple[Reach, dict[str, Target], list[Finding]]]:
    if (address := shared_address(settings)) is None:
        yield InThreads(), {socket.gethostname(): Target()}, []
        return
    from muster.cluster.nodes import open_cluster  # imports Ray

    with open_cluster(address) as cluster:
        members = cluster.members()
        targets = {member.name: Target(member.address, member.gpus) for member in members}
        yield OverRay(cluster, members), targets, list(_check_departed())


def _check_departed() -> Iterator[Finding]:
    """Nodes that Ray has lost, unless they were stopped on purpose or have come back."""
    import ray

    rows = ray.nodes()
    alive = {(row["NodeManagerHostname"], row["NodeManagerAddress"]) for row in rows if row["Alive"]}
    lost = {(row["NodeManagerHostname"], row["NodeManagerAddress"]) for row in rows if died_unexpectedly(row)}
    for host, address in sorted(lost - alive):
        yield warning(host, "node", f"Ray has lost this node ({address})", "start Ray on it again, if it is wanted")


def gather(reach: Reach, targets: Mapping[str, Target], timeout_s: float) -> list[NodeReport]:
    """A greeting tells a node that hangs from one whose probes take all of their time."""
    greetings = reach.start(dict.fromkeys(targets, socket.gethostname))
    reports = {name: reach.start({name: partial(examine, name, timeout_s)}) for name in targets}
    greeted = greetings(timeout_s * _SHARE_TO_GREET)
    deadline, nodes = time.monotonic() + timeout_s + _SLACK_S, []
    for name, target in targets.items():
        answer = greeted[name]
        found = answer if isinstance(answer, MusterError) else reports[name](round(deadline - time.monotonic()))[name]
        nodes.append(msgspec.structs.replace(node_or_gap(name, found), **target._asdict()))
    return nodes


def node_or_gap(name: str, answer: NodeReport | MusterError) -> NodeReport:
    if isinstance(answer, NodeReport):
        return answer
    reason = str(answer).removesuffix("; install the same muster there")
    gap = Gap(kind="hung" if reason.startswith("did not answer") else "failed", reason=reason)
    return NodeReport(name=name, gaps={"node": gap})
