"""A node's first process. It keeps the agent running, holds the agent's descriptors, and forks the reapers.

It has one thread and does little, so that it can fork and is unlikely to fail. All that it started ends with it.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import NoReturn

import msgspec

from muster.launcher.agent import store
from muster.launcher.agent.agent import Agent
from muster.launcher.agent.reaper import Reaper, Spawn, spawn
from muster.protocol.agent_link import in_memory, read_file
from muster.protocol.agents import Orders, Process, as_text
from muster.system.children import read_order
from muster.system.processes import (
    WARNINGS,
    ProcessId,
    adopt_orphans,
    kill_descendants,
    raise_descriptor_limit,
    with_muster,
)
from muster.system.signals import block_slurms_sigterm, unblock_sigterm_for_children

_MODULE = "muster.launcher.agent.watchdog"  # which an older watchdog runs to become this one
_HUNG_S = 30
_LOOK_S = 0.25
_SHORT_LIFE_S, _MOST_SHORT_LIVES = 0.5, 10


def main() -> Iterator[ProcessId]:
    """As a `Child`: becomes a daemon, and answers with that one's identity."""
    orders, ports = read_order(tuple[Orders, dict[str, int]])
    if not (daemon := os.fork()):
        _in_child(lambda: keep_watch(orders, ports, spawn))
    while os.getsid(daemon) != daemon and not os.waitpid(daemon, os.WNOHANG)[0]:  # until then it would end with us
        time.sleep(0.001)
    yield ProcessId.of(daemon)


def keep_watch(orders: Orders, ports: dict[str, int], start: Spawn) -> None:
    """Any other descriptor that it has inherited, such as the lock on the deployment's name, is held to the end."""
    os.setsid()
    _watch(orders, {("port", key): [descriptor] for key, descriptor in ports.items()}, start)


def _watch(orders: Orders, held: store.Store, start: Spawn) -> None:
    adopt_orphans("muster-watchdog")
    for number in WARNINGS:  # a batch system sends these to every process of a job
        signal.signal(number, signal.SIG_IGN)
    # A Ray worker blocks SIGINT and runs at a low priority, and a program would inherit both.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    block_slurms_sigterm()
    if orders.from_ray and "RAY_worker_niceness" not in os.environ:  # or the priority is one that somebody chose
        with contextlib.suppress(OSError):  # only root may raise it
            os.setpriority(os.PRIO_PROCESS, 0, 0)
    raise_descriptor_limit()
    try:
        _Watchdog(orders, held, start).run()
    finally:
        kill_descendants()


class _Watchdog:
    def __init__(self, orders: Orders, held: store.Store, start: Spawn) -> None:
        self._orders, self._held, self._start = orders, held, start
        self._log, written = os.pipe()  # an agent's last words are for the next to pass on
        os.set_blocking(written, False)
        for descriptor, source in enumerate((os.open(os.devnull, os.O_RDONLY), written, written)):
            os.dup2(source, descriptor)

    def run(self) -> None:
        short_lives = 0
        while short_lives < _MOST_SHORT_LIVES:
            began = time.monotonic()
            if (status := self._run_agent()) == 0:
                return
            short_lives = short_lives + 1 if status > 0 and time.monotonic() - began < _SHORT_LIFE_S else 0
            time.sleep(0.05 * short_lives)

    def _run_agent(self) -> int:
        """Returns its exit status."""
        ours, theirs = store.pair()
        if not (pid := os.fork()):
            kept = [theirs.fileno(), self._log, *(each for group in self._held.values() for each in group)]
            _in_child(lambda: Agent(self._orders, theirs, self._held, self._log).run(), kept)
        theirs.close()
        with ours:
            status, silent_s = None, 0.0
            while True:
                if select.select([ours], [], [], _LOOK_S)[0]:
                    if (taken := store.take(ours)) is None:
                        return _status(os.waitpid(pid, 0)[1]) if status is None else status
                    silent_s = 0.0
                    if taken[0].verb == "renew":
                        self._renew(pid)
                    else:
                        self._obey(*taken)
                else:
                    silent_s += _LOOK_S
                if status is None:
                    status = self._reap(pid, hung=silent_s > _HUNG_S)

    def _renew(self, agent: int) -> None:
        """Becomes the installed muster, with the same pid, children and descriptors. Returns if that would not run."""
        command, environment = [sys.executable, "-P", "-m", _MODULE], with_muster()
        try:
            subprocess.run(command, env=environment, timeout=_HUNG_S, check=True)
        except (OSError, subprocess.SubprocessError):
            return
        os.kill(agent, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(agent, 0)
        heritage = in_memory(msgspec.msgpack.encode((self._orders, self._held)))
        for descriptor in (heritage, *(each for group in self._held.values() for each in group)):
            os.set_inheritable(descriptor, True)
        os.execve(command[0], [*command, str(heritage)], environment)

    def _reap(self, agent: int, *, hung: bool) -> int | None:
        """Kills an agent that is stopped or hung. Returns its exit status, if it has ended."""
        while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            if change[0] == agent:
                if not os.WIFSTOPPED(change[1]):
                    return _status(change[1])
                hung = True
        if hung:
            os.kill(agent, signal.SIGKILL)
        return None

    def _obey(self, request: store.Request, descriptors: list[int]) -> None:
        if request.verb == "alive":
            return
        kept, given = descriptors[: request.kept], descriptors[request.kept :]
        if given and not os.fork():
            _in_child(lambda: self._be_reaper(kept[0], *given), [kept[0], *given])
        for descriptor in (*self._held.pop((request.kind, request.name), ()), *given):
            os.close(descriptor)
        if kept:
            self._held[request.kind, request.name] = kept

    def _be_reaper(self, described: int, link: int, stdout: int, stderr: int, listener: int | None = None) -> None:
        environment, process = as_text(self._orders.environment), read_file(described, Process)
        if process.needs_sigterm:
            unblock_sigterm_for_children()
        Reaper(socket.socket(fileno=link), process).run(self._start, environment, stdout, stderr, listener)


def _status(wait_status: int) -> int:
    return os.waitstatus_to_exitcode(wait_status)


def _in_child(work: Callable[[], None], kept: Collection[int] | None = None) -> NoReturn:
    """Never returns to the frames of the process that was forked. With `kept`, other descriptors are closed."""
    try:
        if kept is not None:
            bounds = [2, *sorted(kept), os.sysconf("SC_OPEN_MAX")]
            for low, high in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
                os.closerange(low + 1, high)
        work()
    except BaseException:
        with contextlib.suppress(OSError):
            os.write(2, traceback.format_exc().encode(errors="replace"))
        os._exit(1)
    os._exit(0)


if __name__ == "__main__" and sys.argv[1:]:  # without an argument, it only shows that it loads
    inherited = read_file(int(sys.argv[1]), tuple[Orders, store.Store])
    os.close(int(sys.argv[1]))
    _in_child(lambda: _watch(*inherited, spawn))
