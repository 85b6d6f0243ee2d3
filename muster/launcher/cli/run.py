"""`muster run`."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

import click

from muster.configs.cluster import ClusterSettings
from muster.configs.health import HealthSettings
from muster.configs.layout import Layout
from muster.configs.preflight import PreflightSettings
from muster.configs.settings import Settings
from muster.errors import ConfigError
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.peer_flags import SettingsCommand
from muster.launcher.workloads.program.program import Program, read_variables
from muster.system.paths import deployment_name, private_folder, state_folder
from muster.system.processes import WARNINGS
from muster.system.signals import stop_signals

# These settings mean a little less for a program that muster cannot see into.
_HEALTH = {
    "max_restarts": (0, "Times to start all ranks again after a failure."),
    "drain_timeout": (15.0, "Seconds that ranks get to save after a warning, and to end after a stop."),
    "orphan_timeout": (30.0, "Seconds of silence after which a node counts as lost, and ends its own ranks."),
}
DEFAULTS = {name: default for name, (default, _) in _HEALTH.items()}


@click.command(cls=SettingsCommand, context_settings={"allow_interspersed_args": False})
@setting_options(
    Layout,
    ClusterSettings,
    HealthSettings,
    PreflightSettings,
    leave_out={"attn_dp_size", "ep", "pp_layers", "apply_set", *HealthSettings.__struct_fields__} - _HEALTH.keys(),
    defaults=DEFAULTS,
)
@click.option(
    "--min-dp",
    type=click.IntRange(min=1),
    metavar="N",
    help="Go on with a --dp as low as this while nodes are missing.",
)
@click.option(
    "--hang-timeout",
    type=float,
    metavar="SECONDS",
    help="Count it as failed when no rank has made progress for so long.",
)
@click.option("--per-node", is_flag=True, help="Start COMMAND once a node, and fill in {node_rank} and its like.")
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="A variable for COMMAND; may be repeated.")
@click.option("--log-dir", type=click.Path(path_type=Path), help="Where to keep each rank's output.")
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.pass_context
def run(
    context: click.Context,
    settings: Settings,
    min_dp: int | None,
    hang_timeout: float | None,
    per_node: bool,
    env: tuple[str, ...],
    log_dir: Path | None,
    command: tuple[str, ...],
) -> None:
    """Start COMMAND once a rank, on the planned nodes and GPUs, with torchrun's variables.

    The first rank to fail stops the others, and its exit status is ours. Ctrl-C and SIGTERM are passed on to the ranks;
    a second one kills them. SIGUSR1 and SIGUSR2 are passed on, and stop nothing. With --per-node, {nnodes},
    {node_rank}, {node_addr}, {dist_init_addr}, {master_addr}, {master_port}, {tp}, {pp}, {dp} and {headless} are
    filled in.
    """
    # A batch system sends these to every process of a job. Ray's would die of them, but they inherit this mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)
    from muster.launcher.cli.follow import follow
    from muster.launcher.workloads.program.command import own_folder

    program = Program(command, read_variables(env), per_node, own_folder(), hang_timeout)
    if min_dp is not None and settings.layout.dp != "auto" and min_dp > settings.layout.dp:
        raise ConfigError(
            f"--min-dp {min_dp} is more than --dp {settings.layout.dp}, which is the most that it runs with"
        )
    name = run_name(settings, command)
    if (status := follow(settings)) is not None:
        context.exit(status)
    with stop_signals(), contextlib.ExitStack() as closers:
        from muster.launcher.cli.running import run_program

        folder = log_dir.expanduser() if log_dir else closers.enter_context(_default_log_folder(name))
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot keep the logs in {folder}: {error.strerror}; choose a --log-dir") from None
        context.exit(run_program(name, settings, program, folder.absolute(), min_dp))


def run_name(settings: Settings, command: tuple[str, ...]) -> str:
    """Without --name, a run is named after its script if it plainly has one, and else after its executable."""
    script = command[1:] and command[1].endswith(".py") and not command[1].startswith("-")
    return deployment_name(settings.cluster.name, command[1].removesuffix(".py") if script else command[0])


@contextlib.contextmanager
def _default_log_folder(name: str) -> Iterator[Path]:
    folder = state_folder() / "runs" / name
    with contextlib.suppress(OSError):  # the caller will say what is wrong
        private_folder(folder)
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # if nothing was started


def _reword_help() -> None:
    texts = {name: f"{text}  [default: {default:g}]" for name, (default, text) in _HEALTH.items()}
    texts["dp"] = "Replicas. COMMAND starts tp x pp x dp times in all.  [default: 1]"
    texts["detach"] = "Return once the ranks have started, and leave them running."
    texts["name"] = "The name of the run, of its log folder and, if it is submitted, of its job."
    for option in run.params:
        if isinstance(option, click.Option):
            option.help = texts.get(option.opts[0].removeprefix("--").replace("-", "_"), option.help)


_reword_help()
