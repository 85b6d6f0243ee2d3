"""A run from its settings to its exit status: reserve, check, start, and start again after a failure."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from muster.configs.settings import Settings
from muster.configs.wording import counted, listed
from muster.errors import ClusterError, ConfigError, MusterError
from muster.launcher.cluster.access import ClusterAccess, Grant
from muster.launcher.network import Address
from muster.launcher.programs import supervisor
from muster.launcher.programs.group import Group, Outcome
from muster.launcher.programs.output import RunOutput
from muster.launcher.programs.program import Process, Program, Rendezvous, check_per_node, processes_of
from muster.launcher.programs.report import ProgramError, describe_failure
from muster.launcher.programs.supervisor import Setting
from muster.topology.plan import Plan

if TYPE_CHECKING:
    from muster.launcher.cluster.nodes import Cluster, Member

log = logging.getLogger(__name__)

_ANSWER_S = 60


class Run:
    def __init__(self, name: str, settings: Settings, program: Program, output: RunOutput) -> None:
        self._name, self._settings, self._program, self._output = name, settings, program, output
        self._group: Group | None = None

    def request_stop(self, number: int) -> bool:
        """Passes the signal on to the program. False if that is not running. Safe in a signal handler."""
        if (group := self._group) is not None:
            group.request_stop(number)
        return group is not None

    def execute(self, announce: Callable[[str], None]) -> int:
        """The exit status of a run that succeeded or was stopped. Raises ProgramError for one that failed."""
        access, status = ClusterAccess(self._settings, None), None
        try:
            if access.on_this_machine:
                # Taken now: joining a private Ray puts its token among our variables.
                setting = Setting(str(Path.cwd()), dict(os.environ))
                if fault := supervisor.check_command(self._executable, setting, self._program.variables).fault:
                    raise ConfigError(f"{self._executable} {fault}")
            else:
                setting = Setting(None if _job_has_working_dir() else str(Path.cwd()), None)
            access.begin()
            with access.reserve(announce) as grant:
                status = self._supervise(grant, setting, announce)
            return status
        finally:
            access.close(status)

    @property
    def _executable(self) -> str:
        return self._program.command[0]

    def _supervise(self, grant: Grant, setting: Setting, announce: Callable[[str], None]) -> int:
        allowed, restarts = self._settings.health.max_restarts, 0
        lost: set[str] = set()
        self._check(grant, setting, announce)
        while True:
            outcome, processes, stop_requested = self._attempt(grant, setting, restarts, announce)
            if outcome.stop_signal is not None or not outcome.exit_status:
                return outcome.exit_status
            failure = describe_failure(outcome, processes, self._output)
            if restarts == allowed or stop_requested:
                spent = f"\nThat was after {counted(restarts, 'restart')}." if restarts else ""
                raise ProgramError(failure + spent, outcome.exit_status)
            restarts += 1
            log.warning("%s\nStarting again: restart %d of %d.", failure, restarts, allowed)
            if outcome.lost:
                lost |= outcome.lost.keys()
                grant = grant._replace(plan=self._plan_without(grant, lost))
                self._check(grant, setting, announce)

    def _plan_without(self, grant: Grant, nodes: Collection[str]) -> Plan:
        from muster.launcher.cluster.reservation import gpu_keys

        mesh = grant.plan.mesh
        layout = msgspec.structs.replace(
            self._settings.layout, tp=mesh.tp, pp=mesh.pp, dp=mesh.dp, device=grant.plan.device
        )
        settings = msgspec.structs.replace(self._settings, layout=layout)
        try:
            plan = grant.reservation.acquire(
                settings, None, timeout_s=settings.cluster.cluster_timeout, without_nodes=nodes
            )
        except MusterError as error:
            raise ClusterError(f"cannot start again without {listed(sorted(nodes))}: {error}") from None
        grant.reservation.keep_only(gpu_keys(plan.ranks))
        return plan

    def _check(self, grant: Grant, setting: Setting, announce: Callable[[str], None]) -> None:
        """Whatever would stop the program on one node is found before it starts on any."""
        from muster.launcher.diagnostics.preflight import preflight

        cluster, reservation, plan = grant
        warnings = list(plan.warnings)
        if self._program.per_node and (misfit := check_per_node(self._program, plan)):
            warnings.append(misfit)
        members = [reservation.survey.members[node] for node in dict.fromkeys(place.node for place in plan.ranks)]
        answers = cluster.ask(members, supervisor.check_command, self._executable, setting, self._program.variables)
        faults, folders = defaultdict(list), defaultdict(list)
        for member, answer in answers.items():
            if isinstance(answer, MusterError):
                raise answer
            if answer.fault is not None:
                faults[answer.fault].append(member.name)
            if setting.folder not in (None, answer.folder):
                folders[answer.folder].append(member.name)
        warnings += [
            f"{setting.folder} does not exist on {listed(nodes)}, where the program runs in {folder} instead"
            for folder, nodes in folders.items()
        ]
        for warning in warnings:
            log.warning("%s", warning)
        if faults:
            raise ConfigError("; ".join(f"{self._executable} {fault} on {listed(on)}" for fault, on in faults.items()))
        preflight(grant, self._settings, announce, serving=False)

    def _attempt(
        self, grant: Grant, setting: Setting, restarts: int, announce: Callable[[str], None]
    ) -> tuple[Outcome, list[Process], bool]:
        from muster.launcher.cluster.sites import Sites

        (cluster, reservation, plan), health = grant, self._settings.health
        members = reservation.survey.members
        sites = Sites(cluster, plan, reservation.survey.facts, self._settings.cluster.nic)
        addresses = {node: interface.address for node, interface in sites.interfaces.items()}
        master = members[plan.ranks[0].node]
        # A new port each time, so that nothing left of the last start can join this one.
        port_key = f"{self._name}/{restarts}"
        port = cluster.ask([master], supervisor.hold_port, port_key, timeout_s=_ANSWER_S)[master]
        if isinstance(port, MusterError):
            raise port
        meeting = Rendezvous(
            self._name, Address(addresses[master.name], port), addresses, restarts, health.max_restarts
        )
        processes = processes_of(self._program, plan, meeting, sites.environment)
        announce(f"starting {Path(self._executable).name}: {_summary(plan)}; logs in {self._output.folder}")
        own_nodes = [node for node in addresses if members[node].address == cluster.own_address]
        group = self._group = Group(
            _RayNodes(cluster, members), self._output, grace_s=health.drain_timeout, silence_s=health.orphan_timeout
        )
        try:
            return group.run(processes, setting, own_nodes=own_nodes), processes, group.stop_requested
        finally:
            self._group = None
            cluster.submit(master, supervisor.release, port_key)


class _RayNodes:
    def __init__(self, cluster: "Cluster", members: dict[str, "Member"]) -> None:
        self._cluster, self._members = cluster, members

    def call(self, node: str, function: Callable[..., Any], *args: object) -> Future[Any]:
        reference: Any = self._cluster.submit(self._members[node], function, *args)
        return reference.future()

    def explain(self, error: BaseException) -> str:
        import ray

        from muster.launcher.cluster.nodes import describe_ray_error

        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return "it ran out of memory, and Ray killed muster's agent there"
        if isinstance(error, ray.exceptions.RayActorError):
            return "Ray or muster's agent ended there, or the node cannot be reached"
        return describe_ray_error(getattr(error, "cause", error))


def _job_has_working_dir() -> bool:
    """If so, Ray has unpacked it on every node and started our agent in it."""
    return "working_dir" in json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})


def _summary(plan: Plan) -> str:
    gpus: dict[str, list[str]] = defaultdict(list)
    for place in plan.ranks:
        gpus[place.node] += [] if place.gpu_id is None else [str(place.gpu_id)]
    nodes = [f"{node} (GPU {','.join(dict.fromkeys(ids))})" if ids else node for node, ids in gpus.items()]
    return f"{counted(len(plan.ranks), 'rank')} on {listed(nodes, most=8)}"
