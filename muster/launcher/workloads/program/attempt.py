"""One start of a program on all of its nodes."""

import functools
import os
import signal
from collections import defaultdict

from muster.configs.health import HealthSettings
from muster.launcher.workloads.base import Attempt, Member, Setup, Surroundings, Verdict, ending, fault_at, rank_status
from muster.launcher.workloads.output import LastLines
from muster.launcher.workloads.program.hang import Hang
from muster.launcher.workloads.program.output import RunOutput
from muster.launcher.workloads.program.program import Command, Program, Rendezvous, commands_of
from muster.launcher.workloads.program.report import ProgramError, RunResult, describe_failure
from muster.protocol.agents import Exit, Output, Port, Process, as_variables
from muster.protocol.status import Fault, FaultKind, RankState, RankStatus
from muster.system.network import Address

_DEFAULTS = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}  # as under torchrun
_JOURNAL_LINES = 100  # of each piece of output; its log file has all


class ProgramAttempt(Attempt):
    def __init__(self, setup: Setup, program: Program, health: HealthSettings, output: RunOutput) -> None:
        super().__init__(setup)
        self._program, self._health, self._output = program, health, output
        # A new port each time, so that nothing left of the last start can join this one.
        self._port = f"{setup.name}/master"
        self._numbers: dict[Member, int] = {}
        self._member_of: list[Member] = []  # by rank
        by_number: dict[int, Member] = {}
        for place in setup.places:
            number = place.node_rank if program.per_node else place.rank
            member = by_number.setdefault(number, Member(f"{setup.name}/{number}", place.node))
            self._numbers[member] = number
            self._member_of.append(member)
        self.members = list(self._numbers)
        self._lines: dict[tuple[Member, str], LastLines] = defaultdict(LastLines)
        self._patience_s = program.hang_timeout_s or health.step_timeout
        self._hang: Hang | None = None
        self.error: ProgramError | None = None
        output.begin(list(by_number), is_adopted=setup.served)

    def ports(self) -> list[tuple[str, Port]]:
        return [(self.places[0].node, Port(self._port))]

    def process(self, member: Member, around: Surroundings) -> Process | None:
        if (port := around.ports.get(self._port)) is None:
            return None
        command = self._commands(port)[self._numbers[member]]
        return Process(
            name=member.name,
            arguments=list(map(os.fsencode, command.arguments)),
            defaults=as_variables(_DEFAULTS),
            environment=as_variables(command.environment),
            folder=self._program.folder,
            lossless=True,
            needs_sigterm=True,
            grace_s=self._health.drain_timeout,
            lease_s=None if around.is_controllers else self._health.orphan_timeout,
            patience_s=self._patience_s,
        )

    def printed(self, member: Member, output: Output) -> None:
        number = self._numbers[member]
        self._output.write(number, output.stream, output.data)
        lines = self._lines[member, output.stream].add(output.data)
        if (skipped := len(lines) - _JOURNAL_LINES) > 0:
            lines = [f"[{skipped:,} lines are only in {self._output.path(number)}]", *lines[skipped:]]
        self.setup.journal.printed(number, lines)

    @property
    def backlogged(self) -> bool:
        return self._output.backlogged

    @property
    def is_up(self) -> bool:
        return all(member.report for member in self.members)

    @property
    def is_done(self) -> bool:
        return all(member.exit and not member.exit.status and member.gone for member in self.members)

    @property
    def exit_status(self) -> int:
        return self.error.exit_status if self.error else self.outcome.exit_status

    @property
    def has_lost_node(self) -> bool:
        return any(each.lost or (each.exit and _went_with_its_node(each.exit)) for each in self.members)

    @property
    def outcome(self) -> RunResult:
        ended = [(member.exit.at + member.clock_offset, member) for member in self.members if member.exit]
        return RunResult(
            nodes={number: str(member.node) for member, number in self._numbers.items()},
            exits={self._numbers[one]: one.exit for _, one in sorted(ended, key=lambda pair: pair[0]) if one.exit},
            lost={str(member.node): member.lost for member in self.members if member.lost and not member.exit},
        )

    def fault(self, now: float, *, has_requests: bool) -> Fault | None:
        return self._failure() or self._stuck()

    def _failure(self) -> Fault | None:
        outcome = self.outcome
        for place, member in zip(self.places, self._member_of, strict=True):
            number = self._numbers[member]
            if place.node in outcome.lost:
                return fault_at(place, "unreachable", outcome.lost[place.node], self.setup.clock.time())
            if not outcome.lost and [number] == outcome.failures[:1]:
                log = tuple(map(self.setup.journal.mask, self._output.last_lines(number)))
                exit = outcome.exits[number]
                kind: FaultKind = "unreachable" if _went_with_its_node(exit) else "dead"
                return fault_at(place, kind, f"it {ending(exit)}", self.setup.clock.time(), log=log)
        return None

    def _stuck(self) -> Fault | None:
        """Without --hang-timeout it is only told of, and only if a rank waits: a program may be idle on purpose."""
        was_told, self._hang = self._hang is not None, None
        standstills = {}
        for member, number in self._numbers.items():
            if member.exit is None:
                standstill = member.report.standstill if member.report and member.current else None
                if standstill is None or standstill.seconds < self._patience_s:
                    return None
                standstills[number] = standstill
        hang, unit, mask = Hang(standstills), self._program.unit, self.setup.journal.mask
        if not standstills or not (self._program.hang_timeout_s or hang.waiting):
            return None
        self._hang, pairs = hang, list(zip(self.places, map(self._numbers.get, self._member_of), strict=True))
        if was_told and not self._program.hang_timeout_s:
            return None
        culprit, waiting = hang.culprit, set(hang.waiting)
        fault = fault_at(
            next(place for place, number in pairs if number == culprit),
            "stuck",
            hang.detail(unit),
            self.setup.clock.time(),
            waiting_ranks=tuple(place.rank for place, number in pairs if number != culprit and number in waiting),
            log=tuple(map(mask, self._output.last_lines(culprit))),
            stack=mask(standstills[culprit].stack or "") or None,
        )
        if self._program.hang_timeout_s:
            return fault
        self.setup.journal.note(f"{fault.headline()}; --hang-timeout would end it\n{hang.stacks(unit)}", "warning")
        return None

    def conclude(self, fault: Fault | None) -> Verdict | None:
        for (member, _), lines in self._lines.items():
            self.setup.journal.printed(self._numbers[member], lines.finish())
        self._output.end()
        if fault is None:
            return None
        outcome = self.outcome
        message = describe_failure(outcome, self._output)
        if self._hang is not None and fault.kind == "stuck":
            stacks = self.setup.journal.mask(self._hang.stacks(self._program.unit))
            message = f"{fault.headline()} (--hang-timeout)\n{stacks}\n{message}"
        elif not (outcome.lost or outcome.failures):  # its node answers again
            message = f"{fault.headline()}\n{message}"
        self.error = ProgramError(message, outcome.exit_status or 1)
        return Verdict(self._failure() or fault, self.error)

    def ranks(self, now: float) -> list[RankStatus]:
        pairs = zip(self.places, self._member_of, strict=True)
        states: dict[int, RankState] = {}
        if (hang := self._hang) is not None:
            states = dict.fromkeys(hang.standstills, "waiting")
            states[hang.culprit] = "stuck"
        return [
            rank_status(place, _state(member, states.get(self._numbers[member], "serving")), pid=member.pid)
            for place, member in pairs
        ]

    @functools.lru_cache(1)  # noqa: B019
    def _commands(self, port: int) -> list[Command]:
        setup, addresses = self.setup, {node: site.address for node, site in self.setup.sites.items()}
        master = Address(addresses[setup.places[0].node], port)
        meeting = Rendezvous(setup.deployment, master, addresses, setup.number, self._health.max_restarts)
        return commands_of(self._program, setup.plan, meeting, setup.environment)


def _went_with_its_node(exit: Exit) -> bool:
    """As when that came back before it was missed."""
    return exit.status == -signal.SIGKILL and exit.trouble is not None


def _state(member: Member, running: RankState) -> RankState:
    if exit := member.exit:
        return "dead" if exit.status and not exit.told_to_stop else "stopped"
    if member.lost:
        return "unreachable"
    return running if member.report else "starting"
