"""One front's view of its deployment: it follows the controller's table, reports its own part, and goes on alone."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from muster.errors import DeploymentError, RequestError
from muster.front.backends.canaries import Canaries
from muster.front.backends.http.engines import Engines
from muster.front.backends.leads import Leads
from muster.front.http.request_log import RequestLog
from muster.front.http.shared_port import SharedPort
from muster.front.keys.keyring import Keyring
from muster.front.keys.limits import Limits
from muster.front.keys.meter import Meter
from muster.front.log_relay import LogRelay
from muster.front.metrics import Metrics
from muster.front.models import Models, pending
from muster.front.router.router import Router
from muster.protocol.agent_link import AgentLink
from muster.protocol.edits import Edit
from muster.protocol.fronts import (
    AbortRequests,
    FrontBeat,
    FrontSpec,
    Load,
    PlacedElsewhere,
    Pulse,
    Retire,
    RoutingTable,
    Snapshot,
    SpentElsewhere,
    ToFront,
    Totals,
)
from muster.protocol.keys import Usage
from muster.protocol.sockets import Driven
from muster.protocol.status import State, Status, StoredError
from muster.system.network import parse_address

_NEWS_S = 0.02  # the least time between two beats
_LOOK_S = 0.25
_COUNT_S = 1  # between two counts of the open requests' tokens
_ANSWER_S = 2
_UNSUPERVISED_S = 4
_REFRESH_S = 10  # of the status that is shown when the controller is gone
_HEAD_S = 2


class Front:
    def __init__(self, spec: FrontSpec) -> None:
        self._spec, self._loop = spec, asyncio.get_running_loop()
        self._metrics = Metrics()
        self.router = Router(self._metrics, time.monotonic, self._loop.call_soon)
        self.keyring, self._limits = Keyring(spec.server.api_key, awaits_table=True), Limits(time.monotonic)
        self.meter = Meter(self._limits, self._metrics, self._on_load)
        self.requests = RequestLog(self.meter.end)
        self.router.on_change, self.router.on_admit = self._on_load, self.meter.admit
        self.engines = Engines(self.router)
        self.models = Models(self.router, self.engines, spec.health, self._on_load, self._on_model)
        self._leads = Leads(self.router, spec.health, spec.name, self.models.vocabulary)
        self._canaries = Canaries(spec.name, self.engines.client, self._beat_soon)
        self.shared_port: SharedPort | None = None
        self._table = RoutingTable(version=0)
        self._link = Driven(AgentLink[ToFront](spec.agent, spec.name, ToFront), self._hear)
        self._heard_at = time.monotonic()
        self._head_is_down = False
        self._aborts: list[str] = []  # for the other fronts
        self.log = LogRelay()
        self.retired = asyncio.Event()
        self._beat_at, self._beat_due = 0.0, False
        self._answered = self._question = 0
        self._snapshot: Snapshot | None = None
        self._snapshot_at = 0.0
        self._snapshot_came = asyncio.Event()
        self._edits: dict[str, tuple[Edit, asyncio.Future[StoredError | None]]] = {}  # by id

    async def run(self) -> None:
        """Until it is cancelled."""
        watching, counted_at = asyncio.create_task(self._watch_head()), 0.0
        try:
            while True:
                if (now := time.monotonic()) - counted_at >= _COUNT_S:
                    counted_at = now
                    self.meter.count_open()
                    self.router.bill_running()
                    self._on_load()
                if now - self._beat_at >= self._spec.tick_s:
                    if now - self._snapshot_at > _REFRESH_S:
                        self._question += 1
                    self._beat()
                await asyncio.sleep(min(_LOOK_S, self._spec.tick_s))
                self._link.drain()
                self._leads.look(unsupervised=self._unsupervised)
                self._end_long_waits()
        finally:
            watching.cancel()

    def close(self) -> None:
        self._beat()  # with its last counts
        self._leads.close()
        self._link.close(flush=True)

    def health(self) -> tuple[bool, dict[str, str | int | None]]:
        """It is healthy while a request could be served, or the deployment sleeps or has scaled to zero."""
        table, state = self._table, self._state
        can_serve = state in ("serving", "degraded") and (bool(self._usable) or self._is_idle)
        body: dict[str, str | int | None] = {"state": state, **table.health}
        if self._unsupervised:
            body = {"state": state, "detail": self._why_alone()}
        elif self.models.failures and not self.models.served:
            body["detail"] = "this front cannot read the model's tokenizer"
        return can_serve or state == "sleeping", body

    async def snapshot(self) -> tuple[Status, Totals]:
        """The deployment's status and totals: as of now, or as last heard and with this front's own counts."""
        self._question = question = self._question + 1
        self._beat_soon()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self._unsupervised else _ANSWER_S):
                while self._snapshot is None or self._snapshot.question < question:
                    await self._snapshot_came.wait()
        if self._snapshot is None:
            raise RequestError(f"There is no status yet: {self._why_alone()}", status=503, code="unavailable")
        status, totals = self._snapshot.status, self._snapshot.others + self._metrics.totals
        if self._snapshot.question < question:
            running, load = sum(self.router.load().requests.values()), self.router.load()
            status = replace(
                status,
                uptime_s=round(status.uptime_s + time.monotonic() - self._snapshot_at, 3),
                running=running,
                waiting=sum(load.open.values()) - running,
                generated_tokens=int(totals.counts.get("generated_tokens", 0)),
                tokens_per_s=round(self._metrics.tokens_per_s(time.monotonic()), 1),
            )
        return self._as_seen_alone(status) if self._unsupervised else status, totals

    @property
    def usage(self) -> dict[str, Usage]:
        """By key, as of the last snapshot."""
        return self._snapshot.usage if self._snapshot else {}

    @property
    def is_steerable(self) -> bool:
        return self._table.steerable

    @property
    def is_asleep(self) -> bool:
        return self._table.state == "sleeping"

    def abort(self, prefix: str) -> None:
        """On every front."""
        self.router.abort(prefix)
        self._aborts.append(prefix)
        self._beat_soon()

    async def change(self, edit: Edit) -> None:
        """Returns when the controller has seen it through. Raises MusterError if that has refused it, or failed."""
        health, outcome = self._spec.health, self._loop.create_future()
        self._edits[edit.id] = edit, outcome
        self._beat()
        try:
            async with asyncio.timeout(limit_s := health.drain_timeout + 2 * health.load_timeout):
                if error := await outcome:
                    raise error.error()
        except TimeoutError:
            raise DeploymentError(f"it is not over after {limit_s:g} s; /status shows how far it is") from None
        finally:
            del self._edits[edit.id]
            self._beat_soon()

    @property
    def _unsupervised(self) -> bool:
        return time.monotonic() - self._heard_at > _UNSUPERVISED_S

    @property
    def _usable(self) -> set[int]:
        """The replicas that this front could send a request to."""
        links = self.router.links.values()
        return {link.route.start.replica for link in links if link.usable and link.route.model in self.models.served}

    @property
    def _is_idle(self) -> bool:
        return self._table.idle and bool(self.models.served) and not self._unsupervised

    @property
    def _state(self) -> State:
        """The controller's word, unless this front knows worse."""
        table = self._table
        if table.state not in ("serving", "degraded"):
            return table.state
        is_held_for_good = self._unsupervised and table.pause is not None  # only a controller would end that
        if is_held_for_good or not (self._usable or self._is_idle):
            return "recovering"
        return "degraded" if self._unsupervised else table.state

    def _why_alone(self) -> str:
        silence = f"the controller has not been heard for {time.monotonic() - self._heard_at:.0f} s"
        cause = f"Ray's head at {self._table.head} does not answer, and " if self._head_is_down else ""
        if self._state == "degraded":
            return f"{cause}{silence}; replicas serve on, but none is restarted"
        return f"{cause}{silence}; no replica serves, and none is started"

    def _as_seen_alone(self, status: Status) -> Status:
        """Nothing is known of a replica that this front has no connection to."""
        unknown = {each.id for each in status.replicas if each.state != "failed"} - self._usable
        replicas = tuple(replace(each, state="recovering") if each.id in unknown else each for each in status.replicas)
        ranks = tuple(replace(each, state="unreachable") if each.replica in unknown else each for each in status.ranks)
        return replace(status, state=self._state, detail=self._why_alone(), replicas=replicas, ranks=ranks)

    def _end_long_waits(self) -> None:
        if (hold_s := self._table.hold_s) is not None:
            for work in self.router.waiting():
                if time.monotonic() - work.last_progress > hold_s:
                    self.router.fail(work, pending(hold_s))

    async def _watch_head(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self._unsupervised and self._table.head is not None:
                try:
                    async with asyncio.timeout(_HEAD_S):
                        (await asyncio.open_connection(*parse_address(self._table.head, "Ray's address")))[1].close()
                    self._head_is_down = False
                except OSError:
                    self._head_is_down = True

    def _hear(self, message: ToFront) -> None:
        self._heard_at, self._head_is_down = time.monotonic(), False
        match message:
            case Pulse():
                self.router.others, self._limits.open_elsewhere = message.others, message.others.calls
                self.meter.reported = message.usage_heard
                if message.question != self._answered:
                    self._answered = message.question
                    self._beat()
            case RoutingTable():
                self._follow(message)
            case PlacedElsewhere():
                for placed in message.prompts:
                    self.router.prefixes.learn(placed)
            case SpentElsewhere():
                for name, spent in message.by_key.items():
                    if key := self.keyring.by_name.get(name):
                        self._limits.learn(key, *spent)
            case AbortRequests():
                for prefix in message.prefixes:
                    self.router.abort(prefix)
            case Retire():
                self.retired.set()
            case Snapshot():
                self._snapshot, self._snapshot_at = message, time.monotonic()
                self._snapshot_came.set()
                self._snapshot_came = asyncio.Event()

    def _follow(self, table: RoutingTable) -> None:
        router, changed, self._table = self.router, table.state != self._table.state, table
        router.capacity, router.max_queued, router.refusal = table.capacity, table.max_queued, table.refusal
        router.by_prefix, router.prefixes.holders.tiers = table.by_prefix, table.tiers
        self.keyring.follow(table)
        router.quarantine(table.quarantine)
        if table.ending:
            router.end(table.refusal or "")
        self.engines.follow(table)
        self._leads.follow(table)
        self._canaries.follow(table)
        self.models.follow(table)
        if self.shared_port is not None:
            self.shared_port.follow(table.on_port)
        for edit, outcome in self._edits.values():
            if (edit.id in table.outcomes or table.ending) and not outcome.done():
                outcome.set_result(table.outcomes.get(edit.id, StoredError.of(DeploymentError(table.refusal))))
        if changed:
            self._question += 1
        self._beat()

    def _on_model(self) -> None:
        for number, served in self.models.served.items():
            self._metrics.name_model(number, next(iter(served.names), ""))
        self._beat_soon()

    def _on_load(self) -> None:
        """Others need to hear of it at once only if they share the limits, or wait for requests to end."""
        if self._table.urgent or self.router.held:
            self._beat_soon()

    def _beat_soon(self) -> None:
        if not self._beat_due:
            self._beat_due = True
            self._loop.call_later(max(0, self._beat_at + _NEWS_S - time.monotonic()), self._beat)

    def _beat(self) -> None:
        self._beat_at, self._beat_due = time.monotonic(), False
        aborts, self._aborts = self._aborts, []
        placed = self.router.prefixes.take_news()
        load: Load = replace(self.router.load(), calls=dict(self._limits.open))
        beat = FrontBeat(
            table=self._table.version,
            models=list(self.models.served),
            failures=self.models.failures,
            load=replace(load, attended=dict(+self.models.attended), advances=dict(self.engines.advances)),
            totals=self._metrics.totals,
            tokens_per_s=self._metrics.tokens_per_s(self._beat_at),
            convictions=self.router.convictions,
            probed=sorted(self._canaries.answered),
            answered=self._answered,
            question=self._question,
            private_port=self.shared_port.private_port if self.shared_port else None,
            passing_on=self.shared_port.passing_on if self.shared_port else 0,
            edits=[edit for edit, _ in self._edits.values()],
            notes=self.log.take(),
            placed=placed if self._table.urgent else [],
            aborts=aborts,
            requests=self.requests.take(),
            spent=self._limits.take_news(),
            usage=self.meter.report(),
        )
        if not self._link.socket.socket.closed:
            self._link.send(beat)
