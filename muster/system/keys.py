"""Telling a key from others without keeping it."""

import hashlib
import hmac
import secrets

API_KEY_VARIABLE = "MUSTER_API_KEY"


def key_digest(key: str, salt: str | None = None) -> str:
    """Slow to guess from, since people choose keys too."""
    salt = salt or secrets.token_hex(16)
    return f"{salt}:{hashlib.scrypt(key.strip().encode(), salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=32).hex()}"


def is_same_key(key: str, digest: str) -> bool:
    return hmac.compare_digest(key_digest(key, digest.partition(":")[0]), digest)
