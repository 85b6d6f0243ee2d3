from unittest import mock

import pytest

from muster.errors import DeploymentError
from muster.kernels.layers import reference
from muster.workers.weights.loader import Loader
from tests.support.engines import LocalEngine


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (RuntimeError("Failed to find C compiler.\nMore"), r"\(RuntimeError: Failed to find C compiler.\).*Python.h"),
        (lambda x, weight, eps: x, "gave 256 instead of 128"),
    ],
)
def test_a_kernel_that_fails_stops_the_start_before_any_weight_is_read(monkeypatch, kernel, said):
    monkeypatch.setattr(reference, "rms_norm", mock.Mock(side_effect=kernel))
    monkeypatch.setattr(Loader, "__init__", lambda *_: pytest.fail("it began to load"))
    with pytest.raises(DeploymentError, match=said):
        LocalEngine("llama")
