"""Agents, ranks and fronts that speak the real protocol, and do nothing else."""

import signal
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from muster.configs.fingerprints import conflict
from muster.launcher.agent.standby import Standby
from muster.protocol.agents import (
    AgentAddress,
    AgentReport,
    Assignment,
    End,
    Ended,
    Exit,
    Keep,
    Mail,
    Posts,
    ProcessReport,
    Renew,
    Start,
    as_text,
)
from muster.protocol.directives import CheckFolder, Directive, DirectiveAck, Held
from muster.protocol.fronts import NO_MODEL, FrontBeat, Load, Pulse, Retire, RoutingTable, ToFront
from muster.protocol.heartbeat import Failure, Heartbeat, Rendezvous
from muster.protocol.rank import WorkerSpec
from muster.protocol.requests import Ready
from muster.protocol.vitals import Vitals
from muster.protocol.wire import Endpoint
from muster.system.gauges import Reading
from muster.system.processes import ProcessId

TICK_S = 1.0
SAVE_S = 2
BROKEN = 1000  # with a --max-running-requests from here on, a rank does not start
FILE = "model.safetensors"

_READY = Ready(kv_tokens=4096, weight_bytes=0, kv_bytes=0, attention_backend="", graph_batch_sizes=())
_SERVING, _READING = Vitals(phase="serving"), Reading()
_encode = msgspec.msgpack.Encoder().encode
_read_spec = msgspec.msgpack.Decoder(WorkerSpec).decode
_to_rank = msgspec.msgpack.Decoder(Rendezvous | Directive).decode
_to_front = msgspec.msgpack.Decoder(ToFront).decode


class Process:
    def __init__(self, agent, name):
        self.agent, self.world, self.name, self.pid = agent, agent.world, name, next(agent.world.numbers)
        self.report, self.beat, self.version = ProcessReport(self.pid), None, agent.world.installed[agent.node]

    @property
    def is_alive(self):
        return self.report.exit is None

    def end(self, status, *, told_to_stop=False):
        if self.is_alive:
            self.report, self.beat = ProcessReport(self.pid, Exit(status, 0, told_to_stop), gone=True), None
            self.agent.report_soon()

    def post(self, message):
        if self.is_alive:
            self.beat = _encode(message)
            self.agent.send(Posts([(self.name, self.beat)]))

    def tick(self):
        pass


class Rank(Process):
    """A whole replica. Its weights are one word, which it reads from a folder of the world's."""

    def __init__(self, agent, process):
        super().__init__(agent, process.name)
        self.spec = spec = _read_spec(process.spec)
        self.gpu, self.weights, self.content = (agent.node, spec.plan.ranks[spec.rank].gpu_device), spec.weights, None
        self.held, self.inbox = None, Endpoint(f"rank {self.pid}", b"")
        self.world.on_rank_start(self, self.inbox.url)
        self.world.later(self.world.random.uniform(0.1, 1.5), self._start)

    @property
    def is_open(self):
        return self.is_alive and self.held is not None and not (self.held.is_prepare or self.held.mode.is_asleep)

    def hear(self, payload):
        directive = _to_rank(payload)
        if isinstance(directive, Directive) and self.held is not None and directive.is_due(self.held):
            self._obey(directive)

    def _start(self):
        if not self.is_alive:
            return
        version, content = self.agent.shards.get(self.spec.shard, (None, None))
        if self.spec.engine.max_running_requests >= BROKEN:
            self._crash("it is broken")
        elif version == self.weights.version and not conflict(self.weights.files, {FILE: content}):
            self.content = content
            self._ack(Held(version=version))
        elif trouble := self._load():
            self._crash(trouble)
        else:
            self._ack(Held(version=self.weights.version))

    def _load(self):
        folder = self.weights.folder or self.spec.checkpoint
        if (content := self.world.folders.get(folder)) is None or conflict(self.weights.files, {FILE: content}):
            return f"{folder} has other weights, or none"
        self.content, self.agent.shards[self.spec.shard] = content, (self.weights.version, content)
        return None

    def _obey(self, directive):
        before, self.weights, said = self.weights, directive.weights, {}
        if directive.weights.version != before.version and (trouble := self._load()):
            return self._crash(trouble)
        if isinstance(directive.weight_op, CheckFolder):
            content = self.world.folders.get(directive.weight_op.folder)
            said = {"checked": {FILE: content}} if content else {"refusal": "no such folder", "bad_input": True}
        return self._ack(directive.goal, **said)

    def _ack(self, held, **said):
        self.held, files = held, {} if FILE in self.weights.files else {FILE: self.content}
        meeting, acked = Rendezvous("", 0, self.inbox, self.inbox), DirectiveAck(held, files=files, **said)
        self.post(Heartbeat(self.pid, _SERVING, None, _READING, meeting, _READY, acked=acked))

    def _crash(self, summary):
        self.held = None
        self.post(Heartbeat(self.pid, _SERVING, None, _READING, failure=Failure(summary, "", bad_input=True)))


class Trainer(Process):
    """Its GPU is checked as that of any rank. It takes a while to save, and then exits with 0."""

    def __init__(self, agent, process):
        super().__init__(agent, process.name)
        self.variables = as_text(process.environment)
        devices = self.variables["CUDA_VISIBLE_DEVICES"].split(",")
        self.gpu, self.signals = (agent.node, devices[int(self.variables["LOCAL_RANK"])]), []
        self.world.on_rank_start(self, self.pid)

    def end(self, status, *, told_to_stop=False):
        if told_to_stop and self.is_alive and -status not in self.signals:
            self.signals.append(-status)
        if status == -signal.SIGUSR1:
            self.world.later(SAVE_S, self._exit_saved)
        else:
            super().end(status, told_to_stop=told_to_stop)

    def _exit_saved(self):
        if self.is_alive:
            self.report = ProcessReport(self.pid, Exit(0, 0, told_to_stop=True), gone=True)


@dataclass(eq=False)
class Request:
    left: int  # tokens
    model: int = NO_MODEL
    route: object = None
    version: int | None = None
    contents: set = field(default_factory=set)


class Front(Process):
    """Each tick gives each of its requests a token."""

    def __init__(self, agent, name):
        super().__init__(agent, name)
        self.table, self.requests, self.edits, self.answered = RoutingTable(version=0), [], {}, 0
        self.is_retired, self._said = False, None
        self.world.fronts.append(self)
        self._report()

    def hear(self, payload):
        match message := _to_front(payload):
            case RoutingTable():
                self._follow(message)
            case Pulse() if message.question != self.answered:
                self.answered = message.question
                self._report()
            case Retire():
                self.is_retired = True

    def open(self, tokens):
        if not (self.table.refusal or self.table.asleep or self.is_retired):
            self.requests.append(Request(tokens))
            self._route()

    def offer(self, edit, on_outcome):
        self.edits[edit.id] = edit, on_outcome
        self._report()

    def tick(self):
        for request in list(self.requests):
            if request.route is not None and (rank := self._lead(request.route)) and rank.is_open:
                if request.version in (None, rank.held.version):
                    request.version, request.left = rank.held.version, request.left - 1
                    self.world.on_token(request, rank)
                else:
                    request.left = 0
            if not request.left or self.table.hold_s:
                self.requests.remove(request)
        if self.is_retired and not self.requests and not self.edits:
            self.end(0)
        else:
            self._route()

    def _lead(self, route):
        rank = self.world.ranks.get(route.inbox.url)
        return rank if rank and rank.is_alive and self.world.can_reach(self.agent.node, rank.agent.node) else None

    def _follow(self, table):
        self.table, models = table, {NO_MODEL, *(model.number for model in table.models)}
        is_cutting = table.pause == "cutting" or table.ending
        self.requests = [each for each in self.requests if each.model in models and not (is_cutting and each.model)]
        for id in [id for id in self.edits if id in table.outcomes]:
            self.edits.pop(id)[1](table.outcomes[id])
        self._route()

    def _route(self):
        routes = {route.start: route for route in self.table.routes}
        for request in self.requests:
            request.route = request.route and routes.get(request.route.start)
            if request.route is None and (request.model or not self.table.pause):
                fitting = [each for each in routes.values() if request.model in (NO_MODEL, each.model)]
                if fitting := [each for each in fitting if not each.leaving] or (request.model and fitting):
                    request.route = self.world.random.choice(fitting)
                    request.model = request.route.model
        self._report()

    def _report(self):
        load, table = Load(), self.table
        for request in self.requests:
            load.open[request.model] = load.open.get(request.model, 0) + 1
            if request.model:
                load.attended[request.model] = load.attended.get(request.model, 0) + 1
            if request.route:
                replica = request.route.start.replica
                load.requests[replica] = load.requests.get(replica, 0) + 1
        beat = FrontBeat(
            table=table.version,
            models=[model.number for model in table.models],
            load=load,
            probed=[route.start for route in table.canaries if (rank := self._lead(route)) and rank.is_open],
            answered=self.answered,
            edits=[edit for edit, _ in self.edits.values()],
        )
        if beat != self._said:
            self._said = beat
            self.post(beat)


class Agent:
    """With its watchdog. It starts controllers as a real one does, through `Standby`."""

    def __init__(self, world, node, key, *, first=False):
        self.world, self.node, self.key, self.pid = world, node, key, next(world.numbers)
        self.address = AgentAddress(Endpoint("", b"%d" % self.pid), ProcessId(self.pid, 0))
        self.processes, self.shards, self.ports, self.assignment = {}, {}, {}, None
        self.version = world.installed[node]
        self.term, self.channel, self.controller, self.is_alive = 0, None, None, True
        self._standby = Standby(world.loop.now, first=first, jitter_s=world.random.random())
        self._is_report_due, self._kept, self._latest = False, None, None
        world.agents[self.pid] = self
        world.later(0.01, self._tick)

    def send(self, message):
        if self.channel is not None:
            self.channel.answer(message)

    def receive(self, channel, message):
        if message.term is not None and message.term < self.term:
            if isinstance(message, Assignment):
                channel.answer(AgentReport(self.term, self.pid, 0, {}, {}, 0, []))
            return
        match message:
            case Assignment():
                self.world.on_orders(self, channel.process, message.term)
                self._standby.hear(self.world.loop.now)
                if channel is not self.channel or message != self.assignment:
                    self._assign(channel, message)
            case Start() if self._may_start(message.process.name):
                process = message.process
                started = Front(self, process.name) if process.listener else self.world.rank(self, process)
                self.processes[process.name] = started
                self.report_soon()
            case Mail() if (process := self.processes.get(message.process)) and process.is_alive:
                process.hear(message.payload)
            case Keep():
                self._latest = message.record
                if not message.is_on_disk:
                    self._kept = message.record
                    self.world.disks[self.node].keep(message.record)
            case Renew() if self.world.installed[self.node] != "broken":
                self.version = self.world.installed[self.node]
                self.restart()
            case End():
                if message.record:
                    self.world.disks[self.node].keep(message.record)
                channel.answer(Ended())
                self.die()

    def report_soon(self):
        if not self._is_report_due and self.is_alive:
            self._is_report_due = True
            self.world.loop.call_soon(self._report)

    def restart(self):
        """Its watchdog keeps its processes, shards, term and latest record."""
        self.pid = next(self.world.numbers)
        self.channel = self.assignment = self._kept = None

    def die(self):
        self.is_alive, self.channel = False, None
        for process in self.processes.values():
            process.end(-9)
        if self.controller is not None:
            self.controller.kill()

    def _may_start(self, name):
        return self.assignment is not None and name in self.assignment.signals and name not in self.processes

    def _assign(self, channel, assignment):
        is_new, self.channel, self.assignment, self.term = (
            channel is not self.channel,
            channel,
            assignment,
            assignment.term,
        )
        for name, process in list(self.processes.items()):
            if name not in assignment.signals:
                self.processes.pop(name).end(-9)
            elif number := assignment.signals[name]:
                process.end(-number, told_to_stop=True)
        self.shards = {name: held for name, held in self.shards.items() if name in assignment.shards}
        ports = {port.key: 1 for port in assignment.ports}
        if is_new or ports != self.ports:
            self.ports = ports
            self.report_soon()

    def _report(self):
        self._is_report_due = False
        reports = {name: process.report for name, process in self.processes.items()}
        self.send(
            AgentReport(
                self.term,
                self.pid,
                self.world.loop.now,
                reports,
                self.ports,
                0,
                [],
                self.version,
                self.world.installed[self.node],
                self.world.watches.get(self.node),
            )
        )

    def _tick(self):
        if not self.is_alive:
            return
        self.world.later(TICK_S, self._tick)
        for process in list(self.processes.values()):
            if process.is_alive:
                process.tick()
        self._report()
        if beats := [(name, process.beat) for name, process in self.processes.items() if process.beat]:
            self.send(Posts(beats))
        self.stand_by()

    def stand_by(self):
        own, disk = self.controller, self.world.disks[self.node]
        if not self.is_alive or (self.world.is_private and self.key):
            return
        match self._standby.decide(self.world.loop.now, present=bool(own), status=own and own.status, activity=None):
            case "end":
                self.die()
            case "kill":
                own.kill()
            case "start":
                if self._kept and own and own.has_yielded:
                    disk.keep(self._kept)
                if self._latest and disk.record is None:
                    disk.keep(self._latest)
                self._standby.lacks_record = bool(self._latest) and disk.record is None
                self.controller = self.world.start_controller(self)


def uuid_of(gpu):
    return "GPU-" + "-".join(gpu)


def moved(place, rank, gpu):
    return replace(place, rank=rank, dp_rank=rank, node=gpu[0], gpu_id=int(gpu[1]), gpu_device=gpu[1])
