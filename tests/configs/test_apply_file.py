"""Reading the file of `muster apply`."""

import json
from pathlib import Path

import pytest

from muster.configs.apply_file import read_apply_file
from muster.errors import ConfigError

FILE = """
port: 8000
tensor_parallel_size: 2
address: head:6379
deployments:
  chat: {model: a/b, served-model-name: chat, dp: 2}
  code: {model: c/d, tp: 8, api-key: own, engine: sglang, engine-args: [--seed, 1]}
"""


def read(tmp_path, text, encoding="utf-8", **overrides):
    (path := tmp_path / "all.yaml").write_text(text, encoding)
    return read_apply_file(path, {"api_key": "from the environment"}, overrides)


def test_each_deployment_has_its_own_settings_over_the_defaults(tmp_path):
    address, apply_set, found = read(tmp_path, FILE)
    chat, code = found["chat"], found["code"]
    assert address == chat.cluster.address == "head:6379"
    assert (chat.cluster.name, chat.cluster.detach, chat.server.api_key) == ("chat", True, "from the environment")
    assert (chat.layout.tp, chat.layout.dp, chat.server.port) == (2, 2, 8000)
    assert (code.layout.tp, code.layout.dp, code.server.api_key) == (8, 1, "own")
    assert code.workload.engine_args == ("--seed", "1")
    assert read(tmp_path, FILE.replace("\n", "\r\n"), "utf-16") == (address, apply_set, found)
    address, _, found = read(tmp_path, FILE, address="other:1")
    assert address == found["code"].cluster.address == "other:1"


def test_json_an_entry_of_defaults_alone_and_no_deployment_at_all(tmp_path):
    *_, found = read(tmp_path, json.dumps({"model": "demo", "deployments": {"7": None}}))
    assert found["7"].model.model == "demo"
    assert read(tmp_path, "deployments: {}") == (None, str(tmp_path / "all.yaml"), {})


def test_a_file_is_one_set_however_its_path_is_spelled_or_under_the_name_that_it_gives(tmp_path, monkeypatch):
    absolute = read(tmp_path, FILE)
    monkeypatch.chdir(tmp_path)
    assert read(Path("..", tmp_path.name), FILE) == absolute
    named = read(tmp_path, f"apply-set: team{FILE}")
    assert named.apply_set == named.deployments["chat"].cluster.apply_set == "team"
    with pytest.raises(ConfigError, match="a file is one set"):
        read(tmp_path, "deployments: {a: {apply-set: team}}")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "expected the key 'deployments'"),
        ("deployments:", "expected the key 'deployments'"),  # a file that was cut short must not prune all
        ("deployments: [chat]", "with a name and its settings for each"),
        ("deployment: {chat: {}}", "expected the key 'deployments', not 'deployment'"),
        ("deployments: {chat: demo}", "chat: expected settings as keys and values"),
        ("deployments: {../up: {}}", "the deployment '../up': use up to 63"),
        ("deployments:\n  a: {}\n  a: {}", "line 3: the key 'a' is repeated"),
        ("deployments: {a: {name: b}}", "a: name: a deployment's name is its key"),
        ("deployments: {a: {address: 'h:1'}}", "a: address: a file is for one cluster"),
        ("detach: false\ndeployments: {a: {}}", "always detached"),
        ("dist-init-addr: h:1\ndeployments: {a: {}}", "apply forms no cluster"),
        ("deployments: {a: {engine-args: [x]}}", "a: the words after --"),
        (json.dumps({"deployments": dict.fromkeys(range(257))}), "257 deployments are past the limit of 256"),
        ("prot: 1\ndeployments: {a: {tp: x}, b: {dq: 1}}", "(?s)3 things.*'prot'; did you mean 'port'.*a: tp .*b: unk"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_wrong_is_named(tmp_path, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(tmp_path, text)
