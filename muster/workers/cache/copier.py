"""Carries out a lead's copies on one rank, on threads of their own. One that fails only leaves more to be computed."""

import contextlib
import hashlib
import itertools
import logging
import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import get_args

import torch

from muster.protocol.blocks import NAME_BYTES
from muster.topology.caches import Kind
from muster.workers.cache.copies import Copied, Copy, Tier
from muster.workers.cache.layout import Layout
from muster.workers.cache.located import leading, names_of, split, tiers_of
from muster.workers.cache.staging import Arrays, Staging, after_queued_work, stagings
from muster.workers.cache.tiers import Tiers, Visit
from muster.workers.models.stage import Stage

log = logging.getLogger(__name__)

_PIECE_BYTES = 64 << 20  # that are saved or fetched before a look at the time
_READ_BYTES = 256 << 20  # from its own node at once. Each piece takes the interpreter lock dozens of times.
_LOADERS = 4  # so that a slow fetch holds up no other request
_GRACE_S = 0.5  # by which a load may be slower than computing
_SAVE_S = 1.0  # for which a save may keep pages from other use
_QUIET_S = 60.0  # between warnings


class Copier:
    def __init__(self, stage: Stage, agent_key: bytes, identity: Callable[[], bytes]) -> None:
        """`identity` names all but the tokens that the cache's content depends on."""
        self._device, self._group, self._identity = stage.device, stage.peers.group, identity
        self._layouts = {kind: Layout(kind, stage.declared_cache, stage.held_layers) for kind in get_args(Kind)}
        self._arrays = {kind: Arrays(kept, stage.kernels) for kind in self._layouts if (kept := stage.kept(kind))}
        assert all(arrays.size == self._layouts[kind].size for kind, arrays in self._arrays.items())
        largest = max(layout.size for layout in self._layouts.values())
        (self._saving,) = stagings(stage.device, max(_PIECE_BYTES, largest), 1)
        self._loading = stagings(stage.device, max(_READ_BYTES, largest), 2)
        self._scatterer = ThreadPoolExecutor(1, "cache scatterer")
        self._loaders, self._saver = ThreadPoolExecutor(_LOADERS, "cache loader"), ThreadPoolExecutor(1, "cache saver")
        self._tiers = Tiers(agent_key)
        self.running: list[Future[Copied]] = []
        self.news = os.eventfd(0, os.EFD_NONBLOCK)  # readable when `done` may have more
        weakref.finalize(self, os.close, self.news)
        self._told_at = -_QUIET_S
        for arrays in self._arrays.values():
            self._saving.gather(arrays, [0])  # compiles the kernel, which no request should wait for

    def start(self, copy: Copy) -> None:
        """Call it between steps. It touches the cache only once the steps so far have finished."""
        if copy.group == self._group:
            space = hashlib.blake2b(self._identity() + copy.kind.encode(), digest_size=NAME_BYTES - len(copy.keys[0]))
            threads = self._saver if copy.verb == "save" else self._loaders
            self.running.append(threads.submit(self._run, copy, space.digest(), after_queued_work(self._device)))
            self.running[-1].add_done_callback(lambda _: os.eventfd_write(self.news, 1))

    def done(self) -> list[Copied]:
        """Raises what a copy's GPU has raised."""
        done = [each for each in self.running if each.done()]
        self.running = [each for each in self.running if each not in done]
        return [each.result() for each in done]

    def _run(self, copy: Copy, space: bytes, await_steps: Callable[[], None]) -> Copied:
        names, layout, tiers = [space + key for key in copy.keys], self._layouts[copy.kind], bytearray(len(copy.keys))
        if not layout.size:  # its stage has no such layer
            return Copied(copy.group, copy.number, bytes([Tier.HOST]) * len(names))
        if copy.verb == "save":
            tiers[:] = [Tier.HOST] * len(names)  # what fails is not to be tried again
        try:
            with self._tiers.visit(layout) as visit:
                if copy.verb == "find":
                    tiers[:] = tiers_of(visit.locate(names, copy.peers))
                elif copy.verb == "load":
                    self._load(copy, visit, names, await_steps, tiers)
                else:
                    for place in self._save(copy, visit, names, await_steps):
                        tiers[place] = Tier.NONE
        except (OSError, torch.OutOfMemoryError) as error:
            if time.monotonic() > self._told_at + _QUIET_S:
                self._told_at = time.monotonic()
                log.warning("The host cache could not %s all of %d blocks: %s", copy.verb, len(names), error)
        return Copied(copy.group, copy.number, bytes(tiers))

    def _load(
        self, copy: Copy, visit: Visit, names: list[bytes], await_steps: Callable[[], None], tiers: bytearray
    ) -> None:
        """Enters each block in `tiers` once it is on the device. A piece goes there while the next is read."""
        if not (located := leading(visit.locate(names, copy.peers))):
            return

        sources = tiers_of(located)

        def scatter(staging: Staging, held: contextlib.ExitStack, part: slice) -> None:
            with held:
                staging.scatter(self._arrays[copy.kind], copy.slots[part])
            tiers[part] = sources[part]

        await_steps()
        most = self._most(copy.kind, _PIECE_BYTES if Tier.REMOTE in sources else _READ_BYTES)
        began, buffers = time.monotonic(), itertools.cycle(self._loading)
        with contextlib.ExitStack() as scatters:
            for place, piece in enumerate(split(located, itertools.repeat(most))):
                count = len(names_of(piece))
                if not (here := visit.fetch(piece, count * copy.worth_s)):
                    return
                start, stop, staging = place * most, place * most + len(names_of(here)), next(buffers)
                with contextlib.ExitStack() as held:
                    held.enter_context(staging.lock)
                    visit.read(here, staging.buffer)
                    scattered = self._scatterer.submit(scatter, staging, held.pop_all(), slice(start, stop))
                scatters.callback(scattered.result)
                if stop < start + count or time.monotonic() - began > _GRACE_S + stop * copy.worth_s:
                    return

    def _save(self, copy: Copy, visit: Visit, names: list[bytes], await_steps: Callable[[], None]) -> list[int]:
        """Returns the places that it has had no time for."""
        if not (lacking := [place for place, tier in enumerate(tiers_of(visit.locate(names))) if not tier]):
            return []
        await_steps()
        began, most = time.monotonic(), self._most(copy.kind, _PIECE_BYTES)
        while lacking:
            piece, lacking = lacking[:most], lacking[most:]
            self._save_piece(visit, copy.kind, [names[at] for at in piece], [copy.slots[at] for at in piece])
            if time.monotonic() - began > _SAVE_S:
                break
        visit.renew(names)  # so that a prefix counts as later used than what follows it
        return lacking

    def _most(self, kind: Kind, piece_bytes: int) -> int:
        return max(1, piece_bytes // self._layouts[kind].size)

    def _save_piece(self, visit: Visit, kind: Kind, names: list[bytes], slots: list[int]) -> None:
        arrays = self._arrays[kind]
        with self._saving.lock:
            visit.write(names, lambda places: self._saving.gather(arrays, [slots[place] for place in places]))
