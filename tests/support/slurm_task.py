"""Stands for `muster` in a Slurm job: `slurm_task.py FOLDER` runs it with the arguments in FOLDER/arguments.

It adopts muster's daemons, so that Slurm finds and signals them as it would in a cgroup. It notes muster's exit status
in FOLDER/NODE.status, since a Slurm without a database does not keep that.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

from muster.system.processes import adopt_orphans

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    adopt_orphans("task")
    signal.signal(signal.SIGTERM, lambda *_: None)
    command = [sys.executable, "-m", "muster", *json.loads((folder / "arguments").read_text())]
    pid = os.posix_spawn(sys.executable, command, os.environ)
    while (ended := os.wait())[0] != pid:
        pass
    (folder / f"{socket.gethostname()}.status").write_text(str(os.waitstatus_to_exitcode(ended[1])))
