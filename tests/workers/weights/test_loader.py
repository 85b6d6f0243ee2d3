import json
import math
import os
import shutil
import sys
import threading
from collections import Counter

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from muster.configs.hf_config import parse_geometry, read_geometry
from muster.configs.model import Precision
from muster.configs.presets import PRESETS
from muster.errors import ModelError
from muster.kernels.layers.interface import dequantize, unpack_fp4
from muster.topology.layers import cut
from muster.workers.weights import loader
from muster.workers.weights.checkpoint import Checkpoint
from muster.workers.weights.loader import Loader
from muster.workers.weights.sources import Seeded
from tests.support import deepseek_v4
from tests.support.checkpoints import FP8, exact_checkpoint, golden, tiny_checkpoint
from tests.support.engines import LocalEngine, greedy_requests, ids, random_requests
from tests.workers.weights.loading import CPU, EXACT, KEEPS_FP8, KEEPS_INT4, META, load_stage, loaded


@pytest.mark.parametrize("precision", [EXACT, KEEPS_FP8])
@pytest.mark.parametrize(
    ("rows", "columns", "on_edges"),
    [
        (range(576), range(256), True),
        (range(384, 576), range(128, 256), True),
        (range(100, 300), range(40, 200), False),
    ],
)
def test_any_slice_of_an_fp8_matrix_has_its_own_scales(monkeypatch, precision, rows, columns, on_edges):
    monkeypatch.setattr(loader, "READ_ELEMENTS", 50 * 256)
    folder, module = tiny_checkpoint(FP8), "model.layers.1.self_attn.kv_a_proj_with_mqa"
    whole = load_file(folder.parent / "dequantized" / "model.safetensors")[f"{module}.weight"]
    source, part = Checkpoint(folder, read_geometry(folder)), cut(module, 576, 256, rows=rows, columns=columns)
    values, scale, _ = loaded(source, precision, read_geometry(folder), CPU, lambda load: load.linear(part))
    assert (scale is not None) == (precision.fp8_weights and on_edges)
    if scale is not None:
        values = dequantize(values, scale, (128, 128))
    assert torch.equal(values, whole[rows.start : rows.stop, columns.start : columns.stop])


@pytest.mark.parametrize(("rows", "columns"), [(range(128), range(32, 64)), (range(5, 99), range(13, 43))])
def test_any_slice_of_an_int4_matrix_is_unpacked(rows, columns):
    folder, module = tiny_checkpoint("kimi_k25"), "model.layers.1.mlp.experts.2.down_proj"
    whole = load_file(exact_checkpoint("kimi_k25") / "model.safetensors")[f"language_model.{module}.weight"]
    geometry, part = read_geometry(folder), cut(module, *whole.shape, rows=rows, columns=columns)
    values = loaded(Checkpoint(folder, geometry), EXACT, geometry, CPU, lambda load: load.plain(part))
    assert torch.equal(values, whole[rows.start : rows.stop, columns.start : columns.stop])


@pytest.mark.parametrize(
    ("name", "precision"), [(FP8, KEEPS_FP8), ("glm4_moe_fp8", KEEPS_FP8), ("kimi_k25", KEEPS_INT4)]
)
def test_weights_that_stay_quantised_make_the_same_model(monkeypatch, name, precision):
    monkeypatch.setattr(
        "muster.workers.weights.resident.Loader", lambda source, _, *rest: Loader(source, precision, *rest)
    )
    engine = LocalEngine(name)
    assert engine.ready.weight_bytes < 0.6 * engine.spec.plan.ranks[0].weight_bytes
    assert ids(engine.run(greedy_requests(name, max_tokens=4))) == [tokens[:4] for _, tokens in golden(name)]


def mxfp4_expert(source, geometry, precision, shape, columns):
    part = cut("model.layers.0.mlp.experts.1.down_proj", *shape, rows=range(3, shape[0]), columns=columns)
    return loaded(source, precision, geometry, CPU, lambda load: load.experts([[part]]))


@pytest.mark.parametrize("scales", ["published", "float32", "uneven"])
def test_mxfp4_experts_stay_packed_and_mean_the_same(tmp_path, scales):
    stored, name = deepseek_v4.Weights().stored, "layers.0.ffn.experts.1.w2.scale"
    if scales != "published":
        stored[name] = stored[name].float() * (1.5 if scales == "uneven" else 1)
    folder = deepseek_v4.write(tmp_path / "model", stored, quantization_config=deepseek_v4.QUANTIZATION)
    geometry = read_geometry(folder)
    source, shape = Checkpoint(folder, geometry, [0]), (geometry.hidden, geometry.experts.width)
    if scales == "uneven":
        with pytest.raises(ModelError, match="not powers of two"):
            mxfp4_expert(source, geometry, KEEPS_INT4, shape, range(32, 96))
        return
    packed, plain = (mxfp4_expert(source, geometry, each, shape, range(32, 96)) for each in (KEEPS_INT4, EXACT))
    assert packed.is_fp4 and packed.values.nbytes + packed.scale.nbytes == plain.values.numel() * 17 // 32
    assert torch.equal(dequantize(unpack_fp4(packed.values[0]), packed.scale[0].float(), (1, 32)), plain.values[0])


def test_dummy_mxfp4_experts_have_every_code_and_keep_activations_near_unit_size():
    geometry = parse_geometry(deepseek_v4.CONFIG | {"quantization_config": deepseek_v4.QUANTIZATION}, "tiny")
    given = (Seeded(geometry, CPU), geometry)
    packed, plain = (mxfp4_expert(*given, each, (64, 512), range(512)) for each in (KEEPS_INT4, EXACT))
    assert len(packed.values.unique()) == 256 and len(packed.scale.float().unique()) > 2
    assert plain.values.square().sum(2).mean().sqrt() == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "has no tensor model.layers.2.mlp.up_proj.weight"),
        (lambda t, name: t.update({name: t[name][:-1]}), r"has shape \[199, 144\], but config.json calls for \[200"),
        (lambda t, name: t.update({name: t[name].to(torch.int8)}), "is I8"),
        (lambda t, name: t.update({name: t[name].to(torch.float8_e4m3fn)}), "no quantization_config"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, message):
    shutil.copy(tiny_checkpoint("llama") / "config.json", tmp_path)
    tensors = load_file(tiny_checkpoint("llama") / "model.safetensors")
    change(tensors, "model.layers.2.mlp.up_proj.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        LocalEngine(tmp_path)


class Recorder(Seeded):
    """Notes what is asked for, and holds nothing."""

    def __init__(self, geometry):
        super().__init__(geometry, CPU)
        self.shapes, self.elements = {}, []

    def read(self, name, shape, rows, columns):
        self.shapes[name] = shape
        self.elements.append(len(rows) * len(columns))
        return torch.empty(len(rows), len(columns), device=META)


def test_the_whole_of_deepseek_v32_is_asked_for_by_its_published_names_and_shapes():
    """The table is DeepSeek-V3.2's listing of tensors, less the prediction layer. Nothing is allocated."""
    expected = {
        "model.embed_tokens.weight": (129280, 7168),
        "lm_head.weight": (129280, 7168),
        "model.norm.weight": (7168,),
    }

    def fp8(module, rows, columns):
        expected[f"{module}.weight"] = rows, columns
        expected[f"{module}.weight_scale_inv"] = math.ceil(rows / 128), math.ceil(columns / 128)

    for number in range(61):
        layer, attention = f"model.layers.{number}", f"model.layers.{number}.self_attn"
        expected |= {
            f"{layer}.input_layernorm.weight": (7168,),
            f"{layer}.post_attention_layernorm.weight": (7168,),
            f"{attention}.q_a_layernorm.weight": (1536,),
            f"{attention}.kv_a_layernorm.weight": (512,),
            f"{attention}.indexer.k_norm.weight": (128,),
            f"{attention}.indexer.k_norm.bias": (128,),
            f"{attention}.indexer.weights_proj.weight": (64, 7168),
        }
        fp8(f"{attention}.q_a_proj", 1536, 7168)
        fp8(f"{attention}.q_b_proj", 24576, 1536)
        fp8(f"{attention}.kv_a_proj_with_mqa", 576, 7168)
        fp8(f"{attention}.kv_b_proj", 32768, 512)
        fp8(f"{attention}.o_proj", 7168, 16384)
        fp8(f"{attention}.indexer.wq_b", 8192, 1536)
        fp8(f"{attention}.indexer.wk", 128, 7168)
        mlps = {"mlp": 18432}
        if number >= 3:
            expected[f"{layer}.mlp.gate.weight"] = 256, 7168
            expected[f"{layer}.mlp.gate.e_score_correction_bias"] = (256,)
            mlps = {"mlp.shared_experts": 2048} | {f"mlp.experts.{expert}": 2048 for expert in range(256)}
        for mlp, width in mlps.items():
            fp8(f"{layer}.{mlp}.gate_proj", width, 7168)
            fp8(f"{layer}.{mlp}.up_proj", width, 7168)
            fp8(f"{layer}.{mlp}.down_proj", 7168, width)

    geometry = PRESETS["deepseek-v3.2"]
    source = Recorder(geometry)
    load_stage(geometry, source, Precision("bfloat16", True, True), META, tp=8, tp_rank=3)
    assert source.shapes == expected
    assert 671e9 / 8 < sum(source.elements) < 671e9 / 8 * 1.03  # its own eighth, and what every rank holds whole


@pytest.mark.parametrize("columns", [range(16384), range(4096, 12288)])
def test_host_memory_stays_bounded_while_a_huge_tensor_loads(tmp_path, columns):
    shape = [65536, 16384]  # 2 GiB, in a file of holes
    header = json.dumps({"huge.weight": {"dtype": "BF16", "shape": shape, "data_offsets": [0, 2**31]}}).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + 2**31)
    source = Checkpoint(tmp_path, PRESETS["demo"])
    load = Loader(source, EXACT, PRESETS["demo"], META)  # as on a GPU, not on the host
    load.plain(cut("huge", *shape, columns=columns))
    process, sizes, done = psutil.Process(), [], threading.Event()

    def watch():
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    idle, watcher = process.memory_info().rss, threading.Thread(target=watch)
    watcher.start()
    try:
        load.fill(source)
    finally:
        done.set()
        watcher.join()
    assert max(sizes) - idle < 300 << 20


def test_a_slice_of_seeded_weights_is_part_of_the_whole(monkeypatch):
    monkeypatch.setattr(Seeded, "_BAND_ELEMENTS", 7 * 256)
    for geometry in (PRESETS["demo"], PRESETS["deepseek-v3.2"]):
        load = Loader(source := Seeded(geometry, CPU), EXACT, geometry, CPU)
        parts = {}, {"rows": range(130, 299)}, {"columns": range(128, 256)}
        whole, rows, columns = (load.plain(cut("a.up_proj", 300, 256, **part)) for part in parts)
        other = load.plain(cut("b.up_proj", 300, 256))
        load.fill(source)
        assert torch.equal(rows, whole[130:299]) and torch.equal(columns, whole[:, 128:])
        assert whole.std() == pytest.approx(256**-0.5, rel=0.2)
        assert not torch.equal(other, whole)


def test_seeded_weights_give_varied_tokens():
    (tokens,) = ids(LocalEngine(PRESETS["demo"]).run(random_requests([80], 1024, max_tokens=12)))
    assert len(set(tokens)) > 6


def test_a_shard_is_not_opened_for_each_tensor():
    folder, opened = tiny_checkpoint(FP8), Counter()
    sys.addaudithook(lambda event, arguments: event == "open" and opened.update([str(arguments[0])]))
    source = Checkpoint(folder, geometry := read_geometry(folder))
    opened.clear()
    load_stage(geometry, source, KEEPS_FP8, CPU, tp=2)
    assert not [path for path in opened if path.endswith(".safetensors")]
    assert source.finish() == []
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


def test_reads_go_on_while_a_piece_is_copied(monkeypatch):
    """Each read waits for the copy of the one before it to begin, and each such copy for that read to end."""
    monkeypatch.setattr(loader, "READ_ELEMENTS", 256)
    copying, arrived = [threading.Event() for _ in range(8)], [threading.Event() for _ in range(8)]

    class Slow(Seeded):
        waits = True

        def read(self, name, shape, rows, columns):
            assert rows.start == 0 or copying[rows.start - 1].wait(60)
            arrived[rows.start].set()
            return torch.full((1, 256), float(rows.start))

    def on_copy(_):
        copying[row := sum(each.is_set() for each in copying)].set()
        assert row == 7 or arrived[row + 1].wait(60)

    source, part = Slow(PRESETS["demo"], CPU), cut("lm_head", 8, 256)
    matrix = loaded(source, EXACT, PRESETS["demo"], CPU, lambda load: load.plain(part), on_copy=on_copy)
    assert matrix[:, 0].tolist() == list(range(8))


@pytest.mark.parametrize("columns", [range(144), range(72)])
def test_a_file_that_shrinks_while_it_is_open_is_named(tmp_path, columns):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    source = Checkpoint(folder, read_geometry(folder))
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(ModelError, match=r"model\.safetensors could not be read at lm_head\.weight"):
        source.read("lm_head.weight", (256, 144), range(256), columns)
