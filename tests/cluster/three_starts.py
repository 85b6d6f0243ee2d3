"""A driver that starts three deployments on logical GPUs, whose ranks compute on the CPU, and is killed in the last."""

import json
import os
import signal
import sys

import pytest
import ray

from muster.configs.options import load_settings
from muster.errors import ConfigError
from muster.launcher.api import deployment as api
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, MODEL, PROMPT
from tests.support.logical_gpus import ranks_on_logical_gpus
from tests.support.streams import Stream


def start(**options):
    fixed = {"model": str(MODEL), "port": 0, "device": "cuda", "dtype": "float32", "skip_preflight": True}
    return api.start(load_settings(fixed | options))


def free_gpus_reach(count):
    wait_for(lambda: ray.available_resources().get("GPU", 0) == count, what=f"{count} free GPUs")


def main():
    with start() as deployment:
        free_gpus_reach(5)
        os.kill(deployment.status().ranks[0].pid, signal.SIGKILL)
        wait_for(lambda: ((now := deployment.status()).state, now.restarts) == ("serving", 1), 120)
        assert Stream(deployment.url, PROMPT, len(EXPECTED)).result() == EXPECTED
        free_gpus_reach(5)
    free_gpus_reach(6)

    with pytest.raises(ConfigError, match="rank 0"):  # only a rank that has loaded can tell
        start(max_total_tokens=10**12)
    free_gpus_reach(6)

    deployment = start()
    free_gpus_reach(5)
    print(json.dumps([rank.pid for rank in deployment.status().ranks]), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
    with ranks_on_logical_gpus():
        main()
