"""Turns sections of the settings into a click command's flags."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import click
from click.shell_completion import CompletionItem
from msgspec import inspect

from muster.configs.fields import Field, dashed
from muster.configs.model import ModelSettings
from muster.configs.options import OPTIONS, build_settings, read_options
from muster.configs.presets import PRESETS
from muster.configs.section import Section
from muster.launcher.cli.peer_flags import set_aside
from muster.system.keys import API_KEY_VARIABLE

_PREFIX = "setting_"  # keeps our parameters apart from the command's own
_SHORT_FLAGS = {"tensor-parallel-size": ["-tp"], "pipeline-parallel-size": ["-pp"], "data-parallel-size": ["-dp"]}
_METAVARS: dict[type, str] = {inspect.IntType: "N", inspect.FloatType: "NUMBER", inspect.VarTupleType: "A,B,..."}
_NAMED_METAVARS = {"cluster": "FILE", "address": "HOST:PORT", "dist_init_addr": "HOST:PORT", "exclude": "NODE[:GPU]"}
_FILES = {"cluster", "chat_template", "ssl_certfile", "ssl_keyfile"}

Command = Callable[..., Any]


def setting_options(
    *sections: type[Section],
    leave_out: Collection[str] = (),
    defaults: Mapping[str, object] | None = None,
    as_given: bool = False,
) -> Callable[[Command], Command]:
    """Adds the sections' flags and --config, and calls the command with `settings`. Goes below `click.command`,
    whose `cls` is SettingsCommand if the command takes the peers' flags.

    `leave_out` and `defaults` are keyed by field name. A config file may hold any setting, so that one file serves
    every command; those in `leave_out` are dropped from it. With `as_given`, the command gets only the values that
    were given, as `given`, and so no key from the environment, which may be another deployment's.
    """
    own_defaults = dict(defaults or {})
    fields = [field for field in OPTIONS if field.owner in sections and field.name not in leave_out]
    assert {*leave_out, *own_defaults} <= {field.name for field in OPTIONS}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_settings(*arguments: Any, config: str | None, **parameters: Any) -> Any:
            context = click.get_current_context()
            flags = {}
            for name in [name for name in parameters if name.startswith(_PREFIX)]:
                if (value := parameters.pop(name)) not in (None, False, ()):
                    flags["--" + name.removeprefix(_PREFIX).replace("_", "-")] = value
            if (model := parameters.pop("model_argument", None)) is not None:
                flags["MODEL"] = model
            if "--api-key" not in flags and not as_given and any(field.name == "api_key" for field in fields):
                flags["--api-key"] = os.environ.get(API_KEY_VARIABLE) or None
            offered = {dashed(flag) for parameter in context.command.params for flag in parameter.opts if "--" in flag}
            offered.update(spelling for field in fields for spelling in field.spellings)
            values = read_options(flags | set_aside(context), config, offered)
            given = {name: value for name, value in values.items() if name not in leave_out}
            if as_given:
                return command(*arguments, given=given, **parameters)
            return command(*arguments, settings=build_settings(own_defaults | given), **parameters)

        flagged = [field for field in fields if not field.verbatim]  # the others come after --
        decorators = [flag for field in flagged for flag in _flags(field, own_defaults.get(field.name, field.default))]
        about = "A YAML or JSON file of these settings."
        decorators.append(click.option("--config", metavar="FILE", help=about, shell_complete=_complete_file))
        if ModelSettings in sections and "model" not in leave_out:
            decorators.append(
                click.argument("model_argument", metavar="[MODEL]", required=False, shell_complete=_complete_model)
            )
        decorated: Command = with_settings
        for decorator in reversed(decorators):
            decorated = decorator(decorated)
        return decorated

    return decorate


def _flags(field: Field, default: object) -> Iterator[Callable[[Command], Command]]:
    """One option for each spelling, so that an error can name the one that was used. Only the first is in --help."""
    kind = field.kinds[0]
    shape: dict[str, Any] = {
        "is_flag": isinstance(kind, inspect.BoolType) or None,
        "multiple": isinstance(kind, inspect.VarTupleType),
        "shell_complete": functools.partial(_complete_value, field),
    }
    notes = [f"default: {default}"] if default is not None and default is not False and default != () else []
    notes += [f"or {API_KEY_VARIABLE} at a launch"] if field.name == "api_key" else []
    notes += ["also " + ", ".join(f"--{alias}" for alias in field.aliases)] if field.aliases else []
    yield click.option(
        f"--{field.spellings[0]}",
        _PREFIX + field.name,
        metavar=None if shape["is_flag"] else _metavar(field),
        help=field.description + (f"  [{'; '.join(notes)}]" if notes else ""),
        **shape,
    )
    for alias in field.aliases:
        yield _hidden(alias, *_SHORT_FLAGS.get(alias, ()), **shape)


def _hidden(spelling: str, *more: str, **shape: Any) -> Callable[[Command], Command]:
    underscored = spelling.replace("-", "_")
    flags = dict.fromkeys((f"--{spelling}", f"--{underscored}", *more))
    return click.option(*flags, _PREFIX + underscored, hidden=True, **shape)


def _metavar(field: Field) -> str:
    if field.name.endswith("_timeout"):
        return "SECONDS"
    words = ["|".join(_choices(kind)) or _METAVARS.get(type(kind), "TEXT") for kind in field.kinds]
    return _NAMED_METAVARS.get(field.name, "|".join(words))


def _choices(kind: inspect.Type) -> list[str]:
    return list(map(str, kind.values)) if isinstance(kind, inspect.LiteralType) else []


def _complete_value(field: Field, context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    if field.name in _FILES:
        return _complete_file(context, option, typed)
    if field.name == "model":
        return _complete_model(context, option, typed)
    return [CompletionItem(word) for kind in field.kinds for word in _choices(kind) if word.startswith(typed)]


def _complete_file(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def _complete_model(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    """Words or folders: click's script for bash cannot offer both at once."""
    return [CompletionItem(name) for name in PRESETS if name.startswith(typed)] or [CompletionItem(typed, type="dir")]
