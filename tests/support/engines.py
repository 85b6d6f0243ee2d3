"""Ways to put requests to an engine and to compare what comes back."""

import json
import random
import statistics
import time
import urllib.request
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor

import msgspec
import torch

from muster.configs.engine import EngineSettings
from muster.configs.hf_config import read_geometry
from muster.configs.layout import Layout
from muster.configs.model import ModelSettings
from muster.configs.settings import Settings
from muster.protocol.rank import WorkerSpec
from muster.protocol.requests import Sampling, Submit, Token
from muster.protocol.vitals import Vitals
from muster.protocol.wire import Endpoint
from muster.topology.inventory import Gpu, Node
from muster.topology.planner import make_plan
from muster.workers.distributed.collectives import Communicator
from muster.workers.engine.startup import copier_for, start
from muster.workers.scheduling.scheduler import Scheduler
from muster.workers.weights.resident import Resident
from tests.support.checkpoints import NEW_TOKENS, golden, golden_logits, tiny_checkpoint


def worker_spec(model, **options):
    """Rank 0's spec. `model` is a tiny checkpoint's name, a folder, or a geometry; `options` are any settings."""
    folder = tiny_checkpoint(model) if isinstance(model, str) else model
    folder, geometry = (None, model) if isinstance(model, msgspec.Struct) else (str(folder), read_geometry(folder))
    options = {"device": "cpu", "max_total_tokens": 2048, "max_decode_stall": 3600} | options

    def section(kind):
        return kind(**{name: options.pop(name) for name in kind.__struct_fields__ if name in options})

    settings = Settings(model=section(ModelSettings), layout=section(Layout), engine=section(EngineSettings))
    assert not options, f"unknown settings: {options}"
    node = Node(name="here", gpus=(Gpu(id=0, device="0"),))
    return WorkerSpec(
        rank=0,
        attempt=0,
        plan=make_plan(settings, (node,), geometry),
        geometry=geometry,
        checkpoint=folder,
        engine=settings.engine,
        health=settings.health,
        host="127.0.0.1",
        agent=Endpoint("", b""),
    )


def greedy_requests(name, **sampling):
    """The golden prompts of a tiny checkpoint, as requests."""
    wanted = Sampling(**{"max_tokens": NEW_TOKENS} | sampling)
    return [Submit(number, prompt, wanted) for number, (prompt, _) in enumerate(golden(name))]


def ids(outputs):
    return [[token.id for token in tokens] for tokens in outputs]


def random_requests(lengths, vocab, **sampling):
    return [
        Submit(number, random.Random(number).choices(range(vocab), k=length), Sampling(**sampling))
        for number, length in enumerate(lengths)
    ]


def teacher_forced(name):
    """Two-token requests from every point of the golden outputs, and transformers' answers with all log-probabilities.

    Unlike one long request, these still compare each position after rounding has changed a token.
    """
    requests, answers = [], []
    for (prompt, tokens), logits in zip(golden(name), golden_logits(name), strict=True):
        rows = logits.log_softmax(1).tolist()
        steps = [Token(0, id, None, row[id], tuple(enumerate(row))) for id, row in zip(tokens, rows, strict=True)]
        for known in range(NEW_TOKENS - 1):
            requests.append(Submit(len(requests), prompt + tokens[:known], Sampling(max_tokens=2, logprobs=20)))
            answers.append(steps[known : known + 2])
    return requests, answers


def without_choices(name, folder):
    """A checkpoint's weights with every token selected and every expert active, so that rounding can flip nothing."""
    for file in tiny_checkpoint(name).glob("model*"):
        (folder / file.name).symlink_to(file)
    config = json.loads((tiny_checkpoint(name) / "config.json").read_text())
    config |= {"index_topk": 256, "num_experts_per_tok": config["n_routed_experts"], "n_group": 1, "topk_group": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def median_error(what, errors):
    median = statistics.median(errors)
    print(f"{what}: {len(errors)} positions, median {median:.4f}, worst {max(errors):.4f}")
    return median


def logprob_errors(outputs, baseline, first=0):
    """The mean gap between the alternatives of each token from `first` on, for as long as the contexts are equal."""
    errors = []
    for ours, theirs in zip(outputs, baseline, strict=True):
        for place, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            known = dict(other.alternatives)
            gaps = [abs(value - known[id]) for id, value in one.alternatives if id in known]
            if place >= first:
                errors.append(statistics.mean(gaps) if gaps else float("inf"))
            if one.id != other.id:
                break
    return errors


def over_http(deployment, requests):
    """As `LocalEngine.run`, for greedy requests to a deployment."""

    def ask(request):
        return _tokens(request, _generate(deployment, request.prompt, request.sampling))

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(ask, requests))


def as_one_batch(deployment, requests):
    """The same for requests that sample alike, which then arrive at once and in their order."""
    replies = _generate(deployment, [request.prompt for request in requests], requests[0].sampling)
    return [_tokens(*pair) for pair in zip(requests, replies, strict=True)]


def _generate(deployment, input_ids, sampling):
    body = {
        "input_ids": input_ids,
        "sampling_params": {"temperature": 0, "max_new_tokens": sampling.max_tokens, "ignore_eos": True},
        "return_logprob": True,
        "top_logprobs_num": sampling.logprobs or 1,
    }
    post = urllib.request.Request(
        f"{deployment.url}/generate", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(post, timeout=120) as reply:
        return json.load(reply)


def _tokens(request, reply):
    meta = reply["meta_info"]
    return [
        Token(request.request, id, None, logprob, tuple((other, value) for value, other, _ in best))
        for (logprob, id, _), best in zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
    ]


def take_drafts_in_turn(engine, counts):
    """Sets each step's number of drafts, so that no clock decides what is tested."""
    engine.scheduler.draft_count.choose = lambda batch: counts[len(engine.steps) % len(counts)]


class Rerun:
    """Stands in for CUDA graphs on a CPU: a replay does the work again, at the sizes that were recorded."""

    def record(self, work, in_pieces):
        work()
        return work


def capture(runner, token_sizes, batch_sizes):
    runner.use_graphs(token_sizes, batch_sizes, Rerun(), prefill=True)
    while runner.uncaptured:
        runner.capture_next()


class LocalEngine:
    """One rank inside the test's own process, with no sockets between its scheduler and its runner."""

    def __init__(self, model, node=None, **options):
        """`node` keeps a host tier for it."""
        self.spec, self.vitals = worker_spec(model, **options | ({"host_cache_gib": 1} if node else {})), Vitals()
        if node:
            self.spec = msgspec.structs.replace(self.spec, agent=Endpoint("", node.keys.public))
        device = torch.device("cuda", 0) if self.spec.plan.device == "cuda" else torch.device("cpu")
        peers = Communicator(self.spec.plan.mesh, 0, self.vitals)
        resident = Resident(self.spec, device, self.vitals)
        self.runner, self.capacity, self.ready = start(self.spec, resident, peers, self.vitals)
        self.scheduler, self.copier = Scheduler(self.capacity), copier_for(self.spec, self.runner.stage, resident)
        self.steps = []  # each with whether it was replayed from a graph
        self.outcomes = []

    def _next_step(self):
        for allowance in self.runner.masks.allowances():
            self.scheduler.allow(allowance)
        if self.copier:
            for copied in self.copier.done():
                self.scheduler.copied(copied)
        return self.scheduler.next_step()

    def _start_copies(self):
        for copy in self.scheduler.next_copies():
            self.copier.start(copy)

    def run(self, requests):
        """Each request's tokens. As many steps are kept in flight as the scheduler allows, on a CPU too."""
        for request in requests:
            assert self.scheduler.submit(request) is None
        outputs, flight = defaultdict(list), deque()
        while True:
            while step := self._next_step():
                flight.append(self.runner.launch(step))
                self.steps.append((step, flight[-1].replayed))
                self._start_copies()
            self._start_copies()
            if not flight and (self.runner.masks.busy or self.scheduler.is_copying):
                time.sleep(0.001)
                continue
            if not flight:
                assert self.scheduler.running == self.scheduler.waiting == self.scheduler.used_tokens == 0
                return [outputs[request.request] for request in requests]
            self.outcomes.append(flight.popleft().outcome())
            for token in self.scheduler.commit(self.outcomes[-1]):
                outputs[token.request].append(token)
