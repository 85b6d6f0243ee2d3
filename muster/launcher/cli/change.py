"""`muster scale`, `update`, `rollback`, `upgrade`, `sleep`, `wake`, `drain` and `undrain`."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from muster.configs.cluster import InventorySettings
from muster.configs.options import SECTIONS, names_of
from muster.launcher.cli.manage import force_option, jobs_url
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.peer_flags import SettingsCommand
from muster.launcher.cli.progress import ChangeProgress
from muster.launcher.cli.terminal import err
from muster.launcher.registry.client import Client, choose, open_registry
from muster.protocol.records import Registry
from muster.system.printable import printable
from muster.version import __version__

if TYPE_CHECKING:
    from muster.protocol.spec import Change

address_option = click.option(
    "--address", metavar="TEXT", help="The Ray cluster, or the URL of its dashboard; RAY_ADDRESS by default."
)
_no_wait = click.option("--no-wait", is_flag=True, help="Return once the change has begun.")


@click.command()
@click.argument("name")
@click.option("--dp", "--replicas", "replicas", type=int, required=True, metavar="N", help="The count of replicas.")
@address_option
@_no_wait
@force_option
def scale(name: str, replicas: int, address: str | None, no_wait: bool, force: bool) -> None:
    """Add or remove replicas of a deployment that serves. If the new ones do not all fit, nothing changes."""
    from muster.launcher.api import changes

    _change(name, address, no_wait, force, lambda client: changes.scale(client, replicas))


@click.command(cls=SettingsCommand)
@click.argument("name")
@setting_options(*SECTIONS.values(), leave_out={"name", "detach", *InventorySettings.__struct_fields__}, as_given=True)
@click.option("--reset", multiple=True, metavar="SETTING", help="Put a setting back to its default.")
@_no_wait
@force_option
def update(name: str, given: dict[str, Any], reset: tuple[str, ...], no_wait: bool, force: bool) -> None:
    """Roll a new model or new flags out, replica by replica. What is not given stays as it is.

    If a new replica fails, the old revision serves on, and the exit status is 1.
    """
    from muster.launcher.api import changes

    address, names = given.pop("address", None), names_of(reset)
    _change(name, address, no_wait, force, lambda client: changes.update(client, given, names))


@click.command()
@click.argument("name")
@address_option
@_no_wait
@force_option
def rollback(name: str, address: str | None, no_wait: bool, force: bool) -> None:
    """Return to the revision that served before. During a roll-out, that undoes the roll-out."""
    from muster.launcher.api import changes

    _change(name, address, no_wait, force, changes.rollback)


@click.command()
@click.argument("name")
@address_option
@_no_wait
@force_option
def upgrade(name: str, address: str | None, no_wait: bool, force: bool) -> None:
    """Move a detached deployment's processes to this version of muster, one by one. Install it on every node first."""
    from muster.launcher.api import changes

    _change(name, address, no_wait, force, changes.upgrade, f"runs muster {__version__}")


@click.command()
@click.argument("name")
@click.option("--drop-weights", is_flag=True, help="Keep no copy on the host; waking then reads the checkpoint.")
@address_option
@_no_wait
@force_option
def sleep(name: str, drop_weights: bool, address: str | None, no_wait: bool, force: bool) -> None:
    """Let open requests finish, then free the GPUs' memory for other work. The GPUs stay reserved."""
    from muster.launcher.api import changes

    _change(name, address, no_wait, force, lambda client: changes.sleep(client, drop_weights=drop_weights), "is asleep")


@click.command()
@click.argument("name")
@address_option
@_no_wait
@force_option
def wake(name: str, address: str | None, no_wait: bool, force: bool) -> None:
    """Have a sleeping deployment serve again. If the memory cannot be had, it sleeps on, and the exit status is 1."""
    from muster.launcher.api import changes

    _change(name, address, no_wait, force, changes.wake, "is awake")


@click.command()
@click.argument("node")
@address_option
@_no_wait
def drain(node: str, address: str | None, no_wait: bool) -> None:
    """Move every deployment's replicas off a node, and keep new ones away until `muster undrain`.

    NODE is a name as `muster status` shows it. Replicas for which there is no room serve on.
    """
    from muster.launcher.api.drain import drain as empty

    with registry_at(address) as registry:
        empty(registry, node, wait=not no_wait, on_progress=ChangeProgress())
    err.print(f"{printable(node)} is {'being drained' if no_wait else 'drained'}.")


@click.command()
@click.argument("node")
@address_option
@_no_wait
def undrain(node: str, address: str | None, no_wait: bool) -> None:
    """Let a node have replicas again, also on its GPUs that were retired after faults."""
    from muster.launcher.api.drain import undrain as give_back

    with registry_at(address) as registry:
        give_back(registry, node)
    err.print(f"{printable(node)} takes replicas again.")


def registry_at(address: str | None) -> contextlib.AbstractContextManager[Registry]:
    if url := jobs_url(address):
        from muster.launcher.cli.submit import submit_change

        submit_change(url)
    return open_registry(address)


def _change(
    name: str, address: str | None, no_wait: bool, force: bool, begin: Callable[[Client], "Change"], done: str = ""
) -> None:
    from muster.launcher.api.changes import follow

    with (
        registry_at(address) as registry,
        contextlib.closing(Client(registry, choose(registry, name), force=force)) as client,
    ):
        progress, change = ChangeProgress(), begin(client)
        if no_wait:
            return err.print(f"{name} is {change.summary}; `muster status {name}` shows how far it is.", soft_wrap=True)
        try:
            target = follow(client, change, progress).target
        except KeyboardInterrupt:
            err.print(f"The change goes on; `muster status {name}` shows how far it is.")
            raise
    verb = "serves" if change.details else "already serves"
    done = done or f"{verb} revision {target.revision} with {target.describe()}"
    return err.print(f"{name} {done}.")
