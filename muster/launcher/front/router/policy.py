"""Which replica gets a request."""

from collections.abc import Sequence

from muster.launcher.front.messages import Load
from muster.launcher.front.router.link import Link

_REQUEST_TOKENS = 128  # what a request weighs beyond the tokens that it holds, since each step works for it


def work(link: Link, others: Load) -> int:
    """What is really there, from all fronts. How long a request may grow says little of how long it will."""
    replica = link.route.start.replica
    requests = len(link.requests) + others.requests.get(replica, 0)
    return link.tokens + others.tokens.get(replica, 0) + _REQUEST_TOKENS * requests


def least_loaded(links: Sequence[Link], others: Load) -> Link:
    return min(links, key=lambda link: work(link, others))
