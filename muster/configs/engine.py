"""How a replica batches requests and spends its memory."""

from typing import Annotated, Literal

import msgspec

from muster.configs.section import Count, Seconds, Section, about
from muster.errors import ConfigError

PAGE_TOKENS = 64

UpTo16 = Annotated[int, msgspec.Meta(ge=1, le=16)]
_GPU_SHARE, _STEP_TOKENS = 0.88, 8192


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class EngineSettings(Section, frozen=True):
    max_total_tokens: Annotated[
        Count | None,
        about("Usable KV tokens of a replica, or of each attention group; by default, what fits.", cost="model"),
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, msgspec.Meta(gt=0, le=1)] | None,
        about(
            f"The share of a GPU's memory for weights and cache; by default {_GPU_SHARE}, or another engine's own.",
            "mem-fraction-static",
            cost="model",
        ),
    ] = None
    max_running_requests: Annotated[
        Count, about("Requests that a replica runs at once.", "max-num-seqs", cost="rollout")
    ] = 128
    chunked_prefill_size: Annotated[
        Count | None,
        about(
            f"The most tokens in one step; by default {_STEP_TOKENS}, or another engine's own.",
            "max-num-batched-tokens",
            cost="rollout",
        ),
    ] = None
    max_decode_stall: Annotated[
        Seconds, about("The seconds that prefill may hold up a decoding request.", cost="rollout")
    ] = 0.1
    disable_cuda_graph: Annotated[
        bool, about("Run every step without CUDA graphs.", "enforce-eager", cost="rollout")
    ] = False
    disable_prefix_cache: Annotated[
        bool,
        about(
            "Never reuse the KV pages of an earlier request.",
            "disable-radix-cache",
            "no-enable-prefix-caching",
            cost="rollout",
        ),
    ] = False
    host_cache_gib: Annotated[
        Annotated[float, msgspec.Meta(ge=0, le=65536)] | Literal["auto"] | None,
        about(
            "Each node's memory for a prefix cache that outlives its ranks; auto takes its GPUs' part of half of what "
            "is free. By default auto, but 0 for CPU ranks without --prefill-replicas.",
            cost="rollout",
        ),
    ] = None
    enable_memory_saver: Annotated[
        bool, about("Serve the routes for sleep and new weights.", "enable-sleep-mode", cost="rollout")
    ] = False
    all_reduce: Annotated[
        Literal["auto", "nccl", "symmetric"],
        about(
            "How tp ranks sum; auto times symmetric memory beside NCCL at the start, and takes the faster.",
            cost="rollout",
        ),
    ] = "auto"
    disable_sliced_sends: Annotated[
        bool, about("Each tp rank sends all hidden states to the next stage, not only its share.", cost="rollout")
    ] = False
    disable_shared_indexer: Annotated[
        bool,
        about("Each tp rank runs the indexer for all of a long prompt's tokens, not only its share.", cost="rollout"),
    ] = False
    attention_backend: Annotated[str, about("The attention kernels to use.", cost="rollout")] = "auto"
    prefill_attention_backend: Annotated[
        str | None, about("Overrides --attention-backend for prefill.", cost="rollout")
    ] = None
    decode_attention_backend: Annotated[
        str | None, about("Overrides --attention-backend for decode.", cost="rollout")
    ] = None
    speculative_algorithm: Annotated[
        Literal["nextn", "ngram"] | None,
        about(
            "Draft tokens with the checkpoint's NextN layer, or from each request's own text.",
            "speculative-algo",
            cost="rollout",
        ),
    ] = None
    speculative_num_steps: Annotated[
        UpTo16, about("The most drafts for a request in one step.", "num-speculative-tokens", cost="rollout")
    ] = 3
    speculative_ngram_min: Annotated[
        UpTo16,
        about(
            "The fewest tokens that must match for an ngram draft.",
            "speculative-ngram-min-match-window-size",
            cost="rollout",
        ),
    ] = 2
    speculative_ngram_max: Annotated[
        UpTo16, about("The most tokens that ngram compares.", "speculative-ngram-max-match-window-size", cost="rollout")
    ] = 8

    def __post_init__(self) -> None:
        if (least := self.speculative_ngram_min) > (most := self.speculative_ngram_max):
            raise ConfigError(f"--speculative-ngram-min is {least}, which is above --speculative-ngram-max of {most}")
        if self.drafts and (self.decode_attention_backend or self.attention_backend) == "flashinfer":
            raise ConfigError(
                "the flashinfer attention backend cannot speculate: it needs each request's length on the host"
            )

    def for_one_of(self, groups: int) -> "EngineSettings":
        """An attention group's equal share of a replica's requests and of its step."""
        return msgspec.structs.replace(
            self,
            max_running_requests=-(-self.max_running_requests // groups),
            chunked_prefill_size=-(-self.step_tokens // groups),
        )

    @property
    def gpu_share(self) -> float:
        return self.gpu_memory_utilization or _GPU_SHARE

    @property
    def step_tokens(self) -> int:
        return self.chunked_prefill_size or _STEP_TOKENS

    @property
    def drafts(self) -> int:
        return self.speculative_num_steps if self.speculative_algorithm else 0


def fp8_grouped_bytes(kv_heads: int, head_dim: int) -> int:
    """A token's keys and values, and a float32 scale for each, padded for aligned loads."""
    return -(-2 * kv_heads * (head_dim + 4) // 16) * 16


def fp8_entry_bytes(width: int, rope_dim: int) -> int:
    """Of a compressed entry: a byte for each channel, two for those that rope turns, and a scale."""
    return -(-(width + rope_dim + 4) // 16) * 16


def entries_in_a_page(ratio: int) -> int:
    """Compressed entries, each of `ratio` tokens. Where one spans several pages, each has room for it."""
    return max(1, PAGE_TOKENS // ratio)
