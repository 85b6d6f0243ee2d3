"""What the real controller does about failing hardware."""

import asyncio
import signal
from unittest import mock

import pytest

from muster.cluster.history import clearing, open_incidents
from muster.diagnostics.health.signals import SIGNALS
from muster.errors import ClusterError
from muster.protocol.edits import Drain, Scale
from muster.protocol.health import Alarm, Incident, NodeWatch, WatchedGpu
from tests.simulation.nodes import uuid_of
from tests.simulation.test_policies import scene
from tests.simulation.test_runs import play  # noqa: F401


def sound(world, name, node, device=None):
    gpus = tuple(WatchedGpu(int(gpu[1]), uuid_of(gpu)) for gpu in world.gpus if gpu[0] == node)
    alarm = Alarm(name, "is ill", world.clock.time(), device and int(device))
    world.watches[node] = NodeWatch(gpus, (*world.watches.get(node, NodeWatch()).alarms, alarm))


def in_use(it):
    return {rank.gpu for rank in it.world.live_ranks}


async def fewest_serving(it, seconds):
    fewest = len(it.serving)
    for _ in range(20 * seconds):
        await asyncio.sleep(0.05)
        fewest = min(fewest, len(it.serving))
    return fewest


@pytest.mark.parametrize("name", [name for name in SIGNALS if not name.startswith("port_")])
@scene(nodes=2, gpus=2)
async def test_a_replica_leaves_a_gpu_for_the_signals_that_retire_it_and_first_has_a_successor(it, name):
    await it.start(dp=2)
    gpu = min(in_use(it))
    sound(it.world, name, *gpu)
    assert await fewest_serving(it, 20) == 2
    assert (gpu not in in_use(it)) == SIGNALS[name].retires and len(in_use(it)) == 2
    assert [(each.uuid, each.signal) for each in it.world.incidents] == [(uuid_of(gpu), name)]
    assert it.world.reserved == {gpu, *in_use(it)} and not it.controller.state.restarts


@scene(nodes=2)
async def test_the_last_replica_serves_on_until_there_is_room_also_under_a_new_controller(it):
    it.world.others = {("n2", "0")}
    await it.start()
    sound(it.world, "xid_hardware", "n1", "0")
    assert await fewest_serving(it, 60) == 1
    assert it.controller.status.change().startswith("Moving off n1:0: no room")
    assert "retired: n1:0" in (await it.outcome(it.update(max_running_requests=5)))[0]
    before = it.world.live_ranks
    it.kill_controller()
    await asyncio.sleep(30)
    assert it.world.live_ranks == before and len(it.world.incidents) == 1
    it.world.others.clear()
    await it.until(lambda: in_use(it) == {("n2", "0")}, 30, "the move")


@scene(nodes=2, gpus=8)
async def test_a_storm_trips_the_breaker_and_clearing_closes_it(it):
    await it.start(dp=8)
    before = in_use(it)
    for gpu in before:
        sound(it.world, "slowdown", *gpu)
    assert await fewest_serving(it, 60) == 8
    assert len(in_use(it) & before) == 4 and any("The breaker is open" in line for line in it.world.log)
    assert [each.state for each in it.controller.status.status().unwell] == ["retired"] * 4 + ["suspect"] * 4
    history = it.world.incidents
    history += clearing(history, open_incidents(history), "was cleared", it.world.clock.time())
    await asyncio.sleep(30)
    assert it.world.reserved == in_use(it) and not it.controller.status.status().unwell
    assert (await it.outcome(it.edit(Scale, replicas=16)))[0] is None


@pytest.mark.parametrize(("dp", "uses_it"), [(3, False), (4, True)])
@scene(nodes=2, gpus=2)
async def test_a_later_launch_avoids_a_retired_gpu_unless_it_cannot_fit_without(it, dp, uses_it):
    gpu = ("n2", "1")
    it.world.incidents.append(
        Incident(time=0, node="n2", gpu="7", uuid=uuid_of(gpu), signal="ecc", detail="", retires=True)
    )
    sound(it.world, "xid_program", *gpu)
    await it.start(dp=dp)
    assert await fewest_serving(it, 30) == dp and (gpu in in_use(it)) == uses_it
    assert any("it uses them" in line for line in it.world.log) == uses_it
    if not uses_it:
        assert "no room" in (await it.outcome(it.edit(Scale, replicas=4)))[0]
        await it.outcome(it.edit(Drain, node="n2", drained=False))
        assert (await it.outcome(it.edit(Scale, replicas=4)))[0] is None


@scene(nodes=3)
async def test_what_is_seen_while_the_head_is_down_is_remembered_and_acted_on_when_it_is_back(it):
    await it.start()
    (gpu,) = in_use(it)
    it.world.is_head_down = True
    sound(it.world, "lost", *gpu)
    await asyncio.sleep(40)
    it.world.is_head_down = False
    await it.until(lambda: gpu not in in_use(it), 60, "the move")
    assert len(it.world.incidents) == 1


@scene(nodes=2)
async def test_what_could_not_be_written_yet_is_remembered_at_the_stop(it):
    await it.start()
    with mock.patch.object(type(it.controller.context.hosting), "remember", side_effect=ClusterError("no answer")):
        sound(it.world, "xid_program", *min(in_use(it)))
        await it.until(lambda: any("cannot be written" in line for line in it.world.log), 10, "the attempt")
    await it.stop()
    assert [each.signal for each in it.world.incidents] == ["xid_program"]


@scene(nodes=2)
async def test_a_failing_port_does_not_move_a_replica_that_has_one_node(it):
    await it.start()
    before = in_use(it)
    for node in it.world.nodes:
        sound(it.world, "port_failing", node)
    await asyncio.sleep(30)
    assert in_use(it) == before and (await it.outcome(it.edit(Scale, replicas=2)))[0] is None


@pytest.mark.parametrize(("name", "device"), [("recovery", "0"), ("port_failing", None)])
def test_a_run_is_warned_and_goes_on_elsewhere_at_no_cost(play, name, device):  # noqa: F811
    async def script(it):
        await it.begin(2)
        before, node = it.world.live_ranks, it.nodes[0]
        sound(it.world, name, node, device)
        await it.runs_with(2, 30, without=node)
        assert [rank.signals for rank in before] == [[signal.SIGUSR1]] * 2 and it.status.restarts == 0

    play(script, nodes=3)


@pytest.mark.parametrize("nodes", [2, 3])
def test_a_run_that_crashes_on_a_retired_gpu_starts_elsewhere_or_else_where_it_was(play, nodes):  # noqa: F811
    async def script(it):
        await it.begin(2, max_restarts=1)
        it.world.others = set(it.world.gpus) - in_use(it)
        rank = it.world.live_ranks[0]
        sound(it.world, "ecc", *rank.gpu)
        await asyncio.sleep(5)
        it.world.others = set()
        rank.end(1)
        await it.until(lambda: it.status.restarts == 1, 30, "the restart")
        await it.runs_with(2, 5)
        assert (rank.gpu in in_use(it)) == (nodes == 2) and len(it.world.ranks) == 4

    play(script, nodes=nodes)
