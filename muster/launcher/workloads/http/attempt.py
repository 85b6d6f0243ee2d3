"""One start of a replica of another engine: on each of its nodes, the engine's process and a monitor."""

import os
import sys
from collections.abc import Collection

import msgspec

from muster.configs.settings import Settings
from muster.errors import DeploymentError
from muster.launcher.workloads.base import Attempt, Member, Service, Setup, Surroundings, Verdict, fault_at, rank_status
from muster.launcher.workloads.http.commands import node_commands, replica_plans, served_name
from muster.launcher.workloads.http.diagnosis import Diagnosis, Finding, Node
from muster.launcher.workloads.http.monitor import MonitorSpec, ProbeResult, Watch
from muster.launcher.workloads.program.program import Command, Rendezvous
from muster.protocol.agents import Output, Port, Process, as_variables
from muster.protocol.heartbeat import beat_interval_s
from muster.protocol.status import Fault, RankState, RankStatus
from muster.protocol.wire import Endpoint
from muster.system.network import LOOPBACK, Address
from muster.topology.plan import RankPlan

_decode = msgspec.msgpack.Decoder(ProbeResult).decode


class HttpAttempt(Attempt):
    def __init__(self, setup: Setup, settings: Settings, front_nodes: Collection[str | None]) -> None:
        super().__init__(setup)
        self._settings = settings
        self._nodes = {
            name: Node(Member(f"{setup.name}/{index}", name), Member(f"{setup.name}/{index}/monitor", name))
            for index, name in enumerate(dict.fromkeys(place.node for place in setup.places))
        }
        self._first, self._lead = next(iter(self._nodes.items()))
        self.members = [member for node in self._nodes.values() for member in (node.engine, node.monitor)]
        path = settings.workload.health_path
        self._diagnosis = Diagnosis(list(self._nodes.values()), settings.health, path, setup.clock.monotonic())
        self._serves, self._front_nodes = setup.served, front_nodes
        self._finding: Finding | None = None
        self._ended = False

    def ports(self) -> list[tuple[str, Port]]:
        own = [(name, Port(f"{node.engine.name}/http")) for name, node in self._nodes.items()]
        return [*own, (self._first, Port(f"{self.setup.name}/master"))]

    def process(self, member: Member, around: Surroundings) -> Process | None:
        if any(port.key not in around.ports for _, port in self.ports()):
            return None
        *ports, master = (around.ports[port.key] for _, port in self.ports())
        listens_at = {name: Address(self._host(name), port) for name, port in zip(self._nodes, ports, strict=True)}
        own, health, name = self._settings.workload, self._settings.health, str(member.node)
        if member is self._nodes[name].engine:
            command = next(each for each in self._commands(master, listens_at) if each.node == name)
            return Process(
                name=member.name,
                arguments=list(map(os.fsencode, command.arguments)),
                defaults=as_variables({"PYTHONUNBUFFERED": "1"}),
                environment=as_variables(command.environment),
                folder=own.working_dir,
                lease_s=health.orphan_timeout,
            )
        spec = MonitorSpec(
            name=member.name,
            agent=around.endpoint,
            engine=own.engine,
            address=listens_at[name] if name == self._first else None,
            health_path=own.health_path,
            model=served_name(self._settings),
            beat_s=beat_interval_s(health),
            patience_s=max(health.step_timeout, health.heartbeat_timeout),
        )
        module = "muster.launcher.workloads.http.monitor"
        return Process(
            name=member.name, module=module, spec=msgspec.msgpack.encode(spec), lease_s=health.orphan_timeout
        )

    def hear(self, member: Member, payload: bytes, now: float) -> bool:
        self._nodes[str(member.node)].sight, served = _decode(payload), self._serves
        self._serves = served or bool(self._lead.sight and self._lead.sight.has_answered)
        return self._serves != served

    def mail(self, now: float) -> list[tuple[Member, msgspec.Struct]]:
        wanted = ((node, Watch(node.engine.pid or 0, self._diagnosis.probe)) for node in self._nodes.values())
        return [
            (node.monitor, watch) for node, watch in wanted if watch.pid and node.sight and node.sight.watch != watch
        ]

    def printed(self, member: Member, output: Output) -> None:
        """The lines that our own looks at the health route cause would bury all others, and pass for progress."""
        node, looks = self._nodes[str(member.node)], f"GET {self._settings.workload.health_path} "
        lines = node.output.add(output.data, without=looks)
        if lines or b"\r" in output.data:  # as a progress bar writes
            self._diagnosis.progressed_at = self.setup.clock.monotonic()
        self.setup.journal.printed(self._place(node).rank, lines)

    @property
    def is_up(self) -> bool:
        return self._serves and self._lead.sight is not None

    @property
    def service(self) -> Service | None:
        if not self._serves or self._lead.sight is None:
            return None
        return Service(Endpoint(f"http://{self._lead.sight.address}", b""), 0, sys.maxsize, "http")

    def fault(self, now: float, *, has_requests: bool) -> Fault | None:
        self._finding = self._diagnosis.find(
            now, serves=self._serves, has_requests=has_requests, advances=self.advances
        )
        return self._finding and self._fault(self._finding, self.setup.clock.time())

    def conclude(self, fault: Fault | None) -> Verdict | None:
        self._ended = True
        for node in self._nodes.values():
            self.setup.journal.printed(self._place(node).rank, node.output.finish())
        if fault is None:
            return None
        if self._finding is not None:
            self._finding = self._diagnosis.ended() or self._finding
            fault = self._fault(self._finding, fault.time)
        return Verdict(fault, DeploymentError(fault.describe()))

    def awaited(self, now: float) -> tuple[RankPlan, str] | None:
        still_s = now - self._diagnosis.progressed_at
        return None if self._serves else (self.places[0], f"starting, {still_s:.0f} s since its last progress")

    def ranks(self, now: float) -> list[RankStatus]:
        statuses = []
        for place in self.places:
            node = self._nodes[place.node]
            memory_bytes = node.sight.memory_bytes if node.sight and place is self._place(node) else None
            statuses.append(rank_status(place, self._state(node), pid=node.engine.pid, memory_bytes=memory_bytes))
        return statuses

    def _state(self, node: Node) -> RankState:
        if self._finding is not None and self._finding.node is node:
            return self._finding.kind
        if self._ended or self._finding:
            return "stopped" if self._ended else "waiting"
        if not self._serves:
            return "starting"
        return "serving" if node.engine.current else "unreachable"

    def _place(self, node: Node) -> RankPlan:
        """The rank that stands for a node's process."""
        return next(place for place in self.places if place.node == node.engine.node)

    def _host(self, name: str) -> str:
        is_asked_from_afar = name == self._first and any(node != name for node in self._front_nodes)
        return self.setup.sites[name].address if is_asked_from_afar else LOOPBACK

    def _commands(self, master_port: int, listens_at: dict[str, Address]) -> list[Command]:
        setup, plan = self.setup, replica_plans(self.setup.plan)[self.setup.places[0].dp_rank]
        addresses = {name: setup.sites[name].address if len(self._nodes) > 1 else LOOPBACK for name in self._nodes}
        master, most = Address(addresses[self._first], master_port), self._settings.health.max_restarts

        def site(place: RankPlan, devices: list[str]) -> dict[str, str]:
            own = {"MUSTER_DP_RANK": str(self.places[0].dp_rank)}
            return own | setup.environment(place, devices)

        meeting = Rendezvous(setup.deployment, master, addresses, setup.number, most)
        return node_commands(self._settings, plan, meeting, listens_at, site)

    def _fault(self, finding: Finding, at: float) -> Fault:
        lines, stack = finding.node.output.last_words()
        return fault_at(
            self._place(finding.node),
            finding.kind,
            finding.detail,
            at,
            phase="serving" if self._serves else "starting",
            waiting_ranks=tuple(place.rank for place in self.places if place.node != finding.node.engine.node),
            log=tuple(map(self.setup.journal.mask, lines)),
            stack=stack,
        )
