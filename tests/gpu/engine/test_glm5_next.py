"""GLM-5.3-Flash on one GPU, from CUDA graphs."""

import pytest
import torch

from muster.configs.hf_config import parse_geometry
from tests.gpu.engine import long_requests
from tests.gpu.engine.test_graphs import on_gpu, run_from_graphs
from tests.support import glm5_next as tiny
from tests.support.engines import logprob_errors, median_error, random_requests

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

# Three linear layers and a sparse one. Only depth, vocabulary and expert count are cut.
FOUR_LAYERS = {"model_type": "glm5_next", "index_kpool": 4, "quantization_config": tiny.QUANTIZATION}
FOUR_LAYERS |= {"num_hidden_layers": 4, "n_routed_experts": 16, "vocab_size": 4096}
RANK_OF_EIGHT = {"num_attention_heads": 8, "linear_num_heads": 8, "intermediate_size": 1536}
RANK_OF_EIGHT |= {"n_routed_experts": 288, "moe_intermediate_size": 256}


@pytest.fixture(scope="module")
def weights():
    return tiny.Weights(**tiny.WIDE)


@pytest.fixture(scope="module")
def published(weights, tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("glm") / "published", weights, **tiny.WIDE)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """The oracle's folder."""
    return tmp_path_factory.mktemp("glm") / "exact"


@pytest.fixture(scope="module")
def oracle(weights, exact):
    return tiny.oracle(exact, weights.exact, **tiny.WIDE).cuda()


@pytest.fixture(scope="module")
def error(oracle):
    return long_requests.error_against(oracle)


def test_float32_equals_transformers(published, error):
    long_requests.in_float32(published, error)


@pytest.mark.parametrize(
    ("form", "options", "limit"),
    [("published", {}, 0.15), ("exact", {"attention_backend": "triton", "kv_cache_dtype": "bfloat16"}, 0.05)],
)
def test_graphs_stay_near_transformers_past_top_k(request, oracle, form, options, limit):
    requests = random_requests([3000, 2030, 3, 250], 256, max_tokens=40, logprobs=20)
    folder, error = request.getfixturevalue(form), long_requests.error_against(oracle, requests)
    long_requests.from_graphs_and_then_from_cached_prefixes(folder, error, limit, requests, **options)


def test_drafts_replay_from_graphs(published, error):
    long_requests.with_drafts(published, error, 0.15)


def test_the_host_tier_gives_the_bits_that_the_device_does(published):
    long_requests.from_the_host_tier(published)


@pytest.mark.parametrize("layout", [[], ["--tp", 2, "--ranks-per-gpu", 2]], ids=["alone", "nccl"])
def test_resident_weights_outlive_sleep_and_their_rank(published, layout):
    long_requests.through_sleep_and_a_kill(published, *layout)


def test_real_widths_stay_near_float32():
    geometry, options = parse_geometry(FOUR_LAYERS, "whole"), {"max_running_requests": 4, "chunked_prefill_size": 2048}
    requests = random_requests([2600, 2040, 3, 700], 4096, max_tokens=12, logprobs=20)
    outputs = run_from_graphs(on_gpu(geometry, **options), requests)
    wanted = on_gpu(geometry, dtype="float32", **options).run(requests)
    assert median_error("real widths", logprob_errors(outputs, wanted)) < 0.15


def test_a_rank_of_eight_serves_a_million_tokens():
    long_requests.of_a_million_tokens(parse_geometry(FOUR_LAYERS | RANK_OF_EIGHT, "rank"))
