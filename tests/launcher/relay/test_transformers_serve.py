"""A real third-party server behind the real command."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from tests.front.harness import smollm_folder
from tests.support.commands import Background
from tests.support.deployments import wait_for

SERVER = [Path(sys.executable).with_name("transformers"), "serve", "{model}", "--host", "{host}", "--port", "{port}"]
SERVER += ["--device", "cpu", "--dtype", "float32"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.timeout(900)
@pytest.mark.thorough
def test_no_request_is_lost_when_one_replica_is_killed_and_the_other_frozen():
    model, answers, over = str(smollm_folder()), [], threading.Event()
    flags = "--dp", 2, "--device", "cpu", "--port", 0, "--api-key", "key", "--engine", "command", "--", *SERVER
    with Background("launch", model, *flags).serving(300) as launch, ThreadPoolExecutor() as pool:
        api = openai.OpenAI(base_url=f"{launch.url}/v1", api_key="key", max_retries=0, timeout=600)
        ask = {"model": model, "messages": QUESTION, "max_tokens": 8, "temperature": 0}

        def status():
            return launch.request("GET", "/status", headers={"Authorization": "Bearer key"}).json()

        def load():
            while not over.is_set():
                answers.append(api.chat.completions.create(**ask).choices[0].message.content)

        chunks = api.chat.completions.create(**ask, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        pids, clients = [rank["pid"] for rank in status()["ranks"]], [pool.submit(load) for _ in range(4)]
        try:
            wait_for(lambda: all(replica["requests"] for replica in status()["replicas"]), 120)
            os.kill(pids[0], signal.SIGKILL)
            os.kill(pids[1], signal.SIGSTOP)
            answered = len(answers)
            wait_for(lambda: len(answers) > answered + 4 or any(client.done() for client in clients), 400)
        finally:
            over.set()
        assert [client.result() for client in clients] == [None] * 4
        assert "Paris" in streamed and set(answers) == {streamed}
        after = wait_for(lambda: (now := status())["state"] == "serving" and now, 300)
        assert [(fault["kind"], fault["rank"]) for fault in after["faults"]] == [("dead", 0), ("frozen", 1)]
        assert after["restarts"] == 2 and not any(map(psutil.pid_exists, pids))
