"""What the flags and values of SGLang, vLLM and torchrun mean here. A flag that is only another name for a setting is
not listed: it is an alias where the setting is declared.

A rule turns a flag's value into settings, by field name. No settings means that muster does what is asked anyway. A
rule raises Lacks if ignoring the flag would start something else than was meant.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from muster.configs.engine import PAGE_TOKENS
from muster.configs.fields import dashed, truth_of
from muster.configs.section import Section
from muster.configs.wording import listed, quoted
from muster.errors import ConfigError

Values = Mapping[str, object]

_WITH_SUFFIX = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([kmg])", re.IGNORECASE | re.ASCII)


class Lacks(Exception):
    """What muster does not have, and what to do instead."""


class Rule(NamedTuple):
    read: Callable[[object], Values]
    is_switch: bool = False  # takes no value on a command line, and has a `--no-` form
    is_refused: bool = False  # as it is usually given, so no hint should lead to it


class LayoutSwitches(Section, frozen=True):
    """They change what other settings mean, so they are kept until all those are read."""

    dp_attention: bool = False  # SGLang's
    expert_parallel: bool = False  # vLLM's


def _switch(on: Values | str, off: Values | str) -> Rule:
    """Each of `on` and `off` is settings, or the reason for a refusal."""

    def read(value: object) -> Values:
        if (truth := truth_of(value)) is None:
            raise Lacks(f"it is true or false, not {quoted(value)}")
        if isinstance(meaning := on if truth else off, str):
            raise Lacks(meaning)
        return meaning

    return Rule(read, is_switch=True, is_refused=isinstance(on, str))


def _only(*harmless: object, reason: str) -> Rule:
    def read(value: object) -> Values:
        if str(value).lower() not in map(str, harmless):
            raise Lacks(reason)
        return {}

    return Rule(read, is_refused=True)


def _renamed(field: str, names: Mapping[str, str]) -> Rule:
    """`names` gives each of our values with the peers' names for it, in which dashes and underscores are alike."""
    ours = {dashed(theirs): own for own, all_theirs in names.items() for theirs in all_theirs.split()}
    return Rule(lambda value: {field: ours.get(dashed(str(value)), value)})


def _tokens(field: str, *unset: str) -> Rule:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""

    def read(value: object) -> Values:
        if match := _WITH_SUFFIX.fullmatch(str(value).strip()):
            unit = (1024 if match[2].isupper() else 1000) ** ("kmg".index(match[2].lower()) + 1)
            return {field: round(float(match[1]) * unit)}
        return {} if str(value) in unset else {field: value}

    return Rule(read)


def _served_names(value: object) -> Values:
    names = value if isinstance(value, list | tuple) and value else [value]
    return {"served_model_name": names[0]} | ({"served_model_aliases": names[1:]} if names[1:] else {})


def _draft_tokens(value: object) -> Values:
    """SGLang counts the tokens that a step verifies: the drafts, and the one before them."""
    if not re.fullmatch(r"[2-9]|1[0-7]", str(value)):
        raise Lacks(f"it is one more than --speculative-num-steps, so from 2 to 17, not {quoted(value)}")
    return {"speculative_num_steps": int(str(value)) - 1}


def _speculative_config(value: object) -> Values:
    try:
        given = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, Mapping):
        raise Lacks('it is a JSON object, such as {"method": "mtp", "num_speculative_tokens": 3}')
    keys = {dashed(str(key)): one for key, one in given.items()}
    method = str(keys.pop("method", ""))
    if method not in ("ngram", "dspark") and not method.endswith("mtp"):
        raise Lacks(f"its method must be mtp, dspark or ngram; {_DRAFT_MODEL}")
    if others := [quoted(key) for key in keys if key not in _SPECULATIVE_KEYS]:
        raise Lacks(f"{listed(others)} is not supported; muster reads method, {', '.join(_SPECULATIVE_KEYS)}")
    algorithm = "ngram" if method == "ngram" else "nextn"
    return {"speculative_algorithm": algorithm} | {_SPECULATIVE_KEYS[key]: one for key, one in keys.items()}


def _generation_config(value: object) -> Values:
    if value not in ("auto", "vllm"):
        raise Lacks("it is auto or vllm, since only the checkpoint's own generation_config.json is read")
    return {"sampling_defaults": "model" if value == "auto" else "openai"}


def _each(flags: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(flags.split(), rule)


_ALL_TO_ALL = "experts are reached by all-gather and reduce-scatter; leave it out, and give --ep to deal them out"
_CONTEXT = "context parallelism is not supported"
_INDEXER = "the tp ranks share a long prompt's indexer work without it"
_TUNING = "muster has no such tuning; leave it out"
_NODES = "run the same command on each node, with --nnodes, --node-rank and --dist-init-addr"
_DRAFT_MODEL = "a separate draft model is not supported"
_SPECULATIVE_KEYS = {
    "num-speculative-tokens": "speculative_num_steps",
    "prompt-lookup-min": "speculative_ngram_min",
    "prompt-lookup-max": "speculative_ngram_max",
}
_BACKENDS = {"auto": "nsa dsa dsv4"}  # SGLang's names for sparse attention, which the model decides
_TOOL_FORMS = {
    "qwen": "hermes qwen25",
    "qwen3_coder": "qwen3_coder qwen3_xml",
    "glm": "glm45 glm47",
    "llama3": "llama3_json llama4_json",
    "pythonic": "llama4_pythonic",
    "deepseekv3": "deepseek_v3",
    "deepseekv31": "deepseek_v31",
    "deepseekv32": "deepseek_v32",
    "deepseekv4": "deepseek_v4",
}
_REASONING = {"think": "kimi_k2 qwen3 qwen3-thinking glm45 glm47 deepseek-r1 deepseek-v3 deepseek-v4"}

# By flag. For a setting of ours, by its own name, whichever alias was used.
RULES: dict[str, Rule] = {
    # Our settings, with values of theirs.
    "tool-call-parser": _renamed("tool_call_parser", _TOOL_FORMS),
    "reasoning-parser": _renamed("reasoning_parser", _REASONING),
    "load-format": _renamed("load_format", {"auto": "safetensors"}),
    "attention-backend": _renamed("attention_backend", _BACKENDS),
    "prefill-attention-backend": _renamed("prefill_attention_backend", _BACKENDS),
    "decode-attention-backend": _renamed("decode_attention_backend", _BACKENDS),
    "context-length": _tokens("context_length", "-1", "auto"),  # as long as fits, which is the default
    "max-total-tokens": _tokens("max_total_tokens"),
    "chunked-prefill-size": _tokens("chunked_prefill_size"),
    "served-model-name": Rule(_served_names),
    "speculative-algorithm": _renamed("speculative_algorithm", {"nextn": "eagle mtp dspark"}),
    # Their flags for our settings.
    "speculative-num-draft-tokens": Rule(_draft_tokens),
    "speculative-config": Rule(_speculative_config),
    "generation-config": Rule(_generation_config),
    "disable-decode-cuda-graph": _switch({"disable_cuda_graph": True}, {}),
    "enable-prefix-caching": _switch({}, {"disable_prefix_cache": True}),
    "enable-dp-attention": _switch({"dp_attention": True}, {"dp_attention": False}),
    **_each("enable-expert-parallel enable-ep-moe", _switch({"expert_parallel": True}, {"expert_parallel": False})),
    "disable-custom-all-reduce": _switch({"all_reduce": "nccl"}, {}),
    # What muster does anyway.
    **_each(
        "enable-auto-tool-choice enable-reasoning enable-metrics trust-remote-code async-scheduling "
        "enable-mixed-chunk disable-log-requests disable-log-stats enable-dp-lm-head",
        _switch({}, {}),
    ),
    "disable-prefill-cuda-graph": _switch({}, {}),  # a prefill runs from a graph only where that is faster
    "enable-chunked-prefill": _switch({}, "prefill is always chunked; raise --chunked-prefill-size"),
    "tokenizer-mode": _only(
        "auto", "hf", "deepseek_v32", "deepseek_v4", reason="only the checkpoint's own tokenizer is read"
    ),
    "chat-template-content-format": _only("auto", "string", reason="a template gets each content as one string"),
    "distributed-executor-backend": _only("ray", "mp", reason="muster starts its ranks itself"),
    **_each("page-size block-size", _only(PAGE_TOKENS, reason=f"a page is always {PAGE_TOKENS} tokens")),
    "speculative-eagle-topk": _only(1, reason="drafts form a chain, not a tree, so it must be 1"),
    # What muster lacks.
    "speculative-draft-model-path": _only(reason=_DRAFT_MODEL),
    **_each("moe-a2a-backend all2all-backend", _only("none", "allgather_reducescatter", reason=_ALL_TO_ALL)),
    "deepep-mode": _only("none", reason=_ALL_TO_ALL),
    "enable-deepep-moe": _switch(_ALL_TO_ALL, {}),
    "enable-eplb": _switch("experts are not moved or copied to balance their load", {}),
    "moe-dp-size": _only(1, reason="a stage holds one copy of its experts; --dp runs whole replicas"),
    "moe-dense-tp-size": _only("none", reason="dense MLPs are always cut over all tp ranks"),
    **_each("enable-prefill-cp enable-nsa-prefill-context-parallel", _switch(f"{_CONTEXT}; {_INDEXER}", {})),
    **_each("attn-cp-size decode-context-parallel-size", _only(1, reason=_CONTEXT)),
    **_each(
        "disaggregation-mode disaggregation-bootstrap-port kv-transfer-config",
        _only(reason="one launch runs both pools; use --prefill-replicas"),
    ),
    "quantization": _only(reason="weights are loaded as the checkpoint has them, also in FP8; leave it out"),
    **_each(
        "rope-scaling hf-overrides json-model-override-args",
        _only(reason="config.json cannot be overridden; make the change in a copy of the checkpoint's folder"),
    ),
    "enable-torch-compile": _switch(_TUNING, {}),
    "enable-hierarchical-cache": _switch("muster's own host tier is --host-cache-gib", {}),
    **_each("compilation-config cuda-graph-max-bs model-loader-extra-config moe-runner-backend", _only(reason=_TUNING)),
    **_each("nsa-prefill-backend nsa-decode-backend", _only(reason="muster's kernels go by --attention-backend")),
    "enable-lora": _switch("LoRA adapters are not supported", {}),
    **_each("master-addr master-port", _only(reason=_NODES)),
    "headless": _switch(_NODES, {}),
    "nproc-per-node": _only(
        reason="give the number of ranks on all nodes together as --dp, and the plan deals them out"
    ),
}


def rule_for(flag: str) -> Rule | None:
    """`flag` has dashes between its words, and none before."""
    plain = RULES.get(flag.removeprefix("no-"))
    if flag in RULES or plain is None or not plain.is_switch:
        return RULES.get(flag)
    return plain._replace(read=lambda value: plain.read(value if truth_of(value) is None else not truth_of(value)))


def with_layout_switches(given: Values) -> dict[str, Any]:
    """Under either switch, `dp` counts attention groups. SGLang carves them out of `tp`; in vLLM each has `tp` ranks,
    and the limits of a step are each group's own.
    """
    values: dict[str, Any] = dict(given)
    switches = LayoutSwitches(**{name: values.pop(name, False) for name in LayoutSwitches.__struct_fields__})
    if switches == LayoutSwitches():
        return values
    flag = "--enable-dp-attention" if switches.dp_attention else "--enable-expert-parallel"
    tp, groups = values.get("tp", 1), values.pop("dp", 1)
    if groups == "auto" or (tp == "auto" and switches.expert_parallel):
        raise ConfigError(f"{flag} needs numbers for --tp and --dp; with auto, give --attn-dp-size and --ep instead")
    meant = {"attn_dp_size": groups} if groups > 1 else {}
    if not switches.dp_attention:
        values["tp"] = tp = tp * groups
        for name in values.keys() & {"max_running_requests", "chunked_prefill_size"}:
            values[name] = values[name] and values[name] * groups
    if switches.expert_parallel:
        meant["ep"] = tp
    for name, size in meant.items():
        if values.setdefault(name, size) != size:
            raise ConfigError(f"these peers' flags mean --{dashed(name)} {size}, not {values[name]}; leave out {flag}")
    return values
