"""Keeping a named key's request apart from other keys' in another engine."""

import msgspec

from muster.configs.workload import EngineName
from muster.errors import RequestError
from muster.front.backends.http.admin import only_tokenizes
from muster.front.backends.http.client import Message
from muster.protocol.keys import Key

_HELD_BACK = frozenset({b"authorization", b"x-api-key", b"x-vllm-priority", b"x-override-priority"})
_TAKE_A_SALT = ("sglang", "vllm")

_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def kept_apart(message: Message, path: str, key: Key, engine: EngineName) -> Message:
    """Without its secret, or a priority, which an engine would weigh against all keys'; and with its key's salt."""
    message = message._replace(headers=[header for header in message.headers if header[0] not in _HELD_BACK])
    if message.method != "POST" or path.startswith("/v1/audio/"):  # those take forms
        return message
    try:
        fields = _read_fields(message.body)
    except (ValueError, RecursionError) as error:  # the engine might read it all the same
        raise RequestError(f"the body must be a JSON object: {str(error)[:200]}") from None
    fields.pop("priority", None)
    if engine in _TAKE_A_SALT and not only_tokenizes(path):
        salt = key.salted(bytes(fields.get("cache_salt", b"")))
        fields["cache_salt"] = msgspec.Raw(msgspec.json.encode(salt.hex()))
    return message._replace(body=msgspec.json.encode(fields))
