"""What becomes of replicas and requests after a fault. Every rank is a real process."""

import functools
import json
import os
import re
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from muster.errors import DeploymentError
from muster.system.processes import ProcessId
from tests.front.harness import posted
from tests.support import sabotage
from tests.support.checkpoints import NEW_TOKENS, golden, tiny_checkpoint
from tests.support.deployments import deploy, held_gpus, wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT, llama
from tests.support.sabotage import CURSE, on_curse, slow_steps, while_loading
from tests.support.streams import Stream, get


def kill(deployment, rank):
    """Returns the status once its replica has been started again."""
    before = deployment.status()
    os.kill(before.ranks[rank].pid, signal.SIGKILL)
    return wait_for(lambda: (now := deployment.status()).restarts > before.restarts and now)


def serving(deployment):
    return wait_for(lambda: (now := deployment.status()).state == "serving" and now)


def events(deployment):
    return "\n".join(event.message for event in deployment.status().events)


def test_resumed_requests_equal_undisturbed_ones_through_two_faults():
    greedy = golden("deepseek_v32")
    seeded = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    model, before = tiny_checkpoint("deepseek_v32"), slow_steps(0.1, starts=2)
    with deploy(model, tp=2, pp=2, max_total_tokens=1024, before=before) as deployment:
        streams = [Stream(deployment.url, prompt, NEW_TOKENS) for prompt, _ in greedy]
        sampled = Stream(deployment.url, greedy[0][0], NEW_TOKENS, **seeded)
        for rank, tokens in ((3, 2), (0, 5)):
            sampled.under_way(tokens)
            kill(deployment, rank)
        assert [stream.result() for stream in streams] == [tokens for _, tokens in greedy]
        undisturbed = Stream(deployment.url, greedy[0][0], NEW_TOKENS, **seeded).result()
        assert sampled.result() == undisturbed != greedy[0][1]
        assert deployment.status().generated_tokens == 5 * NEW_TOKENS


def test_another_replica_takes_over_while_new_requests_wait_in_a_bounded_queue(tmp_path):
    gate = functools.partial(sabotage.wait_for_file, tmp_path / "load")
    before = sabotage.together(slow_steps(0.2, until=tmp_path / "go"), while_loading(gate, rank=1, starts=[1]))
    with llama(dp=2, max_running_requests=1, max_queued_requests=2, before=before) as deployment:
        streams = [Stream(deployment.url, PROMPT, NEW_TOKENS).under_way() for _ in range(2)]
        assert [each.requests for each in deployment.status().replicas] == [1, 1]
        assert kill(deployment, 1).state == "degraded"
        health = get(f"{deployment.url}/health")
        assert (health.status_code, health.json()["rank"]) == (200, 1)

        streams.append(Stream(deployment.url, PROMPT, NEW_TOKENS))
        wait_for(lambda: deployment.status().waiting == 2)
        refused = Stream(deployment.url, PROMPT, NEW_TOKENS).ended()
        assert (refused.status, refused.error["code"]) == (429, "queue_full")
        assert Stream(deployment.url, PROMPT, NEW_TOKENS, n=4).ended().status == 429  # would fit both replicas, idle
        assert Stream(deployment.url, PROMPT, NEW_TOKENS, n=5).ended().status == 400

        (tmp_path / "go").touch()
        assert [stream.result() for stream in streams] == [EXPECTED] * 3
        assert deployment.status().state == "degraded"
        (tmp_path / "load").touch()
        assert [each.restarts for each in serving(deployment).replicas] == [0, 1]


@pytest.mark.parametrize("steps_later", [0, 2], ids=["in prefill", "in decode"])
def test_a_poison_request_is_tried_alone_and_failed_and_its_neighbours_finish(steps_later):
    before = sabotage.together(slow_steps(0.2, starts=1), on_curse(sabotage.segfault, steps_later=steps_later))
    with llama(before=before) as deployment:
        neighbours = [Stream(deployment.url, PROMPT, NEW_TOKENS).under_way(1) for _ in range(2)]
        poison = Stream(deployment.url, CURSE, 100)
        assert poison.ended().error["code"] == "request_crashed_replica"
        assert "3 times in a row, last when alone: rank 0" in poison.error["message"]
        assert [stream.result() for stream in neighbours] == [EXPECTED] * 2
        assert serving(deployment).restarts == 3

        retried = Stream(deployment.url, CURSE, 50).ended()
        assert (retried.status, retried.error["code"]) == (400, "request_crashed_replica")
        for _ in range(3):  # those restarts were refunded
            kill(deployment, 0)
            serving(deployment)


def test_a_request_is_not_blamed_for_replicas_that_went_down_together():
    """As on one node. They are noticed one by one, and meanwhile the request is passed from each to the next."""
    with llama(dp=3, heartbeat_timeout=60, before=slow_steps(0.2, starts=1)) as deployment:
        stream, left = Stream(deployment.url, PROMPT, NEW_TOKENS).under_way(1), [0, 1, 2]
        for rank in deployment.status().ranks:
            os.kill(rank.pid, signal.SIGSTOP)
        while left:
            left.sort(key=lambda rank: deployment.status().replicas[rank].requests)
            os.kill(deployment.status().ranks[rank := left.pop()].pid, signal.SIGKILL)
            wait_for(lambda: rank in [fault.rank for fault in deployment.status().faults])
        assert stream.result() == EXPECTED


@pytest.mark.thorough
def test_no_stream_is_blamed_when_both_replicas_are_killed_and_then_the_first_one_back():
    with llama(dp=2, before=slow_steps(0.2, starts=2)) as deployment:
        streams = [Stream(deployment.url, PROMPT, NEW_TOKENS).under_way(1) for _ in range(2)]
        for rank in deployment.status().ranks:
            os.kill(rank.pid, signal.SIGKILL)
        back = wait_for(lambda: [each for each in deployment.status().replicas if each.restarts and each.requests])
        kill(deployment, back[0].dp_rank)
        assert [stream.result() for stream in streams] == [EXPECTED] * 2


def test_a_resumed_request_goes_on_to_the_limit_of_a_replica_that_has_less_room():
    before = sabotage.together(slow_steps(0.1, starts=1), sabotage.smaller_cache_after_a_restart(256))
    with deploy(MODEL, max_total_tokens=320, before=before) as deployment, ThreadPoolExecutor() as pool:
        reply = pool.submit(deployment.generate, PROMPT, max_tokens=None, temperature=0, ignore_eos=True)
        wait_for(lambda: deployment.status().generated_tokens)
        kill(deployment, 0)
        assert (len(PROMPT) + len(reply.result().token_ids), reply.result().finish_reason) == (256, "length")
        assert reply.result().token_ids[:NEW_TOKENS] == EXPECTED


@pytest.mark.thorough
def test_a_long_request_is_not_blamed_for_crashes_with_progress_between_them():
    with llama(before=slow_steps(0.04, starts=3)) as deployment:
        stream = Stream(deployment.url, PROMPT, 100)
        for _ in range(3):
            stream.under_way(serving(deployment).generated_tokens + 8)
            kill(deployment, 0)
        assert len(stream.result()) == 100 and stream.tokens[:NEW_TOKENS] == EXPECTED


def test_with_no_restart_left_requests_get_an_error_and_a_report_is_written():
    before = sabotage.together(slow_steps(0.2), while_loading(sabotage.raise_an_error, rank=1, starts=[1, 2]))
    with llama(tp=2, max_restarts=2, before=before) as deployment:
        stream = Stream(deployment.url, PROMPT, NEW_TOKENS).under_way()
        kill(deployment, 0)
        with pytest.raises(DeploymentError, match="--max-restarts allows 2 in 10 minutes") as failure:
            deployment.wait()
        assert stream.ended().error["message"].startswith("The deployment has failed: rank 1")
        assert get(f"{deployment.url}/health").json()["state"] == "failed"
        assert Stream(deployment.url, PROMPT, 1).ended().status == 503

    path = Path(re.search(r"report is in (.*)", str(failure.value))[1])
    report = json.loads(path.read_text())
    faults = [(fault["kind"], fault["rank"], fault["phase"]) for fault in report["faults"]]
    assert faults == [("dead", 0, "serving"), ("crashed", 1, "loading"), ("crashed", 1, "loading")]
    assert [rank["state"] for rank in report["ranks"]] == ["waiting", "crashed"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    restart = [event["time"] for event in report["events"] if event["message"].startswith("Starting replica")][-1]
    assert restart - report["faults"][1]["time"] >= 0.5, "a start that never served backs off"


def test_a_gpu_is_left_on_evidence_against_it_alone_and_stays_reserved():
    def gpus_after(fault):
        restarts = deployment.status().restarts
        fault()
        wait_for(lambda: deployment.status().restarts > restarts)
        return [each.gpu_id for each in serving(deployment).ranks]

    def curse():
        """Its client leaves, or it would be sent again."""
        faults = len(deployment.status().faults)
        with posted((place.hostname, place.port), "/generate", {"input_ids": CURSE}):
            wait_for(lambda: len(deployment.status().faults) > faults)

    before = on_curse(sabotage.lose_the_gpu, starts=4)
    with llama(logical_gpus=2, max_restarts=9, before=before) as deployment:
        place = urlsplit(deployment.url)
        assert [gpus_after(lambda: kill(deployment, 0)) for _ in range(2)] == [[0], [0]]
        assert [gpus_after(curse) for _ in range(2)] == [[0], [1]]
        assert "Replica 0 is planned again without GPU 0" in events(deployment)
        wait_for(lambda: held_gpus(deployment) == {0, 1})


def test_a_gpu_that_gets_ecc_errors_is_left_at_once(tmp_path):
    (tmp_path / "0").write_text("x")  # from before the start, which is no fault of this one
    before = sabotage.together(sabotage.gpus_with_ecc_errors(tmp_path), slow_steps(0.2, starts=1))
    with llama(tp=2, logical_gpus=3, heartbeat_timeout=1, before=before) as deployment:
        stream = Stream(deployment.url, PROMPT, NEW_TOKENS).under_way()
        (tmp_path / "1").write_text("xx")
        assert stream.result() == EXPECTED
        status = deployment.status()
    (fault,) = status.faults
    assert fault.headline().endswith("GPU 1 crashed: its GPU reports 2 uncorrectable ECC errors")
    assert [rank.gpu_id for rank in status.ranks] == [0, 2]


def test_a_drain_ends_at_its_deadline():
    with llama(drain_timeout=0.3, before=slow_steps(0.2)) as deployment:
        rank = ProcessId.of(deployment.status().ranks[0].pid)
        stream = Stream(deployment.url, PROMPT, 500).under_way(1)
        deployment.stop()
    assert stream.ended().error["message"] == "The server was stopped."
    assert deployment.status().state == "stopped" and not rank.find()


def test_a_stop_in_the_middle_of_a_recovery_leaves_nothing():
    with llama(tp=2, before=while_loading(sabotage.hang_forever, rank=1, starts=[1])) as deployment:
        kill(deployment, 0)
        wait_for(lambda: all(rank.pid for rank in deployment.status().ranks))
        processes = [ProcessId.of(rank.pid) for rank in deployment.status().ranks]
    assert not any(process.find() for process in processes)
    assert (deployment.status().state, deployment.status().detail) == ("stopped", "stopped")


def test_clients_that_leave_while_queued_in_prefill_and_in_decode_free_their_slots_and_pages(tmp_path):
    def ask(prompt):
        body = json.dumps({"prompt": prompt, "max_tokens": 200, "ignore_eos": True}).encode()
        client = socket.create_connection((place.hostname, place.port))
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        return client

    options = {"max_running_requests": 2, "chunked_prefill_size": 16, "heartbeat_timeout": 1}
    with llama(before=slow_steps(0.1, until=tmp_path / "go"), **options) as deployment:
        place, status = urlsplit(deployment.url), deployment.status
        with ask([1, 2, 3]):
            wait_for(lambda: status().generated_tokens)
            with ask([4] * 500):
                wait_for(lambda: status().replicas[0].kv_tokens_used > 64)
                with ask([5]):
                    wait_for(lambda: status().waiting == 1)
        wait_for(lambda: not ((now := status()).running or now.waiting or now.replicas[0].kv_tokens_used))
        (tmp_path / "go").touch()
        assert len(Stream(deployment.url, [6] * 1020, 4).result()) == 4  # the whole cache
        assert Stream(deployment.url, [6] * 1021, 4).ended().status == 400
