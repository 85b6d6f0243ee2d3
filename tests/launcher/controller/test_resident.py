"""Weights that outlive their ranks, and the spares that take those ranks' places."""

import contextlib
import functools
import os
import shutil
import signal

import psutil
import pytest

from muster.errors import DeploymentError
from tests.support import sabotage
from tests.support.checkpoints import FP8, NEW_TOKENS, exact_checkpoint, golden, tiny_checkpoint
from tests.support.deployments import deploy, held_shards, post, wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT, llama
from tests.support.retrained import by_transformers, retrained, tensors_in
from tests.support.sabotage import CURSE, on_curse, slow_steps
from tests.support.streams import Stream
from tests.support.trainer import Trainer


def restart(deployment, rank):
    before = deployment.status()
    os.kill(before.ranks[rank].pid, signal.SIGKILL)
    return wait_for(lambda: (now := deployment.status()).restarts > before.restarts and now.state == "serving" and now)


def answer(deployment, prompt=PROMPT):
    return Stream(deployment.url, prompt, NEW_TOKENS).result()


def mapped(deployment):
    return [rank.mapped for rank in deployment.status().ranks]


def spares(deployment):
    return wait_for(lambda: all(pids := [rank.spare_pid for rank in deployment.status().ranks]) and pids)


def test_killed_ranks_come_back_in_their_spares_without_a_checkpoint_and_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("muster.launcher.controller.replica._SPARE_AFTER_S", 0)
    (prompt, tokens), *_ = golden("deepseek_v32")
    folder = shutil.copytree(tiny_checkpoint("deepseek_v32"), tmp_path / "model")
    with deploy(folder, tp=2, pp=2, max_total_tokens=1024, max_restarts=9, before=slow_steps(0.1, starts=1)) as served:
        (folder / "model.safetensors").write_bytes(b"unreadable")
        shards, stream = held_shards(served, 4), Stream(served.url, prompt, NEW_TOKENS).under_way()
        assert mapped(served) == [False] * 4
        restart(served, 3)
        assert stream.result() == tokens and mapped(served) == [True] * 4

        waiting = spares(served)
        assert [rank.pid for rank in restart(served, 0).ranks] == waiting
        os.kill(spares(served)[1], signal.SIGKILL)
        restart(served, 1)

        agent, waiting = served.status().agents[0].pid, spares(served)
        os.kill(agent, signal.SIGKILL)
        wait_for(lambda: served.status().agents[0].pid != agent and not any(map(psutil.pid_exists, waiting)))
        restart(served, 2)
        assert answer(served, prompt) == tokens and held_shards(served, 4) == shards
        watchdog = psutil.Process(served.status().agents[0].pid).parent()
        processes = [watchdog, *watchdog.children(recursive=True)]
    wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes))


@pytest.mark.parametrize("drafts", [None, pytest.param("ngram", marks=pytest.mark.thorough)])
def test_a_restart_serves_while_it_captures_its_graphs(drafts):
    before = sabotage.together(slow_steps(0.05, starts=1), sabotage.rerun_as_graphs(capture_s=0.1))
    with llama(tp=2, pp=2, speculative_algorithm=drafts, before=before) as deployment:
        streams = [Stream(deployment.url, PROMPT, 80, temperature=heat, seed=1) for heat in (0, 1)]
        for stream in streams:
            stream.under_way()
        restart(deployment, 1)
        undisturbed = [Stream(deployment.url, PROMPT, 80, temperature=heat, seed=1) for heat in (0, 1)]
        assert [each.result() for each in streams] == [each.result() for each in undisturbed]
        assert streams[0].tokens[:NEW_TOKENS] == EXPECTED
        wait_for(lambda: answer(deployment) and all(rank.graph_steps for rank in deployment.status().ranks))


def test_a_rank_that_writes_to_its_weights_dies_and_they_are_whole():
    with llama(before=on_curse(sabotage.overwrite_a_weight, starts=1)) as deployment:
        Stream(deployment.url, CURSE, 2).result()
        assert "SIGSEGV" in deployment.status().faults[0].detail
        assert mapped(deployment) == [True] and answer(deployment) == EXPECTED


def test_a_half_loaded_shard_is_not_used():
    with llama(before=sabotage.dies_while_filling(starts=[0], version=1)) as deployment:
        deployment.update_weights(MODEL)
        assert deployment.status().restarts == 1
        assert mapped(deployment) == [False] and answer(deployment) == EXPECTED


def test_a_shard_that_is_laid_out_otherwise_is_not_used():
    with llama(before=sabotage.another_layout_after_a_restart()) as deployment:
        assert not restart(deployment, 0).ranks[0].mapped and answer(deployment) == EXPECTED
        assert restart(deployment, 0).ranks[0].mapped and answer(deployment) == EXPECTED


def test_fp8_weights_are_mapped_and_updated_as_they_are_kept(tmp_path):
    (prompt, tokens), new = golden(FP8)[0], retrained(FP8, tmp_path / "new")
    with deploy(new, max_total_tokens=1024, enable_memory_saver=True, before=sabotage.keeps_fp8()) as deployment:
        with pytest.raises(DeploymentError, match="is not quantised, and cannot replace a matrix that is"):
            deployment.update_weights(exact_checkpoint(FP8))
        assert Stream(deployment.url, prompt, 4).result() != tokens[:4]
        with contextlib.closing(Trainer(functools.partial(post, deployment), 1)) as trainer:
            assert trainer.send(tensors_in(tiny_checkpoint(FP8))).json()["success"]  # with its unused NextN layer
        assert restart(deployment, 0).ranks[0].mapped and Stream(deployment.url, prompt, 4).result() == tokens[:4]


def test_after_ecc_errors_a_rank_loads_and_refuses_a_checkpoint_that_has_changed(tmp_path):
    folder, errors = shutil.copytree(MODEL, tmp_path / "model"), sabotage.gpus_with_ecc_errors(tmp_path)
    with deploy(folder, tp=2, logical_gpus=2, max_total_tokens=1024, before=errors) as served:
        (tmp_path / "1").write_bytes(b".")
        wait_for(lambda: (now := served.status()).restarts and now.state == "serving")
        assert mapped(served) == [True, False] and answer(served) == EXPECTED

        shutil.copy(retrained("llama", tmp_path / "new") / "model.safetensors", folder)
        os.kill(served.status().ranks[0].pid, signal.SIGKILL)
        with pytest.raises(DeploymentError, match=f"{folder}/model.safetensors has other weights"):
            served.wait()


@pytest.mark.parametrize("gpus", [0, 2])
def test_an_update_reuses_the_shards_that_it_leaves_as_they_are(gpus):
    with llama(tp=2, logical_gpus=gpus) as deployment:
        shards = held_shards(deployment, 2)
        deployment.update(max_running_requests=3)
        assert mapped(deployment) == [True, True] and held_shards(deployment, 2) == shards
        deployment.update(tp=1, pp=2)
        assert mapped(deployment) == [False, False] and answer(deployment) == EXPECTED
        assert held_shards(deployment, 2).isdisjoint(shards)


def test_where_memory_cannot_be_shared_it_says_so_and_loads(tmp_path):
    with llama(before=sabotage.no_shared_memory()) as deployment:
        assert "The weights are not kept resident" in "".join(event.message for event in deployment.status().events)
        with pytest.raises(DeploymentError, match=r"it cannot sleep: its memory cannot be shared \(.*File too large"):
            deployment.sleep()
        deployment.update_weights(folder := retrained("llama", tmp_path / "new"))
        assert not restart(deployment, 0).ranks[0].mapped and not held_shards(deployment, 0)
        assert answer(deployment) == by_transformers(folder, PROMPT) != EXPECTED
