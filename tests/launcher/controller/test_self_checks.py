"""Stragglers and wrong answers, with real ranks."""

import pytest

from muster.launcher.workloads.native import comparison
from tests.support import sabotage
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, PROMPT, llama
from tests.support.streams import Load, Stream


def recovered(deployment, restarts):
    return wait_for(lambda: (now := deployment.status()).restarts == restarts and now.state == "serving" and now, 120)


@pytest.mark.thorough
def test_a_rank_that_computes_slower_is_named_and_its_replica_moves_with_no_request_lost(monkeypatch):
    monkeypatch.setattr(comparison, "WINDOW_S", 1)
    with (
        llama(tp=2, logical_gpus=4, before=sabotage.computes_slower(4, gpu=1)) as deployment,
        Load(deployment.url, PROMPT, len(EXPECTED), clients=1) as load,
    ):
        moved = wait_for(lambda: (now := deployment.status()).ranks[0].replica > 0 and now, 180)
    assert load.answers() == {tuple(EXPECTED)} and not moved.faults
    assert (moved.incidents[0].gpu, moved.incidents[0].signal) == ("1", "slow")
    assert 1 not in [rank.gpu_id for rank in moved.ranks]


@pytest.mark.thorough
def test_a_flipped_bit_and_hidden_states_that_differ_each_stop_the_replica_and_name_the_rank(tmp_path):
    flip, wrong = tmp_path / "flip", tmp_path / "wrong"
    before = sabotage.together(sabotage.flips_a_bit_once(flip, rank=1), sabotage.miscomputes_while(wrong, rank=1))
    with llama(tp=2, before=before, heartbeat_timeout=2) as deployment:
        Stream(deployment.url, PROMPT, 140).result()
        wrong.touch()
        with Load(deployment.url, PROMPT, 70, clients=1):
            recovered(deployment, 1)
        flip.touch()
        status = recovered(deployment, 2)
        assert Stream(deployment.url, PROMPT, len(EXPECTED)).result() == EXPECTED
    assert status.faults[0].detail == "its hidden states have come to differ from those of rank 1"
    assert (status.faults[1].rank, status.faults[1].detail[:34]) == (1, "its weights have changed in memory")
    assert [rank.mapped for rank in status.ranks] == [True, False]


@pytest.mark.parametrize("options", [{}, {"wrong_answers": "warn"}], ids=["stop", "warn"])
def test_a_changed_answer_to_the_fixed_prompt_stops_a_replica_unless_it_is_to_warn(tmp_path, options):
    before = sabotage.miscomputes_while(wrong := tmp_path / "wrong", rank=0)
    with llama(logical_gpus=1, before=before, self_check_interval=0.1, heartbeat_timeout=2, **options) as deployment:
        wait_for(lambda: deployment.status().ranks[0].steps > 4, 60)
        wrong.touch()
        if options:
            status = wait_for(lambda: (now := deployment.status()).incidents and now, 60)
            assert "Rank 0 on node0 may compute wrongly" in "".join(event.message for event in status.events)
            assert not (status.faults or status.unwell) and status.incidents[0].signal == "wrong_answer"
        else:
            assert "answer to a fixed prompt has changed" in recovered(deployment, 1).faults[0].detail
            assert Stream(deployment.url, PROMPT, len(EXPECTED)).result() == EXPECTED
