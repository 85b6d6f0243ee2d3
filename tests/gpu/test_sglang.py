"""Real SGLang as a replica, where it is installed beside muster."""

import importlib.util
import json
import os
import signal
import sys
import time

import httpx
import psutil
import pytest
import torch

from tests.support.commands import Background, muster
from tests.support.deployments import wait_for
from tests.support.gpus import gpu_processes

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or importlib.util.find_spec("sglang") is None, reason="needs a CUDA GPU and SGLang"
)

PROMPT, TOKENS = list(range(10, 60)), 400
SIZES = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 1024}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 2048}
OURS = ["--port", 0, "--max-total-tokens", 4096, "--max-running-requests", 4, "--disable-cuda-graph"]
OURS += ["--disable-prefix-cache", "--max-restarts", 1]
ITS_OWN = "--attention-backend triton --sampling-backend pytorch --grammar-backend none --skip-tokenizer-init"
ITS_OWN += " --disable-overlap-schedule --mem-fraction-static 0.9"
# SGLang's own PyTorch versions of the kernels that it would take minutes to build with nvcc.
PLUGIN = """
import sys

def register():
    if "sglang.srt.managers.scheduler" not in sys.modules:  # not the process that computes
        return
    from sglang.srt.layers.utils import MultiPlatformOp
    from sglang.srt.mem_cache import memory_pool
    from sglang.srt.model_executor import forward_batch_info

    MultiPlatformOp.dispatch_forward = lambda op: op.forward_native
    memory_pool.can_use_store_cache = lambda size: False
    forward_batch_info.clamp_position = forward_batch_info._clamp_position_native
"""


def random_llama(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**SIZES, initializer_range=0.1)).to(torch.bfloat16).save_pretrained(folder)
    return folder


def with_plugin(folder):
    (info := folder / "no_nvcc-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: no_nvcc\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nno_nvcc = no_nvcc:register\n")
    (folder / "no_nvcc.py").write_text(PLUGIN)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def events(launch, prompt, tokens):
    """Each with the time that it came."""
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    with httpx.stream("POST", f"{launch.url}/generate", json=body, timeout=240, trust_env=False) as reply:
        assert reply.status_code == 200, reply.read()
        for line in filter(None, reply.iter_lines()):
            if line != "data: [DONE]":
                event = json.loads(line.removeprefix("data: "))
                assert "error" not in event, event
                yield time.monotonic(), event


def test_sglang_is_killed_in_mid_stream_and_the_stream_goes_on(tmp_path):
    model, env = random_llama(tmp_path / "model"), with_plugin(tmp_path / "plugin")
    flags = "--name", "sglang", "--engine", "sglang", "--python", sys.executable, *OURS, "--", *ITS_OWN.split()
    began = time.monotonic()
    with Background("launch", model, *flags, env=env) as launch:
        try:
            (rank,) = launch.serving(240).status()["ranks"]
            print(f"serving after {time.monotonic() - began:.0f} s")
            family = {rank["pid"], *(child.pid for child in psutil.Process(rank["pid"]).children(recursive=True))}
            on_the_gpu, times, seen = family & gpu_processes(), [], []
            for at, event in events(launch, PROMPT, TOKENS):
                times.append(at)
                seen.append(event["output_ids"])
                if len(seen) == 10:
                    os.kill(rank["pid"], signal.SIGKILL)
            pause_s, before = max((times[n + 1] - times[n], seen[n]) for n in range(9, len(seen) - 1))
            print(f"{len(seen[-1])} tokens, with a pause of {pause_s:.1f} s after {len(before)}")

            counts = event["meta_info"]["prompt_tokens"], event["meta_info"]["completion_tokens"]
            assert len(seen[-1]) == TOKENS and counts == (len(PROMPT), TOKENS) and len(set(seen[-1])) > 4
            assert all(ids == seen[-1][: len(ids)] for ids in seen)
            status = wait_for(lambda: (now := launch.status())["state"] == "serving" and now)
            assert status["restarts"] == 1 and "was killed by SIGKILL" in status["faults"][0]["detail"]
            assert on_the_gpu and not family & gpu_processes() and not any(map(psutil.pid_exists, family))
            *_, (_, unbroken) = events(launch, PROMPT + before, 16)
            assert unbroken["output_ids"] == seen[-1][len(before) :][:16]
        finally:
            print(launch.output, muster("logs", "sglang").stdout)
        launch.process.send_signal(signal.SIGINT)
        assert launch.process.wait(60) == 0 and launch.processes() == []
