"""`muster report`."""

import contextlib
import io
import tarfile
import time
from collections.abc import Mapping
from pathlib import Path

import click

from muster.configs.cluster import ClusterSettings
from muster.configs.wording import listed
from muster.diagnostics.check import open_nodes
from muster.errors import ConfigError
from muster.launcher.api.report import BugReport
from muster.launcher.cli.health import look
from muster.launcher.cli.manage import jobs_url
from muster.launcher.cli.status_view import plain_text
from muster.launcher.cli.terminal import err
from muster.launcher.registry.client import Client, choose, open_registry
from muster.system.paths import write_private


@click.command()
@click.argument("name", required=False)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The .tar.gz to write.")
@click.option("--address", metavar="TEXT", help="The Ray cluster that it runs on; RAY_ADDRESS by default.")
@click.option("--with-output", is_flag=True, help="Add the arguments and the output of another engine or a program.")
def report(name: str | None, output: Path, address: str | None, with_output: bool) -> None:
    """Write one file for a bug report: a deployment's status, settings, plan, log and stacks, and its nodes.

    Without NAME, takes the only one that runs or, if none does, the last that ran.
    """
    if jobs_url(address):
        raise ConfigError("muster report needs the Ray cluster's own address, such as HOST:6379, on one of its nodes")
    if not output.parent.is_dir():
        raise ConfigError(f"--output: there is no folder {output.parent}")
    with open_registry(address) as registry, contextlib.ExitStack() as closers:
        client = closers.enter_context(contextlib.closing(Client(registry, choose(registry, name, or_last=True))))
        reach, nodes, _ = closers.enter_context(open_nodes(ClusterSettings(address=address)))
        with err.status("gathering"):
            gathered = BugReport(registry, client, reach, nodes, with_output=with_output)
            files = gathered.files({"health.json": lambda: look(reach, nodes)})
    try:
        _write(output, _archive(client.record.name, files))
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}") from None
    err.print(plain_text(f"Wrote {output}, with {listed(list(files), len(files))}."))


def _write(path: Path, data: bytes) -> None:
    """A link, a pipe or a device such as /dev/stdout is written to, and stays what it is."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
    else:
        write_private(path.resolve(), data)


def _archive(folder: str, files: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(f"{folder}/{name}")
            entry.size, entry.mtime = len(data), int(time.time())
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()
