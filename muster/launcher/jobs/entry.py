"""A submitted job's entry point: `python -m muster.launcher.jobs.entry JOB_ID`.

Ray runs an entry point through a shell, and shows it, the metadata and the runtime environment to whoever lists jobs.
So the arguments, variables and settings come apart from these, in a parcel that the submitter put into the cluster's
key-value store, which the Jobs API can write but not read. This takes it out and becomes the `muster` command.

No other package is imported at the top, so that a missing package gets a message.
"""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from muster.cluster.ray_internals import Store

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_VARIABLES_KEY = "MUSTER_JOB_VARIABLES_KEY"
_STORE_S = 30


class Parcel(NamedTuple):
    arguments: list[str]  # the subcommand first
    config: dict[str, Any] | None
    variables: dict[str, str]  # for every process of the job
    own_variables: dict[str, str]  # for the command alone


def parcel_name(job_id: str) -> str:
    return f"{job_id}-parcel.zip"  # the server takes only names that it knows as archives


def adopt_variables() -> None:
    """Ray calls this in each worker of the job as it starts."""
    _set_variables(json.loads(Store(None).get(os.environ[_VARIABLES_KEY]) or "{}"))


def _set_variables(variables: Mapping[str, str]) -> None:
    shipped = os.environ.get("PYTHONPATH", "")  # where our own code is
    os.environ.update(variables)
    if "PYTHONPATH" in variables:
        os.environ["PYTHONPATH"] += os.pathsep + shipped


@contextlib.contextmanager
def _shared_with_workers(store: Store, job_id: str, variables: Mapping[str, str]) -> Iterator[None]:
    """What `env_vars` in a runtime environment would do, without showing the values."""
    key = f"muster/{job_id}/variables"
    store.put(key, json.dumps(variables).encode())
    config = json.loads(os.environ[_JOB_CONFIG])
    config["runtime_env"]["worker_process_setup_hook"] = "muster.launcher.jobs.entry.adopt_variables"
    config["runtime_env"].setdefault("env_vars", {})[_VARIABLES_KEY] = key
    os.environ[_JOB_CONFIG] = json.dumps(config)
    try:
        yield
    finally:
        store.delete(key)


def _run(job_id: str) -> None:
    store, key = Store(None, os.environ["RAY_ADDRESS"], _STORE_S), f"gcs://{parcel_name(job_id)}"
    if not (data := store.get(key)):
        sys.exit("error: the job's arguments are gone, since Ray keeps them for ten minutes only; submit it again")
    store.delete(key)
    parcel = Parcel(*json.loads(data))
    _set_variables(parcel.variables | parcel.own_variables)
    command, *arguments = parcel.arguments
    with contextlib.ExitStack() as held:
        if parcel.variables:
            held.enter_context(_shared_with_workers(store, job_id, parcel.variables))
        if parcel.config is not None:
            file = held.enter_context(tempfile.TemporaryFile("w+"))  # it has no name, so nothing is left behind
            json.dump(parcel.config, file)
            file.seek(0)
            arguments = ["--config", f"/dev/fd/{file.fileno()}", *arguments]
        from muster.launcher.cli.main import main

        sys.argv = ["muster", command, *arguments]
        main()


if __name__ == "__main__":
    try:
        _run(sys.argv[1])
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: {sys.executable} on the cluster's head lacks the package {error.name}. "
            "Install muster's dependencies on every node, or name another interpreter with --python"
        )
