"""Asking a deployment's controller for a change, and following that to its end."""

import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from muster.configs.options import build_settings, values_of
from muster.configs.settings import Settings
from muster.configs.source import find_model
from muster.errors import ConfigError, DeploymentError, MusterError
from muster.launcher.controller.launch import content_of, template_of, with_absolute_paths
from muster.launcher.planning import find_source
from muster.launcher.registry.client import Client, NoController
from muster.protocol.commands import A, Ask, AskProgress, AskToEdit, Progress
from muster.protocol.directives import CheckFolder
from muster.protocol.edits import Drain, Edit, Maintain, Rollback, Scale, Update, Upgrade
from muster.protocol.spec import Change, Spec
from muster.protocol.status import Status, StoredError
from muster.system.users import current_user
from muster.version import __version__

POLL_S = 0.1
_TAKEOVER_S = 120  # for a detached deployment's next controller
_UNSTORED_S = 120
_TRIES = 20
# A setting goes back to its default when one that it was chosen for changes.
_CHOSEN_FOR = {"revision": {"model"}, "pp_layers": {"model", "pp"}, "engine_args": {"engine"}, "python": {"engine"}}

OnProgress = Callable[[Status], None]


def scale(client: Client, replicas: int) -> Change:
    if type(replicas) is not int or replicas < 1:
        raise ConfigError(f"the count of replicas must be at least 1, not {replicas!r}; see --min-replicas for 0")
    return _edit(client, lambda: Scale(replicas=replicas))


def rollback(client: Client) -> Change:
    return _edit(client, Rollback)


def upgrade(client: Client) -> Change:
    return _edit(client, lambda: Upgrade(version=__version__))


def sleep(client: Client, *, drop_weights: bool) -> Change:
    return _edit(client, lambda: Maintain(weights="none" if drop_weights else "host", cache=False))


def wake(client: Client) -> Change:
    return _edit(client, lambda: Maintain(weights="device", cache=True))


def update_weights(client: Client, folder: Path) -> Change:
    return _edit(client, lambda: Maintain(weight_op=CheckFolder(str(folder.expanduser().absolute()))))


def update(client: Client, given: Mapping[str, Any], reset: Collection[str] = ()) -> Change:
    """`given` are values as `read_options` returns them. Those in `reset` go back to their defaults."""

    def make() -> Update:
        spec = progress(client).spec
        content = spec.wanted.content
        before = values_of(spec.wanted.settings)
        changed = {name for name, value in given.items() if value != before[name]}
        if "dp" in changed and given["dp"] == "auto":
            raise ConfigError("--dp auto is for a launch; give a number")
        dropped = {"dp", *reset, *(name for name, others in _CHOSEN_FOR.items() if others & changed)}
        dropped |= {"pp"} if given.get("pp_layers") else set()
        settings = build_settings({name: before[name] for name in before.keys() - dropped} | dict(given))
        if "dp" not in given:
            settings = replace(settings, layout=replace(settings.layout, dp=before["dp"]))
        replicas = given["dp"] if isinstance(given.get("dp"), int) else None
        if {"model", "revision", "engine", "engine_args"} & {*given, *reset}:
            edit = _with_model(settings, replicas)
        else:  # a hub's branch may have moved on, and a folder may not be here
            settings = with_absolute_paths(settings)
            source = content.source
            if source is not None and source.kind == "folder" and Path(source.folder or "").is_dir():
                named = replace(settings.model, model=source.folder)
                source = replace(find_model(named, any_engine=settings.workload.is_relayed), name=source.name)
                content = replace(content_of(settings, source), template=content.template)
            if (template := template_of(settings)) is not None or "chat_template" in {*changed, *reset}:
                content = replace(content, template=template)
            edit = Update(settings=settings, content=content, replicas=replicas)
        return replace(edit, base=spec.generation, keeps_key="api_key" not in {*given, *reset})

    return _edit(client, make)


def match(client: Client, settings: Settings, *, dry_run: bool = False) -> Change:
    """Makes all its settings these. A dry run only checks them. The result has no `details` if nothing differs."""
    dp, is_fixed = settings.layout.dp, settings.scaling.max_replicas is None
    edit = replace(_with_model(settings, dp if is_fixed and isinstance(dp, int) else None), dry_run=dry_run)
    return _edit(client, lambda: edit, dry_run=dry_run)


def drain(client: Client, node: str, *, drained: bool) -> Change:
    return _offer(client, lambda: Drain(node=node, drained=drained))


def follow(client: Client, change: Change, on_progress: OnProgress = lambda status: None) -> Spec:
    """Raises if it has failed. Each start and each drain that it waits for has a deadline in the controller."""
    patience = Patience(f"{client.record.name} is {change.summary}, and how that ends cannot be stored")
    while True:
        answer = progress(client)
        on_progress(answer.status)
        if answer.stored is not None:
            change = next((each for each in answer.stored if each.id == change.id), replace(change, concluded=True))
        if change.concluded and change.error is not None:
            target = answer.spec.target
            is_in_place = change.revision is None and change.replicas is None
            now = "is as it was" if is_in_place else f"is at revision {target.revision}, with --dp {target.replicas}"
            raise DeploymentError(f"{change.summary} failed: {change.error.message}\n{client.record.name} {now}")
        if change.concluded:
            return answer.spec
        patience.check(answer.unstored if client.record.detached else None)
        time.sleep(POLL_S * (1 + len(answer.status.ranks) // 64))


def progress(client: Client) -> Progress:
    """Raises DeploymentError for a deployment that has ended or failed."""
    answer = _ask(client, AskProgress())
    if answer.error is not None:
        raise _named(client, answer.error)
    return answer


class Patience:
    """For a record that cannot be written."""

    def __init__(self, consequence: str) -> None:
        self._consequence, self._stored_at = consequence, time.monotonic()

    def check(self, trouble: str | None) -> None:
        if trouble is None:
            self._stored_at = time.monotonic()
        elif time.monotonic() - self._stored_at > _UNSTORED_S:
            raise DeploymentError(f"{self._consequence}: {trouble}. `muster status` will show how it ends")


def _with_model(settings: Settings, replicas: int | None) -> Update:
    settings, source = with_absolute_paths(settings), find_source(settings)
    if source is None and not settings.workload.is_relayed:
        raise ConfigError("name a model: a hub name, a folder, or the preset `demo`")
    return Update(settings=settings, content=content_of(settings, source), replicas=replicas)


def _edit(client: Client, make: Callable[[], Edit], *, dry_run: bool = False) -> Change:
    if not dry_run:
        client.check_owner()
    if client.record.kind == "run":
        raise ConfigError(f"{client.record.name} is a run, and only a launch can be changed")
    return _offer(client, make)


def _offer(client: Client, make: Callable[[], Edit]) -> Change:
    """Returns once the edit is stored."""
    for _ in range(_TRIES):
        question = AskToEdit(msgspec.json.encode(replace(make(), by=current_user())))
        patience = Patience(f"it is not known whether {client.record.name} has taken the change")
        while not (outcome := _ask(client, question)).is_outdated:
            if outcome.refusal is not None:
                raise _named(client, outcome.refusal)
            if outcome.change is not None:
                return outcome.change
            patience.check(outcome.unstored)
            time.sleep(POLL_S / 5)
    raise DeploymentError(f"others changed {client.record.name} {_TRIES} times while this change was being made")


def _ask(client: Client, question: Ask[A]) -> A:
    name = client.record.name
    try:
        answer = client.ask(question, _TAKEOVER_S if client.record.detached else None)
    except NoController as silence:
        raise NoController(f"{silence}. A change that it has taken goes on when it is back") from None
    if answer is None:
        raise DeploymentError(f"{name} has ended; `muster logs {name}` shows how")
    return answer


def _named(client: Client, stored: StoredError) -> MusterError:
    return type(error := stored.error())(f"{client.record.name}: {error}")
