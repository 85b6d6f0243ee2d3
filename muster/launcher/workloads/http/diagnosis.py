"""Telling whether a replica of another engine has failed, on which node and how. It does not take the engine's word."""

from dataclasses import dataclass, field
from typing import NamedTuple

from muster.configs.health import HealthSettings
from muster.launcher.workloads.base import Member, ending
from muster.launcher.workloads.http.monitor import ProbeResult
from muster.launcher.workloads.output import LastLines
from muster.protocol.status import FaultKind

_GROWTH_BYTES = 32 << 20  # of memory, which counts as a start's progress
_PROBES = 4  # in one --step-timeout


@dataclass(eq=False)
class Node:
    """A replica's part on one node."""

    engine: Member
    monitor: Member
    sight: ProbeResult | None = None
    output: LastLines = field(default_factory=LastLines)
    most_memory_bytes: int = 0


class Finding(NamedTuple):
    node: Node
    kind: FaultKind
    detail: str


class Diagnosis:
    def __init__(self, nodes: list[Node], health: HealthSettings, health_path: str, now: float) -> None:
        self._nodes, self._health, self._health_path = nodes, health, health_path
        self._looked_at = self.progressed_at = self._advanced_at = now
        self._signs = 0, 0
        self._owed_s = 0.0  # for which it has had work, since any last advanced
        self._probe_at_s = 0.0
        self.probe = 0  # the number of the latest that is wanted

    def ended(self) -> Finding | None:
        """A lost node is the cause of whatever else fails, and otherwise the first process to end."""
        if lost := next((node for node in self._nodes if node.engine.lost), None):
            return Finding(lost, "unreachable", str(lost.engine.lost))
        exits = [
            (member.exit.at + member.clock_offset, node, f"{who} (pid {member.pid}) {ending(member.exit)}")
            for node in self._nodes
            for member, who in ((node.engine, "its process"), (node.monitor, "muster's monitor of it"))
            if member.exit and not member.exit.told_to_stop
        ]
        _, first, detail = min(exits, key=lambda each: each[0], default=(0, None, ""))
        return Finding(first, "dead", detail) if first else None

    def find(self, now: float, *, serves: bool, has_requests: bool, advances: int) -> Finding | None:
        elapsed_s, self._looked_at = min(now - self._looked_at, self._health.heartbeat_timeout), now
        if finding := self.ended():
            return finding
        if not all(node.engine.current for node in self._nodes):  # an agent is silent, so nothing is known
            self.progressed_at = now
            return None
        for node in self._nodes:
            if (sight := node.sight) is None:
                continue
            if sight.stopped_pid is not None and sight.activity_s > self._health.heartbeat_timeout:
                detail = f"its process {sight.stopped_pid} has been stopped for {sight.activity_s:.1f} s"
                return Finding(node, "frozen", detail)
            if sight.memory_bytes > node.most_memory_bytes + _GROWTH_BYTES:
                node.most_memory_bytes, self.progressed_at = sight.memory_bytes, now
        if not serves or (sight := self._nodes[0].sight) is None:
            return self._stuck_in_start(now)
        if (advances, sight.proofs) != self._signs:
            self._signs, self._advanced_at, self._owed_s, self._probe_at_s = (advances, sight.proofs), now, 0.0, 0.0
        elif has_requests or (self._owed_s and sight.probed != self.probe):
            self._owed_s += elapsed_s
        return self._unwell(now, sight) or self._stalled(sight)

    def _stuck_in_start(self, now: float) -> Finding | None:
        if now - self.progressed_at <= (limit_s := self._health.load_timeout):
            return None
        complaint = (sight := self._nodes[0].sight) and sight.complaint
        detail = f"no progress for {limit_s:g} s (--load-timeout), and {self._health_path} gives "
        return Finding(self._nodes[0], "stuck", detail + (complaint or "no answer"))

    def _unwell(self, now: float, sight: ProbeResult) -> Finding | None:
        """A busy server may be slow at its health route, or turn it away, while its requests advance."""
        lead, health, path = self._nodes[0], self._health, self._health_path
        if (unwell_s := min(sight.unwell_s, now - self._advanced_at)) <= health.heartbeat_timeout:
            return None
        if sight.complaint is not None:
            return Finding(lead, "crashed", f"{path} has failed for {unwell_s:.1f} s, last with {sight.complaint}")
        if sight.activity == "idle" and sight.activity_s > health.heartbeat_timeout:
            return Finding(lead, "frozen", f"no answer at {path} for {unwell_s:.1f} s, and its processes do nothing")
        if unwell_s > health.step_timeout:
            return Finding(lead, "stuck", f"no answer at {path} for over {health.step_timeout:g} s (--step-timeout)")
        return None

    def _stalled(self, sight: ProbeResult) -> Finding | None:
        """An unstreamed request shows nothing until its end, so a quiet engine is probed before it is blamed."""
        limit_s = self._health.step_timeout
        if self._owed_s > self._probe_at_s + limit_s / _PROBES and sight.probed == self.probe:
            self.probe, self._probe_at_s = self.probe + 1, self._owed_s
        self.probe = max(self.probe, sight.probed)  # an earlier controller has asked for some
        if self._owed_s <= limit_s or any(node.sight and node.sight.stopped_pid for node in self._nodes):
            return None
        detail = f"no request has advanced for over {limit_s:g} s (--step-timeout)"
        if sight.unwell_s < self._health.heartbeat_timeout:
            detail += f", though it answers at {self._health_path}"
        return Finding(self._nodes[0], "stuck", detail)
