"""Which replica gets a request."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from muster.front.router.holders import Held, Holders
from muster.front.router.prefixes import Prefixes, block_ends
from muster.front.router.work import Link, Prompt
from muster.protocol.fronts import Load, Placed, Start

_REQUEST_TOKENS = 128  # what a request weighs beyond the tokens that it holds, since each step works for it
# A replica that holds all of a prompt may be ahead of the idlest by this many such requests, plus this share of work.
_LEAD_REQUESTS, _LEAD_SHARE = 8, 0.25
_RECENT = 8  # requests for each replica, among which a prefix may be hot


def work(link: Link, others: Load) -> int:
    """What is really there, from all fronts. How long a request may grow says little of how long it will."""
    replica = link.route.start.replica
    requests = len(link.requests) + others.requests.get(replica, 0)
    tokens = link.tokens + others.tokens.get(replica, 0) + _REQUEST_TOKENS * requests
    return round((tokens + _REQUEST_TOKENS) * link.route.slowdown) - _REQUEST_TOKENS  # the next is slowed there too


def least_loaded(links: Sequence[Link], others: Load) -> Link:
    """Equals take turns."""
    return min(links, key=lambda link: (work(link, others), link.turn))


class PrefixPolicy:
    """Weighs what a replica need not compute against the work that it has."""

    def __init__(self, live: Collection[Start]) -> None:
        """`live` is kept up to date by the caller."""
        self._live, self._prefixes = live, Prefixes()
        self._recent: deque[int | None] = deque()  # the keys at which prompts have left what was known
        self._news: list[Placed] = []
        self.holders = Holders()

    def held(self, prompt: Prompt) -> Held:
        return self._prefixes.held(prompt.keys)

    def choose(self, prompt: Prompt, links: Sequence[Link], others: Load) -> Link:
        keys = prompt.keys
        known = self._prefixes.held(keys)
        hosted = self.holders.by_nodes(known) if self.holders.tiers else {}
        own = {link: known.get(link.route.start, 0) for link in links}
        blocks = {link: max(own[link], hosted.get(link.route.nodes, 0)) for link in links}
        works = {link: work(link, others) for link in links}
        most = max(blocks.values())
        # With more than its holders' share of the requests branching from it, a prefix is worth a copy.
        hot = most and self._recent.count(keys[most - 1]) >= _RECENT * sum(count == most for count in blocks.values())
        worth = 0 if hot else _LEAD_REQUESTS + _LEAD_SHARE * min(works.values()) / max(1, prompt.size)
        tokens = [0, *islice(block_ends(), most)]
        # A block that must first be copied from the host counts half.
        saved = {link: (tokens[own[link]] + tokens[blocks[link]]) / 2 for link in links}
        link = min(links, key=lambda link: (works[link] - worth * saved[link], -saved[link], link.turn))
        self.place(prompt, link, known)
        return link

    def place(self, prompt: Prompt, link: Link, known: Held) -> None:
        """Notes where a prompt goes. `known` is what was `held` of it."""
        self._remember(placed := Placed(link.route.start, prompt.keys), known)
        if placed.keys and placed not in self._news[-1:]:
            self._news.append(placed)

    def learn(self, placed: Placed) -> None:
        """Of another front."""
        self._remember(placed, self._prefixes.held(placed.keys))

    def forget(self) -> None:
        """When all caches have been emptied."""
        self._prefixes = Prefixes()

    def take_news(self) -> list[Placed]:
        """For the other fronts to learn."""
        news, self._news = self._news, []
        return news

    def _remember(self, placed: Placed, known: Mapping[Start, int]) -> None:
        most = max((count for start, count in known.items() if start in self._live), default=0)
        self._recent.append(placed.keys[most - 1] if most else None)
        while len(self._recent) > _RECENT * len(self._live):
            self._recent.popleft()
        self._prefixes.add(placed.start, placed.keys, self._live)
