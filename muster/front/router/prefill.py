"""Which requests go to a prefill replica first. It makes their first token and returns them, and another goes on."""

from collections.abc import Sequence
from itertools import islice

from muster.front.router.holders import Held, Holders
from muster.front.router.prefixes import block_ends
from muster.front.router.work import Link, Work

_LONG_TOKENS = 2048
_LONG_SHARE = 0.25  # of the longest request, where that is less


def decoding(links: list[Link]) -> list[Link]:
    """With no other replica, those for prefill do both."""
    return [link for link in links if not link.route.prefills] or links


def prefilling(work: Work, links: Sequence[Link], held: Held, holders: Holders) -> list[Link]:
    """Those of a model's links that should compute its prompt. A short or mostly cached one stays with the others."""
    able = [
        link
        for link in links
        if link.route.prefills
        and not link.route.leaving
        and len(link.requests) < link.route.width
        and work.prompt.size < link.route.max_request_tokens
        and holders.has_tiers(link.route.start)
    ]
    if not able or work.made or work.suspect or all(link.route.prefills for link in links):
        return []
    routes = [holders.routes[start] for start in held if holders.has_tiers(start)]
    blocks = max((held[each.start] for each in routes if each.model == work.model and not each.prefills), default=0)
    # Blocks grow with a prompt, so most of the first that differs may well be cached.
    uncached = work.prompt.size - (next(islice(block_ends(), blocks, None)) if blocks else 0)
    least = min(_LONG_TOKENS, _LONG_SHARE * able[0].route.max_request_tokens)
    return able if uncached >= max(least, work.prompt.size / 2) else []
