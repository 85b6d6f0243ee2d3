"""The command on every node but node 0, where muster forms the cluster."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator

import msgspec

from muster.cluster.forming.follower import Follower
from muster.cluster.forming.roster import Roster, find_roster, shared_token
from muster.configs.settings import Settings
from muster.errors import ClusterError, MusterError
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.status import StoredError
from muster.system.children import Child, NoAnswer, read_order
from muster.system.signals import stop_signals
from muster.system.slurm import kill_wait_s

log = logging.getLogger(__name__)

_STOP_S = 10  # what node 0 may need after its last request
_SHARE_OF_KILL_WAIT = 0.9  # more than node 0 gives its requests
_RAY_START_S = 150


def follow(settings: Settings) -> int | None:
    """With a --node-rank above 0, given or from Slurm: lends this node to node 0, and returns the status to exit with.

    Anywhere else it returns None at once. Call it in the main thread, as it handles the signals meanwhile.
    """
    if (roster := find_roster(settings)) is None or roster.node_rank == 0:
        return None
    token, timeout_s = shared_token(), settings.cluster.cluster_timeout
    if settings.cluster.detach:
        return _detach(roster, timeout_s)
    joined = "Joined as %s. Node 0 shows the output; this command ends when it does."
    follower = Follower(roster, token, timeout_s, _runs_here, lambda host: log.info(joined, host))
    patience_s = min(settings.health.drain_timeout + _STOP_S, kill_wait_s() * _SHARE_OF_KILL_WAIT)
    with stop_signals() as signals:
        signals.on_sigterm = lambda: follower.leave_within(patience_s)
        return follower.run()


def _runs_here(name: str) -> bool:
    return (entry := LocalRegistry().find(name)) is not None and entry.running


def _detach(roster: Roster, timeout_s: float) -> int:
    log.info("Node %d of %d: calling node 0 at %s", roster.node_rank, roster.nnodes, roster.address)
    with contextlib.closing(Child(__name__)) as child:
        child.send((roster, timeout_s))
        try:
            answer = msgspec.convert(child.receive(time.monotonic() + 2 * timeout_s + _RAY_START_S), str | StoredError)
        except NoAnswer as error:
            raise ClusterError(f"this node did not join: {error}") from None
    if isinstance(answer, StoredError):
        raise answer.error()
    log.info("Joined as %s. This node serves until `muster stop`.", answer)
    return 0


def main() -> Iterator[str | StoredError]:
    """As a `Child`: follows in a daemon, and answers once that has joined or failed to."""
    roster, timeout_s = read_order(tuple[Roster, float])
    answers, answer = os.pipe()
    if os.fork():
        os.close(answer)
        yield msgspec.json.decode(os.read(answers, 1 << 16), type=str | StoredError)
        return

    def tell(outcome: str | StoredError) -> None:
        if os.getsid(0) != os.getpid():  # until now, it would have ended with the command
            os.setsid()
        with contextlib.suppress(OSError):
            os.write(answer, msgspec.json.encode(outcome))

    os.close(answers)
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    try:
        status = Follower(roster, shared_token(), timeout_s, _runs_here, tell).run()
        raise ClusterError(f"node 0 ended with status {status} before this node had joined")
    except MusterError as error:
        tell(StoredError.of(error))
    finally:
        os._exit(0)
