"""`muster launch`."""

import contextlib
import os
import socket
import threading
from typing import TYPE_CHECKING

import click

from muster.configs.cluster import ClusterSettings
from muster.configs.engine import EngineSettings
from muster.configs.health import HealthSettings
from muster.configs.layout import Layout
from muster.configs.model import ModelSettings
from muster.configs.preflight import PreflightSettings
from muster.configs.scaling import ScalingSettings
from muster.configs.server import ServerSettings
from muster.configs.settings import Settings
from muster.configs.workload import WorkloadSettings
from muster.errors import ModelError
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.peer_flags import SettingsCommand
from muster.launcher.cli.terminal import err, out
from muster.system.signals import stop_signals
from muster.system.slurm import kill_wait_s

if TYPE_CHECKING:
    from muster.launcher.controller.attached import Attached

_SHARE_OF_KILL_WAIT = 2 / 3  # for open requests; the rest is for taking everything down


@click.command(cls=SettingsCommand)
@setting_options(
    ModelSettings,
    Layout,
    ClusterSettings,
    ServerSettings,
    EngineSettings,
    HealthSettings,
    PreflightSettings,
    WorkloadSettings,
    ScalingSettings,
    leave_out={"apply_set"},
)
def launch(settings: Settings) -> int:
    """Start a model's ranks and serve the OpenAI API.

    MODEL is a hub name, a folder, or a preset. Ctrl-C stops at once; SIGTERM lets open requests finish.
    With --detach it returns once it serves. With --engine, the words after -- go to that engine.
    """
    from muster.launcher.cli.follow import follow

    with contextlib.suppress(KeyboardInterrupt):
        if (status := follow(settings)) is not None:
            return status
        _check_folder_is_here(settings)
        if _serve(settings):
            return 0
    err.print("Stopped.")
    return 0


def _check_folder_is_here(settings: Settings) -> None:
    """On a cluster, "no such folder" would puzzle someone who has just seen it on the GPU nodes."""
    from muster.cluster.forming.roster import find_roster
    from muster.cluster.session import shared_address

    folder = settings.model.model or ""
    if (
        folder.startswith("/")
        and settings.workload.engine != "command"
        and not os.path.lexists(folder)
        and (find_roster(settings) or shared_address(settings.cluster))
    ):
        raise ModelError(
            f"there is no folder {folder} on {socket.gethostname()}, where this command runs. It needs the model's "
            "config.json and tokenizer files at that path here too; only the nodes with ranks need the weights"
        )


def _drain(attached: "Attached", limit_s: float) -> None:
    """For --drain-timeout, or for `limit_s` if that is less."""
    attached.stop(drain=True)
    if limit_s < threading.TIMEOUT_MAX:
        cut = threading.Timer(limit_s, lambda: attached.stop(drain=False))
        cut.daemon = True
        cut.start()


def _serve(settings: Settings) -> bool:
    """Whether it is left running."""
    with stop_signals() as signals:
        from muster.launcher.api.deployment import start
        from muster.launcher.cli.progress import StartProgress
        from muster.launcher.cli.status_view import render_queued
        from muster.launcher.plan_view import render_plan

        with StartProgress(with_events=settings.cluster.detach) as progress:
            deployment = start(settings, on_progress=progress)
        try:
            if (attached := deployment._attached) is not None:
                limit_s = kill_wait_s() * _SHARE_OF_KILL_WAIT
                signals.on_sigterm = lambda: _drain(attached, limit_s)
            status = deployment.status()
            if status.state == "pending" and attached is None:
                out.print(render_queued(status), soft_wrap=True)
                return True
            if status.ranks:
                out.print(render_plan(deployment.plan, started=True))
            if status.ranks and not settings.workload.is_relayed:
                lead = status.ranks[0]
                decode = "from CUDA graphs" if lead.graph_batch_sizes else "eagerly"
                out.print(
                    f"Its cache holds {status.replicas[0].kv_tokens:,} tokens; "
                    f"{lead.attention_backend} attention, decoding {decode}",
                    soft_wrap=True,
                )
            out.print(f"Serving {status.model} as {deployment.name} at {deployment.url}", style="bold", soft_wrap=True)
            if len(status.fronts) > 1:
                urls = ", ".join(dict.fromkeys(str(front.url) for front in status.fronts))
                out.print(f"Its {len(status.fronts)} fronts are at {urls}", soft_wrap=True)
            if attached is None:
                err.print(f"It runs until `muster stop {deployment.name}`.")
            else:
                deployment.wait()
            return attached is None
        finally:
            signals.hold()
            deployment.close()
