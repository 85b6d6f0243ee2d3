"""The `flashinfer` backend: its MLA wrapper over a bfloat16 cache, with our Triton indexer.

Sparse attention is given to it as pages of one token. It schedules on the host, from the lengths.
"""

import numpy as np
import torch
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.kernels.attention.interface import Batch, LatentShape, Limits
from muster.kernels.attention.portable.backend import TritonKernels
from muster.kernels.card import Card
from muster.kernels.transfer import uploaded

_WORKSPACE_BYTES = 128 << 20


class _Planner:
    """A wrapper, and the plan that it holds. With `graph_rows` it is in graph mode, for that many requests."""

    def __init__(self, shape: LatentShape, workspace: Tensor, indices: Tensor, graph_rows: int | None) -> None:
        self._shape, self._indices = shape, indices
        reserved = {}
        if graph_rows is not None:
            sizes = {"qo_indptr": graph_rows + 1, "kv_indptr": graph_rows + 1, "kv_len_arr": graph_rows}
            reserved = {name: indices.new_zeros(size) for name, size in sizes.items()} | {"kv_indices": indices}
        self.wrapper = BatchMLAPagedAttentionWrapper(workspace, use_cuda_graph=bool(reserved), **reserved)
        self._planned: tuple[list[int], list[int]] | None = None
        self._uploaded = torch.cuda.Event()

    def plan(self, counts: list[int], lengths: list[int], stride: int) -> None:
        """Request i has counts[i] queries and lengths[i] keys, and its indices start at i * stride."""
        if (counts, lengths) == self._planned:
            return
        shape, dense = self._shape, self._shape.indexer is None
        self._uploaded.synchronize()  # the wrapper is about to rewrite the pinned memory of its last plan
        self.wrapper.plan(
            torch.tensor([0, *counts]).cumsum(0, dtype=torch.int32),
            torch.arange(len(counts) + 1, dtype=torch.int32) * stride,
            self._indices,
            torch.tensor(lengths, dtype=torch.int32),
            shape.heads, shape.latent_dim, shape.rope_dim, PAGE_TOKENS if dense else 1, dense, shape.scale,
            shape.dtype, shape.dtype,
        )  # fmt: skip
        self._uploaded.record()
        self._planned = counts, lengths


class FlashInferKernels(TritonKernels):
    prefills_in_graphs = False

    def __init__(self, shape: LatentShape, limits: Limits, device: torch.device, card: Card) -> None:
        super().__init__(shape, limits, device, card)
        self._workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._stride = shape.indexer.topk if shape.indexer else pages_for(limits.max_context)
        self._indices = torch.zeros(limits.max_tokens, self._stride, dtype=torch.int32, device=device)
        self._planners: dict[int | None, _Planner] = {}  # by a decode step's tokens; None serves every prefill

    def plan(self, batch: Batch) -> None:
        tokens, indexer = len(batch.positions), self.shape.indexer
        if batch.spans is None:
            counts, lengths = [1] * tokens, list(batch.lengths or (batch.positions + 1).tolist())
        elif indexer:
            lengths = [length + 1 for span in batch.spans for length in range(span.context - span.tokens, span.context)]
            counts = [1] * len(lengths)
        else:
            counts, lengths = [span.tokens for span in batch.spans], [span.context for span in batch.spans]
        padding = tokens - sum(counts)
        most = indexer.topk if indexer else self.limits.max_context
        # Padding is given one key, and its output is cleared afterwards.
        counts, lengths = counts + [1] * padding, [min(max(length, 1), most) for length in lengths] + [1] * padding
        key = tokens if batch.spans is None else None
        if key not in self._planners:
            self._planners[key] = _Planner(self.shape, self._workspace, self._indices.flatten(), key)
        self._planner = self._planners[key]
        self._planner.plan(counts, lengths, self._stride)
        if indexer is None:
            rows = [span.row for span in batch.spans or ()] + [0] * padding
            picked = uploaded(np.array(rows, np.int32), self.device) if batch.spans else batch.rows
            torch.index_select(batch.page_table, 0, picked, out=self._indices[: len(counts)])

    def attend_chosen(self, kv: Tensor, query: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
        torch.clamp(chosen, min=0, out=self._indices[: len(chosen)])
        return self.attend_all(kv.flatten(0, 1)[:, None], query, batch)

    def attend_all(self, kv: Tensor, query: Tensor, batch: Batch) -> Tensor:
        return self.run(kv, query).masked_fill_((batch.positions < 0)[:, None, None], 0)

    def run(self, kv: Tensor, query: Tensor) -> Tensor:
        """The wrapper alone, over the indices that it was last given."""
        widths = [self.shape.latent_dim, self.shape.rope_dim]
        out = query.new_empty(*query.shape[:2], self.shape.latent_dim)
        return self._planner.wrapper.run(*query.split(widths, 2), *kv.split(widths, 2), out=out)
