"""What a user installs: the wheel, run from another folder."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.thorough
def test_the_wheel_holds_every_file_and_runs_the_demo(tmp_path):
    def python(*arguments, **options):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    sources = {path for path in (ROOT / "muster").rglob("*") if path.is_file() and "__pycache__" not in path.parts}
    assert {str(path.relative_to(ROOT)) for path in sources} <= set(zipfile.ZipFile(wheel).namelist())

    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "COLUMNS": "200"}}
    assert python("-c", "import muster; print(muster.__file__)", **elsewhere).startswith(str(site))
    output = python(site / "bin" / "muster", "demo", "--device", "cpu", **elsewhere)

    assert "seeded random" in output and "tp=2 x pp=2" in output
    assert re.search(r"wrote 256 in [\d.]+ s, [\d,]+ tokens a second", output)
    assert len(re.findall(r"^\d +\S+ +- +serving", output, re.MULTILINE)) == 4
    assert "torch" in output.partition("Environment")[2]
