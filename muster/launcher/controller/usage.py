"""What each key has used, added up over all fronts that there have been."""

from collections.abc import Collection

import msgspec

from muster.protocol.fronts import UsageReport
from muster.protocol.keys import NO_USAGE, Usage, summed
from muster.protocol.records import Record

_STORE_S = 3
_GONE = ""  # in place of a source: all fronts that have ended


class UsageBook:
    """A front reports its own sums, and the record keeps them apart, so that nothing is counted twice."""

    def __init__(self, record: Record) -> None:
        self._by_source = msgspec.json.decode(record.usage, type=dict[str, dict[str, Usage]] | None) or {}
        self.total = summed(self._by_source.values())
        self._heard: dict[str, int] = {}  # by source: up to which change
        self._is_stored, self._stored_at = True, 0.0

    def hear(self, report: UsageReport) -> None:
        for name, usage in report.by_key.items():
            own = self._by_source.setdefault(report.source, {})
            if usage != (before := own.get(name, NO_USAGE)):
                own[name], self.total[name] = usage, self.total.get(name, NO_USAGE) + usage - before
                self._is_stored = False
        if report.after <= self.heard(report):
            self._heard[report.source] = report.up_to

    def heard(self, report: UsageReport) -> int:
        """The last change up to which it has all from that report's front."""
        return self._heard.get(report.source, 0)

    def keep_apart(self, sources: Collection[str]) -> None:
        """All others have ended."""
        if ended := self._by_source.keys() - {_GONE, *sources}:
            self._by_source[_GONE] = summed(self._by_source.pop(source, {}) for source in (_GONE, *ended))

    def is_due(self, now: float) -> bool:
        return not self._is_stored and now >= self._stored_at + _STORE_S

    def to_store(self, now: float) -> msgspec.Raw:
        self._is_stored, self._stored_at = True, now
        return msgspec.Raw(msgspec.json.encode(self._by_source))
