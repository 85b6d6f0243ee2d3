"""One round of `python -m benchmarks.faults`: streaming clients, random faults and changes, and what went wrong."""

import random
from collections.abc import Callable, Collection

import msgspec

from benchmarks.faults.changes import Change
from benchmarks.faults.events import Injection, Saboteur, Target, plan_bursts
from benchmarks.faults.traffic import Traffic
from benchmarks.faults.usage import Usage, growth, settled_usage
from muster.configs.settings import Settings
from muster.configs.source import find_model
from muster.configs.wording import counted
from muster.launcher.api.deployment import Deployment

_CALM_S = 1.1  # after a rank's fault; past a second, a restart does not back off


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    first_start_s: float = 0.0
    injections: list[Injection]
    changes: list[Change]
    requests: int
    interrupted: int
    cut: int  # with their own front
    lost: int  # otherwise
    losses: list[str]  # the first few errors
    tokens: int
    wrong_tokens: int
    before: Usage  # after the first fault, which loads what recovery needs
    after: Usage
    failures: list[str]


def run_round(
    deployment: Deployment,
    settings: Settings,
    *,
    faults: int,
    changes: int,
    targets: Collection[Target],
    clients: int,
    seed: int,
    calm_s: float = _CALM_S,
    on_event: Callable[[int, Injection | Change], None] = lambda number, event: None,
) -> Outcome:
    """Its processes must be on this machine. It must allow `faults` restarts, and be detached to lose a controller."""
    rng, vocab = random.Random(seed), find_model(settings.model).geometry.vocab
    traffic = Traffic(deployment.url, vocab, clients, settings.health.load_timeout, rng)
    saboteur, bursts = Saboteur(deployment, settings, traffic, rng), plan_bursts(faults, changes, targets, rng)
    events: list[Injection | Change] = []
    usages, pause_s = [], calm_s
    for stretch in filter(None, (bursts[:1], bursts[1:])):
        with traffic.flowing():
            for burst in stretch:
                traffic.let_flow(pause_s)
                for event in (done := saboteur.strike(burst)):
                    events.append(event)
                    on_event(len(events), event)
                used_spares = any(isinstance(each, Change) or each.target == "rank" for each in done)
                pause_s = calm_s if used_spares else 0
            saboteur.operator.restore()
        usages.append(settled_usage(saboteur.await_spares))
    injections = [each for each in events if isinstance(each, Injection)]
    made = [each for each in events if isinstance(each, Change)]
    counts = {
        "request": (len(traffic.losses), "lost"),
        "token": (traffic.wrong, "wrong"),
        "fault": (sum(not each.named_rightly for each in injections), "misnamed"),
        "change": (sum(each.problem is not None for each in made), "that went wrong"),
        "restart": (saboteur.needless_restarts, "that no fault called for"),
    }
    return Outcome(
        injections=injections,
        changes=made,
        requests=traffic.requests,
        interrupted=traffic.interrupted,
        cut=traffic.cut,
        lost=len(traffic.losses),
        losses=list(dict.fromkeys(traffic.losses))[:5],
        tokens=traffic.tokens,
        wrong_tokens=traffic.wrong,
        before=usages[0],
        after=usages[-1],
        failures=[f"{counted(number, noun)} {what}" for noun, (number, what) in counts.items() if number]
        + growth(usages[0], usages[-1]),
    )
