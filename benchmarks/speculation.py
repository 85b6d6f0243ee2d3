"""What speculation gains, on one device, through the scheduler, which picks the number of drafts itself.

python -m benchmarks.speculation nextn benchmarks/models/deepseek-v3.2-rank
    Random weights accept nothing, so three of them are replaced: the model then counts upwards with a known chance,
    and its NextN layer always drafts that. Every layer still does its whole work.
python -m benchmarks.speculation server benchmarks/models/deepseek-v3.2-rank
    Serves that model on port 30000, for `muster bench compare`. A greedy request accepts every draft.
python -m benchmarks.speculation ngram HuggingFaceTB/SmolLM2-135M-Instruct
    A trained model is asked to edit given texts.
"""

import gc
import math
import random
import signal
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch

from muster.bench.shapes import Decode
from muster.bench.step.timing import Bench
from muster.configs.options import load_settings
from muster.protocol.rank import WorkerSpec
from muster.protocol.requests import Sampling, Submit, Token
from muster.workers.engine.runner import Launched
from muster.workers.models.stage import Stage
from muster.workers.scheduling.scheduler import Scheduler
from muster.workers.weights.loader import Loader
from muster.workers.weights.resident import Resident
from tests.support.deployments import deploy

CHANCE = 0.8  # that a draft is accepted, if all before it were
LOUDNESS = 64.0  # of the embedding beside what the layers add to it
SHAPES = ((1, 8192, 1000), (8, 2048, 600), (32, 2048, 600), (96, 512, 600))  # batch, prompt and reply

CODE = """def total_price(items, tax_rate):
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
    return round(total * (1 + tax_rate), 2)
"""
PROSE = (
    "The libary opens at nine on weekdays and at ten on Saturdays. Members may borow up to twelve books at a time, "
    "and can renew them twice unless somone else has asked for them. Late returns cost twenty cents a day."
)
RECORD = '{"name": "worker", "replicas": 2, "image": "base:1.4", "ports": [8000, 8001], "restart": "always"}'
EDITS = {
    "code": f"Rewrite this function with the variable `total` renamed to `subtotal`.\n\n```python\n{CODE}```",
    "prose": f"Correct the spelling in this text, and change nothing else.\n\n{PROSE}",
    "JSON": f'Rewrite this JSON with "replicas" set to 5.\n\n{RECORD}',
}


def serve(bench: Bench, scheduler: Scheduler, requests: list[Submit]) -> Iterator[list[Token]]:
    """The tokens of each step."""
    for request in requests:
        if refusal := scheduler.submit(request):
            sys.exit(refusal.reason)
    flight: deque[Launched] = deque()
    while True:
        while step := scheduler.next_step():
            flight.append(bench.runner.launch(step))
        if not flight:
            return
        yield scheduler.commit(flight.popleft().outcome())


def always_drafting(bench: Bench) -> Scheduler:
    """For measuring acceptance, not speed."""
    scheduler = Scheduler(bench.capacity)
    scheduler.draft_count.choose = lambda batch: bench.capacity.drafts  # type: ignore[method-assign]
    return scheduler


def make_counter(stage: Stage) -> None:
    vocab, hidden = stage.geometry.vocab, stage.geometry.hidden
    stage._norm.fill_(1)
    stage._embedding.copy_(torch.nn.functional.rms_norm(stage._embedding, (hidden,)))
    stage._head.copy_(stage._embedding.roll(1, 0) * (math.log(CHANCE / (1 - CHANCE) * (vocab - 1)) / hidden))
    stage._embedding.mul_(LOUDNESS)
    if nextn := getattr(stage, "_nextn", None):
        nextn.join.values.zero_().diagonal().fill_(LOUDNESS)


def nextn(model: str) -> None:
    options = {"model": model, "load_format": "dummy", "max_total_tokens": 120_000}
    for algorithm in (None, "nextn"):
        bench = Bench(load_settings(options | {"speculative_algorithm": algorithm}), (), ())
        cycle = bench.decode(Decode(*SHAPES[0][:2]), False, drafts := bench.capacity.drafts)
        print(f"random weights, a step with {drafts} drafts: {cycle.ms:.3f} ms")
        make_counter(bench.runner.stage)
        for batch, prompt, reply in SHAPES:
            scheduler, vocab = Scheduler(bench.capacity), range(bench.capacity.vocab)
            requests = [
                Submit(n, random.choices(vocab, k=prompt), Sampling(max_tokens=reply, temperature=1.0, seed=n))
                for n in range(batch)
            ]
            steps = []  # in which every request decodes
            for tokens in serve(bench, scheduler, requests):
                if len({token.request for token in tokens}) == batch:
                    steps.append((time.perf_counter(), len(tokens)))
            made, seconds = sum(count for _, count in steps[1:]), steps[-1][0] - steps[0][0]
            print(
                f"{bench.device_name}, {algorithm or 'plain'}, {batch} x {prompt}: "
                f"{made / seconds:.0f} tokens/s, {made / batch / (len(steps) - 1):.2f} a step, "
                f"{scheduler.accepted} of {scheduler.drafted} drafts accepted",
                flush=True,
            )
        del bench
        gc.collect()


def load_a_counter(_: WorkerSpec) -> None:
    """The weights are changed before the rank seals them."""
    lay_out, fill, stages = Resident._lay_out, Loader.fill, []

    def lay_out_and_keep(*arguments: Any) -> Stage:
        stages.append(lay_out(*arguments))
        return stages[-1]

    def fill_and_change(*arguments: Any) -> None:
        fill(*arguments)
        make_counter(stages[-1])

    Resident._lay_out, Loader.fill = lay_out_and_keep, fill_and_change  # type: ignore[method-assign, assignment]


def server(model: str) -> None:
    options = {"load_format": "dummy", "max_total_tokens": 330_000, "speculative_algorithm": "nextn"}
    with deploy(model, before=load_a_counter, device="auto", port=30000, **options):
        signal.pause()


def ngram(model: str) -> None:
    import transformers

    tokenizer, replies = transformers.AutoTokenizer.from_pretrained(model), defaultdict(set)
    sampling = Sampling(max_tokens=128, stop_ids=(tokenizer.eos_token_id,))
    for algorithm in (None, "ngram"):
        bench = Bench(load_settings({"model": model, "speculative_algorithm": algorithm, "dtype": "float32"}), (), ())
        for name, task in EDITS.items():
            chat = tokenizer.apply_chat_template([{"role": "user", "content": task}], add_generation_prompt=True)
            scheduler = always_drafting(bench)
            steps = [tokens for tokens in serve(bench, scheduler, [Submit(0, chat["input_ids"], sampling)]) if tokens]
            replies[name].add(reply := tuple(token.id for tokens in steps for token in tokens))
            if algorithm:
                print(
                    f"{name}: {len(reply)} tokens in {len(steps)} steps, {scheduler.accepted} of {scheduler.drafted} "
                    f"drafts accepted, {'the same as' if len(replies[name]) == 1 else 'UNLIKE'} the plain reply"
                )


if __name__ == "__main__":
    commands = {"nextn": nextn, "server": server, "ngram": ngram}
    if len(sys.argv) != 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](sys.argv[2])
