"""Failing hardware under another engine's replicas, from a stand-in for NVML and sysfs on each node."""

import json
import time
from unittest import mock

import pytest

from muster.cluster.history import clearing, open_incidents
from muster.launcher.registry.incidents import IncidentLog
from tests.support.commands import Background, muster
from tests.support.deployments import wait_for
from tests.support.fake_engine import following
from tests.support.nvml_stand_in import Machine
from tests.support.relaying import MODEL, Fakes
from tests.support.streams import Load

NOTED = {
    "peer_recovery": lambda machine: machine.set(0, recovery=3),
    "remap_pending": lambda machine: machine.set(0, remap=(1, 0)),
    "pcie_replays": lambda machine: machine.set(0, replaying=True),
    "xid_program": lambda machine: machine.xid(0, 31),
    "xid_other": lambda machine: machine.xid(0, 74),
    "port_errors": lambda machine: machine.add("port_rcv_errors", 10_000),
}
RETIRING = {
    "xid_hardware": lambda machine, gpu: machine.xid(gpu, 119),
    "lost": lambda machine, gpu: machine.set(gpu, lost=True),
    "recovery": lambda machine, gpu: machine.set(gpu, recovery=4),
    "ecc": lambda machine, gpu: machine.set(gpu, ecc=2),
    "remap_failed": lambda machine, gpu: machine.set(gpu, remap=(0, 1)),
    "slowdown": lambda machine, gpu: machine.set(gpu, clock_events=0x40),
    "nvlink_down": lambda machine, gpu: machine.set(gpu, links_down=1),
    "nvlink_errors": lambda machine, gpu: machine.set(gpu, noisy_links=True),
}


@pytest.fixture
def machines(ray_cluster, tmp_path):
    """By node. Whatever they have had retired is cleared afterwards."""
    first, second = Machine(tmp_path / "node1", gpus=4), Machine(tmp_path / "node2", gpus=2)
    with first.mounted(ray_cluster[1]), second.mounted(ray_cluster[2]):
        yield {"node1": first, "node2": second}
    clear_all(ray_cluster)
    after = json.loads(muster("health", "--address", ray_cluster.address, "--json", host=ray_cluster[0]).stdout)
    assert all(part["state"] == "ok" for node in after["nodes"] for part in (node, *node["gpus"]))


def clear_all(cluster):
    """In the copy on the head's disk, which is quicker than a command. The next reader there passes it on."""
    with mock.patch("socket.gethostname", lambda: cluster[0].name):
        log = IncidentLog(cluster.address)
    history = log.read()
    log.add(clearing(history, open_incidents(history), "was cleared", time.time()))


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_each_signal_gives_its_action_with_no_request_lost_and_a_storm_trips_the_breaker(
    ray_cluster, machines, tmp_path
):
    head, address = ray_cluster[0], ("--address", ray_cluster.address)
    engine = "--engine", "sglang", "--python", Fakes(tmp_path).python, "--", "--folder", tmp_path
    flags = MODEL, *address, "--port", 0, "--skip-preflight", "--device", "cuda", "--dp", 2, *engine

    def until(condition, what):
        return wait_for(lambda: time.sleep(0.1) or (condition(now := launch.status()) and now), 120, what)

    def gpus(status):
        return {(rank["node"], int(rank["gpu_device"])) for rank in status["ranks"]}

    def unwell(status):
        return [(each["state"], each["incident"]["signal"]) for each in status["unwell"]]

    with (
        Background("launch", *flags, host=head).serving() as launch,
        Load(launch.url, "Hi", 20, 2, head.network) as load,
    ):
        before = launch.status()
        machine = machines[before["ranks"][0]["node"]]

        def are_noted(status):
            for inject in NOTED.values():
                inject(machine)
            return {each["signal"] for each in status["incidents"]} >= NOTED.keys()

        noted = until(are_noted, "the notes")
        assert not noted["unwell"] and gpus(noted) == gpus(before)

        for signal, inject in RETIRING.items():
            node, gpu = place = min(gpus(launch.status()))
            machines[node].await_sample(gpu)
            inject(machines[node], gpu)
            until(unwell, signal)
            machines[node].heal()
            moved = until(lambda now, place=place: place not in gpus(now) and len(gpus(now)) == 2, signal)
            assert unwell(moved) == [("retired", signal)]
            until(lambda now: clear_all(ray_cluster) or not now["unwell"], "its clearing")

        places = gpus(launch.status())
        for count, (node, gpu) in enumerate(places, 1):  # in turn, since each node's report may come first
            machines[node].xid(gpu, 79)
            until(lambda now, count=count: len(now["unwell"]) == count, "the storm")
        moved = until(lambda now: len(gpus(now)) == 2 and gpus(now) != places, "the move")
        machine = machines[moved["ranks"][0]["node"]]
        stormy = until(lambda now: machine.add("link_downed", 1) or len(now["unwell"]) == 3, "the port")
        assert unwell(stormy) == [("retired", "xid_hardware"), ("suspect", "xid_hardware"), ("suspect", "port_failing")]
        assert len(gpus(stormy) & places) == 1 and not stormy["faults"]
        load.goes_on()
    assert load.answers() == {tuple(following("Hi", 20))}

    remembered = json.loads(muster("health", *address, "--json", host=ray_cluster[2]).stdout)
    states = sorted(gpu["state"] for node in remembered["nodes"] for gpu in node["gpus"])
    assert remembered["breaker_is_open"] and states == ["ok"] * 4 + ["retired", "suspect"]
