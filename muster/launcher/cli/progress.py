"""Showing a start or a change as it goes."""

import logging
import time
from collections import Counter
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from muster.launcher.cli.terminal import err
from muster.protocol.status import Event, RankStatus, Status
from muster.system.printable import printable

log = logging.getLogger(__name__)

_MAX_ROWS = 16
_REMINDER_S = 30


class StartProgress:
    """A live table on a terminal, and a line for each step in a log.

    `with_events` also logs the deployment's warnings, for one whose controller is not in this process.
    """

    def __init__(self, *, with_events: bool = False) -> None:
        self._with_events, self._events_after = with_events, time.time()
        self._live = Live(console=err, transient=True, auto_refresh=False) if err.is_terminal else None
        self._said: dict[int | None, str] = {}
        self._last_line_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def __call__(self, status: Status) -> None:
        for event in status.events if self._with_events else ():
            if event.time > self._events_after and event.level == "warning":
                self._events_after = event.time
                log.warning("%s", event.message)
        if self._live:
            self._live.update(_table(status), refresh=True)
        elif not status.ranks:
            self._say(None, status, status.detail)
        else:
            for rank in status.ranks:
                self._say(rank.rank, status, f"{_who(rank)}: {_phase(rank)}")
            if time.monotonic() - self._last_line_at > _REMINDER_S:
                self._say(None, status, status.detail)

    def _say(self, about: int | None, status: Status, line: str) -> None:
        if self._said.get(about) != line:
            self._said[about], self._last_line_at = line, time.monotonic()
            err.print(f"[{status.uptime_s:5.1f} s] {printable(line)}", soft_wrap=True)


class ChangeProgress:
    """A line for each step, of any number of deployments."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._said: dict[str, tuple[str | None, set[Event]]] = {}

    def __call__(self, status: Status) -> None:
        change, events = self._said.get(status.name, (None, set(status.events)))
        lines = [event.message for event in status.events if event not in events]
        doing = status.change
        if status.state == "starting":
            doing = f"ranks: {_phases(status)}" if status.ranks else status.detail
        elif status.state == "pending":
            doing = f"pending: {status.detail}"
        for line in filter(None, [*lines, None if doing in (change, *lines) else doing]):
            err.print(f"[{time.monotonic() - self._began:5.1f} s] {status.name}: {printable(line)}", soft_wrap=True)
        self._said[status.name] = doing, set(status.events)


def _who(rank: RankStatus) -> str:
    return f"rank {rank.rank} on {rank.node}" + ("" if rank.gpu_id is None else f", GPU {rank.gpu_id}")


def _phase(rank: RankStatus) -> str:
    return "ready" if rank.state == "serving" else rank.state


def _phases(status: Status) -> str:
    return ", ".join(f"{count} {phase}" for phase, count in Counter(map(_phase, status.ranks)).items())


def _table(status: Status) -> RenderableType:
    ranks = status.ranks
    heading = f"{status.uptime_s:.0f} s  {status.detail}"
    if len(ranks) > _MAX_ROWS:
        heading += f"  ({_phases(status)})"
        ranks = tuple(rank for rank in ranks if rank.state != "serving")[:_MAX_ROWS]
    table = Table.grid(padding=(0, 2))
    for rank in ranks:
        done = 1.0 if rank.state == "serving" else rank.progress or 0.0
        table.add_row(Text(printable(_who(rank))), Text(f"{_phase(rank):<10}"), ProgressBar(1.0, done, width=24))
    return Group(Text(printable(heading), "bold"), table)
