"""What the kernel benchmark runs: its shapes, and seeded caches and queries for them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.errors import ConfigError
from muster.kernels.attention import formats
from muster.kernels.attention.interface import Batch, IndexerShape, LatentShape, Limits, Span

LAYERS = 8  # each call of a replay has its own cache, so that none finds its keys in L2
TOPK = 2048
K = 1024


class Case(NamedTuple):
    group: str
    name: str
    contexts: tuple[int, ...]
    heads: int = 16
    index_heads: int = 64
    queries: int = 1  # of each request
    captured_for: int = 0  # the maximum context, if it is more than the longest one

    @property
    def shape(self) -> LatentShape:
        indexer = IndexerShape(self.index_heads, 128, TOPK, rope_interleaved=self.index_heads == 32)
        return LatentShape(self.heads, 512, 64, 0.135, torch.bfloat16, True, indexer)

    @property
    def limits(self) -> Limits:
        return Limits(self.queries * len(self.contexts), len(self.contexts), max(self.captured_for, *self.contexts))

    @property
    def least_bytes(self) -> int:
        """Each indexer key and each chosen latent, once."""
        return sum(132 * context + 656 * min(context, TOPK * self.queries) for context in self.contexts)


def cases() -> list[Case]:
    def uniform(group: str, shapes: list[tuple[int, int]], *heads: int) -> list[Case]:
        return [Case(group, f"{batch} x {size}k", (size * K,) * batch, *heads) for batch, size in shapes]

    six = [(1, 8), (1, 128), (8, 32), (32, 8), (32, 32), (128, 8)]
    uneven = "Decode, 16 heads, uneven work"
    return [
        *uniform("Decode, 16 heads", six),
        *uniform("Decode, 8 heads with GLM-5's indexer", six, 8, 32),
        *uniform("Decode, 128 heads", six, 128),
        *uniform("Decode, 16 heads, other shapes", [(2, 4), (5, 20), (16, 64), (48, 12), (72, 6), (200, 4)]),
        *(Case(uneven, f"{batch} x {size}k, ragged", _ragged(batch, size * K)) for batch, size in six[2:]),
        *(
            Case(uneven, f"{batch} x 8k, graph for 160k", (8 * K,) * batch, captured_for=160 * K)
            for batch in (1, 32, 128)
        ),
        *(
            Case("Prefill of 4,096 tokens", f"{heads} heads, {size}k context", (size * K,), heads, queries=4096)
            for heads in (16, 128)
            for size in (8, 32)
        ),
    ]


def matching_cases(patterns: Sequence[str]) -> list[Case]:
    """Those whose 'group: name' fits one of the shell-style patterns; all of them if there is none."""
    titled = {f"{case.group}: {case.name}": case for case in cases()}
    for pattern in patterns:
        if not any(fnmatchcase(title, pattern) for title in titled):
            raise ConfigError(f"--case {pattern!r} matches none of the cases:\n  " + "\n  ".join(titled))
    return [case for title, case in titled.items() if any(fnmatchcase(title, each) for each in patterns or ["*"])]


def _ragged(batch: int, mean: int) -> tuple[int, ...]:
    """Lengths from 0.3 to 1.7 times the mean. All stay past top-k, so the work equals the uniform case's."""
    swings = [round(0.7 * mean * (pair + 1) / (batch // 2)) for pair in range(batch // 2)]
    return tuple(mean + sign * swing for swing in swings for sign in (1, -1))


class Caches:
    """Enough random pages for any case, for each layer."""

    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        self.device = device
        self.pages = max(sum(map(pages_for, case.contexts)) for case in cases())
        tokens = self.pages * PAGE_TOKENS
        kv = torch.empty(self.pages, PAGE_TOKENS, 656, dtype=torch.uint8, device=device)
        index = kv.new_empty(self.pages, PAGE_TOKENS * 132)
        wide = self.random(self.pages, PAGE_TOKENS, 576)
        for slots in torch.arange(tokens, device=device).split(128 * K):
            formats.write_latents(kv, slots, *formats.gather(wide, slots).split([512, 64], 1))
            formats.write_index_keys(index, slots, self.random(len(slots), 128))
        self.kv, self.index, self.wide = (
            [part.roll(layer, 0) for layer in range(LAYERS)] for part in (kv, index, wide)
        )

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device=self.device)


class Step:
    """A case's metadata, over shuffled pages, and its queries."""

    def __init__(self, case: Case, caches: Caches) -> None:
        torch.manual_seed(0)
        self.case, self.caches = case, caches
        counts = [pages_for(context) for context in case.contexts]
        table = torch.zeros(len(counts), pages_for(case.limits.max_context), dtype=torch.int32)
        for row, pages in enumerate(torch.randperm(caches.pages)[: sum(counts)].split(counts)):
            table[row, : len(pages)] = pages
        positions = torch.cat([torch.arange(context - case.queries, context) for context in case.contexts])
        rows = torch.arange(len(counts)).repeat_interleave(case.queries)
        spans = tuple(Span(row, case.queries, context) for row, context in enumerate(case.contexts))
        slots = table[rows, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        positions, slots, rows, table = (part.int().to(caches.device) for part in (positions, slots, rows, table))
        self.batch = Batch(positions, slots, rows, table, spans if case.queries > 1 else None)
        self.query = caches.random(len(rows), case.heads, 576)
        self.index_query = caches.random(len(rows), case.index_heads, 128).to(formats.FP8).view(torch.uint8)
        self.gates = caches.random(len(rows), case.index_heads).float()

    def token_table(self) -> Tensor:
        """The peers' form of the page table: a slot for every position."""
        offsets = torch.arange(PAGE_TOKENS, dtype=torch.int32, device=self.caches.device)
        return (self.batch.page_table[:, :, None] * PAGE_TOKENS + offsets).flatten(1)
