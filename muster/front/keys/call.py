"""The HTTP request that a task works for."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from muster.front.router.work import Work, by_prompt
from muster.protocol.keys import NO_USAGE, OWN_KEY, Key, Usage


@dataclass(eq=False, slots=True)
class HttpCall:
    began: float = field(default_factory=time.monotonic)
    key: Key | None = None  # once its secret has been recognised
    is_anonymous: bool = False  # the deployment has no key, so it counts as having sent that
    works: list[Work] = field(default_factory=list)  # that it has opened
    counted: Usage = NO_USAGE  # in its key's usage so far
    spent: int = 0  # tokens, of its key's allowance

    def usage(self) -> Usage:
        """As its client would count."""
        works = [work for work in self.works if work.has_counts]
        prompts = by_prompt(works)
        return Usage(
            requests=min(1, len(self.works)),
            prompt_tokens=sum(work.prompt_size for work in prompts),
            cached_tokens=sum(work.cached for work in prompts),
            generated_tokens=sum(work.generated_tokens for work in works),
        )

    def tokens(self) -> int:
        """With the prompts that still wait."""
        return sum(work.prompt_size for work in by_prompt(self.works)) + sum(work.made for work in self.works)


CALL: ContextVar[HttpCall | None] = ContextVar("call", default=None)


def calling_key() -> Key:
    call = CALL.get()
    return call.key if call is not None and call.key is not None else OWN_KEY
