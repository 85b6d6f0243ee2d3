"""Who holds each of a device's pages or rows, and which can be found again by their content."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import msgspec

_pack = msgspec.msgpack.Encoder().encode


def page_key(previous: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    """Names a full page by its tokens, its images and all before. A collision would hand one user another's context."""
    return hashlib.blake2b(previous + _pack(tokens) + images, digest_size=16).digest()


class Pool:
    """A page is held, or cached (held by nobody, but still findable), or blank. Cached pages count as free.

    The same goes for the rows that hold requests' states.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._blank: list[int] = []
        self._untouched = 0  # pages from here on were never used, and on a CPU they take no memory yet
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - self.used

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._cached.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def get(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of `keys`, from the first, that is here."""
        found = []
        for key in keys:
            if key not in self._pages:
                break
            found.append(self._pages[key])
        return found

    def is_held(self, page: int) -> bool:
        """Of one that can be found."""
        return page not in self._cached

    def unheld(self, pages: Iterable[int]) -> int:
        """How many of these count as free."""
        return sum(page in self._cached for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> None:
        """Makes a full page findable. It must not be written again while it is held."""
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so a sequence's end is evicted before its beginning, which more requests share
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._cached[page] = None
                else:
                    self._blank.append(page)
