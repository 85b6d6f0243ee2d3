"""GLM-5.3-Flash in its published form, against transformers."""

import functools

import pytest
from msgspec.structs import replace

from muster.configs.hf_config import read_geometry
from tests.support import glm5_next as tiny
from tests.support import long_requests
from tests.support.engines import LocalEngine
from tests.support.long_requests import FEW, REQUESTS


@pytest.fixture(scope="module")
def weights():
    return tiny.Weights()


@pytest.fixture(scope="module")
def published(weights, tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("glm") / "model", weights)


@pytest.fixture(scope="module")
def oracle(weights, tmp_path_factory):
    return tiny.oracle(tmp_path_factory.mktemp("glm") / "exact", weights.exact)


@pytest.fixture(scope="module")
def check(oracle):
    return long_requests.checker(oracle)


@pytest.mark.parametrize("chunk", [pytest.param(1024, marks=pytest.mark.thorough), 67])
def test_whole_and_chunked_and_then_from_a_cached_prefix(published, check, chunk):
    long_requests.in_chunks_and_then_from_a_cached_prefix(published, check, chunk)


@pytest.mark.thorough
def test_after_preemption_in_padded_steps(published, check):
    long_requests.preempted_in_padded_steps(published, check)


@pytest.mark.thorough
def test_drafts_change_nothing(published, check):
    long_requests.with_drafts(published, check, "nextn")


@pytest.mark.thorough
def test_the_nextn_layer_drafts_as_its_reference(published, weights, oracle, tmp_path):
    long_requests.nextn_drafts_as(
        published, functools.partial(tiny.draft_logits, oracle, weights.exact, tmp_path / "a")
    )


@pytest.mark.thorough
def test_tp_2_by_pp_2_is_killed_and_attention_groups_go_on_with_drafts(published, check):
    long_requests.killed_at_tp_2_by_pp_2_and_resumed_by_groups_with_drafts(published, check)


@pytest.mark.thorough
def test_another_replica_takes_pages_and_a_snapshot_from_the_host_tier(published, check, monkeypatch):
    long_requests.from_another_replicas_host_tier(published, check, monkeypatch)


@pytest.mark.thorough
def test_an_fp8_cache_stays_near(published, oracle):
    long_requests.with_an_fp8_cache(published, oracle)


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["save_pretrained", "state_dict"])
def test_it_loads_as_transformers_has_it(oracle, published, check, tmp_path, form):
    oracle.save_pretrained(tmp_path, save_original_format=form == "save_pretrained")
    assert read_geometry(tmp_path) == replace(read_geometry(published), fp8_block=None)
    engine = LocalEngine(tmp_path, **FEW)
    assert engine.ready.warnings == ()
    check(engine.run(REQUESTS[1:]), REQUESTS[1:])
