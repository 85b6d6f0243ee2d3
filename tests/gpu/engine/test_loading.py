"""Weights that threads read arrive on the GPU as they do on the CPU."""

import pytest
import torch

from muster.configs.hf_config import read_geometry
from muster.topology.layers import cut
from muster.workers.weights import loader
from muster.workers.weights.checkpoint import Checkpoint
from muster.workers.weights.sources import Seeded
from tests.support.checkpoints import FP8, tiny_checkpoint
from tests.workers.weights.loading import CPU, EXACT, KEEPS_FP8, loaded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

GPU = torch.device("cuda", 0)
SLICES = [
    [cut(f"model.layers.{layer}.self_attn.kv_a_proj_with_mqa", 576, 256, columns=range(128, 256))] for layer in range(3)
]


def experts(load):
    return load.experts(SLICES)


@pytest.mark.parametrize("precision", [EXACT, KEEPS_FP8])
def test_a_checkpoint_loads_as_on_the_cpu(monkeypatch, precision):
    monkeypatch.setattr(loader, "READ_ELEMENTS", 128 * 256)
    source = Checkpoint(folder := tiny_checkpoint(FP8), geometry := read_geometry(folder), pinned=True)
    here, there = (loaded(source, precision, geometry, device, experts) for device in (CPU, GPU))
    assert torch.equal(here.values.float(), there.values.float().cpu())
    assert here.scale is None or torch.equal(here.scale, there.scale.cpu())


def test_seeded_weights_do_not_depend_on_how_the_reads_are_cut(monkeypatch):
    source = Seeded(geometry := read_geometry(tiny_checkpoint(FP8)), GPU)
    whole = loaded(source, EXACT, geometry, GPU, experts).values
    monkeypatch.setattr(loader, "READ_ELEMENTS", 16 * 256)
    assert torch.equal(loaded(source, EXACT, geometry, GPU, experts).values, whole)
