"""Several real controllers on one cluster. `python -m tests.simulation.tenants FIRST [COUNT]` runs seeds."""

import asyncio
import random
import tempfile
from types import SimpleNamespace

from muster.protocol.edits import Scale
from muster.protocol.shares import Quota
from tests.simulation.loop import Loop
from tests.simulation.schedules import Operator, logged, main
from tests.simulation.world import World

_SETTLE_S = 600
_CALM_S = 25  # more than a pending deployment waits between two searches


class Tenant(Operator):
    """It launches at once, and `--queue`s unless it is told otherwise."""

    def __init__(self, cluster, name, *, run=False, min_dp=None, **settings):
        world = World(cluster.random.random(), nodes=cluster.nodes, gpus=cluster.gpus, name=name, cluster=cluster)
        super().__init__(world)
        self.name, self.run, self.min_dp = name, run, min_dp
        self.settings = SimpleNamespace(**{"dp": 1, "team": "a", "job_priority": 0, "preemptible": False} | settings)
        world.team = self.settings.team
        given = {"queue": True} | vars(self.settings)
        if run:
            world.launch_run(cluster.logs, min_dp=min_dp, **given)
        else:
            world.launch(**given)
        cluster.tenants.append(self)

    @property
    def gpus(self):
        return len(self.world.live_ranks)

    @property
    def status(self):
        return self.world.running[-1].controller.status.status()

    @property
    def fewest(self):
        """The GPUs that it must get at once, if it is to have more."""
        if self.run:
            return 0 if self.gpus else self.min_dp or self.settings.dp
        if not self.world.running[-1].controller.state.has_served:
            return self.settings.dp
        return int(self.gpus < self.spec.target.replicas)

    async def runs_on(self, gpus, within_s=60):
        def does():
            if not self.world.running or self.gpus != gpus:
                return False
            states = {each.state for each in self.status.replicas}
            return states == {"serving"} if gpus else self.status.state == "pending"

        await self.until(does, within_s, lambda: f"{self.name} on {gpus} GPUs, not {self.gpus}")


class Cluster:
    def __init__(self, seed, *, nodes, gpus, logs):
        self.random, self.loop, self.nodes, self.gpus, self.logs = random.Random(seed), Loop(), nodes, gpus, logs
        self.tenants, self.worlds, self.quotas, self.log = [], [], {}, []

    @property
    def live(self):
        return [each for each in self.tenants if each.world.last_record is None]

    def set_quota(self, team, gpus):
        self.quotas[team] = Quota(gpus=gpus, changed=self.loop.now)

    async def settle(self):
        """Until nothing has started or ended for a while, and nobody waits who could run."""
        deadline, since, before = self.loop.now + _SETTLE_S, self.loop.now, None
        while (wrong := self._unsettled()) or self.loop.now < since + _CALM_S:
            assert self.loop.now < deadline, wrong or "ranks start and end without rest"
            if (now := [rank for each in self.worlds for rank in each.live_ranks]) != before or wrong:
                since, before = self.loop.now, now
            await asyncio.sleep(1)
        for each in self.worlds:
            assert each.reserved == {rank.gpu for rank in each.live_ranks}, (
                f"{each.name} holds GPUs that it does not use"
            )

    def _unsettled(self):
        if any(each.repairs or each.waiting or len(each.world.running) != 1 for each in self.live):
            return "the end of faults and edits"
        free = self.nodes * self.gpus - sum(each.gpus for each in self.live)
        for one in self.live:
            own = one.settings
            lower = [each for each in self.live if each.settings.job_priority < own.job_priority]
            takeable = [each for each in lower if each.settings.preemptible]
            room = free + sum(each.gpus for each in takeable)
            if (quota := self.quotas.get(own.team)) and quota.gpus is not None:
                staying = (each for each in self.live if each.settings.team == own.team and each not in takeable)
                room = min(room, quota.gpus - sum(each.gpus for each in staying))
            if 0 < one.fewest <= room:
                return f"{one.name}, for which there is room: {one.status.detail}"
        return None


async def _schedule(cluster):
    rng, total = cluster.random, cluster.nodes * cluster.gpus
    if rng.random() < 0.5:
        cluster.set_quota("a", rng.randint(3, total))
    for number in range(rng.randint(3, 4)):
        run, dp = rng.random() < 0.5, rng.randint(1, 3)
        options = {"team": rng.choice("aab"), "job_priority": rng.randint(0, 2), "preemptible": rng.random() < 0.7}
        min_dp = rng.choice([None, 1]) if run else None
        Tenant(cluster, f"t{number}", run=run, dp=dp, min_dp=min_dp, max_restarts=5, **options)
        await asyncio.sleep(rng.choice([0, 0, 1, 6]))
        one = rng.choice(cluster.live)
        if one.world.running and rng.random() < 0.5:
            faults = [one.kill_controller, one.kill_controller, one.kill_rank, one.be_flaky, one.fill_disk]
            has_served = one.world.running[-1].controller.state.has_served  # a first start may fail of a fault
            one.cause(rng.choice(faults if has_served else faults[:1]), rng.choice([1, 3, 14]))
    await asyncio.sleep(rng.choice([2, 15]))
    one = rng.choice(cluster.live)
    if rng.random() < 0.5 and not one.run:
        one.edit(Scale, replicas=rng.randint(1, 3))
    elif rng.random() < 0.7:
        await one.until(lambda: not one.repairs and len(one.world.running) == 1, 100, "a controller")
        await one.stop()
    await cluster.settle()
    for each in cluster.tenants:
        assert each.world.last_record is None or each.world.last_record.error is None, each.world.last_record.error
        is_safe = not each.settings.preemptible
        assert not (is_safe and any(f"{each.name}: " in line and "takes" in line for line in cluster.log))


def play(script, what, *, seed=0, nodes=2, gpus=2):
    """Returns its log."""
    with tempfile.TemporaryDirectory() as logs:
        cluster = Cluster(seed, nodes=nodes, gpus=gpus, logs=logs)
        with logged(cluster, what):
            cluster.loop.run(script(cluster))
    return cluster.log


def run(seed):
    return play(_schedule, f"seed {seed}", seed=seed, nodes=2 + seed % 2)


if __name__ == "__main__":
    main(run)
