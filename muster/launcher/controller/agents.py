"""The controller's connections to the agents. Each step declares anew what is to run, and `commit` sees to it."""

import asyncio
import contextlib
import functools
import math
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from muster.errors import MusterError
from muster.launcher.controller.hosting import Hosting
from muster.launcher.controller.machine import Channel, Machine
from muster.launcher.controller.ray_connection import RayConnection
from muster.launcher.controller.state import HOME, AgentState, State
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Member, Surroundings
from muster.protocol.agents import (
    AGENT,
    AgentReport,
    Assignment,
    End,
    Ended,
    Exit,
    FromAgent,
    Keep,
    Mail,
    Orders,
    Output,
    Port,
    Posts,
    Process,
    ProcessReport,
    Renew,
    Start,
)
from muster.protocol.blocks import HostCache
from muster.protocol.records import Record
from muster.protocol.wire import Endpoint, url_of

_RESEND_S = 2
_SUSPICION_S = 3  # of silence, after which the node is asked through Ray
_FIRST_WORD_S = 15  # more patience for an agent that has not been heard yet
_CUT_OFF = 4  # times the usual silence, where Ray reaches a node but its agent is not heard
_SHARE_S = 1
_RENEW_S = 10
_IDLE_S = 5
_END_S = 40
_VANISHED = "ended along with muster's watchdog on its node"


class Owner(Protocol):
    """Of some processes."""

    def process(self, member: Member, around: Surroundings) -> Process | None: ...

    def hear(self, member: Member, payload: bytes, now: float) -> bool: ...

    def printed(self, member: Member, output: Output) -> None: ...

    @property
    def backlogged(self) -> bool: ...


class Declared(msgspec.Struct):
    members: dict[str, tuple[Member, Owner, int]]  # each with its signal
    ports: dict[str, Port]
    shards: dict[str, bool]  # as in `Assignment`


@dataclass(eq=False)
class Link:
    key: str
    connection: Channel | None = None
    report: AgentReport | None = None
    silence_s: float = 0.0
    clock_offset: float = math.inf  # ours less the node's; the quickest report gives the best estimate
    lost: str | None = None
    is_replacement: bool = False  # its node has had an agent, which is gone
    task: asyncio.Task[None] | None = None  # starting it, or asking after it
    task_at: float = 0.0
    needed_at: float = 0.0
    members: dict[str, tuple[Member, Owner, int]] = field(default_factory=dict)  # as last declared
    ports: dict[str, Port] = field(default_factory=dict)
    shards: dict[str, bool] = field(default_factory=dict)
    cache: HostCache | None = None
    started: dict[str, float] = field(default_factory=dict)
    assignment: Assignment | None = None
    assigned_at: float = 0.0
    received: int = 0
    kept: int = 0  # the version of the record that it has
    kept_at: float = -math.inf
    renewed_at: float = -math.inf
    ended: bool = False


class Agents:
    def __init__(
        self,
        state: State,
        machine: Machine,
        hosting: Hosting,
        connection: RayConnection,
        work: Work,
        journal: Journal,
        orders: Callable[[str], Orders],
        detached: str | None,
        wake: Callable[[], None],
    ) -> None:
        self._state, self._hosting, self._work, self._journal = state, hosting, work, journal
        self._connection, self._orders, self._detached, self._wake = connection, orders, detached, wake
        self._machine, self._clock = machine, machine.clock
        self._declared: dict[str, Declared] = {}
        self._caches: dict[str, HostCache] = {}
        self.links = {key: Link(key) for key in state.agents}
        self.replaced = False  # by a controller with a later term
        for link in self.links.values():
            self._connect(link)

    def key_of(self, node: str | None) -> str:
        """A Ray that muster starts runs below the controller, and an agent started through it would end with that."""
        is_home = self._hosting.private or (self._hosting.starts_ray and node == self._state.home_node)
        return HOME if node is None or is_home else node

    def node_of(self, key: str) -> str | None:
        """As Ray knows it, if it does."""
        return key or self._state.home_node

    def lost(self, node: str | None) -> str | None:
        link = self.links.get(self.key_of(node))
        return link.lost if link else None

    def is_heard(self, node: str | None) -> bool:
        link = self.links.get(self.key_of(node))
        return link is not None and link.report is not None and link.silence_s < _SUSPICION_S

    @property
    def lost_nodes(self) -> set[str]:
        return {key for key, link in self.links.items() if link.lost and key != HOME}

    def port(self, node: str | None, key: str) -> int | str | None:
        """Its number, or why it cannot be had."""
        link = self.links.get(self.key_of(node))
        return link.report.ports.get(key) if link and link.report else None

    # Declarations, which hold until the next commit.

    def need(self, node: str | None) -> Declared:
        if (key := self.key_of(node)) not in self._declared:
            self._declared[key] = Declared({}, {}, {})
        return self._declared[key]

    def run(self, member: Member, owner: Owner, stop_signal: int = 0) -> None:
        self.need(member.node).members[member.name] = member, owner, stop_signal

    def hold(self, node: str | None, port: Port) -> None:
        self.need(node).ports[port.key] = port

    def keep(self, node: str, shard: str, *, spare: bool = False) -> None:
        shards = self.need(node).shards
        shards[shard] = spare or shards.get(shard, False)

    def keep_cache(self, node: str, cache: HostCache, port: Port) -> None:
        self._caches[self.key_of(node)] = cache
        self.hold(node, port)

    def commit(self, now: float, elapsed_s: float, tick_s: float, silence_s: float) -> None:
        declared, self._declared = self._declared, {}
        for key in declared:
            if key not in self.links:
                self.links[key] = Link(key)
        ports = {
            key: number
            for link in self.links.values()
            for key, number in (link.report.ports.items() if link.report else ())
            if isinstance(number, int)
        }
        for key, link in list(self.links.items()):
            own = declared.get(key) or Declared({}, {}, {})
            link.members, link.ports, link.shards = own.members, own.ports, own.shards
            link.cache = self._caches.pop(key, None)
            link.silence_s += elapsed_s
            if key in declared or key in (HOME, self._state.controller_at):
                link.needed_at = now
            waits_for_ray = self._connection.is_joining and not self._is_local(link)  # which says nothing of the node
            if link.task is None and now >= link.task_at and not waits_for_ray:
                self._look_after(link, now, silence_s)
            if link.is_replacement and link.lost is None and link.silence_s > silence_s:
                link.lost = f"muster's watchdog there is gone, and no other has started in {silence_s:g} s"
            self._update_members(link, tick_s)
            self._assign(link, now, tick_s, ports)

    def mail(self, member: Member, message: msgspec.Struct) -> None:
        link = self.links.get(self.key_of(member.node))
        if link and link.connection and link.lost is None and link.silence_s < _SUSPICION_S:
            link.connection.send(Mail(self._state.term, member.name, msgspec.msgpack.encode(message)))

    def share(self, record: Record, now: float) -> None:
        """Each agent keeps a copy. Those on other machines get one a second at most."""
        encoded = b""
        for link in self.links.values():
            if link.kept != record.version and link.connection is not None and link.silence_s < _SUSPICION_S:
                is_here = self._is_here(link)
                if is_here or now - link.kept_at > _SHARE_S:
                    link.kept, link.kept_at, encoded = record.version, now, encoded or msgspec.json.encode(record)
                    link.connection.send(Keep(self._state.term, encoded, is_on_disk=is_here))

    def renew(self, key: str, now: float) -> None:
        if (link := self.links[key]).connection is not None and now - link.renewed_at > _RENEW_S:
            link.renewed_at = now
            link.connection.send(Renew(self._state.term))

    def endpoints(self) -> tuple[Endpoint, ...]:
        """All that might reach an agent, from anywhere."""
        agents = self._state.agents.values()
        return tuple(filter(None, (each for agent in agents for each in (agent.remote, agent.address.endpoint))))

    async def end(self, record: bytes | None, *, here: bool) -> None:
        """Those on this machine, or those on others. Returns when they have answered, or are lost."""
        links = [link for link in self.links.values() if link.connection and self._is_here(link) == here]
        for link in links:
            assert link.connection is not None
            link.connection.send(End(self._state.term, record))
        deadline = self._clock.monotonic() + _END_S
        heard = [link for link in links if link.lost is None and link.silence_s < _SUSPICION_S]
        while self._clock.monotonic() < deadline and any(map(self._is_ending, heard)):
            await asyncio.sleep(0.01)
        for link in links:
            self._disconnect(link)

    def _is_ending(self, link: Link) -> bool:
        if self._is_here(link):
            return self._machine.is_running(self._state.agents[link.key].address.watchdog)
        return not link.ended

    def _is_here(self, link: Link) -> bool:
        agent = self._state.agents.get(link.key)
        return agent is not None and agent.hostname == self._machine.hostname

    def _may_keep_our_record(self, link: Link) -> bool:
        """Of several Ray nodes on one machine, the first that had an agent does."""
        return self._is_here(link) and self._state.controller_at != HOME

    def _connect(self, link: Link) -> None:
        agent = self._state.agents[link.key]
        endpoint = agent.address.endpoint if self._is_local(link) else agent.remote or agent.address.endpoint
        link.connection, link.silence_s = self._machine.connect(endpoint, functools.partial(self._hear, link)), 0.0

    def _disconnect(self, link: Link, *, flush: bool = False) -> None:
        if link.connection is not None:
            link.connection.close(flush=flush)
        link.connection = link.report = link.assignment = None
        link.clock_offset, link.kept = math.inf, 0
        link.started.clear()

    def _is_local(self, link: Link) -> bool:
        """Whether it is reached and started without Ray."""
        return link.key == HOME == self._state.controller_at

    def _hear(self, link: Link, message: FromAgent) -> None:
        now, news = self._clock.monotonic(), link.lost is not None
        if link.lost is not None and link.key != HOME:
            self._journal.note(f"Node {link.key} answers again")
        news |= link.silence_s >= _SUSPICION_S
        link.silence_s, link.lost = 0.0, None
        match message:
            case Posts():
                for name, payload in message.posts:
                    if name in link.members:
                        member, owner, _ = link.members[name]
                        news |= owner.hear(member, payload, now)
            case AgentReport() if message.term > self._state.term:
                self.replaced = news = True
            case AgentReport():
                news |= self._take_report(link, message, now)
            case Ended():
                link.ended = True
        if news:
            self._wake()

    def _take_report(self, link: Link, report: AgentReport, now: float) -> bool:
        before, link.report = link.report, report
        link.clock_offset = min(link.clock_offset, now - report.now)
        for output in report.output:
            if output.process in link.members:
                member, owner, _ = link.members[output.process]
                owner.printed(member, output)
            else:
                self._journal.printed(None, output.data.decode(errors="replace").splitlines())
        if before is not None and before.pid != report.pid:
            link.kept = 0
            if before.version == report.version:
                self._journal.note(f"The agent on {self.display_name(link.key)} was started again", "warning")
            else:
                self._journal.note(f"The agent on {self.display_name(link.key)} is now muster {report.version}")
        if link.key == HOME and isinstance(port := report.ports.get(AGENT), int):
            agent = self._state.agents[HOME]
            agent.remote = Endpoint(url_of(agent.host or "", port), agent.address.endpoint.key)
        self._update_members(link, math.inf)
        return bool(report.output) or before is None or _outline(before) != _outline(report)

    def display_name(self, key: str) -> str:
        return self.node_of(key) or self._machine.hostname

    def _update_members(self, link: Link, tick_s: float) -> None:
        processes = link.report.processes if link.report else None
        for name, (member, _, _) in link.members.items():
            member.lost, member.clock_offset = link.lost, link.clock_offset
            member.current = link.report is not None and link.silence_s < max(1.0, 3 * tick_s)
            if processes is not None and name in processes:
                member.report, member.expected = processes[name], True
            elif member.expected and (processes is not None or link.connection is None) and not member.gone:
                exit = member.exit or Exit(-signal.SIGKILL, self._clock.monotonic(), trouble=_VANISHED)
                member.report, member.clock_offset = ProcessReport(member.pid, exit, gone=True), 0.0

    def _assign(self, link: Link, now: float, tick_s: float, ports: dict[str, int]) -> None:
        if (connection := link.connection) is None:
            return
        if link.report is not None and not any(owner.backlogged for _, owner, _ in link.members.values()):
            link.received = link.report.batch
        signals = {name: int(number) for name, (_, _, number) in link.members.items()}
        warnings = {name: dict(member.warnings) for name, (member, _, _) in link.members.items() if member.warnings}
        held = list(link.ports.values())
        assignment = Assignment(self._state.term, signals, held, link.received, link.shards, warnings, link.cache)
        # What is sent to a silent agent piles up, and would all be obeyed when it is back.
        if assignment != link.assignment or now - link.assigned_at >= (tick_s if link.lost is None else _RESEND_S):
            link.assignment, link.assigned_at = assignment, now
            connection.send(assignment)
        link.started = {name: at for name, at in link.started.items() if name in signals}
        if link.report is None or link.silence_s > _SUSPICION_S or not self._state.agents[link.key].is_recorded:
            return
        around = None
        for name, (member, owner, stop_signal) in link.members.items():
            if not (stop_signal or member.expected) and now - link.started.get(name, -math.inf) > _RESEND_S:
                around = around or Surroundings(
                    self._state.agents[link.key].address.endpoint, ports, self._is_here(link)
                )
                if (process := owner.process(member, around)) is not None:
                    link.started[name] = now
                    connection.send(Start(self._state.term, process))

    def _look_after(self, link: Link, now: float, silence_s: float) -> None:
        needed = now - link.needed_at < _IDLE_S or not self._connection.is_up  # it could not be started again
        if link.connection is None and not needed:
            del self.links[link.key]
        elif link.connection is None:
            link.task = self._work.start(self._start(link))
        elif link.silence_s > min(_SUSPICION_S, silence_s / 2):
            if link.report is None:
                silence_s += _FIRST_WORD_S
            link.task = self._work.start(self._ask_after(link, silence_s))
        elif not needed and not self._may_keep_our_record(link) and link.report and not link.report.processes:
            link.connection.send(End(self._state.term, b""))
            self._disconnect(link, flush=True)
            del self.links[link.key], self._state.agents[link.key]

    async def _start(self, link: Link) -> None:
        orders, node = self._orders(link.key), self.node_of(link.key)
        try:
            if self._is_local(link) or node is None:
                address = await self._work.call(self._machine.start_agent, orders)
                agent = AgentState(address=address, hostname=self._machine.hostname, host=self._state.home_host)
            else:
                agent = await self._work.call(self._hosting.start_agent, node, orders, self._detached)
        except MusterError as error:
            link.lost = f"muster's agent could not be started there: {error}"
            link.task_at = self._clock.monotonic() + _RESEND_S
        else:
            self._state.agents[link.key], link.lost, link.is_replacement = agent, None, False
            self._connect(link)
        link.task = None

    async def _ask_after(self, link: Link, silence_s: float) -> None:
        """An agent's silence alone does not make its node lost."""
        watchdog, node = self._state.agents[link.key].address.watchdog, self.node_of(link.key)
        running: bool | None = None
        if self._is_local(link) or node is None:
            running = self._machine.is_running(watchdog)
        else:
            patience_s = max(_RESEND_S, silence_s - link.silence_s)
            with contextlib.suppress(MusterError, TimeoutError):
                async with asyncio.timeout(patience_s + 1):
                    running = await self._work.call(self._hosting.is_running, node, watchdog, patience_s)
        link.task, link.task_at = None, self._clock.monotonic() + (_RESEND_S if link.lost else 0.5)
        if running is False:
            self._journal.note(
                f"muster's watchdog on {self.display_name(link.key)} is gone, with all that it ran", "warning"
            )
            self._disconnect(link)
            del self._state.agents[link.key]
            link.lost, link.is_replacement, link.silence_s, link.task_at = None, True, 0.0, 0.0
        elif link.lost is None and running is None and (link.silence_s >= silence_s or not self._is_member(node)):
            link.lost = f"no heartbeat for {link.silence_s:.1f} s, and its node does not answer"
        elif link.lost is None and not self._is_local(link) and link.silence_s > _CUT_OFF * silence_s:
            url = self._state.agents[link.key].address.endpoint.url
            link.lost = f"muster's agent there runs, but has not been heard at {url} for {link.silence_s:.0f} s"

    def _is_member(self, node: str | None) -> bool:
        """Only someone else's Ray knows better than we do: ours may be forming anew."""
        return self._hosting.starts_ray or node in self._state.names.values()


def _outline(report: AgentReport) -> object:
    """What calls for action when it changes."""
    return (
        report.version,
        report.ports,
        {name: (each.pid, each.exit, each.gone) for name, each in report.processes.items()},
    )
