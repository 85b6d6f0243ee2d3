"""`muster launch` through Ray, on a real GPU."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.commands import Background, muster
from tests.support.deployments import wait_for
from tests.support.gpus import gpu_processes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

SMALL = ["--port", 0, "--max-running-requests", 4]
SHARING = ["--max-total-tokens", 4096, "--chunked-prefill-size", 256, *SMALL]
TWO_ON_ONE_GPU = ["--ranks-per-gpu", 2, *SHARING]
# DeepSeek-V3.2's own sizes in FP8, cut to three layers of which two are MoE: 26 GiB.
REAL_SIZES = {
    "model_type": "deepseek_v32",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "first_k_dense_replace": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 163840,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale_all_dim": 1.0},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def prompt(length, vocab=1024):
    return random.Random(length).choices(range(vocab), k=length)


def graph_steps_reach(launch, count):
    def ranks():
        found = launch.status()["ranks"]
        return all(rank["graph_steps"] >= count for rank in found) and found

    return wait_for(ranks, 10, f"{count} replayed steps on every rank")


def test_real_sizes_decode_from_graphs_at_32k(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(REAL_SIZES))
    (planned,) = json.loads(muster("plan", tmp_path, "--json").stdout)["ranks"]
    with Background("launch", tmp_path, "--load-format", "dummy", "--max-total-tokens", 65536, *SMALL) as launch:
        launch.serving()
        long, short = prompt(32768, 32768), prompt(3000, 32768)
        tokens = launch.greedy(long, 33)
        (rank,) = graph_steps_reach(launch, 32)  # all but the first token, which prefill gives
        with ThreadPoolExecutor(2) as clients:
            together = list(clients.map(launch.greedy, (long, short), (16, 16)))
        print(launch.output, rank, tokens)

        assert len(tokens) == 33 and len(set(tokens)) > 4
        assert [len(each) for each in together] == [16, 16]
        backend = rank["attention_backend"].removesuffix(" with FlashMLA")  # where that is installed
        assert backend == ("hopper" if torch.cuda.get_device_capability() == (9, 0) else "triton")
        assert backend in planned["attention_backends"] and rank["graph_batch_sizes"]
        assert rank["kv_bytes"] == pytest.approx(65536 * 3 * (656 + 132), rel=0.02)
        assert rank["gpu"]["memory_used_bytes"] > rank["weight_bytes"]
        launch.process.send_signal(signal.SIGINT)
        assert launch.process.wait(60) == 0
        assert launch.processes() == []


def test_tp_2_by_pp_2_runs_over_nccl_with_what_a_container_passes_down():
    """With four GPUs, each rank has its own. With fewer, all share the first."""
    inherited = {"LOCAL_RANK": "0", "PYTORCH_ALLOC_CONF": "expandable_segments:True", "NCCL_DEBUG": "WARN"}
    per_gpu = 1 if torch.cuda.device_count() >= 4 else 4
    layout = ["--tp", 2, "--pp", 2, "--ranks-per-gpu", per_gpu]
    with Background("launch", "demo", *layout, *SHARING, env=inherited) as launch:
        tokens = launch.serving().greedy(prompt(300), 17)
        ranks = graph_steps_reach(launch, 16)
        print(launch.output, *ranks, tokens, sep="\n")
        assert len(tokens) == 17 and len(set(tokens)) > 4
        assert [(rank["pp_rank"], rank["tp_rank"]) for rank in ranks] == [(0, 0), (0, 1), (1, 0), (1, 1)]
        assert len({rank["gpu_id"] for rank in ranks}) == 4 // per_gpu


@pytest.mark.parametrize(
    ("flags", "said"), [([], "CC=absent-cc is no program"), (["--skip-preflight"], "its first kernel failed")]
)
def test_a_missing_compiler_shows_before_the_weights_load(tmp_path, flags, said):
    env = {"CC": "absent-cc", "TRITON_CACHE_DIR": str(tmp_path), "COLUMNS": "300"}
    done = muster("launch", "demo", *SHARING, *flags, env=env, timeout=240)
    print(done.stderr)
    assert done.returncode == 1 and said in done.stderr
    assert flags or "loading" not in done.stderr  # a rank counts its first kernel as loading


def test_a_killed_nccl_rank_is_recovered_and_its_memory_freed():
    with Background("launch", "demo", "--tp", 2, *TWO_ON_ONE_GPU) as launch:
        before = launch.serving().greedy(prompt(300), 17)
        old = {rank["pid"] for rank in graph_steps_reach(launch, 16)}
        assert old <= gpu_processes()

        with ThreadPoolExecutor(1) as client:
            generated = launch.status()["generated_tokens"]
            open_request = client.submit(launch.greedy, prompt(200), 120)
            wait_for(lambda: launch.status()["generated_tokens"] > generated + 5)
            os.kill(launch.status()["ranks"][1]["pid"], signal.SIGKILL)
            assert len(open_request.result()) == 120

        status = launch.status()
        print(launch.output)
        assert (status["state"], status["restarts"]) == ("serving", 1)
        assert (status["faults"][0]["kind"], status["faults"][0]["rank"]) == ("dead", 1)
        assert not old & gpu_processes()
        assert launch.greedy(prompt(300), 17) == before


def test_the_demo_takes_the_gpu():
    done = muster("demo", env={"COLUMNS": "200"}, timeout=240)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "from graphs" in done.stdout
