"""Attention groups, whole experts and shared work, with all ranks on one GPU. This says nothing of speed."""

import pytest
import torch
from msgspec.structs import replace

from muster.configs.hf_config import read_geometry
from muster.protocol.requests import Sampling
from tests.gpu.engine.test_nccl import SMALL, ask, with_a_shared_selection
from tests.support.checkpoints import FP8
from tests.support.engines import LocalEngine, logprob_errors, median_error, random_requests, without_choices
from tests.support.nextn import with_nextn
from tests.support.sabotage import few_graphs, symmetric_memory_on_one_gpu, together

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

# The chunks of the first run eagerly, beside a group that decodes or is idle. All else replays.
LENGTHS = [200, 60, 5]
FEW_GRAPHS = few_graphs(16)


def test_groups_with_whole_fp8_experts_stay_near_float32(tmp_path):
    folder, requests = without_choices(FP8, tmp_path), random_requests(LENGTHS, 256, max_tokens=12, logprobs=20)
    outputs = ask(folder, requests, tp=2, attn_dp_size=2, ep=2, before=FEW_GRAPHS)
    exact = LocalEngine(folder).run([replace(r, sampling=Sampling(max_tokens=12, logprobs=256)) for r in requests])
    errors = logprob_errors(outputs, exact)
    assert median_error("FP8 in 2 groups at ep 2", errors) < 0.15 and max(errors) < 0.3 and len(errors) >= 6


def test_sliced_sends_a_shared_indexer_and_symmetric_sums_agree_with_one_eager_rank(tmp_path):
    folder, requests = with_a_shared_selection(tmp_path), random_requests([700, 60, 5], 256, max_tokens=8, logprobs=20)
    options = {"all_reduce": "symmetric"}
    before = together(FEW_GRAPHS, symmetric_memory_on_one_gpu())
    outputs = ask(folder, requests, tp=2, pp=2, pp_layers=[2, 2], load_format="dummy", before=before, **options)
    errors = logprob_errors(outputs, LocalEngine(read_geometry(folder), disable_cuda_graph=True, **SMALL).run(requests))
    assert median_error("sliced, shared and symmetric", errors) < 0.08 and len(errors) >= 6


def test_groups_of_two_ranks_speculate(tmp_path):
    folder, requests = with_nextn("deepseek_v3", tmp_path), random_requests(LENGTHS, 256, max_tokens=12, logprobs=20)
    options = {"speculative_algorithm": "nextn", "speculative_num_steps": 2}
    outputs = ask(folder, requests, tp=4, attn_dp_size=2, ep=2, before=FEW_GRAPHS, **options)
    errors = logprob_errors(outputs, LocalEngine(folder).run(requests))
    assert median_error("nextn in 2 groups of 2", errors) < 0.03 and len(errors) >= 6
