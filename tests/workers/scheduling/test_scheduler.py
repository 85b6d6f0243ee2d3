import random
import zlib
from collections import defaultdict, deque

import pytest

from muster.configs.engine import PAGE_TOKENS
from muster.protocol.requests import Sampling, Submit
from muster.workers.engine.graphs import graph_sizes
from muster.workers.scheduling.scheduler import Capacity, Scheduler
from muster.workers.scheduling.steps import Outcome, Part, Run, Step

VOCAB = 200


def next_token(context):
    return zlib.crc32(bytes(context)) % VOCAB


def expected(submit):
    context = submit.prompt + submit.generated
    while len(context) < len(submit.prompt) + submit.sampling.max_tokens:
        context.append(next_token(context))
        if context[-1] in submit.sampling.stop_ids:
            break
    return context[len(submit.prompt) + len(submit.generated) :]


class Replica:
    """Ranks whose cache holds token ids, and whose model hashes all that a request's pages hold.

    So a page that is given out twice, or shared too early, changes somebody's output. Like a NextN layer, they also
    cache the token after each. A draft is right with the chance `luck`, and `cost` gives a step's seconds.
    """

    def __init__(self, luck=0.7, cost=lambda part, step: 0.0, **limits):
        limits = {"kv_tokens": 512, "context": 4096, "requests": 8, "step_tokens": 100, "vocab": VOCAB} | limits
        self.scheduler = Scheduler(Capacity(**limits))
        self.luck, self.cost, self.dice = luck, cost, random.Random(0)
        self.cache, self.following = defaultdict(int), {}
        self.table, self.cursors, self.flight = defaultdict(list), {}, deque()
        self.outputs, self.finished, self.steps, self.parts = defaultdict(list), {}, [], []

    def submit(self, number, prompt, max_tokens, **sampling):
        request = Submit(number, prompt, Sampling(max_tokens=max_tokens, **sampling))
        assert self.scheduler.submit(request) is None
        return request

    def slots(self, row, start, stop):
        """As far as the row has pages."""
        pages = self.table[row]
        return [
            (pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(start, min(stop, len(pages) * PAGE_TOKENS))
        ]

    def launch(self):
        if (step := self.scheduler.next_step()) is None:
            return None
        assert 0 < max(part.size(step.width) for part in step.parts) <= self.scheduler.capacity.step_tokens
        for group, part in enumerate(step.parts):
            self.flight.append(Outcome(self.run(group, part, step), seconds=self.cost(part, step), group=group))
        self.steps.append(step)
        self.parts += step.parts
        return step

    def run(self, group, part, step):
        """Rows and pages are numbered by group."""
        capacity = self.scheduler.capacity
        rows = [row for row, _ in part.decodes] + [chunk.row for chunk in part.chunks]
        assert len(set(rows)) == len(rows) and all(row < capacity.requests for row in rows)
        for row, index, page in part.pages:
            self.table[group, row][index:] = [(group, page)]

        work = []
        for row, reserved in part.decodes:
            start, tokens = self.cursors[group, row]
            assert capacity.drafts or reserved == start + 1
            work.append(((group, row), start, tokens[: step.width], len(tokens[: step.width]) - 1))
        for chunk in part.chunks:
            slots = self.slots((group, chunk.row), chunk.start, chunk.end)
            self.following.update(zip(slots, [*chunk.tokens[1:], chunk.following], strict=True))
            self.cache.update(zip(slots, chunk.tokens, strict=True))
            if chunk.following is None:
                work.append(((group, chunk.row), chunk.end - 1, chunk.tokens[-1:], 0))
        for row, start, tokens, _ in work:
            self.cache.update(zip(self.slots(row, start, start + len(tokens)), tokens, strict=False))
        return [Run(self.sample(row, start, tokens, step.drafts), drafted) for row, start, tokens, drafted in work]

    def sample(self, row, start, tokens, drafts):
        slots = self.slots(row, 0, start + len(tokens))
        held = [self.cache[slot] for slot in slots]
        run = [next_token(held[: start + 1])]
        while start + len(run) < len(held) and held[start + len(run)] == run[-1]:
            run.append(next_token(held[: start + len(run) + 1]))
        self.following.update(zip(slots[start:], run, strict=False))
        context = held[: start + 1] + run
        if self.scheduler.capacity.lookahead and start < len(slots):
            assert [self.following[slot] for slot in slots[: len(context) - 1]] == context[1:]
        for _ in range(drafts):
            context.append((next_token(context) + (0 if self.dice.random() < self.luck else 1)) % VOCAB)
        self.cursors[row] = start + len(run), context[-1 - drafts :]
        return run

    def land(self):
        """One group's outcome, which may overtake another group's."""
        if not self.flight:
            return
        group = self.dice.choice(self.flight).group if self.scheduler.capacity.groups > 1 else 0
        self.flight.remove(outcome := next(each for each in self.flight if each.group == group))
        for token in self.scheduler.commit(outcome):
            assert token.request not in self.finished
            self.outputs[token.request].append(token.id)
            if token.finish:
                self.finished[token.request] = token.finish

    def turn(self):
        while self.launch():
            pass
        self.land()

    def drain(self):
        for _ in range(20_000):
            self.turn()
            if not (self.flight or self.scheduler.running or self.scheduler.waiting):
                assert self.scheduler.used_tokens == 0
                return
        pytest.fail("the scheduler is stuck")

    @property
    def computed(self):
        return sum(part.size(1) for part in self.parts)


def text(length, seed=0):
    return list(random.Random(seed).randbytes(length).translate(bytes(i % VOCAB for i in range(256))))


def test_random_traffic_gets_the_right_tokens_and_leaks_nothing():
    preemptions = accepted = 0
    for seed in range(200):
        dice = random.Random(seed)
        room = dice.choice([64, 130, 256, 400])
        replica = Replica(
            kv_tokens=room,
            requests=dice.choice([1, 3, 8]),
            step_tokens=dice.choice([2, 37, 64, 300]),
            stages=dice.choice([1, 1, 2, 3]),
            prefix_cache=dice.random() < 0.8,
            drafts=dice.choice([0, 0, 1, 3, 16]),
            lookahead=dice.choice([0, 1]),
            groups=(1, 1, 2, 3)[seed % 4],
        )
        requests, aborted = [], set()
        for number in range(14):
            length = dice.randint(1, dice.choice([min(70, room - 1), room - 1]))
            shared = min(length, dice.choice([PAGE_TOKENS, dice.randint(0, length), dice.randint(0, length)]))
            prompt = text(room, dice.randrange(2))[:shared] + text(length - shared, 100 + number)
            stops = tuple(dice.sample(range(VOCAB), dice.choice([0, 4])))
            requests.append(replica.submit(number, prompt, dice.randint(1, min(150, room - length)), stop_ids=stops))
            for _ in range(dice.choice([0, 5, 60])):
                dice.choice([replica.launch, replica.land])()
            if dice.random() < 0.2:
                aborted.add(victim := dice.randint(0, number))
                replica.scheduler.abort(victim)
        replica.drain()
        preemptions += replica.scheduler.preemptions
        accepted += replica.scheduler.accepted
        for request in requests:
            got, wanted = replica.outputs[request.request], expected(request)
            assert got == (wanted[: len(got)] if request.request in aborted else wanted), f"seed {seed}"
            if got == wanted:
                reason = "stop" if got[-1] in request.sampling.stop_ids else "length"
                assert replica.finished[request.request] == reason
    assert preemptions > 30 and accepted > 10_000


@pytest.mark.parametrize(("stages", "groups"), [(1, 1), (2, 1), (1, 2)])
def test_a_request_of_the_whole_capacity_finishes_under_endless_small_ones(stages, groups):
    replica = Replica(kv_tokens=500, stages=stages, groups=groups)
    replica.submit(0, text(5), 30)
    whole = replica.submit(1, text(440), 60)
    for number in range(2, 400):
        replica.submit(number, text(5, number), 20)
        replica.turn()
    assert replica.outputs[1] == expected(whole) and 2 in replica.finished


@pytest.mark.parametrize(
    ("prompt", "sampling", "reason"),
    [
        (text(441), {"max_tokens": 60}, "441 tokens and max_tokens of 60 exceed the KV cache of 500"),
        (text(1), {"max_tokens": 4096}, "exceed the context length of 4096"),
        ([], {"max_tokens": 1}, "empty"),
        ([1, VOCAB], {"max_tokens": 1}, "token id 200"),
        ([-1], {"max_tokens": 1}, "token id -1"),
        ([1], {"max_tokens": 0}, "nothing to generate"),
        ([1], {"max_tokens": 1, "temperature": float("nan")}, "temperature"),
        ([1], {"max_tokens": 1, "seed": 2**63}, "seed"),
        ([1], {"max_tokens": 1, "repetition_penalty": 0.0}, "repetition_penalty"),
    ],
)
def test_a_request_that_cannot_run_is_refused_at_once(prompt, sampling, reason):
    scheduler = Replica(kv_tokens=500).scheduler
    assert reason in scheduler.submit(Submit(7, prompt, Sampling(**sampling))).reason
    assert scheduler.next_step() is None


@pytest.mark.parametrize(("launches", "where"), [(0, "queued"), (1, "prefill"), (2, "last chunk"), (6, "decode")])
def test_a_client_that_leaves_frees_its_row_and_pages(launches, where):
    replica = Replica(requests=1, kv_tokens=192)
    replica.submit(0, text(150), 40)
    for _ in range(launches):
        replica.land()
        replica.launch()
    replica.scheduler.abort(0)
    assert (replica.scheduler.running, replica.scheduler.waiting, replica.scheduler.used_tokens) == (0, 0, 0)
    heard = list(replica.outputs[0])
    following = replica.submit(1, text(150, 1), 42)
    replica.drain()
    assert replica.outputs == {0: heard, 1: expected(following)}


def test_the_next_step_is_scheduled_before_the_last_one_lands_and_sends_only_changes():
    replica = Replica()
    replica.submit(0, text(10), 5)
    assert replica.launch().parts[0].admissions
    assert replica.launch() == Step([Part(decodes=[(0, 11)])])
    assert replica.launch() is None


@pytest.mark.parametrize(("requests", "batches"), [(9, [3, 3, 3]), (7, [1, 3, 3])])
def test_a_pipeline_has_a_micro_batch_for_each_stage_and_one_that_waits_on_the_device(requests, batches):
    replica = Replica(stages=3, kv_tokens=4096, requests=9)
    for number in range(requests):
        replica.submit(number, text(5, number), 20)
    for _ in range(10):
        replica.turn()
    replica.launch()
    oldest, *others = ([row for row, _ in part.decodes] for part in replica.parts[-4:])
    assert len(replica.flight) == 4 and sorted(map(len, others)) == batches and others[-1] == oldest
    assert sorted(row for rows in others for row in rows) == list(range(requests))


def test_a_lone_request_in_a_pipeline_does_not_wait_for_its_token():
    replica = Replica(stages=3)
    replica.submit(0, text(5), 20)
    assert replica.launch().parts[0].chunks and replica.launch().parts[0].decodes and replica.launch() is None


def test_a_decode_does_not_make_a_pipeline_take_a_prompts_chunks_one_at_a_time():
    replica = Replica(stages=3, kv_tokens=4096)
    replica.submit(0, text(5), 50)
    replica.submit(1, text(2000, 1), 1)
    for _ in range(9):
        replica.turn()
    assert [len(part.decodes) for part in replica.parts[1:10]] == [0, 0, 1] * 3


def test_decodes_go_on_beside_a_long_prefill():
    replica = Replica(kv_tokens=4096)
    replica.submit(0, text(5), 50)
    replica.submit(1, text(1000, 1), 1)
    for _ in range(8):
        replica.turn()
    assert len(replica.outputs[0]) == 8 and not replica.outputs[1]


@pytest.mark.parametrize(
    ("fixed_s", "stages", "size"), [(0.01, 1, 1536), (0.01, 2, 640), (0.15, 1, 2048)], ids=["one", "two", "slow"]
)
def test_chunks_beside_a_decode_keep_to_the_stall_unless_no_chunk_can(fixed_s, stages, size):
    def cost(part, step):
        return fixed_s + part.size(1) * 5e-5

    limits = {"kv_tokens": 10**5, "context": 10**5, "step_tokens": 4096, "graph_sizes": tuple(graph_sizes(2048))}
    replica = Replica(cost=cost, stall_s=0.1, stages=stages, **limits)
    replica.submit(0, text(5), 40)
    replica.turn()
    replica.submit(1, text(90_000, 1), 1)
    replica.drain()
    last = max(place for place, part in enumerate(replica.parts) if part.decodes)
    sizes = [part.size(1) for part in replica.parts]
    assert max(sizes[: last + 1]) == sizes[last] == size and sizes[-2] == 4096


@pytest.mark.parametrize(("batch", "luck", "drafts"), [(1, 0.9, 3), (1, 0.0, 0), (8, 0.75, 1), (8, 0.2, 0)])
def test_the_number_of_drafts_settles_where_it_pays_most(batch, luck, drafts):
    def cost(part, step):
        return 1 + (0.1 if batch == 1 else 0.3 * step.drafts + 0.1) * step.drafts

    replica = Replica(luck, cost, drafts=3, kv_tokens=16384)
    for number in range(batch):
        replica.submit(number, text(5, number), 1500)
    for _ in range(200):
        replica.turn()
    assert [step.drafts for step in replica.steps[40:]].count(drafts) > 130
    replica.luck = 1.0
    for _ in range(250):
        replica.turn()
    assert drafts or all(step.drafts for step in replica.steps[420:450])


@pytest.mark.parametrize(("prefix_cache", "computed"), [(True, 130 + 2 + 2), (False, 3 * 130)])
def test_a_prefix_is_computed_once_whether_its_first_user_runs_or_has_left(prefix_cache, computed):
    replica = Replica(prefix_cache=prefix_cache, step_tokens=512)
    replica.submit(0, text(130), 1)
    replica.submit(1, text(130), 1)
    replica.drain()
    replica.submit(2, text(130), 1)
    replica.drain()
    assert replica.computed == computed


def test_the_next_turn_of_a_chat_reuses_the_generated_pages():
    replica = Replica()
    first = replica.submit(0, text(30), 100)
    replica.drain()
    before = replica.computed
    replica.submit(1, first.prompt + replica.outputs[0] + text(10), 1)
    replica.drain()
    assert replica.computed - before == 140 - 128


def groups_of(replica, requests):
    """The group that each of these (prompt, max_tokens) starts in, when they come one after the other."""
    groups = []
    for prompt, max_tokens in requests:
        begun = len(replica.steps)
        replica.submit(number := len(replica.scheduler.admitted), prompt, max_tokens)
        while not replica.outputs[number]:
            replica.turn()
        groups += [group for step in replica.steps[begun:] for group, part in enumerate(step.parts) if part.admissions]
    return groups


def test_a_long_prefix_draws_a_request_to_its_group_and_a_short_common_one_does_not():
    replica = Replica(groups=3, kv_tokens=4096, step_tokens=2048)
    common = [(text(64) + text(5, number), 500) for number in range(1, 7)]
    assert groups_of(replica, common) == [0, 1, 2] * 2
    assert groups_of(replica, [(text(1500, 9), 500), (text(1500, 9) + text(9), 500), (text(9, 8), 500)]) == [0, 0, 1]


def test_a_request_goes_to_the_group_with_most_room_even_away_from_its_prefix():
    replica = Replica(groups=2, kv_tokens=1024, step_tokens=2048)
    requests = [(text(900), 100), (text(5, 1), 100), (text(5, 2), 100), (text(900)[:640] + text(100, 3), 9)]
    assert groups_of(replica, requests) == [0, 1, 1, 1]


def test_groups_prefill_side_by_side_and_keep_to_a_graph_while_another_decodes():
    replica = Replica(groups=3, kv_tokens=8192, step_tokens=2048, graph_sizes=(1, 64, 256))
    replica.submit(0, text(5), 4)
    replica.turn()
    for number in (1, 2):
        replica.submit(number, text(4000, number), 1)
    replica.drain()
    sizes = [[part.size(1) for part in step.parts] for step in replica.steps]
    assert sizes[2:5] == [[1, 256, 256], [1, 256, 256], [0, 2048, 2048]]
