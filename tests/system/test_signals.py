"""What a Slurm job changes about SIGTERM. tests/cluster/test_slurm.py has the real thing."""

import os
import signal
import subprocess
import sys

import pytest

from muster.system.signals import stop_signals

PARENT = """
import os, subprocess, sys
from muster.system.signals import block_slurms_sigterm, unblock_sigterm_for_children

def child():
    return subprocess.run([sys.executable, "-S", "-c", "import os; os.kill(os.getpid(), 15)"]).returncode

block_slurms_sigterm()
os.kill(os.getpid(), 15)
print(child())
unblock_sigterm_for_children()
print(child())
"""


@pytest.mark.parametrize(("job", "expected"), [({"SLURM_JOB_ID": "1"}, (0, "0\n-15\n")), ({}, (-15, ""))])
def test_only_in_a_job_do_helpers_outlast_sigterm_and_a_program_still_gets_it(job, expected):
    env = {name: value for name, value in os.environ.items() if name != "SLURM_JOB_ID"} | job
    done = subprocess.run([sys.executable, "-c", PARENT], env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == expected


def test_in_a_job_a_second_sigterm_does_not_cut_a_drain_but_ctrl_c_does(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    steps = []
    with stop_signals() as signals, pytest.raises(KeyboardInterrupt):
        signals.on_sigterm = lambda: steps.append("drain")
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        steps.append("goes on")
        signal.raise_signal(signal.SIGINT)
    assert steps == ["drain", "goes on"]
