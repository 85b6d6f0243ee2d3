"""Published launch lines of SGLang and vLLM. With only the command changed, each plans or is told all it lacks."""

import json
import shlex

import pytest
from click.testing import CliRunner

from muster.errors import ConfigError
from muster.launcher.cli.plan import plan

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
V32 = {"model_type": "deepseek_v32", "num_nextn_predict_layers": 1} | FP8
QWEN3 = {"model_type": "qwen3", "num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
# A folder wins over the hub model of its name, so these stand in for the published configs.
CONFIGS = {
    "deepseek-ai/DeepSeek-V3.2": V32,
    "deepseek-ai/DeepSeek-V3.2-Exp": V32,
    "zai-org/GLM-5-FP8": {"model_type": "glm_moe_dsa", "num_nextn_predict_layers": 1} | FP8,
    "Qwen/Qwen3-8B": QWEN3,
    "Qwen/Qwen3-8B-FP8": QWEN3 | FP8,
    "Qwen/Qwen3-8B-AWQ": QWEN3 | {"quantization_config": {"quant_method": "awq"}},
    "Qwen/Qwen3-235B-A22B-FP8": QWEN3
    | {"model_type": "qwen3_moe", "moe_intermediate_size": 1536, "head_dim": 128}
    | FP8,
    "meta-llama/Llama-3.3-70B-Instruct": LLAMA,
    "nvidia/Llama-3.3-70B-Instruct-FP8": LLAMA | {"quantization_config": {"quant_method": "modelopt"}},
}
HOPPER_YAML = (
    "kv-cache-dtype: fp8\nasync-scheduling: true\nno-enable-prefix-caching: true\nmax-num-batched-tokens: 8192"
)
YARN = '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
EAGLE = (
    "--speculative-algorithm EAGLE --speculative-num-steps 3 "
    "--speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
)
SGLANG_V32 = "--model deepseek-ai/DeepSeek-V3.2-Exp --tp 8"
GLM = "--tool-call-parser glm47 --reasoning-parser glm45"

# The flags, and either the ranks that they plan or what muster lacks.
RECIPES = [
    # SGLang's documentation for DeepSeek-V3.2
    (SGLANG_V32, 8),
    (f"{SGLANG_V32} --dp 8 --enable-dp-attention", 8),
    (f"{SGLANG_V32} --ep 8 --dp 8 --enable-dp-attention", 8),
    (f"{SGLANG_V32} --dp 8 --enable-dp-attention {EAGLE}", 8),
    (
        "--model-path deepseek-ai/DeepSeek-V3.2 --trust-remote-code --tp-size 8 --dp-size 8 --enable-dp-attention "
        "--tool-call-parser deepseekv32 --reasoning-parser deepseek-v3",
        8,
    ),
    (
        f"{SGLANG_V32} --ep 8 --dp 2 --enable-dp-attention --enable-nsa-prefill-context-parallel "
        "--max-running-requests 32",
        ["--enable-nsa-prefill-context-parallel"],
    ),
    (
        "--model-path deepseek-ai/DeepSeek-V3.2-Exp --disaggregation-mode prefill --host 127.0.0.1 --port 30000 --tp 8 "
        "--dp 8 --enable-dp-attention --dist-init-addr 127.0.0.1:5000 --trust-remote-code "
        "--disaggregation-bootstrap-port 8998 --mem-fraction-static 0.9",
        ["--disaggregation-mode", "--disaggregation-bootstrap-port"],
    ),
    # vLLM's recipes for it
    (
        "deepseek-ai/DeepSeek-V3.2 --tensor-parallel-size 8 --tokenizer-mode deepseek_v32 "
        "--tool-call-parser deepseek_v32 --reasoning-parser deepseek_v3",
        8,
    ),
    ("deepseek-ai/DeepSeek-V3.2-Exp -dp 8 --enable-expert-parallel", 8),
    # GLM-5's model card, vLLM's recipe, and the flags of SGLang's cookbook for balanced load
    (
        f"--model-path zai-org/GLM-5-FP8 --tp-size 8 {GLM} {EAGLE} --mem-fraction-static 0.85 "
        "--served-model-name glm-5-fp8",
        8,
    ),
    (
        "zai-org/GLM-5-FP8 --tensor-parallel-size 8 --gpu-memory-utilization 0.85 --speculative-config.method mtp "
        f"--speculative-config.num_speculative_tokens 1 {GLM} --enable-auto-tool-choice --served-model-name glm-5-fp8",
        8,
    ),
    (f"zai-org/GLM-5-FP8 --tensor-parallel-size 8 {GLM} --enable-auto-tool-choice --served-model-name glm-5-fp8", 8),
    (
        "--model-path zai-org/GLM-5-FP8 --tp 8 --dp 8 --enable-dp-attention --moe-a2a-backend deepep "
        "--chunked-prefill-size 32768 --max-running-requests 256",
        ["--moe-a2a-backend"],
    ),
    # Qwen3's model card and deployment guides
    ("--model-path Qwen/Qwen3-8B --reasoning-parser qwen3", 1),
    ("Qwen/Qwen3-8B --enable-reasoning --reasoning-parser deepseek_r1", 1),
    ("Qwen/Qwen3-8B --enable-auto-tool-choice --tool-call-parser hermes", 1),
    ("Qwen/Qwen3-8B-FP8", 1),
    ("Qwen/Qwen3-8B-AWQ", ["'awq'"]),
    ("Qwen/Qwen3-235B-A22B-FP8 --tensor-parallel-size 8 --enable-expert-parallel", 8),
    (f"Qwen/Qwen3-8B --rope-scaling '{YARN}' --max-model-len 131072", ["--rope-scaling", "--context-length"]),
    (
        f"""--model-path Qwen/Qwen3-8B --json-model-override-args '{{"rope_scaling":{YARN}}}' """
        "--context-length 131072",
        ["--json-model-override-args", "--context-length"],
    ),
    # Llama 3.3: the guide to AWS's SGLang container, and vLLM's recipe for Hopper
    ("--model-path meta-llama/Llama-3.3-70B-Instruct --tp 8 --host 0.0.0.0 --port 30000", 8),
    (
        "nvidia/Llama-3.3-70B-Instruct-FP8 --config Llama3.3_Hopper.yaml --tensor-parallel-size 1 --max-num-seqs 512 "
        "--max-model-len 10240",
        ["'modelopt'"],
    ),
]


@pytest.mark.parametrize(("line", "outcome"), RECIPES)
def test_a_published_line(tmp_path, monkeypatch, line, outcome):
    monkeypatch.chdir(tmp_path)
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    (tmp_path / "Llama3.3_Hopper.yaml").write_text(HOPPER_YAML)

    result = CliRunner().invoke(plan, [*shlex.split(line), "--gpu", "h200", "--json"])
    if isinstance(outcome, int):
        assert result.exception is None
        assert len(json.loads(result.stdout)["ranks"]) == outcome
    else:
        assert isinstance(result.exception, ConfigError)
        lines = str(result.exception).splitlines()[1 if len(outcome) > 1 else 0 :]
        assert all(lack in said and "unknown" not in said for lack, said in zip(outcome, lines, strict=True)), lines
