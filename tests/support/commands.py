"""Running the real `muster` command."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import httpx
import psutil

from muster.system.processes import ProcessId, end_processes
from muster.version import __version__
from tests.support.deployments import NO_TLS, wait_for

MUSTER = [sys.executable, "-m", "muster"]
PACKAGE = Path(sys.modules["muster"].__file__).parent
NEXT_VERSION = f"{__version__}.post1"
_MARK = "MUSTER_TEST_MARK"


def muster(*arguments, host=None, env=None, cwd=None, timeout=120, program=MUSTER):
    """Runs it to its end, here or on a namespace host."""
    if host is not None:
        return host.run(*program, *arguments, env=env, cwd=cwd, check=False, timeout=timeout)
    command, env = [*program, *map(str, arguments)], os.environ | (env or {})
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout, check=False)


class Background:
    """`muster ARGUMENTS` in a session of its own, for use in `with`. Leaving ends whatever is left of it."""

    def __init__(self, *arguments, host=None, env=None, cwd=None, wrapper=(), program=MUSTER):
        self._host, self._mark = host, uuid.uuid4().hex
        self._output = Path(tempfile.mkdtemp(prefix="muster-test-")) / "output"
        command = [*map(str, wrapper), *program, *map(str, arguments)]
        environment = (
            (host.environment if host else dict(os.environ)) | {_MARK: self._mark, "SPT_NOENV": "1"} | (env or {})
        )
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                host.command(*command, cwd=cwd) if host else command,
                env=environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.output)
        if self.process.poll() is None:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
        end_processes([ProcessId.of(process.pid) for process in self.processes()], 10)
        self.process.wait(10)
        self._output.unlink()
        self._output.parent.rmdir()

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def wait_for_line(self, pattern, timeout_s=180):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"muster ended with status {self.process.returncode}:\n{self.output}"
            return match

        return wait_for(found, timeout_s, f"{pattern!r} in the output")

    def serving(self, timeout_s=180):
        """Waits until a launch serves."""
        self.url = self.wait_for_line(r"Serving .* at (http\S+)", timeout_s)[1]
        return self

    def request(self, method, path, **options):
        with self._host.network() if self._host else contextlib.nullcontext():
            return httpx.request(method, self.url + path, **NO_TLS | {"timeout": 120} | options)

    def status(self):
        return self.request("GET", "/status").json()

    def greedy(self, prompt, max_tokens):
        """The token ids that follow `prompt`."""
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        response = self.request("POST", "/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["token_ids"]

    def processes(self):
        """All that it started and that still run, orphans too. They are known by a variable that they inherit."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found


class Detached(Background):
    """`muster launch ARGUMENTS --detach`. Leaving stops it: where it was launched, or from another host through Ray."""

    def __init__(self, name, *arguments, host=None, env=None, stop_from=None, **options):
        super().__init__("launch", "--name", name, "--detach", *arguments, host=host, env=env, **options)
        self._name, self._env, self._stop_from = name, env, stop_from
        self._address = ["--address", arguments[arguments.index("--address") + 1]] if stop_from else []

    def __exit__(self, failure, *_):
        try:
            if failure:
                print(self.muster("logs").stdout)
            muster("stop", self._name, *self._address, host=self._stop_from or self._host, env=self._env)
        finally:
            super().__exit__(failure)

    def serving(self, timeout_s=180):
        assert self.process.wait(timeout_s) == 0, self.output
        return super().serving()

    def muster(self, command, *flags, env=None):
        """About this deployment, where it was launched. What that starts counts among its `processes`."""
        env = (self._env or {}) | {_MARK: self._mark, "SPT_NOENV": "1"} | (env or {})
        return muster(command, self._name, *flags, host=self._host, env=env, timeout=300)


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def install(folder, version):
    """Puts a copy of the package into `folder`, which says that it is `version`."""
    if not (copy := folder / "muster").exists():
        shutil.copytree(PACKAGE, copy)
    (copy / "version.py").write_text(f'__version__ = "{version}"\n')
    return copy


def versions(status):
    """Of all the processes in a status."""
    return {each["version"] for each in (status["controller"], *status["agents"], *status["fronts"], *status["ranks"])}


def go_down(find_processes):
    """As their machine would: none sees another end."""
    while processes := find_processes():
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
