"""Whether a node can run a program. Called on the node."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from muster.launcher.agent.start import ray_node_environment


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
        fault = "is not an executable file" + " (write `python` before it)" * executable.endswith(".py")
    return Readiness(str(folder), fault)


def check_on_ray_node(executable: str, wanted_folder: str | None, variables: Mapping[str, str]) -> Readiness:
    return check_command(executable, wanted_folder, ray_node_environment() | dict(variables))
