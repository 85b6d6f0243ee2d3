"""The Python stack of another process on this machine, which py-spy reads without pausing it."""

import contextlib
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable

import msgspec
import psutil

_DUMP_S = 10
_MOST_FRAMES = 40


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Thread(msgspec.Struct):
    frames: list[_Frame]  # innermost first
    os_thread_id: int | None = None
    thread_name: str | None = None


def main_process(pid: int) -> psutil.Process:
    """The first Python at or below this process, as under a wrapping shell; else the process. Raises psutil.Error."""
    root = psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            if "python" in process.exe().rpartition("/")[2]:
                return process
    return root


def stack_of(pid: int) -> str | None:
    """Of its main thread, innermost last, and without any value. None if it is no Python, or may not be read."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        dumped = subprocess.run(command, capture_output=True, timeout=_DUMP_S, check=True).stdout
        threads = msgspec.json.decode(dumped, type=list[_Thread])
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError):
        return None
    for thread in threads:
        if thread.os_thread_id == pid or thread.thread_name == "MainThread":
            frames = reversed(thread.frames[:_MOST_FRAMES])
            return "\n".join(f'  File "{each.filename}", line {each.line}, in {each.name}' for each in frames) or None
    return None


def stacks_of(pids: Iterable[int]) -> dict[int, str | None]:
    stacks = dict.fromkeys(pids)
    for pid in stacks:
        with contextlib.suppress(psutil.Error):
            stacks[pid] = stack_of(main_process(pid).pid)
    return stacks
