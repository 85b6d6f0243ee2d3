"""A deployment's replicas and requests, as one whole. Lives on the deployment's event loop."""

import asyncio
import contextlib
import resource
import time

from muster.configs.geometry import Geometry
from muster.configs.settings import Settings
from muster.configs.wording import counted
from muster.errors import DeploymentError, MusterError
from muster.launcher.control.attempt import Services
from muster.launcher.control.diagnosis import laggard
from muster.launcher.control.dispatch import Dispatcher
from muster.launcher.control.hardware import HardwareRecord
from muster.launcher.control.journal import Journal
from muster.launcher.control.metrics import Metrics
from muster.launcher.control.pool import RankPool
from muster.launcher.control.replica import Replica
from muster.launcher.control.status import Fault, State, Status
from muster.launcher.control.switchboard import Switchboard
from muster.launcher.control.watch import RankWatch

_DRAIN_POLL_S = 0.05


class Controller:
    def __init__(self, name: str, model: str, settings: Settings, geometry: Geometry) -> None:
        self.name, self.model = name, model
        self._settings, self._geometry = settings, geometry
        self.journal = Journal()
        self.metrics = Metrics(self.status)
        self.dispatcher = Dispatcher(
            replicas=1 if settings.layout.dp == "auto" else settings.layout.dp,
            lane_width=settings.engine.max_running_requests,
            max_queued=settings.server.max_queued_requests,
            metrics=self.metrics,
        )
        self.activity = "starting"  # what the launch is doing before there are ranks
        self.error: MusterError | None = None
        self._replicas: list[Replica] = []
        self._runs: list[asyncio.Task[None]] = []
        self._board: Switchboard | None = None
        self._ending: State | None = None
        self._has_served = False
        self._began = time.monotonic()

    @property
    def state(self) -> State:
        if self._ending:
            return self._ending
        if not self._has_served:
            return "starting"
        serving = sum(replica.state == "serving" for replica in self._replicas)
        return "serving" if serving == len(self._replicas) else "degraded" if serving else "recovering"

    @property
    def fault(self) -> Fault | None:
        """The latest of those that keep a replica from serving now."""
        faults = [replica.fault for replica in self._replicas if replica.fault]
        return max(faults, key=lambda fault: fault.time, default=None)

    @property
    def laggard(self) -> RankWatch | None:
        return laggard([rank for replica in self._replicas for rank in replica.attempt.ranks])

    def announce(self, activity: str) -> None:
        self.activity = activity
        self.journal.printed(None, [activity])

    async def start(self, pool: RankPool) -> None:
        """Returns at once; `state` and `error` tell how it goes."""
        with contextlib.suppress(ValueError, OSError):  # each rank takes two descriptors, and the usual limit is 1,024
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.dispatcher.replicas = pool.plan.mesh.dp
        self._board = board = Switchboard(pool.controller_host)
        hardware = HardwareRecord(pool, self.journal, self._settings.health)
        services = Services(self._settings, self._geometry, pool, board, self.dispatcher, self.journal, hardware)
        self._replicas = [Replica(services, dp_rank, self._on_change) for dp_rank in range(pool.plan.mesh.dp)]
        self._runs = [asyncio.create_task(self._keep(replica)) for replica in self._replicas]

    async def drain(self) -> None:
        """Refuses new requests, and gives the open ones until --drain-timeout to finish."""
        if self._ending is None:
            self._ending = "draining"
            self.dispatcher.refuse_new("The server is shutting down.")
            count = self.dispatcher.open_requests
            self.journal.note(f"Draining: {counted(count, 'open request')} may finish", aloud=count > 0)
        deadline = time.monotonic() + self._settings.health.drain_timeout
        while self.dispatcher.open_requests and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_S)

    async def stop(self) -> None:
        if self._ending not in ("failed", "stopped"):
            self._ending = "stopped"
            self.journal.note("Stopped", aloud=False)
            self.dispatcher.fail_all("The server was stopped.")
        for run in self._runs:
            run.cancel()
        await asyncio.gather(*self._runs, return_exceptions=True)
        await asyncio.gather(*(replica.end() for replica in self._replicas))
        if self._board is not None:
            self._board.close()
            self._board = None

    def detail(self) -> str:
        if self.error is not None:
            return str(self.error).partition("\n")[0]
        if fault := self.fault:
            return fault.headline()
        if self.state != "starting":
            return self.state
        if last := self.laggard:
            still = f"{time.monotonic() - last.progressed_at:.0f} s since its last progress"
            return f"waiting for rank {last.place.rank} on {last.place.node}: {last.state()}, {still}"
        return self.activity

    def status(self) -> Status:
        # A lead holds requests back too, when its cache is full. Its count is a heartbeat old, hence the bound.
        waiting = self.dispatcher.queued + sum(
            min(len(replica.attempt.lane.requests), replica.attempt.ranks[0].vitals.waiting)
            for replica in self._replicas
            if replica.attempt.lane
        )
        return Status(
            name=self.name,
            model=self.model,
            state=self.state,
            detail=self.detail(),
            uptime_s=round(time.monotonic() - self._began, 3),
            restarts=sum(replica.restarts for replica in self._replicas),
            running=self.dispatcher.open_requests - waiting,
            waiting=waiting,
            generated_tokens=self.metrics.generated_tokens,
            tokens_per_s=round(self.metrics.tokens_per_s(), 1),
            replicas=tuple(replica.status() for replica in self._replicas),
            ranks=tuple(rank.status() for replica in self._replicas for rank in replica.attempt.ranks),
            faults=tuple(self.journal.faults),
            events=tuple(self.journal.events),
        )

    async def _keep(self, replica: Replica) -> None:
        try:
            error = await replica.run()
        except Exception as bug:  # unsupervised ranks must not look healthy
            self.journal.note(f"The controller failed: {bug!r}", "error")
            self.fail(DeploymentError(f"the controller of replica {replica.dp_rank} failed: {bug!r}"))
            raise
        if self._has_served and any(other.state != "failed" for other in self._replicas):
            self.journal.note(f"Replica {replica.dp_rank} is given up, and the others go on: {error}", "error")
        else:
            self.fail(error)

    def fail(self, error: MusterError) -> None:
        if self.error is None:
            self.error, self._ending = error, "failed"
            self.journal.note(f"Failed: {error}", "error", aloud=False)
            self.dispatcher.fail_all(f"The deployment has failed: {self.detail()}")

    def _on_change(self) -> None:
        states = [replica.state for replica in self._replicas]
        self.dispatcher.lanes_coming = sum(state in ("starting", "recovering") for state in states)
        self.dispatcher.route()
        if not self._has_served and all(state == "serving" for state in states):
            self._has_served = True
