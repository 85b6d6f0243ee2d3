"""One rank's part of a decoder: its shard of a run of layers, and the embedding or the head at either end."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from muster.configs.engine import EngineSettings
from muster.configs.geometry import INDEXED_RATIO, CompressedAttention, Geometry, GroupedAttention, LatentAttention
from muster.errors import ModelError
from muster.kernels.attention.compressed import CompressedBackend
from muster.kernels.attention.interface import (
    Allocate,
    Backend,
    Batch,
    CompressedShape,
    GroupedShape,
    IndexerShape,
    LatentShape,
    Limits,
)
from muster.kernels.attention.registry import open_backend
from muster.kernels.layers.interface import LayerKernels, Normed, Runs, Weight
from muster.topology.caches import Kind, bytes_of, kept_by_layer, state_rows
from muster.topology.layers import (
    CompressedWeights,
    DeltaWeights,
    GroupedWeights,
    Layer,
    MixtureWeights,
    NextNWeights,
    cut,
    draft_layers_of,
    layers_of,
    nextn_of,
)
from muster.topology.shards import shard
from muster.workers.distributed.collectives import Communicator
from muster.workers.models.attention import Delta, GroupedQuery, Latent
from muster.workers.models.compressed import Compressed
from muster.workers.models.graph_breaks import outside_graph
from muster.workers.models.mlp import Dense, Mixture
from muster.workers.models.parts import Flow, Parts
from muster.workers.models.pooled import PooledLatent
from muster.workers.models.rope import rope_table
from muster.workers.models.tower import Tower
from muster.workers.models.trials import Trials
from muster.workers.weights.loader import Loader

Seen = Sequence[tuple[slice, Tensor | None]]  # images' places in a step, with their states on the rank with the tower

_SHARED_FROM = 2  # contexts, in units of top-k. Below that, scores cost less than gathering the selections.


class _Layer:
    attention: GroupedQuery | Latent | Compressed | Delta
    mlp: Dense | Mixture

    def __init__(self, parts: Parts, weights: Layer, backend: Any, limits: Limits, drafts: int) -> None:
        attention, mlp = weights.attention, weights.mlp
        if isinstance(attention, DeltaWeights):
            self.attention = Delta(parts, attention, limits.max_requests, drafts)
        elif isinstance(attention, GroupedWeights):
            self.attention = GroupedQuery(parts, attention, backend)
        elif isinstance(attention, CompressedWeights):
            self.attention = Compressed(parts, attention, backend)
        elif attention.pooled:
            self.attention = PooledLatent(parts, attention, backend, limits.max_requests)
        else:
            self.attention = Latent(parts, attention, backend)
        self.attention_norm, self.mlp_norm = parts.vector(weights.attention_norm), parts.vector(weights.mlp_norm)
        if isinstance(mlp, MixtureWeights):
            self.mlp = Mixture(parts, mlp)
        else:
            self.mlp = Dense(parts, mlp)
        self.mixers = [parts.mixer(each) for each in weights.mixers]


class _NextN:
    def __init__(self, parts: Parts, weights: NextNWeights) -> None:
        try:
            self.token_norm = parts.vector(weights.token_norm)
        except ModelError as error:
            raise ModelError(
                f"--speculative-algorithm nextn needs a NextN layer, and ngram does not: {error}"
            ) from None
        self.hidden_norm, self.norm = parts.vector(weights.hidden_norm), parts.vector(weights.norm)
        self.join = parts.matrix(weights.join)


class Stage:
    """Its weights are its loader's to fill. Every rank of the replica must make the same calls in the same order."""

    def __init__(
        self,
        geometry: Geometry,
        layers: range,
        loader: Loader,
        kernels: LayerKernels,
        peers: Communicator,
        *,
        limits: Limits,
        engine: EngineSettings,
        fp8_cache: bool,
        backends: tuple[str, ...] | None = None,
    ) -> None:
        self.geometry, self.limits, self.device = geometry, limits, loader.device
        self.kernels, self.peers = kernels, peers
        self.is_first, self.is_last = layers.start == 0, layers.stop == geometry.layers
        self.dtype = loader.dtype
        self.hidden_width = geometry.hidden  # of what the last stage returns for a token
        self._slices_sends = not engine.disable_sliced_sends and peers.group_size > 1
        self._shares_indexer = not engine.disable_shared_indexer and peers.group_size > 1
        self._prompt_context = 0  # the furthest that a prefill of the planned step reaches
        self._vocabs = [shard(geometry, peers.mesh, tp_rank).vocab for tp_rank in range(peers.group_size)]
        self._takes_selection, self._passes_selection = (_shares(geometry, i) for i in (layers.start, layers.stop))

        nextn = engine.speculative_algorithm == "nextn"
        drafts = self.is_last and nextn
        own, firsts = shard(geometry, peers.mesh, peers.tp_rank), (peers.group_rank == 0, peers.tp_rank == 0)
        parts, declared = Parts(geometry, own, loader, kernels, *firsts), layers_of(geometry, own)
        self._parts = parts
        self.backend = _open_backend(parts, limits, engine, fp8_cache, backends)  # what cannot run fails first
        if drafts:
            declared += draft_layers_of(geometry, own)
        if drafts and not geometry.dspark:  # as does a checkpoint without the layer
            self._nextn = _NextN(parts.of_layer(geometry.layers), nextn_of(geometry))
        held = range(layers.start, len(declared) if drafts else layers.stop)
        self._layers = [
            _Layer(parts.of_layer(index), declared[index], self.backend, limits, engine.drafts) for index in held
        ]
        self._depth = len(layers)  # draft layers follow these
        self.held_layers = held
        self.declared_cache = kept_by_layer(geometry, own, self.dtype.itemsize, fp8_cache, nextn)  # of the whole model
        self.page_bytes = sum(bytes_of("pages", self.declared_cache[index]) for index in held)
        rows = state_rows(geometry, limits.max_requests, engine.drafts)
        self.state_bytes = rows * sum(bytes_of("state", self.declared_cache[index]) for index in held)
        tries = geometry.delta and self.state_bytes and engine.drafts
        self._trials = Trials(limits.max_requests, engine.drafts, self.device) if tries else None
        sizes = geometry.attention
        turns = not isinstance(sizes, LatentAttention) or sizes.has_rope
        self._rope_table = rope_table(geometry.rope, sizes.rope_dim, limits.max_context if turns else 0, self.device)
        self.tower = Tower(parts, geometry.vision) if geometry.vision and own.sees and self.is_first else None

        @functools.cache
        def by_token(module: str) -> Tensor:
            return loader.plain(cut(module, geometry.vocab, geometry.hidden, rows=parts.shard.vocab))

        embedding, head = loader.token_modules
        if self.is_first or drafts:
            self._embedding = by_token(embedding)
        if self.is_last:
            self._norm = loader.vector("model.norm.weight", geometry.hidden, geometry.logit_scale)
            self._head = by_token(head)

    def allocate_cache(self, pages: int, allocate: Allocate | None = None) -> None:
        """Takes `page_bytes` for each page, and `state_bytes`."""
        for layer in self._layers:
            layer.attention.allocate(pages, allocate)

    def kept(self, kind: Kind) -> list[Tensor]:
        """Its layers' arrays of one kind, in the order of their declarations."""
        return [
            array
            for index, layer in zip(self.held_layers, self._layers, strict=True)
            for declared, array in zip(self.declared_cache[index], layer.attention.kept(), strict=True)
            if declared.kind == kind
        ]

    def plan(self, batch: Batch) -> None:
        self.backend.plan(batch)
        self._prompt_context = max((span.context for span in batch.spans or () if span.tokens > 1), default=0)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        images: Seen = (),
        wanted: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> Tensor | None:
        """Runs the batch that was planned. Hidden states go on to the next stage; the last returns them.

        A last stage without attention groups may be told which tokens are `wanted`. Its last MLP takes only those.
        With drafts it needs `columns`, as in `Entries`.
        """
        flow, indexer = Flow(positions, self._rope_table, self._sharers), self.geometry.indexer
        self._find_runs(flow, columns)
        if self.is_first:
            hidden = self._embed(tokens, images)
        else:
            hidden = self._receive(len(tokens), self.geometry.hidden, self.dtype)
        if self._takes_selection:
            assert indexer is not None
            received = self._receive(len(tokens), indexer.topk, torch.int32)
            outside_graph(flow.keep_chosen, received, place=received)

        hidden, update = self._run(self._layers[: self._depth], hidden, flow, wanted)
        if self.is_last:
            return self.kernels.add_rms_norm(hidden, update, self._norm, self.geometry.norm_eps).values
        self._send(hidden.add_(update))
        if self._passes_selection:
            assert indexer is not None
            place = hidden.new_empty(len(tokens), indexer.topk, dtype=torch.int32)
            self._send(outside_graph(flow.kept_chosen, place=place))
        return None

    def nextn(self, following: Tensor, hidden: Tensor, positions: Tensor) -> Tensor:
        """From hidden states and the token after each, the NextN layer's states, which predict the token after that."""
        kernels, own, eps = self.kernels, self._nextn, self.geometry.norm_eps
        embedded = kernels.rms_norm(self._embed(following), own.token_norm, eps)
        hidden = kernels.linear(torch.cat([embedded, kernels.rms_norm(hidden, own.hidden_norm, eps)], 1), own.join)
        hidden, update = self._run(
            self._layers[self._depth :], hidden, Flow(positions, self._rope_table, self._sharers)
        )
        return kernels.add_rms_norm(hidden, update, own.norm, eps).values

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [tokens, vocab], on the last stage. Only the ranks of one attention group take part."""
        own = self.kernels.scores(hidden, self._head)
        if self.peers.group_size == 1:
            return own
        widest = max(map(len, self._vocabs))
        gathered = self.peers.all_gather(functional.pad(own, (0, widest - own.shape[1])))
        return torch.cat([part[:, : len(vocab)] for part, vocab in zip(gathered, self._vocabs, strict=True)], 1)

    def _find_runs(self, flow: Flow, columns: Tensor | None) -> None:
        """For linear attention, if the stage has any."""
        rows = self.backend.buffers.rows[: len(flow.positions)]
        if self._trials:
            assert columns is not None
            flow.runs, flow.trial = self._trials.plan(flow.positions, rows, columns)
        elif self.geometry.delta and self.state_bytes:
            flow.runs = Runs.of(flow.positions, rows, self.limits.max_requests)

    def _run(
        self, layers: list[_Layer], hidden: Tensor, flow: Flow, wanted: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The hidden states with all of the layers' updates but the last, and that one."""
        kernels, peers, eps = self.kernels, self.peers, self.geometry.norm_eps
        positions, update = peers.gather_groups(flow.positions) if peers.groups > 1 else flow.positions, None
        for layer in layers:
            x = kernels.add_rms_norm(hidden, update, layer.attention_norm, eps, layer.attention.reader)
            update = peers.all_reduce(layer.attention(x, flow))
            if wanted is not None and layer is layers[-1]:
                hidden, update, positions = hidden[wanted], update[wanted], positions[wanted]
            x = kernels.add_rms_norm(hidden, update, layer.mlp_norm, eps, self._mlp_reader(layer))
            update = self._mlp(layer, x, positions)
        assert update is not None
        return hidden, update

    def _mlp_reader(self, layer: _Layer) -> Weight | None:
        """With attention groups, the MLP reads what they have gathered, not the norm's own output."""
        return layer.mlp.reader if self.peers.groups == 1 else None

    def _mlp(self, layer: _Layer, x: Normed, positions: Tensor, tokens: Tensor | None = None) -> Tensor:
        """An MLP is spread over the stage, so here alone do the groups' rows meet. An all-to-all would go here."""
        peers = self.peers
        if peers.groups == 1:
            return peers.all_reduce(layer.mlp(x, positions, tokens))
        gathered = Normed(peers.gather_groups(x.values))
        return peers.all_reduce(peers.scatter_groups(layer.mlp(gathered, positions, tokens)))

    def _sharers(self) -> Communicator | None:
        is_long = 0 < _SHARED_FROM * self.geometry.selected_tokens < self._prompt_context
        return self.peers if self._shares_indexer and is_long else None

    def _slices(self, rows: int) -> bool:
        return self._slices_sends and rows >= self.peers.group_size

    def _send(self, matrix: Tensor) -> None:
        own = matrix[self.peers.own_rows(len(matrix))] if self._slices(len(matrix)) else matrix
        if len(own):
            self.peers.send_on(own)

    def _receive(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        sliced = self._slices(rows)
        own = len(range(rows)[self.peers.own_rows(rows)]) if sliced else rows
        matrix = torch.empty(own, width, dtype=dtype, device=self.device)
        if own:
            self.peers.receive(matrix)
        return self.peers.join_rows(matrix, rows) if sliced else matrix

    def _embed(self, tokens: Tensor, images: Seen = ()) -> Tensor:
        if self.peers.group_size == 1:
            rows = self._embedding.index_select(0, tokens)
        else:
            wanted = tokens - self._vocabs[self.peers.group_rank].start
            held = wanted.clamp(0, len(self._embedding) - 1)
            rows = self._embedding.index_select(0, held) * (held == wanted)[:, None]
        for places, states in images:
            rows[places] = 0 if states is None else states
        rows = self.peers.all_reduce(rows)
        return rows if (scale := self.geometry.embedding_scale) == 1 else rows * scale


def _shares(geometry: Geometry, layer: int) -> bool:
    """Whether `layer` exists and reuses an earlier layer's selection."""
    return geometry.indexer is not None and layer < geometry.layers and not geometry.indexer.full_layers[layer]


def _open_backend(
    parts: Parts, limits: Limits, engine: EngineSettings, fp8_cache: bool, planned: tuple[str, ...] | None
) -> Backend | CompressedBackend:
    sizes, heads, dtype = parts.geometry.attention, len(parts.shard.heads), parts.loader.dtype
    names = engine.attention_backend, engine.prefill_attention_backend, engine.decode_attention_backend
    if isinstance(sizes, CompressedAttention):
        selects = IndexerShape(sizes.index_heads, sizes.index_dim, sizes.topk, True, INDEXED_RATIO)
        given_sizes = sizes.head_dim, sizes.rope_dim, sizes.window, parts.geometry.norm_eps
        compressed = CompressedShape(heads, *given_sizes, dtype, fp8_cache, selects)
        return open_backend(compressed, limits, parts.loader.device, *names, planned)
    if isinstance(sizes, GroupedAttention):
        scale = sizes.scale or sizes.head_dim**-0.5
        grouped = GroupedShape(heads, len(parts.shard.kv_heads), sizes.head_dim, scale, dtype, fp8_cache)
        return open_backend(grouped, limits, parts.loader.device, *names, planned)
    indexer, rope_dim = None, sizes.cached_rope_dim
    if given := parts.geometry.indexer:
        indexer = IndexerShape(given.heads, given.head_dim, given.picks, given.rope_interleaved, given.pool)
    widths = (sizes.nope_dim, sizes.v_dim) if sizes.rope_dim else None
    latent = LatentShape(heads, sizes.kv_lora_rank, rope_dim, sizes.scale, dtype, fp8_cache, indexer, widths)
    return open_backend(latent, limits, parts.loader.device, *names, planned)
