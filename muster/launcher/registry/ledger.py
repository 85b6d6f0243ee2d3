"""One deployment's records in the cluster's store, which can create a key if it is absent, but not compare and swap.

A controller claims a term, and writes each record under a key of its own: that term and the record's version. The
highest key counts. So a write that arrives late undoes nothing, and neither does a controller that has been replaced.
"""

import re
from typing import NamedTuple, Protocol

import msgspec

from muster.protocol.records import Record, decode_record


class KeyValues(Protocol):
    """Each method blocks, and raises ClusterError if the store does not answer. A write may yet be made then."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...

    def create(self, key: str) -> bool: ...

    def delete(self, key: str) -> None: ...

    def starting_with(self, prefix: str) -> list[str]: ...


class Slot(NamedTuple):
    term: int
    version: int = 0  # 0 is the claim of that term


class Ledger:
    def __init__(self, store: KeyValues, record_id: str) -> None:
        self._store, self._prefix = store, f"{record_id}/"

    def slots(self) -> list[Slot]:
        """Lowest first."""
        keys = (key.removeprefix(self._prefix) for key in self._store.starting_with(self._prefix))
        return sorted(Slot(*map(int, key.split("/"))) for key in keys if re.fullmatch(r"\d+/\d+", key))

    def latest_term(self) -> int:
        return max((slot.term for slot in self.slots()), default=0)

    def claim(self, term: int) -> bool:
        """Of the controllers that ask for one term, one gets it."""
        return self._store.create(self._key(Slot(term)))

    def claim_next(self, known: int) -> int | None:
        """The term after `known` and all that have been claimed, unless another has been quicker."""
        term = max(known, self.latest_term()) + 1
        return term if self.claim(term) else None

    def put(self, record: Record) -> None:
        self._store.put(self._key(Slot(record.term, record.version)), msgspec.json.encode(record))

    def drop(self, slots: list[Slot]) -> None:
        """Claims stay, since they are what tells an old controller that it has been replaced."""
        for slot in slots:
            if slot.version:
                self._store.delete(self._key(slot))

    def newest(self) -> Record | None:
        while written := [slot for slot in self.slots() if slot.version]:
            if data := self._store.get(key := self._key(written[-1])):  # or else a newer one has replaced it since
                return decode_record(data, key)
        return None

    def _key(self, slot: Slot) -> str:
        return f"{self._prefix}{slot.term}/{slot.version}"
