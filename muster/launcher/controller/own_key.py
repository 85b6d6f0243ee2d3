"""Changing a deployment's own key. The spec keeps a digest of it that is slow to guess from."""

from msgspec.structs import replace

from muster.errors import ConfigError
from muster.protocol.keys import ChangedKey, digest_of
from muster.protocol.spec import Spec
from muster.system.keys import is_same_key, key_digest


def changed_key(asked: str | None, spec: Spec, launched: str | None) -> ChangedKey | None:
    """For a deployment that has a key, or is to get one. None if it has that key already. Blocks."""
    if asked is None:  # an `apply` that lacks its variable must not open the deployment to all
        raise ConfigError("--api-key cannot be taken away while it runs; give one, or stop it and launch it again")
    is_same = is_same_key(asked, spec.key_digest) if spec.key_digest else asked.strip() == (launched or "").strip()
    return None if is_same else ChangedKey(key_digest(asked), digest_of(asked))


def with_key(spec: Spec, key: ChangedKey) -> Spec:
    """As part of its last change."""
    *earlier, last = spec.changes
    last = replace(last, details=(*last.details, "api-key: changed"))
    return replace(spec, key_digest=key.slow_digest, changes=(*earlier, last))
