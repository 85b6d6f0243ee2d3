"""What the real controller does in one situation at a time, on the simulation's clock."""

import asyncio
import functools
import inspect

import pytest

from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.registry.ledger import Ledger
from muster.protocol.directives import CheckFolder
from muster.protocol.edits import Drain, Maintain, Rollback, Scale, Update, Upgrade
from muster.version import __version__
from tests.simulation.nodes import BROKEN
from tests.simulation.schedules import Operator, logged
from tests.simulation.world import LAUNCHER, World


class Scene(Operator):
    @property
    def controller(self):
        return self.world.running[-1].controller

    @property
    def serving(self):
        replicas = self.controller.state.replicas
        return [each for each in replicas if each.phase is ReplicaPhase.SERVING and each.leaving_since is None]

    async def outcome(self, edit):
        """Its error's message, and the fewest replicas that served meanwhile."""
        fewest, deadline = len(self.serving), self.world.loop.now + 300
        while edit.id not in self.told:
            assert self.world.loop.now < deadline
            await asyncio.sleep(0.05)
            fewest = min(fewest, len(self.serving)) if self.world.running else fewest
        return (error := self.told[edit.id]) and error.message, fewest

    async def comes_to(self, condition, within_s):
        await self.until(
            lambda: self.world.running and self.controller.status.condition == condition, within_s, condition
        )
        return self.controller.status.detail()


def scene(*, nodes, gpus=1):
    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            world = World(0, nodes=nodes, gpus=gpus)
            with logged(world, test.__name__):
                world.loop.run(test(Scene(world), **arguments))

        signature = inspect.signature(test)
        run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return run

    return decorate


@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.parametrize("is_broken", [False, True])
@scene(nodes=1, gpus=4)
async def test_a_roll_out_keeps_all_replicas_if_a_gpu_is_spare_and_else_all_but_one(it, replicas, spare, is_broken):
    del it.world.gpus[replicas + spare :]
    await it.start(dp=replicas)
    error, fewest = await it.outcome(it.update(max_running_requests=BROKEN if is_broken else 5))
    assert (error is not None, fewest) == (is_broken, replicas - 1 + spare)
    assert [each.revision for each in it.serving] == [1 if is_broken else 2] * replicas
    assert it.spec.previous == (None if is_broken else 1)
    assert not any("another starts" in line for line in it.world.log)


@pytest.mark.parametrize("replicas", [1, 2, 3])
@scene(nodes=3)
async def test_a_drain_never_costs_a_replica(it, replicas):
    await it.start(dp=replicas)
    (node,) = it.serving[0].placement.sites
    await it.outcome(it.edit(Drain, node=node, drained=True))
    for _ in range(400):
        assert len(it.serving) >= replicas
        await asyncio.sleep(0.05)
    assert [node in each.placement.sites for each in it.serving].count(True) == (replicas == 3)


@scene(nodes=1)
async def test_a_drain_outlives_a_private_ray(it):
    await it.start()
    await it.outcome(it.edit(Drain, node=LAUNCHER, drained=True))
    it.kill_controller()
    it.world.marks.clear()
    it.world.head_id = "the next"
    await asyncio.sleep(5)
    assert it.controller.status.status().drained == (LAUNCHER,)


@scene(nodes=1)
async def test_asleep_no_replica_counts_as_serving(it):
    await it.start()
    await asyncio.sleep(6)
    await it.outcome(it.edit(Maintain, weights="host", cache=False))
    await asyncio.sleep(6)
    history = it.controller.status.status().history
    assert (history[0].replicas, history[-1].replicas) == (1, 0)


@scene(nodes=2)
async def test_after_a_takeover_the_ranks_on_the_cut_node_do_not_show_as_serving(it):
    await it.start(dp=2)
    it.cut(LAUNCHER)
    await it.until(lambda: it.world.running[-1].hostname != LAUNCHER, 30, "a takeover")
    await asyncio.sleep(2)
    assert {rank.node: rank.state for rank in it.controller.status.status().ranks} == {
        "n1": "unreachable",
        "n2": "serving",
    }


@scene(nodes=1, gpus=2)
async def test_a_replica_that_was_given_up_shows_no_process_and_no_cache_and_keeps_its_number(it):
    await it.start(dp=2, max_restarts=0)
    await it.outcome(it.update(max_running_requests=5))
    it.world.live_ranks[0].end(-9)
    await it.comes_to("degraded", 5)
    await asyncio.sleep(1)
    status = it.controller.status.status()
    assert [(each.id, each.state, each.kv_tokens) for each in status.replicas] == [
        (2, "failed", 0),
        (3, "serving", 4096),
    ]
    assert [(rank.replica, rank.pid is None, rank.memory_bytes is None) for rank in status.ranks] == [
        (2, True, True),
        (3, False, False),
    ]
    assert status.events[-1].message.startswith("Replica 2 is given up")


@scene(nodes=3)
async def test_a_scale_without_room_does_not_undo_the_roll_out_beside_it(it):
    await it.start(dp=2)
    update, scale = it.update(max_running_requests=5), it.edit(Scale, replicas=5)
    assert (await it.outcome(update))[0] is None and "no room" in (await it.outcome(scale))[0]
    assert (it.spec.target.revision, it.spec.target.replicas) == (2, 2)


@scene(nodes=1, gpus=2)
async def test_an_edit_is_made_once_and_only_on_the_settings_that_it_was_made_from(it):
    await it.start()
    await it.outcome(it.update(max_running_requests=5))
    await it.outcome(back := it.edit(Rollback))
    assert it.controller.editor.offer(back).change.concluded and it.spec.target.revision == 1
    late = Update(settings=it.spec.wanted.settings, content=it.spec.wanted.content, base=it.spec.generation - 1)
    it.controller.editor.offer(late)
    await asyncio.sleep(2)
    assert it.controller.editor.offer(late).is_outdated
    assert "past the 131,072 ranks" in (await it.outcome(it.edit(Scale, replicas=10**9)))[0]


@scene(nodes=1, gpus=2)
async def test_a_command_waits_for_a_maintenance_as_a_route_does(it):
    await it.start()
    it.world.fronts[0].open(2)
    weights = it.edit(Maintain, weight_op=CheckFolder(it.world.new_folder()))
    await it.until(lambda: it.spec.maintenance, 5, "the maintenance")
    assert (await it.outcome(it.edit(Scale, replicas=2)))[0] is None is it.told[weights.id]


@scene(nodes=1, gpus=2)
async def test_on_a_full_disk_an_update_is_refused_and_a_rank_is_still_restarted(it):
    await it.start()
    free = it.fill_disk()
    assert "No space left on device on n1" in (await it.outcome(it.update(new_model=True)))[0]
    it.kill_rank()
    await asyncio.sleep(5)
    assert len(it.serving) == 1 and "cannot be written" in await it.comes_to("degraded", 1)
    free()
    await it.comes_to("serving", 3)
    it.kill_controller()
    await it.settle()
    assert it.spec.target.revision == 1


@scene(nodes=2)
async def test_new_weights_serve_after_the_controller_is_cut_off_as_it_says_so(it):
    await it.start(dp=2)
    edit = it.edit(Maintain, weight_op=CheckFolder(folder := it.world.new_folder()))
    assert (await it.outcome(edit))[0] is None
    it.cut(LAUNCHER)
    await it.until(lambda: it.world.running[-1].hostname != LAUNCHER, 30, "a takeover")
    await asyncio.sleep(30)
    front = next(each for each in it.world.fronts if each.is_alive and each.agent.node != LAUNCHER)
    front.open(2)
    await it.until(lambda: not front.requests, 5, "an answer")
    assert set(it.world.contents.values()) == {it.world.folders[folder]}


@scene(nodes=2)
async def test_a_controller_that_is_cut_off_refuses_new_weights(it):
    await it.start(dp=2)
    heal = it.cut(LAUNCHER)
    error, _ = await it.outcome(it.edit(Maintain, weight_op=CheckFolder(it.world.new_folder())))
    assert error == "the record cannot be written: Ray's head does not answer"
    heal()
    await it.settle()
    assert {rank.held.version for rank in it.world.live_ranks} == {0}


@pytest.mark.parametrize("is_asleep", [False, True])
@scene(nodes=1)
async def test_with_no_rank_to_check_it_a_missing_folder_is_refused_and_a_sound_one_is_taken(it, is_asleep):
    await it.start(**{} if is_asleep else {"min_replicas": 0, "max_replicas": 1, "scale_down_delay": 1})
    if is_asleep:
        await it.outcome(it.edit(Maintain, weights="host", cache=False))
        it.kill_rank()
    await asyncio.sleep(5)
    assert not it.world.live_ranks
    missing = it.edit(Maintain, weight_op=CheckFolder("/missing"))
    await it.outcome(missing)
    assert it.told[missing.id].kind == "ModelError"
    assert (await it.outcome(it.edit(Maintain, weight_op=CheckFolder(folder := it.world.new_folder()))))[0] is None
    await it.outcome(it.edit(Maintain, weights="device", cache=True))
    it.world.fronts[0].open(2)
    await it.until(lambda: it.world.contents, 10, "a token")
    assert set(it.world.contents.values()) == {it.world.folders[folder]}


@scene(nodes=2)
async def test_a_replica_that_loses_its_node_before_any_fault_is_given_up_in_time(it):
    it.world.gpus = [("n2", "0")]
    await it.start()
    it.crash("n2")
    await it.until(lambda: it.controller.state.replicas[0].shortfall, 15, "a search for other hardware")
    it.controller.state.replicas[0].fault = None
    await it.until(lambda: any("is given up" in line for line in it.world.log), 31, "the end of its patience")


@pytest.mark.parametrize("first", ["watchdog", "all"])
@scene(nodes=3)
async def test_a_node_that_goes_down_costs_one_restart_whichever_of_its_processes_dies_first(it, first):
    await it.start(dp=2)
    node = next(node for each in it.serving for node in each.placement.sites if node != LAUNCHER)
    if first == "watchdog":
        it.world.dying.add(node)
        next(each for each in it.world.agents.values() if each.key == node).die()
        await it.until(lambda: any("watchdog" in line for line in it.world.log), 10, "the watchdog to be missed")
    it.crash(node)
    await asyncio.sleep(25)
    assert len(it.serving) == 2 and it.controller.state.restarts == 1


@scene(nodes=1, gpus=2)
async def test_a_setting_of_the_fronts_replaces_them_alone_and_the_old_one_finishes_its_requests(it):
    await it.start()
    (old,), ranks = it.world.fronts, it.world.live_ranks
    old.open(12)
    assert (await it.outcome(it.update(max_body_bytes=1000)))[0] is None
    assert old.is_alive and old.requests and it.world.fronts[-1] is not old
    await it.until(lambda: not old.is_alive, 15, "the old front's end")
    await it.settle()
    assert (old.report.exit.status, it.world.live_ranks, it.spec.target.revision) == (0, ranks, 1)


@scene(nodes=2)
async def test_without_hardware_it_is_pending_takes_edits_and_serves_again(it):
    it.world.gpus = [("n2", "0")]
    await it.start()
    reboot = it.crash("n2")
    assert "node n2" in await it.comes_to("pending", 15)
    await asyncio.sleep(600)
    assert (await it.comes_to("pending", 1)).startswith("waiting for hardware") and not it.world.reserved
    assert it.world.fronts[0].is_alive and it.world.fronts[0].table.hold_s == 60 and it.world.asked_for_gpus
    assert (await it.outcome(it.update(max_queued_requests=5)))[0] is None
    assert "no room" in (await it.outcome(it.edit(Scale, replicas=2)))[0]
    it.kill_controller()
    await asyncio.sleep(5)
    await it.comes_to("pending", 10)
    reboot()
    await it.comes_to("serving", 15)
    assert it.spec.wanted.settings.server.max_queued_requests == 5


@scene(nodes=1)
async def test_after_repeated_crashes_it_backs_off_and_tries_again(it):
    await it.start()
    folder = it.spec.wanted.content.source.folder
    content, it.world.folders[folder] = it.world.folders[folder], None
    next(iter(it.world.agents.values())).shards.clear()
    it.kill_rank()
    assert "the next try, 30 s after" in await it.comes_to("pending", 15)
    await asyncio.sleep(3000)
    pauses = [int(line.partition("starts in ")[2].split()[0]) for line in it.world.log if "is given up" in line]
    assert pauses[:7] == [30, 60, 120, 240, 480, 600, 600]
    it.world.folders[folder] = content
    await it.comes_to("serving", 610)


@scene(nodes=3)
async def test_an_upgrade_needs_every_node_and_then_moves_all_with_no_replica_less(it):
    await it.start(dp=2)
    it.world.installed |= dict.fromkeys(it.world.nodes, "9")
    await asyncio.sleep(2)
    assert f"n0 has {__version__}" in (await it.outcome(it.edit(Upgrade, version="9")))[0]
    it.world.installed["n0"] = "9"  # which its agent has yet to report
    assert await it.outcome(it.edit(Upgrade, version="9")) == (None, 2)
    await it.settle()
    everything = [*it.world.running, *it.world.agents.values(), *it.world.fronts, *it.world.live_ranks]
    assert {each.version for each in everything if each.is_alive} == {"9"} and it.controller.state.restarts == 0


@scene(nodes=2)
async def test_an_upgrade_fails_in_time_where_an_agent_cannot_become_the_new_version(it):
    await it.start()
    it.world.installed = dict.fromkeys(it.world.installed, "broken")
    await asyncio.sleep(2)
    error, fewest = await it.outcome(it.edit(Upgrade, version="broken"))
    assert "muster broken does not start on" in error and fewest == 1


@scene(nodes=2)
async def test_a_term_that_was_claimed_and_never_held_is_taken_over(it):
    await it.start(dp=1)
    ranks = it.world.live_ranks
    assert Ledger(it.world.running[0], it.world.id).claim(1)
    await it.until(lambda: it.world.running and it.controller.state.term == 2, 90, "a successor")
    await it.settle()
    assert it.world.live_ranks == ranks


@scene(nodes=1)
async def test_a_record_that_is_lost_with_its_controller_on_a_full_disk_is_put_back_when_there_is_room(it):
    await it.start(dp=1)
    await asyncio.sleep(3)
    ranks = it.world.live_ranks
    it.lose_record()
    it.cause(it.fill_disk, 20)
    it.kill_controller()
    await it.settle()
    assert it.world.live_ranks == ranks


@scene(nodes=2)
async def test_an_upgrade_and_an_update_do_not_overlap(it):
    await it.start()
    it.world.installed = dict.fromkeys(it.world.installed, "9")
    await asyncio.sleep(2)
    update = it.update(max_running_requests=5)
    await it.until(lambda: it.spec.is_rolling, 5, "the roll-out")
    assert "it is rolling out revision 2" in (await it.outcome(it.edit(Upgrade, version="9")))[0]
    assert (await it.outcome(update))[0] is None
    upgrade = it.edit(Upgrade, version="9")
    await it.until(lambda: it.spec.is_rolling, 5, "the upgrade")
    assert "it is upgrading to muster 9" in (await it.outcome(it.update(max_running_requests=6)))[0]
    assert (await it.outcome(upgrade))[0] is None
