"""Keys for a rig, in a registry that nothing else has."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from unittest import mock

from msgspec.structs import replace

from muster.launcher.controller.keys import open_keys
from muster.protocol.keys import Key, digest_of, new_secret

OWN_SECRET = new_secret()


@contextlib.contextmanager
def issued(keys: Iterable[Key]) -> Iterator[dict[str, str]]:
    """Their secrets, by name. Deployments that start in the block admit them."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_STATE_HOME=folder):
        secrets = {key: new_secret() for key in keys}
        rows = {key.name: replace(key, digest=digest_of(secret)) for key, secret in secrets.items()}
        open_keys(on_a_cluster=False).update(lambda _: rows)
        yield {key.name: secret for key, secret in secrets.items()}


def bearer(secret: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {secret}"}
