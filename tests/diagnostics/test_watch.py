"""From the readings of a stand-in for NVML and sysfs to signals."""

import threading

import pytest

from muster.diagnostics.examine import glance
from muster.diagnostics.health import retest, watch
from muster.diagnostics.health.signals import SIGNALS, of_xid
from muster.diagnostics.health.watch import SAMPLE_S, Alarms, GpuSampler, PortSampler
from muster.diagnostics.rules import check_gpus
from muster.errors import ClusterError
from muster.protocol.health import Incident
from muster.system.gauges import LatestGauges
from tests.support.deployments import wait_for
from tests.support.nvml_stand_in import Machine, take_over


@pytest.fixture
def machine(tmp_path, monkeypatch):
    take_over(tmp_path / "sys", monkeypatch.setattr)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Machine(tmp_path / "sys", gpus=2)


def signals(alarms):
    return [alarm.signal for alarm in alarms.recent()]


@pytest.mark.parametrize(
    ("readings", "signal", "after_s", "retires", "level"),
    [
        ({"lost": True}, "lost", 5, True, "error"),
        ({"recovery": 1}, "recovery", 5, True, "warning"),
        ({"recovery": 3}, "peer_recovery", 5, False, "warning"),
        ({"ecc": 1}, "ecc", 5, True, "error"),
        ({"remap": (0, 1)}, "remap_failed", 5, True, "error"),
        ({"remap": (1, 0)}, "remap_pending", 5, False, "warning"),
        ({"clock_events": 0x48}, "slowdown", 60, True, "warning"),
        ({"links_down": 1}, "nvlink_down", 120, True, None),
        ({"noisy_links": True}, "nvlink_errors", 16 * 60, True, None),
        ({"replaying": True}, "pcie_replays", 5, False, None),
    ],
)
def test_a_reading_gives_its_signal_in_the_watch_and_in_check_env(machine, readings, signal, after_s, retires, level):
    sampler = GpuSampler(1, 1, alarms := Alarms())
    sampler.sample()
    machine.set(1, **readings)
    for _ in range(after_s // SAMPLE_S):
        assert not signals(alarms)
        sampler.sample()
    assert signals(alarms) == [signal] and SIGNALS[signal].retires == retires
    node = glance("a", ["nvidia"])
    assert [finding.level for finding in check_gpus(node, node.gpus)] == ([level] if level else [])


def test_a_power_cap_and_brief_troubles_give_none(machine):
    sampler = GpuSampler(0, 0, alarms := Alarms())
    for sample in range(2100 // SAMPLE_S):
        minute = sample * SAMPLE_S // 60
        links = {"links_down": int(minute % 5 == 1), "noisy_links": minute % 30 < 12}
        machine.set(0, clock_events=0x8 if sample % 4 == 1 else 0x24, **links)
        sampler.sample()
    assert not signals(alarms)


def test_a_state_keeps_its_first_time_and_an_event_gets_its_latest(monkeypatch):
    alarms = Alarms()
    for now in (100, 130):
        monkeypatch.setattr(watch.time, "time", lambda now=now: now)
        alarms.sound(0, "ecc", "", lasts=True)
        alarms.sound(0, *of_xid(79))
    assert [alarm.time for alarm in alarms.recent()] == [100, 130]
    monkeypatch.setattr(watch.time, "time", lambda: 1000)
    assert not alarms.recent()


def test_no_xid_that_a_program_can_cause_retires_a_gpu():
    retiring = {code for code in range(200) if SIGNALS[of_xid(code)[0]].retires}
    assert {48, 64, 79, 95, 119} <= retiring and retiring.isdisjoint({13, 31, 32, 43, 45, 68, 94, 109, 199})


@pytest.mark.parametrize(
    ("counter", "harmless", "too_many", "signal"),
    [
        ("link_downed", 0, 1, "port_failing"),
        ("symbol_error", 120, 1, "port_failing"),
        ("port_rcv_errors", 600, 1, "port_errors"),
    ],
)
def test_a_ports_counter_counts_from_the_first_look_and_through_a_reset(machine, counter, harmless, too_many, signal):
    sampler = PortSampler(alarms := Alarms(), machine.folder.parent)
    for count in (5000, 0, harmless):
        machine.count(**{counter: count})
        sampler.sample()
    assert not signals(alarms)
    machine.count(**{counter: harmless + too_many})
    (machine.port / "state").write_text("1: DOWN\n")
    sampler.sample()
    assert signals(alarms) == [signal] and "mlx5_0:1" in alarms.recent()[0].detail


def test_a_gpu_that_hangs_in_nvml_is_named_and_holds_up_neither_the_others_nor_a_heartbeat(machine, monkeypatch):
    is_over = threading.Event()

    def sleep(seconds):
        if is_over.wait(0.01):
            raise SystemExit

    monkeypatch.setattr(watch, "time", type("Clock", (), vars(watch.time) | {"sleep": staticmethod(sleep)}))
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    monkeypatch.setattr(watch, "_HUNG_S", 0.2)
    monkeypatch.setattr(watch, "_await_xids", lambda *_: None)
    sights, before = watch.main(), set(threading.enumerate())
    assert [gpu.uuid for gpu in next(sights).watch.gpus] == ["GPU-sys-0", "GPU-sys-1"]
    threads = set(threading.enumerate()) - before
    try:
        machine.set(0, hung=True)
        gauges = LatestGauges("0", 3600)
        wait_for(lambda: (0, "nvml_hung") in {(each.gpu, each.signal) for each in next(sights).watch.alarms})
        machine.set(1, ecc=1)
        wait_for(lambda: (1, "ecc") in {(each.gpu, each.signal) for each in next(sights).watch.alarms})
        assert gauges.read().memory_bytes and gauges.read().gpu is None
    finally:
        machine.heal()
        is_over.set()
        for thread in threads:
            thread.join(60)
    assert wait_for(lambda: gauges.read().gpu).temperature_c == 40


@pytest.mark.parametrize(
    ("readings", "said"),
    [
        ({"remap": (0, 1)}, "no spare rows"),
        ({"clock_events": 0x80}, "power brake"),
        ({"links_down": 1}, "1 active NVLink"),
    ],
)
def test_a_retest_fails_while_the_trouble_lasts(machine, monkeypatch, readings, said):
    monkeypatch.setattr(retest, "examine", lambda name, _, parts: glance(name, parts))
    machine.set(1, **readings)
    with pytest.raises(ClusterError, match=said):
        retest.retest(Incident(time=0, node="a", gpu="1", uuid="GPU-sys-1", signal="slow", detail=""))
