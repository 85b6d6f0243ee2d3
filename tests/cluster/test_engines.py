"""Another engine's replicas on the shared cluster."""

import os
import signal

import pytest

from tests.support.commands import Background, Detached
from tests.support.deployments import wait_for
from tests.support.fake_engine import following
from tests.support.relaying import MODEL, Fakes
from tests.support.streams import Stream


def flags(cluster, fakes, *layout):
    own = "--address", cluster.address, "--port", 0, "--skip-preflight", "--engine", "sglang", "--python", fakes.python
    return MODEL, *own, *layout, "--", "--folder", fakes.folder


@pytest.mark.thorough
def test_a_replica_across_two_nodes_is_started_again_whole_when_its_follower_dies(ray_cluster, tmp_path):
    fakes, (head, *nodes) = Fakes(tmp_path), ray_cluster.hosts
    with Background("launch", *flags(ray_cluster, fakes, "--tp", 4, "--nnodes", 2), host=head).serving() as launch:
        ranks = launch.status()["ranks"]
        assert [rank["node"] for rank in ranks] == ["node1", "node1", "node2", "node2"]
        starts = wait_for(lambda: len(starts := fakes.notes("start")) == 2 and {each["pid"]: each for each in starts})
        lead, follower = starts[ranks[0]["pid"]], starts[ranks[2]["pid"]]
        assert [lead["address"][0], follower["address"][0]] == [nodes[0].address, "127.0.0.1"]
        for number, start in enumerate((lead, follower)):
            assert f"--nnodes 2 --node-rank {number} --dist-init-addr {nodes[0].address}:" in " ".join(
                start["arguments"]
            )
            assert start["variables"]["CUDA_VISIBLE_DEVICES"] == "0,1"
            assert start["variables"]["SGLANG_HOST_IP"] == nodes[number].address

        with head.network():
            stream = Stream(launch.url, "Hi", 500).under_way()
        os.kill(follower["pid"], signal.SIGKILL)
        assert stream.result() == following("Hi", 500)
        (fault,) = launch.status()["faults"]
        assert (fault["kind"], fault["node"], fault["log"]) == (
            "dead",
            "node2",
            [f"fake engine {follower['pid']} is loading"],
        )
        assert all(map(fakes.is_gone, starts))
    wait_for(lambda: all(fakes.is_gone(start["pid"]) for start in fakes.notes("start")))


@pytest.mark.thorough
def test_a_new_controller_adopts_the_engines_and_goes_on_watching_them(ray_cluster, tmp_path):
    fakes, head = Fakes(tmp_path), ray_cluster[0]
    with Detached("adopted", *flags(ray_cluster, fakes, "--dp", 2), host=head).serving() as launch:
        before = launch.status()
        assert [rank["node"] for rank in before["ranks"]] == ["node1", "node2"]
        with head.network():
            stream = Stream(launch.url, "Hi", 300).under_way()
        os.kill(before["controller"]["pid"], signal.SIGKILL)
        wait_for(lambda: launch.status()["controller"] != before["controller"], 120)
        assert stream.result() == following("Hi", 300) and len(fakes.notes("request")) == 1
        os.kill(before["ranks"][0]["pid"], signal.SIGSTOP)
        after = wait_for(lambda: (now := launch.status())["restarts"] and now["state"] == "serving" and now, 120)
        assert [fault["kind"] for fault in after["faults"]] == ["frozen"]
        assert after["ranks"][1]["pid"] == before["ranks"][1]["pid"]
