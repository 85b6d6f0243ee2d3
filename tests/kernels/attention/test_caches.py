"""The byte layouts, which the peers' kernels read too."""

import dataclasses

import pytest
import torch

from muster.kernels.attention import formats
from muster.kernels.attention.interface import Batch, Limits
from muster.kernels.attention.registry import open_backend
from tests.kernels.attention.rig import Rig, grouped, latent, relative_error

CPU = torch.device("cpu")
LIMITS = Limits(max_tokens=8, max_requests=2, max_context=128)
EXACT = dataclasses.replace(latent(fp8=False), dtype=torch.float32)


@pytest.mark.parametrize(
    ("shape", "indexed", "token_bytes"),
    [
        (latent(), True, 656 + 132),
        (latent(), False, 656),
        (latent(fp8=False), True, 1152 + 132),
        (EXACT, True, 4 * (576 + 128)),
        (grouped(9, 3, 64), False, 768),
    ],
)
def test_the_reported_size_is_the_allocated_size(shape, indexed, token_bytes):
    backend = open_backend(shape, LIMITS, CPU)
    cache = backend.new_cache(3, indexed=indexed)
    allocated = sum(part.untyped_storage().nbytes() for part in (cache.kv, cache.index) if part is not None)
    assert allocated == 3 * 64 * token_bytes


def test_a_latent_is_values_then_scales_then_rope():
    kv = torch.zeros(2, 64, 656, dtype=torch.uint8)
    latents = torch.tensor([448.0, -896, 7, 0]).repeat_interleave(128)[None]
    formats.write_latents(kv, torch.tensor([65]), latents, torch.full((1, 64), 1.5))
    assert kv[1, 1, :512:128].tolist() == [0x7E, 0xFE, 0x7E, 0]
    assert kv[1, 1, 512:528].view(torch.float32).tolist() == [1, 2, 2**-6, 2**-22]
    assert kv[1, 1, 528:].view(torch.bfloat16).tolist() == [1.5] * 64


def test_an_index_page_has_all_its_keys_before_their_scales():
    index = torch.zeros(2, 8448, dtype=torch.uint8)
    formats.write_index_keys(index, torch.tensor([64 + 5]), torch.full((1, 128), 224.0))
    assert index[1, :8192].nonzero().flatten().tolist() == list(range(5 * 128, 6 * 128))
    assert index[1, 8192:].view(torch.float32).tolist() == [0.5 if i == 5 else 0 for i in range(64)]


def test_hadamard_is_sylvesters_matrix():
    wanted = torch.tensor([[(-1) ** (a & b).bit_count() for a in range(128)] for b in range(128)]) / 128**0.5
    torch.testing.assert_close(formats.hadamard(torch.eye(128)), wanted)


@pytest.mark.parametrize("shape", [latent(1), EXACT, grouped(2, 1, 8)])
def test_padding_is_not_written(shape):
    rig = Rig(open_backend(shape, LIMITS, CPU), shape, LIMITS)
    positions, slots, rows = torch.tensor([[3, -1, -1], [3, -1, -1], [0, 0, 0]], dtype=torch.int32)
    rig.backend.plan(Batch(positions, slots, rows, torch.zeros_like(rig.pages)))
    rig.run(*rig.inputs(3))
    assert rig.cache.kv.flatten(0, 1).flatten(1).any(1).nonzero().flatten().tolist() == [3]
    if rig.indexer:
        keys = formats.read_index_keys(rig.cache.index, torch.arange(len(rig.cache.index) * 64))
        assert keys.any(1).nonzero().flatten().tolist() == [3]


def test_a_slot_past_2_gib_round_trips():
    kv = torch.empty(3_300_000 // 64 + 1, 64, 656, dtype=torch.uint8)  # only the pages that are touched take memory
    kv[:1000] = 0
    slots, values = torch.tensor([3_300_000]), torch.randn(1, 576, generator=torch.Generator().manual_seed(0))
    formats.write_latents(kv, slots, *values.split([512, 64], 1))
    assert relative_error(formats.read_latents(kv, slots.int(), latent()), values) < 0.04
    assert not kv[:1000].any()
