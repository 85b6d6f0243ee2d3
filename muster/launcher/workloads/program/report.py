"""Saying how a run ended."""

from collections.abc import Mapping
from dataclasses import dataclass

from muster.configs.wording import listed
from muster.errors import MusterError
from muster.launcher.workloads.base import ending
from muster.launcher.workloads.program.output import RunOutput
from muster.protocol.agents import Exit


class ProgramError(MusterError):
    """The program failed, and its exit status is ours."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


@dataclass(frozen=True)
class RunResult:
    nodes: Mapping[int, str]  # of each process
    exits: Mapping[int, Exit]  # earliest first
    lost: Mapping[str, str]  # nodes, each with the reason

    @property
    def failures(self) -> list[int]:
        """The processes that failed by themselves."""
        return [number for number, exit in self.exits.items() if exit.status and not exit.told_to_stop]

    @property
    def exit_status(self) -> int:
        """As a shell would give it."""
        if self.lost:
            return 1
        status = next(filter(None, (self.exits[number].status for number in (*self.failures, *self.exits))), 0)
        return status if status >= 0 else 128 - status


def describe_failure(outcome: RunResult, output: RunOutput) -> str:
    """The cause comes first. A lost node is the cause of whatever else failed, however late it was noticed."""
    unit, nodes = output.unit, outcome.nodes
    failures, lines = outcome.failures, []
    for node, reason in outcome.lost.items():
        there = [number for number in nodes if nodes[number] == node]
        lines.append(f"{node} was lost, with {numbered(unit, there)}: {reason}")
    if failures and not outcome.lost:
        first, *failures = failures
        last_lines = output.last_lines(first)
        lines.append(
            f"{unit} {first} on {nodes[first]} {ending(outcome.exits[first])}. "
            + ("Its last lines:" if last_lines else "It wrote nothing.")
        )
        lines += [f"  | {line}" for line in last_lines]
    afterwards = ""
    if failures:
        afterwards += f"{numbered(unit, failures).capitalize()} failed after that. "
    if stopped := [number for number, exit in outcome.exits.items() if exit.told_to_stop]:
        afterwards += f"muster stopped {numbered(unit, stopped)}. "
    return "\n".join([*lines, f"{afterwards}Each {unit}'s output is in {output.folder}"])


def numbered(unit: str, numbers: list[int]) -> str:
    return f"{unit}{'s' if len(numbers) > 1 else ''} {listed(sorted(numbers), most=8)}"
