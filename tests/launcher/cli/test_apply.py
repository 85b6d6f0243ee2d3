"""`muster apply` on this machine alone, with muster's engine and another on one port."""

import contextlib
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import psutil
import pytest
from click.testing import CliRunner

import muster
from muster.cluster import access
from muster.errors import ConfigError
from muster.launcher.api import apply, apply_plan
from muster.launcher.cli.main import cli
from muster.launcher.registry.local import LocalRegistry
from muster.system.network import LOOPBACK, bind, duplicate, hold_port
from muster.system.processes import ProcessId, end_processes
from muster.topology.described import equal_nodes
from tests.support import commands
from tests.support.applying import Applied
from tests.support.deployments import wait_for
from tests.support.fake_engine import following
from tests.support.llama import EXPECTED, MODEL, PROMPT, llama
from tests.support.relaying import Fakes
from tests.support.streams import Load, Stream, get

CHAT = {"model": MODEL, "served-model-name": "chat", "api-key": "one"}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield


@pytest.fixture
def port():
    with hold_port(LOOPBACK) as held:
        yield held.getsockname()[1]


def key(word):
    return {"Authorization": f"Bearer {word}"}


def listed(url, word="any"):
    return [each["id"] for each in get(f"{url}/v1/models", headers=key(word)).json()["data"]]


def pids(status):
    return [each["pid"] for each in (*status["ranks"], *status["fronts"], status["controller"])]


@contextlib.contextmanager
def by_way_of(front, *, past):
    """A connection that is made in the block is taken by `front`, as the other is stopped until it has been."""
    (port,) = listening(front) & listening(past)

    def accepted():
        return {each.raddr for each in front.net_connections() if each.laddr.port == port}

    before = accepted()
    with commands.suspended(past):
        yield
        wait_for(lambda: accepted() - before, what="the connection to be accepted")


def listening(process):
    return {each.laddr.port for each in process.net_connections() if each.status == "LISTEN"}


@pytest.mark.thorough
def test_two_engines_share_a_port_and_either_can_go(tmp_path, port):
    fakes, url = Fakes(tmp_path), f"http://{LOOPBACK}:{port}"
    both = {"chat": CHAT, "code": fakes.options("command") | {"served-model-name": "code", "api-key": "two"}}
    common = {"port": port, "device": "cpu", "skip-preflight": True, "heartbeat-timeout": 60}

    def ask(model, word, count=None):
        return Stream(url, PROMPT, count or len(EXPECTED), headers=key(word), model=model)

    with Applied(tmp_path) as applied:
        shown = applied.apply(both, **common)
        assert shown.startswith(f"start  chat: chat at {url}\nstart  code: code at {url}\n")
        chat, code = applied.status("chat"), applied.status("code")
        fronts = [psutil.Process(each["fronts"][0]["pid"]) for each in (chat, code)]

        with by_way_of(fronts[1], past=fronts[0]):
            stream = ask("chat", "one")
        assert stream.result() == EXPECTED
        with by_way_of(fronts[0], past=fronts[1]):
            stream = ask("code", "two")
        assert stream.result() == following(PROMPT, len(EXPECTED))
        for _ in range(4):
            assert (listed(url, "one"), listed(url, "two")) == (["chat"], ["code"])
            assert [ask(*each).ended().status for each in [("chat", "two"), ("code", "one"), ("x", "y")]] == [401] * 3
        with pytest.raises(openai.NotFoundError, match="'other' is not served here; this server has 'chat'"):
            openai.OpenAI(base_url=f"{url}/v1", api_key="one").chat.completions.create(model="other", messages=[])
        assert get(f"{url}/health").json() == {"state": "serving"}
        assert get(f"{url}/v1/models/code", headers=key("two")).json()["id"] == "code"
        assert "?deployment=NAME" in get(f"{url}/status", headers=key("one")).json()["error"]["message"]
        assert get(f"{url}/status?deployment=code", headers=key("two")).json()["name"] == "code"
        with muster.connect("chat") as deployment:
            assert deployment.generate(PROMPT, max_tokens=len(EXPECTED), temperature=0).token_ids == EXPECTED
        plain = commands.muster("launch", MODEL, "--device", "cpu", "--port", port)
        assert plain.returncode == 2 and f"port {port} on {LOOPBACK} is already in use" in plain.stderr

        assert applied.apply(both, **common) == "keep   chat\nkeep   code\nNothing to change.\n"
        assert [pids(applied.status(name)) for name in both] == [pids(chat), pids(code)]

        # chat's front carries a stream of code's, which is held up until chat's own work is over.
        fakes.tell(engine := code["ranks"][0]["pid"], "hang")
        with by_way_of(fronts[0], past=fronts[1]):
            stream = ask("code", "two", 50)
        with ThreadPoolExecutor() as pool:
            pruning = pool.submit(applied.apply, {"code": both["code"]}, "--prune", **common)
            try:
                wait_for(lambda: not psutil.pid_exists(chat["ranks"][0]["pid"]), 120)
                with pytest.raises(TimeoutError):
                    pruning.result(2)
            finally:
                (tmp_path / f"{engine}.hang").unlink()
            assert stream.result() == following(PROMPT, 50)
            assert pruning.result().startswith("stop   chat\nkeep   code\n")
        assert ask("chat", "two").ended().status == 404 and ask("code", "two").result()
        assert get(f"{url}/status", headers=key("two")).json()["name"] == "code"
        assert applied.muster("stop", "code").returncode == 0
        wait_for(lambda: not applied.processes(), what="all of their processes to end")
    bind(LOOPBACK, port).close()


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_changes_failures_and_losses_of_one_leave_the_other_serving(tmp_path, port):
    fakes, url = Fakes(tmp_path), f"http://{LOOPBACK}:{port}"
    common = {"port": port, "device": "cpu", "skip-preflight": True, "heartbeat-timeout": 60}
    file = {name: fakes.options("command") | {"model": name} for name in ("a", "b")}

    def answers(model):
        return Stream(url, PROMPT, 5, model=model).result() == following(PROMPT, 5)

    with Applied(tmp_path) as applied:
        applied.apply({"a": file["a"]}, "--no-wait", **common)
        assert applied.apply(file, "--no-wait", **common).startswith("keep   a\nstart  b")
        assert applied.apply(file, **common).endswith("Nothing to change.\n")
        assert listed(url) == ["a", "b"] and answers("a") and answers("b")
        before = [pids(applied.status(name)) for name in file]

        bad = {"a": file["a"] | {"dp": 2}, "b": file["b"] | {"fronts": 2}, "c": {"model": "/no/such"}}
        complaint = applied.apply(bad, "--prune", exits=2, **common)
        assert "b: --fronts cannot change while it runs" in complaint and "c: there is no" in complaint
        shown = applied.apply({"a": bad["a"]}, "--prune", "--dry-run", **common)
        assert shown == "stop   b\nchange a: replicas: 1 -> 2\n"
        assert [pids(applied.status(name)) for name in file] == before

        doomed = {"engine": "command", "engine-args": ["sh", "-c", "exit 3", "{host}", "{port}"], "model": "no/model"}
        changed = {"a": file["a"] | {"dp": 2, "model": "first"}, "b": file["b"], "c": doomed}
        with Load(url, PROMPT, 5, model="b") as load:
            shown = applied.apply(changed, exits=1, **common)
            assert "error: c: " in shown and "a serves at" in shown
            assert listed(url) == ["a", "b", "first"] and answers("first") and len(applied.status("a")["ranks"]) == 2
            assert LocalRegistry().find("a").record.as_sibling.former == ("a",) and answers("a")
            assert applied.apply({"b": file["b"]}, "--prune", **common).startswith("stop   a\nkeep   b\n")
            assert applied.apply(file, **common).startswith("start  a") and answers("a")
        assert load.answers() == {tuple(following(PROMPT, 5))} and pids(applied.status("b")) == before[1]

        # A request for b waits while its front is started again.
        fronts = [psutil.Process(applied.status(name)["fronts"][0]["pid"]) for name in "ab"]
        fronts[1].kill()
        fronts[1].wait(30)
        assert answers("b")

        watchdog = next(each for each in fronts[0].parents() if each.name() == "muster-watchdog")
        assert not end_processes([ProcessId.of(watchdog.pid)], 30)
        assert all(answers("b") for _ in range(5))
        wait_for(lambda: Stream(url, PROMPT, 5, model="a").ended().status == 404)
        assert applied.apply(file, **common).startswith("restore a") and answers("a")


def test_prune_stops_only_what_its_own_file_has_named_last(tmp_path, port, monkeypatch):
    common = {"port": port, "device": "cpu", "skip-preflight": True}
    file = {"a": Fakes(tmp_path).options("command") | {"model": "a"}}
    with Applied(tmp_path) as applied:
        applied.apply(file, **common)
        before = pids(applied.status("a"))
        assert check(tmp_path, {}, "--prune").output == "Nothing to change.\n"
        with pytest.raises(ConfigError, match="and both serve 'a'"):
            check(tmp_path, {"b": file["a"]}, "--prune", **common)

        assert "change a: apply-set: " in check(tmp_path, file, **common).output
        assert applied.apply({}, "--prune") == "Nothing to change.\n"
        assert pids(applied.status("a")) == before
        assert check(tmp_path, {}, "--prune").output.startswith("stop   a\n")

        applied.apply(file, **common)
        with monkeypatch.context() as as_guest:
            as_guest.setenv("MUSTER_USER", "guest")
            for deployments in (file, {"a": file["a"] | {"dp": 2}}):
                with pytest.raises(ConfigError, match="a: it belongs to"):
                    check(tmp_path, deployments, **common)
            assert check(tmp_path, file, "--force", "--dry-run", **common).output.startswith("change a")


def check(tmp_path, deployments, *flags, **defaults):
    (file := tmp_path / "all.json").write_text(json.dumps(defaults | {"deployments": deployments}, default=str))
    with mock.patch.object(apply, "detach", side_effect=AssertionError("nothing was to be started")):
        return CliRunner().invoke(cli, ["apply", str(file), *flags], catch_exceptions=False)


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        ({"model": "/no/such"}, "b: there is no folder"),
        ({"model": "demo", "pp": 99}, "b: .*99"),
        ({}, "b: name a model"),
        ({"model": MODEL, "served-model-aliases": "x,chat"}, "a and b share port .*, and both serve 'chat'"),
        ({"model": "demo", "host": "127.0.0.2"}, "so they need one host"),
        ({"engine": "command", "engine-args": ["server", "{port}"]}, "so b needs a served-model-name"),
        ({"engine": "command", "engine-args": ["env", "HF_TOKEN=s3cr3t-value", "{port}"]}, r"b: HF_TOKEN=\.\.\. after"),
    ],
    ids=["no model there", "no fit", "no model", "one name", "two hosts", "no name", "a secret"],
)
def test_a_file_with_one_bad_deployment_starts_none(tmp_path, port, second, complaint):
    with pytest.raises(ConfigError, match=complaint):
        check(tmp_path, {"a": CHAT, "b": second}, port=port, device="cpu")
    assert not LocalRegistry().names()
    bind(LOOPBACK, port).close()


def test_borrowing_a_port_does_not_make_its_fronts_block(tmp_path, port):
    with bind(LOOPBACK, port) as served:
        served.setblocking(False)
        with mock.patch.object(apply_plan, "borrow_or_bind", return_value=duplicate(served)):
            assert check(tmp_path, {"a": CHAT}, "--dry-run", port=port, device="cpu").output.startswith("start  a")
        assert not os.get_blocking(served.fileno())


def test_a_dashboards_url_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="apply needs the Ray cluster's own address"):
        check(tmp_path, {"a": CHAT}, address=f"http://{LOOPBACK}:1")


def test_a_command_may_set_what_is_no_secret_and_pass_on_one_that_its_node_has(tmp_path):
    script = 'EOS_TOKEN=2 TOKENIZER=/models/words HF_TOKEN="$OTHER_TOKEN" server {port}'
    file = {"a": {"engine": "command", "engine-args": ["sh", "-c", script]}}
    assert check(tmp_path, file, "--dry-run", port=0, device="cpu").stdout.startswith("start  a: sh at ")


def test_a_plain_launch_keeps_its_port_and_is_never_pruned(tmp_path, port):
    with llama(name="plain", port=port) as deployment:
        with pytest.raises(ConfigError, match=f"a: port {port} on .* is already in use"):
            check(tmp_path, {"a": CHAT}, "--prune", port=port, device="cpu")
        assert check(tmp_path, {}, "--prune").exit_code == 0
        assert deployment.status().state == "serving"


def test_without_a_cluster_deployments_must_be_given_gpus_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "local_node", lambda: equal_nodes(1, 4, 80)[0])
    file = {"a": CHAT | {"tp": 2}, "b": {"model": "demo", "base-gpu-id": 1}}
    with pytest.raises(ConfigError, match="a and b would both use GPU 1"):
        check(tmp_path, file, "--dry-run", port=0)
    file["b"]["base-gpu-id"] = 2
    assert check(tmp_path, file, "--dry-run", port=0).exit_code == 0
