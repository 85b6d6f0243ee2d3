"""DeepSeek-V4 on one GPU, from CUDA graphs."""

import json
from pathlib import Path

import pytest
import torch

from muster.configs.hf_config import parse_geometry
from tests.gpu.engine import long_requests
from tests.support import deepseek_v4 as tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

RANK = json.loads((Path(__file__).parents[3] / "benchmarks/models/deepseek-v4-flash-rank/config.json").read_text())
THREE_LAYERS = RANK | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
THREE_LAYERS |= {"n_routed_experts": 32, "vocab_size": 4096}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("v4"), tiny.Weights(is_wide=True)
    published = tiny.WIDE | {"quantization_config": tiny.QUANTIZATION}
    return {
        "exact": tiny.write(folder / "exact", weights.exact, **tiny.WIDE),
        "published": tiny.write(folder / "published", weights.stored, **published),
        "dspark": tiny.write(folder / "dspark", tiny.Weights(True, is_wide=True).stored, **published, **tiny.DSPARK),
    }


@pytest.fixture(scope="module")
def error(checkpoints):
    return long_requests.error_against(tiny.oracle(checkpoints["exact"]))


def test_float32_equals_transformers(checkpoints, error):
    long_requests.in_float32(checkpoints["published"], error)


@pytest.mark.parametrize(
    ("form", "options", "limit"),
    [("published", {}, 0.3), ("exact", {"attention_backend": "triton", "kv_cache_dtype": "bfloat16"}, 0.2)],
)
def test_graphs_stay_near_transformers(checkpoints, error, form, options, limit):
    long_requests.from_graphs_and_then_from_cached_prefixes(checkpoints[form], error, limit, **options)


@pytest.mark.parametrize("form", ["published", "dspark"])
def test_drafts_replay_from_graphs(checkpoints, error, form):
    long_requests.with_drafts(checkpoints[form], error, 0.3)


def test_the_host_tier_gives_the_bits_that_the_device_does(checkpoints):
    long_requests.from_the_host_tier(checkpoints["published"])


@pytest.mark.parametrize("layout", [[], ["--tp", 2, "--ranks-per-gpu", 2]], ids=["alone", "nccl"])
def test_resident_weights_outlive_sleep_and_their_rank(checkpoints, layout):
    long_requests.through_sleep_and_a_kill(checkpoints["published"], *layout)


def test_real_widths_serve_a_million_tokens():
    long_requests.of_a_million_tokens(parse_geometry(THREE_LAYERS, "rank"))
