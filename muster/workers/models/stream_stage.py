"""A stage of a model with hyper-connections, whose residual is several streams."""

from typing import Any

import torch
from torch import Tensor

from muster.configs.geometry import CompressedAttention, Geometry
from muster.kernels.layers.interface import Normed, Weight
from muster.kernels.layers.streams import collapse, merge, weigh
from muster.topology.layers import last_mixer
from muster.workers.models.mlp import ClampedMixture
from muster.workers.models.parts import Flow
from muster.workers.models.rope import rope_table
from muster.workers.models.stage import Seen, Stage


def stage_type(geometry: Geometry) -> type[Stage]:
    return StreamStage if geometry.streams else Stage


class StreamStage(Stage):
    """Its NextN layer reads the streams themselves. With that layer, they follow each token's last hidden state."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        geometry, sizes, parts = self.geometry, self.geometry.attention, self._parts
        assert geometry.streams is not None and isinstance(sizes, CompressedAttention)
        self._sizes, self._shape = geometry.streams, (geometry.streams.count, geometry.hidden)
        self._compressed_table = rope_table(sizes.compressed_rope, sizes.rope_dim, self.limits.max_context, self.device)
        self._drafts = len(self._layers) > self._depth
        if self.is_last:
            self._mixer = parts.mixer(last_mixer(geometry, "model."))
        if self._drafts:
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
        count, hidden = self._shape
        if self.is_first:
            streams = self._embed(tokens)[:, None].expand(-1, count, -1)
        else:
            streams = self._receive(len(tokens), count * hidden, self.dtype).unflatten(1, self._shape)
        streams = self._through(slice(self._depth), streams, tokens, positions)
        if not self.is_last:
            self._send(streams.flatten(1))
            return None
        streams = streams if wanted is None else streams[wanted]
        return self._ended(streams, collapse(streams, self._mixer, self._sizes, self.geometry.norm_eps), self._norm)

    def nextn(self, following: Tensor, hidden: Tensor, positions: Tensor) -> Tensor:
        kernels, own, eps, width = self.kernels, self._nextn, self.geometry.norm_eps, self.geometry.hidden
        of_token, of_streams = map(Weight, own.join.values.chunk(2))
        embedded = kernels.normed_linear(self._embed(following), own.token_norm, eps, of_token)
        streams = kernels.normed_linear(hidden[:, width:].reshape(-1, width), own.hidden_norm, eps, of_streams)
        streams = streams.view(-1, *self._shape) + embedded[:, None]
        streams = self._through(slice(self._depth, None), streams, following, positions)
        return self._ended(streams, collapse(streams, self._nextn_mixer, self._sizes, eps), own.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden[:, : self.geometry.hidden])

    def _through(self, layers: slice, streams: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        kernels, peers, sizes, eps = self.kernels, self.peers, self._sizes, self.geometry.norm_eps
        flow = Flow(positions, self._rope_table, self._sharers, compressed_table=self._compressed_table)
        if peers.groups > 1:
            tokens, positions = peers.gather_groups(tokens.contiguous()), peers.gather_groups(positions)
        for layer in self._layers[layers]:
            assert isinstance(layer.mlp, ClampedMixture)
            mixing = weigh(streams, layer.mixers[0], sizes, eps)
            update = layer.attention(Normed(kernels.rms_norm(mixing.read, layer.attention_norm, eps)), flow)
            streams = merge(streams, peers.all_reduce(update), mixing)

            mixing = weigh(streams, layer.mixers[1], sizes, eps)
            x = kernels.rms_norm(mixing.read, layer.mlp_norm, eps)
            if peers.groups == 1:
                update = layer.mlp(Normed(x), positions, tokens)
            else:
                update = peers.scatter_groups(layer.mlp(Normed(peers.gather_groups(x)), positions, tokens))
            streams = merge(streams, peers.all_reduce(update), mixing)
        return streams

    def _ended(self, streams: Tensor, collapsed: Tensor, norm: Tensor) -> Tensor:
        hidden = self.kernels.rms_norm(collapsed, norm, self.geometry.norm_eps)
        return torch.cat([hidden, streams.flatten(1)], 1) if self._drafts else hidden
