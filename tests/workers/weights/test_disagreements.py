"""Checkpoints whose files say something else than their config. transformers is the oracle."""

import re
import shutil

import pytest
import torch

from muster.configs.checkpoint_files import INDEX_FILE
from muster.configs.hf_config import read_geometry
from muster.protocol.requests import Sampling, Submit
from muster.workers.weights.checkpoint import Checkpoint
from tests.support import retrained
from tests.support.checkpoints import NAMES, golden
from tests.support.deployments import deploy
from tests.support.engines import LocalEngine, ids, over_http
from tests.workers.weights.loading import CPU, EXACT, by_layer, load_stage

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def by_transformers(folder):
    """A request, and its tokens."""
    prompt = golden("qwen2")[0][0]
    return Submit(0, prompt, Sampling(max_tokens=8)), retrained.by_transformers(folder, prompt, 8)


def another_head(tensors):
    tensors[HEAD] = tensors[EMBEDDING].roll(1, 0)


def last_row_differs(tensors):
    tensors[HEAD] = torch.cat([tensors[EMBEDDING][:-1], -tensors[EMBEDDING][-1:]])


def equal_head(tensors):
    tensors[HEAD] = tensors[EMBEDDING].bfloat16()


def head_alone(tensors):
    tensors[HEAD] = tensors.pop(EMBEDDING)


@pytest.mark.parametrize(
    ("edit", "tied"), [(another_head, False), (last_row_differs, False), (equal_head, True), (head_alone, True)]
)
def test_a_tied_config_gives_transformers_tokens_whatever_is_stored(tmp_path, monkeypatch, edit, tied):
    monkeypatch.setattr("muster.workers.weights.checkpoint._COMPARED_ROWS", 100)
    request, tokens = by_transformers(folder := by_layer("qwen2", tmp_path, edit))
    engine = LocalEngine(folder)
    assert ids(engine.run([request])) == [tokens]
    assert (engine.ready.weight_bytes == engine.spec.plan.ranks[0].weight_bytes) == tied
    assert ["a different lm_head.weight" in warning for warning in engine.ready.warnings] == ([] if tied else [True])


@pytest.mark.parametrize("edit", [another_head, pytest.param(head_alone, marks=pytest.mark.thorough)])
def test_the_same_holds_across_stages(tmp_path, edit):
    request, tokens = by_transformers(folder := by_layer("qwen2", tmp_path, edit))
    with deploy(folder, pp=2, max_total_tokens=256) as deployment:
        assert ids(over_http(deployment, [request])) == [tokens]


@pytest.mark.parametrize("name", NAMES)
def test_a_sound_checkpoint_gives_no_warning(name):
    assert LocalEngine(name).ready.warnings == ()


@pytest.mark.parametrize(
    ("name", "extra", "config", "named"),
    [
        ("llama", "model.layers.1.self_attn.q_proj.bias", {}, "1 tensor .*: model.layers.1.self_attn.q_proj.bias$"),
        ("llama", "lm_head.bias", {}, ": lm_head.bias$"),
        ("llama", "model.layers.0.mlp.up_proj.weight_scale", {}, "up_proj.weight_scale$"),
        ("llama", None, {"num_hidden_layers": 3}, "9 tensors .*: model.layers.3.input_layernorm.weight"),
        ("deepseek_v3", "model.layers.1.mlp.experts.8.up_proj.weight", {}, "1 tensor .*experts.8"),
        ("deepseek_v3", "model.layers.4.eh_proj.weight", {"num_nextn_predict_layers": 0}, "eh_proj"),
        ("deepseek_v3", "model.layers.4.eh_proj.weight", {"num_nextn_predict_layers": 1}, None),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", {}, None),
        ("llama", "vision_tower.patch_embed.proj.weight", {}, None),
    ],
)
def test_an_unread_tensor_is_named_unless_it_is_known(tmp_path, name, extra, config, named):
    folder = by_layer(name, tmp_path, lambda tensors: extra and tensors.update({extra: torch.ones(4)}), **config)
    warnings = LocalEngine(folder).ready.warnings
    assert [bool(re.search(named, each)) for each in warnings] == [True] if named else warnings == ()


def test_a_stage_needs_only_its_own_files_and_answers_only_for_its_own_tensors(tmp_path):
    whole = by_layer("deepseek_v3", tmp_path / "whole", lambda t: t.update({"model.layers.3.odd": torch.ones(4)}))
    geometry = read_geometry(whole)
    for layers, files, unread in (
        (range(1), ["0", EMBEDDING], []),
        (range(1, 3), ["1", "2"], []),
        (range(3, 4), ["3", HEAD, "model.norm.weight"], ["model.layers.3.odd"]),
    ):
        (own := tmp_path / str(layers.start)).mkdir()
        for file in (INDEX_FILE, *(f"{file}.safetensors" for file in files)):
            shutil.copy(whole / file, own)
        load_stage(geometry, source := Checkpoint(own, geometry, layers), EXACT, CPU, tp=2, layers=layers)
        assert [warning.rpartition(": ")[2] for warning in source.finish()] == unread
