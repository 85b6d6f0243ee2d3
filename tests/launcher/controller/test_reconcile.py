"""`reconcile` and the spec's edits, on a turned clock, through any order of commands and faults."""

import random
from types import SimpleNamespace

import msgspec
import pytest

from muster.configs.options import with_values
from muster.configs.scaling import ScalingSettings
from muster.configs.settings import Settings
from muster.errors import ConfigError, DeploymentError
from muster.launcher.controller.autoscaler import UP_AFTER_S, Autoscaler, Demand
from muster.launcher.controller.reconcile import Conclude, Grow, Observed, Order, ReplicaView, reconcile
from muster.launcher.controller.restarts import with_life
from muster.launcher.controller.state import FailedAttempt, ReplicaState, Shortfall, State
from muster.launcher.controller.steering import Steering
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.base import Policy
from muster.protocol.commands import Edit
from muster.protocol.spec import Revision, Spec, Target
from muster.protocol.status import StoredError

POLICY = Policy(restarts=1000, drain_s=5)
NO_ROOM = StoredError("PlanError", "no room")
BROKEN = 1000  # with a --max-running-requests from here on, a replica does not start


class World:
    """Nodes of one GPU, which is what a replica takes. A turn is a second."""

    def __init__(self, seed, nodes, replicas):
        self.random, self.now, self.nodes, self.drained = random.Random(seed), 0.0, nodes, set()
        self.state, self.shortfall, self.count = State(has_served=True, sources={1: None}), None, 0
        spec = Spec(revisions=(Revision(settings=Settings()),), target=Target(1, replicas))
        self.steering = Steering(spec, self.state, Settings(), Journal(aloud=False), self.reconsider)
        self.busy_until, self.concluded, self.retired = {}, {}, []
        self._grow(Grow(1, replicas))
        for replica in self.state.replicas:
            replica.phase, replica.has_served = "serving", True

    @property
    def spec(self):
        return self.steering.spec

    @property
    def serving(self):
        return [each for each in self.state.replicas if each.phase == "serving" and each.leaving_since is None]

    def reconsider(self):
        self.shortfall = None

    def ask(self, **fields):
        self.count += 1
        return self.steering.change(Edit(id=str(self.count), **fields))

    def update(self, *, broken=False, **fields):
        values = {"max_running_requests": self.count + 1 + BROKEN * broken}
        return self.ask(settings=with_values(self.spec.wanted.settings, values), **fields)

    def crash(self, replica):
        replica.fault = SimpleNamespace(time=self.now)
        replica.lives = with_life(
            replica.lives, FailedAttempt(replica.starts, self.now, 100 * replica.has_served), POLICY
        )
        replica.phase = "clearing"

    def turn(self):
        self.now += 1
        for replica in self.state.replicas:
            if replica.phase == "starting" and self.random.random() < 0.4:
                if self.spec.revision(replica.revision).settings.engine.max_running_requests >= BROKEN:
                    self.crash(replica)
                else:
                    replica.phase, replica.has_served, replica.fault = "serving", True, None
            elif replica.phase == "clearing" and self.random.random() < 0.7:
                replica.phase = "placed"
            if replica in self.serving:
                self.busy_until[replica.id] = self.now + self.random.choice([0, 2, 100])
        seen = [
            ReplicaView(
                each, POLICY, busy=self.busy_until.get(each.id, 0) > self.now, drained=each.placement in self.drained
            )
            for each in self.state.replicas
        ]
        actions = reconcile(self.spec, Observed(seen, shortfall=self.shortfall), self.now)
        for action in actions:
            self._act(action)
        self.steering.forget_unused()
        self.steering.spec = msgspec.json.decode(msgspec.json.encode(self.spec), type=Spec)  # as a new controller would
        self.concluded |= {each.id: each for each in self.spec.changes if each.concluded}
        return actions

    def settle(self):
        """Returns the fewest replicas that served on the way."""
        fewest, quiet = len(self.serving), 0
        for _ in range(1000):
            actions = self.turn()
            fewest = min(fewest, len(self.serving))
            is_quiet = len(self.serving) == len(self.state.replicas) and all(type(each) is Grow for each in actions)
            if (quiet := (quiet + 1) * is_quiet) > 25:
                assert self.spec.fallback is None and not self.spec.open_changes
                return fewest
        raise AssertionError(f"it does not settle: {self.spec.target}, {self.state.replicas}")

    def _act(self, action):
        match action:
            case Grow():
                self._grow(action)
            case Conclude(verb="settle"):
                self.steering.settle()
            case Conclude(verb="revert"):
                self.steering.revert(DeploymentError("failed"), for_lack_of_room=action.culprit is None)
                for replica in self.state.replicas:
                    replica.leaving_since = replica.leaving_since and min(replica.leaving_since, self.now)
            case Order():
                self._order(action.verb, next(each for each in self.state.replicas if each.id == action.replica))
            case _:
                raise AssertionError(action)

    def _order(self, verb, replica):
        if verb in ("retire", "keep"):
            replica.leaving_since = self.now if verb == "retire" else None
        elif verb == "remove":
            assert replica.phase in ("placed", "given_up"), "its processes still run"
            self.state.replicas.remove(replica)
            self.reconsider()
        elif verb == "clear":
            is_due = (
                self.busy_until.get(replica.id, 0) <= self.now or self.now >= replica.leaving_since + POLICY.drain_s
            )
            assert is_due or replica.phase != "serving", "its requests were not waited for"
            replica.phase = "clearing"
        else:
            assert replica.phase == "placed"
            replica.phase = {"start": "starting", "give_up": "given_up"}[verb]

    def _grow(self, grow):
        taken = {each.placement for each in self.state.replicas if each.phase != "given_up"}
        free = sorted(set(range(self.nodes)) - taken - self.drained)
        self.shortfall = Shortfall(self.now, NO_ROOM) if len(free) < grow.count else None
        for node in [] if self.shortfall else free[: grow.count]:
            self.state.next_replica += 1
            self.state.replicas.append(ReplicaState(id=self.state.next_replica, revision=grow.revision, placement=node))


@pytest.mark.parametrize("seed", range(40))
def test_a_roll_out_keeps_all_replicas_if_a_gpu_is_spare_and_else_all_but_one(seed):
    replicas, spare, broken = 1 + seed % 5, seed % 2, seed % 3 == 0
    world = World(seed, replicas + spare, replicas)
    change = world.update(broken=broken)
    assert world.settle() == replicas - 1 + spare
    assert [each.revision for each in world.serving] == [1 if broken else 2] * replicas
    assert (world.concluded[change.id].error is not None) == broken
    assert world.spec.previous == (None if broken else 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_drain_never_costs_a_replica(seed):
    world = World(seed, nodes=4, replicas=1 + seed % 4)
    world.drained = set(world.random.sample(range(4), 1 + seed % 3))
    wanted, room = world.spec.target.replicas, 4 - len(world.drained)
    assert world.settle() == wanted == len(world.serving)
    assert sum(each.placement in world.drained for each in world.serving) == max(0, wanted - room)


@pytest.mark.parametrize("seed", range(150))
def test_any_run_of_commands_and_faults_settles_and_each_command_is_told_the_truth(seed):
    world = World(seed, nodes=1 + seed % 5, replicas=1)
    rng, asked = world.random, []
    for _ in range(12):
        match rng.choice(["scale", "update", "broken", "both", "rollback", "crash", "drain", "undrain"]):
            case "scale":
                asked.append(world.ask(replicas=rng.randint(1, 5)))
            case "update" | "broken" as kind:
                asked.append(world.update(broken=kind == "broken"))
            case "both":
                asked.append(world.update(broken=rng.random() < 0.3, replicas=rng.randint(1, 5)))
            case "rollback" if world.spec.previous or world.spec.is_rolling:
                asked.append(world.ask(rollback=True))
            case "crash" if world.serving:
                world.crash(rng.choice(world.serving))
            case "drain" | "undrain" as kind:
                world.drained = {rng.randrange(world.nodes)} if kind == "drain" else set()
                world.reconsider()
        for _ in range(rng.choice([0, 1, 3, 10, 60])):
            before = set(world.concluded)
            world.turn()
            for change in (world.concluded[id] for id in world.concluded.keys() - before):
                if change.error is None:
                    assert change.revision in (None, *(each.revision for each in world.state.replicas))
                    assert change.replicas in (None, len(world.state.replicas))
    world.drained = set()
    world.reconsider()
    world.settle()

    revision, replicas = world.spec.target
    assert [each.revision for each in world.serving] == [revision] * replicas
    assert world.spec.wanted.settings.engine.max_running_requests < BROKEN
    assert {each.id for each in asked} == world.concluded.keys()
    assert len(world.spec.revisions) <= 3 and world.state.sources.keys() == {
        each.model for each in world.spec.revisions
    }


def test_a_scale_without_room_does_not_undo_the_roll_out_beside_it():
    world = World(0, nodes=3, replicas=2)
    update, scale = world.update(), world.ask(replicas=5)
    world.settle()
    assert world.spec.target == (2, 2)
    assert (world.concluded[update.id].error, world.concluded[scale.id].error.message) == (None, "failed")


def test_an_edit_is_made_once_and_only_on_the_settings_that_it_was_made_from():
    world = World(0, nodes=2, replicas=1)
    world.update()
    world.settle()
    back = Edit(id="back", rollback=True)
    assert world.steering.change(back) == world.steering.change(back) and world.spec.target.revision == 1
    assert world.update(base=world.spec.generation - 1) is None
    with pytest.raises(ConfigError, match="past the 131,072 ranks"):
        world.ask(replicas=10**9)


def demand(requests, cache_use=(), running=None):
    return Demand(requests, requests if running is None else running, 10, cache_use)


def test_demand_goes_by_requests_or_cache_whichever_is_fuller():
    assert [demand(count).replicas() for count in (0, 1, 8, 9, 40)] == [0, 1, 1, 2, 5]
    assert [demand(4, [use]).replicas() for use in (0.8, 0.81)] == [1, 2]
    assert demand(6, [1.0], running=2).replicas() == 4 and demand(1, [1.0]).replicas() == 1


@pytest.mark.parametrize("seed", range(30))
def test_the_autoscaler_is_quick_up_and_slow_down(seed):
    rng, autoscaler, replicas, needs = random.Random(seed), Autoscaler(), 1, [1]
    settings = ScalingSettings(min_replicas=seed % 2, max_replicas=4, scale_down_delay=20)
    for load in [load for _ in range(30) for load in [rng.choice([0, 0, 5, 20, 90])] * rng.choice([1, 5, 30])]:
        needs.append(settings.bounded(demand(load).replicas()))
        before, replicas = replicas, autoscaler.decide(settings, replicas, demand(load), len(needs))
        assert replicas >= min(needs[-1 - UP_AFTER_S :]) and replicas >= min(1, load)
        assert replicas <= max(needs[-21:])
        if replicas > before > 0:
            assert min(needs[-1 - UP_AFTER_S :]) > before
        if replicas < before:
            assert max(needs[-20:]) < before
