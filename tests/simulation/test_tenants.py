"""Quotas, the queue and preemption, among real controllers. `tenants.py` has the rules that each seed checks."""

import asyncio
import functools
import signal

import pytest

from muster.launcher.cli.running import exit_status_of
from muster.launcher.controller.gpu_queue import GpuQueue
from muster.launcher.controller.recorder import Recorder
from muster.launcher.controller.sharing import Standing
from muster.protocol.edits import Maintain, Scale
from tests.simulation.process import ControllerProcess
from tests.simulation.tenants import Tenant, play, run

SEEDS = 60


def on_four_gpus(script):
    @functools.wraps(script, assigned=("__name__",))
    def test():
        play(script, script.__name__)

    del test.__wrapped__  # or pytest would take its argument for a fixture
    return test


async def running(cluster, name, **options):
    tenant = Tenant(cluster, name, **options)
    await tenant.runs_on(tenant.settings.dp)
    return tenant


async def failure_of(tenant, within_s):
    await tenant.until(lambda: tenant.world.last_record, within_s, "its failure")
    return tenant.world.last_record.error.message


def test_the_rules_hold():
    for seed in range(SEEDS):
        run(seed)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "rule"),
    [
        (GpuQueue, "confirm", lambda *_: asyncio.sleep(0, True), "passes its quota"),
        (Standing, "takers", {}, "for which there is room"),
    ],
)
def test_a_rule_that_is_broken_is_found(monkeypatch, owner, name, broken, rule):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=rule):
        for seed in range(SEEDS * 10):
            run(seed)


@on_four_gpus
async def test_the_queue_is_served_by_priority_and_then_by_age_and_holds_nothing(cluster):
    holder = await running(cluster, "holder", dp=3)
    waiting = {}
    for name, priority in ("old", 0), ("young", 0), ("urgent", 5):
        waiting[name] = Tenant(cluster, name, run=True, dp=3, job_priority=priority)
        await waiting[name].runs_on(0)
    await asyncio.sleep(300)  # past --cluster-timeout
    assert not any(each.world.reserved for each in waiting.values())
    assert waiting["old"].status.detail.startswith("waiting for GPUs: ")
    small = await running(cluster, "small", job_priority=-1)  # fits where none of them does
    for name in ("urgent", "old", "young"):
        await holder.stop()
        await (holder := waiting.pop(name)).runs_on(3, within_s=10)
    assert small.gpus == 1


@on_four_gpus
async def test_only_what_is_preemptible_and_lower_is_taken(cluster):
    safe = await running(cluster, "safe", dp=2, job_priority=-9)
    equal = await running(cluster, "equal", dp=2, job_priority=1, preemptible=True)
    before = safe.world.live_ranks + equal.world.live_ranks
    late = Tenant(cluster, "late", job_priority=1, queue=False)
    assert "not granted within 120 s (--cluster-timeout)" in await failure_of(late, 140)
    large = Tenant(cluster, "large", dp=3, job_priority=2)  # nothing is taken that would not be enough
    await asyncio.sleep(100)
    assert large.status.state == "pending" and all(rank.is_alive for rank in before)


@on_four_gpus
async def test_spare_ranks_and_replicas_go_before_a_whole_run_and_all_come_back(cluster):
    whole = await running(cluster, "whole", run=True, job_priority=-5, preemptible=True)
    elastic = await running(cluster, "elastic", run=True, dp=2, min_dp=1, preemptible=True)
    chat = await running(cluster, "chat", job_priority=3)
    first, (untouched,) = elastic.world.live_ranks, whole.world.live_ranks
    scaling = chat.edit(Scale, replicas=2)
    await chat.runs_on(2)
    await elastic.runs_on(1)
    assert [rank.signals for rank in first] == [[signal.SIGUSR1]] * 2 and not untouched.signals
    assert elastic.world.live_ranks[0].variables["MUSTER_RESTART_COUNT"] == "1"

    chat.edit(Scale, replicas=3)
    await chat.runs_on(3)
    await whole.runs_on(0)
    assert "GPU" in whole.status.detail and elastic.gpus == 1 and chat.told[scaling.id] is None
    assert whole.status.change is None
    assert exit_status_of(whole.world.running[-1].controller.replicas, signal.SIGINT) == 130

    chat.edit(Scale, replicas=1)
    await elastic.runs_on(2)
    await whole.runs_on(1)
    assert whole.status.restarts == elastic.status.restarts == 0


@on_four_gpus
async def test_a_model_gives_up_its_spare_replica_first_and_lets_its_requests_finish(cluster):
    batch = await running(cluster, "batch", dp=4, preemptible=True, drain_timeout=30)
    urgent = await running(cluster, "urgent", run=True, dp=3, job_priority=1, cluster_timeout=1, queue=False)
    assert (batch.gpus, batch.status.state) == (1, "degraded")
    (front,) = batch.world.fronts
    front.open(20)
    (request,) = front.requests
    last = Tenant(cluster, "last", job_priority=1)
    await last.runs_on(1)
    await batch.runs_on(0)
    assert request.left == 0 and front.table.hold_s
    await urgent.stop()
    await batch.runs_on(3)


@on_four_gpus
async def test_a_run_is_not_started_elsewhere_before_it_has_saved(cluster):
    train = await running(cluster, "train", run=True, dp=2, preemptible=True, drain_timeout=30)
    other = await running(cluster, "other", dp=2)
    saving = train.world.live_ranks
    Tenant(cluster, "chat", job_priority=1)
    await train.until(lambda: saving[0].signals, 10, "the warning")
    await other.stop()
    while any(rank.is_alive for rank in saving):
        assert set(train.world.live_ranks) <= set(saving)
        await asyncio.sleep(0.05)
    await train.runs_on(2)


@on_four_gpus
async def test_what_sleeps_is_not_taken(cluster):
    rollout = await running(cluster, "rollout", dp=4, preemptible=True)
    rollout.edit(Maintain, weights="host", cache=False)
    await rollout.until(lambda: not rollout.waiting, 30, "its sleep")
    chat = Tenant(cluster, "chat", job_priority=1)
    await asyncio.sleep(60)
    assert (rollout.gpus, chat.gpus) == (4, 0)
    rollout.edit(Maintain, weights="device", cache=True)
    await chat.runs_on(1)


@on_four_gpus
async def test_a_holder_that_does_not_answer_is_passed_over(cluster):
    other = await running(cluster, "other", run=True, dp=2, preemptible=True)
    gone = await running(cluster, "gone", run=True, dp=2, job_priority=-1, preemptible=True)
    gone.stop_head()
    chat = Tenant(cluster, "chat", job_priority=1)
    await chat.runs_on(1, within_s=100)
    assert (gone.gpus, other.gpus) == (2, 0)


@on_four_gpus
async def test_a_waiter_that_has_gone_silent_holds_nobody_up_for_long(cluster):
    holder = await running(cluster, "holder", dp=4)
    gone = Tenant(cluster, "gone", dp=4, job_priority=9)
    await gone.runs_on(0)
    gone.stop_head()
    await holder.stop()
    await Tenant(cluster, "next").runs_on(1, within_s=80)


@on_four_gpus
async def test_a_quota_refuses_at_once_or_is_waited_for_and_holds_for_scaling_too(cluster):
    cluster.set_quota("a", 2)
    chat = await running(cluster, "chat")
    assert "the quota of team 'a' is 2 GPUs" in await failure_of(Tenant(cluster, "big", dp=3), 5)
    refusal = await failure_of(Tenant(cluster, "hasty", dp=2, queue=False), 5)
    assert "of which it has 1 already, and this needs 2. With --queue" in refusal
    patient = Tenant(cluster, "patient", run=True, dp=2)
    await running(cluster, "others", team="b")
    scaling = chat.edit(Scale, replicas=3)
    await chat.until(lambda: scaling.id in chat.told, 30, "an answer")
    assert "quota" in chat.told[scaling.id].message and "quota" in patient.status.detail
    cluster.set_quota("a", 3)
    await patient.runs_on(2, within_s=10)


@on_four_gpus
async def test_an_elastic_run_fills_its_quota_and_makes_room_in_it_for_its_own_team(cluster):
    cluster.set_quota("a", 3)
    train = Tenant(cluster, "train", run=True, dp=4, min_dp=1, preemptible=True)
    await train.runs_on(3)
    chat = await running(cluster, "chat", job_priority=1, queue=False)
    await train.runs_on(2)
    await chat.stop()
    await train.runs_on(3)


@on_four_gpus
async def test_a_run_with_its_whole_quota_moves_off_a_lost_node(cluster):
    cluster.set_quota("a", 1)
    train = await running(cluster, "train", run=True)
    (rank,) = train.world.live_ranks
    train.crash(rank.agent.node)
    await train.until(lambda: train.gpus and rank not in train.world.live_ranks, 200, "its next start")


@on_four_gpus
async def test_quotas_come_back_after_the_head_has_lost_them(cluster):
    cluster.set_quota("a", 2)
    await running(cluster, "chat")
    await asyncio.sleep(10)
    cluster.quotas.clear()
    await asyncio.sleep(10)
    assert cluster.quotas["a"].gpus == 2


@on_four_gpus
async def test_a_run_that_has_failed_for_good_is_not_started_again_for_being_preempted(cluster):
    train = await running(cluster, "train", run=True, dp=4, preemptible=True, max_restarts=0, drain_timeout=30)
    failing, slow, *_ = train.world.live_ranks
    slow.end = lambda *_, **__: None
    failing.end(3)
    chat = Tenant(cluster, "chat", job_priority=1)
    await asyncio.sleep(10)
    del slow.end
    slow.end(-9, told_to_stop=True)
    await chat.runs_on(1)
    await failure_of(train, 30)
    assert train.world.last_record.final.exit_status == 3


@on_four_gpus
async def test_prefill_replicas_go_before_the_last_that_decodes(cluster):
    batch = Tenant(cluster, "batch", prefill_replicas=1, preemptible=True)
    await batch.runs_on(2)
    await running(cluster, "urgent", dp=3, job_priority=1)
    assert [each.role for each in batch.status.replicas] == ["main"]


@on_four_gpus
async def test_a_queued_model_starts_before_there_is_room_for_its_prefill_replicas(cluster):
    holder = await running(cluster, "holder", dp=3)
    chat = Tenant(cluster, "chat", prefill_replicas=1)
    await asyncio.sleep(40)
    assert chat.world.last_record is None, chat.world.last_record.error
    assert (chat.gpus, chat.status.state) == (1, "degraded")
    await holder.stop()
    await chat.runs_on(2)


def test_runs_that_have_lost_a_node_do_not_wait_for_each_other_for_good(monkeypatch):
    async def script(cluster):
        runs = []
        for name, kept in ("old", "n1"), ("young", "n2"):
            runs.append(one := Tenant(cluster, name, run=True, dp=3))
            one.world.others |= set(one.world.gpus) - {(kept, "0"), (kept, "1"), ("n3", str(len(runs) - 1))}
            await one.runs_on(3)
            one.world.others.clear()
        reboots = [each.crash("n3") for each in runs]
        await asyncio.sleep(30)
        assert [len(each.world.reserved - {("n3", "0"), ("n3", "1")}) for each in runs] == [2, 2]  # for a reboot
        await runs[0].runs_on(3)
        await runs[1].runs_on(0)
        for reboot in reboots:
            reboot()
        await runs[1].runs_on(3)

    monkeypatch.setattr("muster.launcher.controller.reconcile.KEEP_GPUS_S", 40)
    play(script, "a lost node", nodes=3)


@pytest.mark.parametrize("is_stored_at_once", [False, True], ids=["detached", "as if attached"])
def test_a_run_that_shrinks_never_lets_go_of_the_rest(monkeypatch, is_stored_at_once):
    async def script(cluster):
        train = await running(cluster, "train", run=True, dp=4, min_dp=1, preemptible=True)
        if is_stored_at_once:
            monkeypatch.setattr(Recorder, "is_current", True)
        Tenant(cluster, "chat", job_priority=1)
        for _ in range(8000):
            assert len(train.world.reserved) >= 3
            await asyncio.sleep(0.001)
        await train.runs_on(3)

    play(script, "shrinking")


def test_the_autoscaler_is_not_asked_for_what_a_quota_forbids(monkeypatch):
    async def script(cluster):
        cluster.set_quota("a", 1)
        chat = await running(cluster, "chat")
        assert chat.world.asked_for_gpus
        chat.world.asked_for_gpus = False
        scaling = chat.edit(Scale, replicas=2)
        hasty, large, patient = (
            Tenant(cluster, "hasty", queue=False),
            Tenant(cluster, "large", dp=9),
            Tenant(cluster, "patient"),
        )
        assert "quota" in await failure_of(hasty, 5) and "quota" in await failure_of(large, 5)
        await asyncio.sleep(20)
        assert "quota" in chat.told[scaling.id].message and "quota" in patient.status.detail
        assert not any(each.asked_for_gpus for each in cluster.worlds)
        await chat.stop()
        await patient.runs_on(1)

    look = ControllerProcess.look
    monkeypatch.setattr(ControllerProcess, "look", lambda self: look(self)._replace(is_autoscaled=True))
    monkeypatch.setattr(ControllerProcess, "occupy", lambda *_: None, raising=False)
    play(script, "an autoscaler")
