"""`muster keys` and `muster usage`."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click
import msgspec

from muster.configs.cluster import check_name
from muster.configs.wording import quoted
from muster.errors import ConfigError, DeploymentError
from muster.launcher.cli.change import address_option, registry_at
from muster.launcher.cli.manage import jobs_url
from muster.launcher.cli.status_view import plain_table
from muster.launcher.cli.terminal import err, out
from muster.launcher.registry.client import Client, choose
from muster.protocol.keys import Key, digest_of, new_secret
from muster.system.printable import printable

if TYPE_CHECKING:
    from muster.launcher.api.keys import KeyBook

Command = Callable[..., None]

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_LONGEST_S = 100 * 365 * _UNITS_S["d"]
_COUNT = click.IntRange(1, 10**15)
_RESETTABLE = ("requests-per-minute", "tokens-per-minute", "max-concurrent", "weight", "expires", "cache-group")

_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _deployments(text: str) -> tuple[str, ...]:
    if not (names := tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))):
        raise ValueError("name at least one, as in chat,code")
    return names


def _weight(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.001 <= (weight := float(text)) <= 1000:
            return weight
    raise ValueError(f"{quoted(text)} is not a number from 0.001 to 1000")


def _expiry(text: str) -> float:
    found = re.fullmatch(r"(\d{1,10}(?:\.\d+)?) ?([smhdw]?)", text.strip().lower())
    if not (found and 0 < (seconds := float(found[1]) * _UNITS_S[found[2] or "s"]) <= _LONGEST_S):
        raise ValueError(f"{quoted(text)} is not a duration such as 45s, 90m, 12h, 30d or 2w, of up to 100 years")
    return time.time() + seconds


def _group(text: str) -> str:
    check_name(text, "--cache-group")
    return text


def _key_options(*, is_new: bool) -> Callable[[Command], Command]:
    options = [
        click.argument("name", metavar="KEY_NAME"),
        click.option(
            "--deployments", type=_deployments, required=is_new, metavar="A,B", help="Those that it may call."
        ),
        click.option("--requests-per-minute", type=_COUNT, metavar="N", help="For each deployment."),
        click.option("--tokens-per-minute", type=_COUNT, metavar="N", help="Of prompts and replies together."),
        click.option("--max-concurrent", type=_COUNT, metavar="N", help="Requests that may be open at once."),
        click.option("--weight", type=_weight, metavar="W", help="Its share under overload; 1 by default."),
        click.option("--expires", type=_expiry, metavar="DURATION", help="From now, such as 12h or 30d."),
        click.option("--cache-group", type=_group, metavar="NAME", help="Keys of one group share cached prefixes."),
        address_option,
    ]

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


@click.group()
def keys() -> None:
    """Give each caller a key, with its own limits and share."""


@keys.command()
@_key_options(is_new=True)
@click.option("--digest", hidden=True, help="Of a secret that was made elsewhere.")
def add(name: str, address: str | None, digest: str | None, **values: Any) -> None:
    """Add a key for inference, and print its secret. Only the secret's hash is stored."""
    secret = new_secret()
    if url := jobs_url(address):
        _add_as_job(url, secret)
    else:
        key = Key(name=name, digest=digest or digest_of(secret), **_given(values))
        with _book(address) as book:
            for deployment, trouble in book.add(key).items():
                _say(f"{deployment} does not have the key yet: {trouble}")
            for deployment in book.not_running(key.deployments):
                _say(f"No deployment named {deployment} runs now. One that starts later admits the key.")
    if digest is None:
        click.echo(secret)


@keys.command()
@_key_options(is_new=False)
@click.option("--reset", multiple=True, type=click.Choice(_RESETTABLE), help="Put a setting back to its default.")
def update(name: str, address: str | None, reset: tuple[str, ...], **values: Any) -> None:
    """Change a key. Its secret, and what is not given, stay as they are."""
    fields = [each.replace("-", "_") for each in reset]
    if not (changed := {field: getattr(Key(name=name), field) for field in fields} | _given(values)):
        raise ConfigError("give a setting to change; `muster keys update --help` lists them")
    with _book(address) as book:
        _check_heard(book.update(name, changed), f"{name} is changed")


@keys.command()
@click.argument("name", metavar="KEY_NAME")
@address_option
def revoke(name: str, address: str | None) -> None:
    """Refuse a key from now on. Its open requests finish, and its usage is kept."""
    with _book(address) as book:
        _check_heard(book.revoke(name), f"{name} is revoked")


@keys.command("list")
@address_option
@_as_json
def list_keys(address: str | None, as_json: bool) -> None:
    """List the keys, without their secrets."""
    from muster.launcher.api.keys import as_shown

    with _book(address) as book:
        found = book.keys()
    if as_json:
        return click.echo(msgspec.json.encode({"schema": 1, "keys": list(map(as_shown, found))}))
    return _print_table(("key", "deployments", "expires", "settings"), list(map(_row, found)), "There are no keys.")


@click.command()
@click.argument("name", required=False)
@address_option
@_as_json
def usage(name: str | None, address: str | None, as_json: bool) -> None:
    """Show each key's requests and tokens since a deployment's launch, also after it has ended.

    Without NAME, takes the only one that runs or, if none does, the last that ran.
    """
    from muster.launcher.api import keys as api

    with registry_at(address) as registry:
        if (entry := choose(registry, name, or_last=True)).record.kind == "run":
            raise ConfigError(f"{entry.record.name} is a run, and only a launch takes requests")
        with contextlib.closing(Client(registry, entry)) as client:
            used = sorted(api.usage(client).items())
    if as_json:
        rows = [{"name": key, **msgspec.structs.asdict(counts)} for key, counts in used]
        return click.echo(msgspec.json.encode({"schema": 1, "keys": rows}))
    headings = "key", "requests", "rejected", "prompt tokens", "cached tokens", "generated tokens"
    cells = [[key, *map("{:,}".format, msgspec.structs.astuple(counts))] for key, counts in used]
    return _print_table(headings, cells, f"{entry.record.name} has had no request.")


@contextlib.contextmanager
def _book(address: str | None) -> Iterator["KeyBook"]:
    from muster.launcher.api.keys import KeyBook

    with registry_at(address) as registry:
        yield KeyBook(registry)


def _add_as_job(url: str, secret: str) -> None:
    """Ray keeps what a job prints, so the job gets only the digest."""
    from muster.launcher.cli.submit import submit_change

    try:
        with contextlib.redirect_stdout(sys.stderr):
            submit_change(url, "--digest", digest_of(secret))
    except click.exceptions.Exit as end:
        if end.exit_code:
            raise


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _check_heard(troubles: dict[str, str], done: str) -> None:
    if troubles:
        lines = [f"{name}: {trouble}" for name, trouble in troubles.items()]
        raise DeploymentError("\n  ".join([f"{done}, but not all have heard; run this again to be sure", *lines]))
    _say(f"{done}.")


def _row(key: Key) -> list[str]:
    expiry = "never"
    if key.expires is not None:
        expiry = (
            time.strftime("%Y-%m-%d %H:%M", time.localtime(key.expires)) if key.expires > time.time() else "expired"
        )
    settings = {
        "{:,} requests/min": key.requests_per_minute,
        "{:,} tokens/min": key.tokens_per_minute,
        "{:,} at once": key.max_concurrent,
        "weight {:g}": key.weight,
        "cache group {}": key.cache_group,
    }
    shown = (form.format(value) for form, value in settings.items() if value is not None)
    return [key.name, ", ".join(key.deployments), expiry, ", ".join(shown)]


def _print_table(headings: tuple[str, ...], rows: list[list[str]], if_empty: str) -> None:
    table = plain_table(*headings)
    for row in rows:
        table.add_row(*row)
    if rows:
        out.print(table)
    else:
        _say(if_empty)


def _say(line: str) -> None:
    err.print(printable(line), soft_wrap=True)
