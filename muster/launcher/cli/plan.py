"""`muster plan`: show where every rank would go, and start nothing."""

import json
import shlex

import click
import msgspec
from rich.console import Console

from muster.configs.options import SECTIONS
from muster.configs.settings import Settings
from muster.launcher.cli.launch import launch
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.peer_flags import SettingsCommand
from muster.launcher.plan_view import plan_json, render_plan
from muster.launcher.planning import plan_from
from muster.launcher.workloads.http.commands import planned_commands


@click.command(cls=SettingsCommand)
@setting_options(*SECTIONS.values(), leave_out={"apply_set"})
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def plan(settings: Settings, as_json: bool, **_launch_only: object) -> None:
    """Show each rank's node, GPU, layers and memory, without starting anything. Takes every flag of launch.

    MODEL is a hub name, a folder or a preset, such as deepseek-v3.2 or demo; only its config.json is read. The
    hardware is --gpu, --nnodes with --gpus-per-node, a --cluster file, the Ray cluster at --address, or else this
    machine.
    """
    result = plan_from(settings)
    commands = planned_commands(settings, result) if settings.workload.is_relayed else []
    if as_json:
        click.echo(json.dumps(plan_json(result) | ({"commands": msgspec.to_builtins(commands)} if commands else {})))
    else:
        Console().print(render_plan(result))
        for each in commands:
            variables = (f"{name}={shlex.quote(value)}" for name, value in each.environment.items())
            click.echo(f"\nReplica {each.dp_rank} on {each.node}:")
            click.echo("  " + " ".join([*variables, shlex.join(each.arguments)]))


plan.params += [flag for flag in launch.params if flag.name not in {own.name for own in plan.params}]
