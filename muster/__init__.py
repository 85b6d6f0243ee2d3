"""Put a large model on a GPU cluster with one command.

The names below are muster's Python API. Everything in the package's modules is internal and may change.
"""

import importlib
from typing import TYPE_CHECKING

from muster.errors import ClusterError, ConfigError, DeploymentError, ModelError, MusterError, PlanError, RequestError
from muster.version import __version__

if TYPE_CHECKING:
    from muster.diagnostics.report import Finding, Report
    from muster.launcher.api.calls import Completion
    from muster.launcher.api.deployment import Deployment
    from muster.launcher.api.functions import check_env, connect, launch, plan
    from muster.protocol.status import RankStatus, Status
    from muster.topology.plan import Plan, RankPlan

__all__ = [
    "ClusterError",
    "Completion",
    "ConfigError",
    "Deployment",
    "DeploymentError",
    "Finding",
    "ModelError",
    "MusterError",
    "Plan",
    "PlanError",
    "RankPlan",
    "RankStatus",
    "Report",
    "RequestError",
    "Status",
    "__version__",
    "check_env",
    "connect",
    "launch",
    "plan",
]

# Loaded on first use, since every rank and every command imports this file.
_HOMES = {
    "Completion": "muster.launcher.api.calls",
    "Deployment": "muster.launcher.api.deployment",
    "Finding": "muster.diagnostics.report",
    "Plan": "muster.topology.plan",
    "RankPlan": "muster.topology.plan",
    "RankStatus": "muster.protocol.status",
    "Report": "muster.diagnostics.report",
    "Status": "muster.protocol.status",
    "check_env": "muster.launcher.api.functions",
    "connect": "muster.launcher.api.functions",
    "launch": "muster.launcher.api.functions",
    "plan": "muster.launcher.api.functions",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'muster' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
