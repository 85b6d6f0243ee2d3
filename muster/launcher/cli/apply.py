"""`muster apply`."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from muster.configs.apply_file import read_apply_file
from muster.configs.options import read_options
from muster.configs.wording import listed
from muster.errors import ConfigError
from muster.launcher.cli.manage import force_option, jobs_url
from muster.launcher.cli.progress import ChangeProgress
from muster.launcher.cli.terminal import err, out
from muster.launcher.registry.client import open_registry
from muster.system.keys import API_KEY_VARIABLE
from muster.system.printable import printable

if TYPE_CHECKING:
    from muster.launcher.api.apply_plan import ApplyStep


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--prune", is_flag=True, help="Also stop the deployments that FILE once named, and no longer does.")
@click.option("--dry-run", is_flag=True, help="Check FILE and show what would change.")
@click.option("--address", metavar="HOST:PORT", help="The Ray cluster; FILE's, or RAY_ADDRESS, by default.")
@click.option("--no-wait", is_flag=True, help="Return once the changes have begun.")
@force_option
def apply(file: Path, prune: bool, dry_run: bool, address: str | None, no_wait: bool, force: bool) -> int:
    """Start and change detached deployments until they match FILE.

    FILE has `deployments:`, a map from each name to its settings. Settings at its top are defaults for all.
    Deployments that name one port share it.
    """
    from muster.launcher.api.apply import carry_out
    from muster.launcher.api.apply_plan import ApplyPlan

    key = read_options({"--api-key": os.environ.get(API_KEY_VARIABLE) or None})
    wanted = read_apply_file(file.expanduser(), key, read_options({"--address": address}))
    if jobs_url(wanted.address):
        raise ConfigError("apply needs the Ray cluster's own address, such as HOST:6379, on one of its nodes")
    wait, progress = not (no_wait or dry_run), ChangeProgress()
    with (
        open_registry(wanted.address) as registry,
        contextlib.closing(
            ApplyPlan(registry, wanted, prune=prune, wait=wait, force=force, on_progress=progress)
        ) as plan,
    ):
        for step in plan.steps:
            out.print(printable(f"{step.verb:<6} {step.name}{_details(step)}"), soft_wrap=True)
        if plan.left_alone:
            err.print(f"Not in the file, and left running: {listed(plan.left_alone, 50)}. --prune stops them.")
        if all(step.verb == "keep" for step in plan.steps):
            out.print("Nothing to change.")
        if dry_run:
            return 0
        try:
            for step in carry_out(registry, plan, wait=wait, on_progress=progress):
                _report(step, wait)
        except KeyboardInterrupt:
            err.print("What has begun goes on. Apply the file again for the rest.")
            raise
        return int(any(step.error for step in plan.steps))


def _details(step: "ApplyStep") -> str:
    if step.launch is not None:
        return f": {step.launch.record.model} at {step.launch.record.url}"
    return f": {'; '.join(step.details)}" if step.details else ""


def _report(step: "ApplyStep", wait: bool) -> None:
    if step.error is not None:
        click.echo(printable(f"error: {step.name}: {step.error}"), err=True)
    elif step.verb != "keep" and wait and step.client is not None:
        outcome = "is stopped" if step.verb == "stop" else f"serves at {step.client.record.url}"
        if (latest := step.client.record.latest) and latest.state == "pending":
            outcome = f"is {printable(latest.detail)}"
        err.print(f"{step.name} {outcome}.", soft_wrap=True)
