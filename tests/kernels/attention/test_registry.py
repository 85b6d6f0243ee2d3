import dataclasses
import importlib.metadata
import logging
import sys

import pytest
import torch

from muster.configs.backends import refusal
from muster.errors import ConfigError
from muster.kernels.attention import registry, support
from muster.kernels.attention.interface import Limits
from muster.kernels.attention.split import SplitBackend
from muster.kernels.card import Card
from tests.kernels.attention.rig import Rig, grouped, latent

CPU = torch.device("cpu")
LIMITS = Limits(max_tokens=64, max_requests=2, max_context=128)
H100 = Card((9, 0), 132, 232_448)


def test_auto_says_what_it_picked(caplog):
    with caplog.at_level(logging.INFO):
        assert registry.open_backend(latent(), LIMITS, CPU).name == "torch"
    assert caplog.messages == ["attention backend: torch"]


@pytest.mark.parametrize("where", ["name", "prefill", "decode"])
@pytest.mark.parametrize(
    ("name", "message"),
    [("fa3", "no attention backend 'fa3'; choose from auto, torch"), ("triton", "needs an NVIDIA GPU")],
)
def test_a_name_that_cannot_run_is_an_error(where, name, message):
    with pytest.raises(ConfigError, match=message):
        registry.open_backend(latent(), LIMITS, CPU, **{where: name})


def test_a_missing_or_old_package_comes_with_its_command(monkeypatch):
    def version(name):
        if name == "flashinfer-python":
            raise importlib.metadata.PackageNotFoundError(name)
        return {"triton": "3.6.0", "sglang-kernel": "0.3.21"}[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    assert support.machine_refusal("triton", H100) is None
    assert "not installed; run: pip install 'flashinfer-python>=0.6.11'" in support.machine_refusal("flashinfer", H100)
    assert "0.3.21 is too old; run: pip install 'sglang-kernel>=0.4.2'" in support.machine_refusal("sgl-kernel", H100)
    assert "9.0, and this GPU has 8.0" in support.machine_refusal("hopper", Card((8, 0), 108, 166_912))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("triton", grouped(4, 2, 64, torch.float32), "bfloat16, not float32"),
        ("triton", dataclasses.replace(latent(), latent_dim=96), "latent width to be a power of two"),
        ("hopper", grouped(4, 2, 64), "head width of 128 or 256"),
        ("flashinfer", grouped(4, 2, 128), "latent attention only"),
        ("sgl-kernel", latent(topk=512), "top-k of 2048"),
        ("flashinfer", latent(), "cannot read the 656-byte FP8 cache"),
    ],
)
def test_a_shape_is_refused_with_the_reason(name, shape, message):
    assert message in refusal(name, H100.capability, support.demand_of(shape, LIMITS))


def test_a_peer_that_does_not_import_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(registry, "machine_refusal", lambda name, card: None)
    monkeypatch.setitem(sys.modules, "muster.kernels.attention.peers.flash_mla", None)
    assert registry._open("auto", latent(), LIMITS, CPU, H100, ("sgl-kernel", "torch")).name == "torch"
    assert "not sgl-kernel, since it failed to load" in caplog.text


def test_a_split_backend_sends_each_kind_of_step_to_its_part():
    prefill, decode = (registry.open_backend(latent(2, topk=8), LIMITS, CPU) for _ in range(2))
    rig = Rig(SplitBackend(prefill, decode), prefill.shape, LIMITS)
    rig.check([(20, 30)])
    rig.check([(1, 31), (1, 5)])
    assert (len(prefill.batch.positions), len(decode.batch.positions)) == (20, 2)
