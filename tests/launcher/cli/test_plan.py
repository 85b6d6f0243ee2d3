import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from muster.errors import ConfigError
from muster.launcher.cli.launch import launch
from muster.launcher.cli.plan import plan
from tests.support.commands import muster
from tests.support.fake_nvml import FakeGpu, install

ROOT = Path(__file__).parents[3]


def run(line):
    return CliRunner().invoke(plan, shlex.split(line, comments=True), catch_exceptions=False).stdout


def test_json_follows_the_contract():
    result = json.loads(run("deepseek-v3.2 --tp 8 --pp 2 --nnodes 2 --gpus-per-node 8 --gpu-memory-gib 80 --json"))
    assert (result["schema"], result["warnings"]) == (1, [])
    assert [rank["rank"] for rank in result["ranks"]] == list(range(16))
    place = {"dp_rank": 0, "pp_rank": 1, "tp_rank": 3, "node": "node1", "node_rank": 1, "local_rank": 3, "gpu_id": 3}
    assert result["ranks"][11].items() >= (place | {"layers": [31, 61], "kv_bytes_per_token": 30 * 788}).items()


def test_a_name_that_the_locale_cannot_spell_is_printed_with_an_escape(tmp_path):
    (file := tmp_path / "cluster.yaml").write_text("nodes: [{name: café, gpus: 1}]", "utf-8")
    (models := tmp_path / "all.yaml").write_text(
        "deployments: {a: {model: demo, port: 0, served-model-name: café}}", "utf-8"
    )
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "XDG_STATE_HOME": str(tmp_path)}
    for words in (("plan", "--cluster", file), ("apply", models, "--dry-run")):
        done = muster(*words, env=env)
        assert done.returncode == 0 and r"caf\xe9" in done.stdout, done.stderr


def test_a_launch_line_can_be_dry_run(monkeypatch):
    assert {name for flag in launch.params for name in flag.opts} < {name for flag in plan.params for name in flag.opts}
    install(monkeypatch, [FakeGpu()] * 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    nodes = "--nnodes 2 --node-rank 1 --dist-init-addr first:5000"
    result = json.loads(run(f"deepseek-v3.2 --tp 16 {nodes} --port 8000 --max-running-requests 8 --json"))
    assert [rank["node_rank"] for rank in result["ranks"]] == [0] * 8 + [1] * 8


def test_without_a_model_there_are_no_layers():
    ranks = json.loads(run("--tp 3 --nnodes 2 --device cpu --json"))["ranks"]
    assert [(rank["node"], rank["gpu_id"]) for rank in ranks] == [("node0", None), ("node0", None), ("node1", None)]
    assert not any("layers" in rank for rank in ranks)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tp 2 --nnodes 2", "add --gpu, --gpus-per-node, --cluster or --address"),
        ("--cluster a.yaml --gpus-per-node 8", "keep one"),
        ("--cluster a.yaml --gpu h100", "--cluster and --gpu each"),
        ("--gpu-memory-gib 80", "goes with --gpus-per-node"),
    ],
)
def test_the_hardware_must_be_clear(line, message):
    with pytest.raises(ConfigError, match=message):
        run(line)


@pytest.mark.parametrize("arguments", [["--help"], ["plan", "demo", "--tp", "2", "--device", "cpu"]])
def test_neither_torch_nor_ray_is_imported(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "muster", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "ray", "transformers", "huggingface_hub"}
