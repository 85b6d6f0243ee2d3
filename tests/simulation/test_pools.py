"""The prefill pool and the host tiers, under the real controller."""

import asyncio

from msgspec.structs import replace

from muster.launcher.controller.changes import edited
from muster.launcher.controller.host_caches import LINGER_S
from muster.launcher.controller.revisions import successor
from muster.protocol.edits import Drain, Rollback, Scale
from tests.simulation import schedules
from tests.simulation.nodes import BROKEN
from tests.simulation.test_fleet import sound
from tests.simulation.test_policies import scene


def pools(it):
    """Each serving replica's pool and revision."""
    assert it.spec.wanted.settings.scaling.prefill_replicas == it.spec.target.prefill_replicas
    return sorted((each.pool, each.revision) for each in it.serving)


def tiers(it):
    return {node: link.cache for node, link in it.controller.agents.links.items() if link.cache}


@scene(nodes=3, gpus=2)
async def test_each_pool_scales_and_rolls_out(it):
    await it.start(prefill_replicas=1)
    assert pools(it) == [("main", 1), ("prefill", 1)]
    assert (await it.outcome(it.edit(Scale, replicas=2)))[0] is None
    assert (await it.outcome(it.update(max_running_requests=5))) == (None, 3)
    assert pools(it) == [("main", 2), ("main", 2), ("prefill", 2)]
    assert it.controller.status.change() is None
    assert (await it.outcome(it.update(prefill_replicas=0)))[0] is None
    assert (await it.outcome(it.edit(Rollback)))[0] is None
    assert pools(it) == [("main", 1), ("main", 1)]


@scene(nodes=2)
async def test_a_prefill_pool_that_does_not_fit_or_start_is_undone(it):
    await it.start()
    assert "no room" in (await it.outcome(it.update(prefill_replicas=2)))[0]
    assert pools(it) == [("main", 1)]
    assert (await it.outcome(it.update(prefill_replicas=1, max_running_requests=BROKEN)))[0]
    assert pools(it) == [("main", 1)]
    assert (await it.outcome(it.update(prefill_replicas=1))) == (None, 1)
    assert pools(it) == [("main", 1), ("prefill", 1)]


@scene(nodes=2)
async def test_a_rollback_that_changes_no_setting_still_tells_what_it_changes(it):
    await it.start()
    first = it.spec.wanted
    spec = replace(it.spec, revisions=(first, replace(first, number=2)), previous=2)
    assert edited(spec, Rollback(id="back"), on_gpus=False).changes[-1].details == ("revision: 1 -> 2",)


@scene(nodes=2)
async def test_the_first_prefill_replica_rolls_the_others_out_only_if_they_have_no_tier(it):
    await it.start()
    before = it.spec.wanted
    assert (await it.outcome(it.update(prefill_replicas=1)))[0] is None
    assert pools(it) == [("main", 1), ("prefill", 1)] and len(tiers(it)) == 2
    assert successor(before, it.spec.wanted.settings, before.content, 2, on_gpus=False).number == 2
    assert it.controller.journal.events[-1].message == "Revision 1 serves with 1 replica and 1 prefill replica"


@scene(nodes=3)
async def test_a_drained_prefill_replica_moves_and_its_node_keeps_its_tier_for_a_while(it):
    await it.start(prefill_replicas=1)
    (node,) = it.serving[1].placement.sites
    await it.outcome(it.edit(Drain, node=node, drained=True))
    await asyncio.sleep(60)
    assert pools(it) == [("main", 1), ("prefill", 1)] and node not in it.controller.replicas.nodes
    assert len(tiers(it)) == 3 and node in it.controller.fronts.table.tiers
    await asyncio.sleep(LINGER_S)
    assert len(tiers(it)) == 2 and node not in it.controller.fronts.table.tiers


@scene(nodes=2)
async def test_evidence_against_a_gpu_empties_every_tier_and_a_plain_crash_none(it):
    await it.start(dp=2)
    before = tiers(it)
    it.world.live_ranks[0].end(-9)
    await asyncio.sleep(20)
    assert tiers(it) == before and len(before) == 2
    it.controller.state.gpu_evidence["n2"] = {"0": 1}
    await asyncio.sleep(2)
    assert all(tiers(it)[node].generation != before[node].generation for node in before)


@scene(nodes=2)
async def test_a_gpu_that_is_retired_empties_every_tier_at_once_and_again_when_its_replica_has_gone(it):
    await it.start(dp=2)
    generations = [tiers(it)["n2"].generation]
    sound(it.world, "xid_hardware", "n1", "0")
    await asyncio.sleep(5)
    generations.append(tiers(it)["n2"].generation)
    await it.outcome(it.edit(Scale, replicas=1))
    await asyncio.sleep(5)
    assert len({*generations, tiers(it)["n2"].generation}) == 3


class PoolOperator(schedules.Operator):
    async def start(self, dp, **settings):
        count = self.random.choice([0, 1]) if dp < len(self.world.gpus) else 0
        await super().start(dp=dp, prefill_replicas=count, **settings)

    def random_edit(self):
        if self.world.running and self.random.random() < 0.35:
            more = self.random.choice([{}, {}, {"max_running_requests": len(self.edits) + 1}])
            self.update(prefill_replicas=self.random.choice([0, 1, 1, 2]), **more)
        else:
            super().random_edit()


def test_the_rules_hold_with_two_pools(monkeypatch):
    monkeypatch.setattr(schedules, "Operator", PoolOperator)
    for seed in range(60):
        schedules.run(seed)
