"""Checkpoints cut by layer, and a stage that is only loaded."""

import json

import torch
from safetensors.torch import load_file, save_file

from muster.configs.checkpoint_files import INDEX_FILE, layer_of
from muster.configs.engine import EngineSettings
from muster.configs.model import Precision
from muster.kernels.attention.interface import Limits
from muster.kernels.layers import reference
from muster.protocol.vitals import Vitals
from muster.topology.mesh import Mesh
from muster.workers.distributed.collectives import Communicator
from muster.workers.models.stream_stage import stage_type
from muster.workers.weights.loader import Loader
from tests.support.checkpoints import tiny_checkpoint

CPU, META = torch.device("cpu"), torch.device("meta")
EXACT, KEEPS_FP8 = Precision("float32", False, False), Precision("float32", False, True)
KEEPS_INT4 = Precision("float32", False, False, int4_experts=True)


def load_stage(geometry, source, precision, device, *, tp=1, tp_rank=0, layers=None):
    load = Loader(source, precision, geometry, device)
    peers = Communicator(Mesh(tp=tp), tp_rank, Vitals())
    options = {"limits": Limits(1, 1, 64), "engine": EngineSettings(attention_backend="torch"), "fp8_cache": False}
    stage_type(geometry)(geometry, layers or range(geometry.layers), load, reference, peers, **options)
    load.fill(source)
    return load


def loaded(source, precision, geometry, device, lay_out, **filling):
    """What `lay_out` asks of a loader, filled."""
    result = lay_out(load := Loader(source, precision, geometry, device))
    load.fill(source, **filling)
    return result


def by_layer(name, folder, edit=lambda tensors: None, **config):
    """A copy in one file for each layer, and one for each other tensor."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(json.loads((tiny_checkpoint(name) / "config.json").read_text()) | config)
    )
    edit(tensors := load_file(tiny_checkpoint(name) / "model.safetensors"))
    files = {key: f"{key if layer_of(key) is None else layer_of(key)}.safetensors" for key in tensors}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in tensors if files[key] == file}, folder / file, {"format": "pt"})
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
