"""Asking a deployment's controller for a change, and following that to its end."""

import secrets
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from muster.configs.options import build_settings, values_of
from muster.configs.settings import Settings
from muster.configs.source import find_model
from muster.errors import ConfigError, DeploymentError
from muster.launcher.controller.launch import files_of, with_absolute_paths
from muster.launcher.planning import find_source
from muster.launcher.registry.client import Client, NoController
from muster.protocol.commands import Answer, AskProgress, AskToChange, Edit, InPlace, Question
from muster.protocol.directives import CheckFolder
from muster.protocol.spec import Change, Spec
from muster.protocol.status import Status

POLL_S = 0.1
_TAKEOVER_S = 120  # for a detached deployment's next controller
_TRIES = 20
# A setting goes back to its default when one that it was chosen for changes.
_CHOSEN_FOR = {"revision": {"model"}, "pp_layers": {"model", "pp"}, "engine_args": {"engine"}, "python": {"engine"}}

OnProgress = Callable[[Status], None]


def scale(client: Client, replicas: int) -> Change:
    if type(replicas) is not int or replicas < 1:
        raise ConfigError(f"the count of replicas must be at least 1, not {replicas!r}; see --min-replicas for 0")
    return _edit(client, lambda: Edit(id=_new_id(), replicas=replicas))


def rollback(client: Client) -> Change:
    return _edit(client, lambda: Edit(id=_new_id(), rollback=True))


def sleep(client: Client, *, drop_weights: bool) -> Change:
    return _in_place(client, InPlace(weights="none" if drop_weights else "host", cache=False))


def wake(client: Client) -> Change:
    return _in_place(client, InPlace(weights="device", cache=True))


def update_weights(client: Client, folder: Path) -> Change:
    return _in_place(client, InPlace(weight_op=CheckFolder(str(folder.expanduser().absolute()))))


def update(client: Client, given: Mapping[str, Any], reset: Collection[str] = ()) -> Change:
    """`given` are values as `read_options` returns them. Those in `reset` go back to their defaults."""

    def make() -> Edit:
        answer = ask(client, AskProgress())
        assert answer.spec is not None
        spec, source = answer.spec, answer.source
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
            is_here = source is not None and source.kind == "folder" and Path(source.folder or "").is_dir()
            if source is not None and is_here:
                found = find_model(
                    replace(settings.model, model=source.folder), any_engine=settings.workload.is_relayed
                )
                source = replace(found, name=source.name)
            files = files_of(settings, source) if is_here or "chat_template" in changed else spec.wanted.files
            edit = Edit(id=_new_id(), settings=settings, source=source, files=files, replicas=replicas)
        return replace(edit, base=spec.generation, keeps_key="api_key" not in {*given, *reset})

    return _edit(client, make)


def match(client: Client, settings: Settings, *, trial: bool = False) -> Change:
    """Makes all its settings these. A trial only checks them. The result has no `details` if nothing differs."""
    dp, is_fixed = settings.layout.dp, settings.scaling.max_replicas is None
    edit = replace(_with_model(settings, dp if is_fixed and isinstance(dp, int) else None), dry_run=trial)
    return _edit(client, lambda: edit)


def follow(client: Client, change: Change, on_progress: OnProgress = lambda status: None) -> Spec:
    """Raises if it has failed. Each start and each drain that it waits for has a deadline in the controller."""
    while True:
        answer = ask(client, AskProgress())
        assert answer.spec is not None and answer.status is not None
        on_progress(answer.status)
        change = next((each for each in answer.spec.changes if each.id == change.id), replace(change, concluded=True))
        if change.concluded and change.error is not None:
            revision, replicas = answer.spec.target
            is_in_place = change.revision is None and change.replicas is None
            now = "is as it was" if is_in_place else f"is at revision {revision}, with --dp {replicas}"
            raise DeploymentError(f"{change.summary} failed: {change.error.message}\n{client.record.name} {now}")
        if change.concluded:
            return answer.spec
        time.sleep(POLL_S * (1 + len(answer.status.ranks) // 64))


def ask(client: Client, question: Question) -> Answer:
    """Raises the controller's refusal, and DeploymentError for a deployment that has ended or failed."""
    name = client.record.name
    if client.record.kind == "run":
        raise ConfigError(f"{name} is a run, and only a launch can be changed")
    try:
        answer = client.ask(question, _TAKEOVER_S if client.record.detached else None)
    except NoController as silence:
        raise NoController(f"{silence}. A change that it has taken goes on when it is back") from None
    if answer is None:
        raise DeploymentError(f"{name} has ended; `muster logs {name}` shows how")
    if answer.error is not None:
        raise type(error := answer.error.error())(f"{name}: {error}")
    return answer


def _with_model(settings: Settings, replicas: int | None) -> Edit:
    settings, source = with_absolute_paths(settings), find_source(settings)
    if source is None and not settings.workload.is_relayed:
        raise ConfigError("name a model: a hub name, a folder, or the preset `demo`")
    return Edit(id=_new_id(), settings=settings, source=source, files=files_of(settings, source), replicas=replicas)


def _in_place(client: Client, asked: InPlace) -> Change:
    return _edit(client, lambda: Edit(id=_new_id(), in_place=asked))


def _edit(client: Client, make: Callable[[], Edit]) -> Change:
    for _ in range(_TRIES):
        if change := ask(client, AskToChange(msgspec.json.encode(make()))).change:
            return change
    raise DeploymentError(f"others changed {client.record.name} {_TRIES} times while this change was being made")


def _new_id() -> str:
    return secrets.token_hex(8)
