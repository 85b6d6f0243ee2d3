"""Several fronts on one port. A test picks one by suspending the other while it connects."""

import re
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.commands import suspended
from tests.support.deployments import post, wait_for
from tests.support.llama import EXPECTED, PROMPT, llama
from tests.support.sabotage import slow_steps
from tests.support.streams import Stream, get


def test_each_front_speaks_for_all_and_a_dead_one_is_started_again(tmp_path):
    options = {"fronts": 2, "max_running_requests": 1, "max_queued_requests": 1, "heartbeat_timeout": 60}
    with llama(before=slow_steps(0.2, until=tmp_path / "go"), **options) as deployment:
        url, before = deployment.url, deployment.status()
        first, second = (psutil.Process(front.pid) for front in before.fronts)
        assert [front.url for front in before.fronts] == [url, url]
        with suspended(second):
            streams = [Stream(url, PROMPT, 600).under_way(1), Stream(url, PROMPT, len(EXPECTED))]
            wait_for(lambda: deployment.status().waiting == 1)
        with suspended(first):
            assert [get(f"{url}/status").json()[key] for key in ("running", "waiting")] == [1, 1]
            assert Stream(url, PROMPT, 1).ended().status == 429
        (tmp_path / "go").touch()
        assert [len(stream.result()) for stream in streams] == [600, len(EXPECTED)]

        def generated():
            return float(re.search(r"^muster_generated_tokens_total (\S+)", get(f"{url}/metrics").text, re.M)[1])

        total = deployment.status().generated_tokens
        with suspended(first):
            assert generated() == total == 600 + len(EXPECTED)
        first.kill()
        assert Stream(url, PROMPT, len(EXPECTED)).result() == EXPECTED
        wait_for(lambda: deployment.status().fronts[0].pid not in (None, first.pid))
        with suspended(second):
            assert Stream(url, PROMPT, len(EXPECTED)).result() == EXPECTED
        assert generated() == total + 2 * len(EXPECTED)
        assert (deployment.status().restarts, deployment.status().ranks[0].pid) == (0, before.ranks[0].pid)


def test_an_abort_reaches_every_front_and_a_generate_keeps_what_it_has(tmp_path):
    def generate(rid):
        return post(deployment, "/generate", input_ids=PROMPT, rid=rid, sampling_params=asked).json()

    asked = {"max_new_tokens": 900, "temperature": 0, "ignore_eos": True}
    options = {"fronts": 2, "enable_memory_saver": True, "heartbeat_timeout": 60}
    with llama(before=slow_steps(0.2, until=tmp_path / "go"), **options) as deployment, ThreadPoolExecutor() as pool:
        first, second = (psutil.Process(front.pid) for front in deployment.status().fronts)
        with suspended(second):
            replies = [pool.submit(generate, rid) for rid in ("one-0", "other-0")]
            wait_for(lambda: deployment.status().running == 2)
            stream = Stream(deployment.url, PROMPT, 900).under_way()
        with suspended(first):
            assert post(deployment, "/abort_request", rid="one").status_code == 200
        reply = replies[0].result(60)
        assert reply["meta_info"]["finish_reason"]["type"] == "abort" and not replies[1].done()
        assert reply["output_ids"] and reply["output_ids"][:2] == EXPECTED[: len(reply["output_ids"][:2])]
        assert post(deployment, "/abort_request", abort_all=True).status_code == 200
        assert replies[1].result(60)["meta_info"]["finish_reason"]["type"] == "abort"
        assert stream.ended().error["code"] == "aborted"
