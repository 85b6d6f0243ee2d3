"""The commands that a plan gives another engine, and the settings that are refused."""

import json
import shlex

import pytest
from click.testing import CliRunner

from muster.configs.options import load_settings
from muster.errors import ConfigError, ModelError, PlanError
from muster.launcher.cli.main import cli
from tests.support.commands import muster

TWO_NODES = "deepseek-v3.2 --gpu h200 --nnodes 2 --tp 8 --pp 2"
UNKNOWN = "nobody/unknown-model --nnodes 1 --gpus-per-node 4"


def shown(line):
    return CliRunner().invoke(cli, ["plan", *shlex.split(line)], catch_exceptions=False).stdout


def commands(line):
    return json.loads(shown(f"--json {line}"))["commands"]


def test_sglang_across_two_nodes():
    first, second = commands(f"{TWO_NODES} --engine sglang --context-length 8192 -- --trust-remote-code 'a b' {{tp}}")
    shared = "python3 -m sglang.launch_server --model-path deepseek-v3.2 --tp-size 8 --pp-size 2 --nnodes 2"
    for each, rank, host in ((first, 0, "node0"), (second, 1, "127.0.0.1")):
        assert each["arguments"] == shlex.split(
            f"{shared} --node-rank {rank} --dist-init-addr node0:DIST_PORT --served-model-name deepseek-v3.2 "
            f"--host {host} --port PORT --context-length 8192 --trust-remote-code 'a b' {{tp}}"
        )
        assert each["environment"]["SGLANG_HOST_IP"] == each["node"] == f"node{rank}"
        assert each["environment"]["SGLANG_PP_LAYER_PARTITION"] == "31,30"


@pytest.mark.parametrize("flag", ["--mem-fraction-static 0.88", "--chunked-prefill-size 8192"])
def test_a_value_reaches_the_engine_though_musters_own_engine_would_choose_it_too(flag):
    given, left_out = (commands(f"{TWO_NODES} --engine sglang {words}")[0]["arguments"] for words in (flag, ""))
    assert given == left_out + flag.split()


def test_vllm_across_two_nodes_serves_on_the_first():
    first, second = commands(f"{TWO_NODES} --engine vllm --python /v/python --served-model-name a --disable-cuda-graph")
    shared = "/v/python -m vllm.entrypoints.cli.main serve deepseek-v3.2 --tensor-parallel-size 8"
    for each, rank, role in ((first, 0, "--host node0 --port PORT"), (second, 1, "--headless")):
        assert " ".join(each["arguments"]) == (
            f"{shared} --pipeline-parallel-size 2 --nnodes 2 --node-rank {rank} --master-addr node0 "
            f"--master-port DIST_PORT --served-model-name a {role} --enforce-eager"
        )


def test_an_unknown_model_is_placed_by_gpu_count_and_each_replica_sees_its_own():
    line = f"{UNKNOWN} --tp 2 --dp 2 --engine command -- serve {{model}} --port={{port}} --tp {{tp}} '{{\"a\": 1}}'"
    assert [each["environment"] for each in commands(line)] == [{"CUDA_VISIBLE_DEVICES": n} for n in ("0,1", "2,3")]
    text = " ".join(shown(line).split())
    assert "its fit is not checked" in text
    assert "Replica 1 on node0: CUDA_VISIBLE_DEVICES=2,3 serve nobody/unknown-model --port=PORT --tp 2 '{" in text


def test_a_known_model_must_fit_unless_the_engine_s_flags_change_its_size():
    line = "deepseek-v3.2 --gpu h100 --nnodes 1 --tp 8 --engine sglang"
    with pytest.raises(PlanError):
        shown(line)
    for words in ("--quantization awq", "--attn-dp-size 8", "--dp-size 8 --enable-dp-attention", "--dcp-size 2"):
        assert "its fit is not checked" in " ".join(shown(f"{line} -- {words}").split())


@pytest.mark.parametrize(
    ("flags", "written"),
    [
        ("sglang --disable-cuda-graph", "--disable-decode-cuda-graph --disable-prefill-cuda-graph"),
        ("sglang --sampling-defaults openai", "--sampling-defaults openai"),
        ("vllm --sampling-defaults openai", "--generation-config vllm"),
        ("vllm --sampling-defaults model", "--port PORT"),
    ],
)
def test_a_setting_is_written_in_the_engines_words(flags, written):
    assert " ".join(commands(f"{UNKNOWN} --engine {flags}")[0]["arguments"]).endswith(written)


def test_vllm_has_its_routes_for_sleep_only_when_they_are_asked_for():
    plain, saving = (commands(f"{UNKNOWN} --engine vllm {flag}")[0] for flag in ("", "--enable-memory-saver"))
    assert saving["environment"] == plain["environment"] | {"VLLM_SERVER_DEV_MODE": "1"} != plain["environment"]


@pytest.mark.parametrize(
    ("flags", "is_fp8"),
    [
        ("--gpu h200 --engine sglang", False),
        ("--gpu b200 --engine sglang", True),
        ("--gpu b200 --engine vllm", False),
        ("--gpu h200 --engine vllm --kv-cache-dtype fp8", True),
    ],
)
def test_the_plan_has_the_cache_that_the_engine_will_choose(flags, is_fp8):
    assert ("cache in FP8" in shown(f"deepseek-v3.2 --tp 8 {flags}")) == is_fp8


def test_flags_that_agree_with_the_plan_pass():
    words = "--tp=8 --enable-dp-attention --dp-size 8 --model-impl auto --nccl-port 5 --device cuda"
    assert commands(f"{TWO_NODES} --engine sglang -- {words}")[0]["arguments"][-10:] == words.split()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--tp 2 --engine sglang -- --tp-size 4", "--tp-size 4 after -- contradicts the plan, .* tp=2"),
        ("--tp 2 --engine vllm -- --tensor_parallel_size=4", "contradicts the plan"),
        ("--engine vllm -- -dp 2", "an engine's own data parallelism is not supported"),
        ("--engine vllm --trust-remote-code --page-size 64", "--trust-remote-code, --page-size would not reach"),
        ("--tp 2 --dp 2 --enable-dp-attention --engine sglang", "^--enable-dp-attention would not reach"),
        ("--engine vllm --context-length 4096 -- --max_model_len=8192", "after -- repeats --context-length"),
        ("--engine sglang -- --port 8000", "--port after -- contradicts the plan"),
        ("--engine vllm -- --model other/model", "--model after -- contradicts the plan"),
        ("--engine vllm -- --device-ids 2,3", "--device-ids after -- contradicts the plan"),
        ("--engine vllm -- --ssl-certfile cert.pem", "plain HTTP"),
        ("--engine sglang -- --api-key hush", "--api-key after -- would be stored"),
        ("--engine sglang -- --ssl-keyfile-password hush", "would be stored"),
        ("--engine command -- serve {port} --hf_token=hush", "--hf-token after -- would be stored"),
        ("--engine sglang --disable-cuda-graph -- --disable-prefill-cuda-graph", "repeats --disable-cuda-graph"),
        ("--engine vllm --max-total-tokens 4096", "is for muster's own engine"),
        ("--engine command -- serve --port 8000", "takes {port}"),
        ("--engine command --python python -- serve {port}", "--python is for"),
        ("--engine command --health-path health -- serve {port}", "must be a path"),
        ("-- --trust-remote-code", "add --engine"),
    ],
)
def test_what_is_refused(flags, said):
    with pytest.raises(ConfigError, match=said):
        shown(f"{UNKNOWN} {flags}")


def test_a_folder_that_is_not_there_is_not_left_to_the_engine():
    with pytest.raises(ModelError, match="there is no folder"):
        shown("./no/such/folder --nnodes 1 --gpus-per-node 1 --engine vllm")


def test_a_config_file_has_the_words_as_a_list(tmp_path):
    (path := tmp_path / "config.yaml").write_text("engine: sglang\nengine-args: [--seed, 1, 'a,b']\n")
    assert load_settings({}, path).workload.engine_args == ("--seed", "1", "a,b")
    path.write_text("engine: sglang\nengine-args: --seed 1\n")
    with pytest.raises(ConfigError, match="one word in each item"):
        load_settings({}, path)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "said"), [(["a/b", "--python", "no-such-python"], "no-such-python"), (["demo"], "only muster knows")]
)
def test_a_launch_that_cannot_start_its_engine_says_why(flags, said):
    done = muster("launch", *flags, "--engine", "sglang", "--port", 0, "--device", "cpu")
    assert done.returncode == 2 and said in done.stderr
