"""A detached deployment under Ray's real autoscaler."""

import contextlib
import time

import httpx
import pytest

from tests.support import fake_engine, relaying
from tests.support.autoscaled import IDLE_S, AutoscaledCluster
from tests.support.commands import Detached
from tests.support.deployments import NO_TLS, wait_for

HOLD_S = 2
REQUEST = {"prompt": [1, 2], "max_tokens": 4}
HOLD_A_WORKER = "ray.util.placement_group([{'worker': 1}], name='held', lifetime='detached')"
LET_IT_GO = "ray.util.remove_placement_group(ray.util.get_placement_group('held'))"


@pytest.mark.thorough
def test_a_lost_node_is_replaced_and_nodes_go_back_once_nothing_of_ours_is_on_them(tmp_path):
    with contextlib.closing(AutoscaledCluster(most_machines=4)) as cluster:
        cluster.python(HOLD_A_WORKER)
        wait_for(lambda: cluster.workers == ["node1"], 120, "a node to launch from")
        flags = ["--address", cluster.address, "--device", "cuda", "--exclude", "node1", "--skip-preflight"]
        flags += ["--host", "0.0.0.0", "--port", 8000, "--dp", 2, "--fronts", 2, "--api-key", "sesame"]
        flags += ["--heartbeat-timeout", 2, "--pending-timeout", HOLD_S, "--engine", "command", "--"]
        flags += relaying.Fakes(tmp_path).options("command")["engine_args"]
        with Detached("kept", relaying.MODEL, *flags, host=cluster[1], env=cluster.own_state(1)) as launch:

            def ask(method, path, host=cluster[1], **options):
                with host.network():
                    url, key = f"http://127.0.0.1:8000{path}", {"Authorization": "Bearer sesame"}
                    return httpx.request(method, url, headers=key, timeout=120, **NO_TLS, **options)

            def places():
                status = ask("GET", "/status").json()
                return status["state"], *([each["node"] for each in status[kind]] for kind in ("ranks", "fronts"))

            launch.serving()
            cluster.python(LET_IT_GO)  # from here on, node 1 has only the controller and a front
            assert places() == ("serving", ["node2", "node3"], ["node1", "node2"])
            assert launch.muster("scale", "--dp", 1).returncode == 0
            wait_for(lambda: cluster.workers == ["node1", "node2"], 120, "the empty node to be given back")

            cluster.in_stock.clear()
            cluster.lose(cluster[2])
            wait_for(lambda: places()[0] == "pending", 120, "the deployment to wait for hardware")
            refused = ask("POST", "/v1/completions", json=REQUEST)
            assert refused.status_code == 503 and int(refused.headers["Retry-After"]) > 0
            assert refused.elapsed.total_seconds() >= HOLD_S

            cluster.in_stock.set()
            wait_for(lambda: places() == ("serving", ["node4"], ["node1", "node4"]), 180, "the new node to serve")
            answer = ask("POST", "/v1/completions", json=REQUEST).json()
            assert answer["choices"][0]["token_ids"] == fake_engine.following([1, 2], 4)

            done = launch.muster("update", "--min-replicas", 0, "--max-replicas", 1, "--scale-down-delay", 1)
            assert done.returncode == 0, done.stderr
            wait_for(lambda: not places()[1], 60, "the last replica to go")
            time.sleep(2 * IDLE_S)
            assert cluster.workers == ["node1", "node4"] and ask("GET", "/status", cluster[4]).is_success
        wait_for(lambda: not cluster.workers, 120, "the nodes to be given back")
