"""The controller's connection to Ray. Serving and restarting in place need none, so it may be down for any time."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from muster.errors import ClusterError, MusterError
from muster.launcher.controller.hosting import Announce, Hosting, Joined, View
from muster.launcher.controller.state import HOME, State
from muster.launcher.controller.work import Work
from muster.launcher.registry.journal import Journal

HEAD_SILENCE_S = 8
_LOOK_S = 1
_RETRY_S = 3
_REJOIN_S = 30  # that a new controller may take to reach Ray before anything is said of it


class RayConnection:
    def __init__(self, state: State, hosting: Hosting, work: Work, journal: Journal, wake: Callable[[], None]) -> None:
        self._state, self._hosting, self._work, self._journal, self._wake = state, hosting, work, journal, wake
        self._connected, self._looking = asyncio.Event(), asyncio.Lock()
        self._refusal: MusterError | None = None  # of the latest try to connect
        self.view = View({})
        self.joined: Joined | None = None
        self.silence_s = 0.0
        self._told = False

    @property
    def is_up(self) -> bool:
        return self._connected.is_set() and self.trouble is None

    @property
    def is_joining(self) -> bool:
        return not self._connected.is_set() and self.trouble is None

    @property
    def is_lost(self) -> bool:
        """It was up, and is not now."""
        return self._connected.is_set() and self.trouble is not None

    @property
    def may_grow(self) -> bool:
        return not self._hosting.starts_ray

    @property
    def trouble(self) -> str | None:
        head = f"Ray's head{f' at {self._state.head}' if self._state.head else ''}"
        if self._connected.is_set():
            return f"{head} does not answer" if self.silence_s > HEAD_SILENCE_S else None
        if self._state.has_served and (self._refusal or self.silence_s > _REJOIN_S):
            return f"{head} does not answer" + (f" ({self._refusal})" if self._refusal else "")
        return None

    async def run(self, on_joined: Callable[[Joined | None], Awaitable[None]]) -> None:
        """Raises MusterError if a deployment that has never served, and is not queued, cannot connect."""
        state = self._state
        while True:
            try:
                self.joined = await self._work.call(self._hosting.connect, state, self.announcer())
                break
            except MusterError as error:
                if not (state.has_served or state.waits_for) or self._hosting.starts_ray:
                    raise
                self._refusal = error
                await asyncio.sleep(_RETRY_S)
        if self.joined is not None:
            state.head = self.joined.head
            if state.controller_at == HOME:
                state.home_node, state.home_host = self.joined.own_node, self.joined.own_host
        while True:
            with contextlib.suppress(ClusterError):
                await on_joined(self.joined)
                break
            await asyncio.sleep(_RETRY_S)
        while True:
            with contextlib.suppress(ClusterError):
                await self._look()
                if self.view.is_autoscaled:
                    nodes = {key or state.home_node or "" for key in (*state.agents, state.controller_at)}
                    await self._work.call(self._hosting.occupy, nodes)
            await asyncio.sleep(_LOOK_S)

    async def mark(self, node: str, *, drained: bool) -> None:
        """Tries until the head has answered. The view has the mark afterwards."""
        while True:
            with contextlib.suppress(ClusterError):
                await self.ready()
                await self._look()
                await self._work.call(self._hosting.mark, node, drained=drained)
                return await self._look()
            await asyncio.sleep(_LOOK_S)

    async def _look(self) -> None:
        state = self._state
        async with self._looking:  # or an older view might come last
            view = await self._work.call(self._hosting.look)
            if view.head_id != state.head_id and state.drained:
                for node in state.drained:
                    await self._work.call(self._hosting.mark, node, drained=True)
                view = await self._work.call(self._hosting.look)
        if view != self.view:
            self.view, state.names, state.head_id, state.drained = view, view.nodes, view.head_id, sorted(view.marked)
            self._wake()
        self.silence_s = 0.0
        self._connected.set()

    def tick(self, elapsed_s: float) -> None:
        self.silence_s += elapsed_s
        if (trouble := self.trouble) and not self._told:
            self._journal.note(
                f"{trouble}. Replicas serve on and are restarted in place, but none can be moved", "error"
            )
        elif self._told and not trouble:
            self._journal.note("Ray's head answers again")
        self._told = trouble is not None

    async def ready(self) -> None:
        """Raises ClusterError while the head is down."""
        while not self.is_up:
            if trouble := self.trouble:
                raise ClusterError(trouble)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_S):  # Python 3.11's `wait_for` can swallow a cancellation
                    await self._connected.wait()

    def announcer(self) -> Announce:
        """For another thread."""
        loop = asyncio.get_running_loop()

        def announce(activity: str) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(self._journal.announce, activity)

        return announce
