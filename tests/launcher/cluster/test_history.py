"""A cluster's history of incidents: what follows from it, where it is kept, and `muster health` on one machine."""

import json
import socket
import time

import pytest
from click.testing import CliRunner

from muster.cluster.history import clearing, is_news, open_incidents, outdated, retired_keys, unwell
from muster.cluster.placement import all_keys, without
from muster.diagnostics.health.overview import overview
from muster.diagnostics.report import Gpu, NodeReport, Nvidia
from muster.errors import ClusterError, ConfigError
from muster.launcher.cli.main import cli
from muster.launcher.registry.incidents import IncidentLog
from muster.launcher.registry.tables import open_table
from muster.protocol.health import Incident
from muster.topology import inventory

NOW = time.time()


@pytest.fixture(autouse=True)
def _own_history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def incident(node="a", gpu="0", *, at=0, signal="ecc", retires=True, uuid=None):
    return Incident(time=NOW + at, node=node, gpu=gpu, uuid=uuid, signal=signal, detail="is ill", retires=retires)


@pytest.mark.parametrize(
    ("gpus", "parts", "retired"),
    [
        ({"a": 1}, ["a:0"], 1),
        ({"a": 2}, ["a:0", "a:1"], 1),
        ({"a": 8, "b": 8}, ["a:0", "b:1", "a:2", "a:3", "b:4", "b:5"], 4),
        ({"a": 8, "b": 8}, ["a", "b:0"], 1),
        ({"a": 8, "b": 8}, ["b:0", "a", "b:1"], 1),
        (dict.fromkeys("abcdefgh", 8), ["a:0", "a", "b", "c"], 3),
        ({"a": 4}, ["gone:0", "gone:1", "a:0", "a:1"], 3),
    ],
)
def test_the_breaker_lets_the_first_part_or_a_quarter_of_the_gpus_be_retired(gpus, parts, retired):
    history = [incident(*[*name.split(":"), None][:2], at=at) for at, name in enumerate(parts)]
    states = [each.state for each in unwell(reversed(history), gpus)]
    assert states == ["retired"] * retired + ["suspect"] * (len(parts) - retired)


def test_a_cleared_gpu_is_retired_again_only_by_what_comes_later():
    history = [ahead := incident(at=500)]  # by its node's clock
    assert not is_news(incident(at=9000), history) and is_news(incident(at=501, signal="lost"), history)
    history += clearing(history, [ahead], "was cleared", NOW)
    assert not open_incidents(history) and not is_news(ahead, history) and is_news(incident(at=501), history)


def test_a_signal_that_retires_nothing_is_noted_once_in_ten_minutes():
    history = [incident(retires=False)]
    assert [is_news(incident(at=at, retires=False), history) for at in (-1, 599, 601)] == [False, False, True]


def test_a_gpu_is_known_by_its_uuid_under_any_number_and_on_any_node():
    keys = retired_keys(unwell([incident("old pod", "0", uuid="GPU-x"), incident("c", None)], {}))
    gpus = (inventory.Gpu(id=0, device="0", uuid="GPU-y"), inventory.Gpu(id=1, device="1", uuid="GPU-x"))
    nodes = (inventory.Node(name="b", gpus=gpus), inventory.Node(name="c", gpus=gpus[:1]))
    assert all_keys(without(nodes, keys)) == {("b", "0")}

    seen = NodeReport(name="b", nvidia=Nvidia(gpus=(Gpu(index=0, uuid="GPU-y"), Gpu(index=1, uuid="GPU-x"))))
    (node,) = overview([seen], {"b": 2}, [incident("old pod", "0", uuid="GPU-x")], ()).nodes
    assert [gpu.state for gpu in node.gpus] == ["ok", "retired"]


def test_a_flood_of_notes_pushes_out_neither_an_open_incident_nor_what_cleared_another():
    history = [incident(at=-1e8), closed := incident(gpu="1", at=-1e8)]
    history += clearing(history, [closed], "was cleared", NOW - 1e7)
    history += [incident(gpu="2", at=at, retires=False) for at in range(600)]
    kept = set(history) - set(outdated(history, NOW))
    assert len(kept) == 501 and open_incidents(kept) == history[:1]


def test_the_disk_brings_the_history_back_to_a_new_head_and_a_damaged_copy_is_passed_over(tmp_path):
    old, new = (open_table(name, Incident, on_a_cluster=False) for name in ("old store", "new store"))
    IncidentLog("head", old).add(history := (incident(), incident(gpu="1", signal="of a later muster")))
    assert IncidentLog("head", new).read() == history and not IncidentLog().read()
    (copy,) = tmp_path.glob("muster/incidents-head/*/*")
    copy.write_bytes(b'{"cut')
    assert IncidentLog("head", new).read() == history


def test_health_shows_a_retired_gpu_until_it_is_cleared():
    def health(*words):
        return CliRunner().invoke(cli, ["health", *words], catch_exceptions=False).stdout

    here = socket.gethostname()
    IncidentLog().add([incident(here, "3", uuid="GPU-gone")])
    assert "retired" in (shown := health()) and f"GPU 3 of {here} is ill" in shown
    with pytest.raises(ConfigError, match=f"neither retired nor suspect; these are: {here}:3"):
        health("--clear", f"{here}:2")
    with pytest.raises(ClusterError, match="is not cleared: NVML does not show it"):
        health("--retest", f"{here}:3")
    after = json.loads(health("--clear", here, "--json"))
    assert [each["signal"] for each in after["incidents"]] == ["ecc", "cleared"]
    assert all(gpu["state"] == "ok" for gpu in after["nodes"][0]["gpus"])
