"""What a change of settings costs: nothing, new replicas, or ones that cannot take up the old ones' requests."""

from collections.abc import Collection

from msgspec.structs import replace

from muster.configs.fields import dashed
from muster.configs.options import OPTIONS, values_of, with_values
from muster.configs.settings import Settings
from muster.configs.wording import all_of
from muster.errors import ConfigError
from muster.protocol.spec import Revision

# Fronts and agents were started with these.
_FIXED = (
    *("host", "port", "api_key", "fronts", "front_nodes", "max_body_bytes", "heartbeat_timeout"),
    *("nic", "node_rank", "dist_init_addr", "allowed_origins", "ssl_certfile", "ssl_keyfile", "enable_trainer_routes"),
)
_IDENTITY = ("name", "address", "detach")  # they say which deployment is meant
# These take effect without a new replica.
_LIVE = (
    *("dp", "min_replicas", "max_replicas", "scale_down_delay"),
    *("max_queued_requests", "routing", "cluster_timeout", "skip_preflight", "apply_set"),
)
# These decide what a front makes of a request, or which tokens come back.
_OF_THE_MODEL = (
    *("model", "revision", "load_format", "dtype", "kv_cache_dtype", "context_length"),
    *("served_model_name", "served_model_aliases", "chat_template", "tool_call_parser", "reasoning_parser"),
    *("sampling_defaults", "allowed_media_domains"),
)
_SECRET = {field.name for field in OPTIONS if field.secret}


def check_fixed(launched: Settings, settings: Settings) -> None:
    if names := _differing(launched, settings) & set(_FIXED):
        advice = "cannot change while it runs; stop it and launch it again"
        raise ConfigError(all_of([f"--{dashed(name)} {advice}" for name in sorted(names)]))


def successor(current: Revision, settings: Settings, files: str, number: int) -> Revision:
    """`current` with these settings if its replicas can stay, or else a revision with that number."""
    former = list(current.former_names)
    if (before := current.settings).server.served_model_name is None and before.model.model != settings.model.model:
        former += filter(None, [before.model.model])  # clients ask for it by that name
    if settings.server.served_model_name is None and settings.model.model in former:
        former.remove(settings.model.model)
    aliases = tuple(dict.fromkeys([*settings.server.served_model_aliases, *former]))
    settings = with_values(settings, _taken(before, (*_IDENTITY, "api_key")) | {"served_model_aliases": aliases})
    changed = _differing(before, settings) - set(_LIVE)
    if not changed and files == current.files:
        return replace(current, settings=settings)
    is_relayed = before.workload.is_relayed or settings.workload.is_relayed  # what its flags mean is not known
    is_same_model = files == current.files and changed.isdisjoint(_OF_THE_MODEL) and not is_relayed
    return Revision(
        number=number,
        model=current.model if is_same_model else number,
        settings=settings,
        files=files,
        former_names=tuple(former),
    )


def restored(revision: Revision, current: Revision) -> Revision:
    """An earlier revision, with what was set since and needed no new replica."""
    return replace(revision, settings=with_values(revision.settings, _taken(current.settings, _LIVE)))


def differences(current: Revision, new: Revision) -> list[str]:
    before, after = values_of(current.settings), values_of(new.settings)
    names = [name for name in after if before[name] != after[name] and name != "dp"]
    found = [
        f"{dashed(name)}: {'changed' if name in _SECRET else f'{_shown(before[name])} -> {_shown(after[name])}'}"
        for name in names
    ]
    return found + ["the model's files: changed"] * (current.files != new.files and "model" not in names)


def _shown(value: object) -> str:
    return " ".join(map(str, value if isinstance(value, tuple) else [value])) if value not in (None, ()) else "unset"


def _taken(settings: Settings, names: Collection[str]) -> dict[str, object]:
    return {name: value for name, value in values_of(settings).items() if name in names}


def _differing(one: Settings, other: Settings) -> set[str]:
    values = values_of(other)
    return {name for name, value in values_of(one).items() if value != values[name]}
