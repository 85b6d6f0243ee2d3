"""`muster report`."""

import json
import os
import sys
import tarfile

import pytest
from click.testing import CliRunner

from muster.diagnostics.examine import glance
from muster.errors import ConfigError
from muster.launcher.api import report
from muster.launcher.cli import report as report_command
from muster.launcher.cli.main import cli
from muster.launcher.registry.client import Client, NoController
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.records import Entry, LogLine, Record
from muster.protocol.wire import Endpoint
from muster.topology.probe import local_node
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


def test_a_controller_that_hangs_is_waited_for_once_and_leaves_its_stack_and_its_log(files_of, monkeypatch):
    line = LogLine(1, 0.0, None, "its last words")
    record = Record(
        name="hung", model="m", url="", host=local_node().name, pid=os.getpid(), started=1, control=Endpoint("", b"")
    )
    asked = []

    def ask(client, question):
        asked.append(question)
        raise NoController("it has not answered")

    monkeypatch.setattr(report_command, "choose", lambda *_, **__: Entry(record, running=True))
    monkeypatch.setattr(Client, "ask", ask)
    monkeypatch.setattr(LocalRegistry, "kept_lines", lambda *_: [line])
    files = files_of("hung")
    assert len(asked) == 1 and "status.json: it has not answered" in files["missing.txt"]
    assert "its last words" in files["log.txt"] and f"the controller, pid {os.getpid()}" in files["stacks.txt"]


def test_one_that_was_killed_has_its_last_status(files_of, monkeypatch):
    with llama() as deployment:
        latest = deployment.status()
    record = Record(
        name="killed", model="m", url="", host="", pid=1, started=1, control=Endpoint("", b""), latest=latest
    )
    monkeypatch.setattr(report_command, "choose", lambda *_, **__: Entry(record, running=False))
    status = json.loads(files_of("killed")["status.json"])
    assert status["ranks"][0]["pid"] == latest.ranks[0].pid and "how things last stood" in status["detail"]


def test_a_pipe_and_a_link_stay_what_they_are(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(tmp_path / "target")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for path in (pipe, link):
            report_command._write(path, b"data")
        assert reader.read() == link.read_bytes() == b"data" and pipe.is_fifo() and link.is_symlink()


def test_what_a_program_printed_is_there_only_when_asked_for(files_of, run):  # noqa: F811
    run.start([sys.executable, "-S", "-c", "print('a private' ' prompt, --password hunter2'); raise SystemExit(3)"])
    assert run.exit_status() == 3
    name = run.attached.controller.recorder.record.name
    bare, whole = "".join(files_of(name).values()), "".join(files_of(name, "--with-output").values())
    assert "exited with status 3" in bare and "private prompt" not in bare
    assert "a private prompt" in whole and "hunter2" not in whole
