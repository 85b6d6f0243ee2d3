"""What a deployment is meant to be. Edits change this, and the controller closes the distance."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from muster.configs.settings import Settings
from muster.configs.source import ModelSource
from muster.configs.wording import counted
from muster.protocol.directives import Directive, Mode, WeightOp, WeightSet
from muster.protocol.status import StoredError
from muster.version import __version__

SCHEMA = 2
MAIN = "main"  # the role of the pool that every deployment has
PREFILL = "prefill"  # that of the pool which computes long prompts for it


class Content(msgspec.Struct, frozen=True, kw_only=True):
    """What a revision's settings named when it was made."""

    source: ModelSource | None = None
    weights: str = ""  # differs if the weights' files have other sizes or times
    text_files: dict[str, str] | None = None  # of a folder: the digest of each file that a front reads
    template: str | None = None  # the text of the file that --chat-template names

    def is_same_model(self, other: "Content") -> bool:
        """Wherever each was found."""
        geometries = [each.source.geometry if each.source else None for each in (self, other)]
        return geometries[0] == geometries[1] and replace(self, source=None) == replace(other, source=None)


class StoredProgram(msgspec.Struct, frozen=True, kw_only=True):
    """What `muster run` starts. The values of its variables may be secret, so they are not here."""

    command: tuple[bytes, ...]  # bytes, since an argument need not be valid text
    variable_names: tuple[str, ...] = ()
    per_node: bool = False
    folder: str | None = None  # to run in
    log_folder: str
    hang_timeout_s: float | None = None


class Revision(msgspec.Struct, frozen=True, kw_only=True):
    number: int = 1
    compatibility_id: int = 1  # equal for revisions whose replicas can take up each other's requests
    settings: Settings
    content: Content = Content()
    version: str = __version__  # of muster, when it was made
    former_names: tuple[str, ...] = ()  # earlier values of MODEL, which are among its aliases
    program: StoredProgram | None = None  # in place of a model

    @property
    def origin(self) -> str:
        """Equal for revisions that begin with the same weights."""
        return f"{self.content.weights} {self.settings.model.load_format}"

    @property
    def own_names(self) -> tuple[str, ...]:
        """That requests may use, but for the former ones."""
        first, *others = self.settings.server.names_for(self.settings.model.model) or [""]
        return tuple(filter(None, [first, *(name for name in others if name not in self.former_names)]))


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """What has come of one edit."""

    id: str
    summary: str  # as in "it is ..."
    details: tuple[str, ...] = ()  # each thing that differs
    revision: int | None = None
    replicas: int | None = None
    prefill_replicas: int | None = None
    concluded: bool = False  # the deployment has settled since
    error: StoredError | None = None


class Pool(msgspec.Struct, frozen=True):
    """Replicas with one role. The ranks of a `gang` are all one replica, and fail together."""

    kind: Literal["replicated", "gang"] = "replicated"
    size: int | None = None  # in replicas; None until the first plan has been made
    min_dp: int | None = None  # a gang may run with any --dp from this up to that of its settings


class Target(msgspec.Struct, frozen=True):
    revision: int = 1
    pools: dict[str, Pool] = msgspec.field(default_factory=lambda: {MAIN: Pool()})  # by role

    @property
    def replicas(self) -> int:
        return self.pools[MAIN].size or 0

    @property
    def prefill_replicas(self) -> int:
        return self.pools.get(PREFILL, Pool()).size or 0

    @property
    def all_replicas(self) -> int:
        return self.replicas + self.prefill_replicas

    def describe(self) -> str:
        """Its counts."""
        prefill = f" and {counted(self.prefill_replicas, 'prefill replica')}" if self.prefill_replicas else ""
        return counted(self.replicas, "replica") + prefill

    def resized(self, size: int | None, role: str = MAIN) -> "Target":
        """A pool that has had replicas stays, if only to retire them."""
        if not size and role not in self.pools:
            return self
        return replace(self, pools=self.pools | {role: replace(self.pools.get(role, Pool()), size=size)})


class Maintenance(msgspec.Struct, frozen=True, kw_only=True):
    """A change that the replicas make in place, between requests: sleeping, waking, or taking new weights.

    Open requests end, or at `drain_by` are cut. Then all ranks prepare it, and are told to keep it or to undo it.
    """

    id: str  # of its change
    mode: Mode
    weight_op: WeightOp | None = None
    flushes: bool = False  # the cache's host tier too
    drain_by: float  # since the epoch
    stage: Literal["draining", "cutting", "preparing", "finishing"] = "draining"


class Spec(msgspec.Struct, frozen=True, kw_only=True):
    """A stored format: fields may be added, with defaults, and `migrations` reads older ones. It holds no secret."""

    schema: int = SCHEMA
    version: str = __version__  # of muster, which all its processes are to run
    generation: int = 1  # counts the commands' edits, and their undoing
    revisions: tuple[Revision, ...]
    target: Target = Target()
    fallback: Target | None = None  # while a change is under way: what to return to if it fails
    previous: int | None = None  # the revision that served before
    stop_by: float | None = None  # since the epoch: when open requests are no longer waited for
    changes: tuple[Change, ...] = ()  # the latest, oldest first
    mode: Mode = Mode()
    weights: dict[str, WeightSet] = {}  # by `Revision.origin`, once a rank has read them
    maintenance: Maintenance | None = None  # under way; the last of the changes is its own
    maintained: str = ""  # the id of the last that the ranks were told to keep or to undo
    key_digest: str | None = None  # of its API key, once that is no longer the one that it was launched with

    @classmethod
    def of_model(cls, first: Revision) -> "Spec":
        return cls(revisions=(first,), target=Target().resized(first.settings.scaling.prefill_replicas, PREFILL))

    @property
    def open_changes(self) -> list[Change]:
        return [each for each in self.changes if not each.concluded]

    @property
    def is_rolling(self) -> bool:
        return self.fallback is not None and self.fallback.revision != self.target.revision

    @property
    def wanted(self) -> Revision:
        return self.revision(self.target.revision)

    @property
    def next_mode(self) -> Mode:
        return self.mode if self.maintenance is None else self.maintenance.mode

    def change(self, id: str) -> Change | None:
        return next((each for each in self.changes if each.id == id), None)

    def weights_of(self, revision: Revision) -> WeightSet:
        return self.weights.get(revision.origin) or WeightSet()

    def directive(self, revision: int) -> Directive:
        weights, under_way = self.weights_of(self.revision(revision)), self.maintenance
        if under_way is not None and under_way.stage == "preparing":
            return Directive(under_way.id, under_way.mode, weights, is_prepare=True, weight_op=under_way.weight_op)
        return Directive(self.maintained, self.mode, weights)

    def revision(self, number: int) -> Revision:
        for each in self.revisions:
            if each.number == number:
                return each
        raise KeyError(f"there is no revision {number}")


def without_secrets(settings: Settings) -> Settings:
    return replace(settings, server=replace(settings.server, api_key=None))
