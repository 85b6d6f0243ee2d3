"""The `muster` command. A subcommand's module is imported when it is used, and none needs torch or Ray for --help."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

import click

from muster.errors import MusterError
from muster.launcher.cli.terminal import show_log
from muster.version import __version__

_COMMANDS = {
    "demo": "muster.launcher.cli.demo:demo",
    "plan": "muster.launcher.cli.plan:plan",
    "launch": "muster.launcher.cli.launch:launch",
    "run": "muster.launcher.cli.run:run",
    "submit": "muster.launcher.cli.submit:submit",
    "check-env": "muster.launcher.cli.check_env:check_env",
    "status": "muster.launcher.cli.manage:status",
    "logs": "muster.launcher.cli.manage:logs",
    "apply": "muster.launcher.cli.apply:apply",
    "stop": "muster.launcher.cli.manage:stop",
    "scale": "muster.launcher.cli.change:scale",
    "update": "muster.launcher.cli.change:update",
    "rollback": "muster.launcher.cli.change:rollback",
    "upgrade": "muster.launcher.cli.change:upgrade",
    "restore": "muster.launcher.cli.restore:restore",
    "sleep": "muster.launcher.cli.change:sleep",
    "wake": "muster.launcher.cli.change:wake",
    "drain": "muster.launcher.cli.change:drain",
    "undrain": "muster.launcher.cli.change:undrain",
    "keys": "muster.launcher.cli.keys:keys",
    "usage": "muster.launcher.cli.keys:usage",
    "report": "muster.launcher.cli.report:report",
    "health": "muster.launcher.cli.health:health",
    "quota": "muster.launcher.cli.quota:quota",
    "bench": "muster.launcher.cli.main:bench",
}
_BENCHMARKS = {
    "serve": "muster.bench.serve.command:serve",
    "kernels": "muster.bench.kernels.command:kernels",
    "step": "muster.bench.step.command:step",
    "compare": "muster.bench.compare.command:compare",
}
_INTERRUPTED = 130


class LazyGroup(click.Group):
    def __init__(self, *args: Any, lazy: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lazy = lazy

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._lazy)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._lazy:
            return None
        module, _, attribute = self._lazy[cmd_name].partition(":")
        return getattr(importlib.import_module(module), attribute)


@click.group(
    cls=LazyGroup, lazy=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="muster")
def cli() -> None:
    """Put a model, or any distributed program, on a GPU cluster."""


@click.group(cls=LazyGroup, lazy=_BENCHMARKS)
def bench() -> None:
    """Measure muster, beside its peers where it has any."""


def main(command: click.Command = cli, name: str = "muster") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell must not end a command
        sys.stdout.reconfigure(errors="backslashreplace")
    show_log(logging.INFO)
    try:
        status = command.main(prog_name=name, standalone_mode=False)
    except MusterError as error:
        click.echo(f"error: {error}", err=True)
        status = error.exit_status
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        status = _INTERRUPTED
    _exit(status if isinstance(status, int) else 0)


def _exit(status: int) -> None:
    if "ray" in sys.modules:
        from muster.cluster.session import is_abandoned

        if is_abandoned():  # Ray's own exit would wait for its head
            sys.stdout.flush()
            os._exit(status)
    sys.exit(status)
