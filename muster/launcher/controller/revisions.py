"""From changed settings to the next revision, by what each setting declares that changing it costs."""

from msgspec.structs import replace

from muster.configs.fields import dashed
from muster.configs.options import OPTIONS, values_of, with_values
from muster.configs.section import Cost
from muster.configs.settings import Settings
from muster.configs.wording import all_of
from muster.errors import ConfigError
from muster.protocol.spec import Content, Revision

_COSTS = {field.name: field.cost for field in OPTIONS}
_SECRET = {field.name for field in OPTIONS if field.secret}


def check_fixed(launched: Settings, settings: Settings) -> None:
    if names := [name for name in _differing(launched, settings) if _COSTS[name] == "relaunch"]:
        advice = "cannot change while it runs; stop it and launch it again"
        raise ConfigError(all_of([f"--{dashed(name)} {advice}" for name in sorted(names)]))


def successor(current: Revision, settings: Settings, content: Content, number: int, *, on_gpus: bool) -> Revision:
    """`current` with these settings if its replicas can stay, or else a revision with that number."""
    former = list(current.former_names)
    if (before := current.settings).server.served_model_name is None and before.model.model != settings.model.model:
        former += filter(None, [before.model.model])  # clients ask for it by that name
    if settings.server.served_model_name is None and settings.model.model in former:
        former.remove(settings.model.model)
    aliases = tuple(dict.fromkeys([*settings.server.served_model_aliases, *former]))
    kept = costing(before, "identity") | {"api_key": before.server.api_key, "served_model_aliases": aliases}
    settings = with_values(settings, kept)
    costs = {_COSTS[name] for name in _differing(before, settings)}
    if before.host_cache_gib(on_gpus=on_gpus) != settings.host_cache_gib(on_gpus=on_gpus):
        costs.add("rollout")  # on CPUs its default follows --prefill-replicas
    if not content.is_same_model(current.content):
        costs.add("model")
    if "rollout" in costs and before.workload.is_relayed:  # what a setting means to another engine is not known
        costs.add("model")
    if "model" in costs:
        return replace(
            current,
            number=number,
            compatibility_id=number,
            settings=settings,
            content=content,
            former_names=tuple(former),
        )
    return replace(current, number=number if "rollout" in costs else current.number, settings=settings)


def restored(revision: Revision, current: Revision) -> Revision:
    """An earlier revision, with what was set since and needed no new replica."""
    settings = with_values(revision.settings, costing(current.settings, "nothing", "front"))
    return replace(revision, settings=settings, version=current.version)


def costing(settings: Settings, *costs: Cost) -> dict[str, object]:
    return {name: value for name, value in values_of(settings).items() if _COSTS[name] in costs}


def differences(current: Revision, new: Revision) -> list[str]:
    before, after = values_of(current.settings), values_of(new.settings)
    names = [name for name in after if before[name] != after[name] and name != "dp"]
    found = [
        f"{dashed(name)}: {'changed' if name in _SECRET else f'{_shown(before[name])} -> {_shown(after[name])}'}"
        for name in names
    ]
    if new.version != current.version:
        found.append(f"muster: {current.version} -> {new.version}")
    if "model" not in names and not new.content.is_same_model(current.content):
        found.append("the model's files: changed")
    return found


def _shown(value: object) -> str:
    return " ".join(map(str, value if isinstance(value, tuple) else [value])) if value not in (None, ()) else "unset"


def _differing(one: Settings, other: Settings) -> set[str]:
    values = values_of(other)
    return {name for name, value in values_of(one).items() if value != values[name]}
