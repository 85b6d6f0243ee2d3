"""Puts a backend of compressed attention beside the reference, stage by stage. What is not cached holds NaN."""

from types import SimpleNamespace

import torch

from muster.configs.engine import PAGE_TOKENS, entries_in_a_page, pages_for
from muster.configs.geometry import Rope
from muster.kernels.attention import formats
from muster.kernels.attention.compressed import CompressedBackend, Compressor, Far
from muster.kernels.attention.interface import Batch, CompressedShape, IndexerShape, Span
from muster.workers.models.rope import rope_table

SPARE_ROWS = 2  # of a ring


def compressed(heads, fp8, width=512, rope_dim=64, window=128, index=(64, 128, 512)):
    return CompressedShape(heads, width, rope_dim, window, 1e-6, torch.bfloat16, fp8, IndexerShape(*index, True, 4))


def assert_near(got, wanted, limit):
    """Each vector for itself."""
    gaps, sizes = (got.float() - wanted.float()).norm(dim=-1), wanted.float().norm(dim=-1)
    assert (gaps <= limit * sizes).all(), f"off by {(gaps / sizes.clamp(min=1e-9)).max()}"


class CompressedRig:
    def __init__(self, backend):
        self.backend, self.shape, self.device = backend, backend.shape, backend.device
        self.reference = CompressedBackend(backend.shape, backend.limits, backend.device)
        self.table = rope_table(Rope(theta=1e4), self.shape.rope_dim, backend.limits.max_context, self.device)
        torch.manual_seed(0)

    def noise(self, *shape):
        return torch.randn(shape, device=self.device)

    def dirty(self, shape, dtype):
        array = torch.empty(shape, dtype=dtype, device=self.device)
        array.view(torch.uint8).fill_(255)
        return array

    def entries(self, count):
        values = self.noise(count + 1, self.shape.width) * self.noise(count + 1, 1).mul(0.5).exp()
        return formats.packed_entries(values, self.shape)[:count]

    def window(self, cached):
        """`cached` has the number of each row's tokens."""
        ring = self.backend.new_entries(self.backend.limits.max_requests, self.shape.window + SPARE_ROWS, self.dirty)
        for row, count in cached.items():
            ring[row, :count] = self.entries(len(ring[row, :count]))
        return ring

    def step(self, requests, padding, ratio):
        """`requests` has the new tokens and the context of each."""
        shape, limits, sizes = self.shape, self.backend.limits, self.shape.indexer
        spans = tuple(Span(limits.max_requests - 1 - place, *each) for place, each in enumerate(requests))
        counts = [pages_for(span.context) for span in spans]
        table = torch.zeros(limits.max_requests, pages_for(limits.max_context), dtype=torch.int32)
        for span, pages in zip(spans, (1 + torch.randperm(sum(counts))).split(counts), strict=True):
            table[span.row, : len(pages)] = pages
        tokens = [(span.row, at) for span in spans for at in range(span.context - span.tokens, span.context)]
        rows, positions = torch.tensor(tokens + [(0, -1)] * padding).T
        slots = (table[rows, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS).where(
            positions >= 0, -1
        )
        given = [each.int().contiguous().to(self.device) for each in (positions, slots, rows, table)]
        batch = Batch(*given, spans if any(span.tokens > 1 for span in spans) else None)

        cached, compressors, page_keys = (
            {span.row: span.context - span.tokens for span in spans},
            [],
            entries_in_a_page(ratio),
        )
        for width, is_index in ((shape.width, False), (sizes.head_dim, True))[: 2 if ratio == 4 else 1]:
            overlap = 2 if ratio == 4 else 1
            ring = self.dirty((limits.max_requests, overlap * ratio + SPARE_ROWS, 2 * overlap * width), torch.float32)
            if is_index:
                entries = self.backend.new_index(1 + sum(counts), self.dirty)
            else:
                entries = self.backend.new_entries(1 + sum(counts), page_keys, self.dirty)
            for row, count in cached.items():
                ring[row, :count].normal_()
                if count < ratio:
                    continue
                last = torch.arange(count // ratio, device=self.device) * ratio + ratio - 1
                places = batch.page_table[row, last // PAGE_TOKENS].long() * page_keys + last % PAGE_TOKENS // ratio
                if is_index:
                    formats.write_index_keys(entries, places, self.noise(len(last), width), page_keys)
                else:
                    entries.flatten(0, 1)[places] = self.entries(len(last))
            compressors.append(
                Compressor(self.noise(ratio, overlap * width), 1 + self.noise(width) / 4, ring, entries, is_index)
            )
        widths = [each.open.shape[2] for each in compressors] + [sizes.heads]
        *projected, gates = self.noise(len(rows), sum(widths)).split(widths, 1)
        widths = [shape.heads * shape.width, shape.width, sizes.heads * sizes.head_dim]
        query, own, index_query = (3 * self.noise(len(rows), sum(widths))).to(shape.dtype).split(widths, 1)
        return SimpleNamespace(
            batch=batch, ratio=ratio, ring=self.window(cached), compressors=compressors, projected=projected,
            gates=gates, query=query.unflatten(1, (shape.heads, -1)), own=own, norm=2 + self.noise(shape.width) / 4,
            index_query=index_query.unflatten(1, (sizes.heads, -1)), sinks=3 * self.noise(shape.heads),
        )  # fmt: skip

    def run(self, backend, step, lead=None):
        """On copies of the caches. With a `lead`, each stage takes that one's results of the stages before it."""
        backend.plan(step.batch)
        compressors = [each._replace(open=each.open.clone(), entries=each.entries.clone()) for each in step.compressors]
        made = SimpleNamespace(ring=step.ring.clone(), compressors=compressors, chosen=None)
        made.own, lead = backend.own_keys(step.own, step.norm, step.batch.positions, self.table), lead or made
        for compressor, projected in zip(compressors, step.projected, strict=True):
            backend.compress(compressor, projected, self.table)
        if step.ratio == 4:
            prepared = backend.prepare(step.index_query, step.gates, self.table)
            made.chosen = backend.select(lead.compressors[1].entries, *prepared)
        far = Far(lead.compressors[0].entries, step.ratio, lead.chosen)
        given = step.ring, lead.own, step.query, step.sinks, self.table
        made.mixed = torch.stack([backend.attend(*given, far), backend.attend(*given, None)])
        backend.remember([made.ring, *(each.open for each in compressors)], [lead.own, *step.projected])
        return made

    def check(self, requests, padding=0, ratios=(4, 128)):
        for ratio in ratios:
            step = self.step(requests, padding, ratio)
            got = self.run(self.backend, step)
            wanted = self.run(self.reference, step, got)
            for ours, theirs in zip(*map(self._cached, (got, wanted)), strict=True):
                assert torch.equal(ours.isnan(), theirs.isnan())
                assert_near(ours.nan_to_num(), theirs.nan_to_num(), 0.03)  # a few channels may round the other way
            assert_near(got.mixed, wanted.mixed, 0.06)  # rounding the queries alone moves the worst by up to 0.04
            if ratio == 4:
                assert torch.equal(got.chosen < 0, wanted.chosen < 0)
                agreed = [torch.isin(*pair).float().mean() for pair in zip(got.chosen, wanted.chosen, strict=True)]
                assert min(agreed) > 0.94

    def check_block(self, starts, block):
        shape, starts = self.shape, torch.tensor(starts, dtype=torch.int32, device=self.device)[:, None]
        rows = torch.arange(len(starts), dtype=torch.int32, device=self.device).flip(0)
        ring = self.window(dict(zip(rows.tolist(), starts.clamp(min=0).flatten().tolist(), strict=True)))
        positions = (starts + torch.arange(block, device=self.device)).where(starts >= 0, -1).flatten().int()
        query = self.noise(len(positions), shape.heads, shape.width).to(shape.dtype)
        given = ring, self.entries(len(positions)), query, self.noise(shape.heads), self.table, rows, positions
        assert_near(self.backend.attend_block(*given), self.reference.attend_block(*given), 0.04)

    def _cached(self, made):
        first, *indexer = made.compressors
        yield from (formats.unpacked_entries(each, self.shape) for each in (made.own, made.ring, first.entries))
        yield from (each.open for each in made.compressors)
        for each in indexer:
            yield formats.read_index_keys(each.entries, torch.arange(16 * len(each.entries), device=self.device), 16)
