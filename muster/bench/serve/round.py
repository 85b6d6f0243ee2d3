"""Sending one level's requests: so many at once, or at a rate whatever the server makes of them."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from muster.bench.serve.client import Client, TimedOut
from muster.bench.serve.report import MOST_OPEN, Pace
from muster.bench.serve.requests import Conversation, Form, Text
from muster.bench.serve.stream import Reply, RequestFailed


class Round:
    """A conversation that has had its reply waits for its next turn at a random place among the others."""

    def __init__(
        self,
        client: Client,
        form: Form,
        conversations: Sequence[Conversation],
        dice: random.Random,
        advance: Callable[[], None],
    ) -> None:
        self._client, self._form, self._dice, self._advance = client, form, dice, advance
        self._waiting = deque(conversations)
        self._owed = self._open = 0  # requests whose time has come and that are not sent yet; and those that are
        self._stalled_at: int | None = None  # how many had been answered when the last that timed out began
        self._given_up = False
        self.replies: list[Reply] = []
        self.failures: list[str] = []
        self.most_open = self.late = self.short = 0  # the last are replies that ended early
        self.duration_s = self.busy_s = 0.0  # the second is this process's

    async def run(self, pace: Pace) -> None:
        began, cpu_began = time.perf_counter(), time.thread_time()
        await self._load(pace)
        self.duration_s, self.busy_s = time.perf_counter() - began, time.thread_time() - cpu_began

    async def _load(self, pace: Pace) -> None:
        requests = sum(len(conversation.prompts) for conversation in self._waiting)
        gaps_s = [self._dice.expovariate(pace.rate) for _ in range(requests - 1)] if pace.rate else []
        async with asyncio.TaskGroup() as users:
            self._owed = min(1, requests) if pace.rate else requests
            for _ in range(pace.concurrency or 1):
                users.create_task(self._use())
            due = time.perf_counter()
            for gap_s in gaps_s:
                await asyncio.sleep((due := due + gap_s) - time.perf_counter())
                if self._given_up:
                    break
                self._owed += 1
                if self._waiting and self._open < MOST_OPEN:
                    users.create_task(self._use())
                else:
                    self.late += 1

    async def _use(self) -> None:
        while self._owed and self._waiting and not self._given_up:
            conversation = self._waiting.popleft()
            self._owed, self._open = self._owed - 1, self._open + 1
            self.most_open = max(self.most_open, self._open)
            await self._take_turn(conversation)
            self._open -= 1
            if conversation.prompts:
                self._waiting.insert(self._dice.randint(0, len(self._waiting)), conversation)
            self._advance()

    async def _take_turn(self, conversation: Conversation) -> None:
        """One that fails leaves no trace in its conversation."""
        form, messages = self._form, [*conversation.messages, conversation.prompts.pop(0)]
        if reply := await self._send(form, messages):
            conversation.messages = [*messages, reply.token_ids if form.as_ids else reply.text]

    async def _send(self, form: Form, messages: list[Text]) -> Reply | None:
        answered, stalled_at = len(self.replies), self._stalled_at
        try:
            reply = await self._client.stream(form.body(messages), form.new_tokens)
        except RequestFailed as failure:
            self.failures.append(str(failure))
            if isinstance(failure, TimedOut):
                self._given_up |= stalled_at == len(self.replies)  # each of the rest would wait as long
                self._stalled_at = answered
            return None
        self.short += reply.tokens < form.new_tokens
        known = sum(map(len, messages)) if form.as_ids else None
        self.replies.append(replace(reply, prompt_tokens=reply.prompt_tokens or known, text="", token_ids=[]))
        return reply
