"""`muster report`."""

import json
import sys
import tarfile

import pytest
from click.testing import CliRunner

from muster.diagnostics.examine import glance
from muster.errors import ConfigError
from muster.launcher.api import report
from muster.launcher.cli.main import cli
from tests.launcher.workloads.test_running import run  # noqa: F401
from tests.support.keys import add_key
from tests.support.llama import llama
from tests.support.streams import Stream

KEY, TOKEN = "open-sesame-42", "a-variables-secret"


@pytest.fixture
def files_of(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "gather", lambda *_: [glance("here", ["system"])])  # which spares an import of torch

    def files_of(name, *flags):
        path = tmp_path / "report.tar.gz"
        CliRunner().invoke(cli, ["report", name, "--output", str(path), *flags], catch_exceptions=False)
        with tarfile.open(path) as archive:
            return {each.name.removeprefix(f"{name}/"): archive.extractfile(each).read().decode() for each in archive}

    return files_of


def test_it_has_all_of_a_deployment_but_its_secrets_and_prompts_also_after_its_end(files_of, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("NCCL_SOME_TOKEN", TOKEN)
    with llama(name="reported", api_key=KEY) as deployment:
        Stream(deployment.url, [111, 222, 33], 3, headers={"Authorization": f"Bearer {KEY}"}).result()
        Stream(deployment.url, [111, 222, 33], 3, headers=(named := add_key("reporter", "reported"))).result()
        files = files_of("reported")
    assert {name.partition(".")[0] for name in files} == {
        "environment",
        "health",
        "log",
        "plan",
        "settings",
        "stacks",
        "status",
    }
    assert "rank 0, pid" in files["stacks.txt"] and "  File " in files["stacks.txt"]
    assert "[rank 0] INFO Start 1" in files["log.txt"]
    assert json.loads(files["settings.json"])[0]["settings"]["engine"]["max_total_tokens"] == 1024
    assert json.loads(files["environment.json"])["nodes"][0]["variables"]["NCCL_SOME_TOKEN"] == "***"
    secrets = KEY, TOKEN, named["Authorization"].rpartition("-")[2]
    assert not [word for word in (*secrets, "111, 222", "/v1/completions id=") if word in "".join(files.values())]

    ended = files_of("reported")
    assert (
        json.loads(ended["status.json"])["state"] == "stopped" and "stacks.txt: it does not run" in ended["missing.txt"]
    )
    with pytest.raises(ConfigError, match="there is no folder"):
        CliRunner().invoke(cli, ["report", "reported", "--output", "/no/such/r.tar.gz"], catch_exceptions=False)


def test_what_a_program_printed_is_there_only_when_asked_for(files_of, run):  # noqa: F811
    run.start([sys.executable, "-S", "-c", "print('a private' ' prompt, --password hunter2'); raise SystemExit(3)"])
    assert run.exit_status() == 3
    name = run.attached.controller.recorder.record.name
    bare, whole = "".join(files_of(name).values()), "".join(files_of(name, "--with-output").values())
    assert "exited with status 3" in bare and "private prompt" not in bare
    assert "a private prompt" in whole and "hunter2" not in whole
