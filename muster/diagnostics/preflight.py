"""Checking the planned nodes before anything starts on them.

A launch must not wait for a second import of torch. So versions come from metadata, links are tried over plain TCP,
and the collective is left to the ranks, which make one before they load weights. `muster run` starts a program that
muster cannot see into, so there the collective is made here.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from muster.cluster.environment import forwarded, launcher_variables
from muster.configs.settings import Settings
from muster.configs.wording import in_units, listed
from muster.diagnostics.agreement import check_agreement
from muster.diagnostics.check import TIMEOUT_S, node_or_gap
from muster.diagnostics.examine import glance
from muster.diagnostics.fabric.collectives import AllReduce
from muster.diagnostics.fabric.links import check_links, check_lost
from muster.diagnostics.fabric.session import Devices, Session
from muster.diagnostics.fabric.tcp import Responder
from muster.diagnostics.rdma import check_locked_memory, check_ports
from muster.diagnostics.reach import OverRay, ask
from muster.diagnostics.report import Finding, NodeReport, error, warning
from muster.diagnostics.requirements import MUSTER
from muster.diagnostics.rules import check_driver, check_gaps, check_gpus, check_shm, check_toolchain
from muster.errors import ClusterError, MusterError
from muster.system.masking import Masker
from muster.topology.plan import Plan, RankPlan
from muster.version import __version__

if TYPE_CHECKING:
    from muster.cluster.access import Grant

log = logging.getLogger(__name__)

ACTIVITY = "checking the planned nodes"

_DRIVER = "the machine that runs muster"
_GPU_PARTS = ("nvidia", "toolchain", "infiniband", "verbs")
_MOST_ERRORS = 8
_TORCH_IMPORT_S = 60


def preflight(
    grant: "Grant", settings: Settings, announce: Callable[[str], None], *, serving: bool, in_use: bool = False
) -> None:
    """Logs the warnings, and raises ClusterError if there is an error.

    Where the program still has some of the GPUs `in_use`, a collective could run it out of memory, so none is tried.
    """
    if settings.preflight.skip_preflight:
        return
    announce(ACTIVITY)
    mask = Masker().text
    findings = _findings(grant, settings, announce, serving, in_use)
    for finding in findings:
        if finding.level == "warning" and not in_use:  # or it would be warned of itself
            log.warning("%s", mask(f"{_sentence(finding)}. Fix: {finding.fix}"))
    if errors := [finding for finding in findings if finding.level == "error"]:
        lines = [f"  {_sentence(finding)}\n    fix: {finding.fix}" for finding in errors[:_MOST_ERRORS]]
        if len(errors) > _MOST_ERRORS:
            lines.append(f"  and {len(errors) - _MOST_ERRORS} more")
        advice = "`muster check-env --network` shows more, and --skip-preflight starts regardless."
        raise ClusterError(mask("\n".join(["the planned nodes failed the preflight:", *lines, advice])))


def _sentence(finding: Finding) -> str:
    return f"node {finding.node}: {finding.message}" if finding.node else finding.message


def _findings(
    grant: "Grant", settings: Settings, announce: Callable[[str], None], serving: bool, in_use: bool
) -> list[Finding]:
    from muster.cluster.sites import Sites, own_host  # imports Ray

    cluster, reservation, plan = grant
    sites = Sites(
        cluster, {place.node for place in plan.ranks}, reservation.survey.facts, settings.cluster.nic
    )  # refuses a wrong --nic
    host = own_host(cluster, settings.cluster.nic)
    members = [reservation.survey.members[node] for node in dict.fromkeys(place.node for place in plan.ranks)]
    reach = OverRay(cluster, members)
    parts = ("software", "limits", *(_GPU_PARTS if plan.device == "cuda" else ()))
    answers = ask(reach, {each.name: partial(glance, each.name, parts) for each in members}, TIMEOUT_S)
    nodes = [node_or_gap(name, answer) for name, answer in answers.items()]
    nodes = [msgspec.structs.replace(node, variables=(node.variables or {}) | forwarded()) for node in nodes]
    findings = list(judge_plan(plan, nodes, serving=serving))
    findings += check_unused({node: sites.on_node(node).unused for node in sites.interfaces})
    devices = {} if serving or in_use else collective_ranks(plan, nodes)
    across_machines = not cluster.private and (serving or len(members) > 1)
    if any("node" in node.gaps for node in nodes) or not (devices or across_machines):
        return findings

    addresses = {each.name: None if cluster.private else each.address for each in members}
    environments = dict.fromkeys(devices, launcher_variables())
    with Session(reach, addresses, settings.cluster.nic, environments) as session, contextlib.ExitStack() as closers:
        session.await_peers(TIMEOUT_S)
        targets = {
            node: {peer: session.addresses[peer] for peer in peers if peer in session.addresses}
            for node, peers in planned_peers(plan, serving=serving).items()
            if node in session.addresses
        }
        if serving and not session.lost:  # the front here talks to every replica
            own = closers.enter_context(contextlib.closing(Responder(host, session.token)))
            for others in targets.values():
                others[f"{_DRIVER} ({host})"] = own.address
        links = session.try_links(targets)
        findings += [*check_lost(session), *check_links(links)]
        if devices and not _has_error(findings):
            announce("trying a collective")
            findings += _try_collective(session, devices)
    return findings


def _has_error(findings: Sequence[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)


def judge_plan(plan: Plan, nodes: Sequence[NodeReport], *, serving: bool) -> Iterator[Finding]:
    """What only muster's own ranks need is no more than a warning for another program."""

    def if_serving(findings: Iterator[Finding]) -> Iterator[Finding]:
        return findings if serving else (msgspec.structs.replace(each, level="warning") for each in findings)

    peers = planned_peers(plan, serving=serving)
    for node in nodes:
        places = [place for place in plan.ranks if place.node == node.name]
        devices = {place.gpu_device for place in places if place.gpu_device}
        yield from check_gaps(node)
        if MUSTER in node.packages and (found := node.packages[MUSTER]).version != __version__:
            message = f"muster is {found.version} here ({found.path}), and {__version__} on {_DRIVER}"
            fix = "install one version on every node; `muster upgrade NAME` then moves a running deployment to it"
            yield error(node.name, "versions", message, fix)
        if serving and node.software and "torch" not in node.packages:
            yield error(node.name, "packages", "torch is not installed", "on that node, pip install torch")
        if len(places) > 1:
            alone = serving and plan.mesh.replica_size == 1
            yield from if_serving(check_shm(node, gpu_ranks=0 if alone else len(devices)))
        if gpus := [gpu for gpu in node.gpus if {gpu.device, *(part.device for part in gpu.mig or ())} & devices]:
            yield from check_gpus(node, gpus)
            yield from if_serving(check_driver(node))
            yield from if_serving(check_toolchain(node))
            yield from _check_room(node, places)
        if devices and peers[node.name]:
            yield from check_ports(node)
            yield from check_locked_memory(node)
    if any(check_agreement(nodes)):  # of two nodes that differ, the odd one is the one unlike this machine
        differences = check_agreement([*nodes, glance(_DRIVER, ["software"])])
        yield from if_serving(
            each for each in differences if each.node != _DRIVER and not each.message.startswith(MUSTER)
        )


def check_unused(unused: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    """`unused` has, for each node, the launcher's variables that do not hold there, and why."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node, reasons in unused.items():
        for name, reason in reasons.items():
            alike[name, reason].append(node)
    for (name, reason), nodes in alike.items():
        message = f"this command's {name} is not used on {listed(nodes)}: {reason}"
        yield warning(None, "variables", message, "set it where Ray is started on each node, or unset it here")


def _check_room(node: NodeReport, places: Sequence[RankPlan]) -> Iterator[Finding]:
    """The planner saw the free memory too, but a wait for GPUs may have passed since."""
    free = {gpu.device: gpu.free_bytes for gpu in node.gpus}
    free |= {part.device: part.free_bytes for gpu in node.gpus for part in gpu.mig or ()}
    for device in dict.fromkeys(place.gpu_device for place in places):
        weights = sum(place.weight_bytes or 0 for place in places if place.gpu_device == device)
        if (room := free.get(device)) is not None and room < weights:
            message = f"GPU {device} has {in_units(room)} free, and its weights alone take {in_units(weights)}"
            yield error(node.name, "gpus", message, "stop what else runs on it, or leave it out with --exclude")


def planned_peers(plan: Plan, *, serving: bool) -> dict[str, set[str]]:
    """The other nodes that each one's ranks talk to. Replicas of a model never talk to each other."""
    groups: dict[int, set[str]] = defaultdict(set)
    for place in plan.ranks:
        groups[place.dp_rank if serving else 0].add(place.node)
    peers: dict[str, set[str]] = defaultdict(set)
    for group in groups.values():
        for node in group:
            peers[node] |= group - {node}
    return peers


def collective_ranks(plan: Plan, nodes: Sequence[NodeReport]) -> Devices:
    """A rank for each planned GPU over NCCL, else one a node over gloo. None if that would show nothing."""
    if not all("torch" in node.packages for node in nodes):
        return {}
    devices: dict[str, tuple[str | None, ...]] = {
        node.name: tuple(dict.fromkeys(place.gpu_device for place in plan.ranks if place.node == node.name))
        for node in nodes
    }
    if sum(map(len, devices.values())) < 2:
        return {}
    real = all(
        node.software
        and node.software.torch_cuda
        and set(devices[node.name]) <= {gpu.device for gpu in node.visible_gpus if gpu.mig is None}
        for node in nodes
    )
    return devices if real else dict.fromkeys(devices, (None,) * (1 if len(nodes) > 1 else 2))


def _try_collective(session: Session, devices: Devices) -> Iterator[Finding]:
    ready = session.await_testers(devices, _TORCH_IMPORT_S)
    if failures := {node: answer for node, answer in ready.items() if isinstance(answer, MusterError)}:
        for node, answer in failures.items():
            fix = "reinstall torch there, if the program needs it"
            yield warning(node, "collective", f"no collective was tried, since torch does not load: {answer}", fix)
    else:
        yield from AllReduce(session, devices, TIMEOUT_S).run(measure=False)
