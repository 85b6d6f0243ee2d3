"""Bringing the controller and the agents to the spec's version. Fronts and replicas follow as after any update."""

import asyncio
from collections import defaultdict

from muster.configs.wording import listed
from muster.errors import ConfigError, DeploymentError, MusterError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.state import State
from muster.protocol.agents import AgentReport

_PATIENCE_S = 60
_NOTICE_S, _POLL_S = 10, 0.25  # an agent looks for the installed version once a tick


class Upgrader:
    """`version` is this controller's own."""

    def __init__(self, state: State, agents: Agents, version: str) -> None:
        self._state, self._agents, self._version = state, agents, version
        self._awaited: tuple[str, float] | None = None  # an agent's key, and since when

    async def check(self, version: str) -> None:
        """Raises ConfigError unless every node that answers has it. It may have been installed a moment ago."""
        for _ in range(round(_NOTICE_S / _POLL_S)):
            if not (nodes := self._lacking(version)):
                return
            await asyncio.sleep(_POLL_S)
        found = "; ".join(f"{listed(sorted(names))} has {other}" for other, names in nodes.items())
        raise ConfigError(f"install muster {version} on every node first, in the Python that it runs from: {found}")

    def is_outdated(self, version: str) -> bool:
        """Whether the next controller that is started here would have it, and this one has not."""
        own = self._reports().get(self._state.controller_at)
        return self._version != version and own is not None and own.installed == version

    def are_behind(self, version: str) -> bool:
        return self.is_outdated(version) or bool(self._behind(version))

    def renew_agents(self, version: str, now: float) -> MusterError | None:
        """One at a time. Returns why that has failed."""
        if self._version != version or not (behind := self._behind(version)):
            self._awaited = None
            return None
        if self._awaited is None or self._awaited[0] not in behind:
            self._awaited = behind[0], now
        key, since = self._awaited
        if now - since > _PATIENCE_S:
            self._awaited = None
            node = self._agents.display_name(key)
            return DeploymentError(f"muster {version} does not start on {node}; `muster check-env` there may say why")
        self._agents.renew(key, now)
        return None

    def _lacking(self, version: str) -> dict[str, set[str]]:
        """Nodes, by the version that they have instead."""
        nodes: dict[str, set[str]] = defaultdict(set)
        for key, report in self._reports().items():
            if report.installed != version:
                nodes[report.installed or "none"].add(self._agents.display_name(key))
        return nodes

    def _behind(self, version: str) -> list[str]:
        return [key for key, each in self._reports().items() if each.version != version == each.installed]

    def _reports(self) -> dict[str, AgentReport]:
        return {key: link.report for key, link in self._agents.links.items() if link.report and not link.lost}
