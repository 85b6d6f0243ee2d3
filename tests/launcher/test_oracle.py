"""Greedy float32 tokens of real ranks equal transformers', for every architecture and kind of layout."""

import httpx
import pytest

from tests.support.checkpoints import NAMES, NEW_TOKENS, QUANTIZED, golden, tiny_checkpoint
from tests.support.deployments import deploy
from tests.support.engines import greedy_requests, ids
from tests.support.ranks import Ranks

OPTIONS = {"dtype": "float32", "chunked_prefill_size": 48, "disable_prefix_cache": True}
LAYOUTS = {
    "1x1": {},
    "tp2-pp2": {"tp": 2, "pp": 2},
    "uneven-tp": {"tp": 3},  # of 4 heads; the 9 heads of llama are uneven at tp 2 above
    "uneven-pp": {"pp": 2, "pp_layers": (1, 3)},
}
CORE = ("deepseek_v32", "glm_moe_dsa_shared", "llama")  # the others are sharded by the same code
CASES = [
    pytest.param(
        name, layout, marks=() if name == "llama" or (name in CORE and layout == "tp2-pp2") else pytest.mark.thorough
    )
    for name in NAMES
    for layout in LAYOUTS
    if name in CORE or layout == "tp2-pp2" or (layout == "uneven-tp" and name not in QUANTIZED)
]
LAYOUTS["cut-at-every-layer"] = {"pp": 4}
CASES.append(("glm_moe_dsa_shared", "cut-at-every-layer"))  # a selection then passes through a whole stage


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_tokens_equal_transformers_alone_and_in_a_mixed_batch(name, layout):
    requests, expected = greedy_requests(name), [tokens for _, tokens in golden(name)]
    with Ranks(name, **LAYOUTS[layout], **OPTIONS) as ranks:
        assert ids(ranks.run(requests)) == expected
        assert [ids(ranks.run([request]))[0] for request in requests] == expected


@pytest.mark.parametrize(
    "name", ["deepseek_v32", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("kimi_k25", "kimi_linear"))]
)
def test_so_do_those_of_a_deployment_through_http(name):
    """Its weights are resident, also INT4 experts and those of linear attention."""
    prompts, expected = map(list, zip(*golden(name), strict=True))
    body = {"prompt": prompts, "max_tokens": NEW_TOKENS, "temperature": 0, "return_token_ids": True}
    with deploy(tiny_checkpoint(name), tp=2, pp=2, **OPTIONS) as deployment:
        response = httpx.post(f"{deployment.url}/v1/completions", json=body, timeout=120, trust_env=False)
    assert response.status_code == 200, response.text
    assert [choice["token_ids"] for choice in response.json()["choices"]] == expected
