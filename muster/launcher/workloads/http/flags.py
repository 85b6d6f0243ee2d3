"""What muster knows of SGLang's and vLLM's flags, and of the words that a user gives for them."""

import re
from collections.abc import Iterator, Sequence

from muster.configs.fields import dashed
from muster.configs.settings import Settings
from muster.configs.wording import all_of
from muster.errors import ConfigError
from muster.system.masking import is_secret
from muster.topology.mesh import Mesh

# muster's settings as SGLang and vLLM spell them.
_SPELLINGS: dict[str, tuple[str | None, str | None]] = {
    "revision": ("--revision", "--revision"),
    "load_format": ("--load-format", "--load-format"),
    "dtype": ("--dtype", "--dtype"),
    "kv_cache_dtype": ("--kv-cache-dtype", "--kv-cache-dtype"),
    "context_length": ("--context-length", "--max-model-len"),
    "max_total_tokens": ("--max-total-tokens", None),
    "gpu_memory_utilization": ("--mem-fraction-static", "--gpu-memory-utilization"),
    "max_running_requests": ("--max-running-requests", "--max-num-seqs"),
    "chunked_prefill_size": ("--chunked-prefill-size", "--max-num-batched-tokens"),
    "disable_cuda_graph": ("--disable-decode-cuda-graph --disable-prefill-cuda-graph", "--enforce-eager"),
    "disable_prefix_cache": ("--disable-radix-cache", "--no-enable-prefix-caching"),
    "enable_memory_saver": ("--enable-memory-saver", "--enable-sleep-mode"),
    "chat_template": ("--chat-template", "--chat-template"),
    "sampling_defaults": ("--sampling-defaults", "--generation-config"),
}
_VALUES = {("--generation-config", "openai"): "vllm"}  # where the engine has another word for one
# With --engine command, these still shape the plan or the queue.
_FOR_THE_PLAN = {"revision", "dtype", "kv_cache_dtype", "context_length", "max_total_tokens", "gpu_memory_utilization"}
_FOR_THE_QUEUE = {"max_running_requests"}
_SIZES = {
    "tp": ("tp", "tp-size", "tensor-parallel-size"),
    "pp": ("pp", "pp-size", "pipeline-parallel-size"),
    "dp": ("dp", "dp-size", "data-parallel-size"),
    "nnodes": ("n", "nnodes"),
}
_OWN_DP = "an engine's own data parallelism is not supported, and --dp before -- runs whole replicas"
_SET_BY_MUSTER = (
    *("model-path", "host", "port", "uds", "headless", "r", "node-rank", "base-gpu-id", "gpu-id-step"),
    *("dist-init-addr", "nccl-init-addr", "master-addr", "master-port"),
)
_SECRETS = {
    "api-key": "give muster's own --api-key before --, or the engine's in a variable or its config file",
    "admin-api-key": "put it in the engine's config file",
    "hf-token": "set HF_TOKEN",
    "ssl-keyfile-password": "leave it out, since fronts reach an engine by plain HTTP",
}
_ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]*)=["']?[^\s"'$]{8}""")  # as for env or docker, and not from $NAME
_NOT_PLAIN_HTTP = ("ssl-keyfile", "ssl-certfile", "grpc", "grpc-mode")
_CHANGE_THE_FIT = {"q", "quantization", "cpu-offload-gb", "enable-dp-attention", "json-model-override-args"}
_CHANGE_THE_FIT |= {"hf-overrides", "kv-cache-dtype", "mem-fraction-static", "gpu-memory-utilization"}
_CHANGE_THE_FIT |= {"attn-dp-size", "attention-data-parallel-size", "attn-cp-size", "attention-context-parallel-size"}
_CHANGE_THE_FIT |= {"dcp", "dcp-size", "decode-context-parallel-size", "dtype", "kv-cache-memory-bytes"}


def given_flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag's name, with the word that would be its value."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = word.partition("=")
            yield dashed(name), value if equals else following


def own_flags(settings: Settings) -> list[str]:
    """The settings that are not at their defaults, as the engine's flags. Refuses those that it cannot be given."""
    engine, flags, problems = settings.workload.engine, [], []
    names = {
        "model": settings.model.__struct_fields__[1:],
        "layout": ("attn_dp_size", "ep"),
        "engine": settings.engine.__struct_fields__,
        "server": (
            "chat_template",
            "tool_call_parser",
            "reasoning_parser",
            "sampling_defaults",
            "enable_trainer_routes",
        ),
    }
    for section, fields in names.items():
        for name in fields:
            if (value := getattr(getattr(settings, section), name)) == getattr(getattr(Settings(), section), name):
                continue
            of_sglang, of_vllm = _SPELLINGS.get(name, (None, None))
            if engine != "command" and (flag := of_vllm if engine == "vllm" else of_sglang):
                words = flag.split() if value is True else [flag, _VALUES.get((flag, value), str(value))]
                flags += words
                for repeated in sorted(
                    dict(given_flags(words)).keys() & dict(given_flags(settings.workload.engine_args))
                ):
                    problems.append(f"--{repeated} after -- repeats --{dashed(name)}; give it only before --")
            elif engine != "command" or name not in _FOR_THE_PLAN | _FOR_THE_QUEUE:
                problems.append(f"--{dashed(name)} is for muster's own engine; give the other engine's flag after --")
    if problems:
        raise ConfigError(all_of(problems))
    return flags


def refuse_secrets(words: Sequence[str]) -> None:
    for name, _ in given_flags(words):
        if name in _SECRETS:
            raise ConfigError(
                f"--{name} after -- would be stored with the deployment, and show in ps; {_SECRETS[name]}"
            )
    for name in filter(is_secret, _ASSIGNMENT.findall(" ".join(words))):
        raise ConfigError(f"{name}=... after -- would be stored with the deployment; set it in the nodes' environment")


def check_against_plan(words: Sequence[str], mesh: Mesh, nnodes: int) -> None:
    """`mesh` is one replica's. Both engines take any unambiguous beginning of a flag's name."""
    given, problems = list(given_flags(words)), []
    planned = {"tp": mesh.tp, "pp": mesh.pp, "dp": 1, "nnodes": nnodes}
    if "enable-dp-attention" in dict(given):  # before SGLang 1.0, its --dp-size then divides the TP group
        del planned["dp"]
    for name, value in given:
        if size := next((size for size in planned if any(each.startswith(name) for each in _SIZES[size])), None):
            if value != str(planned[size]):
                problems.append(
                    f"--{name} {value} after -- contradicts the plan, in which a replica has {size}={planned[size]}; "
                    + (_OWN_DP if size == "dp" else f"give --{size} before --")
                )
        elif name == "device-ids" or any(each.startswith(name) for each in _SET_BY_MUSTER):  # --device is a flag too
            problems.append(f"--{name} after -- contradicts the plan, from which muster sets it; leave it out")
        elif name in _NOT_PLAIN_HTTP:
            problems.append(f"--{name} after -- would shut the fronts out, which speak plain HTTP; leave it out")
    if problems:
        raise ConfigError(all_of(problems))


def changes_the_fit(words: Sequence[str]) -> bool:
    return not _CHANGE_THE_FIT.isdisjoint(dict(given_flags(words)))
