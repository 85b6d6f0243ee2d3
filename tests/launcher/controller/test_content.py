"""A revision is its content: files that change under a deployment never change what it answers."""

import json
import os
import shutil
import signal

import httpx
import psutil
import pytest

from muster.errors import DeploymentError
from tests.front.harness import smollm_folder
from tests.support import sabotage
from tests.support.deployments import deploy, post, wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT, llama
from tests.support.retrained import by_transformers, retrained
from tests.support.streams import Load, Stream, get


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "model")


def answer(deployment):
    return Stream(deployment.url, PROMPT, len(EXPECTED)).result()


def restart_front(deployment):
    (before,) = deployment.status().fronts
    os.kill(before.pid, signal.SIGKILL)
    wait_for(lambda: deployment.status().fronts[0].pid not in (None, before.pid), 120)


def test_a_folder_that_is_overwritten_gives_no_second_set_of_weights(folder, tmp_path):
    with deploy(folder, logical_gpus=2, max_total_tokens=1024) as deployment:
        shutil.copy(retrained("llama", tmp_path / "new") / "model.safetensors", folder)
        with pytest.raises(DeploymentError, match=f"{folder}/model.safetensors has other weights"):
            deployment.scale(2)
        os.kill(deployment.status().ranks[0].pid, signal.SIGKILL)
        assert answer(deployment) == EXPECTED

        shutil.copy(MODEL / "model.safetensors", folder)  # the same weights, with another time
        deployment.scale(2)
        shutil.copy(tmp_path / "new" / "model.safetensors", folder)
        deployment.update_weights(folder)
        assert answer(deployment) == by_transformers(folder, PROMPT) != EXPECTED


def test_a_front_that_finds_no_folder_or_other_files_is_unhealthy_and_tries_again(folder, tmp_path):
    def health():
        return get(f"{deployment.url}/health").status_code

    with deploy(folder, max_total_tokens=1024) as deployment:
        folder.rename(tmp_path / "away")
        restart_front(deployment)
        wait_for(lambda: "a front cannot serve: there is no folder" in deployment.status().detail, 60)
        waiting = Stream(deployment.url, PROMPT, len(EXPECTED))
        assert health() == 503
        (tmp_path / "away" / "chat_template.jinja").write_text("{{ messages }}")
        (tmp_path / "away").rename(folder)
        wait_for(lambda: f"{folder}/chat_template.jinja on" in deployment.status().detail, 60)
        assert health() == 503 and not waiting.tokens
        (folder / "chat_template.jinja").unlink()
        assert waiting.result() == EXPECTED
        wait_for(lambda: health() == 200)


def test_a_template_that_is_edited_gives_the_same_prompt_until_an_update(tmp_path):
    def prompt():
        reply = post(deployment, "/tokenize", messages=[{"role": "user", "content": "Hi"}])
        return post(deployment, "/detokenize", tokens=reply.json()["tokens"]).json()["prompt"]

    shutil.copytree(smollm_folder(), folder := tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (template := tmp_path / "chat.jinja").write_text("Old: {{ messages[0].content }}")
    with deploy(folder, load_format="dummy", max_total_tokens=1024, chat_template=template) as deployment:
        template.write_text("New: {{ messages[0].content }}")
        restart_front(deployment)
        assert prompt() == "Old: Hi"
        deployment.update()
        assert (deployment.status().revision, prompt()) == (2, "New: Hi")


@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_requests_that_a_smaller_cache_could_not_hold_finish_on_the_old_replica(gpus, tmp_path):
    slow = sabotage.slow_steps(0.1, until=tmp_path / "go")
    with llama(logical_gpus=gpus, max_running_requests=1, drain_timeout=0.1, before=slow) as deployment:
        streams = [Stream(deployment.url, PROMPT, 700).under_way(), Stream(deployment.url, PROMPT, 700)]
        wait_for(lambda: deployment.status().waiting)
        deployment.update(max_total_tokens=256, wait=False)
        wait_for(lambda: deployment.status().replicas[0].state == "draining", 120)
        (tmp_path / "go").touch()
        assert [len(stream.result()) for stream in streams] == [700, 700]
        wait_for(lambda: [each.kv_tokens for each in deployment.status().replicas] == [256], 120)


def test_at_zero_replicas_a_folder_is_checked_all_the_same(tmp_path):
    with llama(min_replicas=0, max_replicas=1, scale_down_delay=0.5, enable_memory_saver=True) as deployment:
        wait_for(lambda: not deployment.status().replicas, 60)
        assert get(f"{deployment.url}/health").status_code == 200
        refused = post(deployment, "/update_weights_from_disk", model_path=str(tmp_path / "missing"))
        assert refused.status_code == 400 and f"{tmp_path}/missing does not exist" in refused.json()["message"]
        deployment.update_weights(new := retrained("llama", tmp_path / "new"))
        assert answer(deployment) == by_transformers(new, PROMPT)


def test_a_setting_of_the_fronts_replaces_them_and_loses_no_request(tmp_path):
    slow = sabotage.slow_steps(0.02, until=tmp_path / "go")
    with llama(fronts=2, before=slow) as deployment, httpx.Client(trust_env=False) as kept_alive:
        before, long = deployment.status(), Stream(deployment.url, PROMPT, 900).under_way()
        assert kept_alive.get(f"{deployment.url}/health").status_code == 200
        with Load(deployment.url, PROMPT, 2) as load:
            deployment.update(max_body_bytes=2000)
            load.goes_on()
        (tmp_path / "go").touch()
        assert load.answers() == {tuple(EXPECTED[:2])} and len(long.result()) == 900
        assert kept_alive.get(f"{deployment.url}/health").status_code == 200
        after = deployment.status()
        assert (after.revision, after.ranks[0].pid) == (1, before.ranks[0].pid)
        assert {front.pid for front in before.fronts}.isdisjoint(front.pid for front in after.fronts)
        wait_for(lambda: not any(psutil.pid_exists(front.pid) for front in before.fronts), 60)
        assert post(deployment, "/v1/completions", prompt="x" * 2000).status_code == 413
        assert deployment.status().generated_tokens == 900 + 2 * len(load.streams)
