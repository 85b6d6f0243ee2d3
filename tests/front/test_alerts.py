"""The alert rules and the dashboard in examples/monitoring, with Prometheus's own promtool."""

import json
import re
import subprocess
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from muster.front.metrics import Metrics, exposition, joined
from muster.protocol.health import Incident, Unwell
from muster.protocol.status import RankStatus, ReplicaStatus, Status
from muster.system.gauges import GpuReading
from tests.support.needs import need_program

FOLDER = Path(__file__).parents[2] / "examples/monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"].replace("$__rate_interval", "1m") for panel in PANELS for target in panel["targets"]]


def promtool(*arguments, text=None):
    done = subprocess.run(
        [need_program("promtool"), *arguments], input=text, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr


def scrape():
    """Of a port with two deployments, on a cluster with a retired GPU and a suspect node."""
    place = dict.fromkeys(("rank", "dp_rank", "pp_rank", "tp_rank", "node_rank", "local_rank", "gpu_id"), 0)
    readings = {"steps": 4, "step_s": 0.5, "slowdown": 1.5, "gpu": GpuReading(temperature_c=50)}
    gpu = Incident(time=7, node='a"b', gpu="1", signal="ecc", detail="")
    port = Incident(time=8, node="c", signal="port_failing", detail="")
    status = Status(
        **dict.fromkeys(("name", "model", "detail"), "m"),
        **dict.fromkeys(("uptime_s", "restarts", "running", "waiting", "generated_tokens", "tokens_per_s"), 0),
        state="serving",
        replicas=(ReplicaStatus(dp_rank=0, state="serving", restarts=0, requests=0, kv_tokens=9, kv_tokens_used=1),),
        ranks=(RankStatus(node='a"b', gpu_device="0", layers=None, state="slow", **place, **readings),),
        faults=(),
        events=(),
        unwell=(Unwell("retired", gpu), Unwell("suspect", port)),
        incidents=(gpu, port),
    )
    return joined(dict.fromkeys("xy", exposition(status, Metrics().totals, {})), 0).decode()


def test_each_alert_is_silent_and_then_fires():
    promtool("test", "rules", FOLDER / "alerts-test.yaml")
    tests = yaml.safe_load((FOLDER / "alerts-test.yaml").read_text())["tests"]
    shown = {(each["alertname"], bool(each["exp_alerts"])) for test in tests for each in test["alert_rule_test"]}
    assert shown == {(rule["alert"], fires) for rule in RULES for fires in (False, True)}


def test_prometheus_reads_a_shared_ports_scrape_and_the_dashboards_queries(tmp_path):
    promtool("check", "metrics", text=scrape())
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(QUERIES)]
    (path := tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", path)


def test_a_scrape_has_the_hardwares_health_and_every_metric_that_is_asked_for():
    samples = [each for family in text_string_to_metric_families(scrape()) for each in family.samples]
    asked = set(re.findall(r"muster_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])))
    assert len(asked) > 15 and not asked - {each.name for each in samples}
    values = {(each.name, *each.labels.values()): each.value for each in samples}
    assert values["muster_breaker_open", "y"] == 1 and values["muster_rank_step_seconds_total", "x", 'a"b', "0"] == 0.5
    assert {key[2:] for key in values if key[:2] == ("muster_hardware_state", "x")} == {
        ("0", 'a"b', "ok"),
        ("1", 'a"b', "retired"),
        ("", "c", "suspect"),
    }
