"""What a front counts, and the deployment's Prometheus metrics."""

import bisect
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from muster.launcher.front.messages import LATENCY_BUCKETS_S, Totals
from muster.launcher.status import State, Status

_RATE_WINDOW_S = 5
_HISTOGRAMS = {
    "first_token": ("muster_time_to_first_token_seconds", "From a request's arrival to its first token."),
    "between_tokens": ("muster_time_between_tokens_seconds", "From one token of a request to its next."),
}
_OUTCOMES = ("finished", "failed", "cancelled")


class Metrics:
    """Plain sums, since those of all fronts are added up."""

    def __init__(self) -> None:
        self.totals = Totals(defaultdict(float), {name: _empty_histogram() for name in _HISTOGRAMS})
        self._seconds: deque[list[int]] = deque(maxlen=_RATE_WINDOW_S + 1)  # [second, tokens in it]

    def count(self, name: str, amount: int = 1) -> None:
        self.totals.counts[name] += amount

    def observe(self, name: str, seconds: float) -> None:
        histogram = self.totals.histograms[name]
        histogram[bisect.bisect_left(LATENCY_BUCKETS_S, seconds)] += 1
        histogram[-1] += seconds

    def generated(self, tokens: int, now: float) -> None:
        self.count("generated_tokens", tokens)
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append([int(now), 0])
        self._seconds[-1][1] += tokens

    def tokens_per_s(self, now: float) -> float:
        first = int(now) - _RATE_WINDOW_S
        return sum(tokens for second, tokens in self._seconds if second >= first) / (now - first)


def exposition(status: Status, totals: Totals) -> bytes:
    return generate_latest(_Collector(status, totals))


def _empty_histogram() -> list[float]:
    return [0] * (len(LATENCY_BUCKETS_S) + 2)


class _Collector(Collector):
    def __init__(self, status: Status, totals: Totals) -> None:
        self._status, self._totals = status, totals

    def collect(self) -> Iterator[Metric]:
        status, counts = self._status, self._totals.counts
        bounds = [*map(floatToGoString, LATENCY_BUCKETS_S), "+Inf"]
        for key, (name, about) in _HISTOGRAMS.items():
            *buckets, seconds = self._totals.histograms[key]
            yield HistogramMetricFamily(
                name, about, list(zip(bounds, itertools.accumulate(buckets), strict=True)), seconds
            )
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
            used.add_metric([str(replica.dp_rank)], replica.kv_tokens_used)
            capacity.add_metric([str(replica.dp_rank)], replica.kv_tokens)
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
