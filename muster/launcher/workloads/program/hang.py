"""Naming the process that the others of a run wait for, once none of them makes progress."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from muster.launcher.workloads.program.report import numbered
from muster.protocol.agents import Standstill

_WAITING_FRAME = re.compile(r"/torch/(distributed|autograd|cuda|nn/parallel)/")
_NO_STACK = "  (not a Python, or the system does not let muster read it)"


class Hang(NamedTuple):
    standstills: Mapping[int, Standstill]  # by process, of all that still run

    @property
    def waiting(self) -> list[int]:
        """Those that are in a collective, or wait for their GPU."""
        return [number for number, each in self.standstills.items() if _waits(each)]

    @property
    def culprit(self) -> int:
        """One that does not wait, and then one whose stack is rare."""
        waiting, alike = self.waiting, Counter(each.stack for each in self.standstills.values())
        return min(self.standstills, key=lambda number: (number in waiting, alike[self.standstills[number].stack]))

    def detail(self, unit: str) -> str:
        seconds = min(each.seconds for each in self.standstills.values())
        still = f"no {unit} has made progress for {seconds:.0f} s"
        if len(self.standstills) == 1:
            return f"it has made no progress for {seconds:.0f} s"
        if len({each.stack for each in self.standstills.values()}) == 1:
            return f"{still}, and nothing tells one from the others"
        if self.waiting and self.culprit not in self.waiting:
            return f"{still}, and the others wait for it"
        return f"{still}, and it stands at another place than the others"

    def stacks(self, unit: str) -> str:
        """Each once, and the culprit's first."""
        culprit, by_stack = self.culprit, defaultdict(list)
        for number in sorted(self.standstills, key=lambda number: number != culprit):
            by_stack[self.standstills[number].stack or _NO_STACK].append(number)
        return "\n".join(f"The stack of {numbered(unit, numbers)}:\n{stack}" for stack, numbers in by_stack.items())


def _waits(standstill: Standstill) -> bool:
    innermost = (standstill.stack or "").rpartition("\n")[2]
    return standstill.spins or _WAITING_FRAME.search(innermost) is not None
