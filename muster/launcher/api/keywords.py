"""The API's keywords, typed for checkers and editors. Each is a flag or a request parameter of the same name."""

from collections.abc import Collection, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, Literal, TypedDict

from muster.configs.options import option_named, read_options
from muster.errors import ConfigError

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
    gpu_memory_utilization: float | None
    speculative_algorithm: Literal["nextn", "ngram"] | None
    address: str | None
    cluster_timeout: float
    name: str | None
    detach: bool
    nic: str | None
    team: str | None
    job_priority: int
    preemptible: bool
    queue: bool
    skip_preflight: bool
    host: str
    port: int
    fronts: int
    front_nodes: Sequence[str]
    routing: Literal["prefix", "least-loaded"]
    api_key: str | None
    enable_trainer_routes: bool
    allowed_origins: Sequence[str]
    ssl_certfile: StrPath | None
    ssl_keyfile: StrPath | None
    served_model_name: str | Sequence[str] | None
    served_model_aliases: Sequence[str]
    max_queued_requests: int
    max_body_bytes: int
    allowed_media_domains: Sequence[str]
    sampling_defaults: Literal["openai", "model"]
    chat_template: StrPath | None
    tool_call_parser: str
    reasoning_parser: str
    max_running_requests: int
    chunked_prefill_size: int | None
    max_decode_stall: float
    disable_cuda_graph: bool
    disable_prefix_cache: bool
    host_cache_gib: float | Literal["auto"] | None
    enable_memory_saver: bool
    all_reduce: Literal["nccl", "auto", "symmetric"]
    disable_sliced_sends: bool
    disable_shared_indexer: bool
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
    pending_timeout: float
    self_check_interval: float
    wrong_answers: Literal["stop", "warn"]
    min_replicas: int | None
    max_replicas: int | None
    scale_down_delay: float
    prefill_replicas: int
    prefill_tp: int | None
    prefill_pp: int | None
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


def read_keywords(
    function: str,
    model: StrPath | None,
    config: StrPath | None,
    keywords: Mapping[str, object],
    accepted: Collection[str],
) -> dict[str, Any]:
    """A config file may hold the settings of any command, so what `function` has no use for is dropped from it."""
    given = {name: fspath(value) if isinstance(value, PathLike) else value for name, value in keywords.items()}
    if model is not None:
        given["model"] = fspath(model) if isinstance(model, PathLike) else model
    names = {"model", *accepted}
    fields = [option_named(key) for key, value in given.items() if value is not None]
    if strays := sorted({field.name for field in fields if field} - names):
        raise ConfigError(f"muster.{function} does not take {', '.join(strays)}")
    values = read_options(given, None if config is None else fspath(config))
    return {name: values[name] for name in values.keys() & names}
