"""A deployment stays wanted: while its node is away, when every machine goes down, and through an upgrade."""

import contextlib
import json

import pytest

from tests.cluster.test_detached import FLAGS, HELD, KEY, answer_at, on_gpus, status_at
from tests.support import logical_gpus
from tests.support.commands import NEXT_VERSION, PACKAGE, Detached, go_down, install, muster, versions
from tests.support.deployments import wait_for
from tests.support.keys import bearer
from tests.support.llama import EXPECTED, MODEL, PROMPT
from tests.support.namespaces import RayCluster
from tests.support.streams import Load

pytestmark = pytest.mark.thorough


def test_without_its_node_it_is_pending_and_says_when_to_retry_and_it_serves_when_that_returns(ray_cluster):
    home = ray_cluster[1]
    with on_gpus(ray_cluster, "patient", "--pending-timeout", 2).serving() as launch:
        ray_cluster[2].crash()
        try:
            pending = wait_for(lambda: (now := status_at(home, launch.url))["state"] == "pending" and now, 180)
            assert "GPU" in pending["detail"]
            reply = launch.request("POST", "/v1/completions", json={"prompt": PROMPT}, headers=KEY)
            assert reply.status_code == 503 and int(reply.headers["Retry-After"]) > 0
            assert launch.request("GET", "/health").status_code == 503
        finally:
            ray_cluster.renew(2)
        wait_for(lambda: status_at(home, launch.url)["state"] == "serving", 180)
        assert answer_at(home, launch.url) == EXPECTED


def test_a_whole_cluster_is_killed_and_restored_with_its_revisions_log_keys_and_drained_nodes():
    with contextlib.closing(RayCluster(gpus=(0, 2, 2))) as cluster:
        head, at = cluster[0], ["--address", cluster.address]
        flags = [*FLAGS, *at, "--device", "cuda", "--dtype", "float32"]
        assert muster("drain", "node1", *at, host=head).returncode == 0
        with Detached("back", MODEL, *flags, host=head, program=logical_gpus.MUSTER).serving() as launch:
            assert launch.muster("update", "--max-running-requests", 7).returncode == 0
            refused = muster("keys", "add", "kept", "--deployments", "back", host=head)
            assert f"add --address {cluster.address}" in refused.stderr and not refused.stdout
            added = (muster("keys", "add", name, "--deployments", "back", *at, host=cluster[1]) for name in "ab")
            keys = [bearer(each.stdout.strip()) for each in added]
            assert muster("keys", "revoke", "b", *at, host=head).returncode == 0
            before = launch.muster("logs").stdout
            go_down(launch.processes)
            for host in cluster.hosts:
                host.crash()
            cluster.boot()
            done = muster("restore", host=head, env={"MUSTER_API_KEY": "sesame"}, program=logical_gpus.MUSTER)
            assert done.returncode == 0 and f"back is serving at {launch.url}" in done.stderr, done.stderr
            after = status_at(head, launch.url)
            assert (after["revision"], [rank["node"] for rank in after["ranks"]]) == (2, ["node2"])
            assert answer_at(head, launch.url) == EXPECTED and cluster.python(HELD) != "[]"
            assert launch.muster("logs").stdout.startswith(before)
            assert [launch.request("GET", "/v1/models", headers=each).status_code for each in keys] == [200, 401]
            listed = json.loads(muster("keys", "list", "--json", *at, host=cluster[2]).stdout)["keys"]
            assert [each["name"] for each in listed] == ["a"]
            nodes = json.loads(muster("status", "--all", "--json", *at, host=cluster[2]).stdout)["nodes"]
            assert [node["name"] for node in nodes if node["drained"]] == ["node1"]


def test_an_upgrade_waits_for_every_node_to_have_the_version_and_loses_no_request(ray_cluster, tmp_path):
    head, home, worker = ray_cluster.hosts
    new = install(tmp_path, NEXT_VERSION)
    with contextlib.ExitStack() as installed, on_gpus(ray_cluster, "new", "--fronts", 2).serving() as launch:
        url = status_at(home, launch.url)["fronts"][1]["url"]
        with Load(url, PROMPT, len(EXPECTED), clients=2, around=head.network, headers=KEY) as load:
            installed.enter_context(head.mounted(new, PACKAGE))
            installed.enter_context(home.mounted(new, PACKAGE))
            refused = launch.muster("upgrade")
            assert refused.returncode != 0 and "node2 has" in refused.stderr, refused.stderr
            installed.enter_context(worker.mounted(new, PACKAGE))
            done = launch.muster("upgrade")
            assert done.returncode == 0, done.stderr
            load.goes_on()
        assert load.answers() == {tuple(EXPECTED)}
        after = status_at(home, launch.url)
        assert (versions(after), after["restarts"]) == ({NEXT_VERSION}, 0)
