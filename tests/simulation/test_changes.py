"""Variations on the changes and faults that tests/launcher/controller and tests/cluster make with real processes."""

import asyncio

import pytest

from muster.launcher.controller.phases import ReplicaPhase
from muster.protocol.edits import Rollback, Scale
from tests.simulation.nodes import BROKEN, Rank
from tests.simulation.test_policies import scene
from tests.simulation.world import LAUNCHER


def shown(it):
    return sorted((each.revision, each.state) for each in it.controller.status.status().replicas)


@pytest.mark.parametrize(("replicas", "gpus"), [(2, 3), (2, 2), (1, 1)])
@scene(nodes=1, gpus=3)
async def test_new_weights_roll_out_and_back_under_open_requests(it, replicas, gpus):
    del it.world.gpus[gpus:]
    await it.start(dp=replicas)
    (front,) = it.world.fronts
    for change, revision in ((lambda: it.update(new_model=True), 2), (lambda: it.edit(Rollback), 1)):
        front.open(5)
        (request,) = front.requests
        error, fewest = await it.outcome(change())
        assert (error, fewest) == (None, min(replicas, gpus - 1))
        await it.until(lambda: not front.requests, 10, "the request's end")
        assert request.left == 0 and shown(it) == [(revision, "serving")] * replicas


@pytest.mark.parametrize("gpus", [2, 1])
@scene(nodes=1, gpus=2)
async def test_a_revision_that_fails_costs_the_old_rank_only_if_it_needs_its_gpu(it, gpus):
    del it.world.gpus[gpus:]
    await it.start()
    before = it.world.live_ranks
    assert "it is broken" in (await it.outcome(it.update(max_running_requests=BROKEN)))[0]
    assert shown(it) == [(1, "serving")] and (it.world.live_ranks == before) == (gpus == 2)


@scene(nodes=1, gpus=3)
async def test_changes_at_once_end_in_the_last_spec(it, monkeypatch):
    def start_or_hang(rank, start=Rank._start):
        if rank.spec.engine.max_running_requests != 3:
            start(rank)

    monkeypatch.setattr(Rank, "_start", start_or_hang)
    await it.start()
    first = it.update(max_running_requests=3)
    await it.until(lambda: (2, "starting") in shown(it), 5, "the second revision")
    second = it.edit(Scale, replicas=2)
    await it.until(lambda: it.spec.change(second.id), 5, "the scaling")
    assert await it.outcome(it.update(max_running_requests=4)) == (None, 1)
    assert (await it.outcome(second))[0] is None and "a later change replaced it" in (await it.outcome(first))[0]
    assert shown(it) == [(3, "serving")] * 2


@scene(nodes=2, gpus=1)
async def test_a_replica_that_is_given_up_frees_its_gpu_and_is_tried_again_by_a_scale(it):
    await it.start(dp=2, max_restarts=1)
    lost, kept = it.world.live_ranks
    for _ in range(2):
        await it.until(lambda: len(it.serving) == 2, 5, "both replicas")
        next(rank for rank in it.world.live_ranks if rank.gpu == lost.gpu).end(-9)
        await it.comes_to("degraded", 5)
    await it.until(lambda: it.world.reserved == {kept.gpu}, 10, "its GPU to be freed")
    assert shown(it) == [(1, "failed"), (1, "serving")] and kept.is_open
    assert (await it.outcome(it.edit(Scale, replicas=2)))[0] is None
    assert shown(it) == [(1, "serving")] * 2 and it.controller.status.condition == "serving"


@scene(nodes=2)
async def test_a_replica_that_was_given_up_with_its_node_comes_back_with_it(it):
    await it.start(dp=2)
    (kept,) = (rank for rank in it.world.live_ranks if rank.gpu[0] == LAUNCHER)
    reboot = it.crash("n2")
    await it.until(lambda: any("is given up" in line for line in it.world.log), 60, "the end of its patience")
    await it.comes_to("degraded", 1)
    reboot()
    await it.until(lambda: len(it.serving) == 2, 15, "the replica")
    assert kept.is_open


@scene(nodes=1, gpus=3)
async def test_replicas_follow_the_load_down_to_none_and_up_to_their_limit(it):
    await it.start(min_replicas=0, max_replicas=2, scale_down_delay=1, max_running_requests=2)
    await it.until(lambda: not it.world.live_ranks, 10, "no rank")
    (front,) = it.world.fronts
    for _ in range(8):
        front.open(20)
    await it.until(lambda: len(it.serving) == 2, 15, "two replicas")
    await asyncio.sleep(5)
    assert [each.phase for each in it.controller.state.replicas] == [ReplicaPhase.SERVING] * 2
    assert "not between --min-replicas 0 and --max-replicas 2" in (await it.outcome(it.edit(Scale, replicas=3)))[0]
    await it.until(lambda: not front.requests and not it.world.live_ranks, 40, "no rank")
