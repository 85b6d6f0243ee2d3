"""Sleep, waking and new weights, by command and by SGLang's and vLLM's routes, on real ranks."""

import base64
import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from click.testing import CliRunner

from muster.errors import DeploymentError
from muster.launcher.cli.main import cli
from tests.front.test_text import checkpoint
from tests.launcher.controller.test_resident import answer, mapped, restart
from tests.support import sabotage
from tests.support.checkpoints import NEW_TOKENS, golden, oracle, tiny_checkpoint
from tests.support.deployments import deploy, held_shards, post, wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT, llama
from tests.support.retrained import by_transformers, retrained, tensors_in
from tests.support.sabotage import slow_steps
from tests.support.streams import Load, Stream, get
from tests.support.trainer import Trainer

SPARSE = "deepseek_v32"
LONG, LONG_ANSWER = golden(SPARSE)[2]  # of over two pages, which the prefix cache keeps


def done(deployment, path, **body):
    reply = post(deployment, path, **body)
    assert (reply.status_code, reply.json()["success"]) == (200, True), reply.text


def command(*words):
    return CliRunner().invoke(cli, words, catch_exceptions=False).output


@pytest.fixture(scope="module")
def staged():
    options = {"tp": 2, "pp": 2, "max_total_tokens": 32768, "max_restarts": 9, "enable_memory_saver": True}
    with deploy(tiny_checkpoint(SPARSE), name="staged", step_timeout=120, **options) as deployment:
        yield deployment


@pytest.fixture
def sparse(staged):
    yield staged
    staged.update_weights(tiny_checkpoint(SPARSE))
    staged.wake()


def test_asleep_it_is_healthy_holds_no_cache_and_wakes_to_the_same_tokens(sparse):
    assert answer(sparse, LONG) == LONG_ANSWER
    before = sparse.status()
    sizes = [psutil.Process(rank.pid).memory_info().data for rank in before.ranks]
    assert "staged is asleep" in command("sleep", "staged")
    for rank, size in zip(before.ranks, sizes, strict=True):
        assert size - psutil.Process(rank.pid).memory_info().data > 0.9 * rank.kv_bytes

    status, health = sparse.status(), get(f"{sparse.url}/health")
    assert {status.state, *(each.state for each in (*status.replicas, *status.ranks))} == {"sleeping"}
    assert (health.status_code, health.json()["state"]) == (200, "sleeping")
    assert get(f"{sparse.url}/is_sleeping").json() == {"is_sleeping": True}
    refused = Stream(sparse.url, LONG, 1).ended()
    assert (refused.status, refused.error["code"]) == (503, "asleep")
    with pytest.raises(DeploymentError, match="it is asleep"):
        sparse.scale(2)
    with pytest.raises(DeploymentError, match="moves when it is woken"):
        command("drain", status.ranks[0].node)
    command("undrain", status.ranks[0].node)

    assert "staged is awake" in command("wake", "staged")
    assert answer(sparse, LONG) == LONG_ANSWER
    assert [rank.pid for rank in sparse.status().ranks] == [rank.pid for rank in before.ranks]


def test_the_peers_routes_drop_the_weights_and_wake_part_by_part(sparse):
    done(sparse, "/sleep?level=2")
    assert not held_shards(sparse, 0)
    done(sparse, "/wake_up?tags=weights")
    assert held_shards(sparse, 4) and sparse.status().state == "sleeping"
    done(sparse, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert answer(sparse, LONG) == LONG_ANSWER

    def cached():
        usage = post(sparse, "/v1/completions", prompt=LONG, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached() == 128 and get(f"{sparse.url}/flush_cache").status_code == 200 and cached() == 0


def test_a_rank_that_dies_in_its_sleep_is_started_on_waking(sparse):
    done(sparse, "/release_memory_occupation")
    before = sparse.status()
    os.kill(before.ranks[1].pid, signal.SIGKILL)
    wait_for(lambda: not any(psutil.pid_exists(rank.pid) for rank in before.ranks))
    sparse.update_weights(tiny_checkpoint(SPARSE))
    assert ((now := sparse.status()).state, now.restarts) == ("sleeping", before.restarts)
    sparse.wake()
    assert answer(sparse, LONG) == LONG_ANSWER


def test_new_weights_come_between_replies_and_stay_through_a_restart(sparse, tmp_path):
    new = by_transformers(folder := retrained(SPARSE, tmp_path / "new"), LONG)
    with Load(sparse.url, LONG, NEW_TOKENS, clients=1) as load:
        version = sparse.status().weights_version
        done(sparse, "/update_weights_from_disk", model_path=str(folder))
        assert answer(sparse, LONG) == new and sparse.status().weights_version == version + 1
        load.goes_on()
    assert load.answers() == {tuple(LONG_ANSWER), tuple(new)} and new != LONG_ANSWER
    shutil.rmtree(folder)
    restart(sparse, 2)
    assert answer(sparse, LONG) == new


def test_a_plain_state_dict_with_packed_experts_is_taken(sparse, tmp_path):
    new = by_transformers(folder := retrained(SPARSE, tmp_path / "new"), LONG)
    with contextlib.closing(Trainer(functools.partial(post, sparse), 4)) as trainer:
        assert trainer.send(oracle(SPARSE, folder).state_dict()).json()["success"]
    assert answer(sparse, LONG) == new != LONG_ANSWER


LAST = "model.layers.3.self_attn.o_proj.weight"
BIAS = "model.layers.0.self_attn.o_proj.bias"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(LAST), f"has no tensor {LAST}"),
        (lambda tensors: tensors.update({LAST: tensors[LAST][1:]}), "has shape"),
        (lambda tensors: tensors.update({LAST.replace("3", "7"): tensors[LAST].clone()}), "no tensor model.layers.7."),
        (lambda tensors: tensors.update({BIAS: tensors[LAST][:, 0].clone()}), f"this one has no tensor {BIAS}"),
        (lambda tensors: tensors[LAST][-1, -1:].fill_(torch.nan), f"{LAST} holds NaN"),
        (None, "does not exist"),
    ],
)
def test_a_folder_that_one_stage_cannot_use_changes_nothing(sparse, tmp_path, edit, cause):
    folder, version = tmp_path / "new", sparse.status().weights_version
    if edit:
        retrained(SPARSE, folder, edit)
    reply = post(sparse, "/update_weights_from_disk", model_path=str(folder))
    assert (reply.status_code, reply.json()["success"]) == (400, False) and cause in reply.json()["message"]
    assert answer(sparse, LONG) == LONG_ANSWER and sparse.status().weights_version == version


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/sleep?level=3", {}, 400, "level"),
        ("/wake_up?tags=everything", {}, 400, "tags"),
        ("/update_weights_from_disk", {"model_path": "org/name"}, 400, "absolute path"),
        ("/update_weights_from_disk", {"model_path": "/a\0b"}, 400, "model_path"),
        ("/update_weights_from_disk", {"model_path": "/a", "load_format": "pt"}, 400, "load_format"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["gASV"]}, 400, "pickles"),
        ("/update_weights_from_distributed", {"names": ["a"], "dtypes": [], "shapes": []}, 400, "equally long"),
        ("/update_weights_from_distributed", {"names": ["a"], "dtypes": ["bool"], "shapes": [[1]]}, 400, "bool"),
        ("/update_weights_from_distributed", {"names": ["a"], "dtypes": ["float32"], "shapes": [[2**40]]}, 400, "more"),
        ("/update_weights_from_distributed", {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]]}, 400, "no group"),
        (
            "/init_weights_update_group",
            {"master_address": "127.0.0.1", "master_port": 9, "rank_offset": 1, "world_size": 3},
            400,
            "world_size must be at least 5",
        ),
        ("/sleep", {"headers": {"Origin": "https://example.com"}}, 403, "to a browser only with --api-key"),
    ],
)
def test_bad_requests_are_refused(staged, path, body, status, cause):
    reply = post(staged, path, **body)
    assert reply.status_code == status and cause in reply.text and staged.status().state == "serving"


def test_a_trainer_sends_its_weights_in_buckets_to_every_replica(tmp_path):
    new = by_transformers(folder := retrained("llama", tmp_path / "new"), PROMPT)
    tensors = tensors_in(folder)
    first, second = (dict(list(tensors.items())[half::2]) for half in range(2))
    with llama(
        pp=2, dp=2, enable_memory_saver=True, routing="least-loaded", before=sabotage.offload_as_from_a_gpu()
    ) as deployment:
        trainer, norm = Trainer(functools.partial(post, deployment), 4), "model.norm.weight"
        for wrong, cause in (
            ({norm: torch.ones(3)}, "sent with shape"),
            ({"a.b": torch.ones(3)}, "no tensor a.b"),
            ({norm: tensors[norm] / 0}, f"{norm} holds NaN"),
        ):
            reply = trainer.send(first | wrong)
            assert reply.status_code == 400 and cause in reply.text
        assert [answer(deployment) for _ in range(2)] == [EXPECTED] * 2

        done(deployment, "/pause_generation")
        held = Stream(deployment.url, PROMPT, NEW_TOKENS)
        assert [trainer.send(bucket).status_code for bucket in (first, second)] == [200, 200] and not held.tokens
        done(deployment, "/continue_generation")
        assert [held.result(), answer(deployment), answer(deployment)] == [new] * 3

        reply = trainer.send(tensors_in(MODEL), dies_after=9)
        assert reply.status_code == 409 and "did not arrive" in reply.text
        deployment.sleep(drop_weights=True)  # which keeps them all the same, as nothing else has them
        os.kill(pid := deployment.status().ranks[0].pid, signal.SIGKILL)
        wait_for(lambda: not psutil.pid_exists(pid))
        deployment.wake()
        assert [answer(deployment) for _ in range(2)] == [new] * 2
        with pytest.raises(DeploymentError, match="its weights came from a trainer"):
            deployment.scale(3)


def test_slime_finds_an_engine_on_a_public_address_rolls_out_and_sends_new_weights(tmp_path):
    """Its calls, in its order. It has no key to send."""
    new = by_transformers(folder := retrained("llama", tmp_path / "new"), PROMPT)
    with llama(dp=2, host="0.0.0.0", enable_trainer_routes=True) as deployment:

        def asked(path):
            return get(f"{deployment.url}{path}").json()

        def roll_out():
            sampling = {"temperature": 0.5, "top_p": 1e-3, "max_new_tokens": NEW_TOKENS, "no_stop_trim": True}
            sampling["custom_params"] = {"return_top_p_token_ids": True}
            reply = post(deployment, "/generate", input_ids=PROMPT, sampling_params=sampling, return_logprob=True)
            meta = reply.json()["meta_info"]
            assert {logprob for logprob, *_ in meta["output_token_logprobs"]} == {0}
            return array("i", base64.b64decode(meta["top_p_token_ids"])).tolist(), meta["weight_version"]

        found = asked("/server_info")
        assert found.items() >= {"tp_size": 1, "pp_size": 1, "num_gpus": 2, "enable_memory_saver": False}.items()
        assert roll_out() == (EXPECTED, "default")
        with contextlib.closing(Trainer(functools.partial(post, deployment), found["num_gpus"])) as trainer:
            done(deployment, "/pause_generation")
            assert asked("/flush_cache")["success"]
            done(deployment, "/post_process_weights", restore_weights_before_load=True, post_process_quantization=False)
            assert trainer.send(tensors_in(folder), flush_cache=False, weight_version="7").json()["success"]
            assert asked("/get_weight_version")["weight_version"] == asked("/model_info")["weight_version"] == "7"
            done(deployment, "/continue_generation")
        assert roll_out() == (new, "7")

        done(deployment, "/sleep?level=0")
        held = Stream(deployment.url, PROMPT, NEW_TOKENS)
        wait_for(lambda: asked("/v1/loads?include=core")["loads"][0]["num_waiting_reqs"] == 1)
        done(deployment, "/update_weights_from_disk", model_path=str(MODEL), weight_version="8")
        done(deployment, "/wake_up?tags=scheduling")
        assert held.result() == EXPECTED and roll_out() == (EXPECTED, "8")
        assert post(deployment, "/sleep", headers={"Origin": "https://example.com"}).status_code == 403


def test_later_replicas_and_revisions_have_the_new_weights_and_another_model_has_its_own(tmp_path):
    new = by_transformers(folder := retrained("llama", tmp_path / "new"), PROMPT)
    with deploy(checkpoint(shutil.copytree(MODEL, tmp_path / "first")), max_total_tokens=1024) as deployment:
        assert "only with --enable-memory-saver" in post(deployment, "/sleep").text
        deployment.update(max_running_requests=3)
        deployment.update_weights(folder)
        deployment.rollback()
        assert answer(deployment) == new
        deployment.update(tp=2)
        assert mapped(deployment) == [False, False] and answer(deployment) == new
        (template := tmp_path / "chat.jinja").write_text("{{ messages }}")
        deployment.update(chat_template=str(template))
        assert mapped(deployment) == [True, True] and answer(deployment) == new
        deployment.update(shutil.copytree(MODEL, tmp_path / "other"), chat_template=None)
        assert answer(deployment) == EXPECTED


def test_open_requests_finish_first_or_are_cut_and_a_failed_waking_sleeps_on(tmp_path):
    before = sabotage.together(slow_steps(0.1), sabotage.no_memory_while(tmp_path / "taken"))
    with llama(drain_timeout=3600, before=before) as deployment:
        stream = Stream(deployment.url, PROMPT, NEW_TOKENS).under_way()
        deployment.sleep()
        assert stream.result() == EXPECTED

        (tmp_path / "taken").touch()
        with pytest.raises(DeploymentError, match="waking failed: there is no memory for its KV cache"):
            deployment.wake()
        assert deployment.status().state == "sleeping"
        (tmp_path / "taken").unlink()
        deployment.wake()

        deployment.update(drain_timeout=0.2)
        stream = Stream(deployment.url, PROMPT, 900).under_way()
        deployment.update_weights(MODEL)
        assert "--drain-timeout" in stream.ended().error["message"]
        assert answer(deployment) == EXPECTED and deployment.status().restarts == 0


def test_a_sleep_that_the_hosts_memory_cannot_hold_is_refused(tmp_path):
    before = sabotage.together(sabotage.offload_as_from_a_gpu(), sabotage.short_of_host_memory_while(tmp_path / "full"))
    with llama(before=before) as deployment:
        (tmp_path / "full").touch()
        with pytest.raises(DeploymentError, match=r"no memory for its weights on the host .*only 1000 B"):
            deployment.sleep()
        assert answer(deployment) == EXPECTED
        (tmp_path / "full").unlink()
        deployment.sleep()
        deployment.wake()
        assert answer(deployment) == EXPECTED and deployment.status().restarts == 0


def test_on_a_public_address_the_routes_need_a_key():
    with ThreadPoolExecutor(2) as pool:
        options = {"host": "0.0.0.0", "enable_memory_saver": True}
        starts = [pool.submit(llama, name=f"key-{key}", api_key=key, **options) for key in (None, "secret")]
        with starts[0].result() as open_one, starts[1].result() as closed:
            reply = post(open_one, "/sleep")
            assert reply.status_code == 403 and "on 0.0.0.0 only with --api-key" in reply.text
            assert post(closed, "/sleep").status_code == 401
            done(closed, "/sleep", headers={"Authorization": "Bearer secret"})


@pytest.mark.thorough
def test_the_example_trains_between_generations_and_ends_equal_to_transformers(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "train_and_generate.py"
    ran = subprocess.run([sys.executable, example, MODEL, tmp_path], capture_output=True, text=True, timeout=280)
    assert ran.returncode == 0, ran.stderr
    trained, untrained = (by_transformers(folder, [11, 22, 33, 44], 12) for folder in (tmp_path, MODEL))
    assert json.loads(ran.stdout.partition("greedy:")[2]) == trained != untrained
