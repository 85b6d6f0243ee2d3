"""What the real controller does with a detached run, whose ranks are simulated."""

import asyncio
import signal

import msgspec
import pytest

from muster.protocol.edits import Drain
from tests.simulation.schedules import logged
from tests.simulation.test_policies import Scene
from tests.simulation.world import LAUNCHER, World


class Run(Scene):
    async def begin(self, dp, *, min_dp=None, max_restarts=0):
        world = self.world
        world.launch_run(world.logs, dp=dp, min_dp=min_dp, max_restarts=max_restarts)
        await self.until(lambda: world.live_ranks and self.controller.state.has_served, 30, "a start")

    @property
    def nodes(self):
        return sorted(rank.agent.node for rank in self.world.live_ranks)

    @property
    def status(self):
        return self.controller.status.status()

    async def runs_with(self, ranks, within_s, *, without=None):
        def does():
            sizes = [int(rank.variables["WORLD_SIZE"]) for rank in self.world.live_ranks if not rank.signals]
            is_whole = sizes == [ranks] * ranks and len(self.nodes) == ranks and without not in self.nodes
            return is_whole and self.world.running and self.serving

        await self.until(does, within_s, lambda: f"{ranks} ranks; there are {self.nodes}")

    async def final(self):
        await self.until(lambda: self.world.last_record, 120, "its end")
        assert not self.world.live_ranks and not self.world.reserved
        return self.world.last_record.final


@pytest.fixture
def play(request, tmp_path):
    def play(script, *, nodes, gpus=1, seed=0):
        world = World(seed, nodes=nodes, gpus=gpus)
        world.logs = tmp_path
        with logged(world, request.node.name):
            world.loop.run(script(Run(world)))

    return play


@pytest.mark.parametrize("node", ["n1", "n3"], ids=["with the controller", "another"])
def test_it_goes_on_without_a_lost_node_and_grows_when_that_returns(play, node):
    async def script(it):
        await it.begin(6, min_dp=2)
        reboot = it.crash(node)
        await it.runs_with(4, 90, without=node)
        await asyncio.sleep(60)
        assert (it.status.state, it.status.detail) == ("degraded", "it runs with --dp 4 of 6: too few GPUs")
        assert it.world.asked_for_gpus
        shrunk = it.world.live_ranks
        assert {rank.variables["MUSTER_RESTART_COUNT"] for rank in shrunk} == {"1"}
        reboot()
        await it.runs_with(6, 30)
        assert [rank.signals for rank in shrunk] == [[signal.SIGUSR1]] * 4
        assert (it.status.state, it.status.restarts, it.status.replicas[0].restarts) == ("serving", 0, 0)

    play(script, nodes=3, gpus=2)


def test_a_node_that_kills_its_ranks_as_it_goes_down_is_lost_all_the_same(play):
    async def script(it):
        await it.begin(2, min_dp=1)
        next(rank for rank in it.world.live_ranks if rank.agent.node == "n2").end(-signal.SIGKILL)
        await asyncio.sleep(0.5)
        it.crash("n2")
        await it.runs_with(1, 60)
        assert it.status.restarts == 0

    play(script, nodes=2)


@pytest.mark.parametrize("free", range(2, 10))
def test_it_begins_with_all_that_is_free_and_takes_the_rest_when_that_is(play, free):
    async def script(it):
        it.world.others = set(it.world.gpus[free:])
        await it.begin(8, min_dp=2)
        await it.runs_with(min(free, 8), 5)
        await asyncio.sleep(5)
        assert it.world.reserved == {rank.gpu for rank in it.world.live_ranks}
        it.world.others.clear()
        await it.runs_with(8, 30)

    play(script, nodes=3, gpus=3)


@pytest.mark.parametrize("min_dp", [None, 3])
def test_with_too_few_nodes_it_is_pending_until_one_returns_with_free_gpus(play, min_dp):
    async def script(it):
        await it.begin(4, min_dp=min_dp)
        reboot = it.crash("n2")
        assert "does not suffice without node n2" in await it.comes_to("pending", 60)
        await asyncio.sleep(400)
        it.kill_controller()
        await asyncio.sleep(120)
        assert it.status.state == "pending" and it.world.asked_for_gpus and not it.world.live_ranks
        it.world.others = {("n2", "0"), ("n2", "1")}  # who were quicker to ask
        reboot()
        await asyncio.sleep(60)
        assert it.status.state == "pending"
        it.world.others.clear()
        await it.runs_with(4, 30)
        assert it.status.restarts == 0

    play(script, nodes=2, gpus=2)


@pytest.mark.parametrize(("nodes", "min_dp", "ranks"), [(3, None, 2), (2, 1, 1)])
def test_a_drain_warns_it_and_costs_no_restart(play, nodes, min_dp, ranks):
    async def script(it):
        await it.begin(2, min_dp=min_dp, max_restarts=1)
        before, node = it.world.live_ranks, it.nodes[-1]
        it.edit(Drain, node=node, drained=True)
        await it.until(lambda: before[0].signals, 5, "the warning")
        it.kill_controller()  # whose successor must not cut the saving short
        await it.runs_with(ranks, 15, without=node)
        assert [rank.signals for rank in before] == [[signal.SIGUSR1]] * 2
        assert it.status.restarts == 0 and not it.status.faults
        it.world.live_ranks[0].end(3)
        await it.until(lambda: it.status.restarts == 1, 10, "the one restart that it is allowed")
        it.edit(Drain, node=node, drained=False)
        await it.runs_with(2, 30)

    play(script, nodes=nodes)


def test_it_is_not_stopped_for_a_drain_until_it_has_somewhere_to_go(play):
    async def script(it):
        it.world.others = {("n3", "0")}
        await it.begin(2)
        before = it.world.live_ranks
        it.edit(Drain, node="n2", drained=True)
        await asyncio.sleep(100)
        assert it.controller.status.obstacle().message == "too few GPUs (drained: n2)"
        make_room = it.fill_disk()
        it.world.others.clear()
        await asyncio.sleep(100)
        assert it.world.live_ranks == before and not any(rank.signals for rank in before)
        make_room()
        await it.runs_with(2, 30, without="n2")

    play(script, nodes=3)


@pytest.mark.parametrize(
    ("end", "state", "exit_status"), [(0, "stopped", 0), (7, "failed", 7), (None, "stopped", 128 + signal.SIGTERM)]
)
def test_its_end_and_exit_status_outlive_its_controller(play, end, state, exit_status):
    async def script(it):
        await it.begin(2, min_dp=1)
        ranks = it.world.live_ranks
        assert ranks[0].variables["TOKEN"] == "secret"
        assert b"secret" not in msgspec.json.encode(it.world.disks[LAUNCHER].read())
        if end is None:
            it.controller.stop(drain=True)
        else:
            it.kill_controller()
            for rank in ranks:
                rank.end(end)
        final = await it.final()
        assert (final.state, final.exit_status, len(it.world.ranks)) == (state, exit_status, 2)

    play(script, nodes=2)


def test_after_any_faults_of_the_cluster_it_runs_with_all_its_ranks(play):
    async def script(it):
        rng, world = it.random, it.world
        await it.begin(4, min_dp=rng.choice([None, 1, 3]))
        faults = [it.kill_controller, it.crash, it.crash, it.restart_agent, it.kill_watchdog, it.lend_gpus]
        faults += [it.fill_disk, it.stop_head, it.be_flaky]
        for _ in range(5):
            await asyncio.sleep(rng.choice([0.1, 1, 5, 40]))
            it.cause(rng.choice(faults), rng.choice([1, 14, 45, 90]))
            if rng.random() < 0.3:
                it.edit(Drain, node=rng.choice(world.nodes), drained=True)
        await it.until(lambda: not it.repairs and not it.waiting, 300, "the faults' end")
        for node in world.nodes:
            it.edit(Drain, node=node, drained=False)
        await it.runs_with(4, 300)
        assert it.status.restarts == 0

    for seed in range(30):
        play(script, nodes=3, gpus=2, seed=seed)
