"""Random steps for any backend, and the checks that it must pass against the reference."""

import dataclasses
import itertools

import torch

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.kernels.attention import formats
from muster.kernels.attention.interface import (
    Batch,
    GroupedShape,
    IndexerInput,
    IndexerShape,
    LatentShape,
    LayerCache,
    Limits,
    Span,
)
from muster.kernels.attention.reference import top_mask
from muster.kernels.attention.registry import open_backend

V32_INDEXER = IndexerShape(heads=64, head_dim=128, topk=2048, rope_interleaved=False)
GLM_INDEXER = IndexerShape(heads=32, head_dim=128, topk=2048, rope_interleaved=True)


def latent(heads=16, indexer=V32_INDEXER, fp8=True, topk=None, widths=None):
    indexer = dataclasses.replace(indexer, topk=topk) if topk else indexer
    return LatentShape(heads, 512, 64, 0.1352, torch.bfloat16, fp8, indexer, widths)


def grouped(heads, kv_heads, head_dim, dtype=torch.bfloat16, fp8=False):
    return GroupedShape(heads, kv_heads, head_dim, head_dim**-0.5, dtype, fp8)


def relative_error(found, wanted):
    """The worst of any one token. NaN never passes a comparison."""
    found, wanted = found.float().flatten(1), wanted.float().flatten(1)
    return ((found - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-20)).max().item()


def select(backend, cache, indexer, wanted=None):
    return backend.select(cache, *backend.prepare(cache, indexer), wanted)


def attend(backend, cache, query, latents, rope_keys, chosen):
    backend.store(cache, latents, rope_keys)
    return backend.attend(cache, query, chosen)


class Rig:
    """A backend with one layer's cache, in shuffled pages. Whatever no request owns holds NaN, page 0 included."""

    def __init__(self, backend, shape, limits: Limits):
        torch.manual_seed(0)
        self.backend, self.shape, self.limits = backend, shape, limits
        self.device = backend.buffers.positions.device
        self.indexer = getattr(shape, "indexer", None)
        self.reference = open_backend(shape, limits, self.device, "torch")
        pages = limits.max_requests * pages_for(limits.max_context)
        self.cache = backend.new_cache(pages + 1, indexed=bool(self.indexer))
        self.pages = (torch.randperm(pages, device=self.device) + 1).int().view(limits.max_requests, -1)
        if self.indexer:
            angles = 7 * self.random(limits.max_context, shape.rope_dim // 2).float()
            self.rope_table = torch.cat([angles.cos(), angles.sin()], 1)

    def random(self, *size):
        return torch.randn(size, device=self.device).to(self.shape.dtype)

    def strided(self, *size):
        return self.random(*size[:-1], size[-1] + 16)[..., 8:-8]

    def slots(self, row, start, stop):
        at = torch.arange(start, stop, device=self.device)
        return self.pages[row, at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS

    def stage(self, requests, padding=0):
        """Fills the cache with the past of each (new tokens, context), and gives the step's metadata."""
        for part in self._parts(self.cache):
            part.view(torch.uint8).fill_(0xFF)
        table = torch.zeros_like(self.pages)
        spans = tuple(Span(len(table) - 1 - i, *request) for i, request in enumerate(requests))
        positions, slots, rows = [], [], []
        for row, tokens, context in spans:
            table[row, : pages_for(context)] = self.pages[row, : pages_for(context)]
            if context > tokens:
                self._fill(self.slots(row, 0, context - tokens))
            positions += range(context - tokens, context)
            slots += self.slots(row, context - tokens, context).tolist()
            rows += [row] * tokens
        columns = positions + [-1] * padding, slots + [-1] * padding, rows + [0] * padding
        tensors = (torch.tensor(column, dtype=torch.int32, device=self.device) for column in columns)
        return Batch(*tensors, table, spans if len(positions) > len(spans) else None)

    def inputs(self, tokens):
        """The indexer's input or None, and the tensors for `attend`."""
        shape = self.shape
        if isinstance(shape, GroupedShape):
            counts = shape.heads, shape.kv_heads, shape.kv_heads
            return None, [self.strided(tokens, count, shape.head_dim) for count in counts]
        query = self.strided(tokens, shape.heads, shape.latent_dim + shape.rope_dim)
        tensors = [query, self.strided(tokens, shape.latent_dim), self.strided(tokens, shape.rope_dim)]
        if not self.indexer:
            return None, tensors
        heads, width = self.indexer.heads, self.indexer.head_dim
        projections = self.strided(tokens, heads, width), self.strided(tokens, width) + 1, self.strided(tokens, heads)
        norm = 1 + self.random(width).float() / 4, self.random(width).float() / 4
        return IndexerInput(*projections, *norm, self.rope_table), tensors

    def run(self, indexer, tensors):
        if isinstance(self.shape, GroupedShape):
            return None, self.backend.attend(self.cache, *tensors)
        chosen = select(self.backend, self.cache, indexer) if indexer else None
        return chosen, attend(self.backend, self.cache, *tensors, chosen)

    def check(self, requests, padding=0):
        """One step must cache, choose and attend as the reference does."""
        batch = self.stage(requests, padding)
        indexer, tensors = self.inputs(len(batch.positions))
        twin = LayerCache(*(part.clone() for part in self._parts(self.cache)))
        self.backend.plan(batch)
        self.reference.plan(batch)
        chosen, out = self.run(indexer, tensors)
        if indexer:
            self._check_choice(batch, chosen, select(self.reference, twin, indexer))
            written = batch.slots[batch.slots >= 0].long()
            keys = [formats.read_index_keys(cache.index, written) for cache in (self.cache, twin)]
            assert relative_error(*keys) < 0.04  # a few values may round the other way
            assert (keys[0] == keys[1]).float().mean() > 0.99
        tensors[0] = tensors[0].float()  # so that the reference does not round its output
        if isinstance(self.shape, GroupedShape):
            wanted = self.reference.attend(twin, *tensors)
        else:
            wanted = attend(self.reference, twin, *tensors, chosen)
        assert torch.equal(self.cache.kv.view(torch.uint8), twin.kv.view(torch.uint8))
        assert out.shape == wanted.shape and out.dtype == self.shape.dtype
        assert relative_error(out, wanted) < 1e-2
        assert not out[batch.positions < 0].any()

    def check_expanded(self, requests, absorbed, padding=0):
        """The backend leaves the tokens after `absorbed` to the expanded form, which equals the absorbed one."""
        batch, shape, (plain, value) = self.stage(requests, padding), self.shape, self.shape.head_widths
        indexer, (_, *keys) = self.inputs(tokens := len(batch.positions))
        query = self.strided(tokens, shape.heads, plain + shape.rope_dim)
        expand = self.random(shape.heads, plain + value, shape.latent_dim) * shape.latent_dim**-0.5
        in_latent = torch.einsum("thp,hpl->thl", query[..., :plain].float(), expand[:, :plain].float())
        whole = torch.cat([in_latent, query[..., plain:]], 2)
        self.backend.plan(batch)
        self.reference.plan(batch)
        assert self.backend.absorbed == absorbed
        chosen = select(self.backend, self.cache, indexer) if indexer else None
        first, rest = chosen.tensor_split([absorbed]) if indexer else (None, None)
        self.backend.store(self.cache, *keys)
        wanted = self.reference.attend(self.cache, whole, chosen)
        if absorbed:
            found = self.backend.attend(self.cache, whole[:absorbed].to(shape.dtype), first)
            assert relative_error(found, wanted[:absorbed]) < 1e-2
        out = query.new_full((tokens - absorbed, shape.heads, value), torch.nan)
        self.backend.attend_expanded(self.cache, query[absorbed:], expand, rest, out.flatten(1))
        assert relative_error(out, torch.einsum("thl,hvl->thv", wanted[absorbed:], expand[:, plain:].float())) < 1e-2

    def check_idle(self):
        """An attention group without work, in a step in which another prefills."""
        self.backend.plan(dataclasses.replace(self.stage([], padding=3), spans=(Span(0, 1, 1),)))
        assert not self.run(*self.inputs(3))[1].any()

    def check_shares(self, requests, edges):
        """Selecting for a range of the tokens gives those rows of the whole selection."""
        self.backend.plan(batch := self.stage(requests, padding=1))
        indexer, _ = self.inputs(len(batch.positions))
        shares = [select(self.backend, self.cache, indexer, slice(*ends)) for ends in itertools.pairwise(edges)]
        assert torch.equal(torch.cat(shares).sort(1).values, select(self.backend, self.cache, indexer).sort(1).values)

    def _check_choice(self, batch, chosen, wanted):
        assert torch.equal(chosen < 0, wanted < 0) and chosen.min() >= -1
        ordered = chosen.sort(1).values
        assert not ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any()
        place = self.pages.flatten().argsort()[(chosen // PAGE_TOKENS - 1).clamp(min=0)]
        position = place % self.pages.shape[1] * PAGE_TOKENS + chosen % PAGE_TOKENS
        seen = (place // self.pages.shape[1] == batch.rows[:, None]) & (position <= batch.positions[:, None])
        assert torch.equal(seen & (chosen >= PAGE_TOKENS), chosen >= 0)
        found = ordered.gather(1, torch.searchsorted(ordered, wanted).clamp(max=chosen.shape[1] - 1))
        missed = (found != wanted).sum(1)
        assert missed.max() <= 1 + chosen.shape[1] // 50  # scores at the boundary differ by rounding
        assert missed.float().mean() <= 0.5 + chosen.shape[1] / 400

    def _fill(self, slots):
        shape, count = self.shape, len(slots)
        if isinstance(shape, GroupedShape):
            pairs = self.random(2, count, shape.kv_heads, shape.head_dim)
            sizes = 0.2 + self.random(2, count, shape.kv_heads, 1).abs() if shape.fp8_cache else 1
            formats.write_pairs(self.cache.kv, slots, *pairs * sizes)
            return
        # Sizes vary by token and by tile, so that a scale which is put on the wrong one shows.
        sizes = torch.rand(count, 4, device=self.device).repeat_interleave(-(-shape.latent_dim // 4), 1)
        latents = self.random(count, shape.latent_dim) * (0.1 + sizes[:, : shape.latent_dim])
        formats.write_latents(self.cache.kv, slots, latents, self.random(count, shape.rope_dim))
        if self.indexer:
            self._fill_index(slots)

    def _fill_index(self, slots):
        formats.write_index_keys(self.cache.index, slots, self.random(len(slots), self.indexer.head_dim).float())

    @staticmethod
    def _parts(cache):
        return [part for part in (cache.kv, cache.index) if part is not None]


def hard_scores(length, device):
    """Rows that break approximate and bucketed top-k kernels."""
    torch.manual_seed(length)
    normal, at = torch.randn(length), torch.arange(length)
    rows = {
        "normal": normal,
        "all negative": -normal.exp(),
        "distinct, but one float16 value": 1 + torch.randperm(length) % 5000 * 2.0**-23 - 2.0**-12,
        "close, under outliers": (1 + torch.randperm(length) * 2.0**-23).where(at % 97 != 0, 1e6),
        "all equal": torch.ones(length),
        "few values": normal.round(),
        "both zeros": normal * 0,
        "rising": at.float(),
        "infinite": normal.where(at % 3 != 0, normal.sign() * torch.inf),
        "tiny": normal * 1e-36,
    }
    return torch.stack(list(rows.values())).to(device)


def check_top_k(kernels, scores, lengths, k):
    """Exactly the reference's slots, in its order. Scores past a row's length are NaN."""
    device, (tokens, width) = scores.device, scores.shape
    positions = torch.tensor(lengths, dtype=torch.int32, device=device) - 1
    visible = torch.arange(width, device=device) <= positions[:, None]
    padded = scores.new_full((tokens, pages_for(width) * PAGE_TOKENS), torch.nan)
    padded[:, :width] = scores.where(visible, torch.nan)
    table = torch.randperm(tokens * pages_for(width), device=device).int().view(tokens, -1)
    rows = torch.randperm(tokens, device=device).int()
    found = torch.full((tokens, k), -7, dtype=torch.int32, device=device)
    token, position = top_mask(scores, visible, k).nonzero(as_tuple=True)
    wanted = torch.full_like(found, -1)
    slots = table[rows[token], position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
    wanted[torch.arange(k, device=device) <= positions[:, None]] = slots.int()
    kernels.top_k(padded, Batch(positions, positions, rows, table), found)
    assert torch.equal(found, wanted), f"rows {(found != wanted).any(1).nonzero().flatten().tolist()} differ"


def check_extreme_tiles(rig, size=1.0):
    """An all-zero tile and an outlier stay finite, and within FP8's 2^-4 of the values that were given."""
    batch = rig.stage([(24, 24)])
    indexer, (query, latents, rope_keys) = rig.inputs(24)
    latents *= size
    latents[3, :128], latents[5], latents[9, 200] = 0, 0, 3000 * size
    query[..., 200] = 0  # or the outlier's rounding would decide whole softmaxes
    query /= 8 * max(size, 1)
    rig.backend.plan(batch)
    out = rig.run(indexer, [query, latents, rope_keys])[1]
    keys = torch.cat([latents, rope_keys], 1).float()
    scores = torch.einsum("qhd,kd->hqk", query.float(), keys) * rig.shape.scale
    future = torch.ones(24, 24, dtype=torch.bool, device=rig.device).triu(1)
    wanted = torch.einsum("hqk,kd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), latents.float())
    assert relative_error(out, wanted) < 2**-4
    assert relative_error(out[..., 256:], wanted[..., 256:]) < 2**-4  # the outlier does not hide the other tiles
