"""The real NVRTC, which needs no GPU."""

import importlib
import re
import subprocess
from pathlib import Path

import pytest

from muster.errors import ConfigError
from muster.kernels.attention import hopper
from muster.kernels.cuda import compiler
from tests.support.needs import need_package

SOURCES = Path(hopper.__file__).parent
PACKED = {"FP4": 0, "GROUP": 32, "GATED": 1, "GROUPED": 1, "ROWS": 128, "UNITS": 8, "SHARERS": 1, "RESIDENT": 1}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    need_package("cuda")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "muster/kernels"


def test_a_kernel_is_compiled_and_a_torn_copy_is_replaced(cache):
    code = compiler.cubin(SOURCES / "merge.cu", {})
    assert code.startswith(b"\x7fELF") and b"merge_splits" in code and b"shared_bytes" in code
    (stored,) = cache.iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert compiler.cubin(SOURCES / "merge.cu", {}) == code == stored.read_bytes()[32:]


@pytest.mark.parametrize(
    ("source", "defines"),
    [
        (SOURCES / "attend_wide.cu", {"FP8": 1, "DENSE": 0}),
        (SOURCES / "attend_wide.cu", {"FP8": 0, "DENSE": 0}),
        (SOURCES / "flash.cu", {"PLAIN": 192, "TURNED": 64, "VALUE": 256}),
        (SOURCES.parents[1] / "layers/gpu/tall.cu", {"GATED": 1, "CLAMPED": 1}),
        (SOURCES.parents[1] / "layers/gpu/packed.cu", PACKED),
    ],
)
def test_a_warpgroup_kernel_keeps_its_loops_in_registers(tmp_path, source, defines):
    """Its L1 is too small to hold what spills, so a few words in a loop cost a third of its speed."""
    (code := tmp_path / "kernel.cubin").write_bytes(compiler.cubin(source, defines))
    need_package("triton")
    cuobjdump = importlib.import_module("triton").knobs.nvidia.cuobjdump.path
    usage = subprocess.check_output([cuobjdump, "-res-usage", code], text=True)
    assert int(re.search(r"STACK:(\d+)", usage)[1]) <= 32  # what its last lines need


def test_a_failure_quotes_the_compiler():
    with pytest.raises(ConfigError, match=r'(?s)could not compile topk.cu: .*"CLUSTER" is undefined'):
        compiler.cubin(SOURCES / "topk.cu", {})
