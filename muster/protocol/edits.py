"""Every way to change a deployment. Commands, HTTP routes and the autoscaler put these in the controller's queue."""

import secrets

import msgspec

from muster.configs.settings import Settings
from muster.protocol.directives import Place, WeightOp
from muster.protocol.spec import Change, Content
from muster.protocol.status import StoredError


class _Edit(msgspec.Struct, frozen=True, kw_only=True, tag=True, forbid_unknown_fields=True):
    id: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))  # it is made once, however often it is sent
    by: str | None = None  # the user whose command it is


class Scale(_Edit, frozen=True, kw_only=True):
    replicas: int


class Autoscale(_Edit, frozen=True, kw_only=True):
    """Unlike a `Scale`, it is not undone if the replicas do not fit, and it yields to any other change."""

    replicas: int
    base: int  # the generation of the spec that it was decided on


class Update(_Edit, frozen=True, kw_only=True):
    settings: Settings
    content: Content
    replicas: int | None = None
    base: int | None = None  # the generation of the spec that the settings were made from
    keeps_key: bool = False  # they lack the API key, as the spec does
    dry_run: bool = False  # it is checked and described, and not made


class Rollback(_Edit, frozen=True, kw_only=True):
    pass


class Upgrade(_Edit, frozen=True, kw_only=True):
    version: str  # of muster


class Maintain(_Edit, frozen=True, kw_only=True):
    """What is None stays as it is, so with nothing given it only empties the prefix cache."""

    weights: Place | None = None
    cache: bool | None = None
    paused: bool | None = None
    weight_op: WeightOp | None = None


class Drain(_Edit, frozen=True, kw_only=True):
    node: str
    drained: bool


Edit = Scale | Autoscale | Update | Rollback | Upgrade | Maintain | Drain


class Outcome(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Where an edit stands. With none of the first three, it waits its turn."""

    change: Change | None = None  # as it is stored
    refusal: StoredError | None = None  # nothing has changed, and nothing will
    is_outdated: bool = False  # likewise: the spec is past the edit's `base`
    unstored: str | None = None  # why the record cannot be written now
