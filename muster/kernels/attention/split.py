"""One backend for steps with prefill in them and another for pure decode. Every backend reads the same caches."""

from typing import Any

from muster.kernels.attention.interface import Allocate, Batch, LayerCache


class SplitBackend:
    """Of the kind that its two parts are."""

    prefills_in_graphs = False  # a graph would not use the kernels that were asked for

    def __init__(self, prefill: Any, decode: Any) -> None:
        self.name = f"{prefill.name} for prefill, {decode.name} for decode"
        self.supports_graphs: bool = decode.supports_graphs
        self.buffers: Batch = decode.buffers
        prefill.buffers = decode.buffers
        self._prefill, self._decode, self._active = prefill, decode, decode

    def new_cache(self, pages: int, *, indexed: bool = False, allocate: Allocate | None = None) -> LayerCache:
        return self._decode.new_cache(pages, indexed=indexed, allocate=allocate)

    def plan(self, batch: Batch) -> None:
        backend = self._decode if batch.spans is None else self._prefill
        backend.plan(batch)
        self._active = backend

    def __getattr__(self, name: str) -> Any:
        """What serves a step is that of the backend which planned it."""
        return getattr(self._active, name)
