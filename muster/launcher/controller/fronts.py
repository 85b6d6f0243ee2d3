"""The fronts, as the controller keeps them running, tells them where the replicas are, and adds up what they count."""

import asyncio
import contextlib
import hashlib
import logging
import math
import signal
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

import msgspec

from muster.configs.options import with_values
from muster.configs.settings import Settings
from muster.configs.wording import listed, quoted
from muster.downloads import hub_variables
from muster.errors import ConfigError, DeploymentError, MusterError
from muster.launcher.controller.agents import Agents
from muster.launcher.controller.history import History
from muster.launcher.controller.revisions import costing
from muster.launcher.controller.state import HOME, FrontState, State
from muster.launcher.controller.usage import UsageBook
from muster.launcher.registry.journal import Journal, level_of
from muster.launcher.workloads.base import Member, Surroundings, ending
from muster.launcher.workloads.output import LastLines
from muster.protocol.agents import Output, Port, Process, as_variables
from muster.protocol.edits import Edit
from muster.protocol.fronts import (
    AbortRequests,
    FrontBeat,
    FrontSpec,
    Load,
    PlacedElsewhere,
    PoisonPrompt,
    Pulse,
    Retire,
    RoutingTable,
    Snapshot,
    SpentElsewhere,
    Start,
    Totals,
)
from muster.protocol.spec import Spec
from muster.protocol.status import FrontStatus, Status
from muster.system.clock import Clock
from muster.system.network import Address, is_loopback, is_wildcard

HTTP_PORT = "http"
_HUNG_S = 60  # busy and silent
_STABLE_S = 10
_ANSWER_S = 1
_REBIND_S = 5

_decode = msgspec.msgpack.Decoder(FrontBeat).decode


class _Front:
    """One start of one."""

    def __init__(self, number: int, state: FrontState, start: int, now: float, short_lives: int = 0) -> None:
        self.number, self.state, self.start, self.short_lives = number, state, start, short_lives
        self.member = Member(f"front {number}.{start}", state.at, expected=start != state.starts)
        self.began = now
        self.beat: FrontBeat | None = None
        self.output = LastLines()
        self.stop_signal = 0
        self.asked = 0  # its latest question that has been taken up
        self.told: tuple[int, float] = (0, 0.0)  # the version of the table, and when
        self.pulse: tuple[Pulse | None, float] = (None, 0.0)

    @property
    def is_live(self) -> bool:
        return self.beat is not None and not (self.stop_signal or self.member.exit or self.member.lost)


class Fronts:
    backlogged = False

    def __init__(
        self,
        state: State,
        spec: Callable[[], Spec],
        clock: Clock,
        agents: Agents,
        journal: Journal,
        settings: Settings,
        url: str,
        shared_in: str | None,
        token: str,
        tick_s: float,
        on_question: Callable[[Callable[[Status], None]], None],
        usage: UsageBook,
    ) -> None:
        """`settings` have the API key, and `url` the port that the launcher has bound."""
        self._home_port, self._shared_in = urlsplit(url).port or 0, shared_in
        self._state, self._agents, self._journal = state, agents, journal
        self._settings, self._token, self._tick_s, self._on_question = settings, token, tick_s, on_question
        self._spec, self._clock = spec, clock
        now, numbered = clock.monotonic(), list(enumerate(state.fronts))
        self._fronts = [_Front(number, each, each.starts, now) for number, each in numbered]
        self._retiring = [_Front(number, each, start, now) for number, each in numbered for start in each.retiring]
        self._adopted = (*self._fronts, *self._retiring)
        self._wanted: tuple[tuple[str, Settings] | None, str] = None, ""
        self._table = RoutingTable(
            version=round(clock.time() * 1e9)
        )  # so that it differs from any earlier controller's
        self._question = 0
        self._heard = asyncio.Event()
        self._unbound: dict[str | None, float] = {}  # nodes whose port was refused, and when
        self.history, self.usage = History(clock), usage
        self.keys = b""  # as in the table
        self.convictions: list[PoisonPrompt] = []
        self.asked_at = -math.inf  # for a status
        self.failure: MusterError | None = None  # of a first start

    def add(self, node: str | None) -> None:
        self._state.fronts.append(state := FrontState(node=node, at=node, made_for=self._digest()))
        self._fronts.append(_Front(len(self._fronts), state, 0, self._clock.monotonic()))

    def spread(self, nodes: Sequence[str]) -> None:
        """Starts the fronts after the first. Only a front that listens on every address is of use on another node."""
        server = self._settings.server
        if unknown := [node for node in server.front_nodes if node not in self._state.names.values()]:
            known = listed(sorted(self._state.names.values()), 16)
            self.failure = ConfigError(f"--front-nodes: the cluster has no node {quoted(unknown[0])}, only {known}")
            return
        named = server.front_nodes or (nodes if is_wildcard(server.host) else ())
        others = [node for node in named if node != self._state.home_node and self._agents.key_of(node) != HOME]
        places = [None, *others]
        while len(self._fronts) < server.fronts:
            self.add(places[len(self._fronts) % len(places)])

    # As the agents' `Owner`.

    def process(self, member: Member, around: Surroundings) -> Process | None:
        front = self._front(member)
        pause_s = min(30, 0.25 * (2**front.short_lives - 1))
        if self._clock.monotonic() < front.began + pause_s or not isinstance(
            self._agents.port(member.node, HTTP_PORT), int
        ):
            return None
        settings = with_values(self._settings, costing(self._spec().wanted.settings, "front"))
        server, health = settings.server, settings.health
        sources = filter(None, (each.content.source for each in self._spec().revisions))
        spec = FrontSpec(
            name=member.name,
            agent=around.endpoint,
            server=server,
            health=health,
            token=self._token,
            tick_s=self._tick_s,
            shares_port=self._shared_in is not None,
        )
        return Process(
            name=member.name,
            module="muster.front.main",
            environment=as_variables(hub_variables(*sources)),  # for its tokenizer
            spec=msgspec.msgpack.encode(spec),
            listener=HTTP_PORT,
            beat_s=self._tick_s,
        )

    def hear(self, member: Member, payload: bytes, now: float) -> bool:
        front, beat = self._front(member), _decode(payload)
        before, front.beat = front.beat or FrontBeat(), beat
        for level, text in beat.notes:
            if level >= logging.WARNING or not (front.number or front.state.starts):
                self._journal.note(text, level_of(level))
        self._journal.served(beat.requests)
        if beat.placed:
            self._tell_others(front, PlacedElsewhere(beat.placed))
        if beat.spent:
            self._tell_others(front, SpentElsewhere(beat.spent))
        self.usage.hear(beat.usage)
        if beat.aborts:
            self._tell_others(front, AbortRequests(beat.aborts))
        self.convictions += [each for each in beat.convictions if each not in before.convictions]
        if beat.question != front.asked:
            front.asked, self.asked_at = beat.question, now

            def answer(status: Status) -> None:
                self._agents.mail(member, Snapshot(beat.question, status, self.totals(front), self.usage.total))

            self._on_question(answer)
        self._heard.set()
        self._heard = asyncio.Event()
        urgent = self._table.urgent and beat.load != before.load
        return urgent or _outline(beat) != _outline(before)

    def printed(self, member: Member, output: Output) -> None:
        front = self._front(member)
        self._journal.printed(None, (f"front {front.number}: {line}" for line in front.output.add(output.data)))

    # Keeping them.

    def observe(self, now: float, refuge: Callable[[], str | None]) -> None:
        """`refuge` names a node for a front whose own is lost."""
        if self._state.has_served and self._fronts and all(front.is_live for front in self._fronts):
            sums = [self._state.totals, *(beat.totals for beat in self._beats())]
            tokens = sum(totals.counts.get("generated_tokens", 0) for totals in sums)
            serving = 0 if self._table.state == "sleeping" else len(self._table.routes)
            self.history.observe(requests=sum(self.load().open.values()), tokens=tokens, replicas=serving)
        for front in list(self._fronts):
            member, state = front.member, front.state
            activity = member.report.activity if member.report and member.current else None
            limit_s = self._settings.health.heartbeat_timeout
            if front.beat is None and activity != "stopped":
                limit_s = self._settings.health.load_timeout
            if (
                not front.stop_signal
                and activity
                and member.silence_s > (max(limit_s, _HUNG_S) if activity == "busy" else limit_s)
            ):
                self._journal.note(f"Front {front.number} is frozen: no word for {member.silence_s:.1f} s", "error")
                front.stop_signal = signal.SIGKILL
            if member.lost:
                self._replace(front, refuge(), "its node is lost", now)
            elif member.exit and member.gone:
                self._replace(front, state.at, f"its process (pid {member.pid}) {ending(member.exit)}", now)
            elif state.at != state.node and self._agents.is_heard(state.node):
                self._replace(front, state.node, "its own node is back", now)
            elif isinstance(refusal := self._agents.port(member.node, HTTP_PORT), str):
                self._on_refusal(member.node, refusal, now)
        self._renew(now, refuge)
        if all(each.beat for each in self._all()):
            self.usage.keep_apart([each.beat.usage.source for each in self._all() if each.beat])

    def declare(self, now: float) -> None:
        server = self._settings.server
        for front in self._fronts:
            node = front.member.node
            self._agents.need(front.state.node)
            if (host := self._host_on(node)) is not None and now - self._unbound.get(node, -_REBIND_S) >= _REBIND_S:
                number = self._home_port if node is None else server.port
                self._agents.hold(node, Port(HTTP_PORT, host, number, listen=True, shared_in=self._shared_in))
        for front in self._all():
            self._agents.run(front.member, self, front.stop_signal)

    def publish(self, table: RoutingTable, now: float) -> None:
        """`table` may have any version, and gets the keys here."""
        table = msgspec.structs.replace(table, keys=self.keys)
        if msgspec.structs.replace(table, version=self._table.version) != self._table:
            self._table = msgspec.structs.replace(table, version=self._table.version + 1)
        live = self._live()
        for front in live:
            assert front.beat is not None
            version, told_at = front.told
            if front.beat.table != self._table.version and (version != self._table.version or now - told_at > 1):
                front.told = self._table.version, now
                self._agents.mail(front.member, self._table)
            others = Load.total(each.beat.load for each in live if each is not front and each.beat)
            pulse = Pulse(others, self._question, self.usage.heard(front.beat.usage))
            if pulse != front.pulse[0] or now - front.pulse[1] >= self._tick_s:
                front.pulse = pulse, now
                self._agents.mail(front.member, pulse)

    async def refresh(self) -> None:
        """Has each front say where it stands, after it has taken in the current table."""
        self._question = question = self._question + 1
        self.publish(self._table, self._clock.monotonic())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_S):
                while any(each.beat and each.beat.answered < question and each.member.current for each in self._live()):
                    await self._heard.wait()

    # What they have said.

    @property
    def are_heard(self) -> bool:
        """Whether the load of those that an earlier controller started is known."""
        return all(each.beat or each.member.exit or each.member.lost for each in self._all() if each in self._adopted)

    def all_have(self) -> bool:
        """Whether every front that could take a request knows the table."""
        version = self._table.version
        unheard = [each for each in self._all() if each.beat is None and each.member.expected and not each.member.exit]
        return all(beat.table >= version for beat in self._beats()) and not any(each.member.current for each in unheard)

    @property
    def table(self) -> RoutingTable:
        return self._table

    @property
    def are_renewed(self) -> bool:
        """Whether each has the spec's settings, or has failed to start with them."""
        digest, told = self._spec().key_digest, self._table.own_key
        have_key = digest is None or (told is not None and told.slow_digest == digest and self.all_have())
        return have_key and self._outdated() is None and not any(map(self._is_taking_over, self._fronts))

    def serve(self, model: int) -> bool:
        return all(each.beat and each.is_live and model in each.beat.models for each in self._fronts)

    def have_tried(self, model: int) -> bool:
        """Whether each that runs has loaded it, or cannot for now."""
        return all(model in (*beat.models, *beat.failures) for beat in self._beats())

    def one_serves(self, model: int) -> bool:
        return any(model in beat.models for beat in self._beats())

    def cannot_load(self, model: int) -> MusterError | None:
        return next((beat.failures[model].error() for beat in self._beats() if model in beat.failures), None)

    def have_probed(self, start: Start) -> bool:
        return bool(beats := self._beats()) and all(start in beat.probed for beat in beats)

    def edits(self) -> list[Edit]:
        """Those that fronts wait for."""
        return [edit for beat in self._beats() for edit in beat.edits]

    def load(self) -> Load:
        loads = [beat.load for beat in self._beats()]
        return loads[0] if len(loads) == 1 else Load.total(loads)

    def tokens_per_s(self) -> float:
        return sum(beat.tokens_per_s for beat in self._beats())

    def totals(self, but_for: _Front | None = None) -> Totals:
        return sum((each.beat.totals for each in self._all() if each.beat and each is not but_for), self._state.totals)

    def statuses(self) -> tuple[FrontStatus, ...]:
        scheme = self._settings.server.scheme
        return tuple(
            FrontStatus(
                version=front.beat.version if front.beat else None,
                pid=None if front.member.exit else front.member.pid,
                node=self._agents.display_name(self._agents.key_of(front.member.node)),
                url=self._url(front.member.node, self._agents.port(front.member.node, HTTP_PORT), scheme),
            )
            for front in self._fronts
        )

    def private_urls(self, known: Sequence[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
        """Each with its node's hostname. A new controller keeps those `known` until it hears a front."""
        found = []
        for front in (
            each for each in self._live() if each in self._fronts or self._is_taking_over(self._fronts[each.number])
        ):
            if url := self._url(node := front.member.node, front.beat and front.beat.private_port):
                found.append((self._state.agents[self._agents.key_of(node)].hostname, url))
        return tuple(found or known)

    def are_passing_on(self) -> bool:
        return any(beat.passing_on for beat in self._beats())

    def _tell_others(self, sender: _Front, message: msgspec.Struct) -> None:
        for front in self._live():
            if front is not sender:
                self._agents.mail(front.member, message)

    def _all(self) -> list[_Front]:
        return self._fronts + self._retiring

    def _live(self) -> list[_Front]:
        return [front for front in self._all() if front.is_live]

    def _beats(self) -> list[FrontBeat]:
        return [front.beat for front in self._all() if front.beat and front.is_live]

    def _front(self, member: Member) -> _Front:
        return next((front for front in self._all() if front.member is member), None) or _Front(0, FrontState(), 0, 0)

    def _host_on(self, node: str | None) -> str | None:
        """An address of the launcher's machine stands for each node's own."""
        host, key = self._settings.server.host, self._agents.key_of(node)
        if key == HOME or is_wildcard(host) or is_loopback(host):
            return host
        return self._state.agents[key].host if key in self._state.agents else None

    def _url(self, node: str | None, port: object, scheme: str = "http") -> str | None:
        if (host := self._host_on(node)) is None or not isinstance(port, int):
            return None
        agent = self._state.agents.get(self._agents.key_of(node))
        host = agent.host if is_wildcard(host) and agent and agent.host else host.strip("[]")
        return f"{scheme}://{Address(host, port)}"

    def _digest(self) -> str:
        spec = self._spec()
        if self._wanted[0] != (about := (spec.version, spec.wanted.settings)):
            made_for = spec.version, costing(spec.wanted.settings, "front")
            self._wanted = about, hashlib.sha256(repr(made_for).encode()).hexdigest()[:16]
        return self._wanted[1]

    def _outdated(self) -> _Front | None:
        return next((each for each in self._fronts if each.is_live and each.state.made_for != self._digest()), None)

    def _is_taking_over(self, front: _Front) -> bool:
        """Whether it is on its first try to start beside one that it replaces."""
        has_started = front.beat is not None and (front.beat.models or front.beat.failures)
        return bool(front.state.retiring) and not has_started and not front.short_lives

    def _renew(self, now: float, refuge: Callable[[], str | None]) -> None:
        """One at a time. The old one accepts connections until the new one can serve."""
        for old in list(self._retiring):
            if old.member.gone:
                self._retiring.remove(old)
                old.state.retiring.remove(old.start)
                self._state.totals += old.beat.totals if old.beat else Totals()
            elif (beat := self._fronts[old.number].beat) and beat.models:
                self._agents.mail(old.member, Retire())
        if any(map(self._is_taking_over, self._fronts)):
            return
        if old_one := self._outdated():
            self._succeed(old_one, old_one.state.at, now)
        elif guest := next(filter(self._is_a_guest, self._fronts), None):
            taken = {self._state.home_node, None, *(each.state.at for each in self._fronts)}
            if (node := refuge()) not in taken:  # such as one that came in place of its own
                self._succeed(guest, node, now)

    def _is_a_guest(self, front: _Front) -> bool:
        """Whether it has lost its own node, and shares that of another front."""
        at = front.state.at
        return at != front.state.node and front.is_live and sum(each.state.at == at for each in self._fronts) > 1

    def _succeed(self, old: _Front, node: str | None, now: float) -> None:
        state = old.state
        state.retiring.append(state.starts)
        state.at, state.starts, state.made_for = node, state.starts + 1, self._digest()
        self._retiring.append(old)
        self._fronts[old.number] = _Front(old.number, state, state.starts, now)
        self._journal.note(f"Replacing front {old.number}", aloud=False)

    def _replace(self, front: _Front, node: str | None, cause: str, now: float) -> None:
        if front.member.lost and self._agents.lost(node):
            return
        if not self._state.has_served:
            lines = "\n".join(front.output.last_words()[0])
            self.failure = DeploymentError(f"front {front.number} did not start: {cause}\n{lines}".strip())
            return
        where = self._agents.display_name(self._agents.key_of(node))
        self._journal.note(f"Starting front {front.number} again on {where}: {cause}", "warning")
        if front.beat is not None:
            self._state.totals += front.beat.totals
        front.state.at, front.state.starts, front.state.made_for = node, front.state.starts + 1, self._digest()
        short_lives = min(front.short_lives + 1, 8) if front.beat is None and now - front.began < _STABLE_S + 30 else 0
        self._fronts[front.number] = _Front(front.number, front.state, front.state.starts, now, short_lives)

    def _on_refusal(self, node: str | None, refusal: str, now: float) -> None:
        message = f"a front on {self._agents.display_name(self._agents.key_of(node))}: {refusal}"
        if not self._state.has_served:
            self.failure = ConfigError(message)
        elif node not in self._unbound:
            self._journal.note(f"Cannot start {message}", "error")
        if now - self._unbound.get(node, -2 * _REBIND_S) > _REBIND_S + 1:
            self._unbound[node] = now


def _outline(beat: FrontBeat) -> object:
    """What calls for action when it changes."""
    return beat.table, beat.models, beat.failures, beat.convictions, beat.probed, beat.edits, beat.load.open.get(0)
