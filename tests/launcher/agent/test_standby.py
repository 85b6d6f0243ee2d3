"""When an agent starts a controller, on a clock that the test turns."""

import itertools
import random
from dataclasses import dataclass

import pytest

from muster.launcher.agent.standby import TAKEOVER_S, Standby
from muster.protocol.agents import ANOTHER_IS_IN_CHARGE, DEPLOYMENT_IS_OVER

TICK_S = 0.5
SEEDS = range(50)
CRASHED, KILLED = 1, -9


@dataclass
class Node:
    """An agent's side of it, with a controller that does as the test says."""

    first: bool = False
    jitter_s: float = 0.0
    present: bool = False
    status: int | None = None
    activity: str | None = None
    now: float = 1000.0

    def __post_init__(self):
        self.standby = Standby(self.now, first=self.first, jitter_s=self.jitter_s)

    def wait(self, seconds, *, hearing=False):
        """The first decision within that time, and how long it took."""
        began = self.now
        while True:
            if hearing:
                self.standby.hear(self.now)
            decision = self.standby.decide(self.now, present=self.present, status=self.status, activity=self.activity)
            if decision == "start":
                self.present, self.status, self.activity = True, None, None
            if decision or self.now - began >= seconds:
                return decision, self.now - began
            self.now += TICK_S


def in_charge():
    node = Node(first=True, jitter_s=0.7)
    assert node.wait(0) == ("start", 0)
    return node


def test_a_node_takes_over_after_a_long_silence_and_never_while_it_hears_another():
    for rng in map(random.Random, SEEDS):
        node = Node(jitter_s=rng.random())
        for _ in range(5):
            for _ in range(rng.randrange(1, 10)):
                assert node.wait(rng.uniform(0, 3), hearing=True)[0] is None
                assert node.wait(rng.uniform(0, TAKEOVER_S - TICK_S))[0] is None
            node.standby.hear(node.now)
            decision, waited_s = node.wait(100)
            assert decision == "start" and 0 <= waited_s - TAKEOVER_S - node.jitter_s <= TICK_S
            node.status = ANOTHER_IS_IN_CHARGE


def test_a_controller_that_worked_is_back_at_once_however_often_it_is_killed():
    for rng in map(random.Random, SEEDS):
        node = in_charge()
        for _ in range(20):
            assert node.wait(rng.uniform(TICK_S, 90), hearing=True)[0] is None
            node.status = KILLED
            assert node.wait(100) == ("start", 0)


@pytest.mark.parametrize("status", [CRASHED, KILLED, ANOTHER_IS_IN_CHARGE])
def test_one_that_cannot_start_is_tried_for_ever_and_ever_more_slowly_until_one_works(status):
    for rng in map(random.Random, SEEDS):
        node, starts = in_charge(), []
        for _ in range(20):
            assert node.wait(rng.uniform(0, 1))[0] is None
            node.status = status
            assert node.wait(30)[0] == "start"
            starts.append(node.now)
        gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
        assert gaps[0] <= 1 and gaps[6:] == [30] * 13
        for lives_s in (30, 1):
            assert node.wait(lives_s, hearing=True)[0] is None
            node.status = KILLED
            assert node.wait(100) == ("start", 0)


def test_one_that_crashes_soon_after_it_was_heard_is_slowed_too():
    node = in_charge()
    for _ in range(10):
        node.wait(2, hearing=True)
        node.status = CRASHED
        decision, waited_s = node.wait(30)
    assert (decision, waited_s) == ("start", 28)


def test_only_one_that_is_stopped_or_long_silent_is_killed():
    for rng in map(random.Random, SEEDS):
        node = in_charge()
        for _ in range(10):
            node.activity = rng.choice([None, "busy", "idle"])
            assert node.wait(rng.uniform(0, 59))[0] is None
            node.standby.hear(node.now)
        assert node.wait(100) == ("kill", 60 + TICK_S)
        node.activity = "stopped"
        assert node.wait(100, hearing=True) == ("kill", 0)


def test_the_node_ends_when_its_controller_finds_the_deployment_over():
    node = in_charge()
    node.status = DEPLOYMENT_IS_OVER
    assert node.wait(100, hearing=True) == ("end", 0)
