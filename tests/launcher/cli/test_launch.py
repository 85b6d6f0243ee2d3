"""The real `muster launch`, on its private Ray."""

import ipaddress
import json
import os
import re
import select
import shutil
import signal
import socket

import openai
import psutil
import pytest

from tests.support.checkpoints import NEW_TOKENS, golden, tiny_checkpoint
from tests.support.commands import Background, muster
from tests.support.needs import need_program


def test_a_private_launch_serves_stays_on_loopback_and_leaves_nothing(tmp_path):
    home, trace, model = tmp_path / "home", tmp_path / "trace", "glm_moe_dsa_shared"
    (home / ".ray").mkdir(parents=True)
    (home / ".ray" / "auth_token").write_text("the user's own")
    tracer = [need_program("strace"), "-f", "--seccomp-bpf", "-qq", "-o", trace, "-e", "trace=connect,bind,sendto"]
    arguments = ["launch", tiny_checkpoint(model), "--tp", 2, "--pp", 2, "--device", "cpu", "--port", 0]
    arguments += ["--gpu-id-step", 2]  # for its warning

    proxy = socket.create_server(("127.0.0.1", 0))
    env = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}")
    env |= {"HOME": str(home), "no_proxy": ""}

    with proxy, Background(*arguments, env=env, wrapper=tracer) as launch:
        launch.serving()
        assert launch.url.startswith("http://127.0.0.1:")
        for prompt, tokens in golden(model):
            assert launch.greedy(prompt, NEW_TOKENS) == tokens
        client = openai.OpenAI(base_url=f"{launch.url}/v1", api_key="unused")
        (served,) = client.models.list().data
        chunks = client.completions.create(
            model=served.id, prompt=prompt, max_tokens=NEW_TOKENS, temperature=0, stream=True
        )
        assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == tokens

        assert launch.request("GET", "/health").json() == {"state": "serving"}
        ranks = launch.status()["ranks"]
        assert [(rank["pp_rank"], rank["tp_rank"], rank["state"]) for rank in ranks] == [
            (stage, share, "serving") for stage in (0, 1) for share in (0, 1)
        ]
        assert all(psutil.Process(rank["pid"]).cmdline()[-1] == "muster.workers.process.rank" for rank in ranks)
        assert all(f"rank {rank} on" in launch.output for rank in range(4))
        assert {psutil.Process(rank["pid"]).nice() for rank in ranks} == {os.nice(0)}
        assert launch.output.count("warning: --base-gpu-id") == 1

        started = launch.processes()
        names = {process.name() for process in started}
        assert {"raylet", "gcs_server"} <= names and not any("Dashboard" in name for name in names)
        listeners = [
            each.laddr.ip for process in started for each in process.net_connections() if each.status == "LISTEN"
        ]
        assert len(listeners) > 8 and all(map(is_loopback, listeners))
        arguments = " ".join(word for process in started for word in process.cmdline())
        ray_folder = re.search(r"(/[\w./-]*/muster-\w+)/session", arguments)[1]

        controller = psutil.Process(launch.status()["controller"]["pid"])
        controller.send_signal(signal.SIGINT)
        assert launch.process.wait(60) == 0
        assert launch.processes() == []
        assert "Traceback" not in launch.output
        assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(100)

    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in addresses and all(map(is_loopback, addresses)), addresses
    assert not os.path.lexists(ray_folder)
    assert [(path.name, path.read_text()) for path in (home / ".ray").iterdir()] == [("auth_token", "the user's own")]


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def refusal(*arguments):
    """The one message that a launch ends with."""
    with Background("launch", *arguments) as launch:
        assert launch.process.wait(120) == 2, launch.output
        assert launch.processes() == []
        assert "Traceback" not in launch.output
        (message,) = re.findall(r"^error: (.*)", launch.output, re.MULTILINE | re.DOTALL)
        return message


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(tiny_checkpoint("deepseek_v32_fp8"), tmp_path / "model")


def test_an_unknown_model_is_refused():
    assert "nobody/nothing" in refusal("nobody/nothing", "--port", 0)


def test_a_preset_without_weights_is_refused():
    assert re.search("load-format dummy|GiB", refusal("glm-5", "--port", 0))


def test_an_unknown_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    message = refusal(tmp_path, "--port", 0)
    assert "mamba" in message and "deepseek_v32" in message


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_shard_is_refused_by_name(checkpoint, damage):
    shard = sorted(checkpoint.glob("*.safetensors"))[1]
    if damage == "missing":
        shard.unlink()
    else:
        os.truncate(shard, shard.stat().st_size - 100)
    message = refusal(checkpoint, "--port", 0)
    assert shard.name in message and damage in message


def test_a_taken_port_is_refused_by_number():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} " in refusal("demo", "--port", port)


def test_a_layout_that_does_not_fit_is_refused():
    assert "4 layers" in refusal("demo", "--pp", 5, "--device", "cpu", "--port", 0)


def test_a_refusal_from_inside_a_rank_takes_ray_down_too(checkpoint):
    config = json.loads((checkpoint / "config.json").read_text())
    (checkpoint / "config.json").write_text(json.dumps(config | {"intermediate_size": 512}))
    message = refusal(checkpoint, "--device", "cpu", "--port", 0)
    assert "model.layers.0.mlp" in message and "rank 0" in message


def test_a_mistyped_flag_gets_a_suggestion():
    done = muster("launch", "demo", "--max-restart", 1)
    assert done.returncode == 2 and "--max-restarts" in done.stderr
