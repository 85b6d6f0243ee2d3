"""The routes with which SGLang, vLLM and their like are controlled, show their settings, or only tokenize."""

import posixpath
import re

_ADMIN = re.compile(
    r"weight|lora|profil|_cache|[a-z]cache|-cache|cache[/-]|checkpoint|elastic_ep|expert_distribution|external_corp"
    r"|memory_occupation|server_info|internal_state|transfer_engine|fault_tolerance|collective_rpc|kv_event"
    r"|/abort_|^/(dumper|debug|pause|resume|continue_generation|sleep|wake_up|slow_down|freeze_gc|configure_logging|set_|pd_role"
    r"|admin|shutdown|slots|props|load_model|reset)"
)


def is_admin(path: str) -> bool:
    """`path` is unquoted. A server may take other spellings of a path for the same one."""
    path = posixpath.normpath("/" + path.lower().lstrip("/"))
    return not path.startswith(("/v1/models/", "/v1/responses/")) and bool(_ADMIN.search(path))


def only_tokenizes(path: str) -> bool:
    """Such as /tokenize, /detokenize and /v1/messages/count_tokens, which no model has a part in."""
    return "token" in path
