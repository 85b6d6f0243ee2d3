"""python benchmarks/slice_checkpoint.py FOLDER [NAME]: writes weights for models/NAME, by default deepseek-v3.2-rank.

They have the published layout, so any engine loads the same weights. They are random but of realistic size, since
weights near zero send every token to the same experts and flatter a server.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file

from muster.configs.engine import EngineSettings
from muster.configs.geometry import Geometry
from muster.configs.hf_config import parse_geometry
from muster.configs.model import Precision
from muster.kernels.attention.interface import Limits
from muster.kernels.layers import reference
from muster.protocol.vitals import Vitals
from muster.topology.mesh import Mesh
from muster.workers.distributed.collectives import Communicator
from muster.workers.models.stage import Stage
from muster.workers.weights.loader import Loader
from muster.workers.weights.sources import Seeded

MODELS = Path(__file__).with_name("models")


class _Listing(Seeded):
    """Learns a model's tensors from what the loader asks for."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry, torch.device("cpu"))
        self.shapes: dict[str, tuple[int, ...]] = {}
        load = Loader(self, Precision("bfloat16", False, True), geometry, torch.device("meta"))
        engine, peers = EngineSettings(attention_backend="torch"), Communicator(Mesh(), 0, Vitals())
        Stage(
            geometry,
            range(geometry.layers),
            load,
            reference,
            peers,
            limits=Limits(1, 1, 64),
            engine=engine,
            fp8_cache=False,
        )
        load.checked_reads(self, load.names)

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        self.shapes[name] = shape


def write_checkpoint(config: Mapping[str, object], folder: Path) -> None:
    """One shard a layer, with the weights that `--load-format dummy` makes on the same kind of device."""
    geometry = parse_geometry(config, "the slice")
    source = Seeded(geometry, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    shards: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, shape in _Listing(geometry).shapes.items():
        part = f"layer-{name.split('.')[2]}" if name.startswith("model.layers.") else "ends"
        shards[f"model-{part}.safetensors"][name] = shape

    folder.mkdir(parents=True, exist_ok=True)
    for file, shapes in shards.items():
        tensors = {
            name: source.read(name, shape, range(shape[0]), range((*shape, 1)[1])).reshape(shape).contiguous().cpu()
            for name, shape in shapes.items()
        }
        save_file(tensors, folder / file)
    index = {"metadata": {}, "weight_map": {name: file for file, shapes in shards.items() for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def main(folder: str, name: str = "deepseek-v3.2-rank") -> None:
    write_checkpoint(json.loads((MODELS / name / "config.json").read_text()), Path(folder))


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    main(*sys.argv[1:])
