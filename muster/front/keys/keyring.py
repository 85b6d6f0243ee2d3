"""Which key a secret belongs to."""

import asyncio
import hmac
import time

import msgspec

from muster.errors import RequestError
from muster.protocol.fronts import RoutingTable
from muster.protocol.keys import OWN_KEY, ChangedKey, Key, digest_of
from muster.system.keys import is_same_key

_TABLE_S = 60  # that a request waits for a new front's first table
_MOST_SLOW_CHECKS = 64  # that wait
_MOST_WRONG = 4096


class Keyring:
    """`own` is the key that the deployment was launched with."""

    def __init__(self, own: str | None, *, awaits_table: bool = False) -> None:
        self._own_digest = digest_of(own) if own else ""
        self._changed: ChangedKey | None = None
        self._encoded = b""
        self._by_digest: dict[str, Key] = {}
        self.by_name: dict[str, Key] = {}
        self._informed = asyncio.Event()
        if not awaits_table:
            self._informed.set()
        self._slow_check, self._slow_checks = asyncio.Lock(), 0
        self._wrong: set[str] = set()  # digests that have failed that check

    @property
    def has_own(self) -> bool:
        return bool(self._own_digest or self._changed)

    def follow(self, table: RoutingTable) -> None:
        if table.keys != self._encoded:
            keys = msgspec.msgpack.decode(table.keys, type=list[Key]) if table.keys else []
            self._by_digest, self.by_name = {key.digest: key for key in keys}, {key.name: key for key in keys}
            self._encoded = table.keys
        if (changed := table.own_key) and not (self._changed and self._changed.slow_digest == changed.slow_digest):
            self._changed, self._own_digest = changed, changed.digest
            self._wrong.clear()
        self._informed.set()

    async def find(self, secret: str) -> Key | None:
        """Raises RequestError for one that has expired, or if it cannot tell."""
        if not self._informed.is_set():
            await self._await_table()
        digest = digest_of(secret)
        if (key := self._by_digest.get(digest)) is not None:
            if key.expires is not None and key.expires <= time.time():
                raise RequestError(f"the API key {key.name} has expired", status=401, code="invalid_api_key")
            return key
        if self._changed and secret and not self._own_digest:
            await self._check_slowly(secret, digest)
        return OWN_KEY if not self.has_own or hmac.compare_digest(digest, self._own_digest) else None

    async def _await_table(self) -> None:
        """The key of the launch may have been changed since."""
        try:
            await asyncio.wait_for(self._informed.wait(), _TABLE_S)
        except TimeoutError:
            raise RequestError("This front has not heard its controller yet.", status=503, code="unavailable") from None

    async def _check_slowly(self, secret: str, digest: str) -> None:
        """Only until the right one has come once."""
        if digest in self._wrong:
            return
        if self._slow_checks >= _MOST_SLOW_CHECKS:
            raise RequestError("Too many unknown keys are being checked.", status=503, code="unavailable")
        self._slow_checks += 1
        try:
            async with self._slow_check:
                while not (self._own_digest or digest in self._wrong) and (changed := self._changed):
                    is_right = await asyncio.to_thread(is_same_key, secret, changed.slow_digest)
                    if changed is not self._changed:
                        continue
                    if is_right:
                        self._own_digest = digest
                    else:
                        self._wrong = {digest, *self._wrong} if len(self._wrong) < _MOST_WRONG else {digest}
        finally:
            self._slow_checks -= 1
