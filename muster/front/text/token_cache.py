"""The ids of texts that were lately tokenized, so that a conversation's next turn costs only what it adds."""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator

from muster.front.text.encoders import Encoder

_LEAST_CHARS = 2048  # of a part
_MOST_TOKENS = 1 << 24  # of four bytes each


class TokenCache:
    """Gives exactly the encoder's ids. Safe to use from several threads."""

    def __init__(self, encoder: Encoder, most_tokens: int = _MOST_TOKENS) -> None:
        self._encoder, self._room = encoder, most_tokens
        self._parts: OrderedDict[Hashable, array[int]] = OrderedDict()  # the longest unused first
        self._lock = threading.Lock()

    def encode(self, text: str, owner: Hashable) -> list[int]:
        """Adds no special tokens. Owners share nothing, or one could tell by the time what another had sent."""
        ids = array("I")
        *parts, last = self._cut(text)
        for part in parts:
            ids += self._encoded(part, owner)
        return ids.tolist() + self._encoder.encode(last, False)

    def _cut(self, text: str) -> Iterator[str]:
        """A text that grows keeps all its parts but the last."""
        start, cuts = 0, self._encoder.cuts
        while cuts and (cut := cuts.search(text, start + _LEAST_CHARS)):
            yield text[start : (start := cut.start())]
        yield text[start:]

    def _encoded(self, part: str, owner: Hashable) -> "array[int]":
        key = owner, hashlib.sha256(part.encode()).digest()
        with self._lock:
            if key in self._parts:
                self._parts.move_to_end(key)
                return self._parts[key]
        ids = array("I", self._encoder.encode(part, False))
        with self._lock:
            if self._parts.setdefault(key, ids) is ids:
                self._room -= len(ids)
            while self._room < 0:
                self._room += len(self._parts.popitem(last=False)[1])
        return ids
