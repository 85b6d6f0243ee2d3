"""A controller's process: the real election and the real controller, on a simulated machine, cluster and disk."""

import asyncio
import errno
import functools
import os
from collections import Counter

import msgspec
from msgspec.structs import replace

from muster.cluster.placement import ALL_GPUS, Busy, Placement, Site
from muster.configs.options import load_settings
from muster.configs.presets import PRESETS
from muster.errors import ClusterError, ModelError, PlanError
from muster.launcher.controller.controller import Context, Controller, Outdated, Replaced
from muster.launcher.controller.election import Over, elect
from muster.launcher.controller.hosting import Joined, View
from muster.launcher.controller.state import AgentState
from muster.launcher.registry.journal import Journal
from muster.launcher.registry.ledger import Ledger
from muster.launcher.registry.tables import merged
from muster.launcher.workloads.native.workload import Native
from muster.protocol.agents import ANOTHER_IS_IN_CHARGE, DEPLOYMENT_IS_OVER
from muster.protocol.records import Record
from muster.protocol.spec import Spec
from muster.protocol.wire import Endpoint
from muster.topology.described import equal_nodes
from muster.topology.planner import make_plan
from tests.simulation.nodes import FILE, TICK_S, Agent, moved, uuid_of

HEAD = "n0"
SETTINGS = load_settings({"model": "demo", "device": "cuda", "drain_timeout": 3, "max_restarts": 2})
_PLAN = make_plan(SETTINGS, equal_nodes(1, 1), PRESETS["demo"])
_REJOIN_S = 15
_UNANSWERED_S = 2

_read_record = msgspec.json.Decoder(Record).decode
_read_spec = msgspec.json.Decoder(Spec).decode


class Disk:
    def __init__(self):
        self.record, self.is_full = None, False

    def keep(self, record):
        if not self.is_full:
            self.record = record

    def read(self):
        return _read_record(self.record) if isinstance(self.record, bytes) else self.record


class _Reader:
    def __init__(self, store):
        self.get, self.starting_with = store.get, lambda prefix: list(store)


class Channel:
    """Messages keep their order."""

    def __init__(self, process, agent, deliver):
        self.process, self._world, self._agent, self._deliver = process, process.world, agent, deliver
        self._is_open, self._due = True, [0.0, 0.0]

    def send(self, message):
        if self.process.is_alive and (agent := self._world.agents[self._agent]).is_alive:
            self._carry(0, agent, self._arrive, message)

    def answer(self, message):
        if self._is_open and self.process.is_alive:
            self._carry(1, self._world.agents[self._agent], self._come_back, message)

    def close(self, *, flush=False):
        self._is_open = False

    def _carry(self, way, agent, arrive, message):
        world = self._world
        if not world.can_reach(self.process.hostname, agent.node):
            return
        if world.is_flaky and agent.node != self.process.hostname:
            if (luck := world.random.random()) < 0.15:
                return
            delay_s = world.random.uniform(0, 2 if luck > 0.8 else 0)
            self._due[way] = max(self._due[way], world.loop.now + delay_s)
        if self._due[way] > world.loop.now:
            world.loop.call_at(self._due[way], arrive, agent, message)
        else:
            world.loop.call_soon(arrive, agent, message)

    def _arrive(self, agent, message):
        if agent.is_alive:
            agent.receive(self, message)

    def _come_back(self, _, message):
        if self._is_open and self.process.is_alive:
            self.process.context.run(self._deliver, message)


class Weights(Native):
    def __init__(self, world, revision):
        super().__init__(revision.settings, revision.content.source, revision.origin)
        self._world = world

    def check_weights(self, folder):
        if (content := self._world.folders.get(folder)) is None:
            raise ModelError(f"there is no folder {folder}")
        return {FILE: content}


class ControllerProcess:
    """It is its controller's `Machine`, `Hosting`, `Disk`, `Electorate` and store."""

    own_job, is_working = "job", False

    def __init__(self, world, agent):
        self.world, self.agent, self.hostname, self.clock = world, agent, agent.node, world.clock
        self.private = self.starts_ray = world.is_private
        self.pid, self.status, self.controller = next(world.numbers), None, None
        self._disk, self._written, self._held = world.disks[agent.node], None, set()
        self.version = world.installed[agent.node]
        self.context = world.context.copy()
        self.context.run(world.loop.owner.set, self)
        self.context.run(lambda: world.loop.create_task(self._main()).add_done_callback(self._on_exit))

    @property
    def is_alive(self):
        return self.status is None

    @property
    def has_yielded(self):
        return self.status == ANOTHER_IS_IN_CHARGE

    def kill(self, status=-9):
        if self.is_alive:
            self.status = status
            self.world.loop.cancel_tasks(self)
            self.world.later(0.01, self.agent.stand_by)

    async def _main(self):
        world = self.world
        await asyncio.sleep(0.3)  # its imports
        own = self._disk.read()
        if (own is None and self.private) or (own and own.final):
            return DEPLOYMENT_IS_OVER
        try:
            record, state = await elect(self.agent.key, self.agent.address.endpoint.key, world.id, own, self, self)
            journal = Journal(aloud=False, clock=self.clock)
            journal.on_lines = functools.partial(world.note_lines, self)
            workload = world.workload or (lambda revision, _: Weights(world, revision))
            context = Context(self, self, self, journal, SETTINGS, world.url, "", workload, lambda key: key, TICK_S)
            context = context._replace(version=self.version)
            self.controller = controller = Controller(record, _read_spec(record.spec), state, context)
            controller.on_step, controller.on_trouble = self._on_step, self._on_trouble
            endpoint = Endpoint(f"controller {self.pid}", b"")
            controller.recorder.update(control=endpoint, remote_control=endpoint, host=self.hostname)
            await controller.run()
        except Replaced:
            return ANOTHER_IS_IN_CHARGE
        except Outdated:
            return 1
        except Over:
            pass
        return DEPLOYMENT_IS_OVER

    def _on_step(self):
        connection = self.controller.connection
        if self.is_alive:
            self.world.on_step(self)
        if connection.is_lost and connection.silence_s > _REJOIN_S:
            self.kill(1)

    def _on_trouble(self, error):
        if self.is_alive:
            raise AssertionError(f"a task of the controller has failed: {error}") from error

    def _on_exit(self, task):
        if not task.cancelled():
            self.kill(task.result())

    # Machine.

    def call(self, function, *arguments, **keywords):
        """It runs to its end whatever becomes of the caller."""
        world, future = self.world, self.world.loop.create_future()

        def settle(method, value):
            if not future.done():
                method(value)

        def run():
            try:
                settle(future.set_result, function(*arguments, **keywords))
            except (Busy, ModelError, PlanError) as error:
                settle(future.set_exception, error)
            except ClusterError as error:
                world.later(_UNANSWERED_S, settle, future.set_exception, error)

        if self.is_alive:
            world.later(world.random.random() if world.is_flaky else 0.002, run)
        return future

    def start_agent(self, *arguments):
        """Of the machine, or with a node of the hosting."""
        if len(arguments) == 1:
            return Agent(self.world, self.hostname, arguments[0]).address
        node, key, _ = arguments
        self._need_node(node)
        if node in self.world.dying:
            raise ClusterError(f"node {node} starts nothing")
        return AgentState(address=Agent(self.world, node, key).address, hostname=node, host=node, is_recorded=False)

    def is_running(self, *arguments):
        if len(arguments) > 1:
            self._need_node(arguments[0])
        return self.world.agents[arguments[1 if len(arguments) > 1 else 0].pid].is_alive

    def connect(self, *arguments):
        if isinstance(arguments[0], Endpoint):
            return Channel(self, int(arguments[0].key), arguments[1])
        self._need_head()
        self._held = set(self.world.reserved)
        return None if self.private else Joined("head", self.hostname, self.hostname, HEAD, self)

    def save_report(self, status):
        return ""

    # Disk.

    def write(self, record):
        if self.is_alive:
            if self._disk.is_full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._disk.record = self._written = record
            self.world.on_io()

    write_last = write

    def has_lost_record(self):
        return self._disk.record is not self._written

    # Hosting.

    def look(self):
        self._need_head()
        world = self.world
        known = {"head_id": world.head_id, "gpus": world.gpu_counts, "incidents": tuple(world.incidents)}
        return View(dict(world.members), frozenset(world.marks), **known)

    def remember(self, incidents):
        self._need_head()
        self.world.incidents += [each for each in incidents if each not in self.world.incidents]

    def mark(self, node, *, drained):
        self._need_head()
        if drained:
            self.world.marks.add(node)
        else:
            self.world.marks.discard(node)

    def await_gpus(self, settings, announce):
        self.world.asked_for_gpus = True
        return False

    def free_gpus(self):
        self._need_head()
        world = self.world
        return Counter(node for node, _ in sorted(set(world.gpus) - world.taken - world.reserved))

    def reserve(self, workload, request):
        self._need_head()
        world, count = self.world, request.settings.layout.dp
        if not self.is_alive:
            raise ClusterError("it has died")
        usable = [
            gpu
            for gpu in world.gpus
            if gpu[0] in world.members.values()
            and gpu[0] not in request.without_nodes
            and world.can_reach(HEAD, gpu[0])
            if {gpu, (gpu[0], uuid_of(gpu)), (gpu[0], ALL_GPUS)}.isdisjoint(request.without_gpus)
        ]
        if len(usable) < count:
            raise PlanError("too few GPUs")
        usable = [gpu for gpu in usable if gpu not in request.promised]
        free = usable if request.dry_run else self._to_be_had(usable, request)

        def fit(freed, _):
            found = [*free, *(gpu for gpu in usable if gpu in freed and gpu not in free)]
            return frozenset(found[:count] if len(found) >= count else ())

        if len(free) < count or (request.most_gpus is not None and count > request.most_gpus):
            raise Busy("too few GPUs", count, fit)
        chosen = world.random.sample(free, count)
        if not request.dry_run:
            self._held.update(chosen)
            world.reserved.update(chosen)
        first = replace(
            _PLAN.ranks[0], host_cache_bytes=1 << 30 if request.settings.host_cache_gib(on_gpus=True) else None
        )
        ranks = tuple(moved(first, rank, gpu) for rank, gpu in enumerate(chosen))
        plan = replace(_PLAN, mesh=replace(_PLAN.mesh, dp=count), ranks=ranks)
        folder = workload.source.folder if isinstance(workload, Weights) else None
        return Placement(plan, {node: Site(address=node, checkpoint=folder) for node, _ in chosen})

    def _to_be_had(self, usable, request):
        taken, left, found = self.world.taken, Counter(self.free_gpus() if request.free is None else request.free), []
        for gpu in usable:
            if gpu in self.world.reserved and gpu not in taken:
                found.append(gpu)
            elif gpu not in taken and left[gpu[0]]:
                found.append(gpu)
                left[gpu[0]] -= 1
        return found

    def prepare(self, workload, placement, announce, *, check):
        return placement

    def hold(self, gpus):
        self._need_head()
        self.world.reserved -= self._held - gpus
        self._held = gpus - self.world.taken
        self.world.reserved |= self._held
        return gpus - self._held

    def release(self):
        self.hold(set())

    def _nothing(self, *_, **__):
        pass

    interrupt = close = _nothing

    # The cluster's records.

    def answers(self, record):
        others = (each for each in self.world.controllers if f"controller {each.pid}" == record.control.url)
        return any(each.is_alive and self.world.can_reach(self.hostname, each.hostname) for each in others)

    def read(self):
        self._need_head()
        return self.world.last_record or Ledger(self, self.world.id).newest()

    def join(self):
        self._need_head()

    def claim(self, record):
        self._need_head()
        return self.world.last_record is None

    def running(self):
        self._need_head()
        others = (each for each in self.world.worlds if each.last_record is None)
        return list(filter(None, (Ledger(_Reader(each.store), each.id).newest() for each in others)))

    def quotas(self, copy):
        self._need_head()
        self.world.quotas.update(merged(self.world.quotas, copy))
        return dict(self.world.quotas)

    def ledger(self, record):
        return Ledger(self, record.id)

    def end(self, final, lines):
        self.world.last_record = final

    def get(self, key):
        self._need_head()
        return self.world.store.get(key)

    def starting_with(self, prefix):
        self._need_head()
        return list(self.world.store)

    def put(self, key, value):
        self._change(self.world.store.__setitem__, key, value)

    def delete(self, key):
        self._change(self.world.store.pop, key, None)

    def create(self, key):
        is_new = key not in self.world.store
        self._change(self.world.store.setdefault, key, b"-")
        return is_new

    def _change(self, write, *arguments):
        """One that gets no answer is lost, made, or made late."""
        self._need_head()
        world = self.world
        if (luck := world.random.random() if world.is_flaky else 1) < 0.3:
            if luck < 0.2:
                world.later(0 if luck < 0.1 else world.random.uniform(0, 8), write, *arguments)
            raise ClusterError("no answer")
        write(*arguments)
        world.on_io()

    def _need_head(self):
        if not self.private and (self.world.is_head_down or not self.world.can_reach(self.hostname, HEAD)):
            raise ClusterError("Ray's head does not answer")

    def _need_node(self, node):
        self._need_head()
        if not self.world.can_reach(self.hostname, node):
            raise ClusterError(f"node {node} does not answer")
