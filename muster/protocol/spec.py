"""What a deployment is meant to be. Commands only edit this, and the controller closes the distance."""

from typing import Literal, NamedTuple

import msgspec

from muster.configs.settings import Settings
from muster.protocol.directives import Directive, Mode, WeightOp, WeightSet
from muster.protocol.status import StoredError

SCHEMA = 1


class Revision(msgspec.Struct, frozen=True, kw_only=True):
    number: int = 1
    model: int = 1  # equal for revisions whose replicas can take up each other's requests
    settings: Settings
    files: str = ""  # a word that differs if the weights' files do, and one for the other files and the template
    former_names: tuple[str, ...] = ()  # earlier values of MODEL, which are among its aliases

    @property
    def origin(self) -> str:
        """Equal for revisions that begin with the same weights."""
        return f"{self.files.partition(' ')[0]} {self.settings.model.load_format}"

    @property
    def own_names(self) -> tuple[str, ...]:
        """That requests may use, but for the former ones."""
        first, *others = self.settings.server.names_for(self.settings.model.model) or [""]
        return tuple(filter(None, [first, *(name for name in others if name not in self.former_names)]))


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """What one command asked for."""

    id: str
    summary: str  # as in "it is ..."
    details: tuple[str, ...] = ()  # each thing that differs
    revision: int | None = None
    replicas: int | None = None
    concluded: bool = False  # the deployment has settled since
    error: StoredError | None = None


class Target(NamedTuple):
    revision: int = 1
    replicas: int | None = None  # None until the first plan has been made


class Chore(msgspec.Struct, frozen=True, kw_only=True):
    """A change that the replicas make in place, between requests: sleeping, waking, or taking new weights.

    Open requests end, or at `drain_by` are cut. Then all ranks try it, and are told either to keep it or to undo it.
    """

    mode: Mode
    weight_op: WeightOp | None = None
    drain_by: float  # since the epoch
    stage: Literal["draining", "cutting", "trying", "finishing"] = "draining"


class Spec(msgspec.Struct, frozen=True, kw_only=True):
    """A stored format: fields may be added, with defaults. It holds no secret."""

    schema: int = SCHEMA
    generation: int = 1  # counts the commands' edits, and their undoing
    revisions: tuple[Revision, ...]
    target: Target = Target()
    fallback: Target | None = None  # while a change is under way: what to return to if it fails
    previous: int | None = None  # the revision that served before
    stop_by: float | None = None  # since the epoch: when open requests are no longer waited for
    changes: tuple[Change, ...] = ()  # the latest, oldest first
    mode: Mode = Mode()
    weights: dict[str, WeightSet] = {}  # by `Revision.origin`, where they have been updated in place
    chore: Chore | None = None  # under way; the last of the changes is its own
    directives: int = 0  # counts those that the ranks have had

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
        return self.mode if self.chore is None else self.chore.mode

    def weights_of(self, revision: Revision) -> WeightSet:
        return self.weights.get(revision.origin, WeightSet())

    def directive(self, revision: int) -> Directive:
        weights = self.weights_of(self.revision(revision))
        if self.chore is not None and self.chore.stage == "trying":
            return Directive(self.directives, self.chore.mode, weights, is_prepare=True, weight_op=self.chore.weight_op)
        return Directive(self.directives, self.mode, weights)

    def revision(self, number: int) -> Revision:
        return next(each for each in self.revisions if each.number == number)


def without_secrets(settings: Settings) -> Settings:
    return msgspec.structs.replace(settings, server=msgspec.structs.replace(settings.server, api_key=None))
