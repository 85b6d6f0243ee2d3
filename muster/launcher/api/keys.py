"""Adding, changing and revoking named keys, and reading what each has used."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from muster.configs.cluster import check_name
from muster.configs.wording import did_you_mean, quoted
from muster.errors import ConfigError
from muster.launcher.controller.keys import open_keys
from muster.launcher.controller.usage import UsageBook
from muster.launcher.registry.client import Client, NoController
from muster.launcher.registry.local import LocalRegistry
from muster.launcher.registry.tables import dated
from muster.protocol.commands import AskToTakeKeys, AskUsage, KeysTaken
from muster.protocol.keys import OWN, Key, Usage
from muster.protocol.records import Registry

_ANSWER_S = 20

Rows = dict[str, Key]


class KeyBook:
    """The keys of a cluster, or of this machine. Each change returns what is wrong, by the deployment that lacks it."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._is_local = registry, isinstance(registry, LocalRegistry)
        self._table = open_keys(not self._is_local)

    def keys(self) -> list[Key]:
        return [key for _, key in sorted(self._table.read().items()) if key.digest]

    def add(self, key: Key) -> dict[str, str]:
        check_name(key.name, "the key's name")
        if key.name == OWN:
            raise ConfigError(f"the name {OWN} stands for a deployment's own key; choose another")

        def change(rows: Rows) -> Rows:
            if (old := rows.get(key.name)) is None or not old.digest:
                return rows | {key.name: dated(key, old)}
            if old.digest != key.digest:
                advice = f"`muster keys update {key.name}` changes it, and `muster keys revoke {key.name}` ends it"
                raise ConfigError(f"there is a key {key.name} {self._registry.where} already; {advice}")
            return rows

        return self._change(change, key.deployments, newly_named=key.deployments)

    def update(self, name: str, values: Mapping[str, Any]) -> dict[str, str]:
        """`values` are fields of `Key`."""
        before = self._live(self._table.read(), name).deployments
        after = values.get("deployments", before)

        def change(rows: Rows) -> Rows:
            old = self._live(rows, name)
            return rows if (new := replace(old, **values)) == old else rows | {name: dated(new, old)}

        return self._change(change, {*before, *after}, newly_named={*after} - {*before})

    def revoke(self, name: str) -> dict[str, str]:
        """Harmless a second time, when it asks the deployments again."""
        rows = self._table.read()
        revoked = Key(name=name, deployments=(rows.get(name) or self._live(rows, name)).deployments)

        def change(rows: Rows) -> Rows:
            old = rows.get(name)
            return rows if old and not old.digest else rows | {name: dated(revoked, old)}

        return self._change(change, revoked.deployments)

    def not_running(self, deployments: Collection[str]) -> list[str]:
        return [name for name in deployments if not ((entry := self._registry.find(name)) and entry.running)]

    def _live(self, rows: Rows, name: str) -> Key:
        if (key := rows.get(name)) is None or not key.digest:
            hint = did_you_mean(name, (each for each in rows if rows[each].digest))
            hint = hint or ("; a cluster's keys need --address" if self._is_local else "")
            raise ConfigError(f"there is no key {quoted(name)} {self._registry.where}{hint}")
        return key

    def _change(
        self, change: Callable[[Rows], Rows], concerned: Collection[str], newly_named: Collection[str] = ()
    ) -> dict[str, str]:
        for name in newly_named:
            check_name(name, "--deployments")
            if (answer := self._tell(name)) and answer.trouble is None:
                self._check_guarded(name, answer)
        self._table.update(change)
        answers = {name: self._tell(name) for name in sorted(concerned)}
        return {name: answer.trouble for name, answer in answers.items() if answer and answer.trouble}

    def _check_guarded(self, name: str, answer: KeysTaken) -> None:
        if self._is_local and answer.cluster is not None:
            raise ConfigError(f"{name} takes its keys from its cluster; add --address {answer.cluster}")
        if not self._is_local and answer.cluster is None:
            raise ConfigError(f"{name} takes its keys from its first node; run this there, without --address")
        if not answer.has_own_key:
            raise ConfigError(
                f"{name} has no key of its own, so it serves anyone without limits. "
                f"Give it one first: `muster update {name} --api-key KEY`"
            )

    def _tell(self, name: str) -> KeysTaken | None:
        """None unless it runs."""
        if (entry := self._registry.find(name)) is None or entry.record.kind == "run":
            return None
        with contextlib.closing(Client(self._registry, entry)) as client:
            try:
                return client.ask(AskToTakeKeys(), _ANSWER_S)
            except NoController as silence:
                return KeysTaken(trouble=str(silence))


def usage(client: Client) -> dict[str, Usage]:
    """By key. From its record, if it has ended or its controller does not answer."""
    with contextlib.suppress(NoController):
        if (answer := client.ask(AskUsage())) is not None:
            return answer.by_key
    return UsageBook(client.record).total


def as_shown(key: Key) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(key).items() if name != "digest"}
