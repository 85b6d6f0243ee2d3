"""Whether a node can run a program."""

import json
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from muster.configs.wording import listed
from muster.errors import ConfigError, MusterError
from muster.launcher.agent.start import ray_node_environment

if TYPE_CHECKING:
    from muster.cluster.access import Grant

log = logging.getLogger(__name__)


class Readiness(NamedTuple):
    folder: str  # that it would run in
    fault: str | None  # why it cannot be started here


def check_command(executable: str, wanted_folder: str | None, environment: Mapping[str, str]) -> Readiness:
    folder, fault = Path(wanted_folder) if wanted_folder and Path(wanted_folder).is_dir() else Path.cwd(), None
    if os.sep not in executable:
        path = [str(folder / entry) for entry in os.get_exec_path(environment)]
        if shutil.which(executable, path=os.pathsep.join(path)) is None:
            fault = "is not on the PATH"
            if (folder / executable).is_file():
                fault += f" (for the file in {folder}, write ./{executable} or name its interpreter)"
    elif not (file := folder / executable).exists():
        fault = "does not exist" + ("" if Path(executable).is_absolute() else f" in {folder}")
    elif not (file.is_file() and os.access(file, os.X_OK)):
        fault = "is not an executable file"
        if executable.endswith(".py"):
            fault += " (write `python` before it)"
    return Readiness(str(folder), fault)


def check_on_ray_node(executable: str, wanted_folder: str | None, variables: Mapping[str, str]) -> Readiness:
    return check_command(executable, wanted_folder, ray_node_environment() | dict(variables))


def check_on_nodes(grant: "Grant", executable: str, wanted_folder: str | None, variables: Mapping[str, str]) -> None:
    """Raises ConfigError. A private cluster's one node is this machine, which is checked before it starts."""
    cluster, reservation, plan = grant
    nodes = dict.fromkeys(place.node for place in plan.ranks)
    members = [] if cluster.private else [reservation.survey.members[node] for node in nodes]
    faults, folders = defaultdict(list), defaultdict(list)
    for member, answer in cluster.ask(members, check_on_ray_node, executable, wanted_folder, variables).items():
        if isinstance(answer, MusterError):
            raise answer
        if answer.fault is not None:
            faults[answer.fault].append(member.name)
        if wanted_folder not in (None, answer.folder):
            folders[answer.folder].append(member.name)
    for folder, there in folders.items():
        log.warning(
            "%s does not exist on %s, where the program runs in %s instead", wanted_folder, listed(there), folder
        )
    if faults:
        raise ConfigError("; ".join(f"{executable} {fault} on {listed(on)}" for fault, on in faults.items()))


def own_folder() -> str | None:
    """None in a job with a working folder: Ray has unpacked that on every node, and our agents start in it."""
    runtime = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    return None if "working_dir" in runtime else str(Path.cwd())
