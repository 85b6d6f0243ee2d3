"""What a deployment is meant to be. Commands only edit this, and the controller closes the distance."""

from typing import NamedTuple

import msgspec

from muster.configs.settings import Settings

SCHEMA = 1


class Revision(msgspec.Struct, frozen=True, kw_only=True):
    number: int = 1
    model: int = 1  # equal for revisions whose replicas can take up each other's requests
    settings: Settings


class Target(NamedTuple):
    revision: int = 1
    replicas: int | None = None  # None until the first plan has been made


class Spec(msgspec.Struct, frozen=True, kw_only=True):
    """A stored format: fields may be added, with defaults. It holds no secret."""

    schema: int = SCHEMA
    generation: int = 1  # counts the edits
    revisions: tuple[Revision, ...]
    target: Target = Target()
    fallback: Target | None = None  # while a change is under way: what to return to if it fails
    previous: int | None = None  # the revision that served before
    stop_by: float | None = None  # since the epoch: when open requests are no longer waited for

    @property
    def wanted(self) -> Revision:
        return self.revision(self.target.revision)

    def revision(self, number: int) -> Revision:
        return next(each for each in self.revisions if each.number == number)


def without_secrets(settings: Settings) -> Settings:
    return msgspec.structs.replace(settings, server=msgspec.structs.replace(settings.server, api_key=None))
