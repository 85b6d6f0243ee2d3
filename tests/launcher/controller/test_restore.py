"""`muster restore` and `muster upgrade` on one machine."""

import json
import shutil
import socket
import time

import psutil
import pytest

from muster.launcher.controller.usage import UsageBook
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.keys import NO_USAGE
from muster.version import __version__
from tests.launcher.test_stored import V1
from tests.support.applying import Applied
from tests.support.commands import NEXT_VERSION, Background, Detached, go_down, install, muster, versions
from tests.support.deployments import wait_for
from tests.support.keys import add_key, bearer, usage_of
from tests.support.llama import EXPECTED, MODEL, PROMPT
from tests.support.retrained import by_transformers, retrained
from tests.support.streams import Load, Stream

FLAGS = [MODEL, "--device", "cpu", "--port", 0, "--max-total-tokens", 1024]
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def status(name):
    return json.loads(muster("status", name, "--json").stdout)


def test_a_deployment_comes_back_with_its_port_keys_usage_revisions_weights_and_log(tmp_path):
    with Detached("chat", *FLAGS, "--api-key", "first", "--enable-memory-saver").serving() as launch:
        assert launch.muster("update", "--max-running-requests", 7, "--api-key", "sesame").returncode == 0
        named = add_key("named", "chat")
        assert Stream(launch.url, PROMPT, 3, headers=named).result() == EXPECTED[:3]
        wait_for(
            lambda: UsageBook(LocalRegistry().find("chat").record).total.get("named", NO_USAGE).generated_tokens == 3
        )
        body = {"model_path": str(retrained("llama", tmp_path / "new"))}
        assert launch.request("POST", "/update_weights_from_disk", json=body, headers=KEY).json()["success"]
        assert muster("restore").stderr == "Nothing to restore.\n"
        before = launch.muster("logs").stdout
        go_down(launch.processes)

        refused = launch.muster("restore", env={"MUSTER_API_KEY": "first"})
        assert refused.returncode == 1 and "it had an API key" in refused.stderr and not launch.processes()
        done = launch.muster("restore", env={"MUSTER_API_KEY": "sesame"})
        assert done.returncode == 0 and f"chat is serving at {launch.url}" in done.stderr
        assert launch.request("GET", "/status", headers=bearer("first")).status_code == 401
        assert len(Stream(launch.url, PROMPT, 2, headers=named).result()) == 2
        assert Stream(launch.url, PROMPT, len(EXPECTED), headers=KEY).result() == by_transformers(
            tmp_path / "new", PROMPT
        )
        assert launch.muster("logs").stdout.startswith(before)
        assert launch.muster("rollback").returncode == 0
        assert status("chat")["revision"] == 1
        assert not any(b"sesame" in file.read_bytes() for file in (tmp_path / "state").rglob("*.json*"))
    assert muster("restore").stderr == "Nothing to restore.\n"
    assert [usage_of("chat")["named"][field] for field in ("requests", "generated_tokens")] == [2, 5]
    assert "chat is not wanted" in muster("restore", "chat").stderr


def test_a_deployment_of_the_last_release_comes_back_asleep_at_its_revision():
    record = json.loads((V1 / "detached" / "record.json").read_text()) | {"host": socket.gethostname()}
    folder = LocalRegistry().folder("writer").record.parent
    shutil.copytree(V1 / "detached", folder)
    (folder / "record.json").write_text(json.dumps(record | {"applied_to": None}))
    assert "Set MUSTER_API_KEY_WRITER to that, or to nothing" in muster("restore").stderr
    with Background("restore", env={"MUSTER_API_KEY_WRITER": ""}) as restoring:
        try:
            assert restoring.process.wait(180) == 0 and "writer is sleeping" in restoring.output
            assert muster("wake", "writer").returncode == 0
            after = wait_for(lambda: (now := status("writer"))["state"] == "serving" and now, 180)
            assert (after["revision"], versions(after)) == (2, {__version__})
            assert "Rolling out revision 2" in muster("logs", "writer").stdout
        finally:
            muster("stop", "writer")


@pytest.mark.thorough
def test_apply_restores_what_its_file_names_and_then_changes_it(tmp_path):
    chat = {"model": "demo", "device": "cpu", "port": 0, "max-total-tokens": 1024, "skip-preflight": True}
    with Applied(tmp_path) as applied:
        applied.apply({"chat": chat})
        go_down(applied.processes)
        assert applied.apply({"chat": chat | {"max-running-requests": 7}}).startswith("restore chat")
        assert (status("chat")["state"], status("chat")["revision"]) == ("serving", 2)


@pytest.mark.thorough
def test_an_upgrade_renews_every_process_and_loses_no_request(tmp_path, monkeypatch):
    install(tmp_path / "site", __version__)
    monkeypatch.chdir(tmp_path)
    with Detached("chat", *FLAGS, "--fronts", 2, env={"PYTHONPATH": str(tmp_path / "site")}).serving() as launch:
        assert versions(status("chat")) == {__version__}
        watchdogs = [each for each in launch.processes() if each.name() == "muster-watchdog"]
        with Load(launch.url, PROMPT, len(EXPECTED), clients=2) as load:
            install(tmp_path / "site", NEXT_VERSION)
            installed = time.time()
            done = launch.muster("upgrade")
            assert done.returncode == 0, done.stderr
            load.goes_on()
        assert load.answers() == {tuple(EXPECTED)}
        after = status("chat")
        assert (versions(after), after["version"], after["restarts"]) == ({NEXT_VERSION}, NEXT_VERSION, 0)
        pids = [each["pid"] for each in (after["controller"], *after["agents"], *after["fronts"], *after["ranks"])]
        assert min(psutil.Process(pid).create_time() for pid in pids) > installed - 2
        assert f"muster {NEXT_VERSION}: 1 controller, 1 agent, 2 fronts" in muster("status", "chat").stdout
        assert muster("restore").stderr == "Nothing to restore.\n"
        assert watchdogs and all(each.is_running() for each in watchdogs)
