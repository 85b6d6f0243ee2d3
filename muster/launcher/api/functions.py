"""The functions that `muster` exports. Keywords become settings, as flags do on the command line."""

import contextlib
from typing import TYPE_CHECKING, Unpack

from muster.configs.options import build_settings, read_options
from muster.errors import ConfigError, DeploymentError
from muster.launcher.api.keywords import LaunchKeywords, PlanKeywords, StrPath, read_keywords
from muster.topology.plan import Plan

if TYPE_CHECKING:
    from muster.diagnostics.report import Report
    from muster.launcher.api.deployment import Deployment

_LONGEST_CHECK_S = 3600


def plan(model: StrPath | None = None, *, config: StrPath | None = None, **keywords: Unpack[PlanKeywords]) -> Plan:
    """Where every rank would go, as `muster plan` shows it. Starts nothing, and raises PlanError if it cannot fit."""
    from muster.launcher.planning import plan_from

    return plan_from(build_settings(read_keywords("plan", model, config, keywords, PlanKeywords.__optional_keys__)))


def check_env(
    address: str | None = None,
    *,
    network: bool = False,
    all_pairs: bool = False,
    nic: str | None = None,
    timeout: float = 20.0,
) -> "Report":
    """The report of `muster check-env`, on this machine or on the cluster at `address`. Findings are not raised."""
    from muster.diagnostics.check import check_env as check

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

    given = read_keywords("launch", model, config, keywords, LaunchKeywords.__optional_keys__)
    return start(build_settings({"port": 0} | given))


def connect(name: str, address: str | None = None, *, force: bool = False) -> "Deployment":
    """A deployment that runs: on this machine, or on the cluster at `address`. Closing the result leaves it running.

    With `force`, the result can change or stop a deployment of another user's.
    """
    from muster.launcher.api.deployment import Deployment
    from muster.launcher.registry.client import Client, choose, open_registry

    with contextlib.ExitStack() as closers:
        registry = closers.enter_context(open_registry(address))
        if not (entry := choose(registry, name)).running:
            raise DeploymentError(f"{name} has ended; `muster logs {name}` shows how")
        return Deployment(Client(registry, entry, force=force), closers=closers.pop_all())
