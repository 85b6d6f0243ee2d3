"""The real NVRTC, which needs no GPU."""

import pytest

from muster.errors import ConfigError
from muster.kernels.attention.hopper import compiler

pytest.importorskip("cuda.bindings")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "muster/kernels"


def test_a_kernel_is_compiled_and_a_torn_copy_is_replaced(cache):
    code = compiler.cubin("merge.cu", {})
    assert code.startswith(b"\x7fELF") and b"merge_splits" in code and b"shared_bytes" in code
    (stored,) = cache.iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert compiler.cubin("merge.cu", {}) == code == stored.read_bytes()[32:]


def test_a_failure_quotes_the_compiler():
    with pytest.raises(ConfigError, match=r'(?s)could not compile topk.cu: .*"CLUSTER" is undefined'):
        compiler.cubin("topk.cu", {})
