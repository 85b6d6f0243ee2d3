"""Keeps a set of namespaces alive until standard input closes, then ends every process in its network namespace.

The namespace was made for this process, so all that is in it was started by the test that owns it.
"""

import contextlib
import itertools
import os
import signal
import sys
import time
from pathlib import Path


def residents(pid):
    """The other processes in the network namespace of `pid`."""
    namespace, found = Path(f"/proc/{pid}/ns/net").readlink(), []
    for entry in Path("/proc").iterdir():
        with contextlib.suppress(OSError):
            if entry.name.isdigit() and int(entry.name) != pid and (entry / "ns/net").readlink() == namespace:
                found.append(int(entry.name))
    return found


def evict(pid, spare=()):
    for _ in range(500):
        if not (others := set(residents(pid)) - set(spare)):
            return
        # As in a real crash, none lives to tell of another's end.
        for number, other in itertools.product((signal.SIGSTOP, signal.SIGKILL), others):
            with contextlib.suppress(ProcessLookupError):
                os.kill(other, number)
        time.sleep(0.02)


if __name__ == "__main__":
    owner = int(sys.argv[1])
    assert Path("/proc/self/ns/net").readlink() != Path(f"/proc/{owner}/ns/net").readlink(), "not in a new namespace"
    print("ready", flush=True)
    sys.stdin.read()
    evict(os.getpid(), spare=[owner])
