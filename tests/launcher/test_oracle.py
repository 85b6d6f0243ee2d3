"""Greedy float32 tokens through HTTP equal transformers', for every architecture and kind of layout."""

import httpx
import pytest

from tests.support.checkpoints import NAMES, NEW_TOKENS, QUANTIZED, golden, tiny_checkpoint
from tests.support.deployments import deploy

LAYOUTS = {
    "1x1": {},
    "tp2-pp2": {"tp": 2, "pp": 2},
    "uneven-tp": {"tp": 3},  # of 4 heads; the 9 heads of llama are uneven at tp 2 above
    "uneven-pp": {"pp_layers": [1, 3]},
}
CORE = ("deepseek_v32", "glm_moe_dsa_shared", "llama")  # the others are sharded by the same code
CASES = [
    pytest.param(name, layout, marks=() if name in CORE else pytest.mark.thorough)
    for name in NAMES
    for layout in LAYOUTS
    if name in CORE or layout == "tp2-pp2" or (layout == "uneven-tp" and name not in QUANTIZED)
]
LAYOUTS["cut-at-every-layer"] = {"pp": 4}
CASES.append(("glm_moe_dsa_shared", "cut-at-every-layer"))  # a selection then passes through a whole stage


def complete(url, prompts):
    body = {"prompt": prompts, "max_tokens": NEW_TOKENS, "temperature": 0, "return_token_ids": True}
    response = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False)
    assert response.status_code == 200, response.text
    return [choice["token_ids"] for choice in response.json()["choices"]]


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_tokens_equal_transformers_alone_and_in_a_mixed_batch(name, layout):
    prompts, expected = map(list, zip(*golden(name), strict=True))
    options = LAYOUTS[layout] | {"dtype": "float32", "chunked_prefill_size": 48, "disable_prefix_cache": True}
    with deploy(tiny_checkpoint(name), **options) as deployment:
        assert complete(deployment.url, prompts) == expected
        assert [complete(deployment.url, [prompt])[0] for prompt in prompts] == expected
