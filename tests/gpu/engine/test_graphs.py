"""Whole models on one GPU, decoding from CUDA graphs."""

from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from muster.configs.hf_config import parse_geometry
from muster.configs.presets import PRESETS
from muster.errors import PlanError
from muster.protocol.requests import Sampling, Submit
from muster.workers.scheduling.scheduler import Scheduler
from tests.support.checkpoints import FP8, INT4, golden
from tests.support.engines import (
    LocalEngine,
    capture,
    greedy_requests,
    ids,
    logprob_errors,
    median_error,
    random_requests,
    take_drafts_in_turn,
    teacher_forced,
    without_choices,
)
from tests.support.nextn import make_draftable
from tests.support.pictures import MODEL, by_transformers, picture, request_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

# Real head widths. The DeepSeek defaults are V3.2's own sizes; only depth, vocabulary and expert count are cut.
DEEPSEEK_V32 = {
    "model_type": "deepseek_v32",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 32,
    "vocab_size": 4096,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
GROUPED = {"vocab_size": 4096, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 3}
GROUPED |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 4096}
ERRORS = {"qwen3_moe": 0.05, "glm4_moe": 0.05, "granitemoe": 0.05, "qwen3_moe_fp8": 0.2, "glm4_moe_fp8": 0.2}
ERRORS |= {"kimi_k25": 0.05, "kimi_linear": 0.05}
HYBRID = {"model_type": "kimi_linear", "num_key_value_heads": 9, "num_experts": 16, "linear_num_heads": 4}
HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
PACKED = {"model_type": "kimi_k2", "hidden_size": 512, "n_routed_experts": 16, "quantization_config": INT4}
SMALL = {
    "sparse": PRESETS["demo"],
    "hopper": replace(
        PRESETS["demo"],
        attention=replace(PRESETS["demo"].attention, nope_dim=128, v_dim=128),
        indexer=replace(PRESETS["demo"].indexer, heads=32, topk=512),
    ),
    "dense-latent": replace(PRESETS["demo"], indexer=None),
    "llama": parse_geometry(GROUPED | {"model_type": "llama"}, "llama"),
    "qwen3": parse_geometry(GROUPED | {"model_type": "qwen3", "head_dim": 128}, "qwen3"),
    "glm4_moe": parse_geometry(GROUPED | {"model_type": "glm4_moe", "n_routed_experts": 16}, "glm4_moe"),
    "hybrid": parse_geometry(GROUPED | HYBRID, "hybrid"),
    "int4": parse_geometry(GROUPED | PACKED, "int4"),
}


def on_gpu(model, **options):
    return LocalEngine(model, **{"device": "cuda", "max_running_requests": 8, "max_total_tokens": 8192} | options)


def without_graphs(graph, model, **options):
    """An engine that pads its steps as `graph` does, and so launches the same kernels, but one by one."""
    engine = on_gpu(model, disable_cuda_graph=True, **options)
    capture(engine.runner, graph.runner.token_sizes, graph.runner.batch_sizes)
    engine.scheduler = Scheduler(graph.capacity)
    return engine


def run_from_graphs(engine, requests):
    """Fails if a decode step is eager, or any step makes the host wait for the GPU."""
    launch = engine.runner.launch

    def launch_without_waiting(step):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with mock.patch.object(engine.runner, "launch", launch_without_waiting):
        outputs = engine.run(requests)
    decodes = [replayed for step, replayed in engine.steps if not step.parts[0].chunks]
    assert decodes and all(decodes)
    return outputs


@pytest.mark.parametrize("name", SMALL)
def test_graph_equals_eager(name):
    graph = on_gpu(SMALL[name], chunked_prefill_size=512)
    eager = on_gpu(SMALL[name], disable_cuda_graph=True)
    assert graph.ready.graph_batch_sizes == (1, 2, 4, 8) and not eager.ready.graph_batch_sizes

    # These cross top-k and page edges, and three decode beside the last one's chunks.
    requests = random_requests([3, 60, 125, 1500], 1024, max_tokens=70, logprobs=20)
    drawn = Sampling(max_tokens=70, logprobs=20, seed=5, temperature=0.9, top_p=0.9, top_k=40, frequency_penalty=0.5)
    requests[1] = replace(requests[1], sampling=drawn)
    assert run_from_graphs(graph, requests) == without_graphs(graph, SMALL[name], chunked_prefill_size=512).run(
        requests
    )
    assert any(replayed and step.parts[0].decodes and step.parts[0].chunks for step, replayed in graph.steps)

    # Seven that end one by one visit every graph, most of them with padding. Other kernels round otherwise.
    requests = random_requests([200, 64, 1, 700, 63, 90, 33], 1000, max_tokens=1, logprobs=20)
    requests = [replace(r, sampling=replace(r.sampling, max_tokens=4 + 2 * r.request)) for r in requests]
    assert median_error(name, logprob_errors(run_from_graphs(graph, requests), eager.run(requests))) < 0.03


@pytest.mark.parametrize("name", ["hopper", "qwen3"])
def test_prefill_beside_decodes_agrees_with_the_triton_kernels(name):
    requests = random_requests([3, 900, 60, 2500, 700, 300], 1024, max_tokens=12, logprobs=20)
    engine = on_gpu(SMALL[name], chunked_prefill_size=1000)
    outputs = run_from_graphs(engine, requests)
    assert all(replayed for _, replayed in engine.steps)
    wanted = on_gpu(SMALL[name], attention_backend="triton", disable_cuda_graph=True).run(requests)
    assert median_error(name, logprob_errors(outputs, wanted)) < 0.03


@pytest.mark.parametrize(
    ("name", "algorithm"), [("hopper", "nextn"), ("sparse", "nextn"), ("dense-latent", "nextn"), ("llama", "ngram")]
)
def test_speculation_replays_from_graphs(name, algorithm):
    model = SMALL[name]
    options = {"speculative_algorithm": algorithm, "speculative_ngram_min": 1, "chunked_prefill_size": 3072}
    graph = on_gpu(model, **options)
    same, plain = without_graphs(graph, model, **options), on_gpu(model, disable_cuda_graph=True)
    for engine in (graph, same, plain):
        make_draftable(engine.runner.stage)
    for engine in (graph, same):
        take_drafts_in_turn(engine, (3, 3, 3, 2, 3, 0, 1, 3))

    requests = random_requests([3, 60, 125, 3000, 1500], 1024, max_tokens=90, logprobs=20)
    drawn = Sampling(max_tokens=90, logprobs=20, seed=5, temperature=0.2, top_p=0.9, frequency_penalty=0.1)
    requests[1] = replace(requests[1], sampling=drawn)
    outputs = run_from_graphs(graph, requests)
    assert outputs == same.run(requests)
    print(f"accepted {graph.scheduler.accepted} of {graph.scheduler.drafted}")
    assert 10 < graph.scheduler.accepted < graph.scheduler.drafted
    errors = logprob_errors(outputs, plain.run(requests))
    assert median_error(f"{name}, {algorithm}", errors) < 0.02 and len(errors) > 50


@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_deepseek_v32_sizes_decode_from_graphs_at_32k(backend):
    geometry = parse_geometry(DEEPSEEK_V32, "deepseek")
    assert geometry.attention.heads == 128 and geometry.indexer.topk == 2048 and geometry.hidden == 7168
    options = {"context_length": 32768, "max_total_tokens": 45056, "max_running_requests": 4}
    options["attention_backend"] = backend
    graph = on_gpu(geometry, **options)
    assert graph.ready.kv_bytes == 45056 * 3 * (656 + 132)
    assert graph.ready.weight_bytes == pytest.approx(graph.spec.plan.ranks[0].weight_bytes, rel=0.001)
    assert graph.spec.plan.precision.fp8_weights

    requests = random_requests([2040, 32768 - 24], 4096, max_tokens=24, logprobs=20)
    outputs = run_from_graphs(graph, requests)
    assert outputs == without_graphs(graph, geometry, **options).run(requests)
    assert len(set(ids(outputs)[1])) > 4 and all(-8 < token.logprob < 0 for token in outputs[1])

    # The same positions once more, this time computed by the prefill kernels.
    _, long = requests
    again = [Submit(i, long.prompt + ids(outputs)[1][:i], Sampling(max_tokens=1, logprobs=20)) for i in range(1, 24, 2)]
    assert (
        median_error("decode against prefill", logprob_errors(graph.run(again), [[t] for t in outputs[1][1::2]])) < 0.25
    )


@pytest.mark.parametrize("name", ["glm_moe_dsa_shared", "deepseek_v3", "qwen2", FP8, *ERRORS])
def test_float32_gives_the_tokens_of_transformers(name):
    outputs = on_gpu(name, dtype="float32", max_running_requests=2).run(greedy_requests(name))
    assert ids(outputs) == [tokens for _, tokens in golden(name)]


@pytest.mark.parametrize(("name", "limit"), [("llama", 0.03), ("qwen3", 0.03), (FP8, 0.6), *ERRORS.items()])
def test_default_precision_stays_near_transformers(name, limit):
    requests, answers = teacher_forced(name)
    outputs = on_gpu(name).run(requests)
    assert median_error(f"{name}, prefill and decode", logprob_errors(outputs, answers)) < limit
    assert median_error(f"{name}, decode", logprob_errors(outputs, answers, first=1)) < limit


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-3), ("bfloat16", 0.05)])
def test_images_stay_near_transformers(dtype, limit):
    pictures = [picture(seed, 280, 168) for seed in range(6)]
    requests = [request_of(at, [[1, 2], each, [3]], max_tokens=4, logprobs=20) for at, each in enumerate(pictures)]
    engine = on_gpu(MODEL, dtype=dtype, chunked_prefill_size=50)
    outputs = run_from_graphs(engine, requests) if dtype == "bfloat16" else engine.run(requests)
    expected = map(by_transformers, (each.prompt for each in requests), zip(pictures), ids(outputs))
    assert median_error(f"images in {dtype}", logprob_errors(outputs, list(expected))) < limit


def test_fp8_stays_near_float32_where_no_choice_can_flip(tmp_path):
    folder, (requests, _) = without_choices(FP8, tmp_path), teacher_forced(FP8)
    exact = LocalEngine(folder).run([replace(r, sampling=Sampling(max_tokens=2, logprobs=256)) for r in requests])
    errors = logprob_errors(on_gpu(folder).run(requests), exact)
    assert median_error("FP8 at tp 1", errors) < 0.15 and max(errors) < 0.3


def test_cache_takes_its_share_of_the_gpu():
    total = torch.cuda.mem_get_info()[1]
    with pytest.raises(PlanError, match=r"KV cache of 100,000,000 tokens needs .* GiB on rank 0"):
        on_gpu(PRESETS["demo"], max_total_tokens=10**8)
    free = torch.cuda.mem_get_info()[0]
    if free < 0.95 * total:
        pytest.skip("other programs are using the GPU")
    options = {"max_total_tokens": None, "max_running_requests": 1024, "disable_cuda_graph": True}
    ready = on_gpu(PRESETS["demo"], gpu_memory_utilization=0.05, **options).ready
    assert 0.05 * total - (total - free) - 2**28 < ready.kv_bytes + ready.weight_bytes <= 0.05 * total
