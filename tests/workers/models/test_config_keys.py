"""Keys of a config.json that change the output, each against transformers on the same files."""

import json

import pytest
import torch
import transformers

from muster.errors import PlanError
from muster.protocol.requests import Sampling, Submit
from tests.support.checkpoints import VOCAB, tiny_checkpoint
from tests.support.engines import LocalEngine, worker_spec

SCALINGS = [
    {"rope_type": "yarn", "original_max_position_embeddings": 128},
    {"rope_type": "linear"},
    {"rope_type": "llama3", "original_max_position_embeddings": 128, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
]


def changed(name, folder, **keys):
    (folder / "model.safetensors").symlink_to(tiny_checkpoint(name) / "model.safetensors")
    config = json.loads((tiny_checkpoint(name) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def worst_gap(engine, oracle, length):
    """Between the log-probabilities of two tokens after a prompt that leaves just room for them."""
    prompt = torch.randint(VOCAB, (length - 2,), generator=torch.Generator().manual_seed(0)).tolist()
    (tokens,) = engine.run([Submit(0, prompt, Sampling(max_tokens=2, logprobs=10))])
    with torch.no_grad():
        rows = oracle(torch.tensor([[*prompt, tokens[0].id]])).logits[0, -2:].log_softmax(1)
    return max(
        abs(row[id] - value) for token, row in zip(tokens, rows, strict=True) for id, value in token.alternatives
    )


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_the_context_reaches_as_far_as_the_rope_is_scaled(tmp_path, scaling):
    rope = scaling | {"factor": 4.0, "rope_theta": 1e4}
    oracle = changed("qwen3", tmp_path, max_position_embeddings=128, rope_parameters=rope)
    assert worst_gap(LocalEngine(tmp_path, context_length=512), oracle, 512) < 1e-4
    with pytest.raises(PlanError, match="limit of 512 tokens"):
        worker_spec(tmp_path, context_length=513)


def test_the_latent_norms_take_the_configs_epsilon(tmp_path):
    oracle, engine = changed("glm_moe_dsa", tmp_path, rms_norm_eps=0.1), LocalEngine(tmp_path)
    assert worst_gap(engine, oracle, 14) > 1e-2
    for layer in oracle.model.layers:  # transformers leaves these at 1e-6, unlike the model's makers
        layer.self_attn.q_a_layernorm.variance_epsilon = layer.self_attn.kv_a_layernorm.variance_epsilon = 0.1
    assert worst_gap(engine, oracle, 14) < 1e-4
