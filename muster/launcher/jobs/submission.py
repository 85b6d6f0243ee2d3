"""Turning a muster command into a Ray job."""

import asyncio
import importlib.metadata
import json
import logging
import secrets
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import InvalidVersion, Version

from muster.errors import ClusterError, ConfigError
from muster.launcher.jobs.archives import own_code, working_folder
from muster.launcher.jobs.entry import Parcel, parcel_name
from muster.launcher.jobs.server import JobServer, Unavailable
from muster.system.users import USER_VARIABLE, current_user

log = logging.getLogger(__name__)

OLDEST_RAY = Version("2.61")
STOP_WAIT_VARIABLE = "RAY_JOB_STOP_WAIT_TIME_S"


@dataclass(frozen=True)
class Submission:
    name: str
    parcel: Parcel = field(repr=False)
    stop_wait_s: int  # from the SIGTERM of a stop until Ray kills the job
    working_dir: Path | None = None
    python: str = "python"


async def submit_job(server: JobServer, submission: Submission) -> str:
    """Returns the job's id."""
    if remark := compare_versions(server.ray_version, importlib.metadata.version("ray")):
        log.warning("%s", remark)
    for job in await server.jobs():
        if job.name == submission.name and not job.over:
            raise ConfigError(f"{submission.name} is already running there, as job {job.id}; choose another --name")

    job_id, parcel = f"{submission.name}-{secrets.token_hex(4)}", submission.parcel
    parcel = parcel._replace(own_variables=parcel.own_variables | {USER_VARIABLE: (owner := current_user())})
    stop_wait = parcel.variables.get(STOP_WAIT_VARIABLE, str(submission.stop_wait_s))
    runtime_env: dict[str, object] = {"env_vars": {STOP_WAIT_VARIABLE: stop_wait}}
    if submission.working_dir is not None:
        archive = await asyncio.to_thread(working_folder, submission.working_dir)
        runtime_env["working_dir"] = await server.put_package(*archive)
    runtime_env["py_modules"] = [await server.put_package(*own_code())]
    await server.put_package(parcel_name(job_id), json.dumps(parcel).encode())
    request = {
        "submission_id": job_id,
        "entrypoint": shlex.join(["exec", submission.python, "-P", "-m", "muster.launcher.jobs.entry", job_id]),
        "runtime_env": runtime_env,
        "metadata": {"muster.name": submission.name, "muster.command": parcel.arguments[0], "muster.owner": owner},
    }
    try:
        await server.submit(request)
    except Unavailable:
        if await server.job(job_id) is None:  # or only the answer was lost
            raise
    return job_id


def compare_versions(theirs: str, ours: str) -> str | None:
    """Refuses a Ray that muster cannot run on. Any other difference is harmless, as a job uses the cluster's Ray."""
    try:
        too_old = Version(theirs).release < OLDEST_RAY.release
    except InvalidVersion:
        too_old = False
    if too_old:
        raise ClusterError(f"the cluster runs Ray {theirs}, and muster needs {OLDEST_RAY} or later; upgrade its nodes")
    if theirs != ours:
        return f"the cluster runs Ray {theirs} and this machine has {ours}; the job will use the cluster's"
    return None
