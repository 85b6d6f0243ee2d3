"""Real launches on the CPUs of the shared cluster, whose hostnames resolve to 127.0.1.1."""

import contextlib
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support import paced
from tests.support.checkpoints import FP8, NEW_TOKENS, golden, tiny_checkpoint
from tests.support.commands import Background, muster
from tests.support.deployments import wait_for
from tests.support.hub import REPO, Hub
from tests.support.streams import Stream


def arguments(cluster, model, *flags):
    return "launch", model, "--address", cluster.address, "--device", "cpu", "--port", 0, *flags


def assert_golden(launch, name):
    assert [launch.greedy(prompt, NEW_TOKENS) for prompt, _ in golden(name)] == [tokens for _, tokens in golden(name)]


@pytest.fixture
def hub(ray_cluster, tmp_path):
    """A hub on node 0. Only the driver knows its address and token, and each node has a cache of its own."""
    cache = Path(ray_cluster.environment["HF_HOME"])
    cache.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as closers:
        for host in ray_cluster.hosts:
            (tmp_path / host.name).mkdir()
            closers.enter_context(host.mounted(tmp_path / host.name, cache))
        (tmp_path / "node0/token").write_text("hf_secret")
        with ray_cluster[0].network():
            hub = closers.enter_context(Hub(tiny_checkpoint(FP8), ray_cluster[0].address, token="hf_secret"))
        hub.cache = cache
        yield hub


@pytest.mark.thorough
def test_attention_groups_on_two_nodes_lose_no_request_with_a_rank(ray_cluster):
    flags = "--tp", 2, "--attn-dp-size", 2, "--ep", 2, "--nnodes", 2, "--skip-preflight"
    command, cases = arguments(ray_cluster, tiny_checkpoint("deepseek_v32"), *flags), golden("deepseek_v32")
    with Background(*command, host=ray_cluster[0], program=paced.MUSTER).serving() as launch:

        def ask():
            with ray_cluster[0].network():
                return [Stream(launch.url, prompt, 100) for prompt, _ in cases]

        ranks = launch.status()["ranks"]
        assert len({rank["node"] for rank in ranks}) == 2
        streams = [stream.under_way() for stream in ask()]
        psutil.Process(ranks[1]["pid"]).kill()
        assert not any(stream.finished for stream in streams)
        resumed = [stream.result() for stream in streams]
        assert resumed == [stream.result() for stream in ask()]
        assert [tokens[:NEW_TOKENS] for tokens in resumed] == [tokens for _, tokens in cases]
        assert launch.status()["restarts"] == 1


def test_tp_across_two_nodes_with_weights_that_each_downloads(ray_cluster, hub):
    """The driver is on the head, which has no rank."""
    command = arguments(ray_cluster, REPO, "--tp", 2, "--nnodes", 2, "--exclude", "node0")
    hub.hang_at = 100_000
    with Background(*command, host=ray_cluster[0], env=hub.environment) as launch:
        launch.wait_for_line(rf"downloading {REPO} to 2 nodes; node. is furthest behind: .* of \d")
        wait_for(lambda: len(hub.transfers) == 6)
        launch.process.send_signal(signal.SIGINT)
        assert launch.process.wait(30) == 0
    wait_for(lambda: not [pid for host in ray_cluster.hosts for pid in host.processes() if is_downloader(pid)])

    hub.release()
    hub.transfers.clear()
    with Background(*command, host=ray_cluster[0], env=hub.environment).serving() as launch:
        assert [rank["node"] for rank in launch.status()["ranks"]] == ["node1", "node2"]
        assert_golden(launch, FP8)
        assert "hf_secret" not in launch.output
    fetched = sorted((each.client, each.name) for each in hub.transfers)
    assert fetched == [(ray_cluster[index].address, name) for index in (1, 2) for name in hub.shards]


@pytest.mark.thorough
def test_a_stop_does_not_wait_for_the_download_of_a_replica_that_has_moved(ray_cluster, hub):
    """Its second front is on a node that has neither the tokenizer nor the hub's token."""
    flags = ["--exclude", "node0", "--fronts", 2, "--front-nodes", "node2", "--heartbeat-timeout", 3]
    command = arguments(ray_cluster, REPO, *flags, "--drain-timeout", 2)
    with Background(*command, host=ray_cluster[0], env=hub.environment).serving() as launch:
        assert launch.status()["ranks"][0]["node"] == "node1"
        hub.hang_at = 100_000
        try:
            ray_cluster[1].crash()
            wait_for(lambda: ray_cluster[2].address in {each.client for each in hub.transfers}, 120)
            with ray_cluster[0].network():
                waiting = Stream(launch.url, [1], 1)
            wait_for(lambda: launch.status()["waiting"])
            launch.process.terminate()
            assert launch.process.wait(60) == 0 and "stopped" in waiting.ended().error["message"]
            wait_for(lambda: not any(map(is_downloader, ray_cluster[2].processes())))
        finally:
            ray_cluster.renew(1)


def is_downloader(pid):
    with contextlib.suppress(psutil.Error):
        return "muster.downloads.download" in psutil.Process(pid).cmdline()


@pytest.mark.thorough
def test_pp_across_three_nodes_with_each_nodes_own_nic(ray_cluster):
    """No node has the driver's NIC. Its torch setting makes each rank leave a file, in a folder of the node's own."""
    drivers = {"GLOO_SOCKET_IFNAME": "ib9", "TORCH_LOGS_OUT": f"{ray_cluster.folder}/ray/torch.log"}
    command = arguments(ray_cluster, tiny_checkpoint("deepseek_v32"), "--pp", 3, "--nnodes", 3)
    with Background(*command, host=ray_cluster[0], env=drivers).serving() as launch:
        assert_golden(launch, "deepseek_v32")
        for rank, host in zip(launch.status()["ranks"], ray_cluster.hosts, strict=True):
            assert rank["node"] == host.name and rank["pid"] in host.processes()
            assert (ray_cluster.folder / host.name / "torch.log").exists()


@pytest.mark.thorough
def test_replicas_on_two_nodes_take_requests_by_load(ray_cluster):
    command = arguments(ray_cluster, tiny_checkpoint("qwen3"), "--dp", 2, "--nnodes", 2)
    with Background(*command, host=ray_cluster[0]).serving() as launch, ThreadPoolExecutor() as pool:
        assert [rank["node"] for rank in launch.status()["ranks"]] == ["node0", "node1"]
        pool.submit(launch.greedy, [1], 4000)
        busy = wait_for(lambda: [each for each in launch.status()["replicas"] if each["requests"]])[0]["dp_rank"]
        assert_golden(launch, "qwen3")
        status = launch.status()
        assert status["replicas"][busy]["requests"] == 1, "the long request must outlast the short ones"
        wait_for(lambda: launch.status()["ranks"][1 - busy]["steps"] >= 3 * NEW_TOKENS)  # it served all three
        launch.process.send_signal(signal.SIGINT)


def test_a_nic_that_a_node_lacks_is_refused_with_its_list(ray_cluster):
    done = muster(*arguments(ray_cluster, "demo", "--pp", 2, "--nnodes", 2, "--nic", "eth0"), host=ray_cluster[0])
    assert done.returncode == 2
    assert "--nic eth0: node node1 has no such interface" in done.stderr and "eno1 (10.77.0.2)" in done.stderr


def test_files_that_a_node_lacks_are_named_before_any_loading(ray_cluster, tmp_path):
    model, lacking, empty = tmp_path / "models/tiny", tmp_path / "lacking", tmp_path / "empty"
    for copy in (model, lacking):
        shutil.copytree(tiny_checkpoint(FP8), copy)
    (lacking / (shard := "model-00002-of-00003.safetensors")).unlink()
    empty.mkdir()
    command = arguments(ray_cluster, model, "--pp", 3, "--nnodes", 3)
    with ray_cluster[1].mounted(lacking, model), ray_cluster[2].mounted(empty, model.parent):
        done, without_folder = (muster(*command, host=ray_cluster[index]) for index in (0, 2))
    assert done.returncode == 2 and "rank 0" not in done.stderr
    assert f"on node1: {model / shard} is missing" in done.stderr
    assert f"on node2: the model folder {model} does not exist" in done.stderr
    assert without_folder.returncode == 2
    assert f"no folder {model} on node2, where this command runs. It needs the model's config" in without_folder.stderr


@pytest.mark.thorough
def test_a_disk_that_is_too_small_is_refused_before_any_weights_are_fetched(ray_cluster, hub):
    ray_cluster[1].run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", hub.cache)
    try:
        done = muster(*arguments(ray_cluster, REPO, "--exclude", "node0"), host=ray_cluster[0], env=hub.environment)
    finally:
        ray_cluster[1].run("umount", "--lazy", hub.cache)
    assert done.returncode == 2 and not hub.transfers
    assert "on node1:" in done.stderr and f"more in {hub.cache}/hub, which has " in done.stderr
