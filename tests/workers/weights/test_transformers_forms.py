"""Each family as transformers saves it and as a trainer holds it gives the very weights of its published form."""

import shutil

import msgspec
import pytest
import torch
from safetensors.torch import save_file

from muster.configs.hf_config import read_geometry
from muster.errors import DeploymentError, ModelError
from muster.protocol.directives import SentTensor
from muster.workers.weights import memory
from muster.workers.weights.checkpoint import Checkpoint
from muster.workers.weights.sent import Sent
from muster.workers.weights.sources import Seeded
from tests.support import deepseek_v4
from tests.support.checkpoints import NAMES, QUANTIZED, exact_checkpoint, oracle, tiny_checkpoint
from tests.support.retrained import tensors_in
from tests.workers.weights.loading import CPU, EXACT, KEEPS_FP8, KEEPS_INT4, load_stage

FAMILIES = [name for name in NAMES if name not in QUANTIZED or name == "kimi_k25"]


def same_weights(one, other):
    def held(loader):
        tensors = (each for stack in loader._stacks for each in (stack.values, stack.scale) if each is not None)
        return [each.view(torch.uint8) for each in tensors]

    return all(torch.equal(*pair) for pair in zip(held(one), held(other), strict=True))


def send(loader, geometry, tensors):
    described = [SentTensor(name, str(each.dtype).removeprefix("torch."), each.shape) for name, each in tensors.items()]
    sent = Sent(msgspec.convert(msgspec.to_builtins(described), list[SentTensor]), geometry, loader)
    for name, tensor in tensors.items():
        sent.keep(name, tensor)
    loader.fill(sent, sent.names())
    return sent


@pytest.mark.parametrize("name", FAMILIES)
def test_each_form_of_a_family_loads(name, tmp_path):
    geometry, model = read_geometry(folder := exact_checkpoint(name)), oracle(name)
    halves = range(2), range(2, geometry.layers)
    published = [load_stage(geometry, Checkpoint(folder, geometry), EXACT, CPU, layers=each) for each in halves]

    fresh = type(model)(model.config)  # one that was loaded would be saved under the names that it came with
    fresh.load_state_dict(model.state_dict())
    for is_original in (True, False):
        fresh.save_pretrained(
            saved := tmp_path / str(is_original), save_original_format=is_original, max_shard_size="1MB"
        )
        for layers, right in zip(halves, published, strict=True):
            source = Checkpoint(saved, read_geometry(saved), layers)
            assert same_weights(load_stage(geometry, source, EXACT, CPU, layers=layers), right)
            assert source.finish() == []

    unread = set(model.state_dict())
    for layers, right in zip(halves, published, strict=True):
        loader = load_stage(geometry, Seeded(geometry, CPU), EXACT, CPU, layers=layers)
        unread &= set(send(loader, geometry, model.state_dict()).unread())
        assert same_weights(loader, right)
    assert not unread


def test_packed_fp8_experts_keep_their_scales(tmp_path):
    geometry, tensors = read_geometry(folder := tiny_checkpoint("qwen3_moe_fp8")), tensors_in(folder)
    for layer in range(geometry.layers):
        module = f"model.layers.{layer}.mlp.experts"
        for suffix in ("", "_scale_inv"):
            gate, up, down = (
                torch.stack([tensors.pop(f"{module}.{expert}.{part}_proj.weight{suffix}") for expert in range(8)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{module}.gate_up_proj{suffix}": torch.cat([gate, up], 1), f"{module}.down_proj{suffix}": down}
    shutil.copy(folder / "config.json", tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    sources = Checkpoint(folder, geometry), Checkpoint(tmp_path, geometry), Seeded(geometry, CPU)
    right, read, sent = (load_stage(geometry, source, KEEPS_FP8, CPU, tp=2, tp_rank=1) for source in sources)
    send(sent, geometry, tensors)
    assert same_weights(read, right) and same_weights(sent, right)


def test_a_trainer_sends_deepseek_v4_as_it_is_published(tmp_path):
    tensors = deepseek_v4.Weights().stored
    folder = deepseek_v4.write(tmp_path / "model", tensors, quantization_config=deepseek_v4.QUANTIZATION)
    geometry = read_geometry(folder)
    sources = Checkpoint(folder, geometry), Seeded(geometry, CPU)
    right, sent = (load_stage(geometry, source, KEEPS_INT4, CPU, tp=2, tp_rank=1) for source in sources)
    assert send(sent, geometry, tensors).unread() == ()
    assert same_weights(sent, right)
    for name, dtype in (("norm.weight", torch.int8), ("layers.0.ffn.gate.tid2eid", torch.bfloat16)):
        with pytest.raises(ModelError, match=r"is sent as (int8|bfloat16); muster takes it as"):
            send(sent, geometry, {name: tensors[name].to(dtype)})


def test_packed_experts_of_another_model_are_refused_and_so_is_an_update_that_the_host_cannot_hold(monkeypatch):
    geometry, name = read_geometry(tiny_checkpoint("qwen3_moe")), "model.layers.0.mlp.experts.down_proj"
    loader = load_stage(geometry, Seeded(geometry, CPU), EXACT, CPU)
    assert send(loader, geometry, {name: torch.ones(7, 128, 64)}).unread() == (name,)
    with pytest.raises(ModelError, match=r"is sent with shape \[64, 128\]"):
        send(loader, geometry, {name: torch.ones(8, 64, 128)})
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    with pytest.raises(DeploymentError, match=f"no memory for {name}"):
        send(loader, geometry, {name: torch.ones(8, 128, 64)})
