"""Ray nodes that muster starts itself. They report to nobody, and end with the process that made them.

Imports no Ray, so that Ray can be starting while this process does other work.
"""

import errno
import os
import secrets
import shutil
import tempfile
import time
from pathlib import Path

from muster.cluster import ray_node
from muster.cluster.ray_node import NodeSpec
from muster.errors import ClusterError
from muster.system.children import Child, NoAnswer
from muster.system.network import LOOPBACK, without_proxy
from muster.system.processes import with_muster

_START_S = 120  # the least that a node gets to start, however short --cluster-timeout is
_STOP_S = 20
_MAX_FOLDER_CHARS = 38  # Ray adds about 68 for its sockets, whose paths stop at 107
_LEAST_FREE_BYTES = 4 << 20
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this keeps Ray from seeking an address of its own by aiming a socket at a public resolver.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_DEFAULTS = {"RAY_worker_niceness": "0"}  # Ray's own is 15, which would put the ranks behind all else on the machine
_OTHER_CLUSTER = (
    "RAY_ADDRESS",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_API_SERVER_ADDRESS",
    "RAY_REDIS_ADDRESS",
    "RAY_GCS_SERVER_PORT",
)


def short_temp_folder() -> Path:
    """A new folder that only this user can read, with a path short enough for Ray."""
    parent = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    if len(parent) + len("/muster-12345678") > _MAX_FOLDER_CHARS or not Path(parent).is_dir():
        parent = "/tmp"
    try:
        if shutil.disk_usage(parent).free < _LEAST_FREE_BYTES:
            raise OSError(errno.ENOSPC, "its disk is full")
        return Path(tempfile.mkdtemp(prefix="muster-", dir=parent)).absolute()
    except OSError as error:
        raise ClusterError(
            f"Ray cannot keep its files in {parent}: {error.strerror}. Make room, or set RAY_TMPDIR to another folder"
        ) from None


class OwnNode:
    """Making one loads Ray in another process, `start` sets it going, and `address` waits until it is up."""

    def __init__(self, token: str, timeout_s: float = _START_S) -> None:
        self._timeout_s = max(_START_S, timeout_s)
        self.folder = short_temp_folder()
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        self.on_loopback = False
        self._address: str | None = None
        own = _DEFAULTS | with_muster() | _QUIET | without_proxy() | self.credentials
        self.process = Child(ray_node.__name__, str(self.folder), environment={**own, **dict.fromkeys(_OTHER_CLUSTER)})

    def start(self, spec: NodeSpec) -> None:
        self.on_loopback = spec.host == LOOPBACK
        self.process.send(spec)

    def address(self) -> str:
        """The address of the node's cluster."""
        if self._address is None:
            try:
                self._address = str(self.process.receive(time.monotonic() + self._timeout_s))
            except NoAnswer as error:
                within = "" if error.kind == "failed" else f" within {self._timeout_s:g} s (--cluster-timeout)"
                raise ClusterError(f"Ray did not start{within}: {error}") from None
        return self._address

    def fileno(self) -> int:
        """Readable when the node is up or has failed; after `address`, when it has died."""
        return self.process.fileno()

    def last_words(self) -> str:
        """Of a node that has died."""
        try:
            return str(self.process.receive(time.monotonic()))
        except NoAnswer as error:
            return str(error)

    def close(self) -> None:
        self.process.close(_STOP_S)
        shutil.rmtree(self.folder, ignore_errors=True)


class PrivateRay(OwnNode):
    """A whole cluster, for one deployment on one machine. It starts when made, and listens on loopback alone."""

    def __init__(self, gpus: int, timeout_s: float = _START_S) -> None:
        super().__init__(secrets.token_hex(32), timeout_s)
        self.start(NodeSpec(gpus=gpus, host=LOOPBACK))
