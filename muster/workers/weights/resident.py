"""The memory of a rank's weights and cache: shared with its agent, given up for sleep, and filled with new weights.

The agent only ever holds a shard that is whole. So it is told to drop it before a weight is written, and gets it after.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from muster.configs.checkpoint_files import Stages, layer_of
from muster.configs.fingerprints import conflict, fingerprints
from muster.configs.wording import listed
from muster.errors import ConfigError, DeploymentError, ModelError
from muster.kernels.attention.interface import Allocate
from muster.protocol.directives import Mode, Place, WeightSet
from muster.protocol.rank import WorkerSpec
from muster.protocol.shards import Manifest, ShardClient
from muster.protocol.vitals import Vitals
from muster.system.gauges import Gauges
from muster.workers.distributed.collectives import Communicator
from muster.workers.models.stage import Stage
from muster.workers.weights.checkpoint import Checkpoint
from muster.workers.weights.loader import Loader
from muster.workers.weights.memory import Region
from muster.workers.weights.sources import Index, Source, open_source
from muster.workers.weights.sums import sums_of

log = logging.getLogger(__name__)

_MIB, _GIB = 1 << 20, 1 << 30
_PLAN_MARGIN = 4  # for addresses alone. A checkpoint may be unquantised where its config says FP8.
_CPU = torch.device("cpu")


class Update(NamedTuple):
    source: Source
    names: Collection[str]


class Summed(NamedTuple):
    memory: torch.Tensor
    sums: tuple[int, ...]  # as they were when it was filled


class Resident:
    """Without a `spec.shard`, or where memory cannot be shared, tensors are torch's own, and the rank cannot sleep."""

    loader: Loader
    _manifest: Manifest

    def __init__(self, spec: WorkerSpec, device: torch.device, vitals: Vitals) -> None:
        self._spec, self._place, self._vitals, self.device = spec, spec.plan.ranks[spec.rank], vitals, device
        self._set, self._shard_client = spec.weights, ShardClient(spec.agent.key, spec.shard or "")
        self._weights: Region | None = None
        self._cache: Region | None = None
        self._on_host: Region | None = None
        self._unshared = "no agent holds its memory"  # why it has no regions
        self._offloads = device.type != "cpu"
        self._files: dict[str, str] = {}  # that its weights were read from
        self.warnings: list[str] = []
        self.was_mapped = self.all_were_mapped = False  # the second is about its whole replica

    @property
    def mapped_bytes(self) -> int:
        """Of its weights, which torch's allocator does not count."""
        return self._weights.size if self._weights else 0

    @property
    def version(self) -> int:
        """Of the weights that it holds, or will read on waking."""
        return self._set.version

    @property
    def cache_epoch(self) -> bytes:
        """Differs once its weights have been replaced, or the cache has been flushed."""
        return f"{self._set.version} {self._set.epoch}".encode()

    @property
    def summed(self) -> Summed | None:
        """Its weights, unless they are asleep or are torch's own tensors."""
        if self._weights is None or not self._weights.is_mapped:
            return None
        return Summed(self._weights.as_bytes(), self._manifest.sums)

    @property
    def unnamed_files(self) -> dict[str, str]:
        return {file: digest for file, digest in self._files.items() if file not in self._set.files}

    def load(self, build: Callable[[Loader], Stage], peers: Communicator) -> Stage:
        """Every rank of the replica calls this."""
        held = self._held(peers)
        if held is not None:
            try:
                return self._map(build, *held)
            except OSError as error:
                self._discard(f"it cannot be mapped ({error})")
        source, stage = self._open(), None
        if self._spec.shard is not None:
            try:
                stage = self._lay_out(build, source, self._new_region().take)
                assert self._weights is not None
                self._weights.create(shared=True)
            except OSError as error:
                self._weights, stage, self._unshared = None, None, f"its memory cannot be shared ({error})"
                self.warnings.append(f"The weights are not kept resident, so a restart loads them: {self._unshared}")
        stage = stage or self._lay_out(build, source, None)
        warnings = self._fill(source)
        self.warnings += warnings if self._place.tp_rank == 0 else []
        return stage

    def allocate_cache(self, stage: Stage, pages: int) -> None:
        if self._weights is None:
            return stage.allocate_cache(pages)
        with self._needing_memory("its KV cache"):
            self._cache = Region(self.device, pages * stage.page_bytes + stage.state_bytes + _MIB)
            stage.allocate_cache(pages, self._cache.take)
            return self._cache.create(shared=False)

    def check_folder(self, folder: str) -> dict[str, str]:
        """Returns the fingerprints of its files. Raises ModelError unless it could replace the weights."""
        files = self._fingerprints(folder)
        source = Checkpoint(Path(folder), self._spec.geometry, self._place.loaded_layers, pinned=self._offloads)
        try:
            self._check(source)
            surplus = [name for name in source.surplus() if layer_of(name) is not None]  # a value head does no harm
            if surplus and self._place.tp_rank == 0:
                raise ModelError(f"{folder} holds another model: this one has no tensor {listed(surplus, 4)}")
            self._vitals.enter("loading", total := self.loader.total_bytes // _MIB + 1)
            for size in accumulate(self.loader.check_values(source)):
                self._vitals.done = min(size // _MIB, total)
        finally:
            source.finish()
        return files

    def change(self, weights: WeightSet, staged: Update | None) -> None:
        """Weights that are asleep are dropped instead, and the new ones are read on waking."""
        before, self._set = self._set, weights
        if weights.version == before.version:
            return None
        self._files = {}
        if self._weights is not None and not self._weights.is_mapped:
            return self._move("none")
        source, names = staged or (self._open(), None)
        if names is None:
            self._check(source)
        if self._weights is not None:
            self._shard_client.drop()
            self._weights.protect(writable=True)
        self._fill(source, names)
        return None

    def enter(self, mode: Mode) -> None:
        if self._cache is None:
            if mode.is_asleep:
                raise ConfigError(f"it cannot sleep: {self._unshared}")
            return
        if not mode.cache:
            self._cache.unmap()
        self._move("host" if mode.weights == "none" and self._set.is_only_in_memory else mode.weights)
        if mode.cache and not self._cache.is_mapped:
            with self._needing_memory("its KV cache"):
                self._cache.create(shared=False)
        if mode.is_asleep and self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _held(self, peers: Communicator) -> tuple[Manifest, int] | None:
        held = self._shard_client.take() if self._spec.shard is not None else None
        reason = None
        if held is not None and (held[0].version != self._set.version or conflict(self._set.files, held[0].files)):
            reason = "it has other weights"
        elif held is not None and not held[0].on_host and self._has_ecc_errors():
            reason = "its GPU reports ECC errors"
        self.all_were_mapped = bool(peers.least("resident shards", int(held is not None and reason is None)))
        if held is None or reason is None:
            return held
        os.close(held[1])
        self._discard(reason)
        return None

    def _has_ecc_errors(self) -> bool:
        gpu = Gauges(self._place.gpu_device).read().gpu
        return bool(gpu and gpu.uncorrected_ecc_errors)

    def _discard(self, reason: str) -> None:
        log.warning("The resident shard is not used, as %s", reason)
        for region in filter(None, (self._weights, self._on_host)):
            region.unmap()
        self._weights = self._on_host = None
        self._shard_client.drop()

    def _map(self, build: Callable[[Loader], Stage], manifest: Manifest, memory: int) -> Stage:
        with os.fdopen(memory, "rb"):
            region = self._new_region()
            stage, self._manifest = self._lay_out(build, manifest, region.take), manifest
            if self.loader.layout != manifest.layout:
                raise OSError("another version of muster has laid it out")
            (self._host_region() if manifest.on_host else region).attach(os.dup(memory))
        self._move("device")
        sums = sums_of(region.as_bytes())
        if manifest.sums not in ((), sums):
            raise OSError("it has changed in memory since it was loaded")
        self._manifest = replace(self._manifest, sums=sums)
        self.was_mapped, self._files = True, manifest.files
        log.info("Mapped its resident shard")
        return stage

    def _new_region(self) -> Region:
        self._weights = Region(self.device, _PLAN_MARGIN * (self._place.weight_bytes or 0) + _GIB)
        return self._weights

    def _host_region(self) -> Region:
        assert self._weights is not None
        self._on_host = Region(_CPU, self._weights.size)
        self._on_host.take(self._weights.as_bytes().shape, torch.uint8)
        return self._on_host

    def _lay_out(self, build: Callable[[Loader], Stage], index: Index, allocate: Allocate | None) -> Stage:
        assert self._spec.plan.precision is not None
        self.loader = Loader(index, self._spec.plan.precision, self._spec.geometry, self.device, allocate)
        return build(self.loader)

    def _move(self, place: Place) -> None:
        region, copy = self._weights, self._on_host
        assert region is not None
        if place == "none":
            self._shard_client.drop()
            for each in filter(None, (region, copy)):
                each.unmap()
        elif place == "host" and region.is_mapped and self._offloads:
            with self._needing_memory("its weights on the host"):
                (copy := copy or self._host_region()).create(shared=True)
                try:
                    self._copy(region, copy)
                except OSError:
                    copy.unmap()
                    raise
        elif place == "device" and not region.is_mapped:
            with self._needing_memory("its weights"):
                region.create(shared=True)
            try:
                if copy is not None and copy.is_mapped:
                    with self._needing_memory("its weights"):
                        self._copy(copy, region)
                else:
                    self._check(source := self._open())
                    self._fill(source)
            except BaseException:
                region.unmap()
                raise

    def _copy(self, source: Region, target: Region) -> None:
        self._vitals.enter("loading", source.size // _MIB)
        for size in source.copy_to(target):
            self._vitals.done += size // _MIB
        self._share(target, replace(self._manifest, on_host=target is self._on_host))
        source.unmap(wait=source is self._weights)

    def _fill(self, source: Source, names: Collection[str] | None = None) -> list[str]:
        """Returns the source's warnings."""
        loader, vitals, copied = self.loader, self._vitals, 0
        vitals.enter("loading", loader.total_bytes // _MIB + 1)

        def on_copy(size: int) -> None:
            nonlocal copied
            vitals.done = (copied := copied + size) // _MIB

        loader.fill(source, names, on_copy)
        if names is None:
            self._check_files()  # which may have been written to meanwhile
        vitals.done = vitals.total
        if self._weights is not None:
            manifest = Manifest(
                version=self._set.version,
                files=self._files,
                layout=loader.layout,
                token_modules=loader.token_modules,
                unquantized=frozenset(loader.unquantized),
                sums=sums_of(self._weights.as_bytes()),
            )
            self._share(self._weights, manifest)
        return source.finish()

    def _share(self, region: Region, manifest: Manifest) -> None:
        assert region.descriptor is not None
        region.protect(writable=False)
        self._shard_client.put(manifest, region.descriptor)
        self._manifest = manifest

    def _check(self, source: Source) -> None:
        if len(set(source.token_modules)) > len(set(self.loader.token_modules)):
            raise ModelError("its embedding and its head are one matrix, and in the new weights they differ")
        self.loader.checked_reads(source, self.loader.names)

    def _open(self) -> Source:
        if self._set.is_only_in_memory:
            raise ConfigError("its weights came from a trainer and are not resident here, so they cannot be loaded")
        self._check_files()
        return open_source(self._folder, self._spec.geometry, self._place.loaded_layers, self.device)

    @property
    def _folder(self) -> str | None:
        return self._set.folder if self._set.version else self._spec.checkpoint

    def _check_files(self) -> None:
        if self._folder is None:
            return
        found = self._fingerprints(self._folder)
        if file := conflict(self._files | self._set.files, found):
            raise ModelError(
                f"{Path(self._folder, file)} has other weights than this deployment serves. Put the old file back, or "
                "take the new ones with `muster update` or `update_weights`"
            )
        self._files = found

    def _fingerprints(self, folder: str) -> dict[str, str]:
        return fingerprints(Path(folder), Stages.of(self._spec.geometry, self._place.loaded_layers))

    @contextlib.contextmanager
    def _needing_memory(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DeploymentError(f"there is no memory for {what} ({error})") from None
