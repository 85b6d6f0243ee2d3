"""The controller's view of Ray's head, with an injected clock."""

import asyncio
import threading

import pytest

from muster.launcher.controller import ray_connection
from muster.launcher.controller.hosting import Joined, View
from muster.launcher.controller.machine import ThisMachine
from muster.launcher.controller.state import State
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal

TICK_S = 0.5


class Head:
    """While it is down, a call to it does not return."""

    starts_ray = False

    def __init__(self):
        self.is_up, self.is_awaited = threading.Event(), threading.Event()
        self.is_up.set()

    def connect(self, state, announce):
        return Joined("head:6379", "node1", "10.0.0.2", "node0", None)

    def look(self):
        if not self.is_up.is_set():
            self.is_awaited.set()
        assert self.is_up.wait(60)
        return View({"id": "node1"})


@pytest.mark.parametrize("bug", [StopIteration, KeyError])
def test_a_bug_in_a_look_is_not_taken_for_a_silent_head(bug):
    class Buggy(Head):
        def look(self):
            raise bug

    async def watch():
        work = Work(ThisMachine(None), lambda task: None)
        link = ray_connection.RayConnection(State(), Buggy(), work, Journal(aloud=False), lambda: None)
        await asyncio.wait_for(link.run(lambda joined: asyncio.sleep(0)), 30)

    with pytest.raises((RuntimeError, KeyError)) as caught:
        asyncio.run(watch())
    assert bug.__name__ in repr(caught.value)


def test_a_head_that_has_died_is_named_once_within_10_s_and_so_is_its_return(monkeypatch):
    monkeypatch.setattr(ray_connection, "_LOOK_S", 0.001)
    head, journal = Head(), Journal(aloud=False)

    async def watch():
        work = Work(ThisMachine(None), lambda task: None)
        link = ray_connection.RayConnection(State(has_served=True), head, work, journal, lambda: None)
        work.start(link.run(lambda joined: asyncio.sleep(0)))
        await link.ready()
        head.is_up.clear()
        assert await asyncio.to_thread(head.is_awaited.wait, 60)
        named = []
        for _ in range(int(10 / TICK_S)):
            link.tick(TICK_S)
            named.append(link.trouble)
        assert (named[0], named[-1]) == (None, "Ray's head at head:6379 does not answer")
        head.is_up.set()
        async with asyncio.timeout(60):
            while not link.is_up:
                await asyncio.sleep(0.001)
        link.tick(TICK_S)
        await work.cancel(60)

    asyncio.run(watch())
    assert [event.level for event in journal.events] == ["error", "info"]
