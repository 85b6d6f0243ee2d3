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
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec.structs import replace

from muster.configs.engine import PAGE_TOKENS, pages_for
from muster.protocol.requests import Admitted, Refused, Submit, Token
from muster.system.fair_queue import FairQueue
from muster.workers.cache.copies import Copied, Copy
from muster.workers.cache.manager import CacheManager, Match
from muster.workers.scheduling.admissible import objection
from muster.workers.scheduling.pacing import LEAST_CHUNK, ChunkLimit, DraftCount, PrefillTime
from muster.workers.scheduling.requests import Request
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
_SNAPSHOT_TOKENS = 1024  # of a reply, between its snapshots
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
    has_state: bool = False  # for each request, so that a prefix is reused only from a snapshot
    copiers: int = 0  # the ranks of an attention group, in all stages, if there is a host tier


@dataclass(eq=False, slots=True)
class _Group:
    """An attention group: its cache and its requests."""

    number: int
    cache: CacheManager
    running: list[Request] = field(default_factory=list)  # oldest first

    def wanting(self, drafts: int) -> list[Request]:
        """The requests that could decode, oldest first."""
        wanting = [request for request in self.running if request.wants_decode and not request.awaits_mask]
        # The youngest can take pages from nobody, and must not hold a place in which it cannot go on.
        if wanting and wanting[-1] is self.running[-1] and wanting[-1].lacking(2 * drafts) > self.cache.pages.free:
            wanting.pop()
        return wanting

    def seat(self, request: Request) -> None:
        """As the youngest. Its priority moves it only among the places of its own key."""
        self.running.append(request)
        places = [place for place, each in enumerate(self.running) if each.key == request.key]
        for place, each in zip(places, sorted((self.running[at] for at in places), key=_ARRIVAL), strict=True):
            self.running[place] = each

    def has_room(self, length: int, reused: list[int]) -> bool:
        # A request that was let in only to be preempted at the next page edge would waste its prefill.
        growing = sum(len(other.held.pages) < pages_for(other.final_length - 1) for other in self.running)
        return pages_for(length) - len(reused) + self.cache.pages.unheld(reused) + growing <= self.cache.pages.free

    def load(self, part: Part) -> int:
        """The tokens that it has yet to compute, with those of the step that is being made."""
        unscheduled = sum(len(request.tokens) - request.cached for request in self.running if not request.decoding)
        return part.size(width=0) + unscheduled + _REPLY_TOKENS * len(self.running)


class _InFlight(NamedTuple):
    number: int
    step: Step
    sampled: list[list[tuple[Request, int]]]  # by group; each with the most tokens that it can get
    outcomes: dict[int, Outcome]  # by group, as they come
    scored: list[list[Request]]  # by group


class Scheduler:
    """Hands out steps, several of which may be in flight. Their outcomes are committed in the same order."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.draft_count = DraftCount(capacity.drafts)
        self.preemptions = self.drafted = self.accepted = 0
        self.admitted: deque[Admitted] = deque(maxlen=capacity.requests * capacity.groups)  # to take after each step
        self.handed_over: deque[int] = deque()  # requests, to take after the copies
        self._chunk_limit = ChunkLimit(capacity.stall_s / capacity.stages, capacity.graph_sizes)
        self._requests: dict[int, Request] = {}
        self._prefill_time = PrefillTime()
        self._snapshots_replies = capacity.has_state and not capacity.drafts  # or only the ranks know a state's length
        sizes = pages_for(capacity.kv_tokens), capacity.requests
        self._groups = [
            _Group(number, CacheManager(number, *sizes, has_state=capacity.has_state, copiers=capacity.copiers))
            for number in range(capacity.groups)
        ]
        self._waiting = FairQueue[Request]()
        self._arrivals, self._admissions = itertools.count(), itertools.count()
        self._by_admission: dict[int, Request] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._steps = 0

    @property
    def running(self) -> int:
        return sum(len(group.running) for group in self._groups)

    @property
    def used_tokens(self) -> int:
        return sum(min(group.cache.pages.used * PAGE_TOKENS, self.capacity.kv_tokens) for group in self._groups)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def is_copying(self) -> bool:
        return any(group.cache.is_busy for group in self._groups)

    def submit(self, submit: Submit) -> Refused | None:
        capacity = self.capacity
        if submit.request in self._requests:
            return Refused(submit.request, f"request {submit.request} is already open")
        if reason := objection(submit, context=capacity.context, kv_tokens=capacity.kv_tokens, vocab=capacity.vocab):
            return Refused(submit.request, reason)
        tokens = submit.prompt + submit.generated
        sampling, length = submit.sampling, len(submit.prompt)
        unscored = length if sampling.prompt_logprobs is None or submit.generated else min(sampling.scored_from, length)
        arrival, images = (sampling.priority, next(self._arrivals)), sampling.images
        bare, key, weight = replace(sampling, images=()), sampling.key, sampling.weight
        tiers = submit.peers, submit.hands_over and capacity.copiers > 0
        request = Request(submit.request, bare, length, tokens, arrival, unscored, images, *tiers, key, weight)
        self._requests[request.id] = request
        self._waiting.add(request)
        return None

    def abort(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            if request.lease is None:
                self._waiting.remove(request)
            else:
                self._evict(request)

    def allow(self, allowance: Allowance) -> None:
        if request := self._by_admission.get(allowance.admission):
            request.allowance = allowance.samples

    def flush(self) -> None:
        """Empties the device's prefix cache. No request may be running, and no copy."""
        for group in self._groups:
            group.cache.flush()

    def next_copies(self) -> list[Copy]:
        """Call it after each `next_step`. The ranks must get them after that step, and before the next."""
        is_idle = not self._in_flight
        return [copy for group in self._groups for copy in group.cache.copies(self._steps, is_idle=is_idle)]

    def copied(self, copied: Copied) -> None:
        self._groups[copied.group].cache.hear(copied)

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

        def prefill(request: Request) -> None:
            if rooms[request.group] and not (request.decoding or request.held.is_loading):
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

    def _all_running(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(group.running for group in self._groups)

    def _due(self) -> list[list[Request]]:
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

    def _decode(self, request: Request, flight: _InFlight) -> None:
        """A request that cannot get its pages waits."""
        step, group, lease = flight.step, self._groups[request.group], request.held
        pool, part = group.cache.pages, step.parts[request.group]
        lacking = request.lacking(step.width - 1 + step.drafts)  # a NextN layer caches as it drafts
        while lacking > pool.free and not group.cache.is_freeing and (youngest := group.running[-1]) is not request:
            self._evict(youngest, is_urgent=True)
            self._waiting.add(youngest)
            self.preemptions += 1
        if lacking <= pool.free:
            for _ in range(lacking):
                lease.pages.append(pool.take())
                part.pages.append((lease.row, len(lease.pages) - 1, lease.pages[-1]))
            if self._snapshots_replies and (before := request.reach(0) - 1) % _SNAPSHOT_TOKENS == 0:
                self._snapshot(request, before // PAGE_TOKENS, part)
            part.decodes.append((lease.row, request.reach(step.width - 1)))
            _await(request, step.width, flight)

    def _snapshot(self, request: Request, pages: int, part: Part) -> None:
        """Of its state before this step, which has taken in so many pages."""
        if self.capacity.prefix_cache:
            key = request.page_keys(pages, self.capacity.lookahead)[pages - 1]
            part.clones.extend(self._groups[request.group].cache.snapshot(request.held, key))

    def _step_limit(self, decode_tokens: int) -> int:
        """The most tokens in each part. Groups keep step, so one's prefill holds up the decodes of all."""
        limit = self.capacity.step_tokens
        if decode_tokens or any(request.wants_decode for request in self._all_running()):
            limit = min(limit, max(self._chunk_limit.tokens, decode_tokens + LEAST_CHUNK // 2))
        return limit

    def _admit(self, parts: list[Part]) -> Request | None:
        """Starts the oldest waiting request, if a group has room for all that it has so far."""
        request, capacity = self._waiting.first(), self.capacity
        reusable = request.reusable if capacity.prefix_cache else 0
        if request.awaited or (place := self._place(request, reusable, parts)) is None:
            return None
        group, match = place
        request.group = group.number
        request.cached = request.reused = len(match.pages) * PAGE_TOKENS
        request.lease = group.cache.lease(request.keys, match, pages_for(len(request.tokens)), reusable)
        group.cache.load(request.lease, reusable, request.peers, self._prefill_time.token_s * PAGE_TOKENS)
        self._waiting.start(request, request.expected_tokens)
        group.seat(request)
        return request

    def _place(self, request: Request, reusable: int, parts: list[Part]) -> tuple[_Group, Match] | None:
        """The group that would have least to compute, and then most room; with what it has for the request.

        So a long prefix draws a request to its group, and a short one that all requests share does not.
        """
        keys = request.page_keys(reusable, self.capacity.lookahead)[:reusable]
        found = {group: group.cache.match(keys) for group in self._groups if group.cache.rows.free}
        if any(group.cache.is_coming(keys, match) for group, match in found.items()):
            return None

        def cost(group: _Group) -> tuple[int, int]:
            return group.load(parts[group.number]) - len(found[group].pages) * PAGE_TOKENS, group.cache.pages.used

        roomy = (group for group, match in found.items() if group.has_room(len(request.tokens), match.pages))
        return None if (best := min(roomy, key=cost, default=None)) is None else (best, found[best])

    def _begin(self, request: Request, part: Part) -> None:
        """Tells the ranks and the front of a request, now that it has all that the caches can give."""
        lease = request.held
        request.cached = request.reused = lease.reused * PAGE_TOKENS
        self._waiting.bill(request, request.expected_tokens)
        found = lease.from_host * PAGE_TOKENS, lease.from_remote * PAGE_TOKENS
        computed = len(request.tokens) - request.cached
        self.admitted.append(Admitted(request.id, request.cached, *found, computed, was_preempted=request.has_run))
        request.admission, request.samples, request.has_run = next(self._admissions), 0, True
        request.allowance = 1 if request.sampling.grammar else None
        self._by_admission[request.admission] = request
        needed = self.capacity.drafts_from_text or has_penalty(request.sampling) or has_processor(request.sampling)
        history, split = request.tokens if needed else [], request.prompt_length
        admission = Admission(lease.row, request.sampling, history[:split], history[split:], request.admission)
        part.admissions.append(admission)
        part.pages.extend((lease.row, index, page) for index, page in enumerate(lease.pages))
        part.clones.extend(self._groups[request.group].cache.begin(lease))

    def _prefill(self, request: Request, room: int, flight: _InFlight) -> int:
        """Returns how many tokens it took."""
        lease, part = request.held, flight.step.parts[request.group]
        if request.admission is None:
            self._begin(request, part)
        tokens, start = request.tokens, request.cached
        if lease.stops and start == lease.stops[0] * PAGE_TOKENS:
            self._snapshot(request, lease.stops.pop(0), part)
        request.cached = end = min(lease.stops[0] * PAGE_TOKENS if lease.stops else len(tokens), start + room)
        request.decoding = end == len(tokens)
        if scored := max(0, min(end + 1, request.prompt_length) - request.unscored):
            request.unscored += scored
            flight.scored[request.group].append(request)
        following = None if request.decoding else tokens[end]
        images = tuple(
            replace(image, pixels=b"") if max(image.start, request.reused) < start else image
            for image in request.images_in(start, end - start)
        )
        part.chunks.append(Chunk(lease.row, start, tokens[start:end], following, scored, images))
        if request.decoding:
            _await(request, 1, flight)
        self._publish(request)
        return end - start

    def _extend(self, request: Request, run: Run) -> list[Token]:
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
        if finish or request.hands_over:
            self.abort(request.id)
        if request.hands_over and not finish:
            self._groups[request.group].cache.when_saved(partial(self.handed_over.append, request.id))
        return tokens

    def _pace(self, step: Step, outcomes: dict[int, Outcome]) -> None:
        """All groups pad to the largest part. The one that began last has waited least for the others."""
        parts, seconds = step.parts, min(outcome.seconds for outcome in outcomes.values())
        if prefill := max(part.size(width=0) for part in parts):
            self._chunk_limit.observe(size := max(part.size(step.width) for part in parts), prefill, seconds)
            self._prefill_time.observe(size, seconds)
        if batch := max(len(part.decodes) for part in parts):
            runs = (run for group, outcome in outcomes.items() for run in outcome.runs[: len(parts[group].decodes)])
            self.draft_count.observe_runs(step.width - 1, [len(run.tokens) for run in runs])
            if not prefill and step.drafts == step.width - 1:
                self.draft_count.observe_time(batch, step.drafts, seconds)

    def _publish(self, request: Request) -> None:
        """A page can be shared as soon as it is scheduled, since a layer caches a step's tokens before it attends."""
        lookahead, lease = self.capacity.lookahead, request.held
        full = min(request.cached, len(request.tokens) - lookahead) // PAGE_TOKENS
        if lease.published < full and self.capacity.prefix_cache:
            request.page_keys(full, lookahead)
            self._groups[request.group].cache.publish(lease, full)

    def _evict(self, request: Request, *, is_urgent: bool = False) -> None:
        """`is_urgent`: its pages are about to be taken, so their save must not wait."""
        group = self._groups[request.group]
        if request.admission is not None:
            del self._by_admission[request.admission]
        group.running.remove(request)
        group.cache.release(request.held, is_urgent=is_urgent)
        request.lease, request.admission, request.cached, request.decoding = None, None, 0, False


def _longest_idle(requests: list[Request], most: int) -> list[Request]:
    """In the order that they have."""
    if len(requests) <= most:
        return requests
    chosen = set(sorted(requests, key=lambda request: request.last_step)[:most])
    return [request for request in requests if request in chosen]


def _await(request: Request, most: int, flight: _InFlight) -> None:
    request.awaited += 1
    request.samples += 1
    request.reserved += most
    request.last_step, request.drafts = flight.number, flight.step.drafts
    flight.sampled[request.group].append((request, most))
