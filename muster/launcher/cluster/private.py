"""Ray nodes that muster starts itself. They report to nobody, and end with the process that made them.

Imports no Ray, so that Ray can be starting while this process does other work.
"""

import contextlib
import os
import secrets
import select
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from muster.errors import ClusterError
from muster.launcher.cluster.ray_node import NodeSpec
from muster.launcher.network import LOOPBACK, without_proxy
from muster.launcher.processes import ProcessId, end_processes, with_muster

_START_S = 120  # the least that a node gets to start, however short --cluster-timeout is
_STOP_S = 20
_MAX_FOLDER_CHARS = 38  # Ray adds about 68 for its sockets, whose paths stop at 107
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
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(parent) + len("/muster-12345678") > _MAX_FOLDER_CHARS or not Path(parent).is_dir():
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="muster-", dir=parent)).absolute()


class OwnNode:
    """Making one loads Ray in another process, `start` sets it going, and `address` waits until it is up."""

    def __init__(self, token: str, timeout_s: float = _START_S) -> None:
        self._timeout_s = max(_START_S, timeout_s)
        self.folder = short_temp_folder()
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        self.on_loopback = False
        inherited = {name: value for name, value in with_muster().items() if name not in _OTHER_CLUSTER}
        self._log = self.folder / "node.log"
        self._address: str | None = None
        self._late = False
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "muster.launcher.cluster.ray_node", str(self.folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=_DEFAULTS | inherited | _QUIET | without_proxy() | self.credentials,
                start_new_session=True,  # Ctrl-C is for the controller, which takes things down in order
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._orders, self._reports = self._process.stdin, self._process.stdout

    def start(self, spec: NodeSpec) -> None:
        self.on_loopback = spec.host == LOOPBACK
        with contextlib.suppress(BrokenPipeError):  # `address` will say why
            self._orders.write(msgspec.json.encode(spec) + b"\n")
            self._orders.flush()

    def address(self) -> str:
        """The address of the node's cluster."""
        if self._address is None:
            answered, _, _ = select.select([self], [], [], self._timeout_s)
            self._address = self._reports.readline().decode().strip() if answered else ""
            self._late = not answered
        if not self._address:
            within = f" within {self._timeout_s:g} s (--cluster-timeout)" * self._late
            raise ClusterError(f"Ray did not start{within}: {self.last_words() or 'it printed nothing'}")
        return self._address

    def fileno(self) -> int:
        """Readable when the node is up or has failed; after `address`, when it has died."""
        return self._reports.fileno()

    def last_words(self) -> str:
        try:
            return "\n".join(self._log.read_text(errors="replace").strip().splitlines()[-5:])
        except OSError:
            return ""

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._orders.close()
        self._reports.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_S)
        if self._process.poll() is None:
            end_processes([ProcessId.of(self._process.pid)], _STOP_S)


class PrivateRay(OwnNode):
    """A whole cluster, for one deployment on one machine. It starts when made, and listens on loopback alone."""

    def __init__(self, gpus: int, timeout_s: float = _START_S) -> None:
        super().__init__(secrets.token_hex(32), timeout_s)
        self.start(NodeSpec(gpus=gpus, host=LOOPBACK))
