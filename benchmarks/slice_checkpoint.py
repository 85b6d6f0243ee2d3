"""Writes weights for a model of benchmarks/models into FOLDER.

They have the published layout, so any engine loads the same weights. They are random but of realistic size, since
weights near zero send every token to the same experts and flatter a server.
"""

import json
import re
import sysconfig
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import click
import torch
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer

from muster.configs.engine import EngineSettings
from muster.configs.geometry import CompressedAttention, Geometry
from muster.configs.hf_config import parse_geometry
from muster.configs.model import Precision
from muster.kernels.attention.interface import Limits
from muster.kernels.layers import reference
from muster.protocol.vitals import Vitals
from muster.topology.mesh import Mesh
from muster.workers.distributed.collectives import Communicator
from muster.workers.models.stream_stage import stage_type
from muster.workers.weights.loader import Loader
from muster.workers.weights.sources import Seeded

MODELS = Path(__file__).with_name("models")
ENDS = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call a tool as <tool_call>{"name": ..., "arguments": ...}</tool_call>.
These are the tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
V4_NAMES = (  # from muster's names to DeepSeek-V4's own, in this order
    (r"^model\.|^lm_|_tokens|\.scorer|e_score_correction_", ""),
    (r"compressor\.indexer\.(?=kv_|gate_|position_)", "indexer.compressor."),
    (r"compressor\.indexer\.", "indexer."),
    (r"compressor\.kv_norm", "compressor.norm"),
    (r"compressor\.gate_proj", "compressor.wgate"),
    (r"(kv|[qo]_[ab])_proj", r"w\1"),
    (r"(attn|ffn)_hc\.", r"hc_\1_"),
    (r"hc_head\.hc_", "hc_head_"),
    ("weight_scale_inv", "scale"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn", "attn"),
    ("mlp", "ffn"),
    ("q_a_norm", "q_norm"),
    ("sinks", "attn_sink"),
    ("position_bias", "ape"),
    ("gate_proj", "w1"),
    ("down_proj", "w2"),
    ("up_proj", "w3"),
)


class _Listing(Seeded):
    """Learns a model's tensors from what the loader asks for."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry, torch.device("cpu"))
        self.shapes: dict[str, tuple[int, ...]] = {}
        load = Loader(self, Precision("bfloat16", False, True), geometry, torch.device("meta"))
        engine, peers = EngineSettings(attention_backend="torch"), Communicator(Mesh(), 0, Vitals())
        stage_type(geometry)(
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
    files: dict[str, str] = {}
    for file, shapes in shards.items():
        tensors = {
            name: source.read(name, shape, range(shape[0]), range((*shape, 1)[1])).reshape(shape).contiguous().cpu()
            for name, shape in shapes.items()
        }
        if isinstance(geometry.attention, CompressedAttention):
            tensors = dict(_as_v4_has_it(name, tensor, geometry) for name, tensor in tensors.items())
        save_file(tensors, folder / file)
        files |= dict.fromkeys(tensors, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _as_v4_has_it(name: str, tensor: torch.Tensor, geometry: Geometry) -> tuple[str, torch.Tensor]:
    """muster reads some of its matrices as vectors."""
    assert isinstance(geometry.attention, CompressedAttention) and geometry.streams and geometry.experts
    for pattern, published in V4_NAMES:
        name = re.sub(pattern, published, name)
    if name.endswith("_fn"):
        tensor = tensor.view(-1, geometry.streams.count * geometry.hidden)
    elif name.endswith(".ape"):
        tensor = tensor.view(geometry.attention.ratios[int(name.split(".")[1])], -1)
    elif name.endswith(".tid2eid"):  # other engines count on distinct experts for a token
        first = tensor.view(geometry.vocab, -1)[:, :1]
        tensor = (first + torch.arange(geometry.experts.active)) % geometry.experts.routed
    return name, tensor


def write_tokenizer(vocab: int, folder: Path) -> None:
    """Trained on Python's standard library, with a chat template that has tools."""
    tokenizer, files = ByteLevelBPETokenizer(), sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    tokenizer.train(list(map(str, files)), vocab, show_progress=False, special_tokens=list(ENDS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = ENDS | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("name", default="deepseek-v3.2-rank")
@click.option("--layers", type=click.IntRange(1), help="Only so many.")
@click.option("--tokenizer", is_flag=True, help="Write a tokenizer too.")
def main(folder: Path, name: str, layers: int | None, tokenizer: bool) -> None:
    config = json.loads((MODELS / name / "config.json").read_text())
    if layers:
        config["num_hidden_layers"] = layers
    write_checkpoint(config, folder)
    if tokenizer:
        write_tokenizer(config["vocab_size"], folder)


if __name__ == "__main__":
    main()
