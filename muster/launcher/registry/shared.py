"""The records of a shared cluster's deployments, in its head's key-value store and so behind Ray's own token.

Needs a connection to Ray.
"""

from collections.abc import Mapping

import msgspec
import ray

from muster.cluster.holdings import release_all
from muster.cluster.ray_internals import Store, job_is_alive
from muster.cluster.session import check_head
from muster.errors import ClusterError, ConfigError
from muster.launcher.registry.ledger import Ledger
from muster.launcher.registry.local import LocalRegistry
from muster.launcher.registry.tables import Table, merged, open_table
from muster.protocol.records import Entry, LogLine, Record, decode_lines, decode_record, encode_lines, entries, outdated
from muster.protocol.shares import Quota
from muster.system.network import parse_address

_RECORDS = b"muster.records"  # by name: a deployment's first record, and then its last
_CLAIMS = b"muster.claims"  # each one's ledger, and who has taken the name of one that ended
_LOG_BYTES = 1 << 20  # of an ended deployment; the head keeps it in memory


class ClusterRegistry:
    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self.address: str = context.gcs_address
        self.where = f"on the cluster at {self.address}"
        self.own_job: str = context.get_job_id()
        self._records, self._logs = Store(_RECORDS), Store(b"muster.logs")
        self._claims = Store(_CLAIMS)

    def names(self) -> list[str]:
        return self._records.starting_with()

    def find(self, name: str) -> Entry | None:
        if (record := self._read(name)) is None:
            return None
        running = record.final is None and (record.detached or job_is_alive(record.job))
        if record.final is None and not running and self._read(name) != record:
            return self.find(name)  # it has written its last record and left since, or another has taken the name
        return Entry(record, running)

    def kept_lines(self, record: Record) -> list[LogLine]:
        local = LocalRegistry()
        if (entry := local.find(record.name)) and entry.record.id == record.id and (lines := local.kept_lines(record)):
            return lines
        if record.final is None:
            raise ClusterError(
                f"the controller of {record.name} is gone or does not answer, and its log is on {record.host}; "
                f"run `muster logs {record.name}` there"
            )
        return decode_lines(self._logs.get(record.name) or b"")

    def running(self) -> list[Record]:
        return [entry.record for entry in entries(self) if entry.running]

    def quotas(self, copy: Mapping[str, Quota]) -> dict[str, Quota]:
        """By team. It also puts back what the head has lost of `copy`."""
        return open_quotas().update(lambda stored: merged(stored, copy))

    def claim(self, record: Record) -> bool:
        """False if this very deployment has ended. Raises ConfigError if another that runs has the name."""
        name = record.name
        for old in outdated(self):
            if old.name != name:
                self._records.delete(old.name)
                self._logs.delete(old.name)
                self._claims.delete(f"muster/{old.name}/", as_prefix=True)
        if self._records.create(name, msgspec.json.encode(record)):
            return True
        if (entry := self.find(name)) is None:
            self._write(record)
            return True
        if entry.record.id == record.id:
            return entry.record.final is None
        if not entry.running and self._claims.create(succession := f"{entry.record.id}/next"):
            self._write(record)
            self._logs.delete(name)
            for key in set(self._claims.starting_with(f"muster/{name}/")) - {succession}:
                self._claims.delete(key)
            return True
        raise ConfigError(
            f"--name {name} is taken by a deployment {self.where}, launched on {entry.record.host}; "
            f"choose another, or end that one with `muster stop {name} --address ...`"
        )

    def ledger(self, record: Record) -> Ledger:
        return Ledger(self._claims, record.id)

    def end(self, final: Record, lines: list[LogLine] | None = None) -> None:
        if (named := self._read(final.name)) is None or named.id == final.id:
            if lines is not None:
                self._logs.put(final.name, encode_lines(lines)[-_LOG_BYTES:])
            self._write(final)
        ledger = self.ledger(final)
        ledger.drop(ledger.slots())

    def bury(self, final: Record) -> None:
        self.ledger(final).claim_next(final.term)  # its controller may only be cut off
        release_all(final.id)
        self.end(final)

    def _write(self, record: Record) -> None:
        self._records.put(record.name, msgspec.json.encode(record))

    def _read(self, name: str) -> Record | None:
        return _newest(self._records, self._claims, name, self.where)


class RecordsFromOutside:
    """Needs no connection to Ray, and so works on a node that Ray has written off."""

    def __init__(self, head: str) -> None:
        check_head(parse_address(head, "Ray's address"), "the deployment's head")
        self._head, self._records, self._claims = head, Store(_RECORDS, head), Store(_CLAIMS, head)

    def read(self, name: str) -> Record | None:
        return _newest(self._records, self._claims, name, f"on the cluster at {self._head}")

    def ledger(self, record: Record) -> Ledger:
        return Ledger(self._claims, record.id)


def open_quotas() -> Table[Quota]:
    return open_table("quotas", Quota, on_a_cluster=True)


def _newest(records: Store, claims: Store, name: str, where: str) -> Record | None:
    def named() -> Record | None:
        return decode_record(data, f"of {name} {where}") if (data := records.get(name)) else None

    if (record := named()) is None or record.final is not None:
        return record
    return Ledger(claims, record.id).newest() or named()  # it may have ended between the two reads
