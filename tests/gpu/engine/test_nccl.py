"""Tensor and pipeline parallelism over NCCL, with all ranks on one GPU. This proves the code path, not its speed."""

import json

import pytest
import torch
from msgspec.structs import replace

from muster.configs.hf_config import read_geometry
from muster.protocol.requests import Sampling
from tests.support.checkpoints import FP8, tiny_checkpoint
from tests.support.deployments import deploy, wait_for
from tests.support.engines import (
    LocalEngine,
    logprob_errors,
    median_error,
    over_http,
    random_requests,
    teacher_forced,
    without_choices,
)
from tests.support.nextn import with_nextn
from tests.support.sabotage import expect_transports

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

SMALL = {"device": "cuda", "max_total_tokens": 8192, "max_running_requests": 4, "chunked_prefill_size": 512}


def ask(model, requests, *, tp=1, pp=1, **options):
    with deploy(model, tp=tp, pp=pp, ranks_per_gpu=tp * pp, **SMALL, **options) as deployment:
        outputs = over_http(deployment, requests)
        wait_for(lambda: all(rank.graph_steps for rank in deployment.status().ranks), what="replays on every rank")
        return outputs


def with_a_shared_selection(folder):
    config = json.loads((tiny_checkpoint(FP8) / "config.json").read_text())
    del config["quantization_config"]
    # The second stage begins with a layer that reuses the first stage's selection.
    config |= {"model_type": "glm_moe_dsa", "num_hidden_layers": 4, "index_topk": 128, "mlp_layer_types": None}
    config["indexer_types"] = ["full", "full", "shared", "shared"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (1, 2), (2, 2)])
def test_ranks_that_replay_graphs_agree_with_one_eager_rank(tmp_path, tp, pp):
    with_a_shared_selection(tmp_path)
    requests = random_requests([700, 60, 300, 127, 5, 190], 256, max_tokens=8, logprobs=20)
    outputs = ask(tmp_path, requests, tp=tp, pp=pp, load_format="dummy", pp_layers=[4 // pp] * pp)

    alone = LocalEngine(read_geometry(tmp_path), disable_cuda_graph=True, **SMALL).run(requests)
    errors = logprob_errors(outputs, alone, first=1)
    assert median_error(f"tp {tp}, pp {pp}", errors) < 0.08 and len(errors) >= 6


@pytest.mark.parametrize(("tp", "pp"), [(2, 2), (1, 3)])
def test_ranks_that_speculate_agree_with_one_that_does_not(tmp_path, tp, pp):
    folder, requests = (
        with_nextn("deepseek_v3", tmp_path),
        random_requests([300, 60, 5], 256, max_tokens=40, logprobs=20),
    )
    outputs = ask(folder, requests, tp=tp, pp=pp, speculative_algorithm="nextn")
    errors = logprob_errors(outputs, LocalEngine(folder).run(requests))
    assert median_error(f"nextn at tp {tp}, pp {pp}", errors) < 0.03 and len(errors) > 20


def test_fp8_checkpoint_stays_near_float32_at_tp_2(tmp_path):
    folder, requests = without_choices(FP8, tmp_path), teacher_forced(FP8)[0][::3]
    exact = LocalEngine(folder).run([replace(r, sampling=Sampling(max_tokens=2, logprobs=256)) for r in requests])
    errors = logprob_errors(ask(folder, requests, tp=2, before=expect_transports("NET/Socket")), exact)
    assert median_error("FP8 at tp 2", errors) < 0.15 and max(errors) < 0.3
