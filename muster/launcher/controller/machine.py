"""The machine that a controller runs on: all that it touches but the cluster and its record."""

import asyncio
import contextlib
import os
import secrets
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar

import msgspec

from muster.launcher.agent.start import Daemonize, start_agent
from muster.protocol.agents import AgentAddress, FromAgent, Orders
from muster.protocol.sockets import Driven
from muster.protocol.status import Status
from muster.protocol.wire import Connection, Endpoint
from muster.system.clock import Clock
from muster.system.paths import private_folder, state_folder, write_private
from muster.system.processes import ProcessId, raise_descriptor_limit

P = ParamSpec("P")
T = TypeVar("T")

_LINK_SILENCE_S = 15


class Channel(Protocol):
    """To an agent. Messages keep their order, and any may be lost."""

    def send(self, message: msgspec.Struct, /) -> None: ...

    def close(self, *, flush: bool = False) -> None: ...


class Machine(Protocol):
    clock: Clock
    hostname: str
    pid: int

    async def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Runs blocking work beside the event loop."""

    @property
    def is_working(self) -> bool:
        """Whether any such call still runs."""

    def connect(self, agent: Endpoint, deliver: Callable[[FromAgent], None]) -> Channel: ...

    def start_agent(self, orders: Orders) -> AgentAddress:
        """Blocks."""

    def is_running(self, process: ProcessId) -> bool: ...

    def save_report(self, status: Status) -> str:
        """Of a failure. Says where it is."""


class ThisMachine:
    def __init__(self, daemonize: Daemonize) -> None:
        raise_descriptor_limit()
        self.clock: Clock = time
        self.hostname, self.pid = socket.gethostname(), os.getpid()
        self._daemonize, self._name = daemonize, secrets.token_hex(8).encode()
        self._threads: set[threading.Thread] = set()

    async def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Unlike `asyncio.to_thread`, it never holds up the process's exit: a call into Ray may not return at all."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()

        def settle(method: Callable[..., None], value: object) -> None:
            if not future.done():
                method(value)

        def run() -> None:
            try:
                outcome: tuple[Callable[..., None], object] = future.set_result, function(*arguments, **keywords)
            except StopIteration as error:  # a future refuses this one, and would never be done
                outcome = future.set_exception, RuntimeError("".join(traceback.format_exception(error)))
            except Exception as error:
                outcome = future.set_exception, error
            self._threads.discard(thread)
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(settle, *outcome)

        self._threads.add(thread := threading.Thread(target=run, name="muster work", daemon=True))
        thread.start()
        return await future

    @property
    def is_working(self) -> bool:
        return bool(self._threads)

    def connect(self, agent: Endpoint, deliver: Callable[[FromAgent], None]) -> Channel:
        return Driven(Connection[FromAgent](agent, self._name, FromAgent, silence_s=_LINK_SILENCE_S), deliver)

    def start_agent(self, orders: Orders) -> AgentAddress:
        return start_agent(orders, start=self._daemonize)

    def is_running(self, process: ProcessId) -> bool:
        return process.find() is not None

    def save_report(self, status: Status) -> str:
        try:
            path = private_folder(state_folder() / "reports") / f"{status.name}-{time.strftime('%Y%m%d-%H%M%S')}.json"
            write_private(path, msgspec.json.format(msgspec.json.encode(status)) + b"\n")
        except OSError as trouble:
            return f"The report could not be written: {trouble}"
        return f"The full report is in {path}"
