"""What each layer of a shard holds: its weights, as slices of a checkpoint's tensors, and its cache.

The planner adds these up, and a rank loads the same declarations. Names are those within a layer.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from muster.configs.checkpoint_files import EXPERT_IDS
from muster.configs.geometry import (
    INDEXED_RATIO,
    CompressedAttention,
    DeltaAttention,
    DSpark,
    Experts,
    Geometry,
    GroupedAttention,
    Indexer,
    LatentAttention,
)
from muster.topology.shards import Shard


class Slice(NamedTuple):
    """Part of the matrix `module`.weight. A stack of matrices counts as one, with all of their rows."""

    module: str
    shape: tuple[int, int]
    rows: range
    columns: range

    @property
    def name(self) -> str:
        return f"{self.module}.weight"


class Vector(NamedTuple):
    """Held in float32."""

    name: str
    size: int
    part: range | None = None  # all of it by default

    @property
    def held(self) -> range:
        return range(self.size) if self.part is None else self.part


class Matrix(NamedTuple):
    """The rows of all `parts`, so that one matmul serves projections that read one input."""

    parts: tuple[Slice, ...]
    bias: bool = False
    plain: bool = False  # it is dequantised whatever the precision


class Stack(NamedTuple):
    """Equally shaped matrices, one for each expert."""

    size: int
    parts: Callable[[int], tuple[Slice, ...]]


Tensors = Vector | Matrix | Stack


class GroupedWeights(NamedTuple):
    sizes: GroupedAttention
    qkv: Matrix
    norms: tuple[Vector, ...]  # of queries and keys, or none
    out: Matrix


class IndexerWeights(NamedTuple):
    """What does not ride along in the matmuls of `LatentWeights`."""

    sizes: Indexer
    gates: Matrix
    norm: tuple[Vector, Vector]


class PooledWeights(NamedTuple):
    """Those of an indexer with pools. Its matrices are published unquantised, so they cannot ride along."""

    sizes: Indexer
    down: Matrix  # to a token's key, its scores within its pool, and the gates
    up: Matrix  # from the compressed query
    norm: tuple[Vector, Vector]
    bias: Vector  # of those scores, for each place in a pool


class LatentWeights(NamedTuple):
    sizes: LatentAttention
    down: Matrix  # reads the layer's input
    query_norm: Vector | None
    up: Matrix | None  # reads the compressed query
    latent_norm: Vector
    expand: Matrix  # is absorbed head by head
    out: Matrix
    indexer: IndexerWeights | None
    pooled: PooledWeights | None  # in its place


class CompressorWeights(NamedTuple):
    ratio: int
    projection: Matrix  # to values, then to scores
    bias: Vector  # of the scores, for each place among `ratio` tokens
    norm: Vector


class CompressedWeights(NamedTuple):
    sizes: CompressedAttention
    down: Matrix  # to the compressed query, then to the key
    query_norm: Vector
    up: Matrix  # to the queries, then to the indexer's
    key_norm: Vector
    sinks: Vector
    by_group: Matrix
    out: Matrix
    compressors: tuple[CompressorWeights, ...]  # of its entries if it has any, then of the indexer's keys
    index_gates: Matrix | None


class DeltaWeights(NamedTuple):
    sizes: DeltaAttention
    qkv: Matrix
    taps: Matrix  # of each of those channels
    down: Matrix  # the narrow inputs of the next two, then every head's strength of writing
    decay: Matrix
    gate: Matrix
    decay_bias: Vector
    decay_rate: Vector  # its logarithm, by head
    norm: Vector
    out: Matrix


class DenseWeights(NamedTuple):
    gate_up: Matrix
    down: Matrix


class MixtureWeights(NamedTuple):
    sizes: Experts
    router: Matrix
    router_bias: Vector | None
    gate_up: Stack
    down: Stack
    shared: DenseWeights | None  # where it has their form, the shared expert follows the routed ones instead
    expert_ids: Vector | None = None  # each token's experts, in a hashed layer


class MixerWeights(NamedTuple):
    projection: Vector
    base: Vector
    scale: Vector


class Layer(NamedTuple):
    attention_norm: Vector
    attention: GroupedWeights | LatentWeights | CompressedWeights | DeltaWeights
    mlp_norm: Vector
    mlp: DenseWeights | MixtureWeights
    mixers: tuple[MixerWeights, ...] = ()  # of streams: around the attention, and around the MLP


class NextNWeights(NamedTuple):
    """What a NextN layer has beside an ordinary one."""

    token_norm: Vector
    hidden_norm: Vector
    join: Matrix  # with streams, the rows for the token and then those for a stream
    norm: Vector


class DSparkWeights(NamedTuple):
    """What DSpark has beside its layers, by whole names."""

    join: Matrix
    join_norm: Vector
    mixer: MixerWeights
    norm: Vector
    markov_in: Matrix
    markov_out: Matrix


def layers_of(geometry: Geometry, shard: Shard) -> list[Layer]:
    """Layers that are alike are one object."""
    indexer, moe, delta = geometry.indexer, geometry.experts, geometry.delta
    ratios = geometry.attention.ratios if isinstance(geometry.attention, CompressedAttention) else None
    marks = indexer and indexer.full_layers, moe and moe.moe_layers, delta and delta.layers, ratios
    hashed, unmarked = moe and moe.hashed_layers, (False,) * geometry.layers
    kinds = list(zip(*(each or unmarked for each in (*marks, hashed)), strict=True))
    made = {kind: _layer(geometry, shard, *kind) for kind in set(kinds)}
    return [made[kind] for kind in kinds]


def draft_layers_of(geometry: Geometry, shard: Shard) -> list[Layer]:
    """They follow the model's own. Each has experts, and an indexer of its own or else a window alone."""
    layer = _layer(geometry, shard, True, True, False)
    return [layer if has_last_mixer(geometry) else layer._replace(mixers=())] * geometry.draft_layers


def nextn_of(geometry: Geometry) -> NextNWeights:
    hidden = geometry.hidden
    if has_last_mixer(geometry):
        last, join = "norm", Matrix((cut("e_proj", hidden, hidden), cut("h_proj", hidden, hidden)), plain=True)
    else:
        last, join = "shared_head.norm", Matrix((cut("eh_proj", hidden, 2 * hidden),), plain=True)
    norms = [Vector(f"{name}.weight", hidden) for name in ("enorm", "hnorm", last)]
    return NextNWeights(norms[0], norms[1], join, norms[2])


def dspark_of(geometry: Geometry, sizes: DSpark) -> DSparkWeights:
    hidden, last = geometry.hidden, f"mtp.{sizes.layers - 1}."
    markov = (cut(f"{last}markov_head.markov_w{each}", geometry.vocab, sizes.markov_rank) for each in (1, 2))
    markov_in, markov_out = (Matrix((each,), plain=True) for each in markov)
    join = Matrix((cut("mtp.0.main_proj", hidden, len(sizes.targets) * hidden),))
    norms = Vector("mtp.0.main_norm.weight", hidden), Vector(f"{last}norm.weight", hidden)
    return DSparkWeights(join, norms[0], last_mixer(geometry, last), norms[1], markov_in, markov_out)


def has_last_mixer(geometry: Geometry) -> bool:
    return geometry.streams is not None and not geometry.streams.ends_in_mean


def last_mixer(geometry: Geometry, prefix: str = "") -> MixerWeights:
    """It collapses the streams after the model's last layer, or after its draft layers."""
    assert geometry.streams is not None
    return _mixer(f"{prefix}hc_head.hc_", geometry.streams.count, 1, geometry.streams.count * geometry.hidden)


def tensors_in(weights: object) -> Iterator[Tensors]:
    if isinstance(weights, Tensors):
        yield weights
    elif isinstance(weights, tuple):
        for each in weights:
            yield from tensors_in(each)


def cut(module: str, height: int, width: int, *, rows: range | None = None, columns: range | None = None) -> Slice:
    return Slice(
        module, (height, width), range(height) if rows is None else rows, range(width) if columns is None else columns
    )


def _layer(
    geometry: Geometry,
    shard: Shard,
    selects: bool,
    has_experts: bool,
    is_linear: bool,
    ratio: int = 0,
    is_hashed: bool = False,
) -> Layer:
    hidden, sizes, moe = geometry.hidden, geometry.attention, geometry.experts
    attention: GroupedWeights | LatentWeights | CompressedWeights | DeltaWeights
    if geometry.delta and is_linear:
        attention = _delta(geometry.delta, hidden, shard.delta_heads)
    elif isinstance(sizes, GroupedAttention):
        attention = _grouped(sizes, hidden, shard)
    elif isinstance(sizes, CompressedAttention):
        attention = _compressed(sizes, ratio, hidden, shard.heads)
    else:
        attention = _latent(sizes, geometry.indexer if selects else None, hidden, shard.heads)
    mlp: DenseWeights | MixtureWeights
    if moe is not None and has_experts:
        mlp = _mixture(moe, hidden, shard, is_packed=bool(geometry.int4_group) or geometry.fp4_experts)
        if is_hashed:
            mlp = mlp._replace(
                router_bias=None, expert_ids=Vector(f"mlp.gate{EXPERT_IDS}", geometry.vocab * moe.active)
            )
    else:
        mlp = _dense("mlp", hidden, geometry.mlp_width, shard.mlp, bias=geometry.mlp_bias)
    mixers: tuple[MixerWeights, ...] = ()
    if streams := geometry.streams:
        count = streams.count
        mixers = tuple(_mixer(name, count * (2 + count), 3, count * hidden) for name in ("attn_hc.", "ffn_hc."))
    norms = Vector("input_layernorm.weight", hidden), Vector("post_attention_layernorm.weight", hidden)
    return Layer(norms[0], attention, norms[1], mlp, mixers)


def _mixer(prefix: str, outputs: int, scales: int, inputs: int) -> MixerWeights:
    sizes = {"fn": outputs * inputs, "base": outputs, "scale": scales}
    return MixerWeights(*(Vector(prefix + name, size) for name, size in sizes.items()))


def _grouped(sizes: GroupedAttention, hidden: int, shard: Shard) -> GroupedWeights:
    width = sizes.head_dim
    query, key = _channels(shard.heads, width), _channels(shard.kv_heads, width)
    qkv = (
        cut("self_attn.q_proj", sizes.heads * width, hidden, rows=query),
        cut("self_attn.k_proj", sizes.kv_heads * width, hidden, rows=key),
        cut("self_attn.v_proj", sizes.kv_heads * width, hidden, rows=key),
    )
    norms = tuple(Vector(f"self_attn.{which}_norm.weight", width) for which in "qk" if sizes.qk_norm)
    out = cut("self_attn.o_proj", hidden, sizes.heads * width, columns=query)
    return GroupedWeights(sizes, Matrix(qkv, sizes.qkv_bias), norms, Matrix((out,), sizes.out_bias))


def _latent(sizes: LatentAttention, indexer: Indexer | None, hidden: int, heads: range) -> LatentWeights:
    def by_head(module: str, width: int, inputs: int) -> Slice:
        return cut(f"self_attn.{module}", sizes.heads * width, inputs, rows=_channels(heads, width))

    query_dim, rank, latent = sizes.nope_dim + sizes.rope_dim, sizes.q_lora_rank, sizes.kv_lora_rank
    down = [cut("self_attn.q_a_proj", rank, hidden) if rank else by_head("q_proj", query_dim, hidden)]
    up = [by_head("q_b_proj", query_dim, rank)] if rank else []
    own = pooled = None
    if indexer is not None and rank:
        name, width = "self_attn.indexer", indexer.head_dim
        key, query = cut(f"{name}.wk", width, hidden), cut(f"{name}.wq_b", indexer.heads * width, rank)
        gates = cut(f"{name}.weights_proj", indexer.heads, hidden)
        norm = Vector(f"{name}.k_norm.weight", width), Vector(f"{name}.k_norm.bias", width)
        if indexer.pool > 1:
            joined = Matrix((key, cut(f"{name}.index_kpool_compress_gate", width, hidden), gates), plain=True)
            bias = Vector(f"{name}.index_kpool_compress_ape", indexer.pool * width)
            pooled = PooledWeights(indexer, joined, Matrix((query,), plain=True), norm, bias)
        else:
            down.append(key)
            up.append(query)
            own = IndexerWeights(indexer, Matrix((gates,), plain=True), norm)
    down.append(cut("self_attn.kv_a_proj_with_mqa", latent + sizes.rope_dim, hidden))  # it alone may end in a block
    out = cut("self_attn.o_proj", hidden, sizes.heads * sizes.v_dim, columns=_channels(heads, sizes.v_dim))
    return LatentWeights(
        sizes,
        Matrix(tuple(down)),
        Vector("self_attn.q_a_layernorm.weight", rank) if rank else None,
        Matrix(tuple(up)) if up else None,
        Vector("self_attn.kv_a_layernorm.weight", latent),
        Matrix((by_head("kv_b_proj", sizes.nope_dim + sizes.v_dim, latent),), plain=True),
        Matrix((out,)),
        own,
        pooled,
    )


def _compressed(sizes: CompressedAttention, ratio: int, hidden: int, heads: range) -> CompressedWeights:
    def compressor(name: str, width: int) -> CompressorWeights:
        height = 2 * width if ratio == INDEXED_RATIO else width
        projection = Matrix(tuple(cut(f"{name}.{part}_proj", height, hidden) for part in ("kv", "gate")), plain=True)
        bias = Vector(f"{name}.position_bias", ratio * height)
        return CompressorWeights(ratio, projection, bias, Vector(f"{name}.kv_norm.weight", width))

    width, rank, together = sizes.head_dim, sizes.q_lora_rank, sizes.heads // sizes.groups
    up = [cut("self_attn.q_b_proj", sizes.heads * width, rank, rows=_channels(heads, width))]
    compressors, gates = [compressor("self_attn.compressor", width)] if ratio else [], None
    if ratio == INDEXED_RATIO:
        name = "self_attn.compressor.indexer"
        up.append(cut(f"{name}.q_b_proj", sizes.index_heads * sizes.index_dim, rank))
        compressors.append(compressor(name, sizes.index_dim))
        gates = Matrix((cut(f"{name}.scorer.weights_proj", sizes.index_heads, hidden),), plain=True)
    narrow = sizes.groups * sizes.o_lora_rank
    held = _channels(range(heads.start // together, heads.stop // together), sizes.o_lora_rank)
    return CompressedWeights(
        sizes,
        Matrix((cut("self_attn.q_a_proj", rank, hidden), cut("self_attn.kv_proj", width, hidden))),
        Vector("self_attn.q_a_norm.weight", rank),
        Matrix(tuple(up)),
        Vector("self_attn.kv_norm.weight", width),
        Vector("self_attn.sinks", sizes.heads, heads),
        Matrix((cut("self_attn.o_a_proj", narrow, together * width, rows=held),), plain=True),
        Matrix((cut("self_attn.o_b_proj", hidden, narrow, columns=held),)),
        tuple(compressors),
        gates,
    )


def _delta(sizes: DeltaAttention, hidden: int, heads: range) -> DeltaWeights:
    width, channels, held = sizes.head_dim, sizes.heads * sizes.head_dim, _channels(heads, sizes.head_dim)

    def by_head(modules: list[str], inputs: int, *, plain: bool = True) -> Matrix:
        return Matrix(tuple(cut(f"self_attn.{name}", channels, inputs, rows=held) for name in modules), plain=plain)

    down = (("f_a_proj", width), ("g_a_proj", width), ("b_proj", sizes.heads))
    return DeltaWeights(
        sizes,
        by_head([f"{part}_proj" for part in "qkv"], hidden, plain=sizes.plain),
        by_head([f"{part}_conv1d" for part in "qkv"], sizes.taps),
        Matrix(tuple(cut(f"self_attn.{name}", height, hidden) for name, height in down), plain=True),
        by_head(["f_b_proj"], width),
        by_head(["g_b_proj"], width),
        Vector("self_attn.dt_bias", channels, held),
        Vector("self_attn.A_log", sizes.heads, heads),
        Vector("self_attn.o_norm.weight", width),
        Matrix((cut("self_attn.o_proj", hidden, channels, columns=held),), plain=sizes.plain),
    )


def _dense(
    name: str, hidden: int, width: int, held: range, *, bias: bool = False, mixtral_names: bool = False
) -> DenseWeights:
    *inputs, output = ("w1", "w3", "w2") if mixtral_names else ("gate_proj", "up_proj", "down_proj")
    gate_up = tuple(cut(f"{name}.{part}", width, hidden, rows=held) for part in inputs)
    return DenseWeights(Matrix(gate_up, bias), Matrix((cut(f"{name}.{output}", hidden, width, columns=held),), bias))


def _mixture(sizes: Experts, hidden: int, shard: Shard, *, is_packed: bool) -> MixtureWeights:
    held, name = shard.expert_width, "block_sparse_moe" if sizes.mixtral_names else "mlp"
    shared = _dense(f"{name}.shared_experts", hidden, sizes.shared_width, shard.shared_width)
    rides = len(shard.shared_width) == len(held) and not is_packed
    count = len(shard.experts) + 1 if rides else len(shard.experts)

    def expert(place: int) -> DenseWeights:
        if place == len(shard.experts):
            return shared
        if sizes.stacked:
            return _from_stacks(sizes, shard.experts[place], hidden, held)
        module = f"{name}.experts.{shard.experts[place]}"
        return _dense(module, hidden, sizes.width, held, mixtral_names=sizes.mixtral_names)

    router = cut("block_sparse_moe.router.layer" if sizes.stacked else f"{name}.gate", sizes.routed, hidden)
    return MixtureWeights(
        sizes,
        Matrix((router,), plain=True),
        None if sizes.softmax else Vector(f"{name}.gate.e_score_correction_bias", sizes.routed),
        Stack(count, lambda place: expert(place).gate_up.parts),
        Stack(count, lambda place: expert(place).down.parts),
        shared if shard.shared_width and not rides else None,
    )


def _from_stacks(sizes: Experts, expert: int, hidden: int, held: range) -> DenseWeights:
    width, name = sizes.width, "block_sparse_moe"
    tops = 2 * expert * width, (2 * expert + 1) * width
    gate_up = tuple(
        cut(f"{name}.input_linear", 2 * sizes.routed * width, hidden, rows=range(top + held.start, top + held.stop))
        for top in tops
    )
    rows = _channels(range(expert, expert + 1), hidden)
    down = cut(f"{name}.output_linear", sizes.routed * hidden, width, rows=rows, columns=held)
    return DenseWeights(Matrix(gate_up), Matrix((down,)))


def _channels(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)
