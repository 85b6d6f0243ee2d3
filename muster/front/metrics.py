"""What a front counts, and the deployment's Prometheus metrics."""

import bisect
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import TypeVar, get_args

from msgspec.structs import asdict
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from muster.protocol.fronts import LATENCY_BUCKETS_S, Totals
from muster.protocol.keys import Usage
from muster.protocol.status import State, Status

T = TypeVar("T")

_RATE_WINDOW_S = 5
_HISTOGRAMS = {
    "first_token": ("muster_time_to_first_token_seconds", "From a request's arrival to its first token."),
    "between_tokens": ("muster_time_between_tokens_seconds", "From one token of a request to its next."),
}
_MODEL_HISTOGRAMS = {
    "queue": ("muster_queue_time_seconds", "From a request's arrival until a replica begins to compute it."),
    "end_to_end": ("muster_request_duration_seconds", "From a finished request's arrival to its last token."),
}
_MODEL_COUNTERS = {
    "prefix_queried": ("muster_prefix_cache_query_tokens", "Tokens in the prompts that replicas have taken up."),
    "prefix_hit": ("muster_prefix_cache_hit_tokens", "Those of them that were in the cache, and not computed."),
}
_DRAFTS = {"drafted": "Speculative tokens that were verified.", "accepted": "Those of them that were right."}
_OUTCOMES = ("finished", "failed", "cancelled", "rejected")
_BY_KEY = {
    "requests": "HTTP requests that were queued.",
    "rejected": "HTTP requests that got a 429.",
    "prompt_tokens": "Tokens in the prompts that were computed.",
    "cached_tokens": "Those of them that were in the cache.",
    "generated_tokens": "Tokens generated.",
}


class Metrics:
    """Plain sums, since those of all fronts are added up. One that is kept by model has the key `sum/model's name`."""

    def __init__(self) -> None:
        self.totals = Totals(
            defaultdict(float), defaultdict(_empty_histogram, {key: _empty_histogram() for key in _HISTOGRAMS})
        )
        self._names: dict[int, str] = defaultdict(str)
        self._seconds: deque[list[int]] = deque(maxlen=_RATE_WINDOW_S + 1)  # [second, tokens in it]

    def name_model(self, model: int, name: str) -> None:
        self._names[model] = name
        for key in _MODEL_COUNTERS:
            self.count(key, 0, model)
        for key in _MODEL_HISTOGRAMS:
            self.totals.histograms.setdefault(f"{key}/{name}", _empty_histogram())

    def count(self, key: str, amount: int = 1, model: int | None = None) -> None:
        self.totals.counts[key if model is None else f"{key}/{self._names[model]}"] += amount

    def observe(self, key: str, seconds: float, model: int | None = None) -> None:
        histogram = self.totals.histograms[key if model is None else f"{key}/{self._names[model]}"]
        histogram[bisect.bisect_left(LATENCY_BUCKETS_S, seconds)] += 1
        histogram[-1] += seconds

    def looked_up(self, prompt_tokens: int, cached: int, model: int) -> None:
        self.count("prefix_queried", prompt_tokens, model)
        self.count("prefix_hit", cached, model)

    def generated(self, tokens: int, now: float) -> None:
        self.count("generated_tokens", tokens)
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append([int(now), 0])
        self._seconds[-1][1] += tokens

    def tokens_per_s(self, now: float) -> float:
        first = int(now) - _RATE_WINDOW_S
        return sum(tokens for second, tokens in self._seconds if second >= first) / (now - first)


def exposition(status: Status, totals: Totals, usage: Mapping[str, Usage]) -> bytes:
    return b"".join(
        map(generate_latest, (_Collector(status, totals), _HealthCollector(status), _UsageCollector(usage)))
    )


def joined(expositions: Mapping[str, bytes], unanswered: int) -> bytes:
    """Those of the deployments on one port, by name, as one in which each sample has its deployment."""
    families: dict[str, Metric] = {}
    for deployment, text in sorted(expositions.items()):
        for family in text_string_to_metric_families(text.decode()):
            samples = [each._replace(labels={"deployment": deployment, **each.labels}) for each in family.samples]
            families.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples += samples
    about = "Deployments on this port that gave no metrics."
    return generate_latest(
        _Fixed([*families.values(), GaugeMetricFamily("muster_deployments_unanswered", about, unanswered)])
    )


def _empty_histogram() -> list[float]:
    return [0] * (len(LATENCY_BUCKETS_S) + 2)


def _buckets(histogram: list[float]) -> tuple[list[tuple[str, float]], float]:
    *counts, seconds = histogram
    bounds = [*map(floatToGoString, LATENCY_BUCKETS_S), "+Inf"]
    return list(zip(bounds, itertools.accumulate(counts), strict=True)), seconds


def _by_model(key: str, sums: Mapping[str, T]) -> list[tuple[str, T]]:
    return [(name.removeprefix(f"{key}/"), value) for name, value in sums.items() if name.startswith(f"{key}/")]


class _Fixed(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class _HealthCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status, who = self._status, ["rank", "node"]
        steps = CounterMetricFamily("muster_rank_steps", "Steps that a rank has finished.", labels=who)
        seconds = CounterMetricFamily("muster_rank_step_seconds", "The time that they took.", labels=who)
        ratio = GaugeMetricFamily("muster_rank_slowdown_ratio", "A rank's time over that of its peers.", labels=who)
        for rank in status.ranks:
            for family, value in ((steps, rank.steps), (seconds, rank.step_s), (ratio, rank.slowdown)):
                if value is not None:
                    family.add_metric([str(rank.rank), rank.node], value)
        yield from (steps, seconds, ratio)

        states = {(rank.node, rank.gpu_device): "ok" for rank in status.ranks if rank.gpu_device}
        states |= {(each.incident.node, each.incident.gpu or ""): each.state for each in status.unwell}
        about = "1 for the state of each GPU in use, and of each GPU or node that is not well."
        hardware = GaugeMetricFamily("muster_hardware_state", about, labels=["node", "gpu", "state"])
        for part, state in states.items():
            hardware.add_metric([*part, state], 1)
        about = "When each signal last came."
        signals = GaugeMetricFamily("muster_incident_timestamp_seconds", about, labels=["node", "gpu", "signal"])
        for labels, time in {(each.node, each.gpu or "", each.signal): each.time for each in status.incidents}.items():
            signals.add_metric(labels, time)
        is_open = any(each.state == "suspect" for each in status.unwell)
        yield from (hardware, signals)
        yield GaugeMetricFamily("muster_breaker_open", "1 while no more hardware may be retired.", is_open)


class _UsageCollector(Collector):
    def __init__(self, usage: Mapping[str, Usage]) -> None:
        self._usage = usage

    def collect(self) -> Iterator[Metric]:
        for field, about in _BY_KEY.items():
            family = CounterMetricFamily(f"muster_key_{field}", about, labels=["key"])
            for name, usage in self._usage.items():
                family.add_metric([name], getattr(usage, field))
            yield family


class _Collector(Collector):
    def __init__(self, status: Status, totals: Totals) -> None:
        self._status, self._totals = status, totals

    def collect(self) -> Iterator[Metric]:
        status, counts = self._status, self._totals.counts
        for key, (name, about) in _HISTOGRAMS.items():
            yield HistogramMetricFamily(name, about, *_buckets(self._totals.histograms[key]))
        for key, (name, about) in _MODEL_HISTOGRAMS.items():
            times = HistogramMetricFamily(name, about, labels=["model"])
            for model, histogram in _by_model(key, self._totals.histograms):
                times.add_metric([model], *_buckets(histogram))
            yield times
        for key, (name, about) in _MODEL_COUNTERS.items():
            tokens = CounterMetricFamily(name, about, labels=["model"])
            for model, count in _by_model(key, counts):
                tokens.add_metric([model], count)
            yield tokens
        for key, about in _DRAFTS.items():
            tokens = CounterMetricFamily(f"muster_{key}_tokens", about, labels=["model"])
            tokens.add_metric([status.model], getattr(status.speculation, key))
            yield tokens
        about = "Requests' tokens by where they came from, each time that one began."
        sources = CounterMetricFamily("muster_cache_tokens", about, labels=["source"])
        for name, count in asdict(status.cache).items():
            sources.add_metric([name.removesuffix("_tokens")], count)
        yield sources
        requests = CounterMetricFamily("muster_requests", "Requests that have ended.", labels=["outcome"])
        for outcome in _OUTCOMES:  # also at 0, since increase() misses the first count of a new series
            requests.add_metric([outcome], counts.get(outcome, 0))
        yield requests
        yield CounterMetricFamily("muster_prompt_tokens", "Tokens in accepted prompts.", counts.get("prompt_tokens", 0))
        yield CounterMetricFamily("muster_generated_tokens", "Tokens generated.", status.generated_tokens)
        yield CounterMetricFamily("muster_restarts", "Restarts of any replica.", status.restarts)
        yield GaugeMetricFamily("muster_requests_running", "Requests that a replica is working on.", status.running)
        yield GaugeMetricFamily("muster_requests_waiting", "Requests in the queue.", status.waiting)

        state = GaugeMetricFamily("muster_state", "1 for the deployment's state.", labels=["state"])
        for name in get_args(State):
            state.add_metric([name], name == status.state)
        used = GaugeMetricFamily("muster_kv_tokens_used", "KV cache held by requests.", labels=["replica"])
        capacity = GaugeMetricFamily("muster_kv_tokens", "KV cache capacity.", labels=["replica"])
        for replica in status.replicas:
            used.add_metric([str(replica.id)], replica.kv_tokens_used)
            capacity.add_metric([str(replica.id)], replica.kv_tokens)
        yield from (state, used, capacity)

        labels = ["rank", "node"]
        states = GaugeMetricFamily("muster_rank_state", "1 for each rank's state.", labels=[*labels, "state"])
        memory = GaugeMetricFamily("muster_rank_memory_bytes", "A rank's resident host memory.", labels=labels)
        gpu_memory = GaugeMetricFamily("muster_gpu_memory_used_bytes", "Memory in use on a rank's GPU.", labels=labels)
        heat = GaugeMetricFamily("muster_gpu_temperature_celsius", "The temperature of a rank's GPU.", labels=labels)
        for rank in status.ranks:
            who = [str(rank.rank), rank.node]
            states.add_metric([*who, rank.state], 1)
            readings = [(memory, rank.memory_bytes)]
            if rank.gpu is not None:
                readings += [(gpu_memory, rank.gpu.memory_used_bytes), (heat, rank.gpu.temperature_c)]
            for family, value in readings:
                if value is not None:
                    family.add_metric(who, value)
        yield from (states, memory, gpu_memory, heat)
