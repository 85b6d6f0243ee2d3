"""DeepSeek-V4 in its published form, against transformers."""

import functools
import os
import signal

import pytest
import torch
from msgspec.structs import replace

from muster.configs.hf_config import parse_geometry, read_geometry
from muster.errors import ModelError
from muster.protocol.requests import Sampling, Submit
from tests.support import deepseek_v4 as tiny
from tests.support import long_requests
from tests.support.checkpoints import CHANNELS
from tests.support.commands import Background
from tests.support.deployments import wait_for
from tests.support.engines import LocalEngine, ids, take_drafts_in_turn
from tests.support.long_requests import FEW, LONG, REQUESTS
from tests.support.streams import Stream


@pytest.fixture(scope="module")
def weights():
    return tiny.Weights()


@pytest.fixture(scope="module")
def published(weights, tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("v4") / "model", weights.stored, quantization_config=tiny.QUANTIZATION)


@pytest.fixture(scope="module")
def dspark_weights():
    return tiny.Weights(has_dspark=True)


@pytest.fixture(scope="module")
def with_dspark(dspark_weights, tmp_path_factory):
    """The same model, with other draft layers."""
    folder = tmp_path_factory.mktemp("v4") / "model"
    return tiny.write(folder, dspark_weights.stored, quantization_config=tiny.QUANTIZATION, **tiny.DSPARK)


@pytest.fixture(scope="module")
def oracle(weights, tmp_path_factory):
    return tiny.oracle(tiny.write(tmp_path_factory.mktemp("v4") / "exact", weights.exact))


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
@pytest.mark.parametrize(
    ("model", "algorithm"), [("with_dspark", "ngram"), ("published", "nextn"), ("with_dspark", "nextn")]
)
def test_drafts_change_nothing(request, check, model, algorithm):
    long_requests.with_drafts(request.getfixturevalue(model), check, algorithm)


@pytest.mark.thorough
def test_the_mtp_layer_drafts_as_its_reference(published, weights, oracle, tmp_path):
    long_requests.nextn_drafts_as(
        published, functools.partial(tiny.draft_logits, oracle, weights.exact, tmp_path / "a")
    )


@pytest.mark.thorough
def test_dspark_drafts_as_its_reference(with_dspark, dspark_weights, oracle, tmp_path):
    engine = LocalEngine(with_dspark, speculative_algorithm="nextn", speculative_num_steps=5, **FEW)
    take_drafts_in_turn(engine, [5])
    stage, logits, calls = engine.runner.stage, [], []
    stage.logits = lambda hidden, work=stage.logits: logits.append(work(hidden)) or logits[-1]
    stage.dspark = lambda *given, work=stage.dspark: calls.append((given, work(*given), logits[-1])) or calls[-1][1]
    (reply,) = ids(engine.run([Submit(0, LONG[:150], Sampling(max_tokens=12))]))
    (_, start, _, _), guesses, block = calls[1]  # by when drafts have been verified
    known = (LONG[:150] + reply)[: int(start) + 1]
    expected, drafts = tiny.dspark_drafts(oracle, dspark_weights.exact, tmp_path / "draft", known)
    torch.testing.assert_close(block, expected, atol=1e-4, rtol=0)
    assert guesses.tolist() == [drafts]


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["save_pretrained", "state_dict"])
def test_it_loads_as_transformers_has_it(oracle, published, check, tmp_path, form):
    oracle.save_pretrained(tmp_path, save_original_format=form == "save_pretrained")
    assert read_geometry(tmp_path) == replace(read_geometry(published), fp8_block=None, fp4_experts=False)
    engine = LocalEngine(tmp_path, **FEW)
    assert engine.ready.warnings == ()
    check(engine.run(REQUESTS[1:]), REQUESTS[1:])


@pytest.mark.thorough
def test_tp_2_by_pp_2_is_killed_and_attention_groups_go_on_with_dspark(with_dspark, check):
    long_requests.killed_at_tp_2_by_pp_2_and_resumed_by_groups_with_drafts(with_dspark, check)


@pytest.mark.thorough
def test_the_command_serves_it_through_a_kill(published, oracle):
    flags = "--device", "cpu", "--port", 0, "--max-running-requests", 4, "--speculative-algorithm", "nextn"
    with Background("launch", published, *flags) as launch:
        (rank,) = launch.serving().status()["ranks"]
        stream = Stream(launch.url, LONG, 24).under_way(1)
        os.kill(rank["pid"], signal.SIGKILL)
        tokens = stream.result()
        wait_for(lambda: launch.status()["restarts"], 60)
        assert launch.greedy(LONG, 24) == tokens
    assert tokens == oracle(torch.tensor([LONG + tokens[:-1]])).logits[0, -24:].argmax(1).tolist()


@pytest.mark.thorough
def test_another_replica_takes_entries_and_a_snapshot_from_the_host_tier(published, check, monkeypatch):
    long_requests.from_another_replicas_host_tier(published, check, monkeypatch)


def test_an_fp8_cache_stays_near(published, oracle):
    long_requests.with_an_fp8_cache(published, oracle)


@pytest.mark.parametrize("quantization", [tiny.QUANTIZATION, CHANNELS])
def test_random_weights_run_in_bfloat16(quantization):
    geometry = parse_geometry(tiny.CONFIG | {"quantization_config": quantization}, "tiny")
    (reply,) = LocalEngine(geometry, dtype="bfloat16", **FEW).run([Submit(0, LONG[:130], Sampling(max_tokens=3))])
    assert [token.finish for token in reply] == [None, None, "length"]


@pytest.mark.parametrize(
    ("stated", "message"),
    [(None, "needs expert_dtype 'fp4'"), ("fp8", "needs expert_dtype 'fp4'"), ("int4", "expert_dtype='int4'")],
)
def test_experts_in_another_format_than_is_stated_are_refused(weights, tmp_path, stated, message):
    folder = tiny.write(tmp_path / "model", weights.stored, quantization_config=tiny.QUANTIZATION, expert_dtype=stated)
    with pytest.raises(ModelError, match=message):
        LocalEngine(folder, **FEW)


@pytest.mark.parametrize("expert", [-1, tiny.EXPERTS])
def test_a_hashed_layer_that_names_no_expert_is_refused(weights, tmp_path, expert):
    (table := weights.stored[name := "layers.0.ffn.gate.tid2eid"].clone())[7, 1] = expert
    folder = tiny.write(tmp_path / "model", weights.stored | {name: table}, quantization_config=tiny.QUANTIZATION)
    with pytest.raises(ModelError, match="tid2eid names experts outside 0 to 5"):
        LocalEngine(folder, **FEW)
