"""`muster submit`."""

import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from muster.configs.documents import read_document
from muster.configs.fields import dashed
from muster.configs.server import ServerSettings
from muster.configs.settings import Settings
from muster.configs.variables import escaped
from muster.configs.workload import WorkloadSettings
from muster.errors import ClusterError, ConfigError
from muster.launcher.cli.main import cli
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.run import DEFAULTS as RUN_DEFAULTS
from muster.launcher.cli.run import run_name
from muster.launcher.cli.terminal import err
from muster.launcher.jobs.entry import Parcel
from muster.launcher.workloads.program.program import Program, read_variables
from muster.system.keys import API_KEY_VARIABLE
from muster.system.network import Address
from muster.system.paths import deployment_name

if TYPE_CHECKING:
    from muster.launcher.jobs.submission import Submission

_COMMANDS = ("launch", "run", "check-env")
_OTHER_CLUSTER = ("address", "node-rank", "dist-init-addr")
_CLEAR_UP_S = 15
_SHELL_FOUND_NOTHING = 127
_INTERRUPTED = 130


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--address",
    metavar="URL",
    envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"],
    help="Ray's dashboard, such as http://10.0.0.1:8265; RAY_API_SERVER_ADDRESS or RAY_ADDRESS by default.",
)
@click.option("--no-wait", is_flag=True, help="Print the job's id and return.")
@click.option("--working-dir", type=click.Path(path_type=Path), help="A folder to send along and run in.")
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="A variable for the job; may be repeated.")
@click.option("--python", metavar="PATH", default="python", help="The head's interpreter, if it is not `python`.")
@click.argument("arguments", nargs=-1, metavar="(launch | run | check-env) ...")
@click.pass_context
def submit(
    context: click.Context,
    address: str | None,
    no_wait: bool,
    working_dir: Path | None,
    env: tuple[str, ...],
    python: str,
    arguments: tuple[str, ...],
) -> None:
    """Run a muster command as a job on a Ray cluster, follow its log, and exit with its status.

    The cluster needs muster's dependencies, but not muster. Its token is read from RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH
    or ~/.ray/auth_token. Ctrl-C leaves the job running; status, logs and stop take the same --address.
    """
    name, settings, parcel = pack(context, list(arguments), read_variables(env))
    if address is None:
        raise ConfigError(f"name Ray's dashboard before `{arguments[0]}`, as in --address http://10.0.0.1:8265")

    import asyncio

    from muster.launcher.jobs.submission import Submission

    stop_wait_s = math.ceil(settings.health.drain_timeout) + _CLEAR_UP_S
    submission = Submission(name, parcel, stop_wait_s, working_dir and working_dir.expanduser(), python)
    context.exit(asyncio.run(_submit(address, submission, settings.server, wait=not no_wait)))


def submit_change(url: str, *more_flags: str) -> NoReturn:
    """Runs the present command, which changes a deployment, as a job there. Its paths are then the head's."""
    context = click.get_current_context()
    words = sys.argv[1:]
    own = words.index("--") if "--" in words else len(words)
    flags, kind = _without("--config", _without("--address", words[:own])), context.command.name or ""
    parcel = Parcel([*flags, *more_flags, *words[own:]], _settings_in(context.params.get("config")), {}, {})

    import asyncio

    from muster.launcher.jobs.submission import Submission

    submission = Submission(deployment_name(None, kind), parcel, _CLEAR_UP_S, None, "python")
    context.exit(asyncio.run(_submit(url, submission, ServerSettings(), wait=True)))


def pack(context: click.Context, arguments: list[str], variables: dict[str, str]) -> tuple[str, Settings, Parcel]:
    """Reads the command as the cluster will, so that a mistake in it is refused here and at once."""
    if not arguments or arguments[0] not in _COMMANDS:
        raise ConfigError("name the command to submit after submit's own flags: launch, run or check-env")
    kind, *flags = arguments
    command = cli.get_command(context, kind)
    assert command is not None
    with command.make_context(kind, list(flags), parent=context) as parsed:
        given: dict[str, Any] = {"config": None} | parsed.params
        read = setting_options(ServerSettings, WorkloadSettings, defaults=RUN_DEFAULTS if kind == "run" else None)
        settings: Settings = read(lambda settings, **_: settings)(**given)
    for flag in _OTHER_CLUSTER:
        if given.get("setting_" + flag.replace("-", "_")) is not None:
            raise ConfigError(
                f"--{flag} cannot follow `{kind}`: a job runs on the cluster that it is submitted to, "
                f"whose --address goes before `{kind}`"
            )

    program: tuple[str, ...] = given.get("command") or ()
    if kind == "launch" and "--" in flags:
        program = tuple(flags[flags.index("--") :])
    del flags[len(flags) - len(program) :]
    own_variables = {}
    if kind != "check-env" and settings.cluster.detach:
        raise ConfigError(f"a job needs no --detach: `muster submit --no-wait {kind} ...` returns at once")
    if kind == "run":
        # A NAME without a value means its value here, not on the head.
        ranks_variables = Program(program, variables | read_variables(given["env"])).variables
        flags = [*(f"--env={name}={value}" for name, value in ranks_variables.items()), *_without("--env", flags)]
        name = run_name(settings, program)
    elif kind == "launch":
        name = deployment_name(settings.cluster.name, settings.served())
        if API_KEY_VARIABLE in os.environ.keys() - variables.keys():
            own_variables[API_KEY_VARIABLE] = os.environ[API_KEY_VARIABLE]
    else:
        name = deployment_name(None, kind)
    if kind != "check-env":
        flags = ["--name", name, *flags]

    config = _settings_in(given["config"])
    return name, settings, Parcel([kind, *_without("--config", flags), *program], config, variables, own_variables)


def _settings_in(config: str | None) -> dict[str, Any] | None:
    """The file has been checked already."""
    if config is None:
        return None
    document = read_document(Path(config).expanduser()) or {}
    assert isinstance(document, dict)
    return escaped({key: value for key, value in document.items() if dashed(key) not in _OTHER_CLUSTER})


def _without(flag: str, arguments: list[str]) -> list[str]:
    kept, rest = [], iter(arguments)
    for argument in rest:
        if argument == flag:
            next(rest, None)
        elif not argument.startswith(f"{flag}="):
            kept.append(argument)
    return kept


async def _submit(address: str, submission: "Submission", front: ServerSettings, *, wait: bool) -> int:
    import asyncio

    from muster.launcher.jobs.following import exit_status, follow_job, how_to_reach, unlogged_cause, write_log
    from muster.launcher.jobs.server import connect
    from muster.launcher.jobs.submission import submit_job

    kind, *flags = submission.parcel.arguments
    serves, as_json = kind == "launch", kind in ("check-env", "keys", "usage") and "--json" in flags
    held: list[str] = []
    async with connect(address) as server:
        job_id = await submit_job(server, submission)
        _say(f"Submitted {submission.name} as job {job_id}")
        if not wait:
            click.echo(job_id)
            if serves and front.port:
                served = f"{front.scheme}://{Address(front.host.strip('[]'), front.port)}"
                _say(f"Once it serves: {how_to_reach(served.replace('localhost', '127.0.0.1'), server.host)}")
            _say(f"To see how it does: muster status --address {server.url} {submission.name}")
            return 0
        show = _announcing(server.host) if serves else held.append if as_json else write_log
        try:
            job = await follow_job(server, job_id, show)
        except asyncio.CancelledError:
            _say(f"\nThe job goes on. To end it: muster stop --address {server.url} {submission.name}")
            return _INTERRUPTED
    print_json_apart("".join(held))
    if cause := unlogged_cause(job):
        click.echo(f"error: job {job_id} failed: {cause}", err=True)
    elif job.driver_exit_code == _SHELL_FOUND_NOTHING and f"{submission.python}: not found" in (job.message or ""):
        raise ClusterError(f"the cluster's head has no `{submission.python}`; name its interpreter with --python")
    elif job.status == "STOPPED":
        _say(f"Job {job_id} was stopped.")
    return exit_status(job)


def _announcing(head: str) -> Callable[[str], None]:
    """Prints a launch's log, and adds how to reach it as soon as it serves."""
    from muster.launcher.jobs.following import how_to_reach, served_url, write_log

    last_line: str | None = ""

    def show(text: str) -> None:
        nonlocal last_line
        write_log(text)
        if last_line is not None:
            served = served_url(last_line + text)
            last_line = None if served else (last_line + text).rpartition("\n")[2]
            if served:
                _say(how_to_reach(served, head))

    return show


def print_json_apart(log: str) -> None:
    """Ray keeps one log of both streams, and standard output must hold the JSON alone."""
    for brace in re.finditer(r"^\{", log, re.MULTILINE):
        with contextlib.suppress(ValueError):
            end = json.JSONDecoder().raw_decode(log, brace.start())[1]
            click.echo(log[brace.start() : end])
            log = log[: brace.start()] + log[end:].lstrip("\n")
            break
    click.echo(log, err=True, nl=False)


def _say(line: str) -> None:
    err.print(line, soft_wrap=True)
