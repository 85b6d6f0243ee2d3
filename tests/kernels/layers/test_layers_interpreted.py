import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import need_package

CASES = Path(__file__).parents[2] / "gpu" / "engine" / "test_layer_kernels.py"


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_triton_layers_equal_the_reference_in_the_interpreter():
    need_package("triton")
    # Triton decides between compiling and interpreting when it is imported, hence another process.
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", CASES],
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        timeout=840,
    )
    assert run.returncode == 0 and " passed" in run.stdout and " skipped" not in run.stdout, run.stdout + run.stderr
