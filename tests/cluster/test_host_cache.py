"""Blocks cross between real nodes: from a prefill replica, and from a node that was drained."""

import random

import pytest

from tests.cluster.test_changes import operating
from tests.support.checkpoints import NEW_TOKENS, VOCAB
from tests.support.deployments import post
from tests.support.llama import MODEL
from tests.support.retrained import by_transformers


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_a_prompt_is_computed_once_whichever_node_goes_on_with_it(ray_cluster):
    prompt = random.Random(0).choices(range(VOCAB), k=500)

    def totals_after(length):
        with ray_cluster[0].network():
            body = {"prompt": prompt[:length], "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
            (choice,) = post(muster, "/v1/completions", return_token_ids=True, **body).json()["choices"]
        assert choice["token_ids"] == by_transformers(MODEL, prompt[:length])
        return [muster.status()["cache"][f"{tier}_tokens"] for tier in ("remote", "computed")]

    flags = ["--device", "cpu", "--max-total-tokens", 1024, "--prefill-replicas", 1, "--nnodes", 2]
    with operating(ray_cluster, *flags) as muster:
        decoding, prefilling = (rank["node"] for rank in muster.status()["ranks"])
        assert decoding != prefilling
        assert totals_after(460) == [448, 460 + 13]
        try:
            muster("drain", decoding)
            assert muster.status()["ranks"][-1]["node"] not in (decoding, prefilling)
            assert totals_after(500) == [2 * 448, 473 + 52]
        finally:
            muster("undrain", decoding)
