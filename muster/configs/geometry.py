"""The sizes and variants of a model: all that planning and the model code need from its config.json."""

from typing import Literal

import msgspec

WHOLE_ROW = 1 << 31  # as the width of a block
FP4_GROUP = 32  # the channels of an MXFP4 matrix that share a scale
INDEXED_RATIO = 4  # compressed entries of this ratio overlap, and an indexer picks among them


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    theta: float
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_positions: int = 0  # the context that `factor` stretches
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    amplitude: float = 1.0  # multiplies cos and sin


class GroupedAttention(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Grouped-query attention, as in Llama and Qwen. Rope is half-split."""

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    unturned_dim: int = 0  # the last channels of a head, which rope leaves alone
    scale: float | None = None  # of the softmax, if it is not 1 / sqrt(head_dim)

    @property
    def rope_dim(self) -> int:
        return self.head_dim - self.unturned_dim


class LatentAttention(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Multi-head latent attention, as in DeepSeek and GLM-5."""

    heads: int
    q_lora_rank: int | None  # None: a single q_proj
    kv_lora_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    scale: float  # of the softmax, YaRN's correction included
    rope_interleaved: bool = True
    has_rope: bool = True  # otherwise its `rope_dim` channels are left as they are

    @property
    def cached_rope_dim(self) -> int:
        """The GPU's kernels all read a rope key, so a model without one caches zeros."""
        return self.rope_dim or 64


class CompressedAttention(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """DeepSeek-V4's: a window of tokens, and entries that sum several up. One vector is all heads' key and value."""

    heads: int
    head_dim: int
    rope_dim: int  # the last channels, interleaved
    q_lora_rank: int
    groups: int  # of heads, each with a projection of its own to `o_lora_rank` channels
    o_lora_rank: int
    window: int
    ratios: tuple[int, ...]  # one a layer: the tokens for each entry, or 0 for a window alone
    compressed_rope: Rope  # in the layers with entries, for their windows too
    index_heads: int
    index_dim: int
    topk: int  # in entries


class Streams(msgspec.Struct, frozen=True, kw_only=True):
    """Hyper-connections: the residual is several streams, which are mixed around each attention and MLP."""

    count: int
    rounds: int  # of Sinkhorn's normalisation
    eps: float
    ends_in_mean: bool = False  # and not in a mixer. A NextN layer then has a plain residual.


class DSpark(msgspec.Struct, frozen=True, kw_only=True):
    """Draft layers that guess a block of tokens in one pass. Their windows are made from the model's own streams."""

    layers: int
    block: int
    noise_token: int  # stands for each token of the block but the first
    targets: tuple[int, ...]  # the layers after which the streams are read
    markov_rank: int  # of the correction by which each guess depends on the one before


class DeltaAttention(msgspec.Struct, frozen=True, kw_only=True):
    """Kimi's gated delta rule: a linear attention whose state for a request does not grow with its tokens."""

    heads: int
    head_dim: int
    taps: int  # of the short convolution over queries, keys and values
    layers: tuple[bool, ...]  # one a layer; False has the model's `attention`
    decay_floor: float | None = None  # the least logarithm of a token's decay, which is then shaped by a sigmoid
    plain: bool = False  # the published FP8 checkpoints leave its matrices unquantised


class Indexer(msgspec.Struct, frozen=True, kw_only=True):
    """The lightning indexer, which picks the tokens that each query attends to."""

    heads: int
    head_dim: int
    topk: int
    rope_interleaved: bool
    full_layers: tuple[bool, ...]  # one a layer; False reuses the selection of the nearest full layer before it
    pool: int = 1  # tokens that share a key and are picked together. An unfinished pool is seen beside the `topk`.

    @property
    def picks(self) -> int:
        return self.topk // self.pool


class Experts(msgspec.Struct, frozen=True, kw_only=True):
    routed: int
    active: int
    width: int  # the intermediate size of one routed expert
    moe_layers: tuple[bool, ...]  # one a layer; False is a dense MLP
    shared_width: int = 0  # of all shared experts together
    groups: int = 1
    active_groups: int = 1
    scaling: float = 1.0
    normalize: bool = True
    softmax: bool = False  # otherwise the router scores by sigmoid, and has a bias for the choice
    stacked: bool = False  # a checkpoint holds a layer's experts in two tensors, under Granite's names
    mixtral_names: bool = False  # `block_sparse_moe`, with w1, w3 and w2
    limit: float | None = None  # clamps both halves of a gated MLP
    hashed_layers: tuple[bool, ...] = ()  # one a layer; True looks each token's experts up by its id
    softplus: bool = False  # the router scores by its root, in place of sigmoid


class Vision(msgspec.Struct, frozen=True, kw_only=True):
    """A MoonViT tower, and the projector from its merged patches to the model's hidden states."""

    layers: int
    hidden: int
    heads: int
    mlp_width: int
    patch: int  # the side of a patch, in pixels
    merge: int  # the side of a token, in patches
    position_grid: tuple[int, int]  # the height and width at which positions were learnt
    most_patches: int  # a larger image is scaled down
    projector: tuple[str, str, str]  # the names of its norm and its two matrices
    projector_eps: float
    token: int  # stands in a prompt for each of an image's tokens


class ForeignWeights(msgspec.Struct, frozen=True, kw_only=True):
    """A quantisation that only another engine loads."""

    name: str
    bits: float  # of a weight, with its share of the scales
    excluded: tuple[str, ...]  # patterns, as for a shell, of the modules that are left unquantised


class Geometry(msgspec.Struct, frozen=True, kw_only=True):
    model_type: str
    vocab: int
    hidden: int
    layers: int
    mlp_width: int
    norm_eps: float
    max_positions: int
    attention: GroupedAttention | LatentAttention | CompressedAttention
    rope: Rope
    indexer: Indexer | None = None
    experts: Experts | None = None
    delta: DeltaAttention | None = None
    streams: Streams | None = None
    vision: Vision | None = None
    tied_embeddings: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    has_nextn: bool = False  # one more layer follows the model's own, and predicts the token after the next
    dspark: DSpark | None = None  # in its place
    eos_ids: tuple[int, ...] = ()  # from config.json and generation_config.json together
    fp8_block: int | None = None  # the side of a quantised weight block, if the checkpoint is FP8 in blocks
    int4_group: int | None = None  # the channels that share a scale, if it is INT4
    fp4_experts: bool = False  # beside FP8 in blocks, the routed experts are MXFP4
    compressed_tensors: bool = False  # that library has quantised it. With neither of the above, it is FP8 by channel.
    foreign: ForeignWeights | None = None
    weight_prefix: str = ""  # before every tensor name, such as "language_model." in a multimodal checkpoint

    @property
    def draft_layers(self) -> int:
        """That follow the model's own when it drafts with them."""
        return self.dspark.layers if self.dspark else 1

    @property
    def selected_tokens(self) -> int:
        """The longest context of which an indexer selects everything; 0 without one."""
        if isinstance(self.attention, CompressedAttention):
            return INDEXED_RATIO * self.attention.topk
        return self.indexer.topk if self.indexer else 0

    @property
    def scale_block(self) -> tuple[int, int] | None:
        """The rows and columns of a quantised matrix that share a scale."""
        if self.fp8_block:
            return self.fp8_block, self.fp8_block
        return (1, self.int4_group or WHOLE_ROW) if self.compressed_tensors else None

    @property
    def is_fp8(self) -> bool:
        return self.scale_block is not None and not self.int4_group

    @property
    def longest_context(self) -> int:
        """`max_positions`, or more where a config adds rope scaling and leaves that key as it was."""
        rope = self.rope
        if rope.kind == "llama3" and self.max_positions > rope.original_positions:
            return self.max_positions  # Llama 3.2's factor reaches past what it was trained on
        return max(self.max_positions, int(rope.factor * rope.original_positions))
