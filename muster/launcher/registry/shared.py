"""The records of a shared cluster's deployments, in its head's key-value store and so behind Ray's own token.

Needs a connection to Ray.
"""

import msgspec
import ray

from muster.cluster.holdings import release_all
from muster.cluster.ray_internals import Store, job_is_alive
from muster.cluster.session import check_head
from muster.errors import ClusterError, ConfigError
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.records import Entry, LogLine, Record, decode_lines, decode_record, encode_lines, outdated
from muster.system.network import parse_address

_RECORDS = b"muster.records"
_LOG_BYTES = 1 << 20  # of an ended deployment; the head keeps it in memory


class ClusterRegistry:
    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self.address: str = context.gcs_address
        self.where = f"on the cluster at {self.address}"
        self.own_job: str = context.get_job_id()
        self._records, self._logs = Store(_RECORDS), Store(b"muster.logs")
        self._claims = Store(b"muster.claims")  # the store can create a key if it is absent, but not compare and swap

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

    def claim(self, record: Record) -> None:
        """Raises ConfigError if another deployment that runs has the name."""
        name = record.name
        for old in outdated(self):
            if old.name != name:
                self._records.delete(old.name)
                self._logs.delete(old.name)
                self._claims.delete(f"muster/{old.name}/", as_prefix=True)
        if self._records.create(name, msgspec.json.encode(record)):
            return None
        entry = self.find(name)
        if entry is None or entry.record.id == record.id:
            return self.write(record)
        if not entry.running and self._claims.create(succession := f"{entry.record.id}/next"):
            self.write(record)
            self._logs.delete(name)
            for key in set(self._claims.starting_with(f"muster/{name}/")) - {succession}:
                self._claims.delete(key)
            return None
        raise ConfigError(
            f"--name {name} is taken by a deployment {self.where}, launched on {entry.record.host}; "
            f"choose another, or end that one with `muster stop {name} --address ...`"
        )

    def take_over(self, record: Record, term: int) -> bool:
        """Of the controllers that ask for one term, one gets it."""
        return self._claims.create(f"{record.id}/{term}")

    def latest_term(self, record: Record) -> int:
        terms = (key.rpartition("/")[2] for key in self._claims.starting_with(f"{record.id}/"))
        return max((int(term) for term in terms if term.isdecimal()), default=0)

    def write(self, record: Record, lines: list[LogLine] | None = None) -> None:
        if lines is not None:
            self._logs.put(record.name, encode_lines(lines)[-_LOG_BYTES:])
        self._records.put(record.name, msgspec.json.encode(record))

    def bury(self, final: Record) -> None:
        release_all(final.id)
        self.write(final)

    def _read(self, name: str) -> Record | None:
        data = self._records.get(name)
        return decode_record(data, f"of {name} {self.where}") if data else None


def read_from_outside(head: str, name: str) -> Record | None:
    """Needs no connection to Ray, and so works on a node that Ray has written off."""
    check_head(parse_address(head, "Ray's address"), "the deployment's head")
    data = Store(_RECORDS, head).get(name)
    return decode_record(data, f"of {name} on the cluster at {head}") if data else None
