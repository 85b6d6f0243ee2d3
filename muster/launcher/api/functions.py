"""The functions that `muster` exports. Keywords become settings, as flags do on the command line."""

import contextlib
import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Unpack

from muster.configs.options import build_settings, option_named, read_options
from muster.configs.settings import Settings
from muster.errors import ConfigError, DeploymentError
from muster.launcher.api.keywords import LaunchKeywords, PlanKeywords, StrPath
from muster.topology.plan import Plan

if TYPE_CHECKING:
    from muster.launcher.api.deployment import Deployment
    from muster.launcher.diagnostics.report import Report

_LONGEST_CHECK_S = 3600


def plan(model: StrPath | None = None, *, config: StrPath | None = None, **keywords: Unpack[PlanKeywords]) -> Plan:
    """Where every rank would go, as `muster plan` shows it. Starts nothing, and raises PlanError if it cannot fit."""
    from muster.launcher.planning import plan_from

    return plan_from(_settings("plan", model, config, keywords, PlanKeywords.__optional_keys__))


def check_env(
    address: str | None = None,
    *,
    network: bool = False,
    all_pairs: bool = False,
    nic: str | None = None,
    timeout: float = 20.0,
) -> "Report":
    """The report of `muster check-env`, on this machine or on the cluster at `address`. Findings are not raised."""
    from muster.launcher.diagnostics.check import check_env as check

    if not isinstance(timeout, int | float) or not 1 <= timeout <= _LONGEST_CHECK_S:
        raise ConfigError(f"timeout must be from 1 to {_LONGEST_CHECK_S} seconds, not {timeout!r}")
    cluster = build_settings(read_options({"address": address, "nic": nic})).cluster
    return check(cluster, network=network, all_pairs=all_pairs, timeout_s=timeout)


def launch(
    model: StrPath | None = None, *, config: StrPath | None = None, **keywords: Unpack[LaunchKeywords]
) -> "Deployment":
    """Starts a model and returns once it serves. Use the result in a `with` block, or close it.

    It runs on the Ray cluster that this program is connected to, else the one at `address`, else a private one. With
    `detach=True` it outlives this program, until `Deployment.stop` or `muster stop`.
    """
    from muster.launcher.api.deployment import start

    return start(_settings("launch", model, config, keywords, LaunchKeywords.__optional_keys__, defaults={"port": 0}))


def connect(name: str, address: str | None = None) -> "Deployment":
    """A deployment that runs: on this machine, or on the cluster at `address`. Closing the result leaves it running."""
    from muster.launcher.api.deployment import Deployment
    from muster.launcher.controller.client import Client, choose, open_registry

    with contextlib.ExitStack() as closers:
        registry = closers.enter_context(open_registry(address))
        if not (entry := choose(registry, name)).running:
            raise DeploymentError(f"{name} has ended; `muster logs {name}` shows how")
        return Deployment(Client(registry, entry), closers=closers.pop_all())


def _settings(
    function: str,
    model: StrPath | None,
    config: StrPath | None,
    keywords: Mapping[str, object],
    accepted: Collection[str],
    defaults: Mapping[str, object] | None = None,
) -> Settings:
    """A config file may hold the settings of any command, so what `function` has no use for is dropped from it."""
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in keywords.items()}
    if model is not None:
        given["model"] = os.fspath(model) if isinstance(model, os.PathLike) else model
    names = {"model", *accepted}
    fields = [option_named(key) for key, value in given.items() if value is not None]
    if strays := sorted({field.name for field in fields if field} - names):
        raise ConfigError(f"muster.{function} does not take {', '.join(strays)}")
    values = read_options(given, None if config is None else os.fspath(config))
    return build_settings({**(defaults or {}), **{name: values[name] for name in values.keys() & names}})
