"""The API's keywords, for type checkers and editors. Each is a flag or a request parameter of the same name."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal, TypedDict

StrPath = str | PathLike[str]


class LaunchKeywords(TypedDict, total=False):
    tp: int | Literal["auto"]
    pp: int | Literal["auto"]
    dp: int | Literal["auto"]
    attn_dp_size: int | Literal["auto"]
    ep: int
    pp_layers: Sequence[int]
    nnodes: int | None
    base_gpu_id: int
    gpu_id_step: int
    ranks_per_gpu: int
    exclude: Sequence[str]
    device: Literal["auto", "cuda", "cpu"]
    revision: str | None
    load_format: Literal["auto", "dummy"]
    dtype: Literal["auto", "float32", "bfloat16"]
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "bfloat16"]
    context_length: int | None
    max_total_tokens: int | None
    gpu_memory_utilization: float
    speculative_algorithm: Literal["nextn", "ngram"] | None
    address: str | None
    cluster_timeout: float
    name: str | None
    detach: bool
    nic: str | None
    skip_preflight: bool
    host: str
    port: int
    fronts: int
    front_nodes: Sequence[str]
    routing: Literal["prefix", "least-loaded"]
    api_key: str | None
    served_model_name: str | Sequence[str] | None
    served_model_aliases: Sequence[str]
    max_queued_requests: int
    max_body_bytes: int
    chat_template: StrPath | None
    tool_call_parser: str
    reasoning_parser: str
    max_running_requests: int
    chunked_prefill_size: int
    max_decode_stall: float
    disable_cuda_graph: bool
    disable_prefix_cache: bool
    all_reduce: Literal["nccl", "auto", "symmetric"]
    enable_sliced_sends: bool
    enable_shared_indexer: bool
    attention_backend: str
    prefill_attention_backend: str | None
    decode_attention_backend: str | None
    speculative_num_steps: int
    speculative_ngram_min: int
    speculative_ngram_max: int
    max_restarts: int
    heartbeat_timeout: float
    step_timeout: float
    load_timeout: float
    orphan_timeout: float
    drain_timeout: float
    engine: Literal["muster", "sglang", "vllm", "command"]
    engine_args: Sequence[StrPath | float]
    python: StrPath | None
    health_path: str
    working_dir: StrPath | None
    relay_admin_routes: bool


class PlanKeywords(LaunchKeywords, total=False):
    cluster: StrPath | None
    gpu: str | None
    gpus_per_node: int | None
    gpu_memory_gib: float | None


class SamplingKeywords(TypedDict, total=False):
    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
