"""A deployment as another process, or another thread, sees it: through its record and its controller's socket."""

import contextlib
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import cast

import msgspec
from msgspec.structs import replace

from muster.cluster.session import ray_session, shared_address
from muster.configs.cluster import ClusterSettings
from muster.configs.wording import asked_by, did_you_mean, listed, quoted
from muster.errors import ConfigError, DeploymentError
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.agents import End, Ended
from muster.protocol.commands import PAGE_LINES, A, Answer, Ask, AskLines, AskStatus, AskToStop, Stopping
from muster.protocol.records import Entry, LogLine, Record, Registry, entries, is_wanted
from muster.protocol.status import Status
from muster.protocol.wire import Connection, Endpoint, Session
from muster.system.users import current_user, is_yours, not_yours

_ANSWER_S = 15
_POLL_S = 0.25
_TAKE_DOWN_S = 120
_AGENTS_S = 15
_SIGN_OF_LIFE_S = 5


class NoController(DeploymentError):
    """The deployment has not ended, and its controller does not answer."""


@contextlib.contextmanager
def open_registry(address: str | None) -> Iterator[Registry]:
    """That of the cluster at `address` or RAY_ADDRESS, or else this machine's."""
    if (address := shared_address(ClusterSettings(address=address))) is None:
        yield LocalRegistry()
        return
    with ray_session(address) as private:
        from muster.launcher.registry.shared import ClusterRegistry  # imports Ray

        yield LocalRegistry() if private else ClusterRegistry()


def choose(registry: Registry, name: str | None, *, or_last: bool = False) -> Entry:
    """Without a name: the only one that runs, or with `or_last` the last that ran."""
    known = {entry.record.name: entry for entry in entries(registry)}
    running = [each for each, entry in known.items() if entry.running]
    if name is None and len(running) > 1:
        raise ConfigError(f"several deployments run {registry.where}; name one of {listed(running, 50)}")
    if name is None and (candidates := running or (list(known) if or_last else [])):
        name = candidates[-1]
    if name is None:
        finals = {each: entry.record.final for each, entry in reversed(known.items())}
        names = [f"{each} (failed)" if final and final.state == "failed" else each for each, final in finals.items()]
        ended = f"; the last to end: {listed(names)}" if names else ""
        raise ConfigError(f"no deployment runs {registry.where}{ended}")
    if name not in known:
        others = did_you_mean(name, known) or (f"; these run: {listed(running, 50)}" if running else "")
        raise ConfigError(f"no deployment is named {quoted(name)} {registry.where}{others}")
    return known[name]


class Client:
    """Any thread may use it. It follows a detached deployment from one controller to the next.

    With `force`, it may change or stop another user's.
    """

    def __init__(self, registry: Registry, entry: Entry, *, follow: bool = True, force: bool = False) -> None:
        self._registry, self._follow, self._force = registry, follow, force
        self.record, self.running = entry
        self._link: tuple[Endpoint, Connection[Answer]] | None = None
        self._lock = threading.Lock()

    def status(self) -> Status:
        """Its last, if it has ended."""
        try:
            answer = self.ask(AskStatus())
        except NoController as silence:
            return self.last_status(silence)
        if (status := self.record.final if answer is None else answer.status) is None:
            raise self.killed()
        return status

    def last_status(self, silence: DeploymentError) -> Status:
        """As its record has it. Raises `silence` if that has none."""
        if (latest := self.record.latest) is None:
            raise silence
        state = "degraded" if latest.state == "serving" else latest.state
        return replace(latest, state=state, detail=f"{silence}. This is how things last stood")

    def killed(self) -> DeploymentError:
        record = self.record
        cure = f", and `muster restore {record.name}` starts it again" if is_wanted(record) else ""
        return DeploymentError(
            f"{record.name} has ended without a word: its {self._role}, pid {record.pid} on {record.host}, was killed. "
            f"`muster logs {record.name}` shows how far it got{cure}"
        )

    def lines(self, *, follow: bool) -> Iterator[Sequence[LogLine]]:
        """Its log, in order. With `follow`, until it ends."""
        seen = 0
        while (answer := self.ask(AskLines(seen))) is not None:
            if answer.lines:
                seen = answer.lines[-1].number
                yield answer.lines
            if len(answer.lines) < PAGE_LINES:
                if not follow:
                    return
                time.sleep(_POLL_S)
        yield [line for line in self._registry.kept_lines(self.record) if line.number > seen]

    def check_owner(self) -> None:
        if not self.may_change:
            raise not_yours(self.record.name, self.record.owner)

    def ask_to_stop(self, *, drain: bool = True) -> Stopping | None:
        self.check_owner()
        return self.ask(AskToStop(drain, current_user()))

    def stop(self, *, drain: bool = True) -> None:
        """Returns when it has ended and given everything back."""
        try:
            answer = self.ask_to_stop(drain=drain)
        except NoController:
            if not self.record.detached:
                raise
            answer = None
        if answer is None and self.record.detached and self.record.final is None:
            self._end_without_controller()
        allowed_s = _TAKE_DOWN_S + (answer.drain_timeout_s if answer else 0)
        deadline = time.monotonic() + allowed_s
        while self.still_runs():
            if time.monotonic() > deadline:
                raise DeploymentError(f"{self._who} took the request to stop, but runs {allowed_s:g} s later")
            time.sleep(_POLL_S / 5)

    def ask(self, question: Ask[A], timeout_s: float | None = None) -> A | None:
        """None if it has ended. A new controller is asked again, so a question must do no harm twice."""
        timeout_s = timeout_s or _ANSWER_S
        with self._lock:
            asked, answers = None, []
            try:
                for _ in range(max(1, round(timeout_s / _POLL_S))):
                    if not self.running:
                        return None
                    if not self.record.control.url:  # its first controller is starting
                        time.sleep(_POLL_S / 5)
                    else:
                        if (link := self._connect()) is not asked:
                            link.send(question)
                            asked = link
                        if answers := link.receive(_POLL_S):
                            return cast(A, answers[0])
                    self.still_runs()
            finally:
                if not answers:  # or a late answer would be taken for that to the next question
                    self._disconnect()
        raise NoController(
            f"{self._who} has not answered for {timeout_s:g} s; it may be suspended, or "
            f"{_reachable(self.record).url} out of reach from here"
        )

    def still_runs(self) -> bool:
        if self.running and self._follow:
            entry = self._registry.find(self.record.name)
            if entry is not None and entry.record.id == self.record.id:
                self.record, self.running = entry
            else:
                self.running = False
        return self.running

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    @property
    def may_change(self) -> bool:
        return self._force or self.record.final is not None or is_yours(self.record.owner)

    @property
    def is_here(self) -> bool:
        return self.record.host == socket.gethostname()

    @property
    def _role(self) -> str:
        return "controller" if self.record.detached else "launcher"

    @property
    def _who(self) -> str:
        return f"the {self._role} of {self.record.name}, pid {self.record.pid} on {self.record.host},"

    def _connect(self) -> Connection[Answer]:
        if self._link is None or self._link[0] != _reachable(self.record):
            self._disconnect()
            endpoint = _reachable(self.record)
            self._link = endpoint, Connection(endpoint, _new_name(), Answer)
        return self._link[1]

    def _disconnect(self) -> None:
        if self._link is not None:
            self._link[1].close(flush=False)
            self._link = None

    def _end_without_controller(self) -> None:
        """Tells every agent that can be reached. Open requests get an error."""
        record, how = self.record, f"stopped without its controller{asked_by(current_user())}"
        stopped = record.latest and replace(record.latest, state="stopped", detail=how)
        final = record.ended(stopped)
        links = [Session[Ended](agent, _new_name(), Ended) for agent in record.agents]
        for link in links:
            link.send(End(None, msgspec.json.encode(final)))
        deadline = time.monotonic() + _AGENTS_S
        for link in links:
            while not (link.receive(_POLL_S) or link.broken) and time.monotonic() < deadline:
                pass
            link.close(flush=False)
        self._registry.bury(final)
        self.record = final


def controller_answers(record: Record) -> bool:
    with contextlib.closing(Client(LocalRegistry(), Entry(record, running=True), follow=False)) as client:
        try:
            return client.ask(AskLines(sys.maxsize), _SIGN_OF_LIFE_S) is not None
        except NoController:
            return False


def _reachable(record: Record) -> Endpoint:
    path = record.control.url.removeprefix("ipc://")
    is_here = record.host == socket.gethostname() and os.access(path, os.W_OK)
    return record.control if is_here else record.remote_control or record.control


def _new_name() -> bytes:
    return secrets.token_hex(8).encode()
