"""A cluster with one detached deployment, and the rules that must hold in it at every step."""

import contextvars
import itertools
import random
from types import SimpleNamespace

import msgspec

from muster.configs.options import with_values
from muster.configs.presets import PRESETS
from muster.configs.source import ModelSource
from muster.launcher.controller.launch import workloads
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.state import HOME, AgentState, State
from muster.protocol.records import Record
from muster.protocol.spec import MAIN, Content, Pool, Revision, Spec, StoredProgram, Target
from muster.protocol.wire import Endpoint
from muster.version import __version__
from tests.simulation.loop import Clock, Loop
from tests.simulation.nodes import Agent, Rank, Trainer
from tests.simulation.process import HEAD, SETTINGS, ControllerProcess, Disk

LAUNCHER = "n1"


class World:
    """With one node it has a private Ray. Otherwise the head is on a node of its own, without GPUs."""

    def __init__(self, seed, *, nodes, gpus, name="chat", cluster=None):
        """With a `cluster`, it shares its GPUs with the other worlds of that."""
        cluster = cluster or SimpleNamespace(loop=Loop(), worlds=[], quotas={}, log=[])
        cluster.worlds.append(self)
        self.name, self.team, self.worlds, self.quotas = name, None, cluster.worlds, cluster.quotas
        self.random, self.loop, self.numbers = random.Random(seed), cluster.loop, itertools.count(1)
        self.clock, self.later, self.context = Clock(self.loop), self.loop.call_later, contextvars.Context()
        self.is_private, self.nodes = nodes == 1, [f"n{number}" for number in range(1, nodes + 1)]
        self.gpus = [(node, str(device)) for node in self.nodes for device in range(gpus)]
        self.disks = {node: Disk() for node in [HEAD, *self.nodes]}
        self.agents, self.ranks, self.fronts, self.controllers, self.folders = {}, {}, [], [], {}
        self.installed = dict.fromkeys(self.disks, __version__)
        # Ray's.
        self.members = {node: node for node in (self.nodes if self.is_private else [HEAD, *self.nodes])}
        self.store, self.last_record, self.marks = {}, None, set()
        self.incidents, self.gpu_counts = [], dict.fromkeys(self.nodes, gpus)
        self.reserved, self.others = set(), set()  # GPUs, for the deployment and for somebody else
        self.head_id, self.asked_for_gpus = "head", False
        self.url, self.workload, self.rank = "http://h:1", None, Rank  # a run has others
        # Faults.
        self.watches = {}  # by node: what its agent sees of its GPUs
        self.dying = set()  # nodes that still answer
        self.away, self.is_head_down, self.is_flaky, self.fuses = set(), False, False, []
        # What was said.
        self.begun = set()  # edits that a spec has had. One that fails after that was not refused.
        self.promised, self.refused, self.contents, self.log = {}, set(), {}, cluster.log

    def launch(self, **settings):
        self._launch(Spec.of_model(Revision(settings=with_values(SETTINGS, settings), content=self.new_model())))

    def launch_run(self, logs, *, min_dp=None, **settings):
        self.url, self.workload, self.rank = "", workloads({"TOKEN": "secret"}), Trainer
        program = StoredProgram(command=(b"train",), log_folder=str(logs))
        revision = Revision(settings=with_values(SETTINGS, settings | {"detach": True}), program=program)
        self._launch(Spec(revisions=(revision,), target=Target(pools={MAIN: Pool("gang", min_dp=min_dp)})), "run")

    def _launch(self, spec, kind="launch"):
        agent = Agent(self, LAUNCHER, HOME, first=True)
        state = State(agents={HOME: AgentState(address=agent.address, hostname=LAUNCHER)})
        state.controller_under = agent.address.endpoint.key
        raw = {"spec": spec, "state": state}
        raw = {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in raw.items()}
        place = {"url": "", "host": LAUNCHER, "pid": 0, "started": self.clock.time(), "control": Endpoint("", b"")}
        record = self.disks[LAUNCHER].record = Record(
            name=self.name, model="demo", kind=kind, detached=True, **place, **raw
        )
        self.id = record.id

    def new_folder(self):
        folder = f"/models/{len(self.folders)}"
        self.folders[folder] = f"weights {next(self.numbers)}"
        return folder

    def new_model(self):
        source = ModelSource(name="demo", kind="folder", geometry=PRESETS["demo"], folder=self.new_folder())
        return Content(source=source, weights=source.folder)

    def start_controller(self, agent):
        self.controllers = [*(each for each in self.controllers if each.is_alive), ControllerProcess(self, agent)]
        return self.controllers[-1]

    def can_reach(self, node, other):
        return node == other or (node not in self.away and other not in self.away)

    @property
    def running(self):
        """The processes that have been elected, by their terms."""
        alive = (each for each in self.controllers if each.is_alive and each.controller)
        return sorted(alive, key=lambda each: each.controller.state.term)

    @property
    def live_ranks(self):
        return [rank for rank in self.ranks.values() if rank.is_alive]

    @property
    def taken(self):
        return self.others.union(*(each.reserved for each in self.worlds if each is not self))

    def note(self, text):
        self.log.append(f"{self.loop.now:.3f} {self.name}: {text}")

    def note_lines(self, process, lines):
        if process.is_alive:
            self.note(f"[controller {process.pid} on {process.hostname}] {lines[0].text}")

    def on_io(self):
        """A fuse lets a fault strike between any two writes."""
        for fuse in list(self.fuses):
            fuse[0] -= 1
            if not fuse[0]:
                self.fuses.remove(fuse)
                fuse[1]()

    # The rules.

    def on_step(self, process):
        """An answer holds for the controller that gave it, and for every later one."""
        spec, term = process.controller.spec, process.controller.state.term
        changes = {change.id: change for change in spec.changes}
        self.begun.update(changes)
        for id, (since, promised) in self.promised.items():
            if term >= since:
                assert id in changes, f"{promised.summary} was answered with success, and is forgotten"
                assert not promised.concluded or changes[id] == promised, f"{promised} has become {changes[id]}"
        assert self.refused.isdisjoint(changes), "an edit that was refused has been made"
        if spec.maintenance is None and process is self.running[-1]:
            for replica in process.controller.state.replicas:
                if replica.service and replica.phase is ReplicaPhase.SERVING:
                    rank = self.ranks[replica.service.inbox.url]
                    version = spec.weights_of(spec.revision(replica.revision)).version
                    assert not rank.held or rank.held.version >= version, f"{rank.name} serves old weights"

    def on_orders(self, agent, process, term):
        previous = agent.channel and agent.channel.process
        if previous and previous is not process and previous.is_alive and process.is_alive:
            assert term > agent.term, f"two controllers give orders in term {term}"

    def on_rank_start(self, rank, key):
        live = [other for world in self.worlds for other in world.live_ranks]
        assert all(other.gpu != rank.gpu for other in live), f"GPU {rank.gpu} has two ranks"
        assert rank.gpu not in self.taken, f"GPU {rank.gpu} is somebody else's"
        if quota := self.quotas.get(self.team):
            assert sum(other.world.team == self.team for other in live) < quota.gpus, f"{self.team} passes its quota"
        self.ranks[key] = rank

    def on_token(self, request, rank):
        request.contents.add(rank.content)
        assert len(request.contents) == 1, f"a request has met {sorted(request.contents)}"
        known = self.contents.setdefault((rank.spec.checkpoint, rank.held.version), rank.content)
        assert known == rank.content, f"equal requests get {known} and {rank.content}"
