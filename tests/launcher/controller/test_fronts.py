"""Several fronts on one port. A test picks one by suspending the other while it connects."""

import re

import psutil

from tests.support.commands import suspended
from tests.support.deployments import wait_for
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
