"""`muster status`, `logs` and `stop`, on deployments of this machine."""

import functools
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from click.testing import CliRunner

from muster import connect
from muster.errors import ConfigError, MusterError
from muster.launcher.cli import census
from muster.launcher.cli.main import cli
from muster.launcher.registry import client, local
from muster.launcher.registry.local import LocalRegistry
from muster.protocol import records
from muster.protocol.records import LogLine
from muster.system.processes import ProcessId
from muster.topology.described import equal_nodes
from tests.support import sabotage
from tests.support.checkpoints import NEW_TOKENS
from tests.support.commands import Background, muster
from tests.support.deployments import wait_for
from tests.support.llama import EXPECTED, PROMPT, llama
from tests.support.sabotage import CURSE, on_curse, slow_steps, while_loading
from tests.support.streams import Stream, get

# A launcher without Ray, whose ranks are forked from a process that outlives it.
LAUNCHER = """
from tests.support.llama import llama
if __name__ == "__main__":
    deployment = llama(name="victim", tp=2, orphan_timeout=1)
    print(*(rank.pid for rank in deployment.status().ranks), flush=True)
    deployment.wait()
"""


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "muster"


def run(*arguments):
    """What the command prints when run in this process, or the error that it raises."""
    result = CliRunner().invoke(cli, arguments)
    if isinstance(result.exception, MusterError):
        return result.exception
    assert result.exit_code == 0, result.exception
    return result.output


def test_status_logs_and_stop_work_from_another_process_without_the_api_key(tmp_path, state):
    before = sabotage.together(slow_steps(0.5, until=tmp_path / "go"), on_curse(sabotage.print_escapes, ranks=[1]))
    key = {"Authorization": "Bearer sesame"}
    options = {"name": "chat", "api_key": "sesame", "served_model_name": "[b]odd", "heartbeat_timeout": 1}
    with llama(tp=2, before=before, **options) as deployment, Background("logs", "--follow") as follower:
        ranks = [ProcessId.of(rank.pid) for rank in deployment.status().ranks]
        streams = [Stream(deployment.url, prompt, 100, headers=key).under_way(1) for prompt in (PROMPT, CURSE)]
        follower.wait_for_line(r"\[rank 1\] \\x1b\[2J\\x1b\]0;owned\\x07<img .* \[red\]markup")

        status = json.loads(muster("status", "--json").stdout)
        assert (status["name"], status["running"], len(status["ranks"])) == ("chat", 2, 2)
        shown = run("status", "chat")
        assert f"chat is serving: [b]odd at {deployment.url}" in shown and str(ranks[1].pid) in shown
        assert "owned" in run("logs", "--rank", "1") and "[rank 1]" not in run("logs", "--rank", "0")
        assert str(run("logs", "--rank", "2")) == "--rank 2: chat has ranks 0 to 1"
        assert {stat.S_IMODE(path.stat().st_mode) for path in (state, *state.rglob("*")) if path.is_dir()} == {0o700}
        files = [path for path in state.rglob("*") if path.is_file()]
        assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
        assert not any(b"sesame" in path.read_bytes() for path in files)

        with Background("status", "--watch", "--json") as watcher, Background("stop") as stop:
            watcher.wait_for_line('"state":"draining"')
            assert get(f"{deployment.url}/health").status_code == 503
            assert Stream(deployment.url, PROMPT, 1, headers=key).ended().status == 503
            assert stop.process.poll() is None
            (tmp_path / "go").touch()
            assert [each.process.wait(120) for each in (stop, watcher, follower)] == [0, 0, 0]
            assert json.loads(watcher.output.splitlines()[-1])["state"] == "stopped"
        assert [len(stream.result()) for stream in streams] == [100, 100]
        assert streams[0].tokens[:NEW_TOKENS] == EXPECTED and not any(rank.find() for rank in ranks)
        assert follower.output == run("logs") and run("logs", "--no-requests").endswith("[muster] Stopped\n")
        assert "\x1b" not in follower.output

    assert "chat is stopped" in run("status", "chat") and run("stop", "chat") == "chat had already ended.\n"
    assert str(run("stop")) == "no deployment runs on this machine; the last to end: chat"
    assert not [path for path in state.rglob("*") if path.is_socket()]


def test_several_deployments_are_listed_and_a_name_in_use_is_refused():
    assert str(run("logs")) == "no deployment runs on this machine"
    with llama(name="one"), llama(name="two") as two:
        with pytest.raises(ConfigError, match=rf"--name one is taken .*pid {os.getpid()}"):
            llama(name="one")
        assert two.url in run("status")
        assert [each["name"] for each in json.loads(run("status", "--json"))["deployments"]] == ["one", "two"]
        assert str(run("stop")) == "several deployments run on this machine; name one of one, two"
        assert str(run("stop", "twoo")).endswith("did you mean 'two'?")
        assert isinstance(run("status", "../../one"), ConfigError)
        assert run("stop", "one") == "one is stopped.\n"
        assert "two is serving" in run("status")


def test_all_shows_this_machine_what_runs_on_it_and_what_has_ended(monkeypatch):
    assert "Nothing runs." in run("status", "--all")
    with llama(name="old"):
        pass
    with llama(name="one", dp=2, logical_gpus=4, max_restarts=0) as one, llama(name="two") as two:
        node = one.status().ranks[0].node
        monkeypatch.setattr(census, "local_node", lambda: equal_nodes(1, 4)[0])
        found = json.loads(run("status", "--all", "--json"))
        assert found["nodes"] == [{"name": node, "gpus": 4, "free_gpus": 2, "drained": False}]
        keys = ("name", "kind", "state", "url", "serving", "revision", "gpus")
        assert [[each[key] for key in keys] for each in found["deployments"]] == [
            ["one", "launch", "serving", one.url, 2, 1, {node: 2}],
            ["two", "launch", "serving", two.url, 1, 1, {socket.gethostname(): 0}],
        ]
        assert [(each["name"], each["state"], each["gpus"]) for each in found["ended"]] == [("old", "stopped", {})]

        os.kill(one.status().ranks[1].pid, signal.SIGKILL)
        wait_for(lambda: one.status().replicas[1].state == "failed")
        rows = [" ".join(line.split()) for line in run("status", "--all").splitlines()]
        assert f"{node} 4 3 one (1)" in rows and "The last to end: old (stopped)" in rows
        assert any(row.startswith("one launch degraded 1 of 2 1") for row in rows)
        assert any(row.startswith("one: rank 1 on ") for row in rows) and any(row.endswith(two.url) for row in rows)
    assert "takes no NAME" in str(run("status", "--all", "one"))
    assert "HOST:6379" in str(run("status", "--all", "--address", "http://127.0.0.1:1"))


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_a_start_can_be_read_and_stopped(on_main_thread):
    def look_and_stop():
        wait_for(lambda: "[rank 0] INFO Loading" in str(run("logs")))
        status = json.loads(run("status", "--json"))
        return status["state"], ProcessId.of(status["ranks"][0]["pid"]), run("stop")

    def start():
        with pytest.raises(KeyboardInterrupt):
            llama(name="early", before=while_loading(sabotage.hang_forever, rank=0), load_timeout=60)

    with ThreadPoolExecutor(2) as threads:
        stopping = threads.submit(look_and_stop)
        if on_main_thread:
            start()
        else:
            threads.submit(start).result()
    state, rank, said = stopping.result()
    assert (state, rank.find(), said) == ("starting", None, "early is stopped.\n")


def test_a_failed_start_leaves_its_status_and_log():
    with pytest.raises(MusterError):
        llama(name="doomed", before=while_loading(sabotage.raise_an_error, rank=0))
    assert "doomed is failed" in run("status", "doomed")
    assert "in raise_an_error" in run("logs", "--rank", "0") and "The full report is in" in run("logs")
    assert str(run("status")).endswith("the last to end: doomed (failed)")


def test_a_report_is_written_though_the_owner_never_waits(state):
    with llama(max_restarts=0) as deployment:
        os.kill(deployment.status().ranks[0].pid, signal.SIGKILL)
        wait_for(lambda: deployment.status().state == "failed")
    (report,) = state.glob("reports/*.json")
    assert json.loads(report.read_text())["faults"][0]["kind"] == "dead"


def test_a_secret_that_a_rank_prints_or_raises_is_in_no_log_status_or_report(state, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cr3t-value")
    leak = functools.partial(int, "s3cr3t-value at https://me:pa55word@hub.example, eos_token=2")
    with pytest.raises(MusterError) as failure:
        llama(name="leaky", before=while_loading(leak, rank=0))
    (report,) = state.glob("reports/*.json")
    for text in (str(failure.value), run("logs"), run("status", "leaky", "--json"), report.read_text()):
        assert "*** at https://***@hub.example, eos_token=2" in text
        assert "s3cr3t" not in text and "pa55word" not in text


def test_a_suspended_launcher_is_reported_and_recovers_and_a_killed_one_is_known_to_be_stale(monkeypatch):
    monkeypatch.setattr(client, "_ANSWER_S", 0.5)
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], stdout=subprocess.PIPE) as launcher:
        try:
            ranks = [ProcessId.of(int(pid)) for pid in launcher.stdout.readline().split()]
            launcher.send_signal(signal.SIGSTOP)
            complaint = str(run("status"))
            assert f"pid {launcher.pid} on" in complaint and "may be suspended" in complaint
            assert json.loads(run("status", "--all", "--json"))["deployments"][0]["state"] == "unknown"
            wait_for(lambda: not any(rank.find() for rank in ranks), what="the ranks to exit by themselves")
            url = LocalRegistry().find("victim").record.url
            health = wait_for(lambda: "controller" in (now := get(f"{url}/health")).json().get("detail", "") and now)
            wait_for(lambda: get(f"{url}/health").status_code == 503)
            assert "has not been heard" in health.json()["detail"]
            status = get(f"{url}/status").json()
            assert status["detail"].endswith("no replica serves, and none is started")
            assert {each["state"] for each in (status, *status["replicas"], *status["ranks"])} == {
                "recovering",
                "unreachable",
            }
            monkeypatch.setattr(client, "_ANSWER_S", 60)
            launcher.send_signal(signal.SIGCONT)
            wait_for(lambda: "serves again" in run("logs"))
            ranks = [ProcessId.of(rank["pid"]) for rank in json.loads(run("status", "--json"))["ranks"]]
        finally:
            launcher.kill()
    assert len(ranks) == 2
    wait_for(lambda: not any(rank.find() for rank in ranks), what="the ranks to exit by themselves")
    assert "was killed" in str(run("status", "victim")) and "no deployment runs" in str(run("status"))
    assert "[muster] Replica 0 serves" in run("logs") and "victim (killed)" in run("status", "--all")
    with llama(name="victim"):
        assert "victim is serving" in run("status")


def test_what_is_kept_is_bounded_and_damage_is_passed_over(monkeypatch):
    with llama(name="first"):
        record = LocalRegistry().find("first").record
    monkeypatch.setattr(records, "ENDED_KEPT", 2)
    monkeypatch.setattr(local, "_LOG_BYTES", 1000)
    directory, lines = LocalRegistry(), [LogLine(number, 0, 0, "x") for number in range(1, 500)]
    for number in range(4):
        with directory.claim(f"n{number}"):
            claim = directory.folder(f"n{number}")
            claim.write(record := msgspec.structs.replace(record, name=f"n{number}", started=record.started + 1))
            for line in lines:
                claim.append([line])
    assert sorted(directory.names()) == ["n1", "n2", "n3"]
    with (directory.root / "n3" / "log.jsonl").open("ab") as log:
        log.write(b'{"number": 5')
    (directory.root / "n2" / "record.json").write_text("{")
    kept = directory.kept_lines(record)
    assert 20 < len(kept) < 50 and kept == lines[-len(kept) :]
    assert str(run("status")).endswith("the last to end: n3, n1")


@pytest.mark.parametrize("folder", ["a file", "d" * 150], ids=["unwritable", "too long for a socket"])
def test_an_awkward_state_folder_does_not_stop_a_launch(folder, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / folder))
    with llama() as deployment:
        warned = any("will not find this deployment" in event.message for event in deployment.status().events)
        assert warned == (folder == "a file") == isinstance(run("status"), ConfigError)


def test_another_users_deployment_needs_force_and_the_log_says_who_asked(monkeypatch):
    monkeypatch.setenv("MUSTER_USER", "owner")
    with llama(name="chat", team="search") as deployment:
        monkeypatch.setenv("MUSTER_USER", "guest")
        assert "Owned by owner of team search" in run("status")
        for command in (["scale", "--dp", "2"], ["update", "--job-priority", "3"], ["rollback"], ["sleep"], ["stop"]):
            refusal = run(command[0], "chat", *command[1:])
            assert str(refusal) == "chat: it belongs to 'owner', not to 'guest'; --force overrides that"
        with connect("chat") as theirs, pytest.raises(ConfigError, match="belongs to"):
            theirs.stop()
        assert (deployment.status().state, deployment.status().owner) == ("serving", "owner")
        run("update", "chat", "--job-priority", "3", "--force")
        with connect("chat", force=True) as theirs:
            theirs.sleep()
        run("stop", "chat", "--force")
    asked = [line.partition("[muster] ")[2] for line in run("logs", "chat").splitlines() if "asked by guest" in line]
    assert [line.split()[0] for line in asked] == ["Changing", "Going", "Stopping,"] and "0 -> 3" in asked[0]
