"""On the shared cluster: node0 is the head and has no GPU, node1 has 4 and node2 has 2."""

import contextlib
import json
import os
import select
import socket
from pathlib import Path

import pytest

import muster as package
from tests.cluster.driver import Driver
from tests.support.commands import muster
from tests.support.deployments import wait_for

IDLE = {"free": 6, "groups": 0}
HANG = "import time; time.sleep(100)"


@pytest.fixture(scope="module")
def pair(ray_cluster):
    drivers = [Driver(ray_cluster.address, ray_cluster[0]) for _ in range(2)]
    yield drivers
    for driver in drivers:
        driver.close()


@pytest.fixture
def drivers(pair):
    """Two launches, on the head. However a test ends, they must leave every GPU free."""
    wait_for(lambda: pair[0].use() == IDLE)
    yield pair
    for driver in pair:
        if driver.process.poll() is None:
            driver.release()
    wait_for(lambda: pair[0].use() == IDLE)


def test_more_gpus_than_exist_are_refused_at_once(drivers):
    assert drivers[0].await_gpus(tp=8, pp=2, device="cuda", cluster_timeout=3600) == []  # no autoscaler made its nodes
    refusal = drivers[0].acquire(tp=8, pp=2, timeout_s=3600)
    assert refusal.startswith("PlanError") and "needs 16 GPUs, but the cluster has 6" in refusal
    assert drivers[0].use() == IDLE


def test_each_tp_group_sits_on_one_node_and_each_rank_on_its_reserved_gpu(drivers):
    places = drivers[0].acquire(tp=2, pp=3)
    assert places == ["node1:0", "node1:1", "node1:2", "node1:3", "node2:0", "node2:1"]
    planned, granted = drivers[0].granted()
    assert planned == granted
    assert "NVML cannot see (4 on node1, 2 on node2)" in drivers[0].warnings()[-1]


def test_base_and_step_never_reach_another_deployments_gpu(drivers, ray_cluster):
    one, other = drivers
    assert one.acquire(tp=2, base_gpu_id=1, gpu_id_step=2) == ["node1:1", "node1:3"]
    wait_for(lambda: one.use() == {"free": 4, "groups": 2})

    refusal = other.acquire(tp=2, base_gpu_id=2, timeout_s=0.5)
    assert refusal.startswith("Busy")
    assert "GPU 3 is not free on node1" in refusal and "node1 2 of 4" in refusal
    wait_for(lambda: one.use() == {"free": 4, "groups": 2})

    flags = ("--address", ray_cluster.address, "--pp", 2, "--exclude", "node2,node1:1", "--json")
    ranks = json.loads(muster("plan", *flags, host=ray_cluster[0]).stdout)["ranks"]
    assert [(rank["node"], rank["gpu_id"]) for rank in ranks] == [("node1", 0), ("node1", 2)]

    assert other.acquire(tp=2, gpu_id_step=2) == ["node1:0", "node1:2"]
    planned, granted = other.granted()
    assert planned == granted


@pytest.mark.thorough
def test_launches_at_the_same_moment_share_what_suffices_and_take_turns_otherwise(drivers):
    for driver in drivers:
        driver.send("acquire", pp=3)
    assert len({place for driver in drivers for place in driver.receive()}) == 6
    for driver in drivers:
        driver.release()

    waiting = {driver.send("acquire", pp=5).process.stdout: driver for driver in drivers}
    while waiting:
        (ready,) = select.select(list(waiting), [], [], 70)[0]
        winner = waiting.pop(ready)
        assert len(set(winner.receive())) == 5
        winner.release()


def test_gpus_of_which_others_hold_a_part_are_not_free(drivers):
    drivers[0].acquire(device="cpu")
    drivers[0].hold_halves(node="node1", count=3)
    try:
        assert sorted(drivers[0].acquire(pp=3)) == ["node1:3", "node2:0", "node2:1"]
    finally:
        drivers[0].drop_halves()


def test_memory_that_others_hold_is_avoided_or_waited_for(drivers):
    driver, flags = drivers[0], {"model": "demo", "tp": 2, "exclude": ["node2"]}
    driver.acquire(device="cpu")
    try:
        driver.fake_nvml(node="node1", used_gib=[79, 79, 79, 0])
        refusal = driver.acquire(timeout_s=0.1, **flags)
        assert refusal.startswith("Busy") and "does not fit" in refusal
        driver.fake_nvml(node="node1", used_gib=[79, 0, 79, 0])
        assert driver.acquire(**flags) == ["node1:1", "node1:3"]
    finally:
        driver.fake_nvml(node="node1", used_gib=None)


@contextlib.contextmanager
def in_place_of_muster(host, code, folder):
    (folder / "__init__.py").write_text(code)
    with host.mounted(folder, Path(package.__file__).parent):
        yield


@pytest.mark.parametrize(
    ("code", "patience_s", "reason"),
    [
        ("", 60, "node node2: its Python cannot load muster (ModuleNotFoundError"),
        (HANG, 1, "node node2 did not answer within 1 s"),
    ],
    ids=["lacks-muster", "hangs"],
)
def test_a_node_that_cannot_be_probed_is_named(drivers, ray_cluster, tmp_path, code, patience_s, reason):
    """Where it has the only GPUs that are allowed, the ranks must not go to CPUs instead."""
    with in_place_of_muster(ray_cluster[2], code, tmp_path):
        layouts = [{"pp": 6}, {"exclude": ["node1"]}]
        (too_few, none), reasons, _ = drivers[0].survey_anew(patience_s=patience_s, layouts=layouts)
    assert len(reasons) == 1 and reasons[0].startswith(reason)
    assert "the cluster has 4" in too_few and reason in too_few
    assert "the cluster has 0" in none and reason in none


@pytest.mark.thorough
def test_a_silent_node_is_not_waited_for_by_a_plan_that_does_without_it(drivers, ray_cluster, tmp_path):
    with in_place_of_muster(ray_cluster[2], HANG, tmp_path):
        (places, refusal), reasons, waited_s = drivers[0].survey_anew(patience_s=60, layouts=[{"tp": 2}, {"pp": 6}])
    assert (
        places == ["node1:0", "node1:1"]
        and reasons[0].startswith("node node2 did not answer")
        and reasons[0] in refusal
    )
    assert waited_s < 60  # nor, once it is left out, by the next plan


def test_a_model_is_refused_on_logical_gpus(drivers, ray_cluster):
    done = muster("launch", "demo", "--address", ray_cluster.address, "--port", 0, host=ray_cluster[0])
    assert done.returncode == 2
    assert "NVML cannot see (4 on node1, 2 on node2), so no model can run on them" in done.stderr


def test_a_killed_driver_frees_its_gpus_for_the_one_that_waits(drivers):
    assert len(drivers[1].acquire(pp=6)) == 6
    drivers[0].send("acquire", pp=2)
    drivers[1].process.kill()
    drivers[1].process.wait()
    assert len(drivers[0].receive()) == 2


@pytest.mark.thorough
def test_gpu_ids_count_within_the_raylets_own_visible_devices():
    with contextlib.closing(Driver(3, env=os.environ | {"CUDA_VISIBLE_DEVICES": "5,3,6"})) as driver:
        host = socket.gethostname()
        assert driver.acquire(tp=2, base_gpu_id=1) == [f"{host}:1", f"{host}:2"]
        assert driver.granted() == [[[host, "3"], [host, "6"]]] * 2
