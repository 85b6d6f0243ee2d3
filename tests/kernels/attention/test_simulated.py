"""Our GPU kernels, without a GPU. Each test needs Triton set up its own way, and so a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import need_package, need_program

ROOT = Path(__file__).parents[3]


@pytest.mark.thorough
@pytest.mark.timeout(900)
@pytest.mark.parametrize("family", ["triton", "hopper"])
def test_kernels_agree_with_the_reference_in_simulation(family):
    need_package("triton")
    if family == "hopper":
        need_program("g++")
    cases = Path(__file__).with_name("simulated_cases.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases, "-k", family],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=840,
    )
    assert done.returncode == 0, done.stdout + done.stderr
