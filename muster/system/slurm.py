"""How Slurm ends the job that this process is in: SIGTERM to every process, a wait, and SIGKILL."""

import contextlib
import math
import os
import re
import subprocess

_DEFAULT_KILL_WAIT_S = 30
_ASK_S = 5


def is_in_slurm_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def kill_wait_s() -> float:
    """Endless outside a job. Slurm's default where `scontrol` does not tell, as in a container."""
    if not is_in_slurm_job():
        return math.inf
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, timeout=_ASK_S, check=True).stdout
        if found := re.search(rb"^KillWait\s*= (\d+) sec", shown, re.MULTILINE):
            return int(found[1])
    return _DEFAULT_KILL_WAIT_S
