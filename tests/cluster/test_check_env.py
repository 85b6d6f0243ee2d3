"""Faults planted on the hosts of a real Ray cluster, and pinned by `muster check-env` and the preflight."""

import contextlib
import importlib.metadata
import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

import muster as package
from tests.support.commands import muster
from tests.support.deployments import wait_for
from tests.support.needs import need_program

PATIENT = ["--timeout", 60]  # three nodes share the test machine's cores


@contextlib.contextmanager
def mounted(host, target, *how):
    host.run("mount", *how, target)
    try:
        yield
    finally:
        host.run("umount", "--lazy", target)


@contextlib.contextmanager
def dropping(host, rule):
    """The host's firewall silently drops the incoming packets that match."""
    chain = "add chain inet planted input { type filter hook input priority 0; }"
    host.run(need_program("nft"), f"add table inet planted; {chain}; add rule inet planted input {rule} drop")
    try:
        yield
    finally:
        host.run("nft", "delete table inet planted")


@contextlib.contextmanager
def other_version(host, name, version, folder):
    (metadata,) = (file.locate() for file in importlib.metadata.files(name) if file.parts[1:] == ("METADATA",))
    (folder / name).write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with mounted(host, metadata, "--bind", folder / name):
        yield


@contextlib.contextmanager
def frozen(host):
    pids = host.processes()

    def send(number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def small_shm(host):
    return mounted(host, "/dev/shm", "-t", "tmpfs", "-o", "size=64m", "tmpfs")


def timed(cluster, command, *arguments, env=None):
    began = time.monotonic()
    done = muster(command, "--address", cluster.address, *arguments, host=cluster[0], env=env)
    print(f"{command} took {time.monotonic() - began:.1f} s\n{done.stdout}{done.stderr}")
    assert "Traceback" not in done.stderr and cluster.token not in done.stdout + done.stderr
    return done


def check_env(cluster, *arguments):
    done = timed(cluster, "check-env", "--json", *arguments)
    report = json.loads(done.stdout)
    errors = {(each["node"], each["check"]): each for each in report["findings"] if each["level"] == "error"}
    assert done.returncode == bool(errors)
    return report, errors


def test_a_healthy_cluster_gives_no_error(ray_cluster):
    report, errors = check_env(ray_cluster, "--network", *PATIENT)
    assert errors == {}
    assert [(node["name"], node["ray_gpus"], node["gaps"]) for node in report["nodes"]] == [
        ("node0", 0, {}),
        ("node1", 4, {}),
        ("node2", 2, {}),
    ]
    assert [node["nics"][0]["name"] for node in report["nodes"]] == ["eth0", "eno1", "eth0"]
    assert report["nodes"][1]["variables"]["RAY_AUTH_TOKEN"] == "***"
    links = report["network"]["links"]
    assert len(links) == 6 and all(link["gbit_per_s"] > 0 and link["round_trip_us"] > 0 for link in links)
    (collective,) = report["network"]["collectives"]
    assert (collective["backend"], collective["ranks"], collective["error"]) == ("gloo", 3, None)

    def leftovers():
        pids = [pid for host in ray_cluster.hosts for pid in host.processes()]
        running = psutil.process_iter(["cmdline"])
        return [each for each in running if each.pid in pids and "diagnostics" in " ".join(each.info["cmdline"] or ())]

    wait_for(lambda: not leftovers(), what="the probes and testers to end")


def test_a_blocked_link_another_version_and_a_small_shm_are_each_pinned(ray_cluster, tmp_path):
    _, one, two = ray_cluster.hosts
    with dropping(two, f"ip saddr {one.address}"), other_version(two, "ray", "9.0.0", tmp_path), small_shm(one):
        report, errors = check_env(ray_cluster, "--network", *PATIENT)
    assert errors.keys() == {("node1", "links"), ("node2", "versions"), ("node1", "shm")}
    assert "between node1 and node2 fails both ways" in errors["node1", "links"]["message"]
    assert errors["node2", "versions"]["message"].startswith("ray is 9.0.0 here (/")
    assert "--shm-size" in errors["node1", "shm"]["fix"]
    (collective,) = report["network"]["collectives"]  # the rest are still tested
    assert (collective["nodes"], collective["error"]) == (["node0", "node1"], None)


@pytest.mark.thorough
def test_a_node_that_hangs_and_one_without_muster_are_findings(ray_cluster):
    _, one, two = ray_cluster.hosts
    with mounted(two, Path(package.__file__).parent, "-t", "tmpfs", "tmpfs"), frozen(one):
        report, errors = check_env(ray_cluster)
    assert errors.keys() == {("node1", "node"), ("node2", "node")}
    assert "did not answer" in errors["node1", "node"]["message"]
    assert "cannot load muster" in errors["node2", "node"]["message"]
    assert report["nodes"][0]["software"] is not None


def test_the_preflight_stops_a_launch_before_any_rank_starts(ray_cluster, tmp_path):
    """test_across_nodes.py has the missing shard."""
    _, one, two = ray_cluster.hosts
    layout = ["--device", "cpu", "--tp", 2, "--pp", 2, "--nnodes", 2, "--exclude", "node0"]
    black_hole = dropping(two, f"ip saddr {one.address} meta length gt 1000")
    with other_version(one, "torch", "2.99.0", tmp_path), small_shm(two), black_hole:
        done = timed(ray_cluster, "launch", "demo", *layout, "--port", 0)
    assert done.returncode == 1 and "rank 0" not in done.stderr
    assert "node node1: torch is 2.99.0 here (/" in done.stderr
    assert "between node1 and node2 fails both ways: small packets pass, but large ones are lost" in done.stderr
    assert "warning: node node2: /dev/shm has 64.0 MiB free" in done.stderr and "--shm-size" in done.stderr


@pytest.mark.thorough
def test_a_failing_collective_stops_a_run_unless_the_preflight_is_skipped(ray_cluster, tmp_path):
    broken, program = {"GLOO_DEVICE_TRANSPORT": "none"}, ["--dp", 2, "--", "touch", tmp_path / "ran"]
    done = timed(ray_cluster, "run", *program, env=broken)
    assert done.returncode == 1 and "an all-reduce over gloo fails on node" in done.stderr
    assert not (tmp_path / "ran").exists()
    assert timed(ray_cluster, "run", "--skip-preflight", *program, env=broken).returncode == 0
    assert (tmp_path / "ran").exists()
