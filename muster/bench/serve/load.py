"""Putting each level of load on a server, and summing up what came back."""

import contextlib
import random
import re
import resource
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from muster.bench.serve.client import Target, connect
from muster.bench.serve.replay import Replay
from muster.bench.serve.report import Failure, Latency, Level, Pace, Report
from muster.bench.serve.requests import Form, Shape, agree_on_form, conversations
from muster.bench.serve.round import Round
from muster.bench.serve.trace import Trace
from muster.configs.wording import counted
from muster.launcher.cli.terminal import err
from muster.version import __version__

_NOT_SENT = "not sent, as requests kept timing out"
_BUSY_SHARE = 0.9
_LATE_SHARE = 0.1  # the last turns of the last conversations always wait
_MAX_REASONS = 10
_REFUSED = {
    "stream_options": "The server refuses stream_options, so it may not report its counts of tokens.",
    "ignore_eos": "The server refuses ignore_eos, so a reply can end early.",
    "temperature": "The server refuses temperature 0, so it samples as it does by default.",
}


@dataclass(frozen=True, kw_only=True)
class Load:
    paces: dict[Pace, int]  # for each level, the number of requests
    shape: Shape  # of a trace, that of its largest request
    seed: int
    trace: Trace | None = None


async def measure(target: Target, key: str, model: str | None, load: Load, timeout_s: float) -> Report:
    with contextlib.suppress(OSError, ValueError):  # the usual soft limit is 1,024 connections
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rounds: dict[Pace, Round] = {}
    async with connect(target, key, timeout_s) as client:
        with _progress("warming up", 1):
            form = await agree_on_form(client, model, load.shape, load.seed)
        silent = False
        for pace, requests in load.paces.items():
            dice = random.Random(f"{load.seed} {pace.rate or pace.concurrency}")
            with _progress(str(pace), requests) as advance:
                if load.trace and not silent:
                    done: Round = Replay(client, form, load.trace, dice, advance)
                else:
                    talks = conversations(form, load.shape, 0 if silent else requests, dice)
                    done = Round(client, form, talks, dice, advance)
                rounds[pace] = done
                await done.run(pace)
            done.failures += [_NOT_SENT] * (requests - len(done.replies) - len(done.failures))
            silent = _NOT_SENT in done.failures
            err.print(f"{pace}: {len(done.replies)} of {requests} answered in {done.duration_s:.1f} s")
    return Report(
        schema=1,
        muster=__version__,
        url=target.base_url + target.route,
        model=form.model,
        prompt_tokens=load.shape.prompt_tokens,
        new_tokens=load.shape.new_tokens,
        shared_prefix_tokens=load.shape.shared_tokens,
        prefixes=load.shape.prefixes,
        turns=load.shape.turns,
        seed=load.seed,
        trace=load.trace and {"name": load.trace.name, "speed": load.trace.speed, "scale": load.trace.scale},
        levels=[_level(pace, done) for pace, done in rounds.items()],
        warnings=list(_warnings(rounds, form, load)),
    )


@contextlib.contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=err, transient=True, refresh_per_second=2, disable=not err.is_terminal) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


def _level(pace: Pace, done: Round) -> Level:
    replies = done.replies
    prompts = [reply.prompt_tokens or 0 for reply in replies]
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    prompt_tokens, output_tokens = sum(prompts) if all(prompts) else None, sum(reply.tokens for reply in replies)
    return Level(
        concurrency=pace.concurrency or done.most_open,
        request_rate=pace.rate,
        requests=len(replies) + len(done.failures),
        failed=len(done.failures),
        duration_s=done.duration_s,
        prompt_tokens=prompt_tokens,
        cached_tokens=sum(cached) if cached else None,
        output_tokens=output_tokens,
        requests_per_s=len(replies) / done.duration_s,
        prompt_tokens_per_s=None if prompt_tokens is None else prompt_tokens / done.duration_s,
        output_tokens_per_s=output_tokens / done.duration_s,
        first_token_ms=summary(reply.arrivals[0].after_s for reply in replies),
        between_tokens_ms=summary(gap for reply in replies for gap in reply.gaps_s),
        latency_ms=summary(reply.latency_s for reply in replies),
        failures=_grouped(done.failures),
    )


def summary(seconds: Iterable[float]) -> Latency | None:
    values = np.fromiter(seconds, float) * 1e3
    if not values.size:
        return None
    p50, p90, p99 = np.percentile(values, (50, 90, 99)).tolist()
    return Latency(mean=float(values.mean()), p50=p50, p90=p90, p99=p99)


def _grouped(reasons: list[str]) -> list[Failure]:
    """Reasons that differ only in a number or an id count as one, and the first stands for them."""
    examples: dict[tuple[str, str], str] = {}
    counts: Counter[str] = Counter()
    for reason in reasons:
        head, _, rest = reason.partition(":")
        counts[examples.setdefault((head, re.sub(r"[\w-]*\d[\w-]*", "", rest)), reason)] += 1
    common = [Failure(reason=reason, count=count) for reason, count in counts.most_common(_MAX_REASONS)]
    others = len(reasons) - sum(failure["count"] for failure in common)
    return [*common, Failure(reason="other reasons", count=others)] if others else common


def _warnings(rounds: dict[Pace, Round], form: Form, load: Load) -> Iterator[str]:
    """Whatever makes the figures mean something other than what was asked for."""
    yield from (_REFUSED[name] for name in form.refused)
    replies, shape, trace = [reply for done in rounds.values() for reply in done.replies], load.shape, load.trace
    if not all(reply.counted for reply in replies):
        yield "The server did not count its tokens, so each chunk was taken for one."
    if not all(reply.per_chunk for reply in replies):
        yield "The server did not say how many tokens each chunk held, so they were spread evenly over the chunks."
    if short := sum(done.short for done in rounds.values()):
        mean, limit = statistics.fmean(reply.tokens for reply in replies), "their" if trace else shape.new_tokens
        yield f"{short} of {len(replies)} replies ended before {limit} tokens; the mean is {mean:.1f}."
    if prompts := [reply.prompt_tokens for reply in replies if reply.prompt_tokens]:
        wanted = (shape.shared_tokens + shape.prompt_tokens + shape.longest_prompt) / 2
        if trace:
            wanted = trace.scale * statistics.fmean(entry.input_length for entry in trace.entries)
        if abs((mean := statistics.fmean(prompts)) / wanted - 1) > 0.05:
            yield f"Prompts came to {mean:.0f} tokens in the mean, not {wanted:.0f}."
        cached = sum(reply.cached_tokens or 0 for reply in replies) / sum(prompts)
        if cached > 0.05 and shape.longest_prompt == shape.prompt_tokens and not trace:
            yield f"The server found {cached:.0%} of the prompts' tokens in its cache."
    elif replies:
        which = "the longest" if trace else "each"
        yield f"The server did not count the prompts' tokens; {which} prompt had {form.length} words."
    for pace, done in rounds.items():
        if done.late > _LATE_SHARE * len(done.replies):
            yield f"At {pace}, {counted(done.late, 'request')} had to wait for an earlier one's reply, and went late."
        if done.replies and done.busy_s > _BUSY_SHARE * done.duration_s:
            yield f"At {pace} this client used a whole core, so the server may be faster than it shows."
