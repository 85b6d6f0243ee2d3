"""Any distributed program, started as torchrun would."""

import logging
import math
import os
import signal
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from muster.configs.settings import Settings
from muster.configs.wording import counted, listed
from muster.diagnostics.preflight import preflight
from muster.errors import ConfigError, MusterError
from muster.launcher.workloads.base import Attempt, Policy, Setup, Workload
from muster.launcher.workloads.program.attempt import ProgramAttempt
from muster.launcher.workloads.program.command import check_command, check_on_nodes
from muster.launcher.workloads.program.output import RunOutput
from muster.launcher.workloads.program.program import Program, check_per_node
from muster.launcher.workloads.program.report import ProgramError
from muster.topology.plan import Plan

if TYPE_CHECKING:
    from muster.cluster.access import Grant

log = logging.getLogger(__name__)

_DETACHED_SEARCH_S = 5


class ProgramWorkload(Workload):
    def __init__(self, settings: Settings, program: Program, output: RunOutput) -> None:
        health = settings.health
        policy = Policy(
            health.max_restarts,
            retries_first_start=True,
            backs_off=False,
            silence_s=health.orphan_timeout,
            search_s=settings.cluster.cluster_timeout,
            grace_s=health.drain_timeout,
            stop_signal=signal.SIGTERM,
            warning_signal=signal.SIGUSR1,
            can_be_replaced=False,
            fault_level="warning",
        )
        if settings.cluster.detach:  # nobody waits for it, so it waits for hardware, and says that soon
            policy = policy._replace(node_patience_s=math.inf, search_s=_DETACHED_SEARCH_S, excuses_lost_nodes=True)
        super().__init__(settings, policy)
        self._program, self._output = program, output
        self.latest: ProgramAttempt | None = None

    def check_here(self) -> None:
        """For a run on this machine alone, before anything is started."""
        executable, folder = self._program.command[0], self._program.folder
        if fault := check_command(executable, folder, {**os.environ, **self._program.variables}).fault:
            raise ConfigError(f"{executable} {fault}")

    def prepare(self, grant: "Grant", announce: Callable[[str], None], *, check: bool) -> Mapping[str, str | None]:
        """Whatever would stop the program on one node is found before it starts on any."""
        plan = grant.plan
        if self._program.per_node and (misfit := check_per_node(self._program, plan)):
            log.warning("%s", misfit)
        check_on_nodes(grant, self._program.command[0], self._program.folder, self._program.variables)
        preflight(grant, self.settings, announce, serving=False, in_use=not check)
        return dict.fromkeys(place.node for place in plan.ranks)

    def attempt(self, setup: Setup) -> Attempt:
        if not setup.served:
            name = Path(self._program.command[0]).name
            setup.journal.announce(f"starting {name}: {_summary(setup.plan)}; logs in {self._output.folder}")
        self.latest = ProgramAttempt(setup, self._program, self.settings.health, self._output)
        return self.latest

    def called(self, id: int) -> str:
        return "The run"

    def restarting(self, id: int, restarts: int) -> str:
        return f"Starting again: restart {restarts} of {self.policy.restarts}."

    def no_restart_left(self, error: MusterError, id: int, restarts: int) -> MusterError:
        spent = f"\nThat was after {counted(restarts, 'restart')}." if restarts else ""
        return ProgramError(f"{error}{spent}", error.exit_status)


def _summary(plan: Plan) -> str:
    gpus: dict[str, list[str]] = defaultdict(list)
    for place in plan.ranks:
        ids = gpus[place.node]
        if place.gpu_id is not None:
            ids.append(str(place.gpu_id))
    nodes = [f"{node} (GPU {','.join(dict.fromkeys(ids))})" if ids else node for node, ids in gpus.items()]
    return f"{counted(len(plan.ranks), 'rank')} on {listed(nodes, most=8)}"
