"""The scheduler and its cache managers, with ranks whose copies come late, in any order, and fail at any block."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from muster.configs.engine import PAGE_TOKENS
from muster.protocol.requests import Sampling, Submit
from muster.workers.cache.copies import Copied, Tier
from muster.workers.cache.manager import CacheManager
from muster.workers.scheduling import scheduler
from tests.workers.scheduling.test_scheduler import Replica, expected, text


class Copying(Replica):
    """A copy touches the cache only when it ends. A row's state is all the tokens that the row has taken in."""

    def __init__(self, host, failing=0.0, copiers=1, **limits):
        super().__init__(copiers=copiers, cost=lambda part, step: 1e-3 * part.size(1), **limits)
        self.host, self.failing, self.copies, self.states = host, failing, [], {}
        self.verbs, self.sources = Counter(), Counter()

    def launch(self):
        step = super().launch()
        self.copies += self.scheduler.next_copies()
        while self.scheduler.admitted:
            admitted = self.scheduler.admitted.popleft()
            self.sources.update(
                host=admitted.from_host, device=admitted.cached - admitted.from_host, computed=admitted.computed
            )
        return step

    def run(self, group, part, step):
        for source, target in part.clones:
            self.states[group, target] = self.states[group, source]
        taken = [(row, *self.cursors[group, row]) for row, _ in part.decodes]
        taken += [(chunk.row, chunk.start, chunk.tokens) for chunk in part.chunks]
        runs = super().run(group, part, step)
        for row, start, tokens in taken if self.scheduler.capacity.has_state else ():
            state = self.states[group, row] = (self.states[group, row] if start else []) + tokens
            assert state == [self.cache[slot] for slot in self.slots((group, row), 0, start + len(tokens))]
        return runs

    def land(self):
        super().land()
        if self.copies and (not self.flight or self.dice.random() < 0.3):
            self.finish(self.copies.pop(self.dice.randrange(len(self.copies))))

    def finish(self, copy):
        """Each rank fails at a block of its own. A slot that not all of them have loaded is spoilt."""
        self.verbs[copy.verb] += 1
        names, dice = [(copy.kind, key) for key in copy.keys], self.dice
        reaches = [
            dice.randrange(len(names)) if dice.random() < self.failing else len(names)
            for _ in range(self.scheduler.capacity.copiers)
        ]
        for place, (name, slot) in enumerate(zip(names[: max(reaches)], copy.slots, strict=False)):
            if copy.verb == "save" and place < min(reaches):
                assert self.host.setdefault(name, held := self.read(copy, slot)) == held
            elif copy.verb == "load" and name in self.host:
                self.write(copy, slot, self.host[name] if place < min(reaches) else [(0, 0)] * PAGE_TOKENS)
        for reach in reaches:
            tiers = [Tier.HOST if name in self.host and at < reach else Tier.NONE for at, name in enumerate(names)]
            self.scheduler.copied(Copied(copy.group, copy.number, bytes(tiers)))

    def read(self, copy, slot):
        if copy.kind == "state":
            return self.states[copy.group, slot]
        places, looks_ahead = (((copy.group, slot), at) for at in range(PAGE_TOKENS)), self.scheduler.capacity.lookahead
        return [(self.cache[place], self.following[place] if looks_ahead else 0) for place in places]

    def write(self, copy, slot, content):
        if copy.kind == "state":
            self.states[copy.group, slot] = content
            return
        for at, (token, following) in enumerate(content):
            self.cache[(copy.group, slot), at], self.following[(copy.group, slot), at] = token, following

    def drain(self):
        for _ in range(20_000):
            self.turn()
            if not (self.flight or self.scheduler.running or self.scheduler.waiting or self.scheduler.is_copying):
                assert self.scheduler.used_tokens == 0
                assert not any(group.cache.rows.used for group in self.scheduler._groups)
                return
        pytest.fail("the scheduler is stuck")


def test_tokens_are_right_from_every_tier_whatever_becomes_of_the_copies_and_the_replica(monkeypatch):
    monkeypatch.setattr(scheduler, "_SNAPSHOT_TOKENS", 128)
    totals = {False: Counter(), True: Counter()}
    for seed in range(45):
        dice, host = random.Random(seed), {}
        has_state = seed % 3 == 0
        model = {"has_state": has_state, "lookahead": 0 if has_state else dice.choice([0, 1])}
        stems, unfinished = [text(300, 100 + stem) for stem in range(2)], []
        for life in range(3):
            replica = Copying(
                host,
                failing=dice.choice([0, 0.3]),
                copiers=dice.choice([0, 1, 3, 3]),
                kv_tokens=dice.choice([400, 512, 1500]),
                requests=dice.choice([1, 2, 3, 8]),
                step_tokens=dice.choice([37, 64, 300]),
                stages=dice.choice([1, 2, 3]),
                groups=dice.choice([1, 1, 2]),
                drafts=0 if has_state else dice.choice([0, 3]),
                **model,
            )
            requests = unfinished
            for request in requests:
                assert replica.scheduler.submit(request) is None
            for number in range(10 * life, 10 * life + 6):
                prompt = dice.choice(stems)[: dice.randint(1, 280)] + text(dice.randint(0, 20), number)
                requests.append(replica.submit(number, prompt, dice.choice([1, 5, 100])))
                for _ in range(dice.choice([0, 1, 10])):
                    replica.turn()
                if dice.random() < 0.15:
                    replica.scheduler.abort(requests.pop(dice.randrange(len(requests))).request)
                if host and dice.random() < 0.2:
                    del host[dice.choice(list(host))]
            if life == 2 or dice.random() < 0.3:
                replica.drain()
            unfinished = []
            for request in requests:
                made = replica.outputs[request.request]
                assert made == expected(request)[: len(made)], seed
                if request.request not in replica.finished:
                    unfinished.append(replace(request, generated=request.generated + made))
            totals[has_state] += replica.sources + Counter(preemptions=replica.scheduler.preemptions)
        assert not unfinished
    assert all(total["host"] > 1000 < total["device"] and total["preemptions"] for total in totals.values()), totals


@pytest.mark.parametrize("has_state", [False, True])
def test_a_new_replica_computes_only_the_tail_and_choices_share_one_load(has_state):
    host, prompt = {}, text(1000)
    for sources in ({"computed": 1000 + 3 * 40, "device": 3 * 960}, {"computed": 160, "host": 960, "device": 3 * 960}):
        replica = Copying(host, kv_tokens=4096, step_tokens=2048, has_state=has_state)
        for number in range(4):
            replica.submit(number, prompt, 3)
        replica.drain()
        assert +replica.sources == sources


def test_prompts_that_part_leave_a_snapshot_there():
    replica = Copying({}, copiers=0, kv_tokens=4096, has_state=True)
    for number in range(3):
        replica.submit(number, text(200) + text(200, 1 + number), 2)
        replica.drain()
    assert replica.sources["device"] == 192


def test_a_preempted_request_comes_back_from_the_host():
    replica = Copying({}, kv_tokens=1024, step_tokens=1024)
    requests = [replica.submit(number, text(400, number), 500) for number in range(2)]
    replica.drain()
    assert [replica.outputs[each.request] for each in requests] == list(map(expected, requests))
    assert replica.scheduler.preemptions and replica.sources["computed"] <= 800 + 2 * PAGE_TOKENS


def test_others_decode_while_a_request_waits_for_its_pages():
    replica = Copying({}, kv_tokens=4096)
    replica.submit(0, text(10), 50)
    replica.submit(1, text(500, 1), 1)
    while 0 not in replica.finished:
        replica.launch()
        Replica.land(replica)
    assert [copy.verb for copy in replica.copies] == ["load"] and not replica.outputs[1]


def test_nothing_is_asked_for_where_computing_is_as_quick():
    replica = Copying({}, kv_tokens=4096)
    replica.cost = lambda part, step: 1e-6 * part.size(1)
    for number, length in enumerate([3000, 200]):
        replica.submit(number, text(length, number), 1)
        replica.drain()
    assert replica.verbs["load"] == 1


def test_saves_that_run_out_of_time_leave_no_gap_in_a_running_request():
    replica = Copying({}, failing=1.0, kv_tokens=8192, step_tokens=1024)
    replica.submit(0, text(40 * PAGE_TOKENS), 1000)
    while len(replica.outputs[0]) < 500:
        replica.turn()
    successor = Copying(replica.host, kv_tokens=8192)
    successor.submit(0, text(40 * PAGE_TOKENS) + replica.outputs[0], 1)
    successor.drain()
    assert successor.sources["host"] >= 40 * PAGE_TOKENS


def test_pages_that_are_offered_again_do_not_push_out_those_of_an_ended_request():
    cache = CacheManager(0, 1000, 4, has_state=False, copiers=1)

    def computed(name, pages):
        lease = cache.lease([b"%b %d" % (name, page) for page in range(pages)], cache.match([]), pages, 0)
        cache.publish(lease, pages)
        return lease

    running = computed(b"running", 300)
    (first,) = cache.copies(1, is_idle=False)
    cache.release(ended := computed(b"ended", 10))
    cache.hear(Copied(0, first.number, bytes([Tier.HOST] * 50 + [Tier.NONE] * 250)))
    (second,) = cache.copies(2, is_idle=False)
    assert second.keys == ended.keys + running.keys[50:]


def test_decodes_cause_few_saves():
    replica = Copying({}, kv_tokens=16384, requests=16, step_tokens=512)
    for number in range(16):
        replica.submit(number, text(1 + 4 * number, number), 640)
    replica.drain()
    assert len(replica.host) >= 160 and replica.verbs["save"] <= 24


@pytest.mark.parametrize("has_state", [False, True])
def test_a_request_is_handed_over_after_one_token_once_its_blocks_are_on_the_host(has_state):
    prefill, decode = (Copying(host, kv_tokens=4096, has_state=has_state, stages=2) for host in [{}] * 2)
    request = Submit(0, text(1000), Sampling(max_tokens=9), hands_over=True)
    prefill.scheduler.submit(request)
    prefill.scheduler.submit(Submit(1, text(70, 1), Sampling(max_tokens=1), hands_over=True))
    while not prefill.scheduler.handed_over:
        prefill.turn()
    decode.scheduler.submit(replace(request, generated=prefill.outputs[0], hands_over=False))
    decode.drain()
    prefill.drain()
    assert (list(prefill.scheduler.handed_over), len(prefill.outputs[0]), decode.sources["host"]) == ([0], 1, 960)
    assert prefill.outputs[0] + decode.outputs[0] == expected(request)
