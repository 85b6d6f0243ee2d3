"""Every setting under its flag's name. Flags, config files and Python keywords are all read through this table."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec

from muster.configs.documents import read_document
from muster.configs.fields import Field, Reading, by_spelling, dashed, fields_of
from muster.configs.foreign_flags import RULES, Lacks, LayoutSwitches, Rule, rule_for, with_layout_switches
from muster.configs.layout import MAX_RANKS
from muster.configs.scaling import ScalingSettings
from muster.configs.settings import Settings
from muster.configs.source import model_refusals
from muster.configs.wording import all_of, did_you_mean, quoted
from muster.errors import ConfigError

SECTIONS = {field.name: field.type for field in msgspec.structs.fields(Settings)}
OPTIONS: tuple[Field, ...] = tuple(field for section in SECTIONS.values() for field in fields_of(section))
_BY_SPELLING = by_spelling(OPTIONS)
_BY_NAME = {field.name: field for field in (*OPTIONS, *fields_of(LayoutSwitches))}
_HARDWARE_SOURCES = ({"cluster"}, {"address"}, {"gpu", "gpus_per_node", "gpu_memory_gib"})

log = logging.getLogger(__name__)


def option_named(key: str) -> Field | None:
    return _BY_SPELLING.get(dashed(key))


def load_settings(options: Mapping[str, object], config: Path | str | None = None) -> Settings:
    """`options` are keyed as flags are, with dashes or underscores, and override the file. None is not given."""
    return build_settings(read_options(options, config))


def read_options(
    options: Mapping[str, object], config: Path | str | None = None, offered: Collection[str] | None = None
) -> dict[str, Any]:
    """The checked values of the settings that were given, by field name. One error names all that is wrong.

    `offered` are the names that `options` may use besides the peers' flags; by default, those of every setting.
    """
    flags, file = Options(options, "", _BY_SPELLING if offered is None else offered), _read_file(config)
    values = _merged(file.values, flags.values)
    if problems := flags.problems + file.problems:
        if (flags.lacks or file.lacks) and "model" in values:  # a pasted recipe, whose model may be lacking too
            problems += model_refusals(build_settings(values).model)
        raise ConfigError(all_of(problems))
    idle = flags.without_effect + file.without_effect
    lost = idle + flags.layout_switches + file.layout_switches
    if values.get("engine", "muster") != "muster" and lost:
        raise ConfigError(f"{', '.join(lost)} would not reach the other engine; give its own flags after --")
    if idle:
        log.warning("These have no effect here: %s", ", ".join(idle))
    return with_layout_switches(values)


def _read_file(config: Path | str | None) -> "Options":
    path = None if config is None else Path(config).expanduser()
    document = path and read_document(path)
    if not isinstance(document, dict | None):
        raise ConfigError(f"{path}: expected settings as keys and values, such as 'tp: 2'")
    return Options(document or {}, f"{path}: ")


def _merged(from_file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    # These are rivals, so a flag for one overrides the file's choice of another.
    rivals = [names for names in _HARDWARE_SOURCES if names.isdisjoint(flags)]
    if len(rivals) < len(_HARDWARE_SOURCES):
        from_file = {name: value for name, value in from_file.items() if not any(name in names for names in rivals)}
    return from_file | flags


def build_settings(values: Mapping[str, Any]) -> Settings:
    """Settings from what `read_options` returned."""
    if values.get("pp_layers") and "pp" not in values:
        values = {**values, "pp": len(values["pp_layers"])}
    scaling = ScalingSettings(**{name: values[name] for name in ScalingSettings.__struct_fields__ if name in values})
    if isinstance(replicas := values.get("dp"), int):
        scaling.check(replicas)
    elif replicas is None and scaling.fewest > 1:
        values = {**values, "dp": scaling.fewest}
    ranks = 1
    for axis in ("tp", "pp", "dp"):
        ranks *= size if isinstance(size := values.get(axis), int) else 1
    if ranks > MAX_RANKS:
        raise ConfigError(f"tp x pp x dp is {ranks:,} ranks; muster plans for at most {MAX_RANKS:,}")
    return _in_sections(values)


def values_of(settings: Settings) -> dict[str, Any]:
    """By field name."""
    sections = msgspec.structs.astuple(settings)
    return {name: value for section in sections for name, value in msgspec.structs.asdict(section).items()}


def with_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    return _in_sections(values_of(settings) | dict(values))


def names_of(spellings: Collection[str]) -> set[str]:
    for spelling in spellings:
        if option_named(spelling) is None:
            raise ConfigError(f"there is no setting {quoted(spelling)}{did_you_mean(dashed(spelling), _BY_SPELLING)}")
    return {_BY_SPELLING[dashed(spelling)].name for spelling in spellings}


def _in_sections(values: Mapping[str, Any]) -> Settings:
    return Settings(
        **{
            name: section(**{field: values[field] for field in section.__struct_fields__ if field in values})
            for name, section in SECTIONS.items()
        }
    )


class Options(Reading):
    """The settings from one source, with the peers' flags and values translated."""

    def __init__(self, given: Mapping[str, object], prefix: str, offered: Collection[str] = _BY_SPELLING) -> None:
        super().__init__(prefix)
        self.without_effect: list[str] = []
        self.layout_switches: list[str] = []
        self.lacks = False
        for key, value in _nested(given).items():
            field = _BY_SPELLING.get(name := dashed(key))
            rule = rule_for(field.spellings[0] if field else name)
            if field and name not in offered:
                self.refuse(f"{key} is not a flag of this command")
            elif rule and value is not None:
                self._translate(key, rule, value)
            elif field:
                self.add(key, field, value)
            elif key == "nodes" and prefix:
                self.refuse("unknown key 'nodes'; a cluster file goes to --cluster, or did you mean 'nnodes'?")
            elif rule is None:
                theirs = {flag: one.is_refused for flag, one in RULES.items() if flag not in _BY_SPELLING}
                accepted = [flag for flag, is_refused in theirs.items() if not is_refused and "model" in offered]
                self.refuse_unknown(key, [*offered, *accepted], theirs.keys() - accepted)

    def _translate(self, key: str, rule: Rule, value: object) -> None:
        try:
            meant = rule.read(value)
        except Lacks as error:
            self.lacks = True
            self.refuse(f"{key}: {error}")
            return
        for name, translated in meant.items():
            self.add(key, _BY_NAME[name], translated)
        if not meant:
            self.without_effect.append(key)
        if any(meant.get(name) for name in LayoutSwitches.__struct_fields__):
            self.layout_switches.append(key)


def _nested(given: Mapping[str, object]) -> dict[str, object]:
    """vLLM also takes an object one key at a time, as in --compilation-config.mode 3."""
    plain: dict[str, object] = {}
    objects: dict[str, dict[str, object]] = {}
    for key, value in given.items():
        outer, dot, inner = key.partition(".")
        if dot and outer not in given and dashed(outer) in RULES:
            plain[outer] = objects.setdefault(outer, {})
            objects[outer][inner] = value
        else:
            plain[key] = value
    return plain
