"""Deployments of the fake engine."""

import json
import os
import signal
import sys
from pathlib import Path

import httpx
import psutil

from tests.support import fake_engine
from tests.support.deployments import deploy, wait_for

MODEL = "nobody/unknown-model"
COMMAND = [sys.executable, "-S", fake_engine.__file__]


class Fakes:
    """What the fake engines in one folder have seen, and what they are told."""

    def __init__(self, folder):
        self.folder, self.python = Path(folder), Path(folder) / "python"
        self.python.write_text(f'#!/bin/sh\nexec {" ".join(COMMAND)} "$@"\n')
        self.python.chmod(0o755)

    def options(self, engine, *flags):
        words = ["--folder", self.folder, *flags]
        if engine == "command":
            return {"engine": engine, "engine_args": [*COMMAND, "--host", "{host}", "--port", "{port}", *words]}
        return {"engine": engine, "engine_args": words, "python": self.python}

    def deploy(self, engine, *flags, model=MODEL, **options):
        return deploy(model, **self.options(engine, *flags), **options)

    def notes(self, kind):
        lines = notes.read_text().splitlines() if (notes := self.folder / "notes").exists() else []
        return [note for note in map(json.loads, lines) if note["kind"] == kind]

    def tell(self, pid, what):
        (self.folder / f"{pid}.{what}").touch()

    def kill_the_last_asked(self):
        os.kill(pid := self.notes("request")[-1]["pid"], signal.SIGKILL)
        return pid

    def is_gone(self, pid):
        """With its child."""
        (start,) = (note for note in self.notes("start") if note["pid"] == pid)
        return not psutil.pid_exists(pid) and not psutil.pid_exists(start["child"])


def client(deployment, **options):
    return httpx.Client(base_url=deployment.url, trust_env=False, verify=False, timeout=60, **options)


def recovered(deployment, restarts):
    def status():
        now = deployment.status()
        return now.restarts >= restarts and now.state == "serving" and now

    return wait_for(status, 120, f"{restarts} restarts")
