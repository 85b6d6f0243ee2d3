"""`muster apply` on a shared cluster, with fronts on several nodes."""

import pytest

from tests.cluster.test_detached import HELD, own_processes
from tests.support import logical_gpus
from tests.support.applying import Applied
from tests.support.deployments import wait_for
from tests.support.fake_engine import following
from tests.support.llama import EXPECTED, MODEL, PROMPT
from tests.support.relaying import Fakes
from tests.support.streams import Stream, get


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_every_front_on_the_port_reaches_every_model_also_on_another_node(ray_cluster, tmp_path):
    head, at = ray_cluster[0], ["--address", ray_cluster.address]
    common = {"port": 8000, "host": "0.0.0.0", "device": "cuda", "skip-preflight": True}
    chat = {"model": MODEL, "served-model-name": "chat", "dtype": "float32", "fronts": 3, "front-nodes": "node0,node2"}
    code = Fakes(tmp_path).options("command") | {"served-model-name": "code", "fronts": 2, "front-nodes": "node2"}
    too_big = {"dp": 7, "served-model-name": "big"}
    expected = {"chat": EXPECTED, "code": following(PROMPT, len(EXPECTED))}

    def served_at(url):
        with head.network():
            names = [each["id"] for each in get(f"{url}/v1/models").json()["data"]]
            return {name: Stream(url, PROMPT, len(EXPECTED), model=name).result() for name in names}

    with Applied(tmp_path, host=ray_cluster[1], flags=at, program=logical_gpus.MUSTER) as applied:
        complaint = applied.apply({"chat": chat, "code": code | {"dp": 6}, "big": chat | too_big}, exits=2, **common)
        assert "big: tp=1 x pp=1 x dp=7 needs 7 GPUs" in complaint
        assert "together they need 7 GPUs (chat 1, code 6), but the cluster has 6" in complaint
        assert not own_processes(*ray_cluster.hosts)

        applied.apply({"chat": chat, "code": code}, **common)
        statuses = [applied.status(name) for name in expected]
        assert len({(rank["node"], rank["gpu_id"]) for status in statuses for rank in status["ranks"]}) == 2
        urls = {front["node"]: front["url"] for front in statuses[0]["fronts"]}
        assert [served_at(urls[host.name]) for host in ray_cluster.hosts] == [expected] * 3

        with Applied(tmp_path, host=ray_cluster[1]) as without_the_cluster:
            assert without_the_cluster.apply({}, "--prune") == "Nothing to change.\n"
        with Applied(tmp_path, host=head, flags=at) as from_another_node:
            assert from_another_node.apply({"code": code}, "--prune", **common).startswith("stop   chat\nkeep   code\n")
            assert [served_at(urls[node]) for node in ("node1", "node2")] == [{"code": expected["code"]}] * 2
            from_another_node.apply({}, "--prune")
        assert ray_cluster.python(HELD) == "[]"
        wait_for(lambda: not own_processes(*ray_cluster.hosts))
