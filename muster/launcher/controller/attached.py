"""A controller on a thread of the launching process. All of the deployment ends with that process."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable

from muster.errors import ClusterError, DeploymentError
from muster.launcher.controller.controller import Context, Controller, tick_s
from muster.launcher.controller.hosting import Hosting
from muster.launcher.controller.keys import open_keys
from muster.launcher.controller.launch import Launch, agent_orders
from muster.launcher.controller.machine import ThisMachine
from muster.launcher.controller.queries import Queries
from muster.launcher.controller.state import HOME, State
from muster.launcher.registry.client import Client
from muster.launcher.registry.journal import Journal
from muster.launcher.registry.local import Folder, LocalRegistry
from muster.launcher.workloads.base import Workload
from muster.protocol.records import Entry, LogLine, Record
from muster.protocol.spec import Revision

_BEGIN_S = 120


class Attached:
    """Takes over `launch` and `hosting`. It is also the registry through which its own client finds it."""

    where = address = "in this process"

    def __init__(
        self, launch: Launch, hosting: Hosting, workload: Callable[[Revision, State], Workload], journal: Journal
    ) -> None:
        self._closers, self._ended = contextlib.ExitStack(), threading.Event()
        self._loop = asyncio.new_event_loop()
        self._made: concurrent.futures.Future[Controller] = concurrent.futures.Future()
        try:
            folder, orders = self._claim(launch.record.name, journal), agent_orders(launch.settings, launch.environment)
            hosting.begin()
            launch.start_agent(orders(HOME), hosting.daemonize)
        except BaseException:
            hosting.close(1, "", head_is_down=False)
            self._closers.close()
            self._loop.close()
            raise
        finally:
            launch.close()
        settings, url = launch.settings, launch.record.url
        context = Context(
            ThisMachine(hosting.daemonize),
            hosting,
            folder,
            journal,
            settings,
            url,
            launch.token,
            workload,
            orders,
            tick_s(settings),
            awaits_stop=bool(url),  # so that its fronts can say why it has failed
            open_keys=open_keys,
        )
        threading.Thread(target=self._run, args=(launch, context), name="muster", daemon=True).start()
        try:
            self.controller = self._made.result(_BEGIN_S)
        except (TimeoutError, concurrent.futures.CancelledError):
            raise DeploymentError("the controller did not start") from None

    def client(self) -> Client:
        return Client(self, Entry(self.controller.recorder.record, running=True))

    def stop(self, *, drain: bool, number: int | None = None) -> None:
        """Returns at once. Safe in a signal handler."""
        with contextlib.suppress(RuntimeError):  # it has ended
            self._loop.call_soon_threadsafe(lambda: self.controller.stop(drain=drain, number=number))

    def warn(self, number: int) -> None:
        """Likewise."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.controller.replicas.warn, number)
            self._loop.call_soon_threadsafe(self.controller.wake)

    def join(self, timeout_s: float | None = None) -> bool:
        """Whether it has ended. Once it is stopping, each of its waits has a deadline."""
        return self._ended.wait(timeout_s)

    def names(self) -> list[str]:
        return [self.controller.recorder.record.name]

    def find(self, name: str) -> Entry:
        running = not self._ended.is_set()  # first, since the last record is written before
        return Entry(self.controller.recorder.record, running)

    def kept_lines(self, record: Record) -> list[LogLine]:
        return list(self.controller.journal.lines)

    def bury(self, final: Record) -> None:
        """Only a detached deployment outlives its controller."""

    def _claim(self, name: str, journal: Journal) -> Folder | None:
        registry = LocalRegistry()
        try:
            self._closers.enter_context(registry.claim(name))
        except (OSError, ClusterError) as error:
            warning = f"muster status, logs and stop will not find this deployment: {error}. Set XDG_STATE_HOME"
            journal.note(f"{warning} to a folder that you can write", "warning")
            return None
        journal.on_lines = (folder := registry.folder(name)).append
        return folder

    def _run(self, launch: Launch, context: Context) -> None:
        async def control() -> None:
            controller = Controller(launch.record, launch.spec, launch.state, context)
            with contextlib.closing(Queries(controller)):
                self._made.set_result(controller)
                await controller.run()

        try:
            with self._closers, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(control())
        finally:
            self._made.cancel()
            self._ended.set()
