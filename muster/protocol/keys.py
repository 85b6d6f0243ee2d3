"""Callers' keys, and what each has used. Both are stored formats: fields may be added, with defaults."""

import hashlib
import operator
import secrets
from collections.abc import Callable, Iterable, Mapping

import msgspec

OWN = "own"  # the name of a deployment's own key, and of any caller where it has none


class Key(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    name: str
    digest: str = ""  # of its secret. A revoked key stays without one, so that no older copy brings it back.
    changed: float = 0.0  # since the epoch; of two copies, the later counts
    changed_by: str | None = None
    deployments: tuple[str, ...] = ()
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrent: int | None = None
    weight: float = 1.0
    cache_group: str | None = None  # keys with the same share cached prefixes
    expires: float | None = None  # since the epoch

    def salted(self, salt: bytes) -> bytes:
        """The cache salt for a request that asks for `salt`. No request of another group can come to the same."""
        if not self.digest:
            return salt
        return hashlib.blake2b(salt, key=(self.cache_group or self.digest).encode(), digest_size=16).digest()


OWN_KEY = Key(name=OWN)


class ChangedKey(msgspec.Struct, frozen=True):
    """A deployment's own key, once that is no longer the one that it was launched with."""

    slow_digest: str  # as the spec has it
    digest: str = ""  # is stored nowhere, so only the controller that made the change knows it


class Usage(msgspec.Struct, frozen=True, array_like=True, gc=False):
    requests: int = 0
    rejected: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return self.joined(operator.add, other)

    def __sub__(self, other: "Usage") -> "Usage":
        return self.joined(operator.sub, other)

    def joined(self, join: Callable[[int, int], int], other: "Usage") -> "Usage":
        return Usage(*map(join, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))


NO_USAGE = Usage()


def new_secret() -> str:
    """It has a shape that muster's logs and reports mask."""
    return f"sk-muster-{secrets.token_hex(24)}"


def digest_of(secret: str) -> str:
    """Quick, and so to be stored only of a secret that is too random to guess."""
    return hashlib.sha256(secret.strip().encode(errors="surrogateescape")).hexdigest()


def summed(usages: Iterable[Mapping[str, Usage]]) -> dict[str, Usage]:
    """Each is by the names of keys."""
    total: dict[str, Usage] = {}
    for by_key in usages:
        for name, usage in by_key.items():
            total[name] = total.get(name, NO_USAGE) + usage
    return total
