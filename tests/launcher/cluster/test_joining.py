"""What is settled about a cluster without starting Ray."""

import socket
import threading
from types import SimpleNamespace

import pytest
import ray
from ray._private import services

from muster.cluster.access import ClusterAccess
from muster.cluster.nodes import Cluster, Member
from muster.cluster.session import ray_session
from muster.cluster.survey import each_gpu_once
from muster.configs.options import load_settings
from muster.errors import ClusterError, ConfigError
from muster.launcher.jobs.server import checked_url
from muster.topology.inventory import Gpu, Node


def refusal(address):
    with pytest.raises((ClusterError, ConfigError)) as caught, ray_session(address):
        pass
    return str(caught.value)


def test_an_address_that_is_no_ray_head_is_refused_at_once(monkeypatch):
    def answer(server):
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        threading.Thread(target=answer, args=(server,), daemon=True).start()
        assert "is not a Ray head" in refusal(address)
    assert f"no Ray cluster answers at {address}" in refusal(address)
    assert "muster submit" in (message := refusal("http://user:secret@head:8265")) and "secret" not in message
    monkeypatch.setattr(services, "find_node_ids", set)
    assert "no Ray node runs on this machine" in refusal("auto")


@pytest.mark.parametrize("address", ["http://head:8265", "ray://head:10001", "head", "127.0.0.1:1"])
def test_a_bad_address_is_blamed_on_where_it_came_from(monkeypatch, address):
    assert "RAY_ADDRESS" not in (message := refusal(address)) and "--address" in message
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert refusal(address) == message.replace("--address", "RAY_ADDRESS", 1)


@pytest.mark.parametrize("variable", ["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"])
def test_submit_names_the_variable_that_holds_no_url(monkeypatch, variable):
    monkeypatch.setenv(variable, "10.0.0.1:6379")
    with pytest.raises(ConfigError, match=f"^{variable} '10.0.0.1:6379' must be the URL"):
        checked_url("10.0.0.1:6379")


def test_several_nodes_need_a_cluster():
    with pytest.raises(ConfigError, match=r"--nnodes 2 needs a cluster.*--address.*--dist-init-addr"):
        ClusterAccess(load_settings({"nnodes": 2, "tp": 2}), None)


def test_nodes_of_one_machine_whose_ids_begin_and_end_alike_each_get_a_name(monkeypatch):
    row = {
        "Alive": True,
        "NodeManagerHostname": "box",
        "NodeManagerAddress": "127.0.0.1",
        "Labels": {},
        "Resources": {},
    }
    with socket.create_server(("127.0.0.1", 0)) as raylet:
        row["NodeManagerPort"] = raylet.getsockname()[1]
        monkeypatch.setattr(ray, "nodes", lambda: [row | {"NodeID": f"{'f' * 27}{n}{'0' * 28}"} for n in range(5)])
        monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(gcs_address="127.0.0.1:1"))
        monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
        cluster = Cluster(None)
        members = cluster.members()
        assert len({member.name for member in members}) == 5 and cluster.members() == members


def test_two_ray_nodes_on_one_machine_do_not_both_offer_a_gpu():
    def node(name, *uuids):
        gpus = tuple(Gpu(id=index, device=str(index), uuid=uuid) for index, uuid in enumerate(uuids))
        return Member(name, name, "10.0.0.1", len(gpus), hostname="box"), Node(name=name, gpus=gpus)

    inventory = each_gpu_once([node("a", "x", "y", None), node("b", "y", "z", None)])
    assert [[gpu.uuid for gpu in node.gpus] for node in inventory] == [["x", "y", None], ["z", None]]
