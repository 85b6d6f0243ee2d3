"""A stage of a model with hyper-connections, whose residual is several streams."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from muster.configs.engine import EngineSettings
from muster.configs.geometry import CompressedAttention, DSpark, Geometry
from muster.kernels.layers.interface import Mixer, Residual, Weight
from muster.topology.layers import dspark_of, has_last_mixer, last_mixer
from muster.workers.models.compressed import Compressed
from muster.workers.models.parts import Flow, Parts
from muster.workers.models.rope import rope_table
from muster.workers.models.stage import Seen, Stage


def stage_type(geometry: Geometry) -> type[Stage]:
    return StreamStage if geometry.streams else Stage


class _DSpark:
    def __init__(self, parts: Parts, sizes: DSpark) -> None:
        self.sizes, weights = sizes, dspark_of(parts.geometry, sizes)
        self.join, self.mixer = parts.matrix(weights.join), parts.mixer(weights.mixer)
        self.join_norm, self.norm = parts.vector(weights.join_norm), parts.vector(weights.norm)
        self.markov_in, self.markov_out = (
            parts.matrix(each).values for each in (weights.markov_in, weights.markov_out)
        )


class StreamStage(Stage):
    """A NextN layer with mixers reads the streams themselves, so with it they follow each token's last hidden state.

    DSpark reads their means after some layers. Those follow the streams from stage to stage.
    """

    def __init__(self, *arguments: Any, engine: EngineSettings, **options: Any) -> None:
        super().__init__(*arguments, engine=engine, **options)
        geometry, sizes, parts = self.geometry, self.geometry.attention, self._parts
        assert geometry.streams is not None
        self._sizes, self._shape = geometry.streams, (geometry.streams.count, geometry.hidden)
        self._compressed_table, context = None, self.limits.max_context
        if isinstance(sizes, CompressedAttention):
            self._compressed_table = rope_table(sizes.compressed_rope, sizes.rope_dim, context, self.device)
        drafts = engine.speculative_algorithm == "nextn"
        self._targets = geometry.dspark.targets if drafts and geometry.dspark else ()
        mixes_last = self.is_last and has_last_mixer(geometry)
        self._drafts_on_streams = drafts and mixes_last and not geometry.dspark
        self._mixer = parts.mixer(last_mixer(geometry, "model.")) if mixes_last else None
        if self.is_last and drafts and geometry.dspark:
            self._dspark = _DSpark(parts, geometry.dspark)
        if self._drafts_on_streams:
            self._nextn_mixer = parts.of_layer(geometry.layers).mixer(last_mixer(geometry))
            self.hidden_width += geometry.streams.count * geometry.hidden

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        images: Seen = (),
        wanted: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> Tensor | None:
        (count, hidden), flow = self._shape, self._flow(positions)
        self._find_runs(flow, columns)
        if self.is_first:
            streams, means = self._embed(tokens)[:, None].expand(-1, count, -1), []
        else:
            earlier = sum(target < self.held_layers.start for target in self._targets)
            received = self._receive(len(tokens), (count + earlier) * hidden, self.dtype).unflatten(1, (-1, hidden))
            streams, means = received[:, :count], list(received[:, count:].unbind(1))
        residual = self._through(slice(self._depth), streams, tokens, flow, means)
        if not self.is_last:
            self._send(torch.cat([self.kernels.merge_streams(residual, self._sizes).flatten(1), *means], 1))
            return None
        if means:
            self._fill_dsparks_windows(torch.cat(means, 1), flow)
        if wanted is not None:
            residual = Residual(self.kernels.merge_streams(residual, self._sizes)[wanted])
        return self._ended(residual, self._mixer, self._norm)

    def nextn(self, following: Tensor, hidden: Tensor, positions: Tensor) -> Tensor:
        if not self._drafts_on_streams:
            return super().nextn(following, hidden, positions)
        kernels, own, eps, width = self.kernels, self._nextn, self.geometry.norm_eps, self.geometry.hidden
        of_token, of_streams = map(Weight, own.join.values.chunk(2))
        embedded = kernels.normed_linear(self._embed(following), own.token_norm, eps, of_token)
        streams = kernels.normed_linear(hidden[:, width:].reshape(-1, width), own.hidden_norm, eps, of_streams)
        streams = streams.view(-1, *self._shape) + embedded[:, None]
        residual = self._through(slice(self._depth, None), streams, following, self._flow(positions), [])
        return self._ended(residual, self._nextn_mixer, own.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden[:, : self.geometry.hidden])

    def dspark(self, rows: Tensor, starts: Tensor, last: Tensor, count: int) -> Tensor:
        """At most `count` guesses for each row, after its `last` token at `starts`. A start of -1 is padding."""
        kernels, own = self.kernels, self._dspark
        tokens = functional.pad(last[:, None], (0, own.sizes.block - 1), value=own.sizes.noise_token).flatten()
        positions = starts[:, None] + torch.arange(own.sizes.block, device=self.device)
        positions = positions.clamp(max=self.limits.max_context - 1).where(starts[:, None] >= 0, -1).flatten()
        streams = self._embed(tokens)[:, None].expand(-1, self._shape[0], -1)
        residual = self._through(slice(self._depth, None), streams, tokens, self._flow(positions.int(), rows.int()), [])
        hidden, guesses = self._ended(residual, own.mixer, own.norm), [last]
        for logits in self.logits(hidden).unflatten(0, (len(rows), -1)).unbind(1)[:count]:
            guesses.append((logits + kernels.scores(own.markov_in[guesses[-1]], own.markov_out)).argmax(1))
        return torch.stack(guesses[1:], 1)

    def _fill_dsparks_windows(self, means: Tensor, flow: Flow) -> None:
        kernels, own = self.kernels, self._dspark
        joined = kernels.rms_norm(kernels.linear(means, own.join), own.join_norm, self.geometry.norm_eps)
        for layer in self._layers[self._depth :]:
            assert isinstance(layer.attention, Compressed)
            layer.attention.remember(joined, flow)

    def _flow(self, positions: Tensor, block_rows: Tensor | None = None) -> Flow:
        table = self._compressed_table
        return Flow(positions, self._rope_table, self._sharers, compressed_table=table, block_rows=block_rows)

    def _through(self, layers: slice, streams: Tensor, tokens: Tensor, flow: Flow, means: list[Tensor]) -> Residual:
        """Adds to `means` after each of DSpark's targets."""
        kernels, peers, sizes, eps = self.kernels, self.peers, self._sizes, self.geometry.norm_eps
        positions, residual = flow.positions, Residual(streams)
        if peers.groups > 1:
            tokens, positions = peers.gather_groups(tokens.contiguous()), peers.gather_groups(positions)
        for index, layer in zip(self.held_layers[layers], self._layers[layers], strict=True):
            reader: Weight | None = layer.attention.reader
            x, residual = kernels.read_streams(residual, layer.mixers[0], sizes, layer.attention_norm, eps, reader)
            residual = residual._replace(update=peers.all_reduce(layer.attention(x, flow)))

            reader = self._mlp_reader(layer)
            x, residual = kernels.read_streams(residual, layer.mixers[1], sizes, layer.mlp_norm, eps, reader)
            residual = residual._replace(update=self._mlp(layer, x, positions, tokens))
            if index in self._targets:
                residual = Residual(kernels.merge_streams(residual, self._sizes))
                means.append(residual.streams.mean(1))
        return residual

    def _ended(self, residual: Residual, mixer: Mixer | None, norm: Tensor) -> Tensor:
        if mixer is None:
            return self.kernels.rms_norm(
                self.kernels.merge_streams(residual, self._sizes).mean(1), norm, self.geometry.norm_eps
            )
        hidden, residual = self.kernels.read_streams(residual, mixer, self._sizes, norm, self.geometry.norm_eps)
        return torch.cat([hidden.values, residual.streams.flatten(1)], 1) if self._drafts_on_streams else hidden.values
