"""Continuous batching with chunked prefill, a prefix cache and preemption.

Keys take turns by weight. One key's requests are served strictly by age, and one with a lower `priority` counts as
older. An older request takes pages from younger ones of its attention group when there are no others. Each request fits
in a group's cache alone, so the oldest can always go on and nobody starves.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec.structs import replace

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.protocol.requests import Admitted, Image, Refused, Sampling, Submit, Token
from muster.system.fair_queue import ADVANCE_TOKENS, FairQueue
from muster.workers.scheduling.pacing import LEAST_CHUNK, ChunkLimit, DraftCount
from muster.workers.scheduling.pages import PagePool, page_key
from muster.workers.scheduling.steps import (
    Admission,
    Allowance,
    Chunk,
    Outcome,
    Part,
    Run,
    Step,
    has_penalty,
    has_processor,
)

_REPLY_TOKENS = 256  # what a running request is taken to have ahead of it, when groups are compared
_ARRIVAL = attrgetter("arrival")


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """`kv_tokens`, `requests` and `step_tokens` are those of each attention group."""

    kv_tokens: int
    context: int
    requests: int  # running at once
    step_tokens: int
    vocab: int
    stages: int = 1
    groups: int = 1
    prefix_cache: bool = True
    stall_s: float = 0.1  # how long prefill may hold up a decoding request
    graph_sizes: tuple[int, ...] = ()  # in tokens, if steps with prefill replay from graphs
    drafts: int = 0  # the most for one request in one step
    drafts_from_text: bool = False  # the drafter needs each request's tokens
    lookahead: int = 0  # what is cached for a token depends on this many after it, as in a NextN layer


@dataclass(eq=False, slots=True)
class _Request:
    id: int
    sampling: Sampling
    prompt_length: int
    tokens: list[int]  # the prompt, then the output that is committed
    arrival: tuple[int, int]  # its priority, and its number
    unscored: int  # the first token of its prompt that a step has yet to score
    images: tuple[Image, ...]
    key: str
    weight: float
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
    row: int | None = None
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens that are surely in its pages before any later step runs
    published: int = 0  # pages
    reused: int = 0  # tokens that it found cached
    decoding: bool = False  # the ranks know its last token, or will
    admission: int = -1
    samples: int = 0  # the steps that have sampled for it
    allowance: int | None = None  # the most that may

    @property
    def final_length(self) -> int:
        return self.prompt_length + self.sampling.max_tokens

    @property
    def expected_tokens(self) -> int:
        """That are computed for it since it was admitted, with the next few."""
        return min(len(self.tokens) + ADVANCE_TOKENS, self.final_length) - self.reused

    @property
    def wants_decode(self) -> bool:
        return self.decoding and len(self.tokens) + self.awaited < self.final_length

    @property
    def awaits_mask(self) -> bool:
        return self.allowance is not None and self.samples >= self.allowance

    def reach(self, drafts: int) -> int:
        """The most tokens that one more decode leaves in its cache."""
        return len(self.tokens) + self.reserved + drafts

    def lacking(self, drafts: int) -> int:
        """The pages that it needs for that. Nothing from its final token on has to be cached."""
        return pages_for(min(self.reach(drafts), self.final_length - 1)) - len(self.pages)

    def page_keys(self, pages: int, lookahead: int) -> list[bytes]:
        """At least the first `pages` keys."""
        for start in range(len(self.keys) * PAGE_TOKENS, pages * PAGE_TOKENS, PAGE_TOKENS):
            tokens = self.tokens[start : start + PAGE_TOKENS + lookahead]
            images = b"".join(b"%d:%b" % (each.start, each.digest) for each in self.images_in(start, len(tokens)))
            self.keys.append(page_key(self.keys[-1] if self.keys else self.sampling.cache_salt, tokens, images))
        return self.keys

    def images_in(self, start: int, count: int) -> Iterator[Image]:
        return (image for image in self.images if image.start < start + count and start < image.end)


@dataclass(eq=False, slots=True)
class _Group:
    """An attention group: its cache, its unused rows, and its requests."""

    number: int
    pool: PagePool
    rows: list[int]
    running: list[_Request] = field(default_factory=list)  # oldest first

    def wanting(self, drafts: int) -> list[_Request]:
        """The requests that could decode, oldest first."""
        wanting = [request for request in self.running if request.wants_decode and not request.awaits_mask]
        # The youngest can take pages from nobody, and must not hold a place in which it cannot go on.
        if wanting and wanting[-1] is self.running[-1] and wanting[-1].lacking(2 * drafts) > self.pool.free:
            wanting.pop()
        return wanting

    def seat(self, request: _Request) -> None:
        """As the youngest. Its priority moves it only among the places of its own key."""
        self.running.append(request)
        places = [place for place, each in enumerate(self.running) if each.key == request.key]
        for place, each in zip(places, sorted((self.running[at] for at in places), key=_ARRIVAL), strict=True):
            self.running[place] = each

    def has_room(self, length: int, reused: list[int]) -> bool:
        # A request that was let in only to be preempted at the next page edge would waste its prefill.
        growing = sum(len(other.pages) < pages_for(other.final_length - 1) for other in self.running)
        return pages_for(length) - len(reused) + self.pool.unheld(reused) + growing <= self.pool.free

    def load(self, part: Part) -> int:
        """The tokens that it has yet to compute, with those of the step that is being made."""
        unscheduled = sum(len(request.tokens) - request.cached for request in self.running if not request.decoding)
        return part.size(width=0) + unscheduled + _REPLY_TOKENS * len(self.running)


class _InFlight(NamedTuple):
    number: int
    step: Step
    sampled: list[list[tuple[_Request, int]]]  # by group; each with the most tokens that it can get
    outcomes: dict[int, Outcome]  # by group, as they come
    scored: list[list[_Request]]  # by group


class Scheduler:
    """Hands out steps, several of which may be in flight. Their outcomes are committed in the same order."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.draft_count = DraftCount(capacity.drafts)
        self.preemptions = self.drafted = self.accepted = 0
        self.admitted: deque[Admitted] = deque(maxlen=capacity.requests * capacity.groups)  # to take after each step
        self._chunk_limit = ChunkLimit(capacity.stall_s / capacity.stages, capacity.graph_sizes)
        self._requests: dict[int, _Request] = {}
        self._groups = [
            _Group(number, PagePool(pages_for(capacity.kv_tokens)), list(reversed(range(capacity.requests))))
            for number in range(capacity.groups)
        ]
        self._waiting = FairQueue[_Request]()
        self._arrivals, self._admissions = itertools.count(), itertools.count()
        self._by_admission: dict[int, _Request] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._steps = 0

    @property
    def running(self) -> int:
        return sum(len(group.running) for group in self._groups)

    @property
    def used_tokens(self) -> int:
        return sum(min(group.pool.used * PAGE_TOKENS, self.capacity.kv_tokens) for group in self._groups)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def submit(self, submit: Submit) -> Refused | None:
        if reason := self._objection(submit):
            return Refused(submit.request, reason)
        tokens = submit.prompt + submit.generated
        sampling, length = submit.sampling, len(submit.prompt)
        unscored = length if sampling.prompt_logprobs is None or submit.generated else min(sampling.scored_from, length)
        arrival, images = (sampling.priority, next(self._arrivals)), sampling.images
        bare, key, weight = replace(sampling, images=()), sampling.key, sampling.weight
        request = _Request(submit.request, bare, length, tokens, arrival, unscored, images, key, weight)
        self._requests[request.id] = request
        self._waiting.add(request)
        return None

    def abort(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            if request.row is None:
                self._waiting.remove(request)
            else:
                self._evict(request)

    def allow(self, allowance: Allowance) -> None:
        if request := self._by_admission.get(allowance.admission):
            request.allowance = allowance.samples

    def flush(self) -> None:
        """Empties the prefix cache. No request may be running."""
        for group in self._groups:
            assert not group.running
            group.pool = PagePool(group.pool.size)

    def next_step(self) -> Step | None:
        """None while there is nothing to do, or enough is in flight: a step for each stage, and one that is queued."""
        if self.in_flight > self.capacity.stages:
            return None
        due, parts = self._due(), [Part() for _ in self._groups]
        batch = max(map(len, due))
        drafts = min(self.draft_count.choose(batch), self.capacity.step_tokens // batch - 1) if batch else 0
        width = 1 + min(drafts, max((request.drafts for request in itertools.chain(*due)), default=0))
        flight = _InFlight(self._steps, Step(parts, width, drafts), [[] for _ in parts], {}, [[] for _ in parts])

        preemptions = self.preemptions
        for request in itertools.chain(*due):
            if request.decoding:  # it may just have been preempted
                self._decode(request, flight)
        roomy = self.preemptions == preemptions
        limit = self._step_limit(max(len(part.decodes) for part in parts) * width)
        rooms = [limit - len(part.decodes) * width for part in parts]

        def prefill(request: _Request) -> None:
            if rooms[request.group] and not request.decoding:
                rooms[request.group] -= self._prefill(request, rooms[request.group], flight)

        def admit(below: float) -> None:
            """For the keys whose bills are."""
            while roomy and any(rooms) and waiting and waiting.bill_of(waiting.first()) < below:
                if (admitted := self._admit(parts)) is None:
                    return
                prefill(admitted)

        waiting = self._waiting
        for request in sorted((each for each in self._all_running() if not each.decoding), key=waiting.bill_of):
            admit(below=waiting.bill_of(request))  # so that one key's long prompt does not hold up another key
            prefill(request)
        admit(below=math.inf)

        if not any(part.decodes or part.chunks for part in parts):
            return None if roomy else self.next_step()
        self._steps += 1
        self._in_flight.append(flight)
        return flight.step

    def commit(self, outcome: Outcome) -> list[Token]:
        """Takes a group's outcome of the oldest step that lacks it. The step counts once every group's is there."""
        flight = next(flight for flight in self._in_flight if outcome.group not in flight.outcomes)
        flight.outcomes[outcome.group] = outcome
        if len(flight.outcomes) < len(self._groups):
            return []
        self._in_flight.popleft()
        self._pace(flight.step, flight.outcomes)
        tokens = []
        for group, sampled in enumerate(flight.sampled):
            for request, scores in zip(flight.scored[group], flight.outcomes[group].scores, strict=True):
                request.scores += scores
            for (request, most), run in zip(sampled, flight.outcomes[group].runs, strict=True):
                if self._requests.get(request.id) is request:  # it may have ended while this step was in flight
                    request.awaited -= 1
                    request.reserved -= most
                    tokens += self._extend(request, run)
        return tokens

    def _all_running(self) -> Iterator[_Request]:
        return itertools.chain.from_iterable(group.running for group in self._groups)

    def _due(self) -> list[list[_Request]]:
        """For each group, the requests that decode in the next step, oldest first.

        Each stage gets a micro-batch of its own. Once all have one, or no other work is left, the oldest in flight is
        queued again. The first stage then waits for its tokens on the device.
        """
        capacity, flights = self.capacity, self._in_flight
        wanting = [group.wanting(capacity.drafts) for group in self._groups]
        due = [[request for request in own if not request.awaited] for own in wanting]
        busy = any(due) or self._waiting or not all(request.decoding for request in self._all_running())
        if flights and (len(flights) == capacity.stages or not busy):
            due = [[request for request in own if request.last_step <= flights[0].number] for own in wanting]
        most = min(math.ceil(max(len(group.running) for group in self._groups) / capacity.stages), capacity.step_tokens)
        return [_longest_idle(own, most) for own in due]

    def _decode(self, request: _Request, flight: _InFlight) -> None:
        """A request that cannot get its pages waits."""
        assert request.row is not None
        step, group = flight.step, self._groups[request.group]
        pool, part = group.pool, step.parts[request.group]
        lacking = request.lacking(step.width - 1 + step.drafts)  # a NextN layer caches as it drafts
        while lacking > pool.free and (youngest := group.running[-1]) is not request:
            self._evict(youngest)
            self._waiting.add(youngest)
            self.preemptions += 1
        if lacking <= pool.free:
            for _ in range(lacking):
                request.pages.append(pool.take())
                part.pages.append((request.row, len(request.pages) - 1, request.pages[-1]))
            part.decodes.append((request.row, request.reach(step.width - 1)))
            _await(request, step.width, flight)

    def _step_limit(self, decode_tokens: int) -> int:
        """The most tokens in each part. Groups keep step, so one's prefill holds up the decodes of all."""
        limit = self.capacity.step_tokens
        if decode_tokens or any(request.wants_decode for request in self._all_running()):
            limit = min(limit, max(self._chunk_limit.tokens, decode_tokens + LEAST_CHUNK // 2))
        return limit

    def _admit(self, parts: list[Part]) -> _Request | None:
        """Starts the waiting request whose turn it is, if a group has room for all that it has so far."""
        request, capacity = self._waiting.first(), self.capacity
        if request.awaited or (place := self._place(request, parts)) is None:
            return None
        group, reused = place
        group.pool.share(reused)
        request.pages = reused + [group.pool.take() for _ in range(pages_for(len(request.tokens)) - len(reused))]
        request.published, request.cached = len(reused), len(reused) * PAGE_TOKENS
        request.reused = request.cached
        if not request.has_run:
            request.has_run = True
            self.admitted.append(Admitted(request.id, request.cached))
        request.group, part = group.number, parts[group.number]
        request.row = row = group.rows.pop()
        self._waiting.start(request, request.expected_tokens)
        group.seat(request)
        request.admission, request.samples = next(self._admissions), 0
        request.allowance = 1 if request.sampling.grammar else None
        self._by_admission[request.admission] = request
        needed = capacity.drafts_from_text or has_penalty(request.sampling) or has_processor(request.sampling)
        history = request.tokens if needed else []
        split = request.prompt_length
        part.admissions.append(Admission(row, request.sampling, history[:split], history[split:], request.admission))
        part.pages.extend((row, index, page) for index, page in enumerate(request.pages))
        return request

    def _place(self, request: _Request, parts: list[Part]) -> tuple[_Group, list[int]] | None:
        """The group that would have least to compute, and then most room; with the pages that it has for the request.

        So a long prefix draws a request to its group, and a short one that all requests share does not.
        """
        length, capacity = len(request.tokens), self.capacity
        # The last token must run, and so must the one before each that is to be scored.
        must_run = (request.unscored if request.unscored < request.prompt_length else length) - 1
        reusable = must_run // PAGE_TOKENS if capacity.prefix_cache else 0
        keys = request.page_keys(reusable, capacity.lookahead)[:reusable]
        found = {group: group.pool.find(keys) for group in self._groups if group.rows}
        best = min(
            (group for group, reused in found.items() if group.has_room(length, reused)),
            key=lambda group: (group.load(parts[group.number]) - len(found[group]) * PAGE_TOKENS, group.pool.used),
            default=None,
        )
        return None if best is None else (best, found[best])

    def _prefill(self, request: _Request, room: int, flight: _InFlight) -> int:
        """Returns how many tokens it took."""
        assert request.row is not None
        tokens, start, part = request.tokens, request.cached, flight.step.parts[request.group]
        request.cached = end = min(len(tokens), start + room)
        request.decoding = end == len(tokens)
        if scored := max(0, min(end + 1, request.prompt_length) - request.unscored):
            request.unscored += scored
            flight.scored[request.group].append(request)
        following = None if request.decoding else tokens[end]
        images = tuple(
            replace(image, pixels=b"") if max(image.start, request.reused) < start else image
            for image in request.images_in(start, end - start)
        )
        part.chunks.append(Chunk(request.row, start, tokens[start:end], following, scored, images))
        if request.decoding:
            _await(request, 1, flight)
        self._publish(request)
        return end - start

    def _extend(self, request: _Request, run: Run) -> list[Token]:
        """Commits a run, up to a stop or the final length."""
        if run.failure:
            self.abort(request.id)
            return [Token(request.id, 0, "stop", failure=run.failure)]
        self.drafted += run.drafted
        self.accepted += len(run.tokens) - 1
        tokens = []
        finish: Literal["stop", "length"] | None = None
        for place, token in enumerate(run.tokens):
            request.tokens.append(token)
            if token in request.sampling.stop_ids:
                finish = "stop"
            elif len(request.tokens) == request.final_length:
                finish = "length"
            if run.logprobs:
                own = run.logprobs[place]
                tokens.append(Token(request.id, token, finish, own.chosen, own.alternatives, nucleus=own.nucleus))
            else:
                tokens.append(Token(request.id, token, finish))
            if finish:
                break
        if request.scores:
            tokens[0], request.scores = replace(tokens[0], scores=bytes(request.scores)), bytearray()
        if request.decoding:
            request.cached = len(request.tokens) - 1
            self._publish(request)
            if request.cached - request.reused > request.billed:
                self._waiting.bill(request, request.expected_tokens)
        if finish:
            self.abort(request.id)
        return tokens

    def _pace(self, step: Step, outcomes: dict[int, Outcome]) -> None:
        """All groups pad to the largest part. The one that began last has waited least for the others."""
        parts, seconds = step.parts, min(outcome.seconds for outcome in outcomes.values())
        if prefill := max(part.size(width=0) for part in parts):
            self._chunk_limit.observe(max(part.size(step.width) for part in parts), prefill, seconds)
        if batch := max(len(part.decodes) for part in parts):
            runs = (run for group, outcome in outcomes.items() for run in outcome.runs[: len(parts[group].decodes)])
            self.draft_count.observe_runs(step.width - 1, [len(run.tokens) for run in runs])
            if not prefill and step.drafts == step.width - 1:
                self.draft_count.observe_time(batch, step.drafts, seconds)

    def _publish(self, request: _Request) -> None:
        """A page can be shared as soon as it is scheduled, since a layer caches a step's tokens before it attends."""
        lookahead, pool = self.capacity.lookahead, self._groups[request.group].pool
        full = min(request.cached, len(request.tokens) - lookahead) // PAGE_TOKENS
        while self.capacity.prefix_cache and request.published < full:
            pool.publish(request.pages[request.published], request.page_keys(full, lookahead)[request.published])
            request.published += 1

    def _evict(self, request: _Request) -> None:
        assert request.row is not None
        group = self._groups[request.group]
        del self._by_admission[request.admission]
        self._waiting.bill(request, request.cached - request.reused)
        group.running.remove(request)
        group.rows.append(request.row)
        group.pool.release(request.pages)
        request.row, request.pages, request.cached, request.published, request.decoding = None, [], 0, 0, False

    def _objection(self, submit: Submit) -> str | None:
        sampling, capacity, tokens = submit.sampling, self.capacity, submit.prompt + submit.generated
        if submit.request in self._requests:
            return f"request {submit.request} is already open"
        if not submit.prompt:
            return "the prompt is empty"
        if sampling.max_tokens <= len(submit.generated):
            return f"max_tokens is {sampling.max_tokens}, which leaves nothing to generate"
        for limit, what in ((capacity.context, "the context length"), (capacity.kv_tokens, "the KV cache")):
            if len(submit.prompt) + sampling.max_tokens > limit:
                return (
                    f"a prompt of {len(submit.prompt)} tokens and max_tokens of {sampling.max_tokens} "
                    f"exceed {what} of {limit} tokens"
                )
        suppressed = sampling.stop_ids if sampling.min_tokens else ()
        for token in (min(tokens), max(tokens), *suppressed, *dict(sampling.logit_bias)):
            if not 0 <= token < capacity.vocab:
                return f"token id {token} is outside the vocabulary of {capacity.vocab}"
        return _sampling_objection(sampling)


def _longest_idle(requests: list[_Request], most: int) -> list[_Request]:
    """In the order that they have."""
    if len(requests) <= most:
        return requests
    chosen = set(sorted(requests, key=lambda request: request.last_step)[:most])
    return [request for request in requests if request in chosen]


def _await(request: _Request, most: int, flight: _InFlight) -> None:
    request.awaited += 1
    request.samples += 1
    request.reserved += most
    request.last_step, request.drafts = flight.number, flight.step.drafts
    flight.sampled[request.group].append((request, most))


def _sampling_objection(sampling: Sampling) -> str | None:
    """NaN fails every comparison, and so every range."""
    ranges = {
        "seed": (0, 2**63 - 1),
        "temperature": (0, 1e30),
        "top_p": (0, 1),
        "top_k": (0, math.inf),
        "presence_penalty": (-1e30, 1e30),
        "frequency_penalty": (-1e30, 1e30),
        "repetition_penalty": (1e-30, 1e30),
        "logprobs": (0, math.inf),
        "prompt_logprobs": (0, math.inf),
        "scored_from": (1, math.inf),
        "min_p": (0, 1),
        "weight": (1e-30, 1e30),
    }
    for name, (low, high) in ranges.items():
        value = getattr(sampling, name)
        if value is not None and not low <= value <= high:
            return f"{name} must be from {low} to {high}, not {value}"
    return None
