"""What muster 0.1 stored must stay readable. Never change a file in stored_v1: a new format gets a new folder."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from muster.configs.apply_file import read_apply_file
from muster.diagnostics.report import Report
from muster.launcher.cli.main import cli
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.directives import Mode
from muster.protocol.migrations import spec_of
from muster.protocol.records import Record
from muster.protocol.status import Status

V1 = Path(__file__).with_name("stored_v1")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    folder = tmp_path / "muster" / "deployments" / LocalRegistry().root.name / "chat"
    folder.mkdir(parents=True)
    for name in ("record.json", "log.jsonl"):
        shutil.copy(V1 / name, folder)
    return folder


def run(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False).stdout


def within(old, new):
    """Whether `new` is `old`, but for added fields."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


@pytest.mark.parametrize(
    ("name", "kind"), [("check-env.json", Report), ("failure-report.json", Status), ("record.json", Record)]
)
def test_every_field_is_still_read_and_written(name, kind):
    data = (V1 / name).read_bytes()
    assert within(json.loads(data), json.loads(msgspec.json.encode(msgspec.json.decode(data, type=kind))))


def test_a_saved_report_is_compared(tmp_path):
    (tmp_path / "later.json").write_text((V1 / "check-env.json").read_text().replace("580.65.06", "590.1"))
    changes = json.loads(run("check-env", "--compare", V1 / "check-env.json", tmp_path / "later.json", "--json"))
    assert changes == {
        "schema": 1,
        "changes": [{"node": "gpu1", "what": "CUDA: driver", "before": "580.65.06", "after": "590.1"}],
    }


def test_an_ended_deployment_shows_its_status_and_log(folder):
    assert within(json.loads((V1 / "record.json").read_text())["final"], json.loads(run("status", "chat", "--json")))
    assert "chat is failed: tiny-llama" in run("status", "chat")
    assert "[rank 1] INFO Serving" in run("logs", "--rank", 1) and "[muster] Replica 0 serves" in run("logs")


def test_the_record_of_a_newer_muster_is_named_and_left_alone(folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("muster"), "propagate", True)
    (folder / "record.json").write_text('{"schema": 2, "name": "chat", "shape": "unknown"}')
    with LocalRegistry().claim("other"):
        assert LocalRegistry().find("chat") is None
    assert caplog.messages == ["'chat' was launched by a newer muster; upgrade this one to see or stop it"]
    assert (folder / "log.jsonl").exists()


def test_a_program_that_uses_the_whole_api_runs():
    done = subprocess.run([sys.executable, V1 / "program.py"], capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout) == (0, "all as released\n"), done.stderr


def test_an_ended_deployment_needs_no_stop_and_gives_up_its_name(folder):
    assert CliRunner().invoke(cli, ["stop", "chat"], catch_exceptions=False).stderr == "chat had already ended.\n"
    with LocalRegistry().claim("chat"):
        assert not (folder / "log.jsonl").exists()


def test_a_detached_deployments_spec_opens_whole():
    record = msgspec.json.decode((V1 / "detached" / "record.json").read_bytes(), type=Record)
    old, spec = json.loads(bytes(record.spec)), spec_of(record)
    assert (old["schema"], spec.target.revision, spec.target.replicas, spec.previous) == (1, 2, 1, 1)
    assert spec.mode == Mode(weights="host", cache=False) and spec.wanted.settings.engine.max_running_requests == 16
    new = json.loads(msgspec.json.encode(spec))
    assert within(old["changes"], new["changes"])
    for before, after in zip(old["revisions"], spec.revisions, strict=True):
        assert within(before["settings"], json.loads(msgspec.json.encode(after.settings)))
        assert (after.compatibility_id, after.content.source.name) == (before["model"], "demo")
        assert before["files"].startswith(after.content.weights)


def test_an_apply_file_gives_the_settings_that_it_gave():
    stored = json.loads((V1 / "detached" / "record.json").read_text())["spec"]["revisions"][0]["settings"]
    (settings,) = read_apply_file(V1 / "detached" / "models.yaml", {}, {})[2].values()
    assert stored["server"].pop("sampling_defaults") == "openai"  # the default, which is now the model's
    assert [stored["engine"].pop(name) for name in ("gpu_memory_utilization", "chunked_prefill_size")] == [0.88, 4096]
    assert within(stored, json.loads(msgspec.json.encode(settings)))


def test_another_engine_of_a_stored_spec_keeps_its_own_defaults():
    stored = json.loads((V1 / "detached" / "record.json").read_text())
    for revision in stored["spec"]["revisions"]:
        revision["settings"]["workload"]["engine"] = "sglang"
    engine = spec_of(msgspec.json.decode(json.dumps(stored), type=Record)).wanted.settings.engine
    assert (engine.gpu_memory_utilization, engine.chunked_prefill_size) == (None, None)
