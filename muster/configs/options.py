"""Every setting under its flag's name. Flags, config files and Python keywords are all read through this table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from muster.configs.documents import read_document
from muster.configs.fields import Field, by_spelling, dashed, fields_of, read_fields
from muster.configs.layout import MAX_RANKS
from muster.configs.settings import Settings
from muster.errors import ConfigError

SECTIONS = {field.name: field.type for field in msgspec.structs.fields(Settings)}
OPTIONS: tuple[Field, ...] = tuple(field for section in SECTIONS.values() for field in fields_of(section))
_BY_SPELLING = by_spelling(OPTIONS)

_EXPERT = "expert parallelism is not supported; --tp already spreads the experts over its ranks"
_ATTENTION = "attention data parallelism is not supported; --dp runs whole replicas"
# Flags of SGLang, vLLM and torchrun that muster lacks. Ignoring one would start something else than was meant.
REFUSED = dict.fromkeys(
    (
        "ep",
        "ep-size",
        "expert-parallel-size",
        "enable-expert-parallel",
        "enable-ep-moe",
        "enable-deepep-moe",
        "enable-eplb",
        "moe-a2a-backend",
        "all2all-backend",
        "moe-dp-size",
        "moe-dense-tp-size",
    ),
    _EXPERT,
) | dict.fromkeys(("enable-dp-attention", "enable-dp-lm-head"), _ATTENTION)
REFUSED["nproc-per-node"] = "give the number of ranks on all nodes together as --dp, and the plan deals them out"
REFUSED["trust-remote-code"] = "muster never runs a checkpoint's own code; leave this out"

_HARDWARE_SOURCES = ({"cluster"}, {"address"}, {"gpu", "gpus_per_node", "gpu_memory_gib"})


def load_settings(options: Mapping[str, object], config: Path | str | None = None) -> Settings:
    """`options` are keyed as flags are, with dashes or underscores, and override the file. None is not given."""
    return build_settings(read_options(options, config))


def read_options(options: Mapping[str, object], config: Path | str | None = None) -> dict[str, Any]:
    """The checked values of the settings that were given, by field name."""
    flags = _read(options, "")
    if config is None:
        return flags
    path = Path(config).expanduser()
    document = read_document(path)
    if not isinstance(document, dict | None):
        raise ConfigError(f"{path}: expected settings as keys and values, such as 'tp: 2'")
    from_file = _read(document or {}, f"{path}: ")
    # These are rivals, so a flag for one overrides the file's choice of another.
    rivals = [names for names in _HARDWARE_SOURCES if names.isdisjoint(flags)]
    if len(rivals) < len(_HARDWARE_SOURCES):
        from_file = {name: value for name, value in from_file.items() if not any(name in names for names in rivals)}
    return from_file | flags


def build_settings(values: Mapping[str, Any]) -> Settings:
    """Settings from what `read_options` returned."""
    if values.get("pp_layers") and "pp" not in values:
        values = {**values, "pp": len(values["pp_layers"])}
    ranks = 1
    for axis in ("tp", "pp", "dp"):
        ranks *= size if isinstance(size := values.get(axis), int) else 1
    if ranks > MAX_RANKS:
        raise ConfigError(f"tp x pp x dp is {ranks:,} ranks; muster plans for at most {MAX_RANKS:,}")
    return Settings(
        **{
            name: section(**{field: values[field] for field in section.__struct_fields__ if field in values})
            for name, section in SECTIONS.items()
        }
    )


def _read(given: Mapping[str, object], prefix: str) -> dict[str, Any]:
    for key, value in given.items():
        if dashed(key) in REFUSED and value is not None:
            raise ConfigError(f"{prefix}{key}: {REFUSED[dashed(key)]}")
        if key == "nodes" and prefix:
            raise ConfigError(
                f"{prefix}unknown key 'nodes'; a cluster file goes to --cluster, or did you mean 'nnodes'?"
            )
    return read_fields({key: value for key, value in given.items() if dashed(key) not in REFUSED}, _BY_SPELLING, prefix)
