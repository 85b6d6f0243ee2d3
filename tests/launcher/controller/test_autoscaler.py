import random

import pytest

from muster.configs.scaling import ScalingSettings
from muster.launcher.controller.autoscaler import UP_AFTER_S, Autoscaler, Demand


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
