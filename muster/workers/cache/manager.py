"""The owner of an attention group's cache: what is on the device, and what is on its way to or from the host tier.

It sees keys and numbers, and no tensors. In a model with a state for each request, a row that no request uses may hold
a snapshot: the state after a whole number of pages, under the key of the last of them.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from muster.protocol.wire import Endpoint
from muster.topology.caches import Kind
from muster.workers.cache.copies import Copied, Copy, Tier
from muster.workers.cache.pool import Pool

# A save launches the same kernels for one page as for many, so a few do not follow the last save closely.
_SAVE_PAGES, _SAVE_STEPS = 32, 32
_ASKING_S = 0.0005  # what it takes to ask the ranks, even if they have nothing

_Task = Generator[Copy, bytes, None]  # is sent the tiers of each copy that it yields


class Match(NamedTuple):
    """What the device has of a prefix."""

    pages: list[int]  # that a request can go on from
    snapshot: int | None  # the row with the state after those
    seen: int  # pages that are there, with a snapshot or without


@dataclass(eq=False, slots=True)
class Lease:
    """What a running request holds. Its counts are in pages."""

    keys: list[bytes]  # the request's own list, which grows
    row: int
    pages: list[int]
    reused: int  # that it need not compute
    published: int
    snapshot: int | None = None  # the row to begin from
    stops: list[int] = field(default_factory=list)  # ascending: where its prefill is yet to leave a snapshot
    from_host: int = 0  # of those that it reuses
    from_remote: int = 0
    is_loading: bool = False
    is_released: bool = False


@dataclass(slots=True)
class _Waiting:
    task: _Task
    answers: list[bytes] = field(default_factory=list)


class CacheManager:
    def __init__(self, group: int, pages: int, rows: int, *, has_state: bool, copiers: int) -> None:
        """`copiers` is the number of ranks that answer a copy, and 0 without a host tier."""
        self.pages, self.rows = Pool(pages), Pool(rows)
        self._group, self._has_state, self._copiers = group, has_state, copiers
        self._leases: set[Lease] = set()
        self._loading: set[bytes] = set()  # the first key that each load lacks
        self._unsaved: dict[Kind, OrderedDict[bytes, None]] = {"pages": OrderedDict(), "state": OrderedDict()}
        self._save_at = 0  # the step from which any pages are saved
        self._is_saving = self._is_urgent = False
        self._abandoned = 0  # loads that outlast their requests
        self._numbers = itertools.count()
        self._waiting: dict[int, _Waiting] = {}
        self._unsent: list[Copy] = []
        self._awaiting_save: list[Callable[[], None]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._awaiting_save or any(self._unsaved.values()))

    @property
    def is_freeing(self) -> bool:
        """Whether a copy holds pages that no request may need."""
        return self._is_saving or self._abandoned > 0

    def flush(self) -> None:
        """Forgets what the device holds."""
        assert not (self._leases or self.is_busy)
        self.pages, self.rows = Pool(self.pages.size), Pool(self.rows.size)

    def match(self, keys: list[bytes]) -> Match:
        pages = self.pages.find(keys)
        if not self._has_state:
            return Match(pages, None, len(pages))
        for count in range(len(pages), 0, -1):
            if (row := self.rows.get(keys[count - 1])) is not None:
                return Match(pages[:count], row, len(pages))
        return Match([], None, len(pages))

    def is_coming(self, keys: list[bytes], match: Match) -> bool:
        """Whether another request is about to bring more of this prefix."""
        if len(keys) > len(match.pages) and keys[len(match.pages)] in self._loading:
            return True
        last = match.seen - 1
        return match.seen > len(match.pages) and any(
            match.seen in other.stops and other.keys[last] == keys[last] for other in self._leases
        )

    def lease(self, keys: list[bytes], match: Match, size: int, reusable: int) -> Lease:
        """A row and `size` pages, which must be free. At most `reusable` of those may come from a cache."""
        reused, snapshot = len(match.pages), match.snapshot
        self.pages.share(match.pages)
        pages = match.pages + [self.pages.take() for _ in range(size - reused)]
        if snapshot is not None and self.rows.free > self.rows.unheld([snapshot]):
            self.rows.share([snapshot])  # otherwise it is the only free row, and becomes the request's own
        lease = Lease(keys, self.rows.take(), pages, reused, reused, snapshot)
        if self._has_state and self.rows.free:  # where prompts have parted, and where this one may be continued
            lease.stops = sorted(stop for stop in {match.seen, reusable} if stop > reused)
        self._leases.add(lease)
        return lease

    def load(self, lease: Lease, reusable: int, peers: tuple[Endpoint, ...], page_s: float) -> None:
        """Looks further for a new lease's pages, unless computing them, at `page_s` each, is as quick."""
        if self._copiers and (reusable - lease.reused) * page_s > _ASKING_S and lease.snapshot != lease.row:
            self._advance(self._loaded(lease, reusable, peers, page_s), None)

    def begin(self, lease: Lease) -> list[tuple[int, int]]:
        """The clones that must precede its first tokens."""
        snapshot, lease.snapshot = lease.snapshot, None
        if snapshot is None or snapshot == lease.row:
            return []
        self.rows.release([snapshot])
        return [(snapshot, lease.row)]

    def snapshot(self, lease: Lease, key: bytes) -> list[tuple[int, int]]:
        """The clones that keep its state as it is before the next step, if a row is free."""
        if not self.rows.free or self.rows.get(key) is not None:
            return []
        self.rows.publish(row := self.rows.take(), key)
        self.rows.release([row])
        self._want_saved("state", [key])
        return [(lease.row, row)]

    def publish(self, lease: Lease, full: int) -> None:
        """Its first `full` pages are written by the steps that have been made, and will not change."""
        for place in range(lease.published, full):
            self.pages.publish(lease.pages[place], lease.keys[place])
        self._want_saved("pages", lease.keys[max(lease.published, lease.reused) : full])  # the host has what it gave
        lease.published = full

    def release(self, lease: Lease, *, is_urgent: bool = False) -> None:
        """All its pages are offered to the host again, which has not seen them being reused on the device."""
        self._leases.remove(lease)
        lease.is_released = True
        self._is_urgent |= is_urgent
        if lease.is_loading:
            self._abandoned += 1
        else:
            self._free(lease)

    def when_saved(self, call: Callable[[], None]) -> None:
        """Once all that has been released so far has been offered to the host."""
        self._awaiting_save.append(call)

    def copies(self, step: int, *, is_idle: bool) -> list[Copy]:
        """Call it after each try at a step, with the number of steps so far. They go to the ranks after that step."""
        pages, states = self._unsaved.values()
        if is_idle:
            self._save_at = step
        is_due = states or len(pages) >= _SAVE_PAGES or (pages and (step >= self._save_at or self._is_urgent))
        if (is_due or self._awaiting_save) and not self._is_saving:
            self._save_at = step if is_idle else step + _SAVE_STEPS
            self._advance(self._saved(), None)
        unsent, self._unsent = self._unsent, []
        return unsent

    def hear(self, copied: Copied) -> None:
        waiting = self._waiting[copied.number]
        waiting.answers.append(copied.tiers)
        if len(waiting.answers) == self._copiers:
            del self._waiting[copied.number]
            self._advance(waiting.task, bytes(map(min, zip(*set(waiting.answers), strict=True))))

    def _advance(self, task: _Task, tiers: bytes | None) -> None:
        try:
            copy = next(task) if tiers is None else task.send(tiers)
        except StopIteration:
            return
        self._waiting[copy.number] = _Waiting(task)
        self._unsent.append(copy)

    def _loaded(self, lease: Lease, stop: int, peers: tuple[Endpoint, ...], page_s: float) -> _Task:
        lease.is_loading = True
        self._loading.add(first := lease.keys[lease.reused])
        yield from self._restored(lease, stop, peers, page_s)
        self._loading.discard(first)
        lease.is_loading = False
        if lease.is_released:
            self._abandoned -= 1
            self._free(lease)

    def _restored(self, lease: Lease, stop: int, peers: tuple[Endpoint, ...], page_s: float) -> _Task:
        """With a state, pages are of use only up to a snapshot that every rank has its share of."""
        start = lease.reused

        def copy(verb: Literal["find", "load"], kind: Kind, first: int, slots: list[int]) -> Copy:
            return Copy(self._group, next(self._numbers), verb, kind, lease.keys[first:stop], slots, peers, page_s)

        if self._has_state:
            snapshots = yield copy("find", "state", start, [])
            if (stop := start + len(snapshots.rstrip(b"\0"))) == start:
                return
        tiers = (yield copy("load", "pages", start, lease.pages[start:stop])).partition(b"\0")[0]
        if self._has_state:
            if start + len(tiers) < stop or not any((yield copy("load", "state", stop - 1, [lease.row]))):
                return
            self.begin(lease)  # an earlier snapshot is not needed any more
            lease.stops = sorted(each for each in {stop, *lease.stops} if each >= stop)
        lease.from_host, lease.from_remote = tiers.count(Tier.HOST), tiers.count(Tier.REMOTE)
        lease.reused += len(tiers)
        self.publish(lease, lease.reused)

    def _saved(self) -> _Task:
        """A slow rank leaves the last out. So the most lately used go first, and those of running requests last.

        These are offered again, since a gap would make all of a request's later pages useless.
        """
        self._is_saving, self._is_urgent = True, False
        pools: dict[Kind, Pool] = {"state": self.rows, "pages": self.pages}
        saves, calls, self._awaiting_save = [], self._awaiting_save, []
        for kind, pool in pools.items():
            found = ((key, slot) for key in reversed(self._unsaved[kind]) if (slot := pool.get(key)) is not None)
            slots = dict(sorted(found, key=lambda each: pool.is_held(each[1])))
            self._unsaved[kind].clear()
            if slots:
                pool.share(slots.values())
                saves.append(Copy(self._group, next(self._numbers), "save", kind, list(slots), list(slots.values())))
        for save in saves:
            tiers, pool = (yield save), pools[save.kind]
            pool.release(save.slots)
            saved = zip(save.keys, save.slots, tiers, strict=True)
            self._want_saved(save.kind, [key for key, slot, tier in saved if not tier and pool.is_held(slot)])
        self._is_saving = False
        for call in calls:
            call()

    def _want_saved(self, kind: Kind, keys: list[bytes]) -> None:
        if self._copiers:
            unsaved = self._unsaved[kind]
            for key in reversed(keys):
                unsaved[key] = None
                unsaved.move_to_end(key)

    def _free(self, lease: Lease) -> None:
        self.begin(lease)
        self.rows.release([lease.row])
        self.pages.release(lease.pages)
        self._want_saved("pages", lease.keys[: lease.published])
