"""The queue, and the work on each replica. All runs on one event loop."""

import itertools
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from muster.errors import RequestError
from muster.front.metrics import Metrics
from muster.front.router.policy import PrefixPolicy, least_loaded
from muster.front.router.prefill import decoding, prefilling
from muster.front.router.work import CRASHES_TO_SUSPECT, Backend, Link, Work
from muster.protocol.fronts import NO_MODEL, Load, PoisonPrompt, Route, Start
from muster.protocol.inbox import TOKENS_TO_CLEAR
from muster.protocol.keys import OWN
from muster.system.fair_queue import ADVANCE_TOKENS, FairQueue

_TOKENS_A_TURN = 1 << 20  # of prompts sent before other work gets a turn
_CRASHED = "request_crashed_replica"
_BANNED = "This prompt has crashed a replica when it ran alone, and is refused."


class Router:
    """`later` calls a function on the loop's next turn."""

    def __init__(
        self, metrics: Metrics, clock: Callable[[], float], later: Callable[[Callable[[], None]], object]
    ) -> None:
        self.metrics, self.clock, self._later = metrics, clock, later
        self.links: dict[Start, Link] = {}
        self.by_prefix, self.prefixes = True, PrefixPolicy(self.links)
        self.capacity = self.max_queued = 0
        self.others = Load()
        self.refusal: str | None = None
        self._quarantine: frozenset[bytes] = frozenset()
        self.convictions: list[PoisonPrompt] = []
        self.held: Counter[str] = Counter()  # by key: requests that wait for a model before they are opened
        self._ended = False
        self.on_change: Callable[[], None] = lambda: None
        self.on_admit: Callable[[Sequence[Work]], None] = lambda works: None  # may raise RequestError
        self._queues: dict[int, FairQueue[Work]] = defaultdict(FairQueue)  # by model
        self._limits: dict[int, int] = {}
        self._tickets = itertools.count(secrets.randbits(62))

    def max_request_tokens(self, model: int) -> int | None:
        """That of its tightest replica, or of the last that served."""
        return self._limits.get(model)

    def load(self) -> Load:
        open_requests = Counter({model: len(queue) for model, queue in self._queues.items()})
        open_requests[NO_MODEL] += self.held.total()
        for link in self.links.values():
            open_requests[link.route.model] += len(link.requests)
        busy = {start.replica: link for start, link in self.links.items() if link.requests}
        longest: dict[int, int] = {}
        if any(link.route.leaving for link in self.links.values()):  # it may be the only one with room for some
            for work in self.requests():
                longest[work.model] = max(work.longest, longest.get(work.model, 0))
        return Load(
            dict(+open_requests),
            {replica: len(link.requests) for replica, link in busy.items()},
            {replica: link.tokens for replica, link in busy.items()},
            longest=longest,
            by_key=self._open_by_key(),
        )

    def requests(self) -> list[Work]:
        return [*self.waiting(), *(work for link in self.links.values() for work in link.requests.values())]

    def waiting(self) -> list[Work]:
        return list(itertools.chain(*self._queues.values()))

    # For whoever has work.

    def check_room(self, count: int, key: str = OWN, *, waiting: bool = False) -> None:
        """Counts the requests of all fronts. One that is `waiting` has been let in, and minds only the end."""
        if self.refusal and (self._ended or not waiting):
            raise RequestError(self.refusal, status=503, code="unavailable")
        if waiting:
            return
        if count > (most := self.max_queued + self.capacity):
            raise RequestError(f"This asks for {count} choices, and at most {most} may run or wait at once.")
        room = self.max_queued + sum(link.route.width for link in self.links.values())
        own = sum(map(len, self._queues.values())) + sum(len(link.requests) for link in self.links.values())
        total = self.held.total() + own + sum(self.others.open.values()) + count
        if total > 2 * room or (total > room and not self._is_within_share(key, count, room)):
            message = f"The queue is full: at most {self.max_queued} requests may wait. Try again shortly."
            raise RequestError(message, status=429, code="queue_full")

    def admit(self, works: Sequence[Work]) -> None:
        """Queues all of them, or raises RequestError and queues none."""
        self.check_room(len(works), works[0].key)
        if self._banned(works):
            raise RequestError(_BANNED, code=_CRASHED)
        self.on_admit(works)
        self.metrics.count("prompt_tokens", sum(work.prompt_tokens or 0 for work in works))
        for work in works:
            self._queues[work.model].add(work)
        self.route()

    def close(self, work: Work, *, finished: bool = False) -> None:
        """Harmless if it has ended."""
        if self._withdraw(work):
            if finished:
                work.cut_short()
                self._count_finished(work)
            else:
                work.fail(RequestError("The request was cancelled.", status=499, code="cancelled"))
                self.metrics.count("cancelled")
            self._later(self.route)  # so that the choices of one call, closed in turn, do not start each other

    def fail(self, work: Work, error: RequestError) -> None:
        """Unless it has already ended."""
        if self._withdraw(work):
            self._fail(work, error)
            self._later(self.route)

    def fail_all(self, reason: str, models: Collection[int] | None = None) -> None:
        for work in self.requests():
            if models is None or work.model in models:
                self._withdraw(work)
                self._fail(work, RequestError(reason, status=503, code="unavailable"))
        self.on_change()

    def abort(self, prefix: str) -> None:
        """Those whose `rid` begins so. An empty prefix takes all, and one without a `rid` then fails."""
        for work in self.requests():
            if work.rid is not None and work.rid.startswith(prefix):
                work.is_aborted = True
                self.close(work, finished=True)
            elif not prefix:
                self.fail(work, RequestError("The request was aborted by /abort_request.", status=503, code="aborted"))

    def end(self, reason: str) -> None:
        self.refusal, self._ended = reason, True
        self.fail_all(reason)

    def quarantine(self, fingerprints: Iterable[bytes]) -> None:
        """Takes the convictions of all fronts."""
        before, self._quarantine = self._quarantine, frozenset(fingerprints)
        self.convictions = [each for each in self.convictions if each.fingerprint not in self._quarantine]
        if self._quarantine - before:
            self._refuse_banned()

    # For backends, which call `route` when they have made room.

    def add(self, route: Route, backend: Backend) -> Link:
        link = self.links[route.start] = Link(route, backend, self.clock())
        self._set_limit(route.model)
        self.prefixes.holders.meet(route)
        return link

    def renew(self, route: Route) -> None:
        """Of a start that it has already."""
        link = self.links[route.start]
        if route.epoch != link.route.epoch:
            self.prefixes.forget()
        link.route = route

    def remove(self, link: Link, crash: str | None = None) -> None:
        del self.links[link.route.start]
        self._set_limit(link.route.model)
        self.prefixes.holders.meet(link.route)
        self.take_back(link, list(link.requests.values()), crash)

    def take_back(self, link: Link, works: Iterable[Work], crash: str | None = None) -> None:
        """To their old places in the queue. `crash` describes a fault that one of them may have caused."""
        for work in works:
            self._leave(work)
            if crash is not None and (error := self._judge(work, link, crash)):
                self._fail(work, error)
            else:
                self._queues[work.model].add(work)
        if crash is not None:
            self._refuse_banned()

    def recall(self, link: Link) -> None:
        """Moves its work, if another replica can take that."""
        if any(each is not link for each in self._usable_links(link.route.model)):
            works = list(link.requests.values())
            for work in works:
                link.backend.stop(work)
            self.take_back(link, works)

    def progress(self, link: Link, work: Work, now: float) -> None:
        """By one token."""
        metrics = self.metrics
        if work.made:
            metrics.observe("between_tokens", now - work.last_progress)
        else:
            work.first_token_at = now
            metrics.observe("first_token", now - work.opened_at)
            metrics.observe("queue", work.queued_s, work.model)
            metrics.looked_up(work.prompt_tokens or 0, work.cached, work.model)
        link.heard_at = work.last_progress = now
        work.made += 1
        link.tokens += 1
        if work.crashes and work.made >= work.cleared_at:
            work.crashes, work.alone = [], False

    def finish(self, work: Work) -> None:
        self._leave(work)
        self._count_finished(work)

    def route(self) -> None:
        """Sends on what can be sent. A replica's own queue takes what several fronts send beyond its width."""
        sent = 0
        for model, queue in self._queues.items():
            links = decoding(self._usable_links(model)) if queue else []
            passed_over: set[Work] = set()
            while links and sent <= _TOKENS_A_TURN and (found := _next(queue, links, passed_over)):
                work, fitting = found
                self._submit(work, self._choose(work, fitting))
                sent += work.cost
        if sent > _TOKENS_A_TURN:
            self._later(self.route)
        self.on_change()

    def bill_running(self) -> None:
        """Every now and then, so that a long reply counts against its key before it ends."""
        if len(self._open_by_key().keys() | self.others.by_key.keys()) < 2:  # no key has a rival
            return
        for link in self.links.values():
            for work in link.requests.values():
                if work.computed_tokens > work.billed:
                    self._queues[work.model].bill(work, work.computed_tokens)

    def _open_by_key(self) -> dict[str, int]:
        counts = +self.held
        for line in (line for queue in self._queues.values() for line in queue.lines()):
            counts[line[0].key] += len(line)
        for link in self.links.values():
            counts.update(link.by_key)
        return dict(counts)

    def _is_within_share(self, key: str, count: int, room: int) -> bool:
        """A queue that one key has filled is not full for the others."""
        counts = Counter({key: count})
        counts.update(self._open_by_key())
        counts.update(self.others.by_key)
        return len(counts) > 1 and counts[key] <= room / len(counts)

    def _usable_links(self, model: int) -> list[Link]:
        return [link for link in self.links.values() if link.route.model == model and link.usable]

    def _choose(self, work: Work, links: list[Link]) -> Link:
        """With host tiers, it also settles where the replica is to look for the prompt, and whether it keeps it."""
        prefixes, holders = self.prefixes, self.prefixes.holders
        held = prefixes.held(work.prompt) if holders.tiers else {}
        prefills = prefilling(work, self._usable_links(work.model), held, holders) if holders.tiers else []
        if self.by_prefix and len(self.links) > 1:
            link = prefixes.choose(work.prompt, prefills or links, self.others)
        else:
            link = least_loaded(prefills or links, self.others)
            if holders.tiers:
                prefixes.place(work.prompt, link, held)
        work.peers = holders.peers(link.route, held, work.start) if holders.tiers else ()
        work.hands_over, work.start = bool(prefills), link.route.start
        return link

    def _set_limit(self, model: int) -> None:
        if limits := [link.route.max_request_tokens for link in self.links.values() if link.route.model == model]:
            self._limits[model] = min(limits)

    def _judge(self, work: Work, link: Link, crash: str) -> RequestError | None:
        """A suspect gets one more try. Its prompt is refused from then on only if it has crashed a replica alone."""
        work.crashes.append(link.route.start)
        work.cleared_at = work.made + TOKENS_TO_CLEAR
        if work.alone:
            self.convictions.append(PoisonPrompt(work.prompt.fingerprint, work.crashes))
            message = f"This request crashed its replica {len(work.crashes)} times in a row, last when alone"
            return RequestError(f"{message}: {crash}", status=500, code=_CRASHED)
        if len(work.crashes) > CRASHES_TO_SUSPECT and not link.backend.isolates:
            return unfinished(f"{crash}, on the last of {len(work.crashes)} tries")
        return None

    def _banned(self, works: Sequence[Work]) -> list[Work]:
        if not (banned := {*self._quarantine, *(each.fingerprint for each in self.convictions)}):
            return []
        return [work for work in works if work.prompt.fingerprint in banned]

    def _refuse_banned(self) -> None:
        """Copies of a prompt that was convicted would each crash the replica again."""
        for work in self._banned(self.waiting()):
            self._withdraw(work)
            self._fail(work, RequestError(_BANNED, code=_CRASHED))

    def _submit(self, work: Work, link: Link) -> None:
        if not link.requests:
            link.heard_at = self.clock()
        if not work.made:  # until the replica says more
            work.queued_s, work.cached = self.clock() - work.opened_at, 0
        work.link, work.ticket, work.alone = link, next(self._tickets), False
        link.turn, work.replica = work.ticket, link.route.start.replica
        work.cleared_at = work.made + TOKENS_TO_CLEAR
        link.requests[work.ticket] = work
        link.by_key[work.key] += 1
        link.tokens += work.cost
        self._queues[work.model].start(work, work.computed_tokens + ADVANCE_TOKENS)
        link.backend.start(work)

    def _leave(self, work: Work) -> None:
        link, work.link = work.link, None
        assert link is not None
        del link.requests[work.ticket]
        link.by_key[work.key] -= 1
        if not link.by_key[work.key]:
            del link.by_key[work.key]
        link.tokens -= work.cost
        self._queues[work.model].bill(work, work.computed_tokens)

    def _withdraw(self, work: Work) -> bool:
        """Takes it from wherever it is. False if it had already ended."""
        if work.link is not None:
            work.link.backend.stop(work)
            self._leave(work)
            return True
        return self._queues[work.model].remove(work)

    def _count_finished(self, work: Work) -> None:
        self.metrics.count("finished")
        if work.made or work.prompt_tokens:  # unlike a relayed GET
            self.metrics.observe("end_to_end", self.clock() - work.opened_at, work.model)

    def _fail(self, work: Work, error: RequestError) -> None:
        work.fail(error)
        self.metrics.count("failed")


def unfinished(cause: str) -> RequestError:
    return RequestError(f"The request could not be finished: {cause}.", status=502, code="replica_failed")


def _next(queue: FairQueue[Work], links: list[Link], passed_over: set[Work]) -> tuple[Work, list[Link]] | None:
    """What goes next, and where it may go. A replica that shares by itself takes as many of each key as it can run."""
    if not any(link.backend.shares or _has_room(link) for link in links):
        return None
    for line in queue.lines():
        key = line[0].key
        taking = {
            each for each in links if _has_room(each) or (each.backend.shares and each.by_key[key] < each.route.width)
        }
        for work in itertools.filterfalse(passed_over.__contains__, line) if taking else ():
            if fitting := [link for link in _fitting(work, links) if link in taking]:
                return work, list(filter(_has_room, fitting)) or fitting
            if taking.isdisjoint(_preferred(links)):
                break
            passed_over.add(work)  # it waits for a replica with a larger cache
    return None


def _has_room(link: Link) -> bool:
    return len(link.requests) < link.route.width


def _preferred(links: list[Link]) -> list[Link]:
    return [link for link in links if not link.route.leaving] or links


def _fitting(work: Work, links: list[Link]) -> list[Link]:
    """Where it can run to its end, if it can anywhere. One that is leaving takes only what no other can."""
    needed = min(work.longest, max(link.route.max_request_tokens for link in links))
    return _preferred([link for link in links if link.route.max_request_tokens >= needed])
