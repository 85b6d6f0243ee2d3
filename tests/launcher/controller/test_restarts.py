"""The restart policy, as `reconcile` applies it to one replica whose starts and lives take random times."""

import random

import pytest

from muster.configs.settings import Settings
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.reconcile import Observed, Order, ReplicaView, reconcile
from muster.launcher.controller.restarts import LASTING_S, back_off_s, is_spent, refunded, with_life
from muster.launcher.controller.state import FailedAttempt, ReplicaState
from muster.launcher.workloads.base import Policy
from muster.protocol.spec import Revision, Spec, Target
from muster.protocol.status import Fault

SPEC = Spec(revisions=(Revision(settings=Settings()),), target=Target().resized(1))
WINDOW_S, TICK_S = 600, 0.5
SEEDS = range(200)


def live_through(lives, policy):
    """`lives` are pairs of the seconds that a start takes and that it serves. Returns the pause before each restart."""
    state, now, pauses = (
        ReplicaState(id=0, revision=1, placement=None, has_served=True, phase=ReplicaPhase.PLACED),
        0.0,
        [],
    )
    for attempt, (start_s, served_s) in enumerate(lives):
        now += start_s + served_s
        state.lives = with_life(state.lives, FailedAttempt(attempt, now, served_s), policy)
        state.fault = Fault(kind="dead", rank=0, node="a", gpu_id=None, phase="serving", detail="", time=now)
        while not (actions := reconcile(SPEC, Observed([ReplicaView(state, policy)]), now)):
            now += TICK_S
            assert now - state.fault.time < 31
        if actions == [Order("give_up", 0)]:
            break
        assert actions == [Order("start", 0)]
        pauses.append(now - state.fault.time)
    return pauses


@pytest.mark.parametrize("longest_start_s", [1, 210, 7200])
def test_short_lives_get_the_same_budget_however_long_a_start_takes(longest_start_s):
    for rng in map(random.Random, SEEDS):
        policy = Policy(rng.randrange(12), WINDOW_S)
        start_s = rng.uniform(longest_start_s / 2, longest_start_s)
        lives = [(start_s, rng.choice([0, rng.uniform(0, LASTING_S)])) for _ in range(50)]
        assert len(live_through(lives, policy)) == policy.restarts


def test_faults_that_are_far_apart_never_end_a_replica_and_cost_no_pause():
    for rng in map(random.Random, SEEDS):
        policy = Policy(rng.randrange(1, 9), WINDOW_S)
        lives = [(1, max(LASTING_S, WINDOW_S / policy.restarts) + rng.expovariate(0.1)) for _ in range(40)]
        assert live_through(lives, policy) == [0] * 40


def test_lasting_lives_are_given_up_once_too_many_end_within_the_window():
    for rng in map(random.Random, SEEDS):
        policy = Policy(rng.randrange(1, 9), WINDOW_S)
        calm = [(1, 2 * WINDOW_S)] * rng.randrange(1, 20)
        stormy = [(0, rng.uniform(LASTING_S, WINDOW_S / policy.restarts - 1)) for _ in range(20)]
        assert len(live_through(calm + stormy, policy)) == len(calm) - 1 + policy.restarts


def test_the_pause_doubles_up_to_30_s_and_one_sound_start_resets_it():
    lives = [(3, 0)] * 8 + [(3, 5), (3, 0)]
    assert live_through(lives, Policy(20, WINDOW_S)) == [0.5, 1, 2, 4, 8, 16, 30, 30, 0, 0.5]
    assert live_through(lives, Policy(20, backs_off=False)) == [0] * 10


def test_the_lives_that_are_kept_decide_as_all_would_and_refunded_ones_count_for_nothing():
    verdicts = set()
    for rng in map(random.Random, SEEDS):
        policy, now, kept, own = Policy(rng.randrange(1, 6), WINDOW_S), 0.0, [], []
        for attempt in range(0, 300, 3):
            poisoned = rng.random() < 0.3
            for number in range(attempt, attempt + (3 if poisoned else 1)):
                now += rng.expovariate(0.02) + (served_s := rng.choice([0, 0, 5, 100, 1000]))
                kept = with_life(kept, life := FailedAttempt(number, now, served_s), policy)
                if not poisoned:
                    own.append(life)
            kept = refunded(kept, range(attempt, attempt + 3 * poisoned))
            assert len(kept) <= policy.restarts + 8
            verdicts.add(spent := is_spent(own, policy))
            assert is_spent(kept, policy) == spent
            assert spent or back_off_s(kept, policy) == back_off_s(own, policy)
    assert verdicts == {True, False}
