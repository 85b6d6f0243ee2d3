"""NCCL's settings and its log. Loads without torch, which reads some of the settings when it is imported."""

import contextlib
import os
import pwd
import re
import socket
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

FIRST_ALL_REDUCE = "its first all-reduce"
NVLS_ADVICE = "on a machine with NVSwitches, check nvidia-fabricmanager, and try NCCL_NVLS_ENABLE=0"
SYSTEM_FILE = Path("/etc/nccl.conf")
IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")  # of NVLink between nodes, which NCCL uses only with cuMem

_CHANNEL = re.compile(r" via (P2P|SHM|NET/[^/\n]+)(\S*GDRDMA)?")
_NETWORK = re.compile(r"NCCL INFO (?:Using network (.+)|Assigned NET plugin (.+) to comm)")
_WARNING = re.compile(r"NCCL WARN (.+)")
_RELAY_S = 0.2


def with_files(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment as NCCL sees it: what it lacks comes from the user's file, and then from the system's."""
    paths, settings = [SYSTEM_FILE], dict(environ)
    with contextlib.suppress(KeyError):  # a container may run under an id that has no name
        paths.insert(0, Path(environ.get("NCCL_CONF_FILE") or f"{pwd.getpwuid(os.getuid()).pw_dir}/.nccl.conf"))
    for path in paths:
        with contextlib.suppress(OSError):
            for name, value in re.findall(r"^(\w+)=(.*)$", path.read_text(errors="replace"), re.MULTILINE):
                settings.setdefault(name, value)
    return settings


def implied(environ: Mapping[str, str]) -> dict[str, str]:
    """What muster's own ranks set before they import torch, where the user has set nothing."""
    defaults = {
        "TORCH_DIST_USE_NCCL2": "0",  # torch 2.15 rewrote its NCCL backend, and muster has not run on that
        # Replays hang if their buffers are registered: between nodes (NCCL's issue 2389), and with expandable segments.
        "NCCL_GRAPH_REGISTER": "0",
    }
    if not IMEX_CHANNELS.exists():
        defaults["NCCL_CUMEM_ENABLE"] = "0"  # a trainer on the same node must agree, and those for SGLang set this
    given = with_files(environ)
    return {name: value for name, value in defaults.items() if name not in given}


def log_to(path: str) -> dict[str, str]:
    """The variables that make NCCL write how it connects to `path`."""
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": path}


def open_log() -> Path | None:
    """The file in which NCCL will tell how it connects, which it tells nowhere else. Call it before NCCL's first use.

    Unless the user has named one, it is in memory, and its warnings are printed, or all of it with NCCL_DEBUG=INFO.
    A log of every call would fill that memory, so it is left to NCCL, and there is no file.
    """
    given = with_files(os.environ)
    level, topics = given.get("NCCL_DEBUG", "").upper(), given.get("NCCL_DEBUG_SUBSYS")
    if name := given.get("NCCL_DEBUG_FILE"):
        return Path(name.replace("%h", socket.gethostname().partition(".")[0]).replace("%p", str(os.getpid())))
    if level == "TRACE" or (level == "INFO" and topics):
        return None
    path = Path(f"/proc/self/fd/{os.memfd_create('nccl')}")
    os.environ.update({"NCCL_DEBUG_FILE": str(path)} if level == "INFO" else log_to(str(path)))
    threading.Thread(target=_relay, args=(path, level == "INFO"), name="NCCL's log", daemon=True).start()
    return path


def read_log(path: Path | None) -> str:
    return path.read_text(errors="replace") if path and path.is_file() else ""


def nccl_transports(log: str) -> tuple[str, ...]:
    """Those of its channels. A lone rank has none, and gets the network that NCCL would use."""
    used = {kind.strip() + ("/GDRDMA" if direct else "") for kind, direct in _CHANNEL.findall(log)}
    return tuple(sorted(used or {"NET/" + "".join(names).strip() for names in _NETWORK.findall(log)}))


def nccl_complaint(log: str) -> str | None:
    warnings = _WARNING.findall(log)
    return warnings[-1] if warnings else None


def _relay(path: Path, everything: bool) -> None:
    with path.open(errors="replace") as log:
        while True:
            sys.stderr.writelines(line for line in log if everything or _WARNING.search(line))
            time.sleep(_RELAY_S)
