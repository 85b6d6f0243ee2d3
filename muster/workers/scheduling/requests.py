"""A request, as its scheduler knows it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.protocol.requests import Image, Sampling
from muster.protocol.wire import Endpoint
from muster.system.fair_queue import ADVANCE_TOKENS
from muster.workers.cache.manager import Lease
from muster.workers.cache.pool import page_key


@dataclass(eq=False, slots=True)
class Request:
    id: int
    sampling: Sampling
    prompt_length: int
    tokens: list[int]  # the prompt, then the output that is committed
    arrival: tuple[int, int]  # its priority, and its number
    unscored: int  # the first token of its prompt that a step has yet to score
    images: tuple[Image, ...]
    peers: tuple[Endpoint, ...]  # as in `Submit`
    hands_over: bool
    key: str
    weight: float
    final_length: int = field(init=False)
    billed: int = 0
    scores: bytearray = field(default_factory=bytearray)
    keys: list[bytes] = field(default_factory=list)  # of its full pages
    # Steps in flight will add from `awaited` to `reserved` tokens.
    awaited: int = 0
    reserved: int = 0
    last_step: int = -1  # the number of the latest step that samples for it
    drafts: int = 0  # that this step makes
    has_run: bool = False
    # While it runs:
    group: int = 0
    lease: Lease | None = None
    cached: int = 0  # tokens that are surely in its pages before any later step runs
    reused: int = 0  # tokens that it found cached
    decoding: bool = False  # the ranks know its last token, or will
    admission: int | None = None  # its number, once the ranks know of it
    samples: int = 0  # the steps that have sampled for it
    allowance: int | None = None  # the most that may

    def __post_init__(self) -> None:
        self.final_length = self.prompt_length + self.sampling.max_tokens

    @property
    def held(self) -> Lease:
        assert self.lease is not None
        return self.lease

    @property
    def reusable(self) -> int:
        """In pages. The last token must run, and so must the one before each that is to be scored."""
        return ((self.unscored if self.unscored < self.prompt_length else len(self.tokens)) - 1) // PAGE_TOKENS

    @property
    def expected_tokens(self) -> int:
        """That are computed for it since it was admitted, with the next few."""
        return min(len(self.tokens) + ADVANCE_TOKENS, self.final_length) - self.reused

    @property
    def wants_decode(self) -> bool:
        return self.decoding and len(self.tokens) + self.awaited < self.final_length and not self.hands_over

    @property
    def awaits_mask(self) -> bool:
        return self.allowance is not None and self.samples >= self.allowance

    def reach(self, drafts: int) -> int:
        """The most tokens that one more decode leaves in its cache."""
        return len(self.tokens) + self.reserved + drafts

    def lacking(self, drafts: int) -> int:
        """The pages that it needs for that. Nothing from its final token on has to be cached."""
        return pages_for(min(self.reach(drafts), self.final_length - 1)) - len(self.held.pages)

    def page_keys(self, pages: int, lookahead: int) -> list[bytes]:
        """At least the first `pages` keys."""
        for start in range(len(self.keys) * PAGE_TOKENS, pages * PAGE_TOKENS, PAGE_TOKENS):
            tokens = self.tokens[start : start + PAGE_TOKENS + lookahead]
            images = b""
            if self.images:
                images = b"".join(b"%d:%b" % (each.start, each.digest) for each in self.images_in(start, len(tokens)))
            self.keys.append(page_key(self.keys[-1] if self.keys else self.sampling.cache_salt, tokens, images))
        return self.keys

    def images_in(self, start: int, count: int) -> Iterator[Image]:
        return (image for image in self.images if image.start < start + count and start < image.end)
