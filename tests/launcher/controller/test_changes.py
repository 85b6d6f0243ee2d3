"""Scaling, rolling out and draining, on one machine and under load."""

import functools
import os
import shutil
import signal

import pytest

from muster.cluster.placement import Site
from muster.configs.options import load_settings
from muster.errors import ConfigError, DeploymentError, ModelError
from muster.launcher.api import changes
from muster.launcher.api.drain import drain, undrain
from muster.launcher.registry.local import LocalRegistry
from tests.support import deployments, sabotage
from tests.support.deployments import deploy, held_gpus, wait_for
from tests.support.llama import EXPECTED, MODEL, OTHER, PROMPT, llama, others_answer
from tests.support.sabotage import slow_steps, while_loading, with_running_requests
from tests.support.streams import Load, Stream, get

OLD = tuple(EXPECTED)
BROKEN = 7  # a --max-running-requests with which ranks crash as they load
BREAKS = with_running_requests(BROKEN, while_loading(sabotage.raise_an_error, rank=0))


def load_on(deployment, **fields):
    return Load(deployment.url, PROMPT, len(EXPECTED), **fields)


def revisions(deployment):
    return [(replica.revision, replica.state) for replica in deployment.status().replicas]


def pids(deployment):
    return [rank.pid for rank in deployment.status().ranks]


def answer(deployment, **fields):
    return tuple(Stream(deployment.url, PROMPT, len(EXPECTED), **fields).result())


def test_scaling_adds_and_frees_gpus_and_what_does_not_fit_changes_nothing():
    with llama(logical_gpus=3) as deployment, load_on(deployment) as load:
        (first,) = pids(deployment)
        with pytest.raises(DeploymentError, match=r"no room for 3 more beside its 1 replica: .* needs 3 GPUs.* 2"):
            deployment.scale(4)
        assert pids(deployment) == [first] and "failed: no room" in deployment.status().change

        deployment.scale(3)
        assert revisions(deployment) == [(1, "serving")] * 3 and deployment.plan.dp == 3
        assert deployment.status().change is None
        load.goes_on()
        deployment.scale(1)
        assert len(pids(deployment)) == 1
        wait_for(lambda: len(held_gpus(deployment)) == 1)
    assert load.answers() == {OLD}


@pytest.mark.parametrize(("replicas", "gpus"), [(2, 3), pytest.param(1, 1, marks=pytest.mark.thorough)])
def test_new_weights_roll_out_and_back_and_no_reply_mixes_them(replicas, gpus):
    fewest, most = replicas, 0

    def count(status):
        nonlocal fewest, most
        fewest = min(fewest, sum(replica.state == "serving" for replica in status.replicas))
        most = max(most, len(status.replicas))

    with llama(dp=replicas, logical_gpus=gpus, before=slow_steps(0.005)) as deployment:
        with load_on(deployment, model=str(MODEL)) as load:
            changes.follow(deployment._client, changes.update(deployment._client, {"model": str(OTHER)}), count)
            status = deployment.status()
            assert (status.revision, status.model) == (2, str(OTHER))
            assert revisions(deployment) == [(2, "serving")] * replicas
            assert answer(deployment, model=str(OTHER)) == others_answer()
            load.goes_on()

            deployment.rollback()
            assert revisions(deployment) == [(1, "serving")] * replicas and answer(deployment) == OLD
        wait_for(lambda: len(held_gpus(deployment)) == replicas)
    assert load.answers() == {OLD, others_answer()}
    assert most <= gpus and fewest >= (replicas if gpus > replicas else replicas - 1)


def print_threads(spec):
    print(f"{os.environ['OMP_NUM_THREADS']} threads")


def test_a_new_revision_gets_the_same_share_of_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(deployments, "Site", functools.partial(Site, cpus=12))
    with llama(dp=2, before=print_threads) as deployment:
        deployment.update(max_running_requests=4)
        lines = [line.text for page in deployment._client.lines(follow=False) for line in page]
    assert [line for line in lines if line.endswith(" threads")] == ["6 threads"] * 4


def test_a_revision_that_fails_is_undone():
    with llama(logical_gpus=1, before=BREAKS) as deployment, load_on(deployment) as load:
        with pytest.raises(DeploymentError, match=r"(?s)rolling out revision 2 failed: rank .* crashed.*at revision 1"):
            deployment.update(OTHER, max_running_requests=BROKEN)
        status = deployment.status()
        assert (status.state, status.revision, revisions(deployment)) == ("serving", 1, [(1, "serving")])
        with pytest.raises(ConfigError, match="no revision served before revision 1"):
            deployment.rollback()
        load.goes_on()

        deployment.update(max_running_requests=4)
        assert revisions(deployment) == [(3, "serving")]
    assert load.answers() == {OLD}


def test_what_can_be_known_beforehand_takes_no_replica_down(tmp_path):
    shutil.copy(MODEL / "config.json", tmp_path)
    (template := tmp_path / "broken.jinja").write_text("{% for %}")
    with llama(logical_gpus=1, api_key="sesame") as deployment:
        before = pids(deployment)
        for error, words, flags in [
            (DeploymentError, "needs 2 GPUs", {"tp": 2}),
            (DeploymentError, "safetensors", {"model": tmp_path}),
            (DeploymentError, "template", {"chat_template": template}),
            (ModelError, "there is no folder", {"model": tmp_path / "absent"}),
            (ConfigError, r"(?s)--host cannot change.*--port cannot change", {"port": 1234, "host": "::1"}),
            (ConfigError, "--min-replicas needs --max-replicas", {"min_replicas": 0}),
            (ConfigError, "tensor_parallel", {"tensor_parallel": 2}),
            (ConfigError, "--dp auto is for a launch", {"dp": "auto"}),
        ]:
            with pytest.raises(error, match=words):
                deployment.update(**flags)
        with pytest.raises(ConfigError, match="at least 1"):
            deployment.scale(0)
        deployment.update(MODEL, api_key="sesame", max_total_tokens=1024)
        deployment.update(max_queued_requests=5, routing="least-loaded")
        assert pids(deployment) == before and deployment.status().revision == 1
        assert deployment._attached.controller.fronts.table.max_queued == 5


def test_a_reply_that_no_other_replica_could_finish_is_waited_for_and_outlives_a_crash(tmp_path):
    with llama(logical_gpus=2, drain_timeout=0.1, before=slow_steps(0.2, until=tmp_path / "go")) as deployment:
        stream = Stream(deployment.url, PROMPT, 400).under_way()
        (old,) = pids(deployment)
        deployment.update(OTHER, wait=False)
        wait_for(lambda: revisions(deployment) == [(1, "draining"), (2, "serving")], 120)
        assert answer(deployment) == others_answer() and not stream.finished
        os.kill(old, signal.SIGKILL)
        (tmp_path / "go").touch()
        assert len(stream.result()) == 400 and stream.tokens[:16] == EXPECTED
        wait_for(lambda: revisions(deployment) == [(2, "serving")], 120)


def test_new_files_in_the_same_folder_are_a_new_revision(tmp_path):
    shutil.copytree(MODEL, folder := tmp_path / "model")
    with deploy(folder, max_total_tokens=1024) as deployment:
        same = load_settings({"model": str(folder), "port": 0, "device": "cpu", "max_total_tokens": 1024})
        assert changes.match(deployment._client, same, dry_run=True).details == ()
        shutil.rmtree(folder)
        shutil.copytree(OTHER, folder)
        assert changes.match(deployment._client, same, dry_run=True).details == ("the model's files: changed",)
        assert answer(deployment) == OLD
        deployment.update()
        assert (deployment.status().revision, answer(deployment)) == (2, others_answer())


@pytest.mark.thorough
def test_replicas_follow_the_load_down_to_none_and_up_again(tmp_path):
    flags = {"min_replicas": 0, "max_replicas": 2, "scale_down_delay": 1, "max_running_requests": 2}
    with llama(logical_gpus=3, before=slow_steps(0.02), **flags) as deployment:
        wait_for(lambda: not deployment.status().replicas and not held_gpus(deployment))
        assert get(f"{deployment.url}/health").status_code == get(f"{deployment.url}/v1/models").status_code == 200
        assert answer(deployment) == OLD
        with load_on(deployment, clients=8) as load:
            wait_for(lambda: revisions(deployment) == [(1, "serving")] * 2, 120)
            with pytest.raises(ConfigError, match="not between --min-replicas 0 and --max-replicas 2"):
                deployment.scale(3)
        wait_for(lambda: not deployment.status().replicas)
        with pytest.raises(DeploymentError, match="needs 4 GPUs"):
            deployment.update(tp=4)
        deployment.update(min_replicas=None, max_replicas=None)
        assert revisions(deployment) == [(1, "serving")]
    assert load.answers() == {OLD}


def test_a_drain_without_room_leaves_it_serving_and_undrain_takes_a_retired_gpu_back(tmp_path):
    with llama(logical_gpus=2, heartbeat_timeout=1, before=sabotage.gpus_with_ecc_errors(tmp_path)) as deployment:
        (tmp_path / "0").write_text("x")
        wait_for(lambda: (now := deployment.status()).ranks[0].gpu_id == 1 and now.state == "serving", 120)
        node, before = deployment.status().ranks[0].node, pids(deployment)
        with pytest.raises(DeploymentError, match="no room"):
            deployment.scale(2)
        with pytest.raises(ConfigError, match=f"there is no node .* did you mean '{node}'"):
            drain(LocalRegistry(), node + "x")

        with pytest.raises(DeploymentError, match=rf"(?s){node} is not empty.*serves on there.*drained: {node}"):
            drain(LocalRegistry(), node)
        status = deployment.status()
        assert (status.state, status.drained, pids(deployment)) == ("serving", (node,), before)
        deployment.scale(1)
        with pytest.raises(DeploymentError, match=f"drained: {node}"):
            deployment.update(max_running_requests=4)
        assert pids(deployment) == before

        undrain(LocalRegistry(), node)
        deployment.scale(2)
        assert [rank.gpu_id for rank in deployment.status().ranks] == [1, 0]
