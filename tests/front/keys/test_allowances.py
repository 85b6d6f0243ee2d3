"""A key's limits, on a clock that the test moves."""

import asyncio

import pytest

from muster.errors import RequestError
from muster.front.keys.limits import Limits
from muster.protocol.keys import Key


class Fronts:
    def __init__(self, **limits):
        self.now, self.key = 1000.0, Key(name="a", **limits)
        self.limits = [Limits(lambda: self.now) for _ in range(2)]

    def ask(self, front=0):
        """The seconds to wait, or 0."""
        try:
            asyncio.run(self.limits[front].enter(self.key))
        except RequestError as error:
            assert (error.status, error.code) == (429, "rate_limit_exceeded")
            return error.retry_after_s
        return 0

    def gossip(self):
        for limits, other in (self.limits, reversed(self.limits)):
            for spent in limits.take_news().values():
                other.learn(self.key, *spent)


def test_two_fronts_have_one_allowance_of_requests_which_fills_steadily_up_to_a_minutes_worth():
    fronts = Fronts(requests_per_minute=6)
    assert [fronts.ask() for _ in range(4)] == [0] * 4
    fronts.gossip()
    assert [fronts.ask(1) for _ in range(4)] == [0, 0, 10, 10]
    fronts.gossip()
    fronts.now += 9
    assert fronts.ask() == 1
    fronts.now += 1
    assert [fronts.ask(), fronts.ask()] == [0, 10]
    fronts.now += 3600
    assert [fronts.ask() for _ in range(7)] == [0] * 6 + [10]


def test_what_fronts_admit_before_they_hear_of_each_other_is_paid_back():
    fronts, admitted = Fronts(requests_per_minute=6), 0
    for _ in range(120):
        admitted += sum(not fronts.ask(front) for front in (0, 1) for _ in range(7))
        fronts.gossip()
        fronts.now += 5
    assert 6 * 10 <= admitted <= 6 * 11 + 2


def test_tokens_can_be_overdrawn_and_the_wait_is_as_long_as_the_debt():
    fronts = Fronts(tokens_per_minute=600)
    fronts.limits[0].spend(fronts.key, 0, 599)
    assert fronts.ask() == 0
    fronts.limits[0].spend(fronts.key, 0, 1200)
    fronts.gossip()
    assert fronts.ask(1) == 120
    fronts.now += 120
    assert fronts.ask(1) == 0


def test_a_request_waits_a_moment_for_a_place_that_another_front_frees_and_a_crowd_does_not():
    async def play():
        limits.open_elsewhere = {"a": 1}
        waiting = asyncio.create_task(limits.enter(fronts.key))
        await asyncio.sleep(0)
        with pytest.raises(RequestError, match="limit of 1 at once"):
            await limits.enter(fronts.key)
        limits.open_elsewhere = {}
        await waiting
        late = asyncio.create_task(limits.enter(fronts.key))
        await asyncio.sleep(0)
        fronts.now += 1
        with pytest.raises(RequestError, match="limit of 1 at once"):
            await late
        limits.leave(fronts.key)

    limits = (fronts := Fronts(max_concurrent=1)).limits[0]
    asyncio.run(play())
    assert not limits.open
