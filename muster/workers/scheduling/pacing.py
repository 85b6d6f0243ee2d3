"""How much a step takes on, judged by how long earlier steps took."""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

LEAST_CHUNK = 256
_FIRST_CHUNK = 512
_FIRST_TOKEN_S = 2e-4  # until one has been timed

_STINT = 4  # steps in a row with one number of drafts. The first verifies another number's, and says nothing.
_PROBE_EVERY = 64  # stints
_KEPT_TIMES = 5
_FADE = 0.98  # of what earlier steps have shown, at each step
_HOPE = 0.5  # accepted drafts that are always counted in, and prevail once the real ones have faded


class ChunkLimit:
    """The most tokens in a step that decoding requests must wait for."""

    def __init__(self, target_s: float, sizes: Sequence[int]) -> None:
        """`sizes` are those of the graphs, ascending, if prefill replays from any. The limit then fills one."""
        self._target_s, self._sizes = target_s, sizes
        self._fitting = float(_FIRST_CHUNK)
        self._least_s = 0.0

    @property
    def tokens(self) -> int:
        fitting = max(round(self._fitting), LEAST_CHUNK)
        return max((size for size in self._sizes if size <= fitting), default=fitting)

    def observe(self, tokens: int, prefill_tokens: int, seconds: float) -> None:
        """Takes the size and the time of a step with prefill in it."""
        if prefill_tokens <= LEAST_CHUNK:
            self._least_s = seconds
        # Where the smallest step is already too slow, most of its time is fixed, and small chunks only repeat that.
        allowed_s = max(self._target_s, 2 * self._least_s)
        fitting = tokens * allowed_s / max(seconds, 1e-9)
        self._fitting = min(self._fitting, fitting) if seconds > allowed_s else max(self._fitting, fitting)


class PrefillTime:
    """What computing a token takes, which a copy from a cache must beat."""

    def __init__(self) -> None:
        self._tokens, self._seconds = 1.0, _FIRST_TOKEN_S

    @property
    def token_s(self) -> float:
        return self._seconds / self._tokens

    def observe(self, tokens: int, seconds: float) -> None:
        """Takes the size and the time of a step with prefill in it."""
        self._tokens, self._seconds = _FADE * self._tokens + tokens, _FADE * self._seconds + seconds


class DraftCount:
    """The number of drafts that yields the most tokens a second, for each size of batch. It may be none.

    A new size tries every number in turn. A rare probe then keeps the times fresh. Drafts that were given up are tried
    again as their failures fade, which is the sooner the less they cost.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._steps: Counter[int] = Counter()  # by size
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT_TIMES))
        # For each depth: how often all drafts before it were accepted, and how often it then was too.
        self._reached, self._accepted = [0.0] * most, [0.0] * most

    def choose(self, batch: int) -> int:
        if not self._most:
            return 0
        size = _size(batch)
        stint, self._steps[size] = self._steps[size] // _STINT, self._steps[size] + 1
        if stint <= self._most:
            return self._most - stint
        if stint % _PROBE_EVERY == 0:
            return self._most - (stint // _PROBE_EVERY - 1) % (self._most + 1)
        counts = zip(self._accepted, self._reached, strict=True)
        chances = ((accepted + _HOPE) / (reached + _HOPE) for accepted, reached in counts)
        yields = accumulate(accumulate(chances, mul), initial=1.0)
        speeds = {
            drafts: tokens / max(statistics.median(times), 1e-9)
            for drafts, tokens in enumerate(yields)
            if (times := self._seconds[size, drafts])
        }
        return max(speeds, key=speeds.__getitem__, default=0)

    def observe_runs(self, drafts: int, lengths: Sequence[int]) -> None:
        """Takes the lengths of the runs of a step's decodes, each of which had room for `drafts`."""
        for depth in range(self._most):
            reached = [length for length in lengths if depth < min(length, drafts)]
            self._reached[depth] = _FADE * self._reached[depth] + len(reached)
            self._accepted[depth] = _FADE * self._accepted[depth] + sum(length > depth + 1 for length in reached)

    def observe_time(self, batch: int, drafts: int, seconds: float) -> None:
        """Takes the time of a step without prefill that verified as many drafts as it made."""
        self._seconds[_size(batch), drafts].append(seconds)


def _size(batch: int) -> int:
    """Batches within a quarter of each other share their figures."""
    return round(3 * math.log2(batch))
