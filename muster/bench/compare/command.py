"""`muster bench compare`: several servers, one after the other, under one HTTP client."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import IO

import click
from rich import box
from rich.table import Table
from rich.text import Text

from muster.bench.compare.client import Client
from muster.bench.shapes import (
    LOAD_KINDS,
    Conversations,
    Load,
    chosen_shapes,
    first_token_label,
    parse_conversations,
    parse_load,
    shape_options,
)
from muster.errors import ConfigError, DeploymentError
from muster.launcher.cli.terminal import err, out
from muster.system.network import LOOPBACK, Address
from muster.system.processes import ProcessId, end_processes

_START_S = 1800
_STOP_S = 30
_PROBE_TOKENS = 16


@click.command()
@click.argument("servers", metavar="NAME=COMMAND...", nargs=-1, required=True)
@click.option("--port", type=click.IntRange(1, 65535), default=30000, show_default=True, help="Where each one listens.")
@click.option("--vocab", type=click.IntRange(1), default=16000, show_default=True, help="Prompts use ids below this.")
@shape_options
@click.option(
    "--load",
    "loads",
    metavar="CLIENTSxPROMPT+REPLY[:KIND]",
    multiple=True,
    help=f"Time clients that send one request after another, of about this size. KIND is {', '.join(LOAD_KINDS)}.",
)
@click.option(
    "--conversations",
    metavar="CLIENTSxCONTEXT+TURN+REPLY",
    multiple=True,
    help="Time clients that add one turn after another to a context of their own.",
)
@click.option("--new-tokens", type=click.IntRange(16), default=512, show_default=True, help="For each decode.")
@click.option("--repeats", type=click.IntRange(1, 100), default=3, show_default=True, help="The median is reported.")
@click.option("--start-once", is_flag=True, help="Leave out the second start.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def compare(
    servers: tuple[str, ...],
    port: int,
    vocab: int,
    prompts: tuple[int, ...],
    decodes: tuple[str, ...],
    loads: tuple[str, ...],
    conversations: tuple[str, ...],
    new_tokens: int,
    repeats: int,
    start_once: bool,
    as_json: bool,
) -> None:
    """Time servers that have SGLang's /generate: start-up, first token, decode and mixed loads.

    Each COMMAND is started, measured, stopped, and started once more for its warm start. No shell sees it.
    Each case first runs once untimed, since a server may compile for a new shape.
    """
    commands = dict(map(_named_command, servers))
    lengths, shapes = chosen_shapes(prompts, decodes, loads + conversations)
    mixes: list[Load | Conversations] = [*map(parse_load, loads), *map(parse_conversations, conversations)]
    if len(commands) < len(servers):
        raise ConfigError("two servers have the same name")
    address = Address(LOOPBACK, port)
    client = Client(address, vocab)
    figures: dict[str, dict[str, float]] = {name: {} for name in commands}

    def record(name: str, case: str, value: float) -> None:
        figures[name][case] = round(value, 3)
        err.print(f"{name}: {case} = {value:.4g}")

    for name, command in commands.items():
        with running(name, command, address, client) as start_s:
            record(name, "first start, s", start_s)
            for length in lengths:
                runs = [client.first_token_ms(length) for _ in range(1 + repeats)][1:]
                record(name, first_token_label(length), statistics.median(runs))
            for shape in shapes:
                runs = [client.step_ms(*shape, new_tokens) for _ in range(1 + repeats)][1:]
                record(name, shape.label, statistics.median(runs))
            for load in mixes:
                rates, gaps = zip(*[client.throughput(load) for _ in range(1 + repeats)][1:], strict=True)
                record(name, f"{load.label}, tokens/s", statistics.median(rates))
                record(name, f"{load.label}, p99 gap, ms", statistics.median(gaps))
        if not start_once:
            with running(name, command, address, client) as start_s:
                record(name, "second start, s", start_s)

    if as_json:
        click.echo(json.dumps({"schema": 1, "servers": figures}))
    else:
        out.print(_table(figures))


def _named_command(text: str) -> tuple[str, list[str]]:
    name, _, command = text.partition("=")
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"[\w.-]+", name) and (words := shlex.split(command)):
            return name, words
    raise ConfigError(f"{text!r} is not NAME=COMMAND, such as 'muster=muster launch MODEL'")


@contextlib.contextmanager
def running(name: str, command: list[str], address: Address, client: Client) -> Iterator[float]:
    """Yields the seconds from the command to its first token."""
    with contextlib.suppress(OSError), socket.create_connection(address, timeout=1):
        raise ConfigError(f"port {address.port} is already in use, so another server would be measured")
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        try:
            server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            raise ConfigError(f"cannot start {command[0]}: {error.strerror}") from None
        identity = ProcessId.of(server.pid)
        try:
            while not _answers(client):
                if server.poll() is not None or time.perf_counter() - began > _START_S:
                    raise ConnectionError(f"no first token came on port {address.port}")
                time.sleep(0.05)
            yield time.perf_counter() - began
        except OSError as error:
            raise DeploymentError(f"{name}: {error}. Its last lines:\n{_last_lines(log)}") from None
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_S)
            end_processes([identity], _STOP_S)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # its own session, so only what it left behind


def _answers(client: Client) -> bool:
    try:
        client.first_token_ms(_PROBE_TOKENS)
    except OSError:
        return False
    return True


def _last_lines(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
    return log.read().decode(errors="replace").strip()


def _table(figures: dict[str, dict[str, float]]) -> Table:
    first, *others = figures
    headings = ["", *figures, *(f"{other} / {first}" for other in others)]
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for case, ours in figures[first].items():
        values = [f"{each[case]:.4g}" for each in figures.values()]
        table.add_row(Text(case), *values, *(f"{figures[other][case] / ours:.2f}" for other in others))
    return table
