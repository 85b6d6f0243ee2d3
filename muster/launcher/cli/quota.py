"""`muster quota`."""

from collections import Counter

import click
import msgspec

from muster.configs.options import load_settings
from muster.configs.wording import counted
from muster.errors import ConfigError
from muster.launcher.cli.change import address_option, registry_at
from muster.launcher.cli.status_view import plain_table, plain_text
from muster.launcher.cli.terminal import err, out
from muster.launcher.registry.local import LocalRegistry
from muster.launcher.registry.tables import dated
from muster.protocol.records import entries
from muster.protocol.shares import Quota
from muster.system.printable import printable


@click.command()
@click.argument("team", required=False)
@click.option("--gpus", type=click.IntRange(0, 10**9), metavar="N", help="The most that TEAM may hold at once.")
@click.option("--remove", is_flag=True, help="Let TEAM hold any number again.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@address_option
def quota(team: str | None, gpus: int | None, remove: bool, as_json: bool, address: str | None) -> None:
    """Cap the GPUs that a team holds on a cluster, and show each team's quota and use.

    A lower quota stops nothing that runs.
    """
    is_change = gpus is not None or remove
    if gpus is not None and remove:
        raise ConfigError("--gpus and --remove exclude each other")
    if team is None and is_change:
        raise ConfigError("name the team, as in `muster quota search --gpus 8`")
    load_settings({"team": team})
    with registry_at(address) as registry:
        if isinstance(registry, LocalRegistry):
            raise ConfigError("quotas belong to a Ray cluster; name it with --address or RAY_ADDRESS")
        from muster.launcher.registry.shared import open_quotas  # imports Ray

        table = open_quotas()
        quotas = table.update(lambda rows: _changed(rows, team, gpus)) if team and is_change else table.read()
        held = Counter[str]()
        for record, running in entries(registry):
            if running and record.share and record.share.team:
                held[record.share.team] += len(record.share.held)
    limits = {name: each for name, each in quotas.items() if each.gpus is not None}
    teams = [team] if team else sorted({*limits, *held})
    rows = [{"team": name, "held": held[name], **msgspec.structs.asdict(quotas.get(name, Quota()))} for name in teams]
    if as_json:
        click.echo(msgspec.json.encode({"schema": 1, "teams": rows}))
    elif team and is_change:
        most = "any number of GPUs" if gpus is None else counted(gpus, "GPU")
        err.print(f"Team {printable(team)} may hold {most}, and holds {held[team]}.", markup=False)
    elif not rows:
        out.print("No team has a quota, or holds a GPU.")
    else:
        shown = plain_table("team", "GPUs", "quota", "set by")
        for row in rows:
            cells = (row[column] for column in ("team", "held", "gpus", "changed_by"))
            shown.add_row(*(plain_text("-" if cell is None else str(cell)) for cell in cells))
        out.print(shown)


def _changed(rows: dict[str, Quota], team: str, gpus: int | None) -> dict[str, Quota]:
    if (old := rows.get(team, Quota())).gpus == gpus:
        return rows
    return rows | {team: dated(Quota(gpus=gpus), old)}
