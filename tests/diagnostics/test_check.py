"""The whole local report, from real child processes, on a machine that is damaged in one way or another."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest
from rich.console import Console

from muster.configs.cluster import ClusterSettings
from muster.diagnostics.check import check_env
from muster.diagnostics.markdown import report_markdown
from muster.diagnostics.probes.main import PROBES
from muster.diagnostics.view import render_report, summary
from muster.errors import MusterError
from tests.diagnostics.machines import problems
from tests.support.commands import muster

SECRET = "s3cr3tV4lue"
PARTS = {part for parts in PROBES.values() for part in parts}


def drawn(renderable):
    console = Console(width=400)
    with console.capture() as capture:
        console.print(renderable)
    return capture.get()


def test_the_command_gives_a_full_report_without_a_gpu():
    env = {"CUDA_VISIBLE_DEVICES": "", "HF_TOKEN": SECRET, "NCCL_ODD": os.fsdecode(b"caf\xe9")}
    done = muster("check-env", "--json", "--timeout", 100, env=env)
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr, report["schema"]) == (0, "", 1)
    (node,) = report["nodes"]
    assert node["gaps"] == {} and all(node[part] is not None for part in PARTS)
    assert (node["backends"]["torch"], node["backends"]["triton"]) == (None, "it needs an NVIDIA GPU")
    assert (node["variables"]["HF_TOKEN"], node["variables"]["NCCL_ODD"]) == ("***", "caf\\udce9")
    assert all(list(each) == ["level", "node", "check", "message", "fix"] for each in report["findings"])


def test_without_torch_and_pip(tmp_path, monkeypatch):
    site = Path(psutil.__file__).parent.parent
    for entry in site.iterdir():
        if not entry.name.startswith(("torch", "pip")):
            (tmp_path / entry.name).symlink_to(entry)
    monkeypatch.setattr(sys, "path", [str(tmp_path) if entry == str(site) else entry for entry in sys.path])
    report = check_env(ClusterSettings(), network=True)
    assert report.nodes[0].gaps.keys() == {"torch", "backends"}
    assert [each.message for each in report.findings if each.level == "error"] == ["torch is not installed"]
    assert report.network.collectives == () and "collective" in [check for *_, check in problems(report.findings)]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import ctypes; print('noise'); ctypes.string_at(0)", "crashed (Segmentation fault)"),
        (
            "import os; raise OSError('libcudnn.so.9: no ' + os.environ['DB_PASSWORD'])",
            "OSError: libcudnn.so.9: no ***",
        ),
        ("raise SystemExit('bye')", "exited with status 1: SystemExit: bye"),
    ],
)
def test_when_torch_crashes_at_import_and_no_output_tells_a_secret(tmp_path, monkeypatch, source, said):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DB_PASSWORD", SECRET)
    monkeypatch.setenv("HF_ENDPOINT", "https://me:other-secret@hub.example")
    monkeypatch.setenv("TRITON_ARGS", "--api-key other-secret")
    report = check_env(ClusterSettings())
    assert report.nodes[0].gaps.keys() == {"torch", "backends"} and not report.ok
    for text in (drawn(render_report(report)), report_markdown(report), repr(report)):
        assert said in text and "hub.example" in text and "transformers" in text
        assert SECRET not in text and "other-secret" not in text


def test_when_every_probe_hangs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import signal; signal.signal(15, signal.SIG_IGN); signal.pause()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = set(psutil.Process().children())
    report = check_env(ClusterSettings(), timeout_s=2)
    assert report.nodes[0].gaps.keys() == PARTS and not report.ok
    assert set(psutil.Process().children()) <= before
    assert "hung for" in drawn(render_report(report)) and "hung for" in report_markdown(report)


def test_a_probe_that_hangs_costs_only_its_own_part(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\nsleep 60")
    (tmp_path / "bin/nvcc").chmod(0o755)
    (tmp_path / "torch.py").write_text("while True: print('x' * 99); sum(range(10**5))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    (node,) = check_env(ClusterSettings(), timeout_s=4).nodes
    assert {part: gap.kind for part, gap in node.gaps.items()} == {
        "toolkit": "hung",
        "torch": "slow",
        "backends": "slow",
    }


@pytest.mark.parametrize("address", [f"http://me:{SECRET}@localhost:8265", f"me:{SECRET}@localhost:6379"])
def test_a_password_in_the_address_is_not_repeated(address):
    with pytest.raises(MusterError) as raised:
        check_env(ClusterSettings(address=address))
    assert SECRET not in str(raised.value)


def test_the_summary_imports_no_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    text = drawn(summary())
    assert "Python 3." in text and "torch 2." in text and not (tmp_path / "imported").exists()
