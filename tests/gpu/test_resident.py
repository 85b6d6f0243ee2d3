"""Weights in the GPU's virtual memory: they outlive a rank, sleep, and are replaced under the same graphs."""

import contextlib
import functools
import os
import signal

import pytest
import torch

from tests.support.checkpoints import FP8, golden, tiny_checkpoint
from tests.support.commands import Background
from tests.support.deployments import wait_for
from tests.support.retrained import retrained, tensors_in
from tests.support.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

PROMPT = golden(FP8)[2][0]
FLAGS = ["--port", 0, "--max-running-requests", 4, "--chunked-prefill-size", 256, "--max-total-tokens", 1 << 20]


@contextlib.contextmanager
def serving(folder, *flags):
    with Background("launch", folder, *FLAGS, *flags) as launch:
        yield launch.serving()


def post(launch, path, **body):
    return launch.request("POST", path, json=body)


def replayed_answer(launch):
    before = launch.status()["ranks"][0]["graph_steps"]
    tokens = launch.greedy(PROMPT, 16)
    wait_for(lambda: launch.status()["ranks"][0]["graph_steps"] >= before + 15, 10, "its steps to be replayed")
    return tokens


@pytest.mark.parametrize(
    ("name", "layout"),
    [(FP8, []), (FP8, ["--tp", 2, "--ranks-per-gpu", 2]), ("kimi_k25", [])],
    ids=["alone", "nccl", "four-bit"],
)
def test_weights_sleep_are_replaced_and_outlive_their_rank(tmp_path, name, layout):
    with serving(new := retrained(name, tmp_path / "new"), *layout) as plain:
        expected = plain.greedy(PROMPT, 16)
    with serving(tiny_checkpoint(name), "--enable-memory-saver", *layout) as launch:
        assert "not kept resident" not in launch.output
        old, ranks = replayed_answer(launch), launch.status()["ranks"]
        for level in (1, 2):
            free = torch.cuda.mem_get_info()[0]
            assert post(launch, f"/sleep?level={level}").json()["success"]
            assert torch.cuda.mem_get_info()[0] - free >= 0.9 * sum(rank["kv_bytes"] for rank in ranks)
            assert post(launch, "/wake_up").json()["success"]
            assert replayed_answer(launch) == old

        assert post(launch, "/update_weights_from_disk", model_path=str(new)).json()["success"]
        assert replayed_answer(launch) == expected != old
        with contextlib.closing(Trainer(functools.partial(post, launch), len(ranks))) as trainer:
            assert trainer.send(tensors_in(tiny_checkpoint(name))).json()["success"]
        assert replayed_answer(launch) == old

        os.kill(ranks[-1]["pid"], signal.SIGKILL)
        wait_for(lambda: launch.status()["restarts"], 60)
        assert launch.greedy(PROMPT, 16) == old
        assert all(rank["mapped"] for rank in launch.status()["ranks"])
        wait_for(lambda: launch.greedy(PROMPT, 16) and launch.status()["ranks"][0]["graph_steps"], 60)
        assert post(launch, "/flush_cache").json()["success"]  # a cached prefix changes the rounding
        assert launch.greedy(PROMPT, 16) == old
