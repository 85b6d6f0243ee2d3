"""Showing a status once, or again and again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import click
import msgspec
from rich.console import RenderableType
from rich.live import Live

from muster.launcher.cli.terminal import out

T = TypeVar("T")

WATCH_S = 1.0


@contextlib.contextmanager
def showing(render: Callable[[T], RenderableType], *, watch: bool, as_json: bool) -> Iterator[Callable[[T], None]]:
    """Yields what shows one. On a terminal, each that is watched replaces the one before."""
    if as_json:
        yield lambda status: click.echo(msgspec.json.encode(status))
    elif watch and out.is_terminal:
        with Live(console=out, auto_refresh=False) as live:
            yield lambda status: live.update(render(status), refresh=True)
    else:
        yield lambda status: out.print(render(status))
